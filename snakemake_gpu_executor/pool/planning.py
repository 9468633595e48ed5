"""Asks the planner, no more often than its answer could change, and carries out its plan.

If the planner ever raises an error, the run goes on with one allocation for each job.
"""

import contextlib
import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import TypeVar

from snakemake_gpu_executor.model.allocation import BEFORE_START, Allocation, Stage
from snakemake_gpu_executor.model.job import Job, JobClass
from snakemake_gpu_executor.model.limits import NO_LIMITS
from snakemake_gpu_executor.model.results import Result
from snakemake_gpu_executor.model.settings import flag
from snakemake_gpu_executor.model.shapes import NodeSet, Shape, round_up
from snakemake_gpu_executor.planner import fallback, places, simulation
from snakemake_gpu_executor.planner import plan as planner
from snakemake_gpu_executor.planner.estimates import Runtimes
from snakemake_gpu_executor.planner.snapshot import PlaceChoice, Plan, QueueEstimate, Snapshot
from snakemake_gpu_executor.pool.allocations import Allocations
from snakemake_gpu_executor.pool.dag import Dag
from snakemake_gpu_executor.pool.health import Health
from snakemake_gpu_executor.pool.jobs import Jobs
from snakemake_gpu_executor.pool.lingering import Lingering
from snakemake_gpu_executor.pool.queues import Queues
from snakemake_gpu_executor.pool.resident_times import ResidentStats
from snakemake_gpu_executor.pool.runtimes import Estimates, RuntimeStats
from snakemake_gpu_executor.pool.turn import BATCH_DELAY, Turn

# Once the planner leaves more than so many like jobs waiting, one more changes nothing.
MAX_COUNTED_JOBS = 8

# Ranking costs a pass over the DAG, so it waits until one job has finished for every so many that are left.
RANKING_INTERVAL = 20

# If nothing else happens, widths are simulated anew once the running jobs are older by this part.
AGING_FOR_NEW_WIDTHS = 0.25

Value = TypeVar("Value")


class Replanner:
    def __init__(
        self,
        turn: Turn,
        allocations: Allocations,
        queues: Queues,
        jobs: Jobs,
        dag: Dag,
        stats: RuntimeStats,
        health: Health,
        lingering: Lingering,
    ) -> None:
        self._turn = turn
        self._allocations = allocations
        self._queues = queues
        self._jobs = jobs
        self._dag = dag
        self._stats = stats
        self._resident_stats = ResidentStats()
        self._health = health
        self._lingering = lingering
        self._has_failed = False
        self.is_capped = False  # A cap of the user's kept jobs waiting in the latest plan.

        # The estimates are costly, so turns between two reviews reuse them.
        self._runtimes: Estimates | None = None
        self._queue_estimates: dict[NodeSet, QueueEstimate] = {}
        self._choices: dict[JobClass, PlaceChoice] = {}
        self._basis_of_choices: object = None
        self._choose_at = 0.0
        self._basis_of_widths: object = None
        self._widths_hold_until = 0.0
        self._finished_since_ranking = 0

        self._reviewed_demand: object = None  # This is `_demand` as of the latest review.
        self._check_demand_at = math.inf
        self._rest_until = 0.0  # Ordinary news wait until then, so that planning takes a small part of one core.
        self._rank_by(Runtimes({}))

    # Learning

    def note_success(self, job: Job, result: Result) -> None:
        """Learn a runtime. Each further job of a rule teaches less, so the costly steps grow rarer."""
        self._stats.record(job, result.seconds, self._allocations.placed_jobs(), self._turn.now)
        self._resident_stats.record(job.job_class.rule, result)
        self._finished_since_ranking += 1
        count = self._stats.successes[job.job_class.rule]
        has_work_left = self._jobs.waiting or self._dag.coming
        if has_work_left and count == round_up(count, steps_per_doubling=2):
            self._turn.review_within(max(BATCH_DELAY, self._rest_until - self._turn.now))
        if count == round_up(count, steps_per_doubling=8):
            self._runtimes = None
            if self._finished_since_ranking * RANKING_INTERVAL >= len(self._dag.dag_nodes):
                self.rank_anew()

    def rank_anew(self) -> None:
        self._finished_since_ranking = 0
        self._runtimes = None
        runtimes = self._runtime_estimates().expected
        self._guarded(lambda: self._dag.measure_paths(runtimes))
        self._rank_by(runtimes)

    def _rank_by(self, runtimes: Runtimes) -> None:
        @functools.cache
        def expected_seconds(job_class: JobClass) -> float:
            return self._guarded(lambda: runtimes[job_class].mean) or 0.0

        self._jobs.rank_all(expected_seconds)

    # Planning

    def plan(self) -> float:
        """Start what can start and, if a review is due, request and release. Return when to call again."""
        turn = self._turn
        review = self._is_review_due()
        if review:
            self._reject_jobs_of_broken_queues()
            self._runtimes = None
            self._queue_estimates = self._estimate_queues()
            self._choose_places()
        # A plan that starts a job holds nothing else, since the start changes what is worth requesting.
        has_started = False
        while review or turn.should_place:
            plan = self._ask(review, has_stale_estimates=review and has_started)
            if plan.start:
                self._jobs.start(*plan.start)
                turn.try_placing()
                has_started = True
                continue
            turn.stop_placing()
            if review:
                self._carry_out(plan)
                review = False
            turn.review_within(plan.recheck_in)
        return min(self._check_demand_at, turn.review_at)

    def _choose_places(self) -> None:
        """Choose anew if a class is new, a queue has changed, an eighth of the jobs has started, or time has passed."""
        counts = Counter({job_class: len(line) for job_class, line in self._jobs.waiting.items()}) + self._dag.coming
        with_choice = {job_class for job_class in counts if len(job_class.places) > 1}
        if not with_choice:
            self._choices = {}
            return
        queues = self._queue_estimates
        facts = [(queue.is_slow, queue.crowded, queue.max_width, queue.max_jobs) for queue in queues.values()]
        basis = (facts, round_up(counts.total(), steps_per_doubling=8))
        is_fresh = all(job_class in self._choices for job_class in with_choice) and self._turn.now < self._choose_at
        if is_fresh and basis == self._basis_of_choices:
            return
        snapshot = self._snapshot(self._runtime_estimates(), queues, review=True)
        self._choices = self._guarded(lambda: places.choose(snapshot)) or {}
        self._basis_of_choices = basis
        self._choose_at = self._turn.now + min((choice.holds_for for choice in self._choices.values()), default=0)

    def _is_review_due(self) -> bool:
        now = self._turn.now
        if self._turn.should_place:
            self._check_demand_at = min(self._check_demand_at, max(now + BATCH_DELAY, self._rest_until))
        if now >= self._check_demand_at:
            self._check_demand_at = math.inf
            if self._demand() != self._reviewed_demand:
                return True
        return now >= self._turn.review_at

    def _demand(self) -> object:
        """Sum up, coarsely, the jobs that lack a request and the allocations that lack jobs.

        While this stays the same, as when each job that ends is followed by a like one, no review is needed.
        """
        lacking = Counter[tuple[int, int]]()  # The key is a node set and a shape, by identity, which is fastest.
        for job_class, line in self._jobs.waiting.items():
            lacking[id(job_class.nodeset), id(job_class.shape)] += len(line)
        for stage in BEFORE_START:
            for request in self._allocations.in_stage(stage):
                if not request.draining:
                    lacking.subtract((id(job_class.nodeset), id(job_class.shape)) for job_class in request.sized_for)
        running = self._allocations.in_stage(Stage.RUNNING)
        empty = [(allocation.number, allocation.placements) for allocation in running if not allocation.jobs]
        counts = {key: min(count, MAX_COUNTED_JOBS) for key, count in lacking.items() if count}
        return empty, round_up(lacking.total(), steps_per_doubling=2), counts, self._with_spare_requests()

    def _with_spare_requests(self) -> dict[str, int]:
        """Count the waiting jobs of each rule that has more requests than jobs, as a start leaves one to withdraw."""
        if not self._choices:
            return {}
        waiting = Counter[str]()
        for job_class, line in self._jobs.waiting.items():
            waiting[job_class.rule] += len(line)
        requests = (request for stage in BEFORE_START for request in self._allocations.in_stage(stage))
        requested = Counter(job_class.rule for request in requests for job_class in request.sized_for)
        return {rule: waiting[rule] for rule in requested - waiting}

    def _width_basis(self) -> object:
        """Sum up what the width of allocations depends on, apart from the time that passes."""
        queues = [
            (queue.max_jobs, queue.max_width, queue.widest, queue.crowded, queue.limits)
            for queue in self._queue_estimates.values()
        ]
        counts = [len(allocation.jobs) for allocation in self._allocations if allocation.jobs]
        return queues, counts, len(self._dag.dag_nodes), list(self._jobs.waiting), list(self._choices.values())

    def _ask(self, review: bool, has_stale_estimates: bool) -> Plan:
        if has_stale_estimates or len(self._queue_estimates) < len(self._queues):
            self._runtimes = None
            self._queue_estimates = self._estimate_queues()
        snapshot = self._snapshot(self._runtime_estimates(), self._queue_estimates, review)
        return self._guarded(lambda: planner.decide(snapshot)) or fallback.one_for_each_job(snapshot)

    def _carry_out(self, plan: Plan) -> None:
        turn = self._turn
        if not self._keeps_widths():
            self._basis_of_widths = self._width_basis()
            youngest = min((job.age(turn.now) for job in self._allocations.placed_jobs()), default=0)
            self._widths_hold_until = turn.now + AGING_FOR_NEW_WIDTHS * youngest
        for allocation, reason in plan.releases:
            self._lingering.keep_or_release(allocation, reason)
        self._allocations.clear_outdated()
        for order in plan.orders:
            self._allocations.plan(order)
        for nodeset, width in plan.widths.items():
            self._queues.of(nodeset).set_planned_width(width)
        for setting in sorted(plan.binding):
            cap = f"{flag(setting)} {getattr(turn.config, setting)}"
            turn.say_once(f"{cap} is reached; further jobs wait for room.", explains_wait=True)
        self.is_capped = bool(plan.binding)
        self._reviewed_demand = self._demand()
        self._rest_until = turn.now + plan.rest
        turn.review_in(plan.review_in)

    def _reject_jobs_of_broken_queues(self) -> None:
        for queue in self._queues:
            last = queue.last_failure
            if queue.is_broken and last:
                reason = f"{queue.failed_in_a_row} allocations in a row ended before they ran a job."
                reason += f" The last: {last.fault}."
                self._jobs.refuse(
                    self._jobs.waiting_jobs(queue.nodeset), queue.nodeset, tuple(Stage), reason, last.number
                )

    def forecast(self) -> simulation.Forecast | None:
        """Estimate the run's end. This changes nothing, so a replay need not know when it was called."""
        with contextlib.suppress(Exception):  # No run may fail for the sake of an estimate.
            runtimes = self._stats.estimate(self._allocations.placed_jobs(), self._turn.now)
            return simulation.forecast(self._snapshot(runtimes, self._estimate_queues(), review=True))
        return None

    def _guarded(self, call: Callable[[], Value]) -> Value | None:
        """Call into the planner. Return None if that fails, or has ever failed."""
        if self._has_failed:
            return None
        try:
            return call()
        except Exception as error:
            self._has_failed = True
            self._turn.review_within(0)
            self._turn.say_once(
                f"The planner failed with {error!r}. Running jobs go on, and from here each job gets an "
                "allocation of its own. Please report this, with the run's journal.jsonl and pool.jsonl.",
                warning=True,
            )
            return None

    # What the planner is given

    def _snapshot(self, runtimes: Estimates, queues: dict[NodeSet, QueueEstimate], review: bool) -> Snapshot:
        return Snapshot(
            now=self._turn.now,
            config=self._turn.config,
            expected=runtimes.expected,
            observed=runtimes.observed,
            resident_times=self._resident_stats.times,
            queues=queues,
            allocations=self._allocations,
            waiting=self._jobs.waiting,
            dag_nodes=self._dag.dag_nodes,
            withheld=self._dag.withheld,
            coming=self._dag.coming,
            is_capped=self.is_capped,
            dag_is_changing=self._dag.is_changing,
            avoided_nodes=frozenset(self._health.avoided_nodes()),
            choices=self._choices,
            keeps_widths=review and self._keeps_widths(),
            review=review,
        )

    def _keeps_widths(self) -> bool:
        return self._turn.now < self._widths_hold_until and self._width_basis() == self._basis_of_widths

    def _runtime_estimates(self) -> Estimates:
        if self._runtimes is None:
            found = self._guarded(lambda: self._stats.estimate(self._allocations.placed_jobs(), self._turn.now))
            self._runtimes = found or Estimates(Runtimes({}), Runtimes({}))
        return self._runtimes

    def _estimate_queues(self) -> dict[NodeSet, QueueEstimate]:
        allocations = defaultdict[NodeSet, list[Allocation]](list)
        for allocation in self._allocations:
            allocations[allocation.nodeset].append(allocation)
        unfinished = self._unfinished_shapes()
        return {
            queue.nodeset: queue.estimate(
                allocations[queue.nodeset], unfinished[queue.nodeset], self._turn.config, self._turn.now
            )
            for queue in self._queues
        }

    def _unfinished_shapes(self) -> defaultdict[NodeSet, Counter[Shape]]:
        """Count the jobs that are yet to end. Only published limits and the cap on CPUs need that."""
        unfinished = defaultdict[NodeSet, Counter[Shape]](Counter)
        if not self._turn.config.max_cpus and all(queue.limits == NO_LIMITS for queue in self._queues):
            return unfinished
        counts = Counter(job.job_class for job in self._allocations.placed_jobs())
        counts.update(self._dag.coming)
        counts.update({job_class: len(line) for job_class, line in self._jobs.waiting.items()})
        for job_class, count in counts.items():
            for place in job_class.places:
                if place.shape.weight:
                    unfinished[place.nodeset][place.shape] += count
        return unfinished
