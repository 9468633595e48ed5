"""What the stand-ins share: the site's description, and a file for each process on a GPU.

The faults are `no_nvml`, `foreign_pids` (as in a container) and `no_daemon`.
"""

import json
import os
from pathlib import Path

STATE = Path(os.environ["GPU_STAND_IN"])
SITE = json.loads((STATE / "site").read_text())
NODE = os.environ.get("SLURMD_NODENAME") or os.environ.get("STAND_IN_HOST") or "here"
TOTAL_MB = SITE["total_mb"][NODE] if isinstance(SITE["total_mb"], dict) else SITE["total_mb"]
CONTEXT_MB = 514


def uuid(token):
    return f"GPU-{NODE}-{token}" if token.isdigit() else token


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def is_descendant(pid):
    try:
        while pid not in (0, os.getpid()):
            pid = int(Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()[1])
    except OSError:
        return False
    return pid != 0


def write(name, record):
    (STATE / f".{name}").write_text(json.dumps(record))
    (STATE / f".{name}").rename(STATE / name)


def users(**wanted):
    records = (json.loads(path.read_text()) for path in STATE.glob("user-*"))
    return [user for user in records if wanted.items() <= user.items() and is_alive(user["pid"])]


def daemon():
    """The one that this process's environment leads to."""
    records = (json.loads(path.read_text()) for path in STATE.glob("daemon-*"))
    folder = os.environ.get("CUDA_MPS_PIPE_DIRECTORY")
    return next((found for found in records if found["folder"] == folder and is_alive(found["pids"][0])), None)
