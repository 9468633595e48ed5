"""One process for each job: sets up its environment, supervises it and reports how it went."""

import os
import re
import shutil
import signal
import time
import traceback
from typing import NoReturn

from msgspec import structs

from snakemake_gpu_executor.agent import environment, interpreter, mps, rendezvous, visitor
from snakemake_gpu_executor.agent.channel import Channel
from snakemake_gpu_executor.agent.gpu_share import SharedGpu
from snakemake_gpu_executor.agent.launch import TaskFolder
from snakemake_gpu_executor.agent.memory import WATCH_POLL, MemoryGuard
from snakemake_gpu_executor.agent.process_tree import FENCE_POLL, ProcessTree
from snakemake_gpu_executor.agent.scratch import Scratch
from snakemake_gpu_executor.agent.usage import Usage
from snakemake_gpu_executor.model.job import Device
from snakemake_gpu_executor.protocol import logs, mailbox, visibility
from snakemake_gpu_executor.protocol.folders import AllocationFolder
from snakemake_gpu_executor.protocol.messages import (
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
from snakemake_gpu_executor.schedulers import devices
from snakemake_gpu_executor.schedulers.host import Host

LOG_TAIL = 1 << 16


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
        self._scratch = Scratch()
        self._tasks = TaskFolder(folder.path / f"tasks-{job.id}") if job.layout.launched else None
        self._usage = Usage(self._tokens, shares_gpu=bool(job.layout.fraction))
        self._gpu = SharedGpu(job, self._tokens, daemon, lambda text: worker.send(Remark(text)))
        fills_step = 0 < part.mem_mb <= job.memory.mb
        self._memory = MemoryGuard(host, job.memory, shares_step=bool(job.layout.fraction) and not fills_step)

    def run(self) -> NoReturn:
        job, node = self._job, self._layout.parts[0].node
        if self._tasks:
            self._tasks.create()
        port, claim = rendezvous.claim_port()
        tasks = str(self._tasks.path) if self._tasks else None
        share = JobShare(job.job, job.layout, str(self._folder.path), tasks, job.memory)
        environ = environment.of_job(job, share, self._host, self._tokens, self._scratch, port)
        self._gpu.prepare(environ)
        held = tuple((node, device) for device in self._host.node_wide(self._tokens))
        began = time.monotonic()
        self._worker.send(Started(job.job, held, self._host.step_id()))
        if (pid := os.fork()) == 0:
            self._tree.wakeup.close()
            os.close(self._worker.read_end)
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
            mailbox.append(self._tasks.orders, *orders)
        if self._usage.sample():
            self._gpu.check(self._usage.on_gpu)
        return orders

    def _let_in(self, order: Exec, environ: dict[str, str]) -> None:
        """While a job's tasks run, its GPUs are theirs."""
        if self._tasks and (launch := self._tasks.running_launch()):
            mailbox.append(self._tasks.orders, structs.replace(order, launch=launch))
        else:
            visitor.start(order, self._folder, environ)

    def _report(self, code: int, seconds: float, held: tuple[Device, ...]) -> Exited:
        job, tasks, was_ended = self._job, self._tasks, self._tree.ending
        self._scratch.remove()
        if tasks:
            tasks.end_tasks(job.job)
        code = code and _command_exit_code(_tail(job.log), code)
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
            crowding=self._gpu.crowding(map(_tail, (job.log, *job.gpu.logs))) if code else None,
        )
        if tasks:
            shutil.rmtree(tasks.path, ignore_errors=True)
        return report


def _tail(log: str) -> str:
    try:
        return logs.tail(log, LOG_TAIL)
    except OSError:
        return ""


def _command_exit_code(tail: str, fallback: int) -> int:
    """Snakemake exits with 1 whatever the rule's command did, but it logs the real code."""
    endings = re.findall(r"returned non-zero exit status (\d+)|died with <Signals\.(SIG[A-Z12]+):", tail)
    if not endings or fallback < 0:
        return fallback
    status, name = endings[-1]
    return int(status) or fallback if status else -signal.Signals[name]
