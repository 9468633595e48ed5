"""Ends allocations and waits for that, and tidies up after the earlier runs of a directory."""

import contextlib
import math
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from snakemake_gpu_executor.controller import batch
from snakemake_gpu_executor.controller.recovery import Recovery, find_survivors, job_ref, scheduler_of
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.protocol import jsonl
from snakemake_gpu_executor.protocol.messages import Fence, Release
from snakemake_gpu_executor.protocol.paths import AllocationFolder, RunFolder, runs_in
from snakemake_gpu_executor.schedulers.scheduler import JobRef, Scheduler
from snakemake_gpu_executor.store import archive, invocation, journal, lease
from snakemake_gpu_executor.store.records import AllocationRecord, Location, RunRecord

# A command waits these seconds for the jobs or allocations that it has told to end.
CANCEL_TIMEOUT = 90.0
# An allocation that is still there after these seconds is cancelled once more.
CANCEL_AGAIN_AFTER = 30.0

# The pause between two questions to the scheduler grows from the first of these to the second.
FIRST_PAUSE = 0.15
MAX_PAUSE = 2.0


@dataclass(eq=False)
class Departure:
    """An allocation whose agent has been told to exit."""

    ref: JobRef
    cancel_after: float  # The agent has these seconds to exit by itself.
    is_cancelled: bool = False


def cancel_and_wait(
    scheduler: Scheduler,
    departures: list[Departure],
    find_ended: Callable[[list[Departure]], list[Departure]],
    timeout: float,
) -> list[Departure]:
    """Cancel each allocation when its time is up, until `find_ended` has named them all. Return those left."""
    left = departures
    began = time.monotonic()
    pause = FIRST_PAUSE
    while left and time.monotonic() < began + timeout:
        elapsed = time.monotonic() - began
        due = [departure for departure in left if not departure.is_cancelled and elapsed >= departure.cancel_after]
        if due:
            with contextlib.suppress(GpuError):  # The scheduler may be back for the next round.
                scheduler.cancel([departure.ref for departure in due])
                for departure in due:
                    # A submission without an answer may yet arrive, so it is cancelled in every round.
                    departure.is_cancelled = departure.ref.job_id is not None
        time.sleep(pause)
        pause = min(1.5 * pause, MAX_PAUSE)
        with contextlib.suppress(GpuError):
            ended = find_ended(left)
            left = [departure for departure in left if departure not in ended]
    return left


def fence(folder: AllocationFolder) -> None:
    """Have a dead run's allocation kill its jobs and exit. That needs no scheduler, and every release obeys it."""
    jsonl.append(folder.fence, Fence())
    jsonl.drop_torn_tail(folder.to_agent)
    jsonl.append(folder.to_agent, Release())


def cancel_run(record: RunRecord) -> list[AllocationRecord]:
    """End the allocations that a run has left, as the holder of its lease. Return them once they are gone."""
    recovery = Recovery(record)
    _note_lost_handovers(recovery)
    survivors = find_survivors(record)
    for allocation in record.unended():
        with contextlib.suppress(OSError):
            fence(record.folder.allocation(allocation.number))
    if survivors:
        _wait_until_gone(record, survivors)
    recovery.read_mailboxes()
    reason = "it was given back" if record.finished else "its run died"
    for allocation in record.unended():
        recovery.add(journal.CancelledEntry(allocation.number, reason))
    recovery.write()
    return survivors


def _note_lost_handovers(recovery: Recovery) -> None:
    """An allocation that a later run's journal names is that run's, even if this journal has lost the handover."""
    for allocation in recovery.record.unended():
        mailbox = recovery.mailboxes.get(allocation.number)
        if not mailbox:
            continue
        mailbox.read()
        if mailbox.handed_to and mailbox.handed_to.journal.exists():
            later = RunRecord(mailbox.handed_to)
            if any(other.name == allocation.name for other in later.allocations.values()):
                recovery.add(journal.HandedOverEntry(allocation.number, later.folder.name))


def _wait_until_gone(record: RunRecord, allocations: list[AllocationRecord]) -> None:
    # An agent without a queue would be killed before it has cleaned up, so it is left to obey the fence.
    exits_by_itself = record.header.embedded and record.location is Location.ORIGINAL
    scheduler = scheduler_of(record)
    refs = [job_ref(allocation, record) for allocation in allocations]
    if not exits_by_itself:
        scheduler.cancel(refs)  # The user is waiting, and hears of a refusal at once.
    departures = [Departure(ref, math.inf if exits_by_itself else CANCEL_AGAIN_AFTER) for ref in refs]

    def find_ended(left: list[Departure]) -> list[Departure]:
        alive = {allocation.name for allocation in find_survivors(record)}
        return [departure for departure in left if departure.ref.name not in alive]

    left = cancel_and_wait(scheduler, departures, find_ended, CANCEL_TIMEOUT)
    if left:
        names = ", ".join(departure.ref.job_id or departure.ref.name for departure in left)
        raise GpuError(f"{names} did not end yet. Run this again.")


# The earlier runs of the working directory


def is_settled(run: RunFolder) -> bool:
    return run.settled.exists()


def unsettled_runs() -> list[RunFolder]:
    """Return the user's own runs here that may still have allocations, oldest first."""
    return [run for run in runs_in(Path.cwd()) if run.is_ours and not is_settled(run)]


def tidy_up(keep_days: int, warn: Callable[[str], None]) -> None:
    """Before a new run: refuse to race a dead run's jobs, pack what is over, and delete what has expired."""
    for run in runs_in(Path.cwd()):
        # The run may be a colleague's, or another process may be deleting it.
        with contextlib.suppress(PermissionError, FileNotFoundError):
            if is_settled(run) or _settle(RunRecord(run), warn):
                age = time.time() - run.journal.stat().st_mtime
                if keep_days and age > keep_days * 86400:
                    shutil.rmtree(run.path, ignore_errors=True)


def _settle(record: RunRecord, warn: Callable[[str], None]) -> bool:
    """Pack the run and mark it as settled, if it has nothing left. Return whether it had."""
    name = record.folder.name
    if record.location is Location.MOVED and record.lingering():
        warn(
            f"The project has moved from {record.header.directory}, so the allocations that run {name} "
            "has kept cannot be used. They are given back."
        )
        cancel_run(record)
    if record.is_alive() or record.lingering() or batch.will_go_on(record):
        return False
    survivors = find_survivors(record)
    if record.finished and any(allocation.lingers_until for allocation in survivors):
        return False  # Its time to linger is just over, and its agents are about to exit.
    if survivors and _only_linger(record, survivors):
        return False
    if survivors:
        names = ", ".join(f"{allocation.job_id or 'unconfirmed'} ({allocation.name})" for allocation in survivors)
        raise GpuError(
            f"Run {name} died here and left allocations whose jobs may still write outputs: {names}. "
            + next_steps(record)
        )
    for path in (*archive.disposable_logs(record), record.folder.packed_logs):
        path.unlink(missing_ok=True)
    archive.pack(record)
    record.folder.settled.touch()
    return True


def _only_linger(record: RunRecord, allocations: list[AllocationRecord]) -> bool:
    """Whether the mailboxes show these allocations to be lingering, although the journal has lost that."""
    mailboxes = Recovery(record).mailboxes
    for allocation in allocations:
        mailbox = mailboxes.get(allocation.number)
        if not mailbox:
            return False
        mailbox.read()
        if not mailbox.is_lingering:
            return False
    return True


def advice_on_dead_run() -> str:
    """Return what to tell somebody who starts Snakemake here, if the last run has died."""
    runs = unsettled_runs()
    if not runs:
        return ""
    record = RunRecord(runs[-1])
    if batch.will_go_on(record):
        return f"Run {record.folder.name} was submitted here, and has not ended. `snakemake-gpu cancel` stops it."
    if not record.is_cut_short():
        return ""
    return f"Run {record.folder.name} died here. {next_steps(record)}"


def next_steps(record: RunRecord) -> str:
    """Return what the user can do about a dead run."""
    if record.location is not Location.ORIGINAL:
        return lease.elsewhere(record)
    start_anew = "`snakemake-gpu cancel` ends what it left; then run `snakemake --unlock`, and add --rerun-incomplete."
    started = invocation.read(record.folder)
    if not started or started.arguments is None:
        return start_anew
    command = "snakemake-gpu resume"
    if runs_in(record.folder.workdir)[-1] != record.folder:
        command += f" --run {record.folder.name}"
    return f"`{command}` goes on with it, and keeps the jobs that still run. To start anew, {start_anew}"
