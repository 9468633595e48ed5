"""How a run's Snakemake was started. docs/formats.md describes the file."""

from snakemake_gpu_executor.protocol import jsonl
from snakemake_gpu_executor.protocol.agent_config import PROTOCOL
from snakemake_gpu_executor.protocol.messages import Message
from snakemake_gpu_executor.protocol.paths import RunFolder

FORMAT = 1


class Invocation(Message, frozen=True, omit_defaults=False):
    arguments: tuple[str, ...] | None  # None if a program used Snakemake's API
    directory: str  # before any --directory or `workdir:`
    profile: str | None  # as the environment named it
    variables: dict[str, str]  # digests of the environment
    protocol: int = PROTOCOL  # of the run's messages
    format: int = FORMAT

    def write(self, run: RunFolder) -> None:
        run.invocation.write_bytes(jsonl.encode(self))


def read(run: RunFolder) -> Invocation | None:
    """None unless this release can talk to the run and its agents."""
    if not run.invocation.exists():
        return None
    invocation: Invocation = jsonl.decode_versioned(run.invocation.read_bytes(), Invocation, FORMAT, run.invocation)
    return invocation if invocation.protocol == PROTOCOL else None
