"""Runs NVIDIA's Multi-Process Service (MPS) for the jobs that share a step's GPU.

The worker has an `MpsService`, which starts the daemon by way of a *keeper*. The keeper is this module as a program.
It holds the daemon for as long as its own input is open, so the daemon ends however the worker does. Each job's
supervisor has an `MpsClient`.
"""

import contextlib
import fcntl
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from snakemake_gpu_executor.agent import processes, usage
from snakemake_gpu_executor.agent.scratch import JobScratch
from snakemake_gpu_executor.schedulers import devices, job_ids

CONTROL = "nvidia-cuda-mps-control"
PIPE_DIRECTORY = "CUDA_MPS_PIPE_DIRECTORY"
LOG_DIRECTORY = "CUDA_MPS_LOG_DIRECTORY"
MEMORY_LIMIT = "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"
# A daemon that was given no folder, such as the site's own, leaves this file.
DEFAULT_PID_FILE = Path("/tmp/nvidia-mps/nvidia-cuda-mps-control.pid")
# Seconds that the daemon gets to answer a command.
COMMAND_TIMEOUT = 5.0
# Seconds that the daemon gets to start.
START_TIMEOUT = 30
# Seconds that a terminated client's last kernel gets, which includes waiting for those of its neighbours.
LAST_KERNEL_SECONDS = 5.0

WarnUser = Callable[[str], None]


def _folder_variables(folder: Path) -> dict[str, str]:
    return {PIPE_DIRECTORY: str(folder), LOG_DIRECTORY: str(folder)}


def ask(folder: Path, command: str) -> list[str] | None:
    """Send a command to the daemon in that folder. Return its answer split at white space, or None if it gives none."""
    try:
        with open(folder / "turn", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # The control program fails if another is talking to the daemon.
            finished = subprocess.run(
                [CONTROL],
                input=command + "\n",
                env=os.environ | _folder_variables(folder),
                capture_output=True,
                text=True,
                timeout=COMMAND_TIMEOUT,
                check=True,
            )
    except (OSError, subprocess.SubprocessError):
        return None
    return finished.stdout.split()


@dataclass(frozen=True)
class MpsDaemon:
    folder: Path
    token: str  # Under this token a job finds the GPU, whether or not it reaches the daemon.

    def servers(self) -> list[str] | None:
        """Return the process ids of the daemon's servers, or None if it does not answer."""
        return ask(self.folder, "get_server_list")

    def clients(self) -> dict[int, str]:
        """Return the server of each client, by the client's process id."""
        clients = {}
        for server in self.servers() or []:
            for pid in ask(self.folder, f"get_client_list {server}") or []:
                if pid.isdigit():
                    clients[int(pid)] = server
        return clients

    def takes_clients(self) -> bool:
        """Return whether a new client would be served.

        After a fault the daemon refuses clients until the old ones have gone, and a program may then use the CPU.
        """
        servers = self.servers()
        if servers is None:
            return False
        return all(ask(self.folder, f"get_server_status {server}") != ["FAULT"] for server in servers)

    def fault_count(self) -> int:
        try:
            return (self.folder / "server.log").read_bytes().count(b"fatal GPU error")
        except OSError:
            return 0


class MpsService:
    """A worker's daemon, which starts with the first job that shares the GPU and stops before one that does not."""

    def __init__(self, warn: WarnUser) -> None:
        self._warn = warn
        self._keeper: subprocess.Popen[str] | None = None
        self._daemon: MpsDaemon | None = None
        self._has_failed = False

    @property
    def pids(self) -> set[int]:
        """The worker's children that belong to MPS."""
        return {self._keeper.pid} if self._keeper else set()

    def daemon_for(self, tokens: Sequence[str]) -> MpsDaemon | None:
        """Return the daemon, and start it if need be. A start that fails is reported once, and not tried again."""
        if self._daemon or self._has_failed:
            return self._daemon
        if why_not := self._start(tokens):
            self._has_failed = True
            self._warn(f"The plugin starts no MPS daemon for jobs that share a GPU, since {why_not}.")
            self.stop()
        return self._daemon

    def stop(self) -> None:
        """End the daemon. Call this only while no job runs, since it ends all of the worker's descendants."""
        keeper = self._keeper
        if not keeper:
            return
        self._keeper = None
        self._daemon = None
        keeper.communicate()
        processes.end_all(processes.descendants)  # A keeper that was killed has left the daemon to the worker.
        processes.reap()

    def _start(self, tokens: Sequence[str]) -> str | None:
        """Start the daemon, or return why that cannot be done."""
        if PIPE_DIRECTORY in os.environ or DEFAULT_PID_FILE.exists():
            return "the site runs its own"
        if not shutil.which(CONTROL):
            return f"{CONTROL} is not on the node's PATH"
        with usage.opened_gpus(tokens) as gpus:
            if not gpus:
                return "NVML does not show the GPU"
            uuid = gpus[0].uuid()
        self._keeper = subprocess.Popen(
            [sys.executable, "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {devices.CUDA: uuid},
            start_new_session=True,
        )
        assert self._keeper.stdout
        answer = self._keeper.stdout.readline().strip()
        if not os.path.isabs(answer):
            return f"{CONTROL} does not start. {answer}".rstrip(". ")
        # A client counts among the daemon's GPUs, so of all indices only 0 means the same with and without it.
        token = "0" if tokens[0] == "0" else uuid
        self._daemon = MpsDaemon(Path(answer), token)
        return None


class MpsClient:
    """A job under a daemon."""

    def __init__(self, daemon: MpsDaemon, warn: WarnUser) -> None:
        self._daemon = daemon
        self._warn = warn
        self._faults_at_start = daemon.fault_count()
        self._is_checked = False

    def add_variables(self, environ: dict[str, str], limit_mb: int) -> None:
        """Lead the job's processes to the daemon, and limit the GPU memory of each unless `limit_mb` is 0."""
        token = self._daemon.token
        devices.narrow(environ, [token])
        devices.export(environ, _folder_variables(self._daemon.folder))
        if limit_mb:
            devices.export_defaults(environ, {MEMORY_LIMIT: f"{token}={limit_mb}M"})

    def check_connected(self, pids_on_gpu: Collection[int], rule: str) -> None:
        """Warn if the job uses the GPU past the daemon. A process that cannot reach it goes on, and says nothing."""
        if self._is_checked or not pids_on_gpu:
            return
        unconnected = set(pids_on_gpu) - self._daemon.clients().keys()
        if unconnected and not any(map(psutil.pid_exists, unconnected)):
            return  # The processes have just ended, so the next sample must tell.
        self._is_checked = True
        if unconnected:
            self._warn(
                f"Jobs of rule {rule} do not reach the MPS daemon, so they take turns on the GPU and have no "
                f"memory limit. A container must keep ${PIPE_DIRECTORY} and see that folder, which is in $TMPDIR."
            )

    def disconnect(self, find: processes.Finder) -> None:
        """Take processes off the GPU before they are killed. One that ends with work there ends all its neighbours.

        The server answers `terminate_client` while the client's last kernel still runs, and nothing shows when that is
        over. So the processes are stopped for a while, which also keeps them from exiting of the error that they get.
        """
        stopped: list[psutil.Process] = []
        terminated: set[psutil.Process] = set()
        while True:
            servers = self._daemon.clients()
            clients = {process for process in find() if process.pid in servers} - terminated
            if not clients:
                break
            processes.send_signal(clients, signal.SIGCONT)  # A client must run to be terminated.
            for client in clients:
                ask(self._daemon.folder, f"terminate_client {servers[client.pid]} {client.pid}")
                processes.send_signal([client], signal.SIGSTOP)
            terminated |= clients
            stopped = find()
            processes.send_signal(stopped, signal.SIGSTOP)
        until = time.monotonic() + LAST_KERNEL_SECONDS
        while terminated and time.monotonic() < until and any(map(_is_at_work, self._daemon.clients())):
            time.sleep(0.2)
        processes.send_signal(stopped, signal.SIGCONT)

    def saw_fault(self) -> bool:
        """Return whether the GPU had a fatal fault, or the daemon has ended, since the job began."""
        return self._daemon.fault_count() > self._faults_at_start or self._daemon.servers() is None


def _is_at_work(pid: int) -> bool:
    """Return whether a client needs protecting, which one that is itself stopped to be killed does not."""
    try:
        return psutil.Process(pid).status() not in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False


# The keeper


def _keep_daemon() -> None:
    """Start a daemon, and hold it until the input closes. Print one line: the daemon's folder, or why there is none."""
    processes.adopt_orphans()  # The daemon forks itself away.
    for number in processes.CANCELLING_SIGNALS:  # Jobs may need the GPU in their grace time.
        signal.signal(number, lambda *_: None)
    scratch = JobScratch(secrets.choice(job_ids.NUMBERS))
    scratch.hold()
    folder = Path(scratch.shortened(scratch.folder_in(tempfile.gettempdir())))
    try:
        if error := _start_daemon(folder):
            print("It said:", error, flush=True)
            return
        print(folder, flush=True)
        sys.stdin.read()
        ask(folder, "quit")
    finally:
        processes.end_all(processes.descendants)
        processes.reap()
        scratch.remove()


def _start_daemon(folder: Path) -> str | None:
    """Start a daemon in that folder. If it then does not answer, return the end of what it printed."""
    with tempfile.TemporaryFile("w+", errors="replace") as output:  # The daemon would keep a pipe open.
        with contextlib.suppress(subprocess.TimeoutExpired):
            subprocess.run(
                [CONTROL, "-d"],
                env=os.environ | _folder_variables(folder),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                timeout=START_TIMEOUT,
            )
        if ask(folder, "get_server_list") is not None:
            return None
        output.seek(0)
        return " ".join(output.read().split())[-300:] or "nothing"


if __name__ == "__main__":
    _keep_daemon()
