"""Signals and process trees, as every process inside an allocation needs them."""

import contextlib
import ctypes
import os
import re
import select
import signal
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any

import psutil

from snakemake_gpu_executor.agent.channel import Channel

# Slurm ends a job with TERM; LSF begins with INT, or with USR2 at the run limit.
ENDING_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR2)
TERM_GRACE = 3.0
CANNOT_RUN = 127  # as a shell's exit code
_PR_SET_CHILD_SUBREAPER = 36


class Wakeup:
    """Waits for channels, the end of a child, or a signal that says the allocation is ending."""

    def __init__(self) -> None:
        self.ending = False
        self._read_end, self._write_end = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(self._write_end, warn_on_full_buffer=False)
        for number in (*ENDING_SIGNALS, signal.SIGCHLD):
            signal.signal(number, self._note)

    def _note(self, number: int, frame: object) -> None:
        self.ending = self.ending or number != signal.SIGCHLD

    def wait(self, channels: Collection[Channel[Any, Any]], timeout: float | None) -> list[Channel[Any, Any]]:
        """The channels that can be read. Meanwhile each sends what it could not before."""
        events = Counter({self._read_end: select.POLLIN})
        for channel in channels:
            events[channel.read_end] |= select.POLLIN
            if channel.unsent:
                events[channel.write_end] |= select.POLLOUT
        poller = select.poll()
        for descriptor, wanted in events.items():
            poller.register(descriptor, wanted)
        polled = poller.poll(None if timeout is None else 1000 * timeout)
        ready = {descriptor for descriptor, happened in polled if happened != select.POLLOUT}
        if self._read_end in ready:
            os.read(self._read_end, 4096)
        for channel in channels:
            channel.flush()
        return [channel for channel in channels if channel.read_end in ready]

    def close(self) -> None:
        signal.set_wakeup_fd(-1)
        for number in (*ENDING_SIGNALS, signal.SIGCHLD):
            signal.signal(number, signal.SIG_DFL)
        os.close(self._read_end)
        os.close(self._write_end)


def adopt_orphans() -> None:
    """Become the parent of descendants whose own parent dies, so that none escapes by daemonising."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def reap() -> tuple[dict[int, int], bool]:
    """The exit codes of the children that have ended, and whether any are left."""
    codes: dict[int, int] = {}
    try:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            codes[ended[0]] = os.waitstatus_to_exitcode(ended[1])
    except ChildProcessError:
        return codes, False
    return codes, True


def descendants() -> list[psutil.Process]:
    return psutil.Process().children(recursive=True)


def send_signal(processes: Iterable[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


def end_all(find: Callable[[], list[psutil.Process]]) -> None:
    """Return once none is left. TERM comes first: an srun that is killed outright leaves its tasks behind."""
    send_signal(filter(_is_alive, find()), signal.SIGTERM)
    kill_at = time.monotonic() + TERM_GRACE
    while alive := list(filter(_is_alive, find())):
        if time.monotonic() > kill_at:
            send_signal(alive, signal.SIGKILL)
        time.sleep(0.05)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE and process.uids().real == os.getuid()
    except psutil.Error:
        return False


def name(process: psutil.Process) -> str | None:
    try:
        return process.name()
    except psutil.Error:
        return None


def variable(process: psutil.Process, name: str) -> str | None:
    try:
        return process.environ().get(name)
    except psutil.Error:
        return None


def handles(process: psutil.Process, number: int) -> bool:
    try:
        caught = re.search(r"SigCgt:\s*(\w+)", Path(f"/proc/{process.pid}/status").read_text())
    except OSError:
        return False
    return bool(caught and int(caught[1], 16) >> (number - 1) & 1)


def describe_exit(code: int) -> str:
    return f"signal {signal.Signals(-code).name}" if -signal.SIGRTMIN < code < 0 else f"exit code {code}"
