"""Who acts for a run once its first Snakemake is gone. docs/formats.md describes the files."""

import os
import secrets

from snakemake_gpu_executor.protocol import codec, mailbox
from snakemake_gpu_executor.protocol.folders import RunFolder
from snakemake_gpu_executor.protocol.messages import Message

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
    path = run.pulse_of(max(sessions))
    with path.open("rb") as file:
        codec.check_format(line := file.readline(), FORMAT, path)
    claim: Claim = codec.decode(line, Claim, path)
    return claim


def stake(run: RunFolder, claim: Claim) -> bool:
    """Only one process can make a link, also on NFS and where locks do not work."""
    draft = run.path / f".claim-{secrets.token_hex(8)}"
    mailbox.append(draft, claim)
    try:
        os.link(draft, run.pulse_of(claim.session))
    except FileExistsError:
        return draft.stat().st_nlink > 1  # NFS may have repeated our own request
    finally:
        draft.unlink()
    return True
