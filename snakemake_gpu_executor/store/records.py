"""Reads a run's journal into records of the run, its allocations, its jobs and their starts.

All times are Unix seconds. Where a line of the journal is lost, later entries get a placeholder to refer to, so that
what is still running can be shown, stopped and cancelled.
"""

import contextlib
import enum
import math
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import assert_never

from msgspec import structs

from snakemake_gpu_executor.model.job import label
from snakemake_gpu_executor.model.results import Device, Outcome, cause_for_users
from snakemake_gpu_executor.model.units import plural
from snakemake_gpu_executor.protocol import jsonl, versioned
from snakemake_gpu_executor.protocol.agent_config import AgentConfig
from snakemake_gpu_executor.protocol.paths import RUNS, AllocationFolder, RunFolder
from snakemake_gpu_executor.store import journal, liveness
from snakemake_gpu_executor.store.batch_log import is_submitted
from snakemake_gpu_executor.store.liveness import Claim, HeartbeatWatch

# The states of a job that is in an allocation, and of one that has not ended.
PLACED = ("starting", "running")
UNDER_WAY = ("waiting", *PLACED)

# Seconds between two additions to a live session's heartbeat file.
HEARTBEAT_INTERVAL = 2.0

# For how many seconds a heartbeat file must not grow before its session counts as dead.
HEARTBEAT_TIMEOUT = 3 * HEARTBEAT_INTERVAL

# What a placeholder has in place of a name or description that was lost.
UNKNOWN = "unknown"


@dataclass
class AllocationRecord:
    """One allocation. A time is None until the allocation has reached that stage."""

    number: int
    name: str
    description: str
    gpus: int  # As requested.
    cluster: str | None
    requested: float
    job_id: str | None = None
    reason: str = ""  # Why the allocation is pending, or why it ended.
    expected_start: float | None = None  # As the scheduler last said while it was pending.
    nodes: dict[str, int] = field(default_factory=dict)  # With the GPUs granted on each.
    billing: float | None = None  # The site's charge for each unit of time, if it publishes weights.
    started: float | None = None
    expires: float | None = None  # Also None if there is no time limit.
    released: float | None = None
    ended: float | None = None
    is_faulty: bool = False  # Its end came with a reason.
    lingers_since: float | None = None
    lingers_until: float | None = None
    gpu_idle_since: float | None = None  # This is set while it lingers.

    @property
    def state(self) -> str:
        if self.ended is not None:
            return "ended"
        if self.released is not None:
            return "ending"
        if self.lingers_since is not None:
            return "lingering"
        if self.started is not None:
            return "running"
        return "pending"

    @property
    def granted_gpus(self) -> int:
        return sum(self.nodes.values())

    def held_until(self, now: float) -> float:
        """Return until when the allocation was held. `now` is the run's end, which a lingering allocation outlasts."""
        given_back = self.released or self.ended
        if self.lingers_until:
            return min(given_back or time.time(), self.lingers_until)
        return given_back or now

    def lingered(self, now: float) -> float:
        """Return for how many seconds the allocation has lingered."""
        if not self.lingers_since:
            return 0.0
        return max(self.held_until(now) - self.lingers_since, 0)

    def apply(self, event: journal.AllocationEntry, at: float) -> None:
        match event:
            case journal.SubmittedEntry():
                self.job_id = event.job_id
            case journal.PendingEntry():
                self.reason = event.reason
                self.expected_start = event.expected_start
            case journal.GrantedEntry():
                self.job_id = event.job_id
                self.nodes = event.nodes
                self.billing = event.billing
                self.reason = ""
                self.started = at
                self.expires = None if event.seconds_left is None else at + event.seconds_left
            case journal.ReleasedEntry():
                self.released = self.released or at
                self.reason = event.reason
            case journal.LingeringEntry():
                self.lingers_since = at
                self.lingers_until = event.until
                self.gpu_idle_since = event.gpu_idle_since
            case journal.HandedOverEntry():
                self.ended = at
                self.reason = f"run {event.run} took it over"
            case journal.EndedEntry() | journal.CancelledEntry():
                self.ended = at
                if event.reason:
                    self.reason = event.reason
                    self.is_faulty = True
            case _:
                assert_never(event)


@dataclass
class StartRecord:
    """One time that a job was placed."""

    allocation: int
    nodes: list[str]
    log: str  # Relative to the run's folder.
    placed: float
    gpus: float
    count: int  # The number of the job's starts with this one, including any whose entry was lost.
    began: float | None = None  # When the agent reported that the job runs.
    ended: float | None = None
    step: str = ""
    devices: tuple[Device, ...] = ()
    outcome: str | None = None
    message: str = ""
    failure: str = ""  # See `DoneEntry`.
    usage: dict[str, float] = field(default_factory=dict)
    process: str = ""  # See `DoneEntry`.

    def seconds(self, now: float) -> float:
        """Return for how long the job has run."""
        if self.began is None:
            return 0.0
        return (self.ended or now) - self.began

    def end(self, event: journal.DoneEntry) -> None:
        self.outcome = event.outcome
        self.message = event.message
        self.failure = event.failure
        self.usage = event.usage
        self.process = event.process
        self.devices = event.devices or self.devices
        if self.began and event.seconds:
            # The node's own measure is more exact than the times at which two polls saw its messages.
            self.ended = self.began + event.seconds
        else:
            self.ended = event.time


class JobRecord:
    """One attempt of a job, as Snakemake counts attempts. `JobEntry` and `DoneEntry` explain the fields."""

    def __init__(self, event: journal.JobEntry) -> None:
        self.key = event.job
        self.queued = event.time
        self.state = "waiting"  # Or starting, running, succeeded, failed, rejected or withdrawn.
        self.starts: list[StartRecord] = []
        self.is_placeholder = False  # The job's own entry was lost.
        self.revision = 0  # Rises with each later entry about the job, so that a reader can cache what it derives.
        # These six are from the latest `DoneEntry`.
        self.message = ""
        self.failure = ""
        self.reruns = event.reruns
        self.next_needs = event.next_needs
        self.worked = event.worked
        self.lacked = event.lacked
        self.describe(event)

    def describe(self, event: journal.JobEntry) -> None:
        """Take over what the job is and what it asks for."""
        self.jobid = event.jobid
        self.attempt = event.attempt
        self.rule = event.rule
        self.wildcards = event.wildcards
        self.label = label(event.rule, event.wildcards)
        self.gpus = event.gpus
        self.gpus_alone = math.ceil(event.gpus) if event.gpus_alone is None else event.gpus_alone
        self.billing_alone = event.billing_alone
        self.gpu_mb = event.gpu_mb
        self.is_auto = event.is_auto
        self.mem_mb = event.mem_mb
        self.runtime = event.runtime
        self.rule_logs = event.rule_logs
        self.members = event.members
        self.member_rules = event.member_rules or (event.rule,)
        self.signature = event.signature
        self.input_bytes = event.input_bytes
        self.held_mem_mb = event.held_mem_mb
        self.mem_overrides = event.mem_overrides

    @property
    def cause(self) -> str | None:
        """Why the attempt has failed, as a key of `CAUSES_IN_WORDS`."""
        return cause_for_users(self.failure, self.message) if self.state == "failed" else None

    @property
    def start_count(self) -> int:
        return self.starts[-1].count if self.starts else 0

    @property
    def open_start(self) -> StartRecord | None:
        """The latest start, unless that has ended."""
        if self.starts and self.starts[-1].ended is None:
            return self.starts[-1]
        return None

    def apply(self, event: journal.JobProgressEntry) -> None:
        self.revision += 1
        start = self.open_start
        match event:
            case journal.PlacedEntry():
                if start:  # The entry for its end was lost.
                    start.ended = event.time
                self.state = "starting"
                self.mem_mb = event.quantities.get("mem_mb", self.mem_mb)
                self.runtime = event.quantities.get("runtime", self.runtime)
                self.gpu_mb = event.quantities.get("gpu_mb", self.gpu_mb)
                self.held_mem_mb = event.held_mem_mb or self.held_mem_mb
                gpus = event.gpus or self.gpus
                count = event.count or self.start_count + 1
                self.starts.append(StartRecord(event.allocation, event.nodes, event.log, event.time, gpus, count))
            case journal.RunningEntry():
                if start:
                    self.state = "running"
                    start.began = event.time
                    start.step = event.step
                    start.devices = event.devices
            case journal.DoneEntry():
                self.state = event.state
                self.message = event.message
                self.failure = event.failure
                self.reruns = event.reruns
                self.next_needs = event.next_needs
                self.worked = event.worked
                self.lacked = event.lacked
                if start:
                    start.end(event)
            case _:
                assert_never(event)


class Location(enum.Enum):
    """Where a run's folder is. The run's agents know only the path that it began with."""

    ORIGINAL = enum.auto()
    COPY = enum.auto()  # The original is still there, and owns the allocations.
    MOVED = enum.auto()  # No agent can be reached any more.


class RunRecord:
    """A run as its journal tells it, up to the last `refresh`."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self._heartbeat: HeartbeatWatch | None = None
        self._reset()
        self.refresh()

    def _reset(self) -> None:
        # The back end is empty until the journal's first line is written. The process is the latest Snakemake's.
        self.header = journal.RunEntry("", embedded=False, host="", pid=0, process_started=0, keep_logs=False)
        self.session = 1  # The latest Snakemake's. A command that has claimed the run since does not count.
        self.allocations: dict[int, AllocationRecord] = {}
        self.jobs: dict[str, JobRecord] = {}
        # These three are by member. A job is in `latest` from its handing over, and in `begun` from its first start,
        # until Snakemake concludes it.
        self.latest: dict[str, JobRecord] = {}
        self.begun: set[str] = set()
        self.concluded: set[str] = set()
        self.concluded_by_rule = Counter[str]()
        # All jobs of each rule, concluded or not. This is None until the journal has described the DAG.
        self.jobs_by_rule: dict[str, int] | None = None
        self.has_open_checkpoint = False
        self.forecast: journal.ForecastEntry | None = None
        self.learned: journal.LearnedEntry | None = None
        self.wait_reasons: list[journal.WaitReasonEntry] = []
        self.round_trips: list[float] = []
        self.queues: list[journal.QueueEntry] = []
        self.finished: float | None = None
        self.holds_lock = False  # The run has finished, but Snakemake has not unlocked the directory.
        self.last_seen = 0.0  # The time of the last entry that the run itself wrote.
        self.left_out: str | None = None  # A notice for the user, if lines of the journal were skipped.
        self._reader = jsonl.Reader[journal.Entry](self.folder.journal, journal.Entry)
        self._has_outside_entries = False
        self._location: Location | None = None
        self._holder: Claim | None = None

    # Reading

    def refresh(self) -> bool:
        """Read what the journal has gained, forget the cached holder and location, and return whether entries came.

        If `apply` has added entries and the journal then grows, the journal may hold the same ones. So the record is
        then built anew from the journal alone, and earlier job and allocation records no longer belong to it.
        """
        self._location = None
        self._holder = None
        entries = self._reader.read()
        if entries and self._has_outside_entries:
            self._reset()
            entries = self._reader.read()
        if not self.header.backend and (entries or self._reader.damaged):
            self._check_header(entries)
        for entry in entries:
            self._apply(entry)
        self.left_out = self._notice_of_skipped_lines()
        return bool(entries)

    def apply(self, event: journal.Entry) -> None:
        """Add an entry that was not read from the journal, such as one made from a dead run's mailboxes."""
        self._has_outside_entries = True
        self._apply(event)

    def _check_header(self, entries: list[journal.Entry]) -> None:
        """Refuse a later format, and put a placeholder in the place of a lost first line."""
        with self.folder.journal.open("rb") as file:
            versioned.check_format(file.readline(), journal.FORMAT, self.folder.journal)
        if not entries:
            self.header = self._placeholder_header(began=self.folder.journal.stat().st_mtime)
        elif not isinstance(entries[0], journal.RunEntry):
            self.header = self._placeholder_header(began=entries[0].time)

    def _notice_of_skipped_lines(self) -> str | None:
        notices = []
        if self._reader.newer:
            notices.append(f"{self._reader.newer[-1]} Until then, such records are left out.")
        if damaged := self._reader.damaged - len(self._reader.newer):
            notices.append(
                f"{self.folder.journal} has {plural(damaged, 'damaged line')}, so some of what the run did is left "
                "out. Check the file system."
            )
        return " ".join(notices) or None

    def _apply(self, event: journal.Entry) -> None:
        # Other processes add these two, perhaps long after the run's end.
        if not isinstance(event, (journal.CancelledEntry, journal.HandedOverEntry)):
            self.last_seen = event.time
        match event:
            case journal.JobEntry():
                self._add_job(event)
            case journal.PlacedEntry() | journal.RunningEntry() | journal.DoneEntry():
                self._apply_to_job(event)
            case journal.ConcludedEntry(members, rules):
                self.concluded_by_rule.update(rules)
                self.begun.difference_update(members)
                self.concluded.update(members)
                for member in members:
                    job = self.latest.pop(member, None)
                    if job and job.state == "failed" and not job.starts:  # A resume has run this local job again.
                        self.jobs.pop(job.key, None)
            case journal.RunEntry():
                self.header = event
            case journal.ResumedEntry():
                self._resume(event)
            case journal.ForecastEntry():
                self.forecast = event
            case journal.DagEntry():
                self._count_dag(event)
            case journal.LearnedEntry():
                self.learned = event
            case journal.QueueEntry():
                self.queues.append(event)
            case journal.WaitReasonEntry():
                self.wait_reasons.append(event)
            case journal.RoundTripEntry(seconds):
                self.round_trips.append(seconds)
            case journal.FinishedEntry():
                self.finished = event.time
                self.holds_lock = event.holds_lock
            case journal.UnlockedEntry():
                self.finished = self.finished or event.time  # The `FinishedEntry` before it may be lost.
                self.holds_lock = False
            case journal.RequestedEntry(number, name, description, gpus, cluster):
                self.allocations[number] = AllocationRecord(number, name, description, gpus, cluster, event.time)
            case _:
                self._apply_to_allocation(event)

    def _count_dag(self, event: journal.DagEntry) -> None:
        rules = dict.fromkeys([*(self.jobs_by_rule or ()), *event.jobs])
        counts = {rule: self.concluded_by_rule[rule] + event.jobs.get(rule, 0) for rule in rules}
        self.jobs_by_rule = {rule: count for rule, count in counts.items() if count}
        self.has_open_checkpoint = event.is_partial

    def _add_job(self, event: journal.JobEntry) -> None:
        job = self.jobs.get(event.job)
        if job is None:
            job = self.jobs[event.job] = JobRecord(event)
        elif job.is_placeholder:
            job.describe(event)
            job.is_placeholder = False
            self.begun.update(job.members)
        else:
            job.jobid = event.jobid  # The Snakemake that adopts a job may number it differently.
        job.revision += 1
        for member in event.members:
            self.latest[member] = job

    def _apply_to_job(self, event: journal.JobProgressEntry) -> None:
        job = self.jobs.get(event.job) or self._add_placeholder_job(event)
        if isinstance(event, journal.PlacedEntry):
            self._allocation(event.allocation, event.time)
            self.begun.update(job.members)
        elif isinstance(event, journal.RunningEntry) and not job.open_start:
            self._add_placeholder_start(job, event)
        job.apply(event)

    def _apply_to_allocation(self, event: journal.AllocationEntry) -> None:
        allocation = self._allocation(event.allocation, event.time)
        at = event.time
        if isinstance(event, journal.CancelledEntry) and not allocation.lingers_until:
            at = self.died_at()  # The allocation may have ended days before `cancel` was run.
        allocation.apply(event, at)

    def _resume(self, event: journal.ResumedEntry) -> None:
        self.session = event.session
        self.forecast = None
        self.finished = None
        self.holds_lock = False
        self.header = structs.replace(
            self.header,
            host=event.host,
            pid=event.pid,
            process_started=event.process_started,
            pid_space=event.pid_space,
        )
        # The new Snakemake hands the waiting jobs over again, under new keys.
        for job in list(self.jobs.values()):
            if job.state in ("waiting", "withdrawn"):
                job.state = "withdrawn"
                if not job.starts:
                    del self.jobs[job.key]
        for allocation in self.allocations.values():
            allocation.lingers_since = None
            allocation.lingers_until = None

    # Placeholders for lost lines

    def _placeholder_header(self, began: float) -> journal.RunEntry:
        """Return a header with the back end that an allocation's agent.json gives, and with no process.

        Without such a file no scheduler can be asked. The run then passes for an embedded one on another host, whose
        allocations are judged and ended through their mailboxes.
        """
        backend = UNKNOWN
        embedded = True
        for path in self.folder.path.glob("allocation-*"):
            if config := versioned.read_private(AllocationFolder(path).config, AgentConfig):
                backend = config.backend
                embedded = config.is_single_allocation
                break
        return journal.RunEntry(
            backend, embedded, liveness.UNKNOWN_HOST, pid=0, process_started=0, keep_logs=True, time=began
        )

    def _allocation(self, number: int, at: float) -> AllocationRecord:
        """Return an allocation's record, after adding a placeholder if its `RequestedEntry` was lost."""
        if number not in self.allocations:
            # Most runs use one cluster.
            previous = next(reversed(self.allocations.values()), None)
            self.allocations[number] = AllocationRecord(
                number,
                name=self._name_in_script(number),
                description=UNKNOWN,
                gpus=0,
                cluster=previous.cluster if previous else None,
                requested=at,
            )
        return self.allocations[number]

    def _name_in_script(self, number: int) -> str:
        """Return the allocation's name as its script gives it, or else a name that no other job has."""
        with contextlib.suppress(OSError, IndexError):
            return self.folder.allocation(number).script.read_text(errors="replace").split()[-1]
        return f"{self.folder.name}-{number}"

    def _add_placeholder_job(self, event: journal.JobProgressEntry) -> JobRecord:
        """Add a job whose `JobEntry` was lost. The job has no members, so a resume stops it and does not adopt it."""
        rule = UNKNOWN
        if isinstance(event, journal.PlacedEntry):
            # `RunFolder.job_log` begins the log's name with the rule.
            rule = Path(event.log).name.rpartition(f"-{event.job}-")[0] or UNKNOWN
        entry = journal.JobEntry(
            job=event.job,
            jobid=event.job.partition(".")[0],
            rule=rule,
            wildcards={},
            attempt=1,
            gpus=0,
            tasks=1,
            cpus=1,
            mem_mb=None,
            runtime=None,
            time=event.time,
        )
        job = self.jobs[event.job] = JobRecord(entry)
        job.is_placeholder = True
        return job

    def _add_placeholder_start(self, job: JobRecord, event: journal.RunningEntry) -> None:
        """Add the start whose `PlacedEntry` was lost, if only one allocation can be the one that the job runs in."""
        nodes = list(dict.fromkeys(node for node, _ in event.devices))
        candidates = []
        for allocation in self.unended():
            if allocation.started is not None and allocation.nodes.keys() >= set(nodes):
                candidates.append(allocation)
        if len(candidates) > 1:
            # Where the scheduler numbers steps, a step's id is the job id, a dot and a number.
            job_id = event.step.partition(".")[0]
            candidates = [allocation for allocation in candidates if allocation.job_id == job_id]
        if len(candidates) != 1:
            return
        (allocation,) = candidates
        log = self.folder.job_log(job.key, job.rule, job.start_count + 1).relative_to(self.folder.path)
        nodes = nodes or list(allocation.nodes)
        self._apply_to_job(journal.PlacedEntry(job.key, allocation.number, nodes, str(log), time=event.time))

    # Where the run is, and whether it is alive

    @property
    def location(self) -> Location:
        if self._location is None:
            self._location = self._find_location()
        return self._location

    def _find_location(self) -> Location:
        if not self.header.directory:
            return Location.ORIGINAL
        original = RunFolder(Path(self.header.directory) / RUNS / self.folder.name)
        try:
            if original.path.samefile(self.folder.path):
                return Location.ORIGINAL
            original.journal.stat()
        except (FileNotFoundError, NotADirectoryError):
            return Location.MOVED
        except PermissionError:  # The original is another user's.
            pass
        return Location.COPY

    @property
    def holder(self) -> Claim:
        """The last process to act for the run."""
        if self._holder is None:
            self._holder = self._find_holder()
        return self._holder

    def _find_holder(self) -> Claim:
        session = max(liveness.latest_session(self.folder), self.session)
        if session > 1 and (claim := liveness.read_claim(self.folder, session)):
            return claim
        if session == self.session:
            header = self.header
            return Claim(session, header.host, header.pid, header.process_started, header.pid_space)
        return Claim(session, liveness.UNKNOWN_HOST, pid=0, process_started=0)

    @property
    def pids_are_ours(self) -> bool:
        """Whether the process ids of the run's latest Snakemake are known to mean the same to this process."""
        return liveness.is_our_pid_space(self.header.pid_space)

    def is_alive(self) -> bool:
        """Return whether the run is unfinished and its holder lives."""
        return not self.finished and self.holder_lives()

    def is_held(self) -> bool:
        """Return whether a live process acts for the run. A Snakemake that has finished the run no longer does."""
        if self.finished and self.holder.session == self.session:
            return False
        return self.holder_lives()

    @property
    def has_begun(self) -> bool:
        """Whether a Snakemake has taken the run on. `snakemake-gpu submit` records a run without any process."""
        return self.session > 1 or not is_submitted(self.folder)

    def is_cut_short(self) -> bool:
        """Return whether the run's Snakemake died, if only in its last hook."""
        if self.finished and not self.holds_lock:
            return False
        return not self.holder_lives()

    def holder_lives(self) -> bool:
        """Return whether the holder is alive. Where only its heartbeat can tell, this may take `HEARTBEAT_TIMEOUT`."""
        if not self.header.backend or self.location is Location.COPY:
            return False
        lives = liveness.process_lives(self.holder, is_our_user=self.folder.is_ours)
        if lives is not None:
            return lives
        path = self.folder.heartbeat_of(self.holder.session)
        if self._heartbeat is None or self._heartbeat.path != path:
            self._heartbeat = HeartbeatWatch(path, HEARTBEAT_TIMEOUT)
        return self._heartbeat.is_beating()

    def died_at(self) -> float:
        """Return the time of the run's last sign of life."""
        return max(self.last_seen, self.last_heartbeat_at())

    def last_heartbeat_at(self) -> float:
        """Return the time of the latest Snakemake's last heartbeat, or 0.

        The time is by the file server's clock, so that it can be compared with the times of files.
        """
        heartbeat = self.folder.heartbeat_of(self.session)
        return heartbeat.stat().st_mtime if heartbeat.exists() else 0

    # Allocations

    def shown_id(self, number: int) -> str | None:
        """Return the id by which users know an allocation: the scheduler's, or the run's own if none is submitted."""
        return str(number) if self.header.embedded else self.allocations[number].job_id

    def gpu_seconds_used(self, start: StartRecord, now: float) -> float:
        """A job that is stopped runs on for a moment after its allocation was given back, which does not count."""
        seconds = start.seconds(now)
        if start.began is not None and start.outcome in (None, Outcome.INTERRUPTED):
            held_until = self.allocations[start.allocation].held_until(now)
            seconds = min(seconds, max(held_until - start.began, 0))
        return start.gpus * seconds

    def unended(self) -> list[AllocationRecord]:
        return [allocation for allocation in self.allocations.values() if allocation.ended is None]

    def lingering(self) -> list[AllocationRecord]:
        """Return the allocations that the finished run still keeps for the next one."""
        if not self.finished or self.location is Location.COPY:
            return []
        now = time.time()
        return [allocation for allocation in self.unended() if (allocation.lingers_until or 0) > now]
