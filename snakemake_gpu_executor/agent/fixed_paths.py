"""Notices what a job leaves in a /tmp or /dev/shm that the site has mounted for this allocation alone.

At such a site a plain job finds both empty, so programs may use fixed paths there. Giving each packed job mounts of its
own would take a user namespace, which breaks setuid programs and shows root's files as nobody's. So an allocation in
which a job has left something takes no further job.
"""

import contextlib
import math
import os
from pathlib import Path

from snakemake_gpu_executor.agent import scratch, site_folders
from snakemake_gpu_executor.protocol.messages import JobShare
from snakemake_gpu_executor.schedulers import job_ids

SHARED_MEMORY = Path("/dev/shm")
MAX_NAMED = 3


def left_behind(share: JobShare) -> tuple[str, ...]:
    """Call this once the job is over."""
    if share.is_alone or not share.ids:
        return ()
    left = []
    for folder in (folder for folder in (scratch.NODE_TMP, SHARED_MEMORY) if _is_private(folder, share)):
        # Libraries keep files in /dev/shm for as long as they run, so what a running job may have made is left out.
        until = scratch.oldest_start(share.allocation) if folder == SHARED_MEMORY else math.inf
        for entry in folder.iterdir():
            with contextlib.suppress(OSError):
                is_a_jobs = entry.lstat().st_uid == os.getuid() and not job_ids.FOLDER_NAME.search(entry.name)
                if is_a_jobs and share.origins.agent_started_at <= scratch.created_or_changed(entry) < until:
                    left.append(str(entry))
    return tuple(sorted(left)[:MAX_NAMED])


def _is_private(folder: Path, share: JobShare) -> bool:
    """A bind mount is on its parent's device, so only the table of mounts shows it."""
    mounts = Path("/proc/self/mountinfo").read_text(errors="replace").splitlines()
    is_mounted = any(mount.split()[4] == str(folder) for mount in mounts)
    return is_mounted and site_folders.is_made_for_allocation(str(folder), share.origins, None)
