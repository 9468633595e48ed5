"""One process for each job: sets up its environment, supervises it and reports how it went."""

import contextlib
import math
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from typing import NoReturn

from msgspec import structs

from snakemake_gpu_executor.agent import (
    environment,
    fixed_paths,
    interpreter,
    mps,
    rendezvous,
    scratch,
    site_folders,
    visitor,
)
from snakemake_gpu_executor.agent.channel import Channel
from snakemake_gpu_executor.agent.gpu_share import SharedGpu
from snakemake_gpu_executor.agent.launch import TaskFolder
from snakemake_gpu_executor.agent.memory import WATCH_POLL, MemoryGuard
from snakemake_gpu_executor.agent.process_tree import FENCE_POLL, ProcessTree
from snakemake_gpu_executor.agent.usage import Usage
from snakemake_gpu_executor.model.job import Device
from snakemake_gpu_executor.protocol import jsonl, visibility
from snakemake_gpu_executor.protocol.messages import (
    Cleanup,
    Dependent,
    Exec,
    Exited,
    FromSupervisor,
    JobShare,
    Kill,
    Order,
    Remark,
    RunJob,
    Started,
    ToJob,
)
from snakemake_gpu_executor.protocol.paths import AllocationFolder
from snakemake_gpu_executor.schedulers import devices, job_ids
from snakemake_gpu_executor.schedulers.host import Host

LOG_TAIL = 1 << 16
CLEANUP_TIMEOUT = 60.0
KEPT_FILES = (
    "${name} seems to be scratch, so each job has a folder of its own inside it, where what it wrote has been kept. "
    "If jobs are meant to share that folder, put a file into it before they start."
)


class Supervisor:
    def __init__(
        self,
        job: RunJob,
        worker: Channel[FromSupervisor, ToJob],
        host: Host,
        folder: AllocationFolder,
        daemon: mps.Daemon | None,
    ) -> None:
        self._job, self._worker, self._host, self._folder = job, worker, host, folder
        self._layout = job.layout
        part = self._layout.parts[0]
        self._tokens = devices.held(os.environ, part.devices)
        if job.layout.launched and part.devices is None:
            self._tokens = []  # the tasks' step will hold them
        self._tree = ProcessTree(folder.fence, host.launchers)
        self._tasks = TaskFolder(folder.path / f"tasks-{job.id}") if job.layout.launched else None
        self._share = self._describe()
        self._scratch = scratch.Scratch.of(self._share, part.node)
        self._scratch.hold()
        self._usage = Usage(self._tokens, shares_gpu=bool(job.layout.fraction))
        self._gpu = SharedGpu(job, self._tokens, daemon, lambda text: worker.send(Remark(text)))
        fills_step = 0 < part.mem_mb <= job.memory.mb
        self._memory = MemoryGuard(host, job.memory, shares_step=bool(job.layout.fraction) and not fills_step)

    def _describe(self) -> JobShare:
        job, command, now = self._job, self._job.command, time.time()
        if ids := job_ids.allocation_of(self._host.config.backend, os.environ):
            own = ids.allocation if command.is_alone or command.needs_real_id else str(job.number)
            ids = structs.replace(ids, own=own, step="" if job.layout.launched else self._host.step_id())
        files = (*command.inputs, *command.outputs, *command.logs)
        return JobShare(
            job=job.job,
            number=job.number,
            layout=job.layout,
            allocation=str(self._folder.path),
            tasks=str(self._tasks.path) if self._tasks else None,
            memory=job.memory,
            ids=ids,
            is_alone=command.is_alone,
            has_container_gpus=bool(self._tokens or job.layout.parts[0].gpus) and not command.chooses_container_gpus,
            started_at=now,
            ends_at=now + min(job.runtime or math.inf, job.allocation_seconds_left),
            origins=structs.replace(job.origins, users=(), unclear=()),
            tmpdir=tempfile.gettempdir(),
            scratch={} if command.is_alone else site_folders.find(os.environ, job.origins, ids, files),
        )

    def run(self) -> NoReturn:
        job, node = self._job, self._layout.parts[0].node
        if self._tasks:
            self._tasks.create()
        port, claim = rendezvous.claim_port()
        environ = environment.of_job(job, self._share, self._host, self._tokens, self._scratch, port)
        self._gpu.prepare(environ)
        environment.add_share(environ, self._share, self._host)
        held = tuple((node, device) for device in self._host.node_wide(self._tokens))
        began = time.monotonic()
        self._worker.send(Started(job.job, held, self._host.step_id()))
        if (pid := os.fork()) == 0:
            self._tree.wakeup.close()
            os.close(self._worker.read_end)
            if self._scratch.lock is not None:
                os.close(self._scratch.lock)
            claim.close()
            # A command beside its tasks is the one thing for which the allocation has no memory set aside.
            self._memory.offer_as_victim(first=job.layout.launched)
            interpreter.run(job.command, job.log, environ)
        try:
            code = self._tree.wait(pid, lambda: self._orders(environ), self._gpu.leave)
            self._worker.send(self._report(code, time.monotonic() - began, held))
        except Exception:
            traceback.print_exc()
        os._exit(0)  # an orderly exit would tear down all of Snakemake's modules, for nothing

    def _orders(self, environ: dict[str, str]) -> list[Order]:
        orders: list[Order] = []
        if self._tree.wakeup.wait([self._worker], WATCH_POLL if self._memory.is_watching else FENCE_POLL / 2):
            for order in self._worker.receive():
                if isinstance(order, Exec):
                    self._let_in(order, environ)
                else:
                    orders.append(order)
            if self._worker.closed:
                orders.append(Kill(self._job.job))
        if self._memory.stops_job():
            orders.append(Kill(self._job.job))
        if self._tasks and orders:
            jsonl.append(self._tasks.orders, *orders)
        if self._usage.sample():
            self._gpu.check(self._usage.on_gpu)
        return orders

    def _let_in(self, order: Exec, environ: dict[str, str]) -> None:
        """While a job's tasks run, its GPUs are theirs."""
        if self._tasks and (launch := self._tasks.running_launch()):
            jsonl.append(self._tasks.orders, structs.replace(order, launch=launch))
        else:
            visitor.start(order, self._folder, environ)

    def _report(self, code: int, seconds: float, held: tuple[Device, ...]) -> Exited:
        job, tasks, was_ended = self._job, self._tasks, self._tree.ending
        if tasks:
            tasks.end_tasks(job.job)
        self._remove_scratch()
        with contextlib.suppress(OSError):  # A resume tells by this time what the job itself has made.
            os.utime(job.log)
        tails = [_tail(log) for log in (job.log, *job.command.logs)] if code else []
        code = code and _command_exit_code(tails[0], code)
        report = Exited(
            job=job.job,
            code=code,
            seconds=round(seconds, 3),
            devices=(tasks and tasks.devices()) or held,
            was_ended=was_ended,
            allocation_is_ending=bool(tasks and code) and not was_ended and self._host.is_ending(),
            out_of_memory=self._memory.blame(code) or (tasks.blame() if tasks else None),
            usage={} if tasks else self._usage.summary(),  # tasks run out of our sight
            outputs=visibility.stamps(job.command.outputs),
            launched_tasks=len(tasks.reports()) if tasks else None,
            is_out_of_steps=bool(tasks and code) and not was_ended and self._host.is_out_of_steps(),
            left_mb=self._memory.left_mb() + (tasks.left_mb() if tasks else 0),
            crowding=self._gpu.crowding(tails) if code else None,
            logged_id=self._own_id_in(tails),
            fixed_paths=fixed_paths.left_behind(self._share),
        )
        self._settle_dependents(has_succeeded=not (code or was_ended or report.out_of_memory))
        if tasks:
            shutil.rmtree(tasks.path, ignore_errors=True)
        return report

    def _remove_scratch(self) -> None:
        self._scratch.remove()
        for name, cleanup in self._share.scratch.items():
            if cleanup is Cleanup.KEPT and os.path.isdir(os.path.join(os.environ[name], self._scratch.name)):
                self._worker.send(Remark(KEPT_FILES.format(name=name)))
        if not (further := self._layout.parts[1:]):
            return
        removal = [sys.executable, "-m", scratch.__name__, str(self._job.number)]
        environ = self._host.step_environment(os.environ)
        removers = [
            subprocess.Popen(argv, env=environ, stdin=subprocess.DEVNULL)
            for argv in self._host.commands_for_each_node(further, "cleanup", removal)
        ]
        give_up_at = time.monotonic() + CLEANUP_TIMEOUT
        for remover in removers:
            with contextlib.suppress(subprocess.TimeoutExpired):  # A later worker on that node sweeps what is left.
                remover.wait(max(give_up_at - time.monotonic(), 0))
            remover.terminate()

    def _own_id_in(self, tails: list[str]) -> str | None:
        ids = self._share.ids
        return ids.own if ids and ids.own != ids.allocation and any(ids.own in tail for tail in tails) else None

    def _settle_dependents(self, has_succeeded: bool) -> None:
        dependents = jsonl.Reader[Dependent](self._folder.dependents(self._job.number), Dependent).poll()
        if ids := self._share.ids:
            self._host.settle_dependents(dependents, ids.own, has_succeeded)


def _tail(log: str) -> str:
    try:
        return visibility.read_tail(log, LOG_TAIL)
    except OSError:
        return ""


def _command_exit_code(tail: str, fallback: int) -> int:
    """Snakemake exits with 1 whatever the rule's command did, but it logs the real code."""
    endings = re.findall(r"returned non-zero exit status (\d+)|died with <Signals\.(SIG[A-Z12]+):", tail)
    if not endings or fallback < 0:
        return fallback
    status, name = endings[-1]
    return int(status) or fallback if status else -signal.Signals[name]
