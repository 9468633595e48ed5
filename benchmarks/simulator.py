"""Runs a workflow on the model site through the real pool and policy, which hear only what a real run would."""

import math
import time
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from typing import Any

from benchmarks.site import Booking, Site
from benchmarks.workflow import COLD_START, Run, Snakemake, Task, Trace
from snakemake_gpu_executor.fit.candidates import fit
from snakemake_gpu_executor.model.config import PRICES, PlannerConfig
from snakemake_gpu_executor.model.job import Fingerprint, JobSpec, PartitionList, SharingRequest, job_class_of
from snakemake_gpu_executor.model.request import Request
from snakemake_gpu_executor.model.results import FailureCause, Result
from snakemake_gpu_executor.model.scheduling import Grant, GrantedNode, Status
from snakemake_gpu_executor.pool import actions, events
from snakemake_gpu_executor.pool.polling import MAX_POLL_INTERVAL
from snakemake_gpu_executor.pool.pool import MAX_EVENTS_PER_TURN, Pool, SiteKnowledge
from snakemake_gpu_executor.protocol.messages import Ended, GpuShare, Hello, Started
from snakemake_gpu_executor.schedulers.slurm.states import refusal, status
from snakemake_gpu_executor.store.history import History

CARD_MB = 81920
WARM_START = 0.3
SUBMISSION = 0.05
EXIT = 0.5
# A job that resumes loses these seconds of work when it is interrupted, and takes these to start again.
SINCE_CHECKPOINT = 900.0
RESTART = 300.0

_status_of = cache(status)


class Packed(Snakemake):
    skips_idle_polls = True
    knows_input_sizes = True

    def __init__(
        self,
        tasks: Sequence[Task],
        site: Site,
        jobs: int,
        history: History | None = None,
        prefer: str = "balanced",
        samples: str = "",  # Jobs of other samples have other wildcards, so the history knows only their rule.
        **settings: Any,
    ) -> None:
        super().__init__(tasks, site, jobs)
        config = PlannerConfig(PRICES[prefer], max_jobs=jobs, **settings)
        self.history = history or History()
        self._samples = samples
        known = SiteKnowledge(self.history.waits, samples=self.history.samples, speeds=self.history.speeds)
        self.pool = Pool(config, known)
        self._work_left = [task.seconds for task in tasks]
        self._partitions = PartitionList(tuple(site.partitions))
        self.bookkeeping = self.longest_step = 0.0  # real seconds in the plugin
        self.queries = 0
        self.notices: list[str] = []
        self._fit = lru_cache(4096)(lambda request: fit(request, site.partitions, config))
        self._bookings: dict[int, Booking] = {}
        self._with_agent: set[int] = set()
        self._told: dict[int, Status] = {}
        self._news: list[events.Event] = []
        self._runs: dict[str, Run] = {}
        self._step_at = math.inf
        self._unanswered: tuple[actions.QueryAction, float] | None = None
        earlier = {
            task.rule: tuple(runs) for task in tasks if (runs := self.history.of_rule(Fingerprint(task.rule, "")))
        }
        self._tell(events.DagChangedEvent(self._timed(tuple, map(self._dag_node, range(len(tasks)))), earlier))

    def run(self) -> Trace:
        trace = super().run()
        known = self.pool.knowledge()
        self.history.note_waits(known.waits)
        self.history.note_samples(known.samples)
        self.history.speeds = known.speeds
        return trace

    @staticmethod
    def fingerprint(task: Task, index: int, samples: str = "") -> Fingerprint:
        return Fingerprint(task.rule, f"{samples}{index}")

    def _keys(self, index: int) -> Fingerprint:
        return self.fingerprint(self.tasks[index], index, self._samples)

    def _job(self, index: int, is_ready: bool = True) -> JobSpec:
        task = self.tasks[index]
        input_bytes = task.input_bytes if is_ready and self.knows_input_sizes else None
        remembered = self.history.of_job(self._keys(index), input_bytes)
        request = Request(
            gpus=task.gpus,
            cpus_per_task=task.cpus,
            mem_mb=task.mem_mb,
            runtime=task.runtime,
            is_auto=bool(task.auto_gpu_mb),
            resumes=task.resumes,
        )
        job_class = job_class_of(
            task.rule,
            self._fit(request),
            task.runtime,
            remembered,
            task.priority,
            input_bytes=input_bytes,
            resumes=task.resumes,
        )
        sharing = SharingRequest(request, self._partitions, task.rule) if request.is_auto else None
        return JobSpec(str(index), job_class, request, (index,), sharing=sharing, input_bytes=input_bytes)

    def _dag_node(self, index: int) -> events.DagNodeSpec:
        task = self.tasks[index]
        if task.local:
            return events.DagNodeSpec(index, job_class_of(task.rule, runtime=task.runtime), task.needs)
        spec = self._job(index, is_ready=False)
        return events.DagNodeSpec(index, spec.job_class, task.needs, sharing=spec.sharing)

    def execute(self, index: int) -> None:
        self._tell(events.JobArrivedEvent(self._timed(self._job, index)))

    def _timed(self, call: Callable[..., Any], *arguments: object) -> Any:
        began = time.process_time()
        answer = call(*arguments)
        self.bookkeeping += time.process_time() - began
        return answer

    def _tell(self, event: events.Event) -> None:
        self._news.append(event)
        self._step_in(0)

    def _step_in(self, seconds: float) -> None:
        if (at := self.clock.now + seconds) < self._step_at:
            self._step_at = at
            self.clock.after(seconds, partial(self._step, at))

    def _step(self, at: float) -> None:
        if at != self._step_at:
            return
        self._step_at, began = math.inf, time.perf_counter()
        news = self._news[:MAX_EVENTS_PER_TURN]
        del self._news[:MAX_EVENTS_PER_TURN]
        decided = self._timed(self.pool.handle, self.clock.now, news)
        self.longest_step = max(self.longest_step, time.perf_counter() - began)
        if self.pool.poller.awaits_answer_until > self.clock.now:
            self._answer(self._unanswered)
        for action in decided:
            self._perform(action)
        self._step_in(0 if self._news else max(self.pool.wake_at - self.clock.now, 0.01))

    def _perform(self, action: actions.Action) -> None:
        match action:
            case actions.SubmitAction(allocation, spec):
                assert spec.nodes == 1, "the model has no allocations of several nodes"
                booking = Booking(spec.size, spec.walltime, partial(self._boot, allocation), self._has_news)
                booking.partition = spec.options.partition
                if words := self.site.refusal(booking):
                    self.clock.after(SUBMISSION, partial(self._tell, events.RefusedEvent(allocation, refusal(words))))
                    return
                self._bookings[allocation] = self.site.submit(booking)
                self.trace.bookings.append(booking)
                self.clock.after(SUBMISSION, partial(self._submitted, allocation))
            case actions.ReleaseAction(allocation) | actions.CancelAction(allocation) if allocation in self._bookings:
                self.clock.after(EXIT, partial(self.site.end, self._bookings[allocation]))
                self._answer(self._unanswered)
            case actions.QueryAction(allocations):
                self.queries += 1
                self._unanswered = action, self.clock.now
                if not self.skips_idle_polls or any(map(self._is_news, allocations)):
                    self._answer(self._unanswered)
            case actions.StartAction(job, allocation):
                run = self._runs[job] = Run(int(job), self._bookings[allocation], self.clock.now + WARM_START)
                self.trace.runs.append(run)
                self._tell(events.ReportedEvent(allocation, Started(job)))
                seconds = self._work_left[run.task] / run.booking.speed
                if run.booking.speed < 1 and seconds > (action.runtime or math.inf):
                    self.clock.after(action.runtime, partial(self._overran, allocation, run))
                else:
                    self.clock.after(WARM_START + seconds, partial(self._ended, allocation, run, action.gpu))
            case actions.FinishAction(job, verdict):
                assert verdict.state == "succeeded", verdict
                task = self.tasks[int(job)]
                self.history.note_run(self._keys(int(job)), action.whole_runtime, task.runtime, task.input_bytes)
                self.finished(self._runs.pop(job).task)
            case actions.RequeueAction(job):
                run = self._runs.pop(job)
                run.cut_off = True
                run.end = run.end or max(run.booking.ended, run.start)
                if self.tasks[run.task].resumes:
                    saved = (run.end - run.start - SINCE_CHECKPOINT - RESTART) * run.booking.speed
                    self._work_left[run.task] -= max(saved, 0)
            case actions.NoticeAction(text):
                self.notices.append(text)
            case actions.RejectAction():
                raise AssertionError(action.reason)

    def _submitted(self, allocation: int) -> None:
        self._tell(events.SubmittedEvent(allocation, str(allocation)))
        self._answer(self._unanswered)

    def _boot(self, allocation: int, booking: Booking) -> None:
        self.clock.after(COLD_START, partial(self._hello, allocation, booking))

    def _hello(self, allocation: int, booking: Booking) -> None:
        if booking.ended is None:
            grant = Grant(
                "", (GrantedNode(booking.node, booking.size, booking.model, CARD_MB),), booking.walltime - COLD_START
            )
            self._with_agent.add(allocation)
            self._tell(events.ReportedEvent(allocation, Hello(grant)))

    def _overran(self, allocation: int, run: Run) -> None:
        if run.booking.ended is None:
            run.end = self.clock.now
            self._tell(
                events.ReportedEvent(allocation, Ended(str(run.task), Result(FailureCause.TIME, run.end - run.start)))
            )

    def _ended(self, allocation: int, run: Run, gpu: GpuShare) -> None:
        if run.booking.ended is not None:
            return
        run.end = self.clock.now
        task = self.tasks[run.task]
        seconds = run.end - run.start + WARM_START
        if gpu.mb and task.auto_gpu_mb > gpu.mb:
            result = Result(FailureCause.GPU_MEMORY, seconds)
        elif gpu.is_measured:
            usage = {"gpu_processes": 1, "gpu_mem_mb": task.auto_gpu_mb, "gpu_percent": 10, "gpu_total_mb": 81920}
            result = Result(None, seconds, usage=usage | {"mem_mb": task.mem_mb, "cpu_seconds": seconds})
        else:
            result = Result(None, seconds)
        self._tell(events.ReportedEvent(allocation, Ended(str(run.task), result)))

    # Days of polls that bring no news would take most of the time, so such a poll is left open until one would.

    def _is_news(self, allocation: int) -> bool:
        is_young = (
            self.clock.now - self._bookings[allocation].submitted < MAX_POLL_INTERVAL
            and allocation not in self._with_agent
        )
        return is_young or self._status(allocation) is not self._told.get(allocation)

    def _has_news(self) -> None:
        if self._unanswered:
            until_poll = MAX_POLL_INTERVAL - (self.clock.now - self._unanswered[1]) % MAX_POLL_INTERVAL
            self.clock.after(until_poll, partial(self._answer, self._unanswered))

    def _answer(self, poll: tuple[actions.QueryAction, float] | None) -> None:
        if poll and poll is self._unanswered:
            self._unanswered = None
            statuses = {allocation: self._status(allocation) for allocation in poll[0].allocations}
            self._told |= statuses
            self._tell(events.HeardEvent(tuple(self._with_agent & statuses.keys())))
            self._tell(events.AnsweredEvent(statuses))

    def _status(self, allocation: int) -> Status:
        booking = self._bookings[allocation]
        state = "TIMEOUT" if booking.ended is not None else "PENDING" if booking.started is None else "RUNNING"
        return _status_of("", "PREEMPTED" if booking.reason == "PREEMPTED" else state, booking.reason)
