"""`snakemake-gpu launch`: starts a job's tasks on exactly its share."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from snakemake_gpu_executor.agent import rendezvous
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.job import Device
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

LAUNCH = "SNAKEMAKE_GPU_LAUNCH"  # set for all that one launch starts
LATE_REPORTS = 10.0


@dataclass(frozen=True)
class TaskFolder:
    """Orders to a job's tasks, and a report from each. Only such a report means success."""

    path: Path

    @property
    def orders(self) -> Path:
        return self.path / "orders.jsonl"

    def report(self, launch: str, rank: int) -> Path:
        return self.path / f"rank-{rank}-{launch}.jsonl"

    def create(self) -> None:
        self.path.mkdir()
        jsonl.append(self.orders)

    def reports(self) -> list[list[FromTask]]:
        return [jsonl.Reader[FromTask](path, FromTask).poll() for path in sorted(self.path.glob("rank-*"))]

    def is_winding_up(self) -> bool:
        """Whether the tasks have been told that their time is ending."""
        return any(isinstance(order, Warn | Terminate) for order in jsonl.Reader[ToJob](self.orders, ToJob).poll())

    def running_launch(self) -> str | None:
        """One whose first task has started, and not ended."""
        firsts = (path for path in self.path.glob("rank-0-*") if len(jsonl.whole_lines(path)) == 1)
        return next((path.stem.removeprefix("rank-0-") for path in firsts), None)

    def devices(self) -> tuple[Device, ...]:
        starts = (report for reports in self.reports() for report in reports if isinstance(report, TaskStarted))
        return tuple(sorted({device for start in starts for device in start.devices}))

    def _exits(self) -> list[TaskExited]:
        return [report for reports in self.reports() for report in reports if isinstance(report, TaskExited)]

    def blame(self) -> Blame | None:
        return next((end.out_of_memory for end in self._exits() if end.out_of_memory), None)

    def left_mb(self) -> int:
        return max((end.left_mb for end in self._exits()), default=0)

    def end_tasks(self, job: str) -> None:
        """Tasks on other nodes may have outlived their launcher. One that is killed outright never reports."""
        give_up_at = time.monotonic() + LATE_REPORTS
        with contextlib.suppress(OSError):
            jsonl.append(self.orders, Kill(job))
        while any(len(reports) == 1 for reports in self.reports()) and time.monotonic() < give_up_at:
            time.sleep(0.2)


def launch(command: list[str]) -> int:
    if SHARE not in os.environ:
        raise GpuError("`snakemake-gpu launch` works in a rule's command, under `snakemake --executor gpu`.")
    if LAUNCH in os.environ:
        raise GpuError("This is already a launched task. Call `snakemake-gpu launch` from the rule's command.")
    share: JobShare = jsonl.decode(os.environ[SHARE], JobShare, SHARE)
    layout = share.layout
    port, claim = rendezvous.claim_port()
    master = rendezvous.master(layout)
    if share.tasks is None:  # one task, and this process already holds its share
        plain = dict(os.environ)
        devices.export(os.environ, rendezvous.task_variables(layout, 0, port, master, command))
        wrapped.note_replaced(share, plain, os.environ)
        claim.set_inheritable(True)
        try:
            os.execvp(command[0], command)
        except OSError as error:
            raise GpuError(f"{command[0]} cannot be run: {error.strerror}.") from None

    folder = AllocationFolder(Path(share.allocation))
    host = host_for(AgentConfig.read(folder.config))
    tasks, name = TaskFolder(Path(share.tasks)), f"{os.getpid()}-{time.monotonic_ns()}"
    reports = [tasks.report(name, rank) for rank in range(len(layout.ranks()))]
    for report in reports:
        jsonl.append(report)
    # The command travels in the environment, where no scheduler's launcher can take it for its own syntax.
    environ = host.step_environment(job_ids.with_real(os.environ, share.ids))
    described = Launch(name, tuple(command), port, master, os.getcwd(), variables.folder_digests(os.environ))
    environ[LAUNCH] = jsonl.as_variable(described)
    # Our own tasks need no wrapper to give them the job's id.
    search = os.pathsep.join(wrapped.search_path(environ, without=folder))
    starters = [
        subprocess.Popen(argv, executable=shutil.which(argv[0], path=search), env=environ, stdin=subprocess.DEVNULL)
        for argv in host.task_commands(layout, [sys.executable, "-m", "snakemake_gpu_executor.agent.task"])
    ]
    # Each task hears of the job's end from its own supervisor, and should get its grace time.
    signal.signal(signal.SIGTERM, lambda *_: jsonl.append(tasks.orders, Terminate(share.job, name)))
    code = _wait(starters, reports, tasks)
    if code:
        jsonl.append(tasks.orders, Kill(share.job, name))
    for starter in starters:
        starter.wait()
    return code


def _wait(starters: list[subprocess.Popen[bytes]], reports: list[Path], tasks: TaskFolder) -> int:
    """0 once every task has reported success; else the exit code of the first that fails."""
    waiting = {rank: jsonl.Reader[FromTask](report, FromTask) for rank, report in enumerate(reports)}
    began, silent_since, failure = time.monotonic(), None, 0
    while True:
        for rank, reader in list(waiting.items()):
            for code, ending in ((r.code, r.was_ended) for r in reader.poll() if isinstance(r, TaskExited)):
                del waiting[rank]
                failure = failure or (code if code >= 0 else 128 - code)
                if code and not (ending or tasks.is_winding_up()):  # else another may be saving a checkpoint
                    print(f"snakemake-gpu launch: task {rank} failed; ending the others.", file=sys.stderr)
                    return failure
        if not waiting:
            return failure
        codes = [starter.poll() for starter in starters]
        if any(codes) or None not in codes:
            silent_since = silent_since or time.monotonic()
            if time.monotonic() - silent_since > (1 if any(codes) else LATE_REPORTS):
                print(f"snakemake-gpu launch: a task was lost; {sorted(waiting)} never ended.", file=sys.stderr)
                return 1
        time.sleep(jsonl.poll_interval(time.monotonic() - began) + len(waiting) / 200)
