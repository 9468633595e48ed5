"""The loop that feeds the pool with events and hands out its actions. It has a thread of its own."""

import contextlib
import queue
import threading
import time
from collections.abc import Iterator, Mapping

from snakemake_gpu_executor.controller.allocations import Allocations
from snakemake_gpu_executor.controller.inheritance import Inheritance
from snakemake_gpu_executor.controller.jobs import InHand, Jobs
from snakemake_gpu_executor.controller.recording import RecordedPool
from snakemake_gpu_executor.controller.run import CALM_EXIT, HURRIED_EXIT, LiveRun
from snakemake_gpu_executor.controller.sizer import Sizer
from snakemake_gpu_executor.model.job import Result
from snakemake_gpu_executor.pool import actions, events
from snakemake_gpu_executor.protocol.messages import BEAT_INTERVAL, Beat
from snakemake_gpu_executor.protocol.paths import HISTORY_FILE
from snakemake_gpu_executor.store import archive, journal
from snakemake_gpu_executor.store.history import History
from snakemake_gpu_executor.store.records import HEARTBEAT_INTERVAL

STOP_POLL = 0.25
REMEMBER_EVERY = 600.0  # so that a run that is killed still teaches the next
# A forecast is made after a change, or else once a minute, and takes at most this part of the thread's time.
FORECAST_SOON, FORECAST_LATE, FORECAST_DUTY = 5.0, 60.0, 0.01


class Driver:
    def __init__(self, run: LiveRun, environ: Mapping[str, str], earlier: History, sizer: Sizer) -> None:
        self._sizer = sizer
        self._run, self.inheritance = run, Inheritance(run, environ)
        self._earlier, self._remember_at = earlier, time.monotonic() + REMEMBER_EVERY
        self._recorded = RecordedPool(run.folder.recording_of(run.lease.session), run.site.config, dict(earlier.waits))
        self._inbox: queue.SimpleQueue[list[events.Event]] = queue.SimpleQueue()
        self._allocations = Allocations(run, environ, self.post, self._recorded.pool.state.allocations)
        self._connections = self._allocations.connections
        self._jobs = Jobs(run, self._connections, earlier, sizer)
        self._flush_at = self._beat_at = self._handled_at = 0.0
        self._forecast_from = self._forecast_by = time.monotonic() + 1
        self._cancellations = 0
        self._is_stopping = self._may_linger = False
        self._thread = threading.Thread(target=self._main, name="gpu-pool", daemon=True)

    # From Snakemake's thread

    def adopt(self, job: InHand, result: Result | None) -> None:
        self._jobs.adopt(job, result)

    def start(self) -> None:
        """After the first jobs are posted, or the pool would find no use for what it inherits."""
        if not self._thread.ident:
            self.inheritance.add_lingering()
            self._thread.start()

    def concluded(self, members: tuple[str, ...]) -> None:
        self._run.journal.add(journal.ConcludedEntry(members))
        self._run.retrying(self._run.journal.flush)

    # From any thread

    def post(self, *news: events.Event) -> None:
        self._inbox.put(list(news))

    def add(self, jobs: list[InHand]) -> None:
        for job in jobs:
            self._jobs.expect(job)
        self.post(*(events.JobArrivedEvent(job.spec) for job in jobs))

    def close(self, hurry: bool) -> None:
        self._may_linger = not hurry and self._run.exit_timeout is None
        self._run.exit_timeout = self._run.exit_timeout or (HURRIED_EXIT if hurry else CALM_EXIT)
        self.post()
        if not self._thread.ident:
            self._thread.start()
        self._thread.join(2 * CALM_EXIT)
        if not self._run.holds_lock:
            self._run.let_go()
        if not hurry and not self._thread.is_alive() and self._run.final_record:
            archive.pack(self._run.final_record)

    # On the pool's thread

    def _main(self) -> None:
        run, posted = self._run, []
        self._connections |= {connection.number: connection for connection in self.inheritance.connections}
        try:
            if run.exit_timeout is None and (left := self.inheritance).numbers_used:
                self._handle([*self._take(0), events.TookOverEvent(tuple(left.allocations), left.numbers_used)])
            while True:
                posted = self._take(self._pause())
                run.lease.listen()
                if run.exit_timeout is not None:
                    break
                self._turn(posted)
        except Exception as error:
            run.fail(error)
        self._shut_down(posted)

    def _pause(self) -> float:
        polls = (connection.poll_due(len(self._connections)) for connection in self._connections.values())
        return min(max(min([self._recorded.pool.wake_at, *polls]) - time.monotonic(), 0.005), STOP_POLL)

    def _take(self, timeout: float) -> list[events.Event]:
        posted: list[events.Event] = []
        with contextlib.suppress(queue.Empty):
            posted += self._inbox.get(timeout=timeout)
            while True:
                posted += self._inbox.get_nowait()
        return posted

    def _turn(self, posted: list[events.Event]) -> None:
        run, recorded = self._run, self._recorded
        # An agent's last words come before the scheduler's news of its end.
        news = [*self._listen(to_all=any(isinstance(event, events.AnsweredEvent) for event in posted)), *posted]
        if not self._is_stopping and run.owner.is_stopping():
            self._is_stopping = True
            news.append(events.StoppingEvent())
        now = time.monotonic()
        is_cancelling = len(run.lease.cancelled) > self._cancellations
        if news or is_cancelling or now >= min(recorded.pool.wake_at, self._handled_at + BEAT_INTERVAL):
            self._handle(news)
        self._show_life(now)
        if now > self._forecast_by:
            self._forecast()
        if now > self._remember_at:
            self._remember()

    def _handle(self, news: list[events.Event]) -> None:
        run, self._handled_at = self._run, time.monotonic()
        for event in news:
            self._note(event)
        news = self._sizer.adapt(news, self._recorded.pool.state.allocations)
        for action in self._recorded.handle(self._handled_at, [*self._signs_of_life(), *news, *self._cancelled(news)]):
            self._perform(action)
        run.retrying(run.journal.flush)
        if any(
            isinstance(event, events.JobArrivedEvent | events.ReportedEvent | events.TookOverEvent) for event in news
        ):
            self._forecast_by = self._forecast_from

    def _cancelled(self, news: list[events.Event]) -> list[events.JobCancelledEvent]:
        cancelled = self._run.lease.cancelled
        arrivals = (event.spec.key for event in news if isinstance(event, events.JobArrivedEvent))
        keys = self._jobs.among(cancelled, None if len(cancelled) > self._cancellations else arrivals)
        self._cancellations = len(cancelled)
        return list(map(events.JobCancelledEvent, keys))

    def _forecast(self) -> None:
        began, now = time.monotonic(), time.time()
        if found := self._recorded.pool.forecast():
            self._run.journal.add(journal.ForecastEntry(now + found.earliest, now + found.latest, found.is_partial))
            self._run.retrying(self._run.journal.flush)
        self._forecast_from = began + max((time.monotonic() - began) / FORECAST_DUTY, FORECAST_SOON)
        self._forecast_by = max(began + FORECAST_LATE, self._forecast_from)

    def _listen(self, to_all: bool) -> Iterator[events.Event]:
        crowd = len(self._connections)
        soon = time.monotonic() + 0.02 * (1 + crowd / 10)
        for connection in self._connections.values():
            if to_all or connection.poll_due(crowd) <= soon:
                yield from connection.receive()

    def _signs_of_life(self) -> Iterator[events.HeardEvent]:
        if heard := [connection for connection in self._connections.values() if connection.has_spoken]:
            for connection in heard:
                connection.has_spoken = False
            yield events.HeardEvent(tuple(connection.number for connection in heard))

    def _note(self, event: events.Event) -> None:
        if isinstance(event, events.JobArrivedEvent):
            self._jobs.arrived(event.spec)
        elif isinstance(event, events.RoundTripEvent):
            self._run.journal.add(journal.RoundTripEntry(event.seconds))

    def _perform(self, action: actions.Action) -> None:
        if isinstance(action, actions.NoticeAction):
            self._run.say(action.text, action.warning)
            if action.holds_jobs:
                self._run.journal.add(journal.HoldupEntry(action.text))
        elif isinstance(action, actions.OnJob):
            self._jobs.perform(action)
        else:
            self._allocations.perform(action)

    def _show_life(self, now: float) -> None:
        run = self._run
        if now >= self._flush_at:
            self._flush_at = now + HEARTBEAT_INTERVAL
            if run.lease.is_mute:
                run.retrying(run.lease.heartbeat)
            run.retrying(self._recorded.flush)
        if now >= self._beat_at:
            self._beat_at = now + min(BEAT_INTERVAL, run.site.settings.orphan_timeout / 4)
            for connection in self._connections.values():
                connection.send(Beat())

    def _remember(self) -> None:
        self._remember_at = time.monotonic() + REMEMBER_EVERY
        self._earlier.note_waits(self._recorded.pool.queue_waits())
        self._earlier.save(self._run.folder.path.parents[1] / HISTORY_FILE.name)

    def _shut_down(self, unhandled: list[events.Event]) -> None:
        self._jobs.close()
        if self._may_linger:
            self._allocations.linger(self._recorded.pool.worth_keeping())
        self._allocations.stop_asking()
        for event in [*unhandled, *self._take(0)]:
            if isinstance(event, events.SubmittedEvent) and event.allocation in self._connections:
                self._allocations.accepted(event.allocation, event.job_id)
        self._allocations.see_off(self._run.exit_timeout or CALM_EXIT)
        self._remember()
        with contextlib.suppress(OSError):
            self._recorded.flush()
        with contextlib.suppress(OSError):
            self._run.finish()
