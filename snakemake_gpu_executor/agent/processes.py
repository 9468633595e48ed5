"""Signals, pipes and process trees, as every process inside an allocation needs them."""

import contextlib
import ctypes
import json
import os
import re
import select
import signal
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import psutil

from snakemake_gpu_executor.protocol import mailbox
from snakemake_gpu_executor.protocol.mailbox import Record

# Slurm ends a job with TERM; LSF begins with INT, or with USR2 at the run limit.
ENDING_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR2)
TERM_GRACE = 3.0
_PR_SET_CHILD_SUBREAPER = 36


class Wakeup:
    """Waits for file descriptors, the end of a child, or a signal that says the allocation is ending."""

    def __init__(self) -> None:
        self.ending = False
        self._read_end, self._write_end = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(self._write_end, warn_on_full_buffer=False)
        for number in (*ENDING_SIGNALS, signal.SIGCHLD):
            signal.signal(number, self._note)

    def _note(self, number: int, frame: object) -> None:
        self.ending = self.ending or number != signal.SIGCHLD

    def wait(self, descriptors: Iterable[int], timeout: float | None) -> set[int]:
        poller = select.poll()
        for descriptor in (self._read_end, *descriptors):
            poller.register(descriptor, select.POLLIN)
        ready = {descriptor for descriptor, _ in poller.poll(None if timeout is None else 1000 * timeout)}
        if self._read_end in ready:
            os.read(self._read_end, 4096)
        return ready

    def close(self) -> None:
        signal.set_wakeup_fd(-1)
        for number in (*ENDING_SIGNALS, signal.SIGCHLD):
            signal.signal(number, signal.SIG_DFL)
        os.close(self._read_end)
        os.close(self._write_end)


class Channel:
    """Records over a pipe or a socket."""

    def __init__(self, read_end: int, write_end: int) -> None:
        self.read_end, self.write_end = read_end, write_end
        self.closed = False
        self._unfinished = b""

    def send(self, **record: object) -> None:
        data = b"\n" + mailbox.encode(record)  # the newline ends whatever a site's prolog printed
        with contextlib.suppress(ConnectionError):  # the reader's death is noticed where it matters
            while data:
                data = data[os.write(self.write_end, data) :]

    def receive(self) -> list[Record]:
        """Call this when `read_end` is ready."""
        try:
            data = os.read(self.read_end, 1 << 16)
        except ConnectionError:
            data = b""
        self.closed = not data
        *lines, self._unfinished = (self._unfinished + data).split(b"\n")
        return [json.loads(line) for line in lines if line.startswith(b'{"type":')]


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
