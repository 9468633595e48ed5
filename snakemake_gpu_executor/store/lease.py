"""One process's hold on a run: it writes the heartbeat, reads what commands ask, and exits if it is superseded."""

import contextlib
import math
import os
import socket
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, NoReturn

import psutil

from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.protocol import jsonl
from snakemake_gpu_executor.protocol.messages import Beat, CancelJob, Superseded, ToRun
from snakemake_gpu_executor.protocol.paths import RunFolder
from snakemake_gpu_executor.store import liveness
from snakemake_gpu_executor.store.records import HEARTBEAT_INTERVAL, Location, RunRecord

# The fewest seconds between two reads of the run's control mailbox. The controller asks on every turn.
CONTROL_POLL_INTERVAL = 0.5


class Taken(GpuError):
    """Another process holds the run."""


class ProcessIdentity(NamedTuple):
    """The fields that name a process, in the order that `RunEntry`, `ResumedEntry` and `Claim` have them."""

    host: str
    pid: int
    process_started: float  # Unix time. It tells the process from a later one with the same id.


def this_process() -> ProcessIdentity:
    return ProcessIdentity(socket.gethostname(), os.getpid(), psutil.Process().create_time())


def check_owner(run: RunFolder) -> None:
    """Refuse another user's run."""
    if not run.is_ours:
        raise GpuError(f"Run {run.name} is another user's, and only its owner can act on it. Ask them, or become them.")


def check_location(record: RunRecord) -> None:
    """Refuse a copied or moved run, since its agents read messages only where the run began."""
    if record.location is not Location.ORIGINAL:
        raise GpuError(elsewhere(record))


def elsewhere(record: RunRecord) -> str:
    """Return what to tell a user whose project is a copy, or has been moved."""
    name = record.folder.name
    original = record.header.directory
    anew = "run `snakemake --unlock`, and add --rerun-incomplete"
    if record.location is Location.COPY:
        return f"Run {name} is a copy of the one in {original}, which owns its allocations. To start anew here, {anew}."
    return (
        f"Run {name} began in {original}, and its jobs cannot follow the project here. Move it back to resume it. "
        f"To start anew, `snakemake-gpu cancel` ends what it left; then {anew}."
    )


def cancelled_in(run: RunFolder) -> set[tuple[str, ...]]:
    """Return the members of each job for which `snakemake-gpu cancel JOB` was run."""
    try:
        requests = jsonl.Reader[ToRun](run.control, ToRun).read()
    except OSError:  # A run deletes the file once it has nothing left to take over.
        return set()
    return {request.members for request in requests if isinstance(request, CancelJob)}


class RunLease:
    """A session of this process. A thread of its own writes the heartbeat until `close`."""

    def __init__(self, folder: RunFolder, session: int = 1) -> None:
        self.folder = folder
        self.session = session
        # The members of each job that a command has cancelled. The set is replaced, never changed, since other
        # threads read it without the lock.
        self.cancelled: set[tuple[str, ...]] = set()
        # The mailboxes of agents that no controller talks to yet. They get heartbeats too, so that the agents stay.
        self.waiting_agents: Sequence[Path] = ()
        self.heartbeat_failed = (
            False  # The last heartbeat could not be written, so other hosts may take the run for dead.
        )
        self._control = jsonl.Reader[ToRun](folder.control, ToRun)
        self._next_poll = 0.0
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._beat_until_closed, name="gpu-pulse", daemon=True)
        self.poll_control()
        self._thread.start()

    @staticmethod
    def claim(record: RunRecord) -> "RunLease":
        """Begin the run's next session, or raise `Taken`. The journal may have grown meanwhile, so read it again."""
        run = record.folder
        holder = record.holder
        check_owner(run)
        if record.is_held():
            raise Taken(f"Run {run.name} is live: process {holder.pid} on {holder.host} holds it.")
        session = holder.session + 1
        if not liveness.acquire(run, liveness.Claim(session, *this_process(), pid_space=liveness.pid_space())):
            raise Taken(f"Another process has just taken run {run.name} over.")
        for path in (run.journal, run.control):
            if path.exists():
                jsonl.drop_torn_tail(path)
        jsonl.append(run.control, Superseded(session))  # The last holder may only be stalled.
        return RunLease(run, session)

    def poll_control(self) -> None:
        """Read the control mailbox, and exit if a later session has begun. Any thread calls this before it acts."""
        with self._lock:
            if time.monotonic() < self._next_poll:
                return
            self._next_poll = time.monotonic() + CONTROL_POLL_INTERVAL
            for request in self._control.poll():
                if isinstance(request, CancelJob):
                    self.cancelled = self.cancelled | {request.members}
                elif request.session > self.session:
                    self._exit_superseded()

    def heartbeat(self) -> None:
        """Write one heartbeat, or raise `OSError`."""
        try:
            jsonl.append(self.folder.heartbeat_of(self.session), Beat())
        except OSError:
            self.heartbeat_failed = True
            raise
        self.heartbeat_failed = False

    def stop_listening(self) -> None:
        """Ignore later sessions from now on. Call this once the run has nothing left that a successor could take."""
        self._next_poll = math.inf

    def close(self) -> None:
        self._closed.set()
        self._thread.join(HEARTBEAT_INTERVAL)

    def _exit_superseded(self) -> NoReturn:
        with contextlib.suppress(OSError):
            print(f"[gpu] Run {self.folder.name} was silent, and has been taken over.", file=sys.stderr)
        os._exit(1)  # An orderly end would take the allocations and the lock from the new holder.

    def _beat_until_closed(self) -> None:
        while not self._closed.is_set():
            self.poll_control()
            with contextlib.suppress(OSError):
                self.heartbeat()
            for mailbox in self.waiting_agents:
                with contextlib.suppress(OSError):
                    jsonl.append(mailbox, Beat())
            self._closed.wait(HEARTBEAT_INTERVAL)
