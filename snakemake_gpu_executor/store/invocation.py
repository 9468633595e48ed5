"""invocation.json: how a run's Snakemake was started, so that a resume can start it the same way."""

from snakemake_gpu_executor.protocol import versioned
from snakemake_gpu_executor.protocol.messages import Message
from snakemake_gpu_executor.protocol.paths import RunFolder


class Invocation(Message, frozen=True, omit_defaults=False):
    arguments: tuple[str, ...] | None  # None if a program used Snakemake's API.
    directory: str  # Before any --directory or `workdir:`.
    profile: str | None  # As the environment named it.
    variables: dict[str, str]  # Digests of the environment.

    def write(self, run: RunFolder) -> None:
        versioned.write_private(run.invocation, self)


def read(run: RunFolder) -> Invocation | None:
    """Return the run's invocation, which also shows that this release can talk to the run and its agents.

    None means that the file is missing, damaged or another release's.
    """
    return versioned.read_private(run.invocation, Invocation)
