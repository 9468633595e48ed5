"""What a run tells all the processes of an allocation before it starts."""

import json
from pathlib import Path

import msgspec

from snakemake_gpu_executor.model.cluster import Size
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.protocol import jsonl
from snakemake_gpu_executor.protocol.messages import Message

PROTOCOL = 7  # raise it with any change to the messages
FIRST_ENVIRONMENT = "SNAKEMAKE_GPU_FIRST_ENVIRONMENT"  # the descriptor from which an agent reads that


class AgentConfig(Message, frozen=True, omit_defaults=False):
    backend: str
    run: str = ""
    size: Size | None = None  # as requested for each node; None in an allocation that we did not request
    gpu_model: str | None = None
    other_gres: tuple[str, ...] = ()
    walltime: float | None = None
    is_only_one: bool = False  # the run can get no other allocation
    fresh_steps: bool = False
    mps: bool = False
    orphan_timeout: float = 60
    overrun_grace: float = 30
    step_timeout: float = 300
    backend_settings: dict[str, str] = msgspec.field(default_factory=dict)
    folders: tuple[str, ...] = ()  # digests of the variables that name one in the submission's environment
    protocol: int = PROTOCOL

    def write(self, path: Path) -> None:
        path.write_bytes(jsonl.encode(self))

    @staticmethod
    def read(path: Path) -> "AgentConfig":
        found = json.loads(text := path.read_bytes()).get("protocol", 0)
        if found != PROTOCOL:
            raise GpuError(
                f"This run was started by {'a newer' if found > PROTOCOL else 'an older'} release of "
                "snakemake-executor-plugin-gpu than this node has. Install one release for all hosts, and start "
                "Snakemake again."
            )
        config: AgentConfig = jsonl.decode(text, AgentConfig, path)
        return config
