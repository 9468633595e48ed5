"""Stand-ins for NVML, the MPS control program and a CUDA program, which behave as those did on an H200."""

import json
import shlex
import sys
from pathlib import Path

import psutil

HERE = Path(__file__).parent


def install(project, total_mb=81559, **faults):
    """Makes the project's `probe` use a GPU. `total_mb` may be a mapping by node. See `gpu_state.py` for the faults."""
    (state := project.path.with_name("gpus")).mkdir(exist_ok=True)
    (state / "site").write_text(json.dumps({"total_mb": total_mb, **faults}))
    project.environment |= {"GPU_STAND_IN": str(state), "PYTHONPATH": str(HERE / "programs")}
    for name, file in (("probe", "cuda_program.py"), ("nvidia-cuda-mps-control", "mps_control.py")):
        project.add_program(name, f'exec {shlex.join([sys.executable, "-S", str(HERE / "programs" / file)])} "$@"')
    return project


def daemons(project):
    """Every daemon that was ever started: its GPU, its folder, and its own and its server's process ids."""
    return [json.loads(path.read_text()) for path in sorted(project.path.with_name("gpus").glob("daemon-*"))]


def leftovers(project):
    found = [Path(daemon["folder"]) for daemon in daemons(project) if Path(daemon["folder"]).exists()]
    return found + [pid for daemon in daemons(project) for pid in daemon["pids"] if psutil.pid_exists(pid)]
