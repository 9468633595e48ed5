"""Channels, signals and process trees, as every process inside an allocation needs them."""

import contextlib
import ctypes
import os
import re
import select
import signal
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, Generic, NamedTuple, Protocol, TypeVar, assert_never

import psutil

from snakemake_gpu_executor.agent import LAUNCH
from snakemake_gpu_executor.protocol import jsonl
from snakemake_gpu_executor.protocol.messages import Fence, Kill, Order, Terminate, Warn

# Slurm ends a job with TERM. LSF begins with INT, or with USR2 at the run limit.
CANCELLING_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR2)
# Seconds between TERM and KILL, for processes that must go.
TERM_GRACE = 3.0
# A process that is still there these seconds after KILL is stuck in the kernel, as in a GPU's driver. None of its own
# code runs again, but it may hold its GPU for ever.
KILL_TIMEOUT = 120.0
# Seconds for which an order to terminate waits, in case the scheduler's own signal is on its way.
TERM_FORWARD_DELAY = 0.5
# Seconds between reads of the fence file. The run counts on this when it starts a lost job again.
FENCE_POLL_INTERVAL = 1.0
# A shell's exit code for a command that cannot be run.
CANNOT_RUN = 127

_PR_SET_CHILD_SUBREAPER = 36  # from <linux/prctl.h>
_WAKEUP_SIGNALS = (*CANCELLING_SIGNALS, signal.SIGCHLD)

# Finds some processes anew at each call.
Finder = Callable[[], list[psutil.Process]]

Outgoing = TypeVar("Outgoing")
Incoming = TypeVar("Incoming")


class Channel(Generic[Outgoing, Incoming]):
    """Carries messages between two processes, on one pipe each way or on a socket.

    Two ends that both waited to write would wait for ever. So a parent's end never waits: it keeps what does not fit
    in `unsent`, and `Wakeup.wait` flushes that when there is room.
    """

    def __init__(self, read_end: int, write_end: int, incoming_types: object, *, is_parent: bool) -> None:
        self.read_end = read_end
        self.write_end = write_end
        self.closed = False  # Whether the other process has closed its end.
        self.unsent = b""
        self._incoming_types = incoming_types
        self._partial_line = b""
        os.set_blocking(write_end, not is_parent)

    def send(self, message: Outgoing) -> None:
        self.unsent += b"\n" + jsonl.encode(message)  # The newline ends whatever a site's prolog has printed.
        self.flush()

    def flush(self) -> None:
        try:
            while self.unsent:
                written = os.write(self.write_end, self.unsent)
                self.unsent = self.unsent[written:]
        except BlockingIOError:
            pass
        except ConnectionError:  # The reader is dead, which `receive` will show.
            self.unsent = b""

    def receive(self) -> list[Incoming]:
        """Return the messages that have arrived, and skip other output. Call this when `read_end` is readable."""
        try:
            data = os.read(self.read_end, 1 << 16)
        except ConnectionError:
            data = b""
        self.closed = not data
        *lines, self._partial_line = (self._partial_line + data).split(b"\n")
        return [jsonl.decode(line, self._incoming_types, "A step") for line in lines if line.startswith(b'{"type":')]


AnyChannel = Channel[Any, Any]


class Wakeup:
    """Waits for channels, the end of a child, or a signal that says the allocation is ending.

    It takes over the handlers of those signals, so a process can have only one at a time.
    """

    def __init__(self) -> None:
        self.ending = False  # Whether one of the ENDING_SIGNALS has arrived.
        self._read_end, self._write_end = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(self._write_end, warn_on_full_buffer=False)
        for number in _WAKEUP_SIGNALS:
            signal.signal(number, self._handle_signal)

    def _handle_signal(self, number: int, frame: object) -> None:
        if number != signal.SIGCHLD:
            self.ending = True

    def wait(self, channels: Collection[AnyChannel], timeout: float | None) -> list[AnyChannel]:
        """Return the channels that can be read. Meanwhile each sends what it could not before."""
        wanted_events: dict[int, int] = defaultdict(int)  # A socket is both ends of its channel.
        wanted_events[self._read_end] = select.POLLIN
        for channel in channels:
            wanted_events[channel.read_end] |= select.POLLIN
            if channel.unsent:
                wanted_events[channel.write_end] |= select.POLLOUT
        poller = select.poll()
        for descriptor, events in wanted_events.items():
            poller.register(descriptor, events)

        milliseconds = None if timeout is None else 1000 * timeout
        # A hang-up or an error counts as readable, so that `receive` finds the channel closed.
        readable = {descriptor for descriptor, events in poller.poll(milliseconds) if events != select.POLLOUT}
        if self._read_end in readable:
            os.read(self._read_end, 4096)
        for channel in channels:
            channel.flush()
        return [channel for channel in channels if channel.read_end in readable]

    def close(self) -> None:
        """Give the signals their default actions back, as a fork needs."""
        signal.set_wakeup_fd(-1)
        for number in _WAKEUP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        os.close(self._read_end)
        os.close(self._write_end)


class Resident(Protocol):
    """What a `ProcessTree` needs of `agent/residence.py`."""

    def note_exits(self, codes: Mapping[int, int]) -> None: ...

    def idle_process(self) -> psutil.Process | None: ...


class ProcessTree:
    """Waits for one command, passes orders on to its processes, and leaves none of them behind.

    Create the tree before the command starts, so that it misses no signal and no orphan. `launchers` are the names of
    the scheduler's programs that start tasks.
    """

    def __init__(self, fence: Path, launchers: Collection[str]) -> None:
        adopt_orphans()
        self.wakeup = Wakeup()
        self.fenced = False
        self.unkillable: list[psutil.Process] = []
        self._fence = jsonl.Reader[Fence](fence, Fence)
        self._launchers = launchers
        self._must_kill = False
        self._was_told_to_terminate = False
        self._forward_term_at: float | None = None
        self._warning: signal.Signals | None = None
        self._warned: set[psutil.Process] = set()

    @property
    def ending(self) -> bool:
        """Whether the allocation began to end while the command ran."""
        return self.wakeup.ending or self._was_told_to_terminate or self.fenced

    def wait(
        self,
        pid: int,
        next_orders: Callable[[], Iterable[Order]],
        before_killing: Callable[[Finder], None] = lambda find: None,
        resident: Resident | None = None,
    ) -> int:
        """Return the exit code of the child `pid`, once all descendants are gone.

        `next_orders` sets the loop's pace. It should block, by way of `wakeup`, for up to a second.
        `before_killing` gets the processes that we are about to end while the allocation's other jobs go on.
        An idle `resident` process is left alive, unless the command was killed.
        """
        code = None
        check_fence_at = time.monotonic() + FENCE_POLL_INTERVAL
        while not self._must_kill:
            codes, has_children = reap()
            code = codes.get(pid, code)
            if resident:
                resident.note_exits(codes)
            # A shell dies of TERM at once, while the program under it may be writing a checkpoint.
            is_in_grace_time = has_children and self.ending
            if code is not None and not is_in_grace_time:
                break
            for order in next_orders():
                self._handle_order(order)
            if time.monotonic() >= check_fence_at:
                check_fence_at = time.monotonic() + FENCE_POLL_INTERVAL
                self._check_fence()
            self._forward_warning()
            self._forward_term(before_killing)
        spared = resident.idle_process() if resident and code is not None else None

        def left_behind() -> list[psutil.Process]:
            return [process for process in descendants() if process != spared]

        if code is None or (has_children and any(map(_can_be_ended, left_behind()))):
            self._protect_neighbours(before_killing, left_behind)
            self.unkillable = end_all(left_behind)
            reap()
        return -signal.SIGKILL if code is None else code

    def _handle_order(self, order: Order) -> None:
        match order:
            case Kill():
                self._must_kill = True
            case Terminate():
                if not self._was_told_to_terminate:
                    self._was_told_to_terminate = True
                    self._forward_term_at = time.monotonic() + TERM_FORWARD_DELAY
            case Warn():
                self._warning = signal.Signals[order.signal]
                self._warned = set()
            case _:
                assert_never(order)

    def _check_fence(self) -> None:
        # Nothing but a fence is ever written to the file, so a damaged line was one too.
        if self._fence.poll() or self._fence.damaged:
            self.fenced = True
            self._must_kill = True

    def _forward_warning(self) -> None:
        """Send the warning signal to each process as soon as it has a handler. Without one it would die."""
        if not self._warning:
            return
        for process in _own_descendants():
            if process not in self._warned and _has_handler(process, self._warning):
                send_signal([process], self._warning)
                self._warned.add(process)

    def _forward_term(self, before_killing: Callable[[Finder], None]) -> None:
        if self._forward_term_at is None or time.monotonic() < self._forward_term_at:
            return
        self._forward_term_at = None
        if self.wakeup.ending:  # The scheduler's signal has reached the command too, and once is enough.
            return
        # A process with a handler may need its GPU to save a checkpoint.
        self._protect_neighbours(before_killing, _descendants_without_term_handler)
        # The scheduler's launcher would kill its tasks, which have had the signal and need their grace time.
        receivers = (process for process in _own_descendants() if _name(process) not in self._launchers)
        send_signal(receivers, signal.SIGTERM)

    def _protect_neighbours(self, before_killing: Callable[[Finder], None], find: Finder) -> None:
        self._check_fence()
        if self.fenced:  # A fence ends every job, and the run counts on that being quick.
            return
        before_killing(find)
        self._check_fence()
        if self.fenced:  # The time for TERM has gone by meanwhile.
            send_signal(descendants(), signal.SIGKILL)


def _descendants_without_term_handler() -> list[psutil.Process]:
    return [process for process in descendants() if not _has_handler(process, signal.SIGTERM)]


def _own_descendants() -> list[psutil.Process]:
    """Return the descendants that are no launched tasks. Each task is supervised itself, and gets the same orders."""
    own_launch = os.environ.get(LAUNCH)
    return [process for process in descendants() if variable(process, LAUNCH) in (own_launch, None)]


def adopt_orphans() -> None:
    """Become the parent of descendants whose own parent dies, so that none escapes by daemonising."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


class Reaped(NamedTuple):
    codes: dict[int, int]  # The exit code of each child that has ended, by process id.
    has_children: bool  # Whether any are left.


def reap() -> Reaped:
    """Collect the children that have ended, without waiting."""
    codes: dict[int, int] = {}
    while True:
        try:
            pid, status = os.waitpid(-1, os.WNOHANG)
        except ChildProcessError:
            return Reaped(codes, has_children=False)
        if pid == 0:
            return Reaped(codes, has_children=True)
        codes[pid] = os.waitstatus_to_exitcode(status)


def descendants() -> list[psutil.Process]:
    return psutil.Process().children(recursive=True)


def is_descendant(pid: int) -> bool:
    try:
        return any(parent.pid == os.getpid() for parent in psutil.Process(pid).parents())
    except psutil.Error:
        return False


def send_signal(processes: Iterable[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


def end_all(find: Finder) -> list[psutil.Process]:
    """End the processes that `find` returns, until it finds no more. Return those that outlast `KILL_TIMEOUT`.

    TERM comes first, since an srun that is killed outright leaves its tasks behind.
    """
    send_signal(filter(_can_be_ended, find()), signal.SIGTERM)
    kill_at = time.monotonic() + TERM_GRACE
    while alive := list(filter(_can_be_ended, find())):
        if time.monotonic() > kill_at:
            send_signal(alive, signal.SIGKILL)
        if time.monotonic() > kill_at + KILL_TIMEOUT:
            break
        time.sleep(0.05)
    return alive


def wait_until_gone(processes: Collection[psutil.Process]) -> None:
    """Wait for processes that are ending by themselves, for as long as `end_all` would."""
    give_up_at = time.monotonic() + TERM_GRACE + KILL_TIMEOUT
    while any(map(is_running, processes)) and time.monotonic() < give_up_at:
        time.sleep(0.02)


def is_running(process: psutil.Process) -> bool:
    return process.is_running() and _can_be_ended(process)


def describe_unkillable(processes: Collection[psutil.Process]) -> str | None:
    """Name the processes that `end_all` has returned, or return None if there are none."""
    if not processes:
        return None
    names = ", ".join(f"{_name(process)} ({process.pid})" for process in processes)
    return f"processes that were still there {KILL_TIMEOUT:.0f} s after SIGKILL: {names}"


def _can_be_ended(process: psutil.Process) -> bool:
    """Return whether the process still runs, and as this user."""
    try:
        return process.status() != psutil.STATUS_ZOMBIE and process.uids().real == os.getuid()
    except psutil.Error:
        return False


def _name(process: psutil.Process) -> str | None:
    try:
        return process.name()
    except psutil.Error:
        return None


def variable(process: psutil.Process, name: str) -> str | None:
    """Return a variable that the process was started with. None if it has none, or cannot be read."""
    try:
        return process.environ().get(name)
    except psutil.Error:
        return None


def _has_handler(process: psutil.Process, number: int) -> bool:
    try:
        status = Path(f"/proc/{process.pid}/status").read_text()
    except OSError:
        return False
    caught = re.search(r"SigCgt:\s*(\w+)", status)
    if not caught:
        return False
    mask = int(caught[1], 16)  # Its lowest bit stands for signal 1.
    return bool(mask & (1 << (number - 1)))


def describe_exit(code: int) -> str:
    """Return "exit code 3" or "signal SIGKILL". A negative code is a signal, and real-time signals have no names."""
    if -signal.SIGRTMIN < code < 0:
        return f"signal {signal.Signals(-code).name}"
    return f"exit code {code}"
