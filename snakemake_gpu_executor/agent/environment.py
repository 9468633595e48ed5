"""Builds the variables of a job and its tasks: a plain job's, with nothing in them that a neighbour has too.

`docs/environment.md` lists every difference from a plain job.
"""

import contextlib
import math
import os
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from msgspec import structs

from snakemake_gpu_executor.agent import LAUNCH, cache, compile_lock, launch, scratch
from snakemake_gpu_executor.agent.scratch import JobScratch
from snakemake_gpu_executor.agent.sweeper import STEP
from snakemake_gpu_executor.protocol import variables
from snakemake_gpu_executor.protocol.messages import Cleanup, JobShare, Origins, RunJob
from snakemake_gpu_executor.protocol.paths import AllocationFolder
from snakemake_gpu_executor.resident import folder as resident_folder
from snakemake_gpu_executor.schedulers import devices, job_ids, wrapped
from snakemake_gpu_executor.schedulers.host import Host

TMPDIR_NAMES = ("TMPDIR", "TMP", "TEMP", "TEMPDIR")


def for_job(
    job: RunJob, share: JobShare, host: Host, *, tokens: Sequence[str], job_scratch: JobScratch, port: int
) -> dict[str, str]:
    """Return the environment of the job's Snakemake, and make the folders that it names."""
    layout = job.layout
    part = layout.parts[0]
    own_folders = _make_own_folders(os.environ, share.scratch, job_scratch, share.origins.agent_started_at)
    tmpdir = job_scratch.folder_in(share.tmpdir)
    environ = host.job_environment(layout, job.memory.mb, Path(tmpdir)) | own_folders
    for name in (resident_folder.VARIABLE, compile_lock.VARIABLE):  # The run may itself be a job's command.
        environ.pop(name, None)
    environ["TMPDIR"] = job_scratch.shortened(tmpdir)
    cache.add_variables(environ, share, is_tmpdir_scratch="TMPDIR" in own_folders)

    # A gres such as `shard` brings its own device, and some sites set no variable at all.
    may_have_unlisted_gpu = part.gpus or host.config.other_gres
    if tokens or layout.launched or not may_have_unlisted_gpu:
        devices.narrow(environ, tokens)
    if share.has_container_gpus and (tokens or not layout.launched):
        devices.show_in_containers(environ)

    job_ids.give_own(environ, share)
    devices.export(environ, {job_ids.START_ID: job.id, "SNAKEMAKE_GPU_NODE": part.node})
    devices.export(environ, launch.port_variables(layout, port))
    environ["PATH"] = _search_path(share)
    return environ


def _search_path(share: JobShare) -> str:
    """Return a PATH that begins with the wrappers, and on which `snakemake-gpu launch` is found."""
    folders = os.get_exec_path()
    if share.ids:
        folders.insert(0, str(AllocationFolder(Path(share.allocation)).wrappers))
    if not shutil.which("snakemake-gpu"):
        folders.append(os.path.dirname(sys.executable))
    return os.pathsep.join(folders)


def add_share(environ: dict[str, str], share: JobShare, host: Host) -> None:
    """Add the variable that describes the job's share.

    Call this last, since the share notes each variable that a job which this one submits must not inherit.
    """
    plain = host.submission_environment(os.environ)
    for mark in (STEP, LAUNCH):  # A sweep of this step would otherwise end the submitted job's processes.
        plain.pop(mark, None)
    wrapped.note_replaced(share, plain, environ)


def adapt_for_task(environ: dict[str, str], share: JobShare, callers_folders: Sequence[str], node: str) -> JobScratch:
    """Give a task the job's own id and folders, in place of those that the scheduler and the site have set for it.

    `callers_folders` are the digests of the folders in the environment of the command that started the task. Any
    other folder was added by the site.
    """
    job_scratch = JobScratch.for_share(share, node)
    origins = structs.replace(share.origins, users=tuple(callers_folders))
    # The site prepares a further node at the allocation's first step there, which may be long after the agent's start.
    staged_before = origins.agent_started_at if node == share.layout.nodes[0] else math.inf
    given_tmpdir = environ.get("TMPDIR", "")

    # The job's folders that the task has inherited from the rule's command may not exist on this node yet.
    inherited = {name: value for name, value in environ.items() if wrapped.is_own_folder(value, share)}
    for name, folder in inherited.items():
        if name in share.scratch and name not in TMPDIR_NAMES:
            parent = os.path.dirname(folder.rstrip("/"))
            with contextlib.suppress(OSError):  # The site has made no such folder on this node.
                job_scratch.folder_in(parent, share.scratch[name], staged_before)

    if not share.is_solo:
        others = {name: value for name, value in environ.items() if name not in inherited}
        cleanups = scratch.find_scratch_variables(others, origins, share.ids)
        environ |= _make_own_folders(environ, cleanups, job_scratch, staged_before)

    if tmpdir_parent := _parent_of_task_tmpdir(given_tmpdir, share, origins):
        own_tmpdir = job_scratch.shortened(job_scratch.folder_in(tmpdir_parent))
        for name in TMPDIR_NAMES:
            if name == "TMPDIR" or name in inherited:
                environ[name] = own_tmpdir
    else:
        with contextlib.suppress(OSError):  # Snakemake has made the rule's own `tmpdir` on the first node only.
            os.makedirs(given_tmpdir, exist_ok=True)

    if share.has_container_gpus:
        devices.show_in_containers(environ)
    job_ids.give_own(environ, share)
    devices.export(environ, {"SNAKEMAKE_GPU_NODE": node, cache.CACHE: cache.make(share)})
    return job_scratch


def _parent_of_task_tmpdir(tmpdir: str, share: JobShare, origins: Origins) -> str | None:
    """Return where a task that starts with that $TMPDIR gets the job's own, or None if the rule has chosen it."""
    if not tmpdir or wrapped.is_own_folder(tmpdir, share):
        return scratch.node_tmpdir(share)
    is_from_site = os.path.isdir(tmpdir) and variables.digest("TMPDIR", tmpdir) not in origins.users
    return tmpdir if is_from_site else None


def _make_own_folders(
    environ: Mapping[str, str], cleanups: dict[str, Cleanup], job_scratch: JobScratch, staged_before: float
) -> dict[str, str]:
    """Make the job's own folder for each variable in `cleanups`, and return the variables' new values."""
    folders = {}
    for name, cleanup in cleanups.items():
        folders[name] = job_scratch.folder_in(environ[name], cleanup, staged_before)
        if environ[name].endswith("/"):  # Scripts may count on the slash.
            folders[name] += "/"
    return folders
