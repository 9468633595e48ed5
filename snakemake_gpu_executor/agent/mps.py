"""NVIDIA's Multi-Process Service for the jobs that share a step's GPU."""

import contextlib
import fcntl
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from snakemake_gpu_executor.agent import nvml, processes
from snakemake_gpu_executor.schedulers import devices

CONTROL = "nvidia-cuda-mps-control"
PIPES, LOGS, LIMIT = "CUDA_MPS_PIPE_DIRECTORY", "CUDA_MPS_LOG_DIRECTORY", "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"
SITES_DAEMON = Path("/tmp/nvidia-mps/nvidia-cuda-mps-control.pid")  # where one with no folder of its own is
TIMEOUT = 5.0

Say = Callable[[str], None]


def folders(folder: Path) -> dict[str, str]:
    return dict.fromkeys((PIPES, LOGS), str(folder))


def ask(folder: Path, command: str) -> list[str] | None:
    """The words of the daemon's answer, or None if it gives none."""
    with contextlib.suppress(OSError, subprocess.SubprocessError), open(folder / "turn", "w") as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)  # the program fails if another is talking to the daemon
        environ = os.environ | folders(folder)
        done = subprocess.run(
            [CONTROL], input=command + "\n", env=environ, capture_output=True, text=True, timeout=TIMEOUT, check=True
        )
        return done.stdout.split()
    return None


@dataclass(frozen=True)
class Daemon:
    folder: Path
    token: str  # under which a job finds the GPU, whether or not it reaches the daemon

    def servers(self) -> list[str] | None:
        return ask(self.folder, "get_server_list")

    def clients(self) -> dict[int, str]:
        """With the server of each."""
        listed = ((server, ask(self.folder, f"get_client_list {server}") or ()) for server in self.servers() or ())
        return {int(pid): server for server, pids in listed for pid in pids if pid.isdigit()}

    def takes_clients(self) -> bool:
        """After a fault it refuses them until the old ones have gone, and a program may then settle for the CPU."""
        servers = self.servers()
        return servers is not None and all(ask(self.folder, f"get_server_status {s}") != ["FAULT"] for s in servers)

    def faults(self) -> int:
        with contextlib.suppress(OSError):
            return (self.folder / "server.log").read_bytes().count(b"fatal GPU error")
        return 0


class Service:
    """A worker's. Its daemon starts with the first job that shares, and stops before one that does not."""

    def __init__(self, say: Say) -> None:
        self._say = say
        self._keeper: subprocess.Popen[str] | None = None
        self._daemon: Daemon | None = None
        self._has_failed = False

    @property
    def pids(self) -> set[int]:
        return {self._keeper.pid} if self._keeper else set()

    def daemon_for(self, tokens: Sequence[str]) -> Daemon | None:
        if not (self._daemon or self._has_failed) and (why_not := self._start(tokens)):
            self._has_failed = True
            self._say(f"Jobs share GPUs without an MPS daemon of ours, since {why_not}.")
            self.stop()
        return self._daemon

    def stop(self) -> None:
        """Only while no job runs."""
        if keeper := self._keeper:
            self._keeper = self._daemon = None
            keeper.communicate()
            processes.end_all(processes.descendants)  # what a keeper that was killed has left to us
            processes.reap()

    def _start(self, tokens: Sequence[str]) -> str | None:
        if PIPES in os.environ or SITES_DAEMON.exists():
            return "the site runs its own"
        if not shutil.which(CONTROL):
            return f"{CONTROL} is not on the node's PATH"
        with nvml.looking_at(tokens) as gpus:
            if not gpus:
                return "NVML does not show the GPU"
            uuid = gpus[0].uuid()
        self._keeper = keeper = subprocess.Popen(
            [sys.executable, "-m", f"{__name__}_keeper"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {devices.CUDA: uuid},
            start_new_session=True,
        )
        assert keeper.stdout
        if not os.path.isabs(said := keeper.stdout.readline().strip()):
            return f"{CONTROL} does not start. {said}".rstrip(". ")
        # A client counts among the daemon's GPUs, so of all indices only 0 means the same with and without it.
        self._daemon = Daemon(Path(said), "0" if tokens[0] == "0" else uuid)
        return None


class Client:
    """A job under a daemon."""

    def __init__(self, daemon: Daemon, say: Say) -> None:
        self._daemon, self._say = daemon, say
        self._faults, self._is_checked = daemon.faults(), False

    def join(self, environ: dict[str, str], limit_mb: int | None) -> None:
        token = self._daemon.token
        devices.narrow(environ, [token])
        devices.export(environ, folders(self._daemon.folder))
        if limit_mb:
            devices.export_defaults(environ, {LIMIT: f"{token}={limit_mb}M"})

    def check(self, on_gpu: Collection[int], rule: str) -> None:
        """A process that cannot reach the daemon runs without it, and says nothing."""
        if on_gpu and not self._is_checked:
            outside = set(on_gpu) - self._daemon.clients().keys()
            if not outside or any(map(psutil.pid_exists, outside)):  # else they have just ended
                self._is_checked = True
                if outside:
                    self._say(
                        f"Jobs of rule {rule} do not reach the MPS daemon, so they take turns on the GPU and have no "
                        f"memory limit. A container must keep ${PIPES} and see that folder, which is in $TMPDIR."
                    )

    def leave(self) -> None:
        """Before the job is killed: a client that dies with work on the GPU can bring down the others."""
        ours = {process.pid for process in processes.descendants()}
        for pid, server in self._daemon.clients().items():
            if pid in ours:
                ask(self._daemon.folder, f"terminate_client {server} {pid}")

    def saw_fault(self) -> bool:
        return self._daemon.faults() > self._faults or self._daemon.servers() is None
