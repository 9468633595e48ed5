"""Tells which folders in an allocation's environment are scratch, which each job must have to itself.

A site gives a plain job its scratch through variables with names of its own choice. So a folder counts by where it came
from: the submission did not have it. The site may also export folders that all jobs share, such as reference data.
Those hold something and are older than the allocation, and they are left alone.
"""

import contextlib
import getpass
import math
import os
import re
import time
from collections.abc import Collection, Mapping
from pathlib import PurePath

from snakemake_gpu_executor.protocol import variables, visibility
from snakemake_gpu_executor.protocol.messages import Cleanup, JobIds, Origins
from snakemake_gpu_executor.protocol.paths import AllocationFolder
from snakemake_gpu_executor.schedulers import job_ids
from snakemake_gpu_executor.schedulers.host import NAMES_A_FILE, NOT_SCRATCH, Host

_SUBMITTED_AT = "SNAKEMAKE_GPU_SUBMITTED_AT"
_COARSE_CLOCK = 0.05  # by which a file's time may lag


def origins(host: Host, folder: AllocationFolder, first_environment: dict[str, str]) -> Origins:
    """Work out in the agent which folders are the user's. `first_environment` is that before any --gpu-setup."""
    present = set(variables.folder_digests(os.environ))
    if host.config.is_only_one:
        unclear = present - set(variables.folder_digests(host.site_variables()))
        return Origins(unclear=tuple(unclear), agent_started_at=time.time())
    # A lingering allocation passes this environment on to the next run's agent, and so its first submission's time.
    submitted_at = first_environment.setdefault(_SUBMITTED_AT, str(folder.config.stat().st_mtime))
    os.environ.pop(_SUBMITTED_AT, None)
    from_setup = present - set(variables.folder_digests(first_environment))
    return Origins(host.config.folders, tuple(from_setup), float(submitted_at), time.time())


def find(
    environ: Mapping[str, str], known: Origins, ids: JobIds | None, job_files: Collection[str] = ()
) -> dict[str, Cleanup]:
    """The variables that name scratch. `job_files` are the job's inputs and outputs."""
    allocation_id = ids.allocation if ids else None
    sites: dict[str, Cleanup] = {}
    unclear: list[str] = []
    for name, value in environ.items():
        digest = variables.digest(name, value)
        if digest in known.users or NOT_SCRATCH.fullmatch(name) or not value.startswith("/"):
            continue
        if allocation_id and _is_left_to_the_job(name, value, allocation_id):
            with contextlib.suppress(OSError):
                os.makedirs(value, exist_ok=True)
        if not (os.path.isdir(value) and os.access(value, os.W_OK | os.X_OK)):
            continue
        if digest in known.unclear:
            unclear.append(name)
        elif cleanup := _of_sites(value, known, allocation_id):
            sites[name] = cleanup
    removed = [environ[name] for name, cleanup in sites.items() if cleanup is Cleanup.REMOVED]
    of_unclear = {name: _of_unclear(name, environ[name], removed, allocation_id, job_files) for name in unclear}
    return sites | {name: cleanup for name, cleanup in of_unclear.items() if cleanup}


def _is_left_to_the_job(name: str, path: str, allocation_id: str) -> bool:
    """Whether the path is a folder for this allocation that each job would make for itself, and then share."""
    may_be_file = NAMES_A_FILE.search(name) or ":" in path or re.search(r"\.[a-z]+$", path)
    return not may_be_file and job_ids.is_named_after(path, allocation_id) and not os.path.lexists(path)


def _of_sites(folder: str, known: Origins, allocation_id: str | None) -> Cleanup | None:
    if is_made_for_allocation(folder, known, allocation_id):
        # A site makes the user's lasting folder in the same way, for their first job.
        is_users = os.path.basename(folder.rstrip("/")) in (user_name(), str(os.getuid()))
        is_for_job = allocation_id and job_ids.is_named_after(folder, allocation_id)
        return Cleanup.KEPT if is_users and not is_for_job else Cleanup.REMOVED
    if is_empty(folder) and not _has_outlasted_an_allocation(folder, known):
        return Cleanup.KEPT
    return None


def _has_outlasted_an_allocation(folder: str, known: Origins) -> bool:
    """What an earlier allocation's job has left shows that the site does not clear the folder for each job."""
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        times = [entry.stat().st_ctime for entry in entries if job_ids.FOLDER_NAME.fullmatch(entry.name)]
        return min(times, default=math.inf) < known.submitted_at < math.inf
    return False


def _of_unclear(
    name: str, folder: str, sites: Collection[str], allocation_id: str | None, job_files: Collection[str]
) -> Cleanup | None:
    """A user's script also names software, data and results, so it takes more to show that a folder is scratch."""
    is_within_sites = any(PurePath(folder).is_relative_to(site) for site in sites)
    if not is_within_sites and not (allocation_id and job_ids.is_named_after(folder, allocation_id)):
        return None
    if re.search("TMP|TEMP|SCRATCH", name):
        return Cleanup.REMOVED
    if not is_empty(folder) or any(PurePath(file).is_relative_to(folder) for file in job_files):
        return None
    return Cleanup.REMOVED if is_within_sites else Cleanup.KEPT


def is_made_for_allocation(folder: str, known: Origins, allocation_id: str | None) -> bool:
    created_at = visibility.created_at(os.path.realpath(folder))
    if created_at is not None and known.submitted_at < math.inf:
        return created_at >= known.submitted_at - _COARSE_CLOCK
    return bool(allocation_id and job_ids.is_named_after(folder, allocation_id))


def is_empty(folder: str) -> bool:
    """Whether it holds nothing but jobs' own folders."""
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        return all(job_ids.FOLDER_NAME.search(entry.name) or entry.name == "lost+found" for entry in entries)
    return False


def user_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # The node does not know the user's name.
        return f"uid_{os.getuid()}"
