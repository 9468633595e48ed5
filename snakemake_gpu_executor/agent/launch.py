"""`snakemake-gpu launch`, which starts a job's tasks on exactly its share, and tells them their ranks and port.

The scheduler's launcher starts `task` once for each rank. Orders and reports travel through a `TaskFolder` on the
shared file system.
"""

import contextlib
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from snakemake_gpu_executor.agent import LAUNCH
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.results import Device
from snakemake_gpu_executor.model.shapes import Layout
from snakemake_gpu_executor.protocol import jsonl, variables
from snakemake_gpu_executor.protocol.agent_config import AgentConfig
from snakemake_gpu_executor.protocol.messages import (
    SHARE,
    Blame,
    FromTask,
    JobShare,
    Kill,
    Launch,
    TaskExited,
    TaskStarted,
    Terminate,
    ToJob,
    Warn,
)
from snakemake_gpu_executor.protocol.paths import AllocationFolder
from snakemake_gpu_executor.schedulers import devices, host_for, job_ids, wrapped
from snakemake_gpu_executor.schedulers.host import Host

# Seconds for which a task's last report is awaited, since the file system may show it late.
LATE_REPORT_TIMEOUT = 10.0
# The same, once one of the scheduler's launchers has failed.
FAILED_LAUNCHER_TIMEOUT = 1.0
# The ports that jobs get. They are below the ephemeral ports, and below PyTorch's defaults.
PORTS = range(20000, 29400)
# So many ports are tried before a node counts as having none free.
MAX_PORT_ATTEMPTS = 500


@dataclass(frozen=True)
class TaskFolder:
    """Holds the orders to a job's tasks, and a file of reports from each task of each launch.

    A task reports twice, with `TaskStarted` and `TaskExited`. Only the latter can mean success.
    """

    path: Path

    @property
    def orders(self) -> Path:
        return self.path / "orders.jsonl"

    def report_file(self, launch: str, rank: int) -> Path:
        return self.path / f"rank-{rank}-{launch}.jsonl"

    def create(self) -> None:
        self.path.mkdir()
        jsonl.append(self.orders)

    def reports(self) -> list[list[FromTask]]:
        """Return the reports so far of each task that was launched."""
        return [jsonl.Reader[FromTask](path, FromTask).poll() for path in sorted(self.path.glob("rank-*"))]

    def _all_reports(self) -> Iterator[FromTask]:
        for reports in self.reports():
            yield from reports

    def exits(self) -> list[TaskExited]:
        return [report for report in self._all_reports() if isinstance(report, TaskExited)]

    def were_warned(self) -> bool:
        """Return whether the tasks have been told that their time is ending."""
        orders = jsonl.Reader[ToJob](self.orders, ToJob).poll()
        return any(isinstance(order, Warn | Terminate) for order in orders)

    def running_launch(self) -> str | None:
        """Return the name of a launch whose first task has started, and not ended."""
        for path in self.path.glob("rank-0-*"):
            if len(jsonl.whole_lines(path)) == 1:
                return path.stem.removeprefix("rank-0-")
        return None

    def devices(self) -> tuple[Device, ...]:
        """Return every GPU that a task has held."""
        held: set[Device] = set()
        for report in self._all_reports():
            if isinstance(report, TaskStarted):
                held.update(report.devices)
        return tuple(sorted(held))

    def blame(self) -> Blame | None:
        """Return whose lack of memory got a task killed, if any was."""
        for report in self.exits():
            if report.out_of_memory:
                return report.out_of_memory
        return None

    def unkillable(self) -> str | None:
        """Name the processes of a task that could not be killed, if any task has left some."""
        return next((report.unkillable for report in self.exits() if report.unkillable), None)

    def left_mb(self) -> int:
        """Return the most that a task has left in shared memory."""
        return max((report.left_mb for report in self.exits()), default=0)

    def end_tasks(self, job: str) -> None:
        """Kill the tasks, which on other nodes may have outlived their launcher, and wait for their reports.

        The wait is limited, since a task that was killed outright never reports.
        """
        give_up_at = time.monotonic() + LATE_REPORT_TIMEOUT
        with contextlib.suppress(OSError):
            jsonl.append(self.orders, Kill(job))
        while any(len(reports) == 1 for reports in self.reports()) and time.monotonic() < give_up_at:
            time.sleep(0.2)


def launch(command: list[str]) -> int:
    """Run the command once for each of the job's tasks. Return 0, or the exit code of the first that fails."""
    if SHARE not in os.environ:
        raise GpuError("`snakemake-gpu launch` works in a rule's command, under `snakemake --executor gpu`.")
    if LAUNCH in os.environ:
        raise GpuError("This is already a launched task. Call `snakemake-gpu launch` from the rule's command.")
    share: JobShare = jsonl.decode(os.environ[SHARE], JobShare, SHARE)
    port, port_lock = claim_port()
    # This process runs on the job's first node, as rank 0 will.
    master = socket.gethostname() if len(share.layout.parts) > 1 else "127.0.0.1"
    if share.tasks is None:
        port_lock.set_inheritable(True)
        _become_only_task(command, share, port=port, master=master)

    folder = AllocationFolder(Path(share.allocation))
    host = host_for(AgentConfig.read(folder.config))
    tasks = TaskFolder(Path(share.tasks))
    description = Launch(
        name=f"{os.getpid()}-{time.monotonic_ns()}",
        command=tuple(command),
        port=port,
        master=master,
        directory=os.getcwd(),
        folders=variables.folder_digests(os.environ),
    )
    task_count = len(share.layout.ranks())
    report_files = [tasks.report_file(description.name, rank) for rank in range(task_count)]
    for report_file in report_files:
        jsonl.append(report_file)
    launchers = _start_launchers(description, share, host, folder)

    # TERM goes to each task as an order, so that the task gets its grace time.
    signal.signal(signal.SIGTERM, lambda *_: jsonl.append(tasks.orders, Terminate(share.job, description.name)))
    code = _wait_for_tasks(launchers, report_files, tasks)
    if code:
        jsonl.append(tasks.orders, Kill(share.job, description.name))
    for launcher in launchers:
        launcher.wait()
    return code


def _become_only_task(command: list[str], share: JobShare, *, port: int, master: str) -> NoReturn:
    """Execute the command of a job with one task. This process already holds the job's share."""
    plain = dict(os.environ)
    devices.export(os.environ, task_variables(share.layout, rank=0, port=port, master=master, command=command))
    wrapped.note_replaced(share, plain, os.environ)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        raise GpuError(f"{command[0]} cannot be run: {error.strerror}.") from None


def _start_launchers(
    description: Launch, share: JobShare, host: Host, folder: AllocationFolder
) -> list[subprocess.Popen[bytes]]:
    """Start the scheduler's commands that between them start every task."""
    environ = host.step_environment(job_ids.with_real(os.environ, share.ids))
    # The command travels in the environment, where no scheduler's launcher can take it for its own syntax.
    environ[LAUNCH] = jsonl.as_variable(description)
    # These tasks need no wrapper to give them the job's id.
    search_path = os.pathsep.join(wrapped.search_path(environ, without=folder))
    launchers = []
    for argv in host.task_commands(share.layout, [sys.executable, "-m", "snakemake_gpu_executor.agent.task"]):
        program = shutil.which(argv[0], path=search_path)
        launchers.append(subprocess.Popen(argv, executable=program, env=environ, stdin=subprocess.DEVNULL))
    return launchers


def _wait_for_tasks(launchers: list[subprocess.Popen[bytes]], report_files: list[Path], tasks: TaskFolder) -> int:
    """Return 0 once every task has reported success, or else the exit code of the first that fails."""
    running = {rank: jsonl.Reader[FromTask](path, FromTask) for rank, path in enumerate(report_files)}
    began = time.monotonic()
    launchers_ended_at = None
    first_failure = 0
    while True:
        for rank, reader in list(running.items()):
            for report in reader.poll():
                if not isinstance(report, TaskExited):
                    continue
                del running[rank]
                if report.code == 0:
                    continue
                first_failure = first_failure or _as_shell_code(report.code)
                # After a signal or a warning the other tasks are left to run, since one may be saving a checkpoint.
                if not report.was_ended and not tasks.were_warned():
                    print(f"snakemake-gpu launch: task {rank} failed; ending the others.", file=sys.stderr)
                    return first_failure
        if not running:
            return first_failure

        codes = [launcher.poll() for launcher in launchers]
        has_failed_launcher = any(codes)
        if has_failed_launcher or None not in codes:
            if launchers_ended_at is None:
                launchers_ended_at = time.monotonic()
            timeout = FAILED_LAUNCHER_TIMEOUT if has_failed_launcher else LATE_REPORT_TIMEOUT
            if time.monotonic() - launchers_ended_at > timeout:
                print(
                    f"snakemake-gpu launch: a task was lost; no exit code came from {sorted(running)}.", file=sys.stderr
                )
                return 1
        # The second term keeps the reads to 200 files a second, however many tasks there are.
        time.sleep(jsonl.poll_interval(time.monotonic() - began) + len(running) / 200)


def _as_shell_code(code: int) -> int:
    """Return an exit code as a shell gives it, with 128 + N for signal N."""
    return code if code >= 0 else 128 - code


# Where a job's processes meet, and the variables from which the frameworks learn that and their ranks


def claim_port() -> tuple[int, socket.socket]:
    """Return a free port, and a lock on it that every job on this node respects until the socket is closed."""
    for port in random.SystemRandom().sample(PORTS, MAX_PORT_ATTEMPTS):
        lock = socket.socket(socket.AF_UNIX)
        try:
            lock.bind(f"\0snakemake-gpu-port-{port}")  # An abstract name needs no file, and goes with its process.
            with socket.socket() as probe:
                probe.bind(("127.0.0.1", port))
        except OSError:
            lock.close()
        else:
            return port, lock
    raise GpuError(f"No port from {PORTS.start} to {PORTS.stop - 1} is free on this node for MASTER_PORT.")


def port_variables(layout: Layout, port: int) -> dict[str, str]:
    """Return variables that replace the frameworks' default ports, which are fixed or follow the allocation's id."""
    values = {}
    # On several nodes the site's launcher orders them, and it is not known which will be the first.
    if len(layout.parts) == 1:
        values["PET_RDZV_ENDPOINT"] = f"127.0.0.1:{port}"
    for name in ("MASTER_PORT", "PET_MASTER_PORT", "JAX_COORDINATOR_PORT"):
        values[name] = str(port)
    return values


def task_variables(layout: Layout, *, rank: int, port: int, master: str, command: Sequence[str]) -> dict[str, str]:
    """Return the variables that tell PyTorch, torchrun (PET_*) and JAX a task's place in its job."""
    ranks = layout.ranks()
    part, local_rank = ranks[rank]
    values = port_variables(layout, port) | {
        "RANK": str(rank),
        "LOCAL_RANK": str(local_rank),
        "NODE_RANK": str(layout.parts.index(part)),
        "WORLD_SIZE": str(len(ranks)),
        "LOCAL_WORLD_SIZE": str(part.tasks),
        "MASTER_ADDR": master,
        "PET_RDZV_ENDPOINT": f"{master}:{port}",
        "JAX_COORDINATOR_ADDRESS": f"{master}:{port}",
    }
    # To torchrun, each of its copies is a node. With --standalone it would wait for the others on a port of its own.
    if "--standalone" not in command:
        values["PET_NNODES"] = str(len(ranks))
        values["PET_NODE_RANK"] = str(rank)
    if layout.gpus_per_task:
        values["JAX_LOCAL_DEVICE_IDS"] = ",".join(map(str, range(layout.gpus_per_task)))
    elif part.gpus:
        # The node's GPUs are dealt out in turn: of 4 GPUs, 2 tasks get "0,2" and "1,3".
        indices = range(local_rank % part.gpus, part.gpus, part.tasks)
        values["JAX_LOCAL_DEVICE_IDS"] = ",".join(map(str, indices))
    return values
