"""agent.json: what a run tells all the processes of an allocation before the allocation starts."""

from pathlib import Path

import msgspec

from snakemake_gpu_executor.model.cluster import Size
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.protocol import versioned
from snakemake_gpu_executor.protocol.messages import Message

# This variable gives the file descriptor from which an agent reads the environment that the allocation's script had
# before --gpu-setup ran.
FIRST_ENVIRONMENT = "SNAKEMAKE_GPU_FIRST_ENVIRONMENT"


class AgentConfig(Message, frozen=True, omit_defaults=False):
    """The settings of one allocation. The file's protocol is also that of the allocation's mailboxes."""

    backend: str
    run: str = ""  # The run's name.
    size: Size | None = None  # As requested for each node. None in an allocation that the run did not request.
    gpu_model: str | None = None
    other_gres: tuple[str, ...] = ()
    walltime: float | None = None  # In seconds. None means no limit.
    is_single_allocation: bool = False  # The run can get no other allocation.
    fresh_steps: bool = False
    mps: bool = False
    orphan_timeout: float = 60
    overrun_grace: float = 30
    step_timeout: float = 300
    backend_settings: dict[str, str] = msgspec.field(default_factory=dict)
    folders: tuple[str, ...] = ()  # Digests of the variables that name a folder in the submission's environment.

    def write(self, path: Path) -> None:
        versioned.write_private(path, self)

    @staticmethod
    def read(path: Path) -> "AgentConfig":
        """Return the settings, or raise an error that says why this node cannot serve the run."""
        data = path.read_bytes()
        if config := versioned.decode_private(data, AgentConfig):
            return config
        protocol = versioned.protocol_of(data)
        if protocol is None or protocol == versioned.PROTOCOL:
            raise GpuError(f"{path} holds a damaged record. Check the file system.")
        release = "a newer" if protocol > versioned.PROTOCOL else "an older"
        raise GpuError(
            f"This run was started by {release} release of snakemake-executor-plugin-gpu than this node has. "
            "Install one release for all hosts, and start Snakemake again."
        )
