"""Asks the policy, no more often than its answer could change, and goes on without it if it fails."""

import contextlib
import math
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import TypeVar

from snakemake_gpu_executor.model.allocation import BEFORE_START, Stage
from snakemake_gpu_executor.model.job import Job
from snakemake_gpu_executor.model.limits import NO_LIMITS
from snakemake_gpu_executor.model.shapes import NodeSet, Shape, round_up
from snakemake_gpu_executor.planner import fallback, plan
from snakemake_gpu_executor.planner.estimates import Runtimes
from snakemake_gpu_executor.planner.plan import Forecast, forecast
from snakemake_gpu_executor.planner.snapshot import Plan, QueueEstimate, Snapshot
from snakemake_gpu_executor.pool.state import BY_RANK, State

GATHER = 0.1  # jobs that arrive this close together are planned together
FEW = 8  # with more jobs than this left waiting on purpose, one more changes nothing

Answer = TypeVar("Answer")


class Replanner:
    def __init__(self, state: State) -> None:
        self._state = state
        self._has_failed = False
        self._runtimes: Runtimes | None = None
        self._ranked_by = Runtimes({})  # kept until all are ranked anew, so that like jobs keep their order
        self._queues: dict[NodeSet, QueueEstimate] = {}
        self._finished_since_ranking = 0
        self._balance: object = None
        self._check_at, self._rest_until = math.inf, 0.0
        self.is_capped = False

    @property
    def due(self) -> float:
        return min(self._check_at, self._state.review_at)

    def notice_change(self) -> None:
        self._check_at = min(self._check_at, max(self._state.now + GATHER, self._rest_until))

    def learn(self, job: Job, seconds: float) -> None:
        state = self._state
        self._finished_since_ranking += 1
        runs = state.experience.record(job.job_class, seconds)
        if runs == round_up(runs, steps_per_doubling=2) and (state.waiting or state.dag.coming):
            state.review_within(max(GATHER, self._rest_until - state.now))
        if runs == round_up(runs, steps_per_doubling=8):
            self._runtimes = None
            if self._finished_since_ranking * 20 >= len(state.dag.dag_nodes):  # it costs a pass over the DAG
                self.rank_anew()

    def rank(self, job: Job) -> None:
        dag_nodes = self._state.dag.of(job)
        seconds = self._guarded(lambda: self._ranked_by[job.job_class].mean) or 0.0
        job.chain = max((dag_node.chain for dag_node in dag_nodes), default=0.0)
        job.rank = job.job_class.rank(
            job.ready_at, seconds + max((v.tail for v in dag_nodes), default=0.0), job.arrival
        )

    def rank_anew(self) -> None:
        state, self._finished_since_ranking, self._runtimes = self._state, 0, None
        self._ranked_by = self._estimates()
        self._guarded(lambda: state.dag.measure(self._ranked_by))
        for job in (*state.running_jobs(), *state.waiting_jobs()):
            self.rank(job)
        for jobs in state.waiting.values():
            jobs.sort(key=BY_RANK)

    def is_review_due(self) -> bool:
        state = self._state
        if state.now >= self._check_at:
            self._check_at = math.inf
            if self._weigh() != self._balance:
                return True
        return state.now >= state.review_at

    def ask(self, review: bool) -> Plan:
        state = self._state
        if review or len(self._queues) < len(state.queues):
            self._runtimes, self._queues = None, self._read_queues()
        snapshot = self._snapshot(self._estimates(), self._queues, review)
        return self._guarded(lambda: plan.decide(snapshot)) or fallback.one_for_each_job(snapshot)

    def forecast(self) -> Forecast | None:
        """It changes nothing, so that a replay need not know when it was asked for."""
        state = self._state
        with contextlib.suppress(Exception):  # no run may fail for its sake
            runtimes = state.experience.runtimes(state.running_jobs(), state.now)
            return forecast(self._snapshot(runtimes, self._read_queues(), True))
        return None

    def _snapshot(self, runtimes: Runtimes, queues: dict[NodeSet, QueueEstimate], review: bool) -> Snapshot:
        state = self._state
        dag, avoided = state.dag, frozenset(n for n, until in state.avoided_nodes.items() if until > state.now)
        return Snapshot(
            *(state.now, state.config, runtimes, queues, state.allocations.values(), state.waiting),
            *(dag.dag_nodes, dag.withheld, dag.coming, dag.is_changing, avoided, review),
        )

    def reviewed(self, plan: Plan) -> None:
        state = self._state
        self._balance, state.review_at, self.is_capped = self._weigh(), state.now + plan.review_in, bool(plan.binding)
        self._rest_until = state.now + plan.rest
        for nodeset, width in plan.widths.items():
            state.queue(nodeset).width = width
        for setting in sorted(plan.binding):
            cap = f"--gpu-{setting.replace('_', '-')} {getattr(state.config, setting)}"
            state.say_once(f"{cap} is reached; further jobs wait for room.", holds_jobs=True)

    def _guarded(self, call: Callable[[], Answer]) -> Answer | None:
        if not self._has_failed:
            try:
                return call()
            except Exception as error:
                self._has_failed = True
                self._state.review_within(0)
                self._state.say_once(
                    f"The planner failed with {error!r}. Running jobs go on, and from here each job gets an "
                    "allocation of its own. Please report this, with the run's journal.jsonl and pool.jsonl.",
                    warning=True,
                )
        return None

    def _estimates(self) -> Runtimes:
        if self._runtimes is None:
            state = self._state
            found = self._guarded(lambda: state.experience.runtimes(state.running_jobs(), state.now))
            self._runtimes = Runtimes({}) if found is None else found
        return self._runtimes

    def _read_queues(self) -> dict[NodeSet, QueueEstimate]:
        state, pending = self._state, defaultdict(list)
        for allocation in state.allocations.values():
            if allocation.stage is Stage.PENDING:
                pending[allocation.nodeset].append(allocation)
        unfinished = defaultdict[NodeSet, Counter[Shape]](Counter)
        if any(queue.limits != NO_LIMITS for queue in state.queues.values()):
            job_classes = Counter(job.job_class for job in state.running_jobs()) + state.dag.coming
            for job_class, count in (
                job_classes + Counter({job_class: len(jobs) for job_class, jobs in state.waiting.items()})
            ).items():
                if job_class.shape.weight:
                    unfinished[job_class.nodeset][job_class.shape] += count
        return {n: queue.estimate(pending[n], unfinished[n], state.now) for n, queue in state.queues.items()}

    def _weigh(self) -> object:
        """Roughly, the jobs that lack a request and the allocations that lack jobs."""
        state, lacking, empty = self._state, Counter[tuple[int, int]](), []
        for job_class, jobs in state.waiting.items():
            lacking[id(job_class.nodeset), id(job_class.shape)] += len(jobs)
        for allocation in state.allocations.values():
            if allocation.stage is Stage.RUNNING and not allocation.jobs:
                empty.append((allocation.number, allocation.placements))
            elif allocation.stage in BEFORE_START and not allocation.draining:
                lacking.subtract((id(job_class.nodeset), id(job_class.shape)) for job_class in allocation.sized_for)
        return empty, round_up(lacking.total(), 2), {key: min(count, FEW) for key, count in lacking.items() if count}
