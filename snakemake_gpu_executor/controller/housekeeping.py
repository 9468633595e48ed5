"""Run folders: making a new one, and dealing with what earlier runs left."""

import contextlib
import os
import secrets
import shutil
import socket
import time
from collections.abc import Callable
from pathlib import Path

from snakemake_gpu_executor.controller.aftermath import Aftermath
from snakemake_gpu_executor.model.cluster import Partition
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.scheduling import Phase, Status
from snakemake_gpu_executor.model.settings import Settings
from snakemake_gpu_executor.protocol import jsonl, visibility
from snakemake_gpu_executor.protocol.messages import BEAT_INTERVAL, Fence, Release
from snakemake_gpu_executor.protocol.paths import RUNS, AllocationFolder, RunFolder, runs_in
from snakemake_gpu_executor.schedulers import registry
from snakemake_gpu_executor.schedulers.local.embedded import Embedded
from snakemake_gpu_executor.schedulers.scheduler import JobRef, Scheduler
from snakemake_gpu_executor.schedulers.settings import SchedulerSettings
from snakemake_gpu_executor.store import archive, invocation, journal, lease
from snakemake_gpu_executor.store.journal import JournalWriter
from snakemake_gpu_executor.store.records import AllocationRecord, Location, RunRecord

SETTLED = "settled"  # marks a run that has no allocation left, so that its journal need not be read again
CANCEL_TIMEOUT = 90.0
LONG_SILENT = 3600.0  # far more than clocks disagree


def new_folder() -> RunFolder:
    return RunFolder(Path.cwd() / RUNS / f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(2)}")


def create(run: RunFolder) -> None:
    run.path.parent.mkdir(parents=True, exist_ok=True)
    run.path.mkdir(mode=0o700)
    run.logs.mkdir(mode=0o700)
    jsonl.append(run.heartbeat)
    jsonl.append(run.control)


def tidy_up(settings: Settings, say: Callable[[str], None]) -> None:
    """Refuse to race a dead run's allocations, and delete what has expired."""
    for run in runs_in(Path.cwd()):
        with contextlib.suppress(PermissionError, FileNotFoundError):  # a colleague's, or being deleted
            if not (run.path / SETTLED).exists() and not _settle(RunRecord(run), say):
                continue
            if settings.keep_days and time.time() - run.journal.stat().st_mtime > settings.keep_days * 86400:
                shutil.rmtree(run.path, ignore_errors=True)


def _unsettled_folders() -> list[RunFolder]:
    return [run for run in runs_in(Path.cwd()) if run.is_ours and not (run.path / SETTLED).exists()]


def unsettled() -> list[RunRecord]:
    """The runs here that may still have allocations."""
    return [RunRecord(run) for run in _unsettled_folders()]


def lingering() -> list[RunRecord]:
    return [record for record in unsettled() if record.lingering() and _is_original(record)]


def _is_original(record: RunRecord) -> bool:
    return record.location is Location.ORIGINAL


def advice_on_dead_run() -> str:
    """For someone who starts Snakemake where the last run has died."""
    last = [RunRecord(run) for run in _unsettled_folders()[-1:]]
    dead = (record for record in last if record.is_cut_short())
    return "".join(f"Run {record.folder.name} died here. {ways_on(record)}" for record in dead)


def ways_on(record: RunRecord) -> str:
    if not _is_original(record):
        return lease.elsewhere(record)
    started = invocation.read(record.folder)
    which = f" --run {record.folder.name}" * (runs_in(record.folder.workdir)[-1] != record.folder)
    anew = "`snakemake-gpu cancel` ends what it left; then run `snakemake --unlock`, and add --rerun-incomplete."
    resume = f"`snakemake-gpu resume{which}` goes on with it, and keeps the jobs that still run. To start anew, "
    return resume * bool(started and started.arguments is not None) + anew


def _settle(record: RunRecord, say: Callable[[str], None]) -> bool:
    if record.location is Location.MOVED and record.lingering():
        say(
            f"The project has moved from {record.header.directory}, so the allocations that run {record.folder.name} "
            "has kept cannot be used. They are given back."
        )
        cancel(record)
        record = RunRecord(record.folder)
    if record.is_alive() or record.lingering():
        return False
    orphans = survivors(record)
    if any(allocation.lingers_until and record.finished for allocation in orphans):  # and about to leave
        return False
    if orphans:
        names = ", ".join(f"{allocation.job_id or 'unconfirmed'} ({allocation.name})" for allocation in orphans)
        raise GpuError(
            f"Run {record.folder.name} died here and left allocations whose jobs may still write outputs: {names}. "
            + ways_on(record)
        )
    for path in (*archive.spare_logs(record), record.folder.packed_logs):
        path.unlink(missing_ok=True)
    archive.pack(record)
    (record.folder.path / SETTLED).touch()
    return True


def _scheduler(record: RunRecord) -> Scheduler:
    if record.header.embedded:
        return Embedded(Partition(None, ()))
    return registry.BACKENDS[record.header.backend](SchedulerSettings()).client()


def _ref(allocation: AllocationRecord, record: RunRecord) -> JobRef:
    """A project may have moved to another cluster, where the id is another job's. The name is unique everywhere."""
    return JobRef(allocation.name, allocation.job_id if _is_original(record) else None, allocation.cluster)


def survivors(record: RunRecord) -> list[AllocationRecord]:
    """The run's allocations that still exist. The scheduler may leave one out by mistake, so it is asked again."""
    unended = [] if record.location is Location.COPY else record.unended()
    if record.header.embedded and record.header.host != socket.gethostname():
        return _still_speaking(record.folder, unended)
    statuses = _statuses(record, unended)
    if missing := [allocation for allocation in unended if allocation.name not in statuses]:
        speaking = _still_speaking(record.folder, missing)
        statuses |= {a.name: Status(a.job_id or "", Phase.RUNNING) for a in speaking} | _statuses(record, missing)
    return [a for a in unended if a.name in statuses and statuses[a.name].phase is not Phase.ENDED]


def _statuses(record: RunRecord, allocations: list[AllocationRecord]) -> dict[str, Status]:
    try:
        return (
            _scheduler(record).status([_ref(allocation, record) for allocation in allocations]) if allocations else {}
        )
    except GpuError as error:
        raise GpuError(
            f"Run {record.folder.name} may have left allocations, and the scheduler does not say: {error} "
            f"Try again later or, if you know that they are gone, delete {record.folder.path}."
        ) from None


def _still_speaking(run: RunFolder, allocations: list[AllocationRecord]) -> list[AllocationRecord]:
    """By the size of their mailboxes, since the agents may be of another release."""
    paths = [str(run.allocation(allocation.number).to_pool) for allocation in allocations]
    visibility.refresh(paths)
    before = {p: os.stat(p).st_size for p, at in visibility.stamps(paths).items() if at > time.time() - LONG_SILENT}
    if before:
        time.sleep(BEAT_INTERVAL + 2)
        visibility.refresh(before)
    return [a for a, p in zip(allocations, paths, strict=True) if p in before and os.stat(p).st_size > before[p]]


def shut_out(folder: AllocationFolder) -> None:
    """Has a dead run's allocation kill its jobs and leave, without the scheduler."""
    jsonl.append(folder.fence, Fence())
    jsonl.drop_torn_tail(folder.to_agent)
    jsonl.append(folder.to_agent, Release())


def cancel(record: RunRecord) -> list[AllocationRecord]:
    """End what a run left, as its holder. Returns those allocations once they are gone."""
    doomed = survivors(record)
    for allocation in record.unended():
        with contextlib.suppress(OSError):
            shut_out(record.folder.allocation(allocation.number))
    if doomed and not (record.header.embedded and _is_original(record)):
        _scheduler(record).cancel([_ref(allocation, record) for allocation in doomed])
    give_up_at = time.monotonic() + CANCEL_TIMEOUT
    while doomed and (left := survivors(record)):
        if time.monotonic() > give_up_at:
            raise GpuError(f"{', '.join(a.job_id or a.name for a in left)} did not end yet. Run this again.")
        time.sleep(1)
    writer = JournalWriter(record.folder.journal)
    for event in Aftermath(record).catch_up(alive=()):
        writer.add(event)
    for allocation in record.unended():
        writer.add(
            journal.CancelledEntry(allocation.number, "it was given back" if record.finished else "its run died")
        )
    writer.flush()
    return doomed
