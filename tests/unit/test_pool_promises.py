"""The four promises, under random events. A plain model of scheduler and agents keeps the truth."""

from dataclasses import dataclass, field

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from snakemake_gpu_executor.model.job import Job, Outcome, Result
from snakemake_gpu_executor.model.request import Request
from snakemake_gpu_executor.model.scheduling import Grant, GrantedNode, Phase, Status, Trouble
from snakemake_gpu_executor.model.site import NodeKind, Partition
from snakemake_gpu_executor.model.terms import Terms
from snakemake_gpu_executor.policy.fitting import fit
from snakemake_gpu_executor.pool import actions
from snakemake_gpu_executor.pool.pool import Pool

PARTITION = Partition("p", (NodeKind(frozenset("abc"), 16, 64000, (("a100", 4),)),), max_time=86400)
picks = st.integers(0, 20)


@pytest.fixture(autouse=True)
def few_samples(monkeypatch):
    """The promises do not depend on how good the plan is."""
    monkeypatch.setattr("snakemake_gpu_executor.policy.future.RUNS", 1)


@dataclass(eq=False)
class Truth:
    """An allocation as it really is."""

    allocation: object
    phase: Phase = Phase.PENDING
    has_agent: bool = False
    released: bool = False
    fenced_at: float | None = None
    told: dict = field(default_factory=dict)  # jobs in its mailbox
    copies: dict = field(default_factory=dict)  # jobs whose processes are alive


class Promises(RuleBasedStateMachine):
    @initialize(max_gpus=st.sampled_from([None, 4, 6]))
    def begin(self, max_gpus):
        self.now, self.terms = 0.0, Terms(max_gpus=max_gpus, max_reruns=2, use_solver=False)
        self.pool = Pool(self.terms, lambda: self.now)
        self.truths, self.submits, self.queries = [], [], []
        self.open_jobs, self.ever_started, self.really_succeeded, self.arrived = set(), set(), set(), 0
        self.is_stopping, self.early_losses = False, 0

    def step(self):
        for action in self.pool.step():
            truth = next((t for t in self.truths if t.allocation is getattr(action, "allocation", None)), None)
            match action:
                case actions.Submit(allocation):
                    assert not self.is_stopping
                    self.submits.append(allocation)
                case actions.Query():
                    self.queries.append(action)
                case actions.Release() if truth:
                    truth.released = True
                case actions.Fence() if truth:
                    truth.fenced_at = truth.fenced_at or self.now
                case actions.Cancel() if truth:
                    self.end(truth, processes_survive=False)
                case actions.Start(job):
                    assert not self.is_stopping
                    assert not any(job.key in t.copies or job.key in t.told for t in self.truths), "promise 2"
                    truth.told[job.key] = job
                case actions.Finish(job, result):
                    assert (result.outcome is Outcome.SUCCEEDED) <= (job.key in self.really_succeeded), "promise 1"
                    assert job.key in self.ever_started, "promise 3"
                    self.close(job)
                case actions.Reject(job):
                    assert self.early_losses >= 3, "promise 3"
                    self.close(job)
                case actions.Withdraw(job):
                    assert self.is_stopping
                    self.close(job)

    def close(self, job):
        self.open_jobs.remove(job.key)  # so no job is reported twice
        assert not any(job.key in truth.copies for truth in self.truths)

    def end(self, truth, processes_survive):
        truth.phase, truth.has_agent, truth.told = Phase.ENDED, False, {}
        if not processes_survive:
            truth.copies = {}

    def pick(self, number, suits):
        candidates = [truth for truth in self.truths if suits(truth)]
        return candidates[number % len(candidates)] if candidates else None

    @rule(gpus=st.lists(st.integers(0, 4), min_size=1, max_size=5), runtime=st.sampled_from([None, 60, 7200]))
    def jobs_arrive(self, gpus, runtime):
        for count in gpus:
            request, key = Request(gpus=count, runtime=runtime), f"job{self.arrived}"
            self.arrived += 1
            self.open_jobs.add(key)
            self.pool.add(Job(key, f"rule{count}", request, *fit(request, [PARTITION], self.terms)))
        self.time_passes(0.2)

    @precondition(lambda self: self.submits)
    @rule(fate=st.sampled_from(["accepted"] * 4 + ["unanswered", "lost", "queue full"]))
    def a_submission_returns(self, fate):
        allocation = self.submits.pop()
        if fate in ("accepted", "unanswered"):
            self.truths.append(Truth(allocation))
        if fate == "accepted":
            self.pool.submitted(allocation, str(allocation.number))
        else:
            self.pool.submission_failed(
                allocation, Trouble.QUEUE_FULL if fate == "queue full" else Trouble.UNSURE, fate
            )
        self.step()

    @rule(number=picks)
    def an_allocation_starts(self, number):
        if truth := self.pick(number, lambda truth: truth.phase is Phase.PENDING):
            truth.phase, truth.has_agent, spec = Phase.RUNNING, True, truth.allocation.spec
            grant = Grant(str(truth.allocation.number), (GrantedNode("a", spec.size, "a100"),), spec.walltime)
            self.pool.agent_started(truth.allocation, grant)
            self.step()

    @rule(number=picks)
    def an_agent_starts_its_jobs(self, number):
        if truth := self.pick(number, lambda truth: truth.has_agent and truth.told):
            truth.copies, told, truth.told = truth.copies | truth.told, truth.told, {}
            self.ever_started |= set(told)
            for key in told:
                self.pool.job_started(truth.allocation, key)
            self.step()

    @rule(number=picks, outcome=st.sampled_from([Outcome.SUCCEEDED, Outcome.FAILED, Outcome.INTERRUPTED]))
    def a_job_ends(self, number, outcome):
        if truth := self.pick(number, lambda truth: truth.has_agent and truth.copies):
            key, _ = truth.copies.popitem()
            self.really_succeeded |= {key} if outcome is Outcome.SUCCEEDED else set()
            self.pool.job_ended(truth.allocation, key, Result(outcome, 100.0))
            self.step()

    @rule(number=picks, fault=st.sampled_from(["cancelled", "node lost", "agent hangs"]))
    def a_fault_strikes(self, number, fault):
        if truth := self.pick(number, lambda truth: truth.phase is not Phase.ENDED):
            self.early_losses += not truth.allocation.has_run_a_job
            if fault == "agent hangs":
                truth.has_agent = False
            else:
                self.end(truth, processes_survive=fault == "node lost")

    @precondition(lambda self: self.queries)
    @rule(is_up=st.booleans())
    def the_scheduler_answers(self, is_up):
        query = self.queries.pop()
        if is_up:
            statuses = {t.allocation.number: Status(str(t.allocation.number), t.phase) for t in self.truths}
            self.pool.answered(query, statuses)
        else:
            self.pool.unanswered("down")
        self.step()

    @rule(seconds=st.sampled_from([0.5, 3, 40, 400]))
    def time_passes(self, seconds):
        self.now += seconds
        for truth in self.truths:
            if truth.fenced_at is not None and self.now > truth.fenced_at + 4:
                truth.copies = {}
            if truth.has_agent:
                self.pool.agent_is_alive(truth.allocation)
                if truth.released:
                    self.end(truth, processes_survive=False)
        self.step()

    @precondition(lambda self: self.arrived > 12)
    @rule()
    def snakemake_stops(self):
        self.is_stopping = True
        self.pool.stop()
        self.step()

    @invariant()
    def nothing_is_overbooked(self):
        for truth in self.truths:
            jobs = (truth.copies | truth.told).values()
            assert sum(job.shape.gpus for job in jobs) <= truth.allocation.spec.gpus
        alive = sum(truth.allocation.spec.gpus for truth in self.truths if truth.phase is not Phase.ENDED)
        assert alive <= (self.terms.max_gpus or alive)

    def teardown(self):
        """Once the faults stop, every job gets its verdict and, promise 4, every allocation ends."""
        if not hasattr(self, "pool"):
            return
        for _ in range(400):
            while self.submits:
                self.a_submission_returns("accepted")
            while self.queries:
                self.the_scheduler_answers(is_up=True)
            self.an_allocation_starts(0)
            self.an_agent_starts_its_jobs(0)
            self.a_job_ends(0, Outcome.SUCCEEDED)
            self.time_passes(10)
            if not self.open_jobs and not self.pool.state.allocations:
                break
        assert not self.open_jobs
        assert all(truth.phase is Phase.ENDED for truth in self.truths), "promise 4"


TestPromises = Promises.TestCase
TestPromises.settings = settings(
    derandomize=True, database=None, deadline=None, max_examples=120, stateful_step_count=80
)
