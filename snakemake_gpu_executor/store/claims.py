"""Who acts for a run once its first Snakemake is gone. docs/formats.md describes the files."""

from snakemake_gpu_executor.protocol import jsonl
from snakemake_gpu_executor.protocol.messages import Message
from snakemake_gpu_executor.protocol.paths import RunFolder

FORMAT = 1


class Claim(Message, frozen=True, omit_defaults=False):
    session: int  # the run's first Snakemake is 1
    host: str
    pid: int
    process_started: float
    format: int = FORMAT


def latest(run: RunFolder) -> Claim | None:
    if not (sessions := [int(path.stem.removeprefix("claim-")) for path in run.path.glob("claim-*.jsonl")]):
        return None
    path = run.heartbeat_of(session := max(sessions))
    with path.open("rb") as file:
        line = file.readline()
    if not line.endswith(b"\n"):  # it is just being written, or never was, and only its pulse can tell
        return Claim(session, "another host", 0, 0)
    claim: Claim = jsonl.decode_versioned(line, Claim, FORMAT, path)
    return claim


def acquire(run: RunFolder, claim: Claim) -> bool:
    """Only one process can create a file, also on NFS and where locks do not work."""
    try:
        (path := run.heartbeat_of(claim.session)).touch(0o600, exist_ok=False)
    except FileExistsError:
        return False
    jsonl.append(path, claim)
    return True
