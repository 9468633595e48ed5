"""Sees one command through, and leaves none of its processes behind."""

import os
import signal
import time
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import assert_never

import psutil

from snakemake_gpu_executor.agent import processes
from snakemake_gpu_executor.agent.launch import LAUNCH
from snakemake_gpu_executor.protocol import jsonl
from snakemake_gpu_executor.protocol.messages import Fence, Kill, Order, Terminate, Warn

FENCE_POLL = 1.0


class ProcessTree:
    """Create it before the child."""

    def __init__(self, fence: Path, launchers: Collection[str]) -> None:
        self._launchers = launchers
        processes.adopt_orphans()
        self.wakeup = processes.Wakeup()
        self.fenced = False
        self._fence = jsonl.Reader[Fence](fence, Fence)
        self._must_kill = False
        self._pass_on_term_at: float | None = None
        self._was_told_to_end = False
        self._warning: signal.Signals | None = None
        self._warned: set[psutil.Process] = set()

    @property
    def ending(self) -> bool:
        """Whether the allocation began to end while the command ran."""
        return self.wakeup.ending or self._was_told_to_end or self.fenced

    def wait(
        self, pid: int, orders: Callable[[], Iterable[Order]], before_killing: Callable[[], None] = lambda: None
    ) -> int:
        """The child's exit code. `orders` should block, by way of `wakeup`, for up to a second."""
        code, fence_due = None, time.monotonic() + FENCE_POLL
        while not self._must_kill:
            codes, any_left = processes.reap()
            code = codes.get(pid, code)
            # A shell dies of TERM at once, while the program under it may be writing a checkpoint.
            if code is not None and not (any_left and self.ending):
                break
            for order in orders():
                self._obey(order)
            if time.monotonic() >= fence_due:
                fence_due = time.monotonic() + FENCE_POLL
                self.fenced = bool(self._fence.poll())
                self._must_kill = self._must_kill or self.fenced
            self._pass_on_warning()
            self._pass_on_term()
        if code is None or any_left:
            before_killing()
            processes.end_all(processes.descendants)
            processes.reap()
        return -signal.SIGKILL if code is None else code

    def _obey(self, order: Order) -> None:
        match order:
            case Kill():
                self._must_kill = True
            case Terminate():
                if not self._was_told_to_end:
                    self._was_told_to_end, self._pass_on_term_at = True, time.monotonic() + 0.5
            case Warn():
                self._warning, self._warned = signal.Signals[order.signal], set()
            case _:
                assert_never(order)

    def _pass_on_warning(self) -> None:
        """A process without a handler would die of the warning, so each gets it once it has one."""
        if self._warning:
            due = {p for p in _own_processes() if p not in self._warned and processes.handles(p, self._warning)}
            processes.send_signal(due, self._warning)
            self._warned |= due

    def _pass_on_term(self) -> None:
        """If the scheduler's signal reached us, it reached the command too, and once is enough."""
        if self._pass_on_term_at is not None and time.monotonic() >= self._pass_on_term_at:
            self._pass_on_term_at = None
            if not self.wakeup.ending:
                # The scheduler's launcher would kill its tasks, which have had the signal and need their grace time.
                due = (process for process in _own_processes() if processes.name(process) not in self._launchers)
                processes.send_signal(due, signal.SIGTERM)


def _own_processes() -> list[psutil.Process]:
    """Launched tasks are left out: each has a supervisor of its own, which gets the same orders."""
    ours = (os.environ.get(LAUNCH), None)
    return [process for process in processes.descendants() if processes.variable(process, LAUNCH) in ours]
