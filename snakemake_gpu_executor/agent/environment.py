"""The variables of a job and its tasks: a plain job's, with nothing in them that a neighbour has too."""

import contextlib
import math
import os
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from msgspec import structs

from snakemake_gpu_executor.agent import rendezvous, site_folders
from snakemake_gpu_executor.agent.launch import LAUNCH
from snakemake_gpu_executor.agent.scratch import NODE_TMP, Scratch
from snakemake_gpu_executor.agent.sweeper import STEP
from snakemake_gpu_executor.protocol import variables
from snakemake_gpu_executor.protocol.messages import Cleanup, JobShare, Origins, RunJob
from snakemake_gpu_executor.protocol.paths import AllocationFolder
from snakemake_gpu_executor.schedulers import devices, job_ids, wrapped
from snakemake_gpu_executor.schedulers.host import Host

TMPDIR_NAMES = ("TMPDIR", "TMP", "TEMP", "TEMPDIR")
# Programs that keep a cache for later jobs in the temporary folder: the variable for each, and its default name there.
_CACHES = {
    "TORCHINDUCTOR_CACHE_DIR": "torchinductor_{user}",
    "CUTE_DSL_CACHE_DIR": "{user}/cutlass_python_cache",
    "TFHUB_CACHE_DIR": "tfhub_modules",
    "DATA_GYM_CACHE_DIR": "data-gym-cache",
    "FASTEMBED_CACHE_PATH": "fastembed_cache",
}


def of_job(
    job: RunJob, share: JobShare, host: Host, tokens: Sequence[str], scratch: Scratch, port: int
) -> dict[str, str]:
    layout, part = job.layout, job.layout.parts[0]
    folders = _own_folders(os.environ, share.scratch, scratch, share.origins.agent_started_at)
    tmpdir = scratch.folder_in(share.tmpdir)
    environ = host.job_environment(layout, job.memory.mb, Path(tmpdir)) | folders
    environ["TMPDIR"] = scratch.shortened(tmpdir)
    if "TMPDIR" not in folders:
        _keep_caches(environ, share.tmpdir)
    # A gres such as `shard` brings its own device, and some sites set no variable at all.
    if tokens or layout.launched or not (part.gpus or host.config.other_gres):
        devices.narrow(environ, tokens)
    if share.has_container_gpus and (tokens or not layout.launched):
        devices.show_in_containers(environ)
    job_ids.give_own(environ, share)
    devices.export(environ, {job_ids.START_ID: job.id, "SNAKEMAKE_GPU_NODE": part.node})
    devices.export(environ, rendezvous.job_variables(layout, port))
    path = os.get_exec_path()
    if share.ids:
        path.insert(0, str(AllocationFolder(Path(share.allocation)).wrappers))
    if not shutil.which("snakemake-gpu"):
        path.append(os.path.dirname(sys.executable))
    environ["PATH"] = os.pathsep.join(path)
    return environ


def add_share(environ: dict[str, str], share: JobShare, host: Host) -> None:
    """Call this last, since the share notes what a job that this one submits must not inherit."""
    plain = host.submission_environment(os.environ)
    for mark in (STEP, LAUNCH):  # A sweep of our step would otherwise end that job's processes.
        plain.pop(mark, None)
    wrapped.note_replaced(share, plain, environ)


def adapt_for_task(environ: dict[str, str], share: JobShare, callers_folders: Sequence[str], node: str) -> Scratch:
    """Give a task the job's own id and folders, in place of those that the scheduler and the site have set for it."""
    scratch = Scratch.of(share, node)
    known = structs.replace(share.origins, users=tuple(callers_folders))
    # The site prepares a further node at the allocation's first step there, which may be long after the agent's start.
    staged_before = known.agent_started_at if node == share.layout.nodes[0] else math.inf
    inherited = {name: value for name, value in environ.items() if wrapped.is_own_folder(value, share)}
    for name in (inherited.keys() & share.scratch.keys()) - set(TMPDIR_NAMES):
        with contextlib.suppress(OSError):  # The site has made no such folder on this node.
            scratch.folder_in(os.path.dirname(inherited[name].rstrip("/")), share.scratch[name], staged_before)
    tmpdir = environ.get("TMPDIR", "")
    if not share.is_alone:
        others = {name: value for name, value in environ.items() if name not in inherited}
        environ |= _own_folders(environ, site_folders.find(others, known, share.ids), scratch, staged_before)
    if parent := _parent_of_tasks_tmpdir(tmpdir, share, known):
        own = scratch.shortened(scratch.folder_in(parent))
        environ |= {name: own for name in TMPDIR_NAMES if name == "TMPDIR" or name in inherited}
    else:
        with contextlib.suppress(OSError):  # Snakemake has made the rule's own `tmpdir` on the first node only.
            os.makedirs(tmpdir, exist_ok=True)
    if share.has_container_gpus:
        devices.show_in_containers(environ)
    job_ids.give_own(environ, share)
    devices.export(environ, {"SNAKEMAKE_GPU_NODE": node})
    return scratch


def _parent_of_tasks_tmpdir(tmpdir: str, share: JobShare, known: Origins) -> str | None:
    """The folder in which a task that starts with that $TMPDIR gets the job's own. None if the rule has chosen it."""
    if not tmpdir or wrapped.is_own_folder(tmpdir, share):
        return share.tmpdir if os.path.isdir(share.tmpdir) else str(NODE_TMP)
    is_sites = os.path.isdir(tmpdir) and variables.digest("TMPDIR", tmpdir) not in known.users
    return tmpdir if is_sites else None


def _own_folders(
    environ: Mapping[str, str], cleanups: dict[str, Cleanup], scratch: Scratch, staged_before: float
) -> dict[str, str]:
    """The job's own folder for each of those variables."""
    folders = {}
    for name, cleanup in cleanups.items():
        folders[name] = scratch.folder_in(environ[name], cleanup, staged_before)
        if environ[name].endswith("/"):  # Scripts may count on that.
            folders[name] += "/"
    return folders


def _keep_caches(environ: dict[str, str], tmpdir: str) -> None:
    """Point each cache to where a plain job has it: in `tmpdir`, or in /tmp for a container, which may not see that."""
    for variable, name in _CACHES.items():
        if variable not in environ:
            name = name.format(user=site_folders.user_name())
            devices.export(environ, {variable: str(NODE_TMP / name)})
            environ[variable] = os.path.join(tmpdir, name)
