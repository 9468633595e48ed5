"""The process that sets up a job's environment, watches the job, cleans up and reports how it went.

A supervisor ends with its job, unless that leaves a resident process. It then stays that one's parent, and takes the
next job for it. So the process is a descendant like any other, for limits, measurements and signals.
"""

import contextlib
import math
import os
import re
import shutil
import signal
import socket
import tempfile
import time
import traceback
from collections.abc import Sequence
from typing import NoReturn

import psutil
from msgspec import structs

from snakemake_gpu_executor.agent import (
    LAUNCH,
    environment,
    exec_session,
    interpreter,
    launch,
    log_evidence,
    processes,
    scratch,
    usage,
)
from snakemake_gpu_executor.agent.gpu_share import SharedGpu, suspicion
from snakemake_gpu_executor.agent.memory import MEMORY_POLL_INTERVAL, MemoryGuard
from snakemake_gpu_executor.agent.mps import MpsDaemon
from snakemake_gpu_executor.agent.processes import FENCE_POLL_INTERVAL, Channel, ProcessTree, describe_unkillable
from snakemake_gpu_executor.agent.residence import Residence
from snakemake_gpu_executor.protocol import jsonl, visibility
from snakemake_gpu_executor.protocol.gpu_load import LoadFile
from snakemake_gpu_executor.protocol.messages import (
    Cleanup,
    Dependent,
    Exec,
    Exited,
    FromSupervisor,
    JobIds,
    JobShare,
    Kill,
    Order,
    Remark,
    RunJob,
    Started,
    ToWorker,
)
from snakemake_gpu_executor.protocol.paths import AllocationFolder
from snakemake_gpu_executor.schedulers import devices, job_ids
from snakemake_gpu_executor.schedulers.host import Host

# How much of the end of each log is searched for the cause of a failure.
LOG_TAIL_BYTES = 1 << 16

KEPT_FILES_WARNING = (
    "${name} seems to be scratch, so each job has a folder of its own inside it, where what it wrote has been kept. "
    "If jobs are meant to share that folder, put a file into it before they start."
)


WorkerChannel = Channel[FromSupervisor, ToWorker]


def supervise(
    first_job: RunJob, worker: WorkerChannel, host: Host, folder: AllocationFolder, daemon: MpsDaemon | None
) -> NoReturn:
    """Run the job, and after it those that the worker sends for its resident process."""
    residence = None
    if first_job.command.is_resident:
        residence = Residence()
        interpreter.preload_for_resident_jobs()
    orders: Sequence[ToWorker] = [first_job]
    while orders:
        job, *early_orders = orders
        assert isinstance(job, RunJob)
        # The job's fork ends by raising SystemExit through this frame, so no `with` or `finally` may surround it.
        keeps_process = Supervisor(job, worker, host, folder, daemon, residence).run(early_orders)
        orders = _wait_for_job(worker) if keeps_process else []
    if residence:
        residence.close()
    os._exit(0)  # An orderly exit would tear down all of Snakemake's modules, for nothing.


def _wait_for_job(worker: WorkerChannel) -> Sequence[ToWorker]:
    """Return the next job with the orders that came after it, or nothing once the worker has closed its end."""
    while not worker.closed:
        orders = worker.receive()
        for position, order in enumerate(orders):
            if isinstance(order, RunJob):  # Any order before it was for the job that is over.
                return orders[position:]
    return []


class Supervisor:
    """Supervises one job."""

    def __init__(
        self,
        job: RunJob,
        worker: WorkerChannel,
        host: Host,
        folder: AllocationFolder,
        daemon: MpsDaemon | None,
        residence: Residence | None,
    ) -> None:
        self._job = job
        self._residence = residence
        self._unread: list[ToWorker] = []
        self._worker = worker
        self._host = host
        self._folder = folder
        part = job.layout.parts[0]
        self._node = part.node
        self._tokens = devices.held(os.environ, part.devices)
        if job.layout.launched and part.devices is None:
            self._tokens = []  # The tasks' step will hold the GPUs.
        self._held_devices = tuple((self._node, device) for device in host.node_wide(self._tokens))
        self._tree = ProcessTree(folder.fence, host.launchers)
        self._tasks = launch.TaskFolder(folder.path / f"tasks-{job.id}") if job.layout.launched else None
        self._share = self._describe_share()
        self._scratch = scratch.JobScratch.for_share(self._share, part.node)
        self._scratch.hold()

        shares_gpu = bool(job.layout.fraction)
        fills_step = 0 < part.mem_mb <= job.memory.mb
        self._usage = usage.UsageSampler(
            [] if self._tasks else self._tokens,
            shares_gpu=shares_gpu,
            is_watched_closely=shares_gpu or job.gpu.is_measured or job.command.is_resident,
            load_files=[LoadFile(folder, job.job, device) for device in self._held_devices],
            further_processes=self._unsupervised_tasks,
        )
        self._gpu = SharedGpu(job, self._tokens, daemon, warn=lambda text: worker.send(Remark(text)))
        self._memory = MemoryGuard(host, job.memory, shares_step=shares_gpu and not fills_step)

    def _describe_share(self) -> JobShare:
        """Return what the job's tasks and the wrappers of the scheduler's commands need to know about it."""
        job = self._job
        command = job.command
        now = time.time()
        ids = self._job_ids()
        scratch_variables = {}
        if not command.is_solo:  # A job that is alone has the site's folders whole.
            job_files = command.inputs + command.outputs + command.logs
            scratch_variables = scratch.find_scratch_variables(os.environ, job.origins, ids, job_files)
        has_gpus = bool(self._tokens or job.layout.parts[0].gpus)
        return JobShare(
            job=job.job,
            number=job.number,
            layout=job.layout,
            allocation=str(self._folder.path),
            tasks=str(self._tasks.path) if self._tasks else None,
            memory=job.memory,
            ids=ids,
            is_solo=command.is_solo,
            has_container_gpus=has_gpus and not command.chooses_container_gpus,
            started_at=now,
            ends_at=now + min(job.runtime or math.inf, job.allocation_seconds_left),
            allocation_ends_at=now + job.allocation_seconds_left,
            origins=structs.replace(job.origins, users=(), unclear=()),
            tmpdir=tempfile.gettempdir(),
            scratch=scratch_variables,
        )

    def _job_ids(self) -> JobIds | None:
        """Return the job's own id and its allocation's, or None outside of any scheduler."""
        job = self._job
        ids = job_ids.allocation_of(self._host.config.backend, os.environ)
        if not ids:
            return None
        keeps_real_id = job.command.is_solo or job.command.needs_real_id
        return structs.replace(
            ids,
            own=ids.allocation if keeps_real_id else str(job.number),
            step="" if job.layout.launched else self._host.step_id(),
        )

    def run(self, early_orders: list[ToWorker]) -> bool:
        """Run the job, and return whether it has left a resident process for the next."""
        job = self._job
        self._unread = early_orders
        if self._tasks:
            self._tasks.create()
        port, port_lock = launch.claim_port()
        environ = environment.for_job(
            job, self._share, self._host, tokens=self._tokens, job_scratch=self._scratch, port=port
        )
        self._gpu.prepare(environ)
        if self._residence:
            self._residence.add_variable(environ)
        environment.add_share(environ, self._share, self._host)
        if self._residence:
            self._residence.begin_job(job, environ)

        started_at = time.monotonic()
        self._worker.send(Started(job.job, self._held_devices, self._host.step_id()))
        pid = os.fork()
        if pid == 0:
            # The job ends by raising SystemExit through this frame, so no `with` or `finally` may surround it.
            self._become_job(environ, port_lock)
        try:
            code = self._tree.wait(pid, lambda: self._next_orders(environ), self._gpu.disconnect, self._residence)
            report = self._finish(code, time.monotonic() - started_at)
            self._worker.send(report)
        except Exception:
            traceback.print_exc()
            os._exit(0)  # The worker reports a crash, since no `Exited` came.
        if report.keeps_process:
            self._close_job_files(port_lock)
            self._usage.close()
        return report.keeps_process

    def _close_job_files(self, port_lock: socket.socket) -> None:
        self._tree.wakeup.close()
        self._scratch.let_go()
        port_lock.close()

    def _become_job(self, environ: dict[str, str], port_lock: socket.socket) -> NoReturn:
        """In the fork, close what must end with the supervisor, and run the job."""
        self._close_job_files(port_lock)
        os.close(self._worker.read_end)
        if self._residence:
            self._residence.scratch.let_go()
        # A command beside its tasks is the one thing for which the allocation has no memory set aside.
        self._memory.raise_oom_score(kill_first=self._job.layout.launched)
        interpreter.run(self._job.command, self._job.log, environ)

    # While the job runs

    def _next_orders(self, environ: dict[str, str]) -> list[Order]:
        """Wait a moment for orders, check on the job, and return what its process tree and its tasks must do."""
        timeout = MEMORY_POLL_INTERVAL if self._memory.is_watching else FENCE_POLL_INTERVAL / 2
        orders: list[Order] = []
        timeout = min(timeout, self._usage.seconds_to_next_sample())
        if not self._unread and self._tree.wakeup.wait([self._worker], timeout):
            self._unread = self._worker.receive()
        for order in self._unread:
            if isinstance(order, Exec):
                self._start_exec_session(order, environ)
            elif not isinstance(order, RunJob):
                orders.append(order)
        self._unread = []
        if self._worker.closed:
            orders.append(Kill(self._job.job))
        if self._memory.enforce(before_killing=lambda: self._gpu.disconnect(processes.descendants)):
            orders.append(Kill(self._job.job))
        if self._tasks and orders:
            jsonl.append(self._tasks.orders, *orders)
        self._usage.sample_if_due()
        self._gpu.check_mps(self._usage.pids_on_gpu)
        return orders

    def _unsupervised_tasks(self) -> list[psutil.Process]:
        """Return the processes that srun, blaunch or mpirun have started on this node. They inherit the start's id."""
        if not self._tasks:
            return []
        marked = (one for one in psutil.process_iter() if processes.variable(one, job_ids.START_ID) == self._job.id)
        return [one for one in marked if not processes.variable(one, LAUNCH) and not processes.is_descendant(one.pid)]

    def _start_exec_session(self, order: Exec, environ: dict[str, str]) -> None:
        """Run the command beside the job. While tasks run they hold the GPUs, so the first of them starts it."""
        running_launch = self._tasks.running_launch() if self._tasks else None
        if self._tasks and running_launch:
            jsonl.append(self._tasks.orders, structs.replace(order, launch=running_launch))
        else:
            exec_session.start(order, self._folder, environ)

    # After the job

    def _finish(self, code: int, seconds: float) -> Exited:
        """Clean up after the job, and return the facts of its end."""
        job = self._job
        was_ended = self._tree.ending
        if self._tasks:
            self._tasks.end_tasks(job.job)
        self._remove_scratch()
        with contextlib.suppress(OSError):  # A resume tells by this time what the job itself has made.
            os.utime(job.log)

        log_tails = []
        if code or job.gpu.checks_logs:
            log_tails = [_read_tail(log) for log in (job.log, *job.command.logs)]
        if code:
            code = _command_exit_code(log_tails[0], code)
        report = Exited(
            job=job.job,
            code=code,
            seconds=round(seconds, 3),
            devices=self._held_devices,
            was_ended=was_ended,
            allocation_is_ending=False,
            out_of_memory=self._memory.blame(code),
            usage=self._usage.summary(),
            outputs=visibility.stamps(job.command.outputs),
            launched_tasks=None,
            left_mb=self._memory.left_mb(),
            logged_cause=self._gpu.cause_of_failure(log_tails) if code else None,
            logged_gpu_shortage=not code and log_evidence.mentions_lack_of_gpu_memory(log_tails),
            logged_id=self._own_id_in(log_tails) if code else None,
            fixed_paths=scratch.fixed_paths_left(self._share),
            unkillable=describe_unkillable(self._tree.unkillable),
        )
        if self._tasks:
            report = self._add_task_reports(report, self._tasks)
        if self._residence:
            report = structs.replace(report, usage=self._residence.usage.added_to(report.usage))
        is_suspect = not code and suspicion(report, job.gpu)
        if is_suspect:  # The job's Snakemake has marked its outputs as complete, and the run may be dead.
            for output in job.command.outputs:
                scratch.remove_whole(output)
        has_failed = code or was_ended or report.out_of_memory or is_suspect
        self._settle_dependents(has_succeeded=not has_failed)
        if self._tasks:
            shutil.rmtree(self._tasks.path, ignore_errors=True)
        if self._residence:
            report = self._settle_process(report, self._residence, has_succeeded=not has_failed)
        return report

    def _settle_process(self, report: Exited, residence: Residence, *, has_succeeded: bool) -> Exited:
        """Keep the resident process after a success, and otherwise end it."""
        keeps_process = has_succeeded and bool(residence.idle_process())
        if has_succeeded:
            residence.explain(self._job.rule, warn=lambda text: self._worker.send(Remark(text)))
        if not keeps_process:
            residence.end_process()
        return structs.replace(
            report,
            process=residence.use(),
            keeps_process=keeps_process,
            # Shared memory without a name goes with the process.
            left_mb=self._memory.left_in_files_mb() if keeps_process else self._memory.left_mb(),
        )

    def _add_task_reports(self, report: Exited, tasks: launch.TaskFolder) -> Exited:
        # Tasks can fail for a cause of which no signal told this process, so the scheduler is asked.
        is_unexplained_failure = report.code != 0 and not report.was_ended
        return structs.replace(
            report,
            devices=tasks.devices() or report.devices,
            allocation_is_ending=is_unexplained_failure and self._host.is_ending(),
            out_of_memory=report.out_of_memory or tasks.blame(),
            usage=self._usage_with_tasks(report.usage, tasks),
            launched_tasks=len(tasks.reports()),
            is_out_of_steps=is_unexplained_failure and self._host.is_out_of_steps(),
            left_mb=report.left_mb + tasks.left_mb(),
            unkillable=report.unkillable or tasks.unkillable(),
        )

    def _usage_with_tasks(self, own: usage.Usage, tasks: launch.TaskFolder) -> usage.Usage:
        """Return no figures if no task was measured, since those of the command alone would be far too low."""
        if exits := tasks.exits():
            return usage.with_tasks(own, exits, self._node)
        return {"mem_mb": own["mem_mb"]} if self._usage.has_seen_further_processes else {}

    def _remove_scratch(self) -> None:
        self._scratch.remove()
        for name, cleanup in self._share.scratch.items():
            own_folder = os.path.join(os.environ[name], self._scratch.name)
            if cleanup is Cleanup.KEPT and os.path.isdir(own_folder):
                self._worker.send(Remark(KEPT_FILES_WARNING.format(name=name)))
        if further_parts := self._job.layout.parts[1:]:
            scratch.remove_on(further_parts, self._job.number, self._host)

    def _own_id_in(self, log_tails: list[str]) -> str | None:
        """Return the job's own id if a log has it. The job may have failed because the site does not know that id."""
        ids = self._share.ids
        if not ids or ids.own == ids.allocation:
            return None
        return ids.own if any(ids.own in tail for tail in log_tails) else None

    def _settle_dependents(self, *, has_succeeded: bool) -> None:
        """Release or cancel the scheduler's jobs that this job has submitted with a dependency on its own id."""
        path = self._folder.dependents(self._job.number)
        dependents = jsonl.Reader[Dependent](path, Dependent).poll()
        if ids := self._share.ids:
            self._host.settle_dependents(dependents, ids.own, has_succeeded)


def _read_tail(log: str) -> str:
    try:
        return visibility.read_tail(log, LOG_TAIL_BYTES)
    except OSError:
        return ""


def _command_exit_code(log_tail: str, snakemake_code: int) -> int:
    """Return how the rule's command ended. Snakemake exits with 1 whatever that did, but it logs the real code."""
    endings = re.findall(r"returned non-zero exit status (\d+)|died with <Signals\.(SIG[A-Z12]+):", log_tail)
    if not endings or snakemake_code < 0:
        return snakemake_code
    status, signal_name = endings[-1]
    if signal_name:
        return -signal.Signals[signal_name]
    return int(status) or snakemake_code
