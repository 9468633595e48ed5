"""A job's own id, in place of the scheduler's id for its allocation.

Sites and programs take that id to be unique to a job, and name checkpoints and folders after it. So each packed job
gets a number of its own in the same variables, and wrappers make the scheduler's commands accept it.
"""

import hashlib
import math
import os
import re
import string
from collections.abc import Mapping, MutableMapping

from snakemake_gpu_executor.protocol.messages import JobIds, JobShare
from snakemake_gpu_executor.schedulers import devices

START_ID = "SNAKEMAKE_GPU_JOB_ID"
ALLOCATION_ID = "SNAKEMAKE_GPU_ALLOCATION_ID"
# These fit a signed 32-bit integer. A Slurm cluster's own ids end below 2**26, and LSF's by default below a million.
NUMBERS = range(2**30, 2**31)
FOLDER_NAME = re.compile(r"g[4-7][0-9a-f]{7}")  # as `folder_name` gives it

# Each scheduler's own commands read the first.
_VARIABLES = {
    "slurm": ("SLURM_JOB_ID", "SLURM_JOBID", "SLURM_JOB_SLUID", "SLURM_ARRAY_JOB_ID"),
    "lsf": ("LSB_JOBID", "LSB_BATCH_JID"),
}
_ALL_VARIABLES = [name for names in _VARIABLES.values() for name in names]
MENTION = re.compile("|".join(_ALL_VARIABLES))


def number(run: str, earlier_starts: int) -> int:
    """The id for a run's next start. Ids count up from a point that the run's name gives, so none repeats in it."""
    first = int.from_bytes(hashlib.blake2b(run.encode(), digest_size=8).digest())
    return NUMBERS[(first + earlier_starts) % len(NUMBERS)]


def folder_name(job_number: int) -> str:
    """The name of a job's folders. It is short because the path of a socket inside may have only 107 bytes."""
    return f"g{job_number:x}"


def allocation_of(backend: str, environ: Mapping[str, str]) -> JobIds | None:
    """The ids of the allocation that this process runs in. The local backend may run in any scheduler's."""
    for scheduler, (variable, *_) in _VARIABLES.items():
        if (backend == scheduler or backend not in _VARIABLES) and environ.get(variable):
            return JobIds(scheduler, environ[variable], environ[variable])
    return None


def give_own(environ: MutableMapping[str, str], share: JobShare) -> None:
    """Put the job's own id and times in place of its allocation's."""
    if not (ids := share.ids):
        return
    if ids.own != ids.allocation:
        # Sites copy the id into further variables, such as PBS_JOBID for old scripts.
        copies = [name for name, value in environ.items() if value == ids.allocation and re.search("JOB_?ID", name)]
        environ.update({name: ids.own for name in (*_VARIABLES[ids.scheduler], *copies) if name in environ})
    devices.export(environ, {ALLOCATION_ID: ids.allocation})
    if ids.scheduler == "slurm" and math.isfinite(share.ends_at):
        allocation_ends_at = int(environ.get("SLURM_JOB_END_TIME") or share.ends_at)
        environ["SLURM_JOB_START_TIME"] = str(int(share.started_at))
        environ["SLURM_JOB_END_TIME"] = str(min(int(share.ends_at), allocation_ends_at))


def with_real(environ: Mapping[str, str], ids: JobIds | None) -> dict[str, str]:
    """The environment for one of the scheduler's own programs, which would refuse the job's own id."""
    if not ids:
        return dict(environ)
    real = {name: ids.allocation for name in _VARIABLES[ids.scheduler] if environ.get(name) == ids.own}
    return {**environ, **real}


def pattern(job_id: str) -> re.Pattern[str]:
    """Matches the id where it is not part of a longer number."""
    return re.compile(rf"(?<!\d){re.escape(job_id)}(?!\d)")


def is_named_after(folder: str, job_id: str) -> bool:
    """What leads to the working directory was there before the id, and can hold it only by chance."""
    return bool(pattern(job_id).search(os.path.relpath(folder)))


def private(folder: str, environ: Mapping[str, str]) -> str:
    """The folder or, if it is named after the id, the job's own inside the one that is named after the allocation.

    A site may have made that folder, as in /lscratch/ID, and allow none beside it.
    """
    if not folder or environ[START_ID] in folder or any(map(FOLDER_NAME.fullmatch, folder.split("/"))):
        return folder
    names_variable = bool(MENTION.search(folder))
    if names_variable:
        # Another scheduler's variable is not set, and would make a shell fail.
        unset = dict.fromkeys(_ALL_VARIABLES, "job")
        folder = string.Template(folder).safe_substitute(unset | dict(environ))
    ids = {environ[name] for name in (*_ALL_VARIABLES, ALLOCATION_ID) if environ.get(name)}
    named = [job_id for job_id in ids if is_named_after(folder, job_id)]
    for job_id in named:
        folder = pattern(job_id).sub(environ.get(ALLOCATION_ID, job_id), folder)
    return os.path.join(folder, environ[START_ID]) if named or names_variable else folder
