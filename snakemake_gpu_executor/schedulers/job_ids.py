"""A job's own id, in place of the scheduler's id for its allocation.

Sites and programs take that id to be unique to a job, and name checkpoints and
folders after it. So each packed job gets a number of its own in the same
variables, and wrappers make the scheduler's commands accept it.
"""

import hashlib
import math
import os
import re
import string
from collections.abc import Mapping, MutableMapping

from snakemake_gpu_executor.protocol.messages import JobIds, JobShare
from snakemake_gpu_executor.schedulers import devices

# The variable that is unique to one start of one job, with or without a scheduler.
START_ID = "SNAKEMAKE_GPU_JOB_ID"
# The variable with the scheduler's real id for the allocation.
ALLOCATION_ID = "SNAKEMAKE_GPU_ALLOCATION_ID"
# Own ids fit a signed 32-bit integer, and name no real job: a Slurm cluster's
# ids end below 2**26, and LSF's by default below a million.
NUMBERS = range(2**30, 2**31)
# Matches what `folder_name` returns.
FOLDER_NAME = re.compile(r"g[4-7][0-9a-f]{7}")

# The variables that hold a job's id. Each scheduler's own commands read the first.
_VARIABLES = {
    "slurm": ("SLURM_JOB_ID", "SLURM_JOBID", "SLURM_JOB_SLUID", "SLURM_ARRAY_JOB_ID"),
    "lsf": ("LSB_JOBID", "LSB_BATCH_JID"),
}
_ALL_VARIABLES = [name for names in _VARIABLES.values() for name in names]
# Finds the name of any of those variables in a text.
MENTION = re.compile("|".join(_ALL_VARIABLES))


def number(run: str, earlier_starts: int) -> int:
    """Return the id for a run's next start.

    Ids count up from a point that the run's name gives, so none repeats in a run.
    """
    digest = hashlib.blake2b(run.encode(), digest_size=8).digest()
    first = int.from_bytes(digest)
    return NUMBERS[(first + earlier_starts) % len(NUMBERS)]


def folder_name(job_number: int) -> str:
    """Return the name of a job's folders, which is short because a socket's path may have only 107 bytes."""
    return f"g{job_number:x}"


def allocation_of(backend: str, environ: Mapping[str, str]) -> JobIds | None:
    """Return the ids of the allocation that this process runs in, or None outside of any."""
    # The local back end may run in any scheduler's allocation.
    schedulers = [backend] if backend in _VARIABLES else list(_VARIABLES)
    for scheduler in schedulers:
        job_id = environ.get(_VARIABLES[scheduler][0])
        if job_id:
            return JobIds(scheduler, own=job_id, allocation=job_id)
    return None


def give_own(environ: MutableMapping[str, str], share: JobShare) -> None:
    """Put the job's own id and times in place of its allocation's."""
    ids = share.ids
    if not ids:
        return
    if ids.own != ids.allocation:
        for name, value in list(environ.items()):
            # Sites copy the id into further variables, such as PBS_JOBID for old scripts.
            is_copy = value == ids.allocation and re.search("JOB_?ID", name)
            if is_copy or name in _VARIABLES[ids.scheduler]:
                environ[name] = ids.own
    devices.export(environ, {ALLOCATION_ID: ids.allocation})
    if ids.scheduler == "slurm" and math.isfinite(share.ends_at):
        allocation_ends_at = int(environ.get("SLURM_JOB_END_TIME") or share.ends_at)
        ends_at = min(int(share.ends_at), allocation_ends_at)
        environ["SLURM_JOB_START_TIME"] = str(int(share.started_at))
        environ["SLURM_JOB_END_TIME"] = str(ends_at)


def with_real(environ: Mapping[str, str], ids: JobIds | None) -> dict[str, str]:
    """Return the environment for one of the scheduler's own programs, which would refuse the job's own id."""
    real = dict(environ)
    if ids:
        for name in _VARIABLES[ids.scheduler]:
            if real.get(name) == ids.own:
                real[name] = ids.allocation
    return real


def pattern(job_id: str) -> re.Pattern[str]:
    """Return a pattern that matches the id where it is not part of a longer number."""
    return re.compile(rf"(?<!\d){re.escape(job_id)}(?!\d)")


def is_named_after(folder: str, job_id: str) -> bool:
    """Return whether the folder's path holds the id.

    The path is taken from the working directory: what leads there existed
    before the id, and can hold it only by chance.
    """
    return bool(pattern(job_id).search(os.path.relpath(folder)))


def private(folder: str, environ: Mapping[str, str]) -> str:
    """Return the folder or, if it is named after the id, a folder for this job alone.

    The job's folder lies inside the one that is named after the allocation,
    since a site may have made that one and allow none beside it. So
    /lscratch/$SLURM_JOB_ID becomes /lscratch/ALLOCATION_ID/START_ID.
    """
    if not folder or _is_private(folder, environ):
        return folder
    names_variable = bool(MENTION.search(folder))
    if names_variable:
        # Another scheduler's variable is not set, and would make a shell fail.
        unset = dict.fromkeys(_ALL_VARIABLES, "job")
        folder = string.Template(folder).safe_substitute(unset | dict(environ))

    id_variables = (*_ALL_VARIABLES, ALLOCATION_ID)
    ids = {environ[name] for name in id_variables if environ.get(name)}
    ids_in_path = [job_id for job_id in ids if is_named_after(folder, job_id)]
    if not ids_in_path and not names_variable:
        return folder
    for job_id in ids_in_path:
        folder = pattern(job_id).sub(environ.get(ALLOCATION_ID, job_id), folder)
    return os.path.join(folder, environ[START_ID])


def _is_private(folder: str, environ: Mapping[str, str]) -> bool:
    """Return whether the path already leads through a folder of one job."""
    if environ[START_ID] in folder:
        return True
    return any(FOLDER_NAME.fullmatch(name) for name in folder.split("/"))
