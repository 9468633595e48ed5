"""One process's hold on a run: it shows that it lives, hears what commands ask, and ends if it was replaced."""

import contextlib
import math
import os
import socket
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path

import psutil

from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.protocol import jsonl
from snakemake_gpu_executor.protocol.messages import Beat, CancelJob, Superseded, ToRun
from snakemake_gpu_executor.protocol.paths import RunFolder
from snakemake_gpu_executor.store import claims
from snakemake_gpu_executor.store.records import HEARTBEAT_INTERVAL, Location, RunRecord

CONTROL_POLL = 0.5


class Taken(GpuError):
    """Another process holds the run."""


def this_process() -> tuple[str, int, float]:
    return socket.gethostname(), os.getpid(), psutil.Process().create_time()


def check_owner(run: RunFolder) -> None:
    if not run.is_ours:
        raise GpuError(f"Run {run.name} is another user's, and only its owner can act on it. Ask them, or become them.")


def check_location(record: RunRecord) -> None:
    """For orders to a run's agents, which listen only where the run began."""
    if record.location is not Location.ORIGINAL:
        raise GpuError(elsewhere(record))


def elsewhere(record: RunRecord) -> str:
    """What to tell a user whose project is a copy, or has been moved."""
    name, original = record.folder.name, record.header.directory
    anew = "run `snakemake --unlock`, and add --rerun-incomplete"
    if record.location is Location.COPY:
        return f"Run {name} is a copy of the one in {original}, which owns its allocations. To start anew here, {anew}."
    return (
        f"Run {name} began in {original}, and its jobs cannot follow the project here. Move it back to resume it. "
        f"To start anew, `snakemake-gpu cancel` ends what it left; then {anew}."
    )


def cancelled_in(run: RunFolder) -> set[tuple[str, ...]]:
    requests = jsonl.Reader[ToRun](run.control, ToRun).poll()
    return {request.members for request in requests if isinstance(request, CancelJob)}


class RunLease:
    def __init__(self, folder: RunFolder, session: int = 1) -> None:
        self.folder, self.session = folder, session
        self.cancelled: set[tuple[str, ...]] = set()  # each job by its members
        self.waiting_agents: Sequence[Path] = ()  # the mailboxes of those that no driver talks to yet
        self.is_mute = False  # so other hosts would take it for dead
        self._control, self._poll_at = jsonl.Reader[ToRun](folder.control, ToRun), 0.0
        self._lock, self._is_over = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._show_life, name="gpu-pulse", daemon=True)
        self.listen()
        self._thread.start()

    @staticmethod
    def claim(record: RunRecord) -> "RunLease":
        """The journal may have grown meanwhile, so read it again."""
        run, holder = record.folder, record.holder
        check_owner(run)
        if record.is_held():
            raise Taken(f"Run {run.name} is live: process {holder.pid} on {holder.host} holds it.")
        if not claims.acquire(run, claim := claims.Claim(holder.session + 1, *this_process())):
            raise Taken(f"Another process has just taken run {run.name} over.")
        for path in filter(Path.exists, (run.journal, run.control)):
            jsonl.drop_torn_tail(path)
        jsonl.append(run.control, Superseded(claim.session))
        return RunLease(run, claim.session)

    def listen(self) -> None:
        """From any thread, before acting on the run."""
        with self._lock:
            if time.monotonic() < self._poll_at:
                return
            self._poll_at = time.monotonic() + CONTROL_POLL
            for request in self._control.poll():
                if isinstance(request, CancelJob):
                    self.cancelled = self.cancelled | {request.members}
                elif request.session > self.session:
                    with contextlib.suppress(OSError):
                        print(f"[gpu] Run {self.folder.name} was silent, and has been taken over.", file=sys.stderr)
                    os._exit(1)  # an orderly end would take the allocations and the lock from the new holder

    def heartbeat(self) -> None:
        try:
            jsonl.append(self.folder.heartbeat_of(self.session), Beat())
        except OSError:
            self.is_mute = True
            raise
        self.is_mute = False

    def stop_listening(self) -> None:
        """Once the run has nothing left that a successor could take."""
        self._poll_at = math.inf

    def close(self) -> None:
        self._is_over.set()
        self._thread.join(HEARTBEAT_INTERVAL)

    def _show_life(self) -> None:
        while not self._is_over.is_set():
            self.listen()
            with contextlib.suppress(OSError):
                self.heartbeat()
            for path in self.waiting_agents:
                with contextlib.suppress(OSError):
                    jsonl.append(path, Beat())
            self._is_over.wait(HEARTBEAT_INTERVAL)
