"""Which process holds a run, and whether that process is alive.

Looking at the process gives an answer at once, but a process id can mislead: a container may have its host's name and
other ids, `hidepid` hides other users' processes, and a step of the clock shifts every process's start time. So the
process is used only where it is proof, and otherwise the heartbeat decides.
"""

import math
import os
import re
import socket
import time
from pathlib import Path

import psutil

from snakemake_gpu_executor.protocol import jsonl, versioned, visibility
from snakemake_gpu_executor.protocol.messages import Message
from snakemake_gpu_executor.protocol.paths import RunFolder

# By how many seconds two readings of one process's start time may differ. Linux gives the boot time in whole seconds.
START_TIME_TOLERANCE = 2.0

# Seconds between two looks at a heartbeat file while waiting for it to grow.
HEARTBEAT_POLL_INTERVAL = 0.2

# The host of a holder that is known only by its heartbeat.
UNKNOWN_HOST = "another host"


class Claim(Message, frozen=True, omit_defaults=False):
    """A session and its process. From session 2 on, this is the first line of the session's heartbeat file."""

    session: int
    host: str
    pid: int  # 0 if the process is not known.
    process_started: float
    pid_space: str = ""  # Empty if it is not known.


def acquire(run: RunFolder, claim: Claim) -> bool:
    """Begin the claim's session, and return False if another process already has.

    Only one process can create a file, also on NFS and where locks do not work.
    """
    path = run.heartbeat_of(claim.session)
    try:
        path.touch(0o600, exist_ok=False)
    except FileExistsError:
        return False
    jsonl.append_lines(path, [versioned.encode_private(claim)])
    return True


def latest_session(run: RunFolder) -> int:
    """Return the latest session that any release has claimed, going by file names alone."""
    sessions = [1]
    for path in run.path.glob("claim-*.jsonl"):
        if match := re.fullmatch(r"claim-([0-9]+)", path.stem):
            sessions.append(int(match[1]))
    return max(sessions)


def read_claim(run: RunFolder, session: int) -> Claim | None:
    """Return a later session's claim. None means that it is not written yet, is damaged or is another release's."""
    try:
        with run.heartbeat_of(session).open("rb") as file:
            claim = versioned.decode_private(file.readline(), Claim)
    except FileNotFoundError:
        return None
    return claim if claim and claim.session == session else None


def pid_space() -> str:
    """Return this process's pid space: the kernel's boot id and the PID namespace. It is empty if /proc hides them."""
    try:
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        namespace = os.readlink("/proc/self/ns/pid")
    except OSError:
        return ""
    return f"{boot_id} {namespace}"


def is_our_pid_space(other: str) -> bool:
    """Return whether a recorded pid space is known to be this process's."""
    return bool(other) and other == pid_space()


def process_lives(holder: Claim, *, is_our_user: bool) -> bool | None:
    """Return whether the holder's process is alive. None means that its process id proves neither life nor death."""
    if holder.host != socket.gethostname() or holder.pid <= 0:
        return None
    is_same_space = is_our_pid_space(holder.pid_space)
    if holder.pid_space and not is_same_space:
        return None  # Two containers that start together have the same ids and start times.
    status = _status_of_matching_process(holder)
    if status not in (None, psutil.STATUS_ZOMBIE):
        return True
    if not (is_same_space and is_our_user):
        return None
    if status == psutil.STATUS_ZOMBIE or _is_unused(holder.pid):
        return False
    return None  # The process has another start time: either the id was reused, or the clock was stepped.


def _status_of_matching_process(holder: Claim) -> str | None:
    """Return the status of the process with the holder's id and start time, if one can be seen."""
    try:
        process = psutil.Process(holder.pid)
        if abs(process.create_time() - holder.process_started) < START_TIME_TOLERANCE:
            return process.status()
    except (psutil.Error, OverflowError):
        pass
    return None


def _is_unused(pid: int) -> bool:
    """Return whether no process has this id. Signal 0 asks the kernel, whatever /proc shows, and sends nothing."""
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return True
    except (PermissionError, OverflowError):
        pass
    return False


class HeartbeatWatch:
    """Tells whether a heartbeat file still grows. The watch remembers what it has seen, so polling it seldom waits."""

    def __init__(self, path: Path, timeout: float) -> None:
        self.path = path
        self._timeout = timeout
        self._size: int | None = None
        # Monotonic times: when the present size was first and last seen, and a time after which the file has grown.
        self._first_seen = 0.0
        self._last_seen = 0.0
        self._grew_after = -math.inf

    def is_beating(self) -> bool:
        """Return whether the file has grown within the timeout. Finding out may take as long as the timeout."""
        try:
            while True:
                self._look()
                if self._last_seen - self._grew_after < self._timeout:
                    return True
                if self._last_seen - self._first_seen >= self._timeout:
                    return False
                # Growth that was seen counts for more than the file server's clock.
                if math.isinf(self._grew_after) and visibility.is_long_unchanged(self.path):
                    return False
                time.sleep(HEARTBEAT_POLL_INTERVAL)
        except FileNotFoundError:
            return False

    def _look(self) -> None:
        now = time.monotonic()
        visibility.forget_attributes(self.path)
        with self.path.open("rb") as file:
            size = file.seek(0, os.SEEK_END)
        if size != self._size:
            if self._size is not None:
                self._grew_after = self._last_seen
            self._size = size
            self._first_seen = now
        self._last_seen = now
