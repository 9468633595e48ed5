"""The pool's entry point: it hands each event to the module that owns its subject, and then does what is due."""

import math
from collections.abc import Iterable
from typing import assert_never

import msgspec

from snakemake_gpu_executor.model.allocation import BEFORE_START, Allocation, Stage
from snakemake_gpu_executor.model.config import PlannerConfig
from snakemake_gpu_executor.model.ledger import Ledger
from snakemake_gpu_executor.model.scheduling import Grant
from snakemake_gpu_executor.model.speed import Speed
from snakemake_gpu_executor.model.units import format_duration
from snakemake_gpu_executor.model.usage import Sample
from snakemake_gpu_executor.planner.simulation import Forecast
from snakemake_gpu_executor.pool import adoption, events
from snakemake_gpu_executor.pool.actions import Action, GrantedAction, LearnedAction
from snakemake_gpu_executor.pool.allocations import Allocations
from snakemake_gpu_executor.pool.dag import Dag
from snakemake_gpu_executor.pool.health import Health
from snakemake_gpu_executor.pool.inferred_limits import SavedLimits
from snakemake_gpu_executor.pool.jobs import Jobs
from snakemake_gpu_executor.pool.lingering import Kept, Lingering
from snakemake_gpu_executor.pool.planning import Replanner
from snakemake_gpu_executor.pool.polling import Poller
from snakemake_gpu_executor.pool.queues import Queues
from snakemake_gpu_executor.pool.runtimes import RuntimeStats
from snakemake_gpu_executor.pool.samples import Samples
from snakemake_gpu_executor.pool.sizing import Sizer
from snakemake_gpu_executor.pool.submitting import Submitter
from snakemake_gpu_executor.pool.turn import BATCH_DELAY, Turn
from snakemake_gpu_executor.protocol import messages

# After adopting a pending request, the planner waits these seconds for Snakemake to hand over the
# jobs that it was made for. Otherwise the request would look unneeded, and lose its place in the queue.
HANDOVER_DELAY = 3.0

# Callers pass a flood of new jobs in parts of about this size, so that no turn keeps them from their other work.
MAX_EVENTS_PER_TURN = 2000


class SiteKnowledge(msgspec.Struct, frozen=True, omit_defaults=True):
    """The part of the history that a pool starts with, and adds to."""

    waits: dict[str, list[float]] = msgspec.field(default_factory=dict)  # The key is a node set's `queue_name`.
    cards: dict[str, int] = msgspec.field(default_factory=dict)  # See `Cards.seen`.
    samples: dict[str, tuple[Sample, ...]] = msgspec.field(default_factory=dict)  # The key is a `usage_key`.
    speeds: dict[str, Speed] = msgspec.field(default_factory=dict)  # See `estimates.speed_key`.


class Pool:
    def __init__(self, config: PlannerConfig, known: SiteKnowledge) -> None:
        turn = Turn(config)
        queues = Queues(turn, known.waits)
        allocations = Allocations(turn, queues)
        self._turn = turn
        self._queues = queues
        self.allocations = allocations
        self._samples = Samples(turn, known.samples)
        self.sizer = Sizer(turn, known.cards, self._samples)
        self._dag = Dag()
        self._stats = RuntimeStats(known.speeds)
        self._health = Health(turn, allocations, self._stats)
        self.jobs = Jobs(turn, allocations, queues, self._dag, self.sizer, self._samples, self._health, self._stats)
        self._submitter = Submitter(turn, allocations, queues, self.jobs)
        self.poller = Poller(turn, allocations, queues, self.jobs, self._submitter)
        self._lingering = Lingering(turn, allocations, queues, self.jobs)
        self._replanner = Replanner(
            turn, allocations, queues, self.jobs, self._dag, self._stats, self._health, self._lingering
        )
        self._is_stopping = False
        self._awaits_jobs_until = 0.0
        self._reported_avoided: dict[str, float] = {}
        self._reported_limits: tuple[SavedLimits, ...] = ()
        self.wake_at = math.inf  # `handle` must be called by then, even if nothing happens.

    def handle(self, now: float, news: Iterable[events.Event] = ()) -> list[Action]:
        """Take one turn."""
        self._turn.begin(now)
        for queue in self._queues:
            queue.expire(now)
        for event in news:
            self._handle_event(event)
        self.wake_at = self._do_what_is_due()
        self._report_what_was_learned()
        return self._turn.take_actions()

    def validate(self) -> None:
        """Check the invariants of the package's docstring. That takes a pass over all jobs, so only tests call it."""
        self.allocations.validate()
        self.jobs.validate()
        self._dag.validate()

    def forecast(self, now: float) -> Forecast | None:
        if self._turn.is_halted:
            return None
        self._turn.begin(now)
        return self._replanner.forecast()

    def knowledge(self) -> SiteKnowledge:
        """Return what later runs should start with. Of the cards, that is only those which this run has measured."""
        return SiteKnowledge(
            waits={queue.nodeset.queue_name: list(queue.waits) for queue in self._queues if queue.waits},
            cards={place: mb for place, mb in self.sizer.cards.measured.items() if mb},
            samples=dict(self._samples.by_key),
            speeds=dict(self._stats.speeds),
        )

    def worth_keeping(self) -> Kept:
        """Return which allocations linger for the next run, if this one ends now."""
        return self._lingering.at_run_end()

    # Events

    def _handle_event(self, event: events.Event) -> None:
        match event:
            case events.DagChangedEvent():
                self._handle_new_dag(event)
            case events.JobArrivedEvent(spec):
                self.jobs.add(spec)
            case events.JobUnfitEvent(members):
                self._dag.give_up(members)
                self._turn.review_within(BATCH_DELAY)
            case events.JobCancelledEvent(job):
                self.jobs.cancel(job)
            case events.StoppingEvent():
                self._is_stopping = True
                self._turn.halt()
            case events.TookOverEvent():
                self._handle_takeover(event)
            case events.AnsweredEvent(statuses):
                self.poller.handle_answer(statuses)
            case events.UnansweredEvent(message):
                self.poller.handle_no_answer(message)
            case events.HeardEvent(numbers):
                for number in numbers:
                    if allocation := self.allocations.get(number):
                        self.allocations.note_heard(allocation)
            case _:
                # News may arrive after the allocation is gone.
                if allocation := self.allocations.get(event.allocation):
                    self._handle_allocation_event(allocation, event)

    def _handle_allocation_event(self, allocation: Allocation, event: events.AllocationEvent) -> None:
        match event:
            case events.SubmittedEvent():
                self._submitter.handle_acceptance(allocation, event.job_id)
            case events.RefusedEvent():
                self._submitter.handle_refusal(allocation, event.refusal)
            case events.ReportedEvent():
                self._handle_report(allocation, event.news)
            case events.RoundTripEvent():
                self.allocations.note_round_trip(allocation, event.seconds)
                if event.seconds > messages.SLOW_ROUND_TRIP:
                    took = f"A message to a node and back took {format_duration(event.seconds)}."
                    self._turn.say_once(f"{took} {messages.WHY_SLOW}", warning=True, topic="slow mailbox")
            case _:
                assert_never(event)

    def _handle_new_dag(self, event: events.DagChangedEvent) -> None:
        for rule, runs in event.earlier_runs.items():
            self._stats.recall(rule, runs)
        self._dag.replace(event.dag_nodes, self.jobs.all(), self._turn.now)
        self.sizer.note_dag(event.dag_nodes)
        self.jobs.move_coming_jobs()
        self._replanner.rank_anew()
        self._turn.review_in(BATCH_DELAY)  # The DAG's first jobs are about to arrive.

    def _handle_takeover(self, event: events.TookOverEvent) -> None:
        config = self._turn.config
        self.allocations.skip_numbers(event.numbers_used)
        self._health.restore(event.avoided_nodes)
        self._queues.restore(event.limits)
        if event.limits:
            self.jobs.reshape()
        known_classes = [*self._dag.coming, *self.jobs.waiting]
        for adopted in event.allocations:
            known_classes += [job.spec.job_class for job in adopted.jobs]
        known_classes = [place for job_class in known_classes for place in job_class.places]
        for adopted in event.allocations:
            allocation = adoption.adopt(adopted, known_classes, self.allocations, self.jobs, config)
            self._turn.try_placing()
            if adopted.grant:
                self.sizer.note_grant(adopted.grant, adopted.request.nodeset)
            else:
                self._awaits_jobs_until = self._turn.now + HANDOVER_DELAY
            is_on_bad_node = any(node.name in event.avoided_nodes for node in allocation.ledger.nodes)
            if is_on_bad_node and not config.is_single_allocation:
                self.allocations.drain(allocation)

    def _handle_report(self, allocation: Allocation, news: messages.News) -> None:
        self.allocations.note_heard(allocation)
        match news:
            case messages.Hello(grant):
                self.sizer.note_grant(grant, allocation.nodeset)
                if allocation.stage in BEFORE_START:
                    self._handle_start(allocation, grant)
            case messages.Leaving(why):
                self.allocations.note_leaving(allocation, why)
            case messages.Started():
                self.jobs.note_started(allocation, news)
            case messages.Ended():
                if job := allocation.jobs.get(news.job):
                    self._lingering.note_job(allocation, job.job_class)
                    self.jobs.note_ended(allocation, job, news.result)
                    if news.result.succeeded:
                        self._replanner.note_success(job, news.result)
            case messages.Remark(text):
                self._turn.say_once(text, warning=True)
            case _:
                assert_never(news)

    def _handle_start(self, allocation: Allocation, grant: Grant) -> None:
        turn = self._turn
        queue = self._queues.of(allocation.nodeset)
        allowed = queue.max_concurrency()
        turn.act(
            GrantedAction(
                allocation=allocation.number,
                grant=grant,
                waited=turn.now - allocation.submitted_at,
                has_skewed_wait=allocation.has_skewed_wait,
                max_gpus=max(min(allowed.width, turn.config.max_gpus or math.inf), queue.peak.width),
                max_jobs=allowed.allocations,
                billing_rate=_billing_rate(allocation, grant),
            )
        )
        queue.note_start(allocation, grant.seconds_left, turn.now)
        self.allocations.start(allocation, grant)

        others_pend = any(other.stage is Stage.PENDING for other in self.allocations.of(allocation.nodeset))
        if others_pend and not any(queue.peak):
            # If a limit on jobs keeps the others out, this first allocation may be too narrow to be worth using.
            self.poller.ask_now()
        if allocation.sized_for and not _holds_any_of_its_jobs(allocation):
            self.allocations.abandon(allocation, f"it holds less than was asked for: {grant.nodes}")
        turn.try_placing()
        # The first few waits show whether requesting ahead pays.
        if self._replanner.is_capped or len(queue.waits) in (1, 4):
            turn.review_within(BATCH_DELAY)

    # What is due

    def _do_what_is_due(self) -> float:
        """Return when there is next something to do."""
        turn = self._turn
        due = [self.jobs.settle_lost()]
        self._resize_sharers()
        if self._is_stopping:
            for job in self.jobs.waiting_jobs():
                self.jobs.drop(job)

        planner_waits_until = max(self.poller.awaits_answer_until, self._awaits_jobs_until)
        if turn.now < planner_waits_until:
            due.append(planner_waits_until)
        elif not turn.is_halted:
            due.append(self._replanner.plan())

        self._release_unneeded()
        due.append(self._lingering.release_if_due())
        due.append(self._submitter.submit_next())
        due.append(self.poller.ask_if_due())
        return min(due)

    def _resize_sharers(self) -> None:
        is_stale = self.sizer.refresh()
        if is_stale and self.sizer.resize_dag(self._dag):
            self.jobs.move_coming_jobs()
            self._turn.review_within(0)
        self.jobs.resize_sharers(everyone=is_stale)

    def _release_unneeded(self) -> None:
        for allocation in [allocation for allocation in self.allocations if not allocation.jobs]:
            if self._turn.is_halted:
                self._lingering.keep_or_release(allocation, "the run is stopping")
            elif allocation.draining:
                self.allocations.release(allocation, "it takes no more jobs")

    def _report_what_was_learned(self) -> None:
        limits = self._queues.saved_limits()
        if limits != self._reported_limits or self._health.avoided_until != self._reported_avoided:
            self._reported_limits = limits
            self._reported_avoided = dict(self._health.avoided_until)
            self._turn.act(LearnedAction(self._health.avoided_nodes(), limits))


def _holds_any_of_its_jobs(allocation: Allocation) -> bool:
    ledger = allocation.ledger
    return any(ledger.could_hold(job_class.shape, job_class.nodeset.options) for job_class in allocation.sized_for)


def _billing_rate(allocation: Allocation, grant: Grant) -> float | None:
    billing = allocation.nodeset.billing
    if billing is None:
        return None
    return billing.rate(Ledger(grant.nodes).total, len(grant.nodes))
