"""The four promises and the replay, under random events. A plain model of scheduler and agents keeps the truth."""

from collections import Counter
from dataclasses import dataclass, field
from fractions import Fraction
from functools import partial
from random import Random

from snakemake_gpu_executor.controller.recording import RecordedPool
from snakemake_gpu_executor.model.config import PlannerConfig
from snakemake_gpu_executor.model.results import FailureCause, Result
from snakemake_gpu_executor.model.scheduling import (
    AllocationSpec,
    Grant,
    GrantedNode,
    PendingReason,
    Phase,
    Refusal,
    Status,
    SubmitFailure,
)
from snakemake_gpu_executor.pool import actions, events
from snakemake_gpu_executor.pool.pool import SiteKnowledge
from snakemake_gpu_executor.protocol import messages
from tests.harness import assert_replays
from tests.unit.scripted import job_spec

FATES = ["accepted"] * 12 + ["can never start", "unanswered", "lost", "accepted with an error", *SubmitFailure]
FINAL = (SubmitFailure.WRONG_OPTIONS, SubmitFailure.TOO_LARGE)


@dataclass(eq=False)
class Truth:
    """An allocation as it really is."""

    number: int
    spec: AllocationSpec
    phase: Phase = Phase.PENDING
    can_start: bool = True
    has_agent: bool = False
    has_run_a_job: bool = False
    released: bool = False
    is_forgotten: bool = False  # by the scheduler
    fenced_at: float | None = None
    told: dict = field(default_factory=dict)  # jobs in its mailbox, with their GPUs
    copies: dict = field(default_factory=dict)  # jobs whose processes are alive

    @property
    def status(self):
        pending_reason = PendingReason.OTHER if self.can_start else PendingReason.NEVER
        return Status(str(self.number), self.phase, "" if self.can_start else "never", pending_reason)


class World:
    def __init__(self, recording, max_gpus):
        self.reached = Counter()
        self.now, self.config = 0.0, PlannerConfig(max_gpus=max_gpus, max_reruns=2, use_solver=False)
        self.recorded = RecordedPool(recording, self.config, SiteKnowledge())
        self.truths, self.submits, self.queries = {}, [], []
        self.open_jobs, self.ever_started, self.really_succeeded, self.arrived = set(), set(), set(), 0
        self.is_stopping, self.early_losses, self.unknown_since = False, 0, None
        self.answered_at = 0.0

    def tell(self, *news):
        for action in self.recorded.handle(self.now, list(news)):
            truth = self.truths.get(getattr(action, "allocation", None))
            match action:
                case actions.SubmitAction():
                    assert not self.is_stopping
                    self.submits.append(action)
                case actions.QueryAction():
                    self.queries.append(action)
                case actions.ReleaseAction() if truth:
                    assert not (action.is_faulty and truth.has_agent), "an agent that speaks was given up"
                    truth.released = True
                case actions.FenceAction() if truth:
                    assert not truth.has_agent, "an agent that speaks was fenced"
                    truth.fenced_at = truth.fenced_at or self.now
                case actions.CancelAction() if truth:
                    self.end(truth, processes_survive=truth.phase is Phase.ENDED)
                case actions.GoneAction(_, fault) if truth:
                    assert truth.phase is Phase.ENDED, "promise 4"
                    self.reached["given up as unknown"] += "no longer knows" in (fault or "")
                case actions.StartAction(job, layout=layout):
                    assert not self.is_stopping
                    assert not any(job in t.copies or job in t.told for t in self.truths.values()), "promise 2"
                    if truth.phase is not Phase.ENDED:
                        truth.told[job] = Fraction(layout.fraction or layout.parts[0].gpus)
                case actions.FinishAction(job, verdict):
                    assert (verdict.state == "succeeded") <= (job in self.really_succeeded), "promise 1"
                    assert job in self.ever_started, "promise 3"
                    self.close(job)
                case actions.RequeueAction():
                    self.reached["run again"] += 1
                case actions.RejectAction(job, reason):
                    self.check_rejection(reason.rpartition(": ")[2])
                    self.close(job)
                case actions.WithdrawAction(job):
                    assert self.is_stopping
                    self.close(job)
                case actions.NoticeAction(text):
                    self.reached["made smaller, since it would never start"] += "(never). Asking for" in text

    def check_rejection(self, words):
        if words == SubmitFailure.UNKNOWN:
            assert self.now >= self.unknown_since + 60, "rejected for what may have passed"
        elif words == "down":
            assert self.now >= self.answered_at + 240, "rejected for a short outage"
            assert not any(truth.copies and truth.has_agent for truth in self.truths.values()), "gave up a live run"
        elif words in (*FINAL, "never"):
            self.reached["rejected for a refusal"] += 1
        else:
            assert self.early_losses >= 3, "promise 3"

    def close(self, job):
        self.open_jobs.remove(job)  # so no job is reported twice
        assert not any(job in truth.copies for truth in self.truths.values())

    def end(self, truth, processes_survive):
        truth.phase, truth.has_agent, truth.told = Phase.ENDED, False, {}
        if not processes_survive:
            truth.copies = {}

    def pick(self, number, suits):
        candidates = [truth for truth in self.truths.values() if suits(truth)]
        return candidates[number % len(candidates)] if candidates else None

    def jobs_arrive(self, gpus, runtime):
        specs = [job_spec(f"{self.arrived + n}.1", self.config, count, runtime) for n, count in enumerate(gpus)]
        self.arrived += len(specs)
        self.open_jobs |= {spec.key for spec in specs}
        self.tell(*map(events.JobArrivedEvent, specs))
        self.time_passes(0.2)

    def a_submission_returns(self, fate):
        submit = self.submits.pop()
        number = submit.allocation
        if fate in ("accepted", "can never start", "unanswered", "accepted with an error"):
            self.truths[number] = Truth(number, submit.spec, can_start=fate != "can never start")
        if fate in ("accepted", "can never start"):
            self.tell(events.SubmittedEvent(number, str(number)))
            return
        failure = {
            "unanswered": SubmitFailure.UNSURE,
            "lost": SubmitFailure.UNSURE,
            "accepted with an error": SubmitFailure.UNKNOWN,
        }
        failure = failure.get(fate, fate)
        if failure is SubmitFailure.UNKNOWN:
            self.reached["refused in unknown words"] += 1
            self.unknown_since = self.now if self.unknown_since is None else self.unknown_since
        self.tell(events.RefusedEvent(number, Refusal(failure, failure.value)))

    def an_allocation_starts(self, number):
        if truth := self.pick(number, lambda truth: truth.phase is Phase.PENDING and truth.can_start):
            truth.phase, truth.has_agent = Phase.RUNNING, True
            grant = Grant(str(truth.number), (GrantedNode("a", truth.spec.size, "a100"),), truth.spec.walltime)
            self.tell(events.ReportedEvent(truth.number, messages.Hello(grant)))

    def an_agent_starts_its_jobs(self, number):
        if truth := self.pick(number, lambda truth: truth.has_agent and truth.told):
            truth.copies, told, truth.told, truth.has_run_a_job = truth.copies | truth.told, truth.told, {}, True
            self.ever_started |= set(told)
            self.tell(*(events.ReportedEvent(truth.number, messages.Started(job)) for job in told))

    def a_job_ends(self, number, cause):
        if truth := self.pick(number, lambda truth: truth.has_agent and truth.copies):
            job, _ = truth.copies.popitem()
            self.really_succeeded |= {job} if cause is None else set()
            self.tell(events.ReportedEvent(truth.number, messages.Ended(job, Result(cause, 100.0))))

    def a_fault_strikes(self, number, fault):
        if truth := self.pick(number, lambda truth: truth.phase is not Phase.ENDED):
            self.early_losses += not truth.has_run_a_job
            truth.has_agent, truth.is_forgotten = False, fault == "forgotten"
            if fault != "agent hangs":
                self.end(truth, processes_survive=fault != "cancelled")

    def the_scheduler_answers(self, how):
        asked = [self.truths[number] for number in self.queries.pop().allocations if number in self.truths]
        if how == "not at all":
            self.tell(events.UnansweredEvent("down"))
            return
        self.answered_at = self.now
        if how == "with nothing":
            self.reached["left out while it runs a job"] += any(truth.has_agent and truth.copies for truth in asked)
            self.early_losses += sum(not truth.has_agent for truth in asked)  # if it goes on for a minute
            self.tell(events.AnsweredEvent({}))
        else:
            self.tell(events.AnsweredEvent({truth.number: truth.status for truth in asked if not truth.is_forgotten}))

    def time_passes(self, seconds):
        self.now += seconds
        speaking = tuple(truth.number for truth in self.truths.values() if truth.has_agent)
        for truth in self.truths.values():
            if truth.fenced_at is not None and self.now > truth.fenced_at + 4:
                truth.copies = {}
            if truth.has_agent and truth.released:
                self.end(truth, processes_survive=False)
        self.tell(events.HeardEvent(speaking))

    def snakemake_stops(self):
        self.is_stopping = True
        self.tell(events.StoppingEvent())

    def nothing_is_overbooked(self):
        for truth in self.truths.values():
            assert sum((truth.copies | truth.told).values()) <= truth.spec.gpus
        alive = sum(truth.spec.gpus for truth in self.truths.values() if truth.phase is not Phase.ENDED)
        assert alive <= (self.config.max_gpus or alive)

    def something_happens(self, draw):
        number, sizes = draw.randrange(20), draw.choices([0, 1, 2, 3, 4, Fraction(1, 2)], k=draw.randint(1, 4))
        answer = draw.choice(["truly", "truly", "not at all", "with nothing"])
        fault = draw.choice(["cancelled", "node lost", "agent hangs", "forgotten"])
        weights = {
            partial(self.jobs_arrive, sizes, draw.choice([None, 60, 7200])): 1,
            partial(self.a_submission_returns, draw.choice(FATES)): 6 * bool(self.submits),
            partial(self.the_scheduler_answers, answer): 6 * bool(self.queries),
            partial(self.an_allocation_starts, number): 3,
            partial(self.an_agent_starts_its_jobs, number): 3,
            partial(self.a_job_ends, number, draw.choice([None, FailureCause.ERROR, FailureCause.ALLOCATION_LOST])): 2,
            partial(self.a_fault_strikes, number, fault): 1,
            partial(self.time_passes, draw.choice([0.5, 3, 40, 400])): 4,
            self.snakemake_stops: 0.3 * (self.arrived > 12),
        }
        draw.choices(list(weights), list(weights.values()))[0]()

    def all_goes_well(self):
        while self.submits:
            self.a_submission_returns("accepted")
        while self.queries:
            self.the_scheduler_answers("truly")
        self.an_allocation_starts(0)
        self.an_agent_starts_its_jobs(0)
        for _ in range(4):
            self.a_job_ends(0, None)
        self.time_passes(10)


def test_the_promises_hold_and_a_replay_gives_the_same_actions(tmp_path):
    reached = Counter()
    for seed in range(60):
        print(f"Seed {seed}")
        draw, recording = Random(seed), tmp_path / f"{seed}.jsonl"
        world = World(recording, draw.choice([None, 4, 6]))
        for _ in range(100):
            world.something_happens(draw)
            world.nothing_is_overbooked()
        # Once the faults stop, every job gets its verdict and every allocation ends.
        for _ in range(400):
            if world.open_jobs or world.recorded.pool.allocations:
                world.all_goes_well()
        assert not world.open_jobs
        assert all(truth.phase is Phase.ENDED for truth in world.truths.values()), "promise 4"
        world.recorded.flush()
        assert_replays(recording)
        reached += world.reached
    assert len(reached) == 6 and min(reached.values()) >= 5, reached
