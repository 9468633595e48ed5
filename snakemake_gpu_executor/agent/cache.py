"""The allocation's folder on each node, `$SNAKEMAKE_GPU_CACHE`, and the caches that programs keep for later jobs.

The folder is made and removed like a job's scratch, under a number that stands for the allocation. So a later worker
sweeps it away if the allocation is killed.
"""

import contextlib
import os
import secrets
import tempfile
from pathlib import Path

from snakemake_gpu_executor.agent import compile_lock, scratch
from snakemake_gpu_executor.agent.scratch import NODE_TMP, JobScratch
from snakemake_gpu_executor.protocol.messages import JobShare
from snakemake_gpu_executor.protocol.paths import AllocationFolder
from snakemake_gpu_executor.schedulers import devices, job_ids

CACHE = "SNAKEMAKE_GPU_CACHE"
JAX_CACHE = "JAX_COMPILATION_CACHE_DIR"

# Programs that keep a cache for later jobs in the temporary folder: the variable for each, and its default name there.
_CACHES_IN_TMPDIR = {
    "TORCHINDUCTOR_CACHE_DIR": "torchinductor_{user}",
    "CUTE_DSL_CACHE_DIR": "{user}/cutlass_python_cache",
    "TFHUB_CACHE_DIR": "tfhub_modules",
    "DATA_GYM_CACHE_DIR": "data-gym-cache",
    "FASTEMBED_CACHE_PATH": "fastembed_cache",
}

# Every Python of a sharer runs this file as it starts, so it suits any release. It then makes way for the
# environment's own file of that name.
_SITECUSTOMIZE = """\
import os, sys

folder = os.path.dirname(__file__)
if sys.version_info >= (3, 7):
    import _snakemake_gpu_compile_lock

    _snakemake_gpu_compile_lock.install(folder)
sys.path[:] = [entry for entry in sys.path if entry != folder]
this = sys.modules.pop("sitecustomize")
try:
    import sitecustomize
except ImportError:
    sys.modules["sitecustomize"] = this
"""


def number(allocation: str) -> int:
    """Return the number under which an allocation's folder is named and recorded."""
    return job_ids.number(allocation, 0)


def hold(folder: AllocationFolder) -> None:
    """Make the folder on the agent's node, where no sweep removes it for as long as this process lives."""
    held = JobScratch(number(str(folder.path)))
    held.hold()
    with contextlib.suppress(OSError):  # The jobs will say what is wrong with the temporary folder.
        held.folder_in(tempfile.gettempdir())


def remove_here(folder: AllocationFolder) -> None:
    """Remove the folder from this node. It is moved away first, so that a job that starts finds all of it or none."""
    own_number = number(str(folder.path))
    name = job_ids.folder_name(own_number)
    removed = JobScratch(secrets.choice(job_ids.NUMBERS))
    removed.hold()
    with contextlib.suppress(OSError):  # The node has no such folder, or another worker has moved it.
        parent = tempfile.gettempdir()
        os.rename(os.path.join(parent, name), os.path.join(removed.folder_in(parent), name))
    scratch.remove_folders_of(own_number)
    removed.remove()


def make(share: JobShare) -> str:
    """Return the folder, and make it if this is the allocation's first job or task on this node."""
    parent = scratch.node_tmpdir(share)
    path = os.path.join(parent, job_ids.folder_name(number(share.allocation)))
    if not os.path.isdir(path) or os.lstat(path).st_uid != os.getuid():
        JobScratch(number(share.allocation), ends_at=share.allocation_ends_at).folder_in(parent)
    return path


def add_variables(environ: dict[str, str], share: JobShare, *, is_tmpdir_scratch: bool) -> None:
    """Name the folder, and give each cache that the user has not placed the place where it lasts longest."""
    folder = make(share)
    devices.export(environ, {CACHE: folder})
    for variable, template in _CACHES_IN_TMPDIR.items():
        name = template.format(user=scratch.user_name())
        if variable in environ:
            continue
        if is_tmpdir_scratch:
            environ[variable] = os.path.join(folder, name)
        else:  # A plain job has the cache there. A container may see only /tmp.
            devices.export(environ, {variable: str(NODE_TMP / name)})
            environ[variable] = os.path.join(share.tmpdir, name)
    # The tasks of one job autotune together, and would wait for ever for one that has found its result in a cache.
    if share.layout.gpus and not share.layout.launched and JAX_CACHE not in environ:
        # A container gets these only as it gets any variable, so that its image's own values win.
        environ[JAX_CACHE] = os.path.join(folder, "jax")
        environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
        # JAX only warns if it cannot write there, as in a container or on a full disk. XLA's caches would fail the job.
        environ.setdefault("JAX_PERSISTENT_CACHE_ENABLE_XLA_CACHES", "none")
    if share.layout.fraction:
        with contextlib.suppress(OSError):  # A full disk must not fail a job that has no use for the lock.
            environ[compile_lock.VARIABLE] = _install_compile_lock(Path(folder))


def _install_compile_lock(cache: Path) -> str:
    """Return the folder that makes a Python use `compile_lock` if it is on the PYTHONPATH."""
    folder = cache / "compile-lock"
    if not folder.exists():
        new = Path(tempfile.mkdtemp(dir=cache))
        (new / "_snakemake_gpu_compile_lock.py").write_bytes(Path(compile_lock.__file__).read_bytes())
        (new / "sitecustomize.py").write_text(_SITECUSTOMIZE)
        try:
            new.rename(folder)
        except OSError:  # A neighbour was quicker.
            scratch.remove_whole(str(new))
    return str(folder)
