"""The loop that feeds the pool with events and hands out its actions. It runs on a thread of its own."""

import contextlib
import math
import queue
import threading
import time
from collections.abc import Mapping

import msgspec

from snakemake_gpu_executor.controller.adoption import Adoption
from snakemake_gpu_executor.controller.allocations import AllocationRunner
from snakemake_gpu_executor.controller.comments import Comments
from snakemake_gpu_executor.controller.jobs import JobRunner
from snakemake_gpu_executor.controller.recording import RecordedPool
from snakemake_gpu_executor.controller.run import EXIT_TIMEOUT, HURRIED_EXIT_TIMEOUT, LiveRun, TrackedJob
from snakemake_gpu_executor.pool import actions, events
from snakemake_gpu_executor.pool.pool import MAX_EVENTS_PER_TURN, SiteKnowledge
from snakemake_gpu_executor.protocol.messages import BEAT_INTERVAL, Beat
from snakemake_gpu_executor.protocol.paths import HISTORY_FILE
from snakemake_gpu_executor.store import archive, journal
from snakemake_gpu_executor.store.history import History
from snakemake_gpu_executor.store.records import HEARTBEAT_INTERVAL

# The loop sleeps between these bounds. Snakemake gives no signal when it begins to stop, so it has to be asked.
MIN_PAUSE = 0.005
MAX_PAUSE = 0.25

# The history is saved at this interval, so that a run which is killed still teaches the next.
HISTORY_INTERVAL = 600.0

# The run's end is forecast this soon after a change, and otherwise at the second interval.
MIN_FORECAST_INTERVAL = 5.0
MAX_FORECAST_INTERVAL = 60.0
# Forecasts take at most this part of the loop's time.
FORECAST_TIME_SHARE = 0.01


class Controller:
    def __init__(self, run: LiveRun, environ: Mapping[str, str], history: History, known: SiteKnowledge) -> None:
        self._run = run
        self._history = history
        self._recorded = RecordedPool(run.folder.recording_of(run.lease.session), run.site.config, known)
        self._pool = self._recorded.pool
        self._posted: queue.SimpleQueue[list[events.Event]] = queue.SimpleQueue()
        self._allocations = AllocationRunner(run, environ, self._pool.allocations, self.post)
        self._connections = self._allocations.connections
        self.jobs = JobRunner(run, self._connections, history)
        self._comments = Comments(run, self._connections, self.jobs)
        self.adoption = Adoption(run, environ)
        self._thread = threading.Thread(target=self._main, name="gpu-pool", daemon=True)

        self._cancellations_seen = 0
        self._is_stopping = False
        self._may_linger = False

        now = time.monotonic()
        self._last_turn_at = 0.0
        self._flush_at = 0.0
        self._beat_at = 0.0
        self._save_history_at = now + HISTORY_INTERVAL
        self._forecast_allowed_at = now + 1
        self._forecast_at = now + 1

    # Other threads call these.

    def start(self) -> None:
        """Call this after posting the first jobs, or the pool would find no use for the allocations that it adopts."""
        if not self._thread.ident:
            self.adoption.add_lingering()
            self._thread.start()

    def post(self, *news: events.Event) -> None:
        self._posted.put(list(news))

    def add(self, jobs: list[TrackedJob]) -> None:
        for job in jobs:
            self.jobs.track(job)
        for first in range(0, len(jobs) or 1, MAX_EVENTS_PER_TURN):
            self.post(*(events.JobArrivedEvent(job.spec) for job in jobs[first : first + MAX_EVENTS_PER_TURN]))

    def note(self, *entries: journal.Entry) -> None:
        """Add what Snakemake knows and the pool does not to the journal. It is written with the next entries."""
        for entry in entries:
            self._run.journal.add(entry)

    def note_concluded(self, members: tuple[str, ...], rules: tuple[str, ...]) -> None:
        self.note(journal.ConcludedEntry(members, rules))
        self._run.flush_journal()

    def close(self, hurry: bool) -> None:
        run = self._run
        self._may_linger = not hurry and not run.is_ending
        run.end_within(HURRIED_EXIT_TIMEOUT if hurry else EXIT_TIMEOUT)
        self.post()  # This wakes the loop.
        if not self._thread.ident:
            self._thread.start()
        self._thread.join(2 * EXIT_TIMEOUT)
        if not run.holds_lock:
            run.release_lease()
        if not hurry and not self._thread.is_alive() and run.final_record:
            archive.pack(run.final_record)

    # The rest runs on the loop's thread.

    def _main(self) -> None:
        run = self._run
        posted: list[events.Event] = []
        self._connections.update(self.adoption.connections)
        try:
            takeover = self.adoption.event()
            if takeover and not run.is_ending:
                self._take_turn([*self._wait_for_posts(0), takeover])
            while True:
                posted = self._wait_for_posts(self._pause(), enough=MAX_EVENTS_PER_TURN)
                run.lease.poll_control()
                if run.is_ending:
                    break
                self._iterate(posted)
        except Exception as error:
            run.fail(error)
        self._shut_down(posted)

    def _pause(self) -> float:
        polls = [connection.poll_due(len(self._connections)) for connection in self._connections.values()]
        due = min([self._pool.wake_at, *polls])
        return min(max(due - time.monotonic(), MIN_PAUSE), MAX_PAUSE)

    def _wait_for_posts(self, timeout: float, enough: float = math.inf) -> list[events.Event]:
        posted: list[events.Event] = []
        with contextlib.suppress(queue.Empty):
            posted += self._posted.get(timeout=timeout)
            while len(posted) < enough:
                posted += self._posted.get_nowait()
        return posted

    def _iterate(self, posted: list[events.Event]) -> None:
        run = self._run
        # An agent's last reports must reach the pool before the scheduler's news of its end.
        has_answer = any(isinstance(event, events.AnsweredEvent) for event in posted)
        news = self._read_mailboxes(read_all=has_answer) + posted
        if not self._is_stopping and run.owner.is_stopping():
            self._is_stopping = True
            news.append(events.StoppingEvent())
        now = time.monotonic()
        is_due = now >= min(self._pool.wake_at, self._last_turn_at + BEAT_INTERVAL)
        if news or is_due or len(run.lease.cancelled) > self._cancellations_seen:
            self._take_turn(news)
        self._show_life(now)
        self._comments.update_if_due(now)
        if now > self._forecast_at:
            self._forecast()
        if now > self._save_history_at:
            self._save_history()

    def _read_mailboxes(self, read_all: bool) -> list[events.Event]:
        count = len(self._connections)
        # A mailbox that is due in a moment is read now too, so that the loop wakes less often.
        soon = time.monotonic() + 0.02 * (1 + count / 10)
        news: list[events.Event] = []
        for connection in self._connections.values():
            if read_all or connection.poll_due(count) <= soon:
                news += connection.receive()
        return news

    def _take_turn(self, news: list[events.Event]) -> None:
        run = self._run
        self._last_turn_at = time.monotonic()
        for event in news:
            if isinstance(event, events.JobArrivedEvent):
                self.jobs.note_arrival(event.spec.key)
            elif isinstance(event, events.RoundTripEvent):
                run.journal.add(journal.RoundTripEntry(event.seconds))
        all_news = [*self._signs_of_life(), *news, *self._cancellations(news)]
        decided = self._recorded.handle(self._last_turn_at, all_news)
        for action in decided:
            self._perform(action)
        run.flush_journal()
        run.site.cards = self._pool.sizer.cards
        changes_forecast = events.JobArrivedEvent | events.ReportedEvent | events.TookOverEvent
        has_new_start = any(isinstance(action, actions.PendingAction) for action in decided)
        if has_new_start or any(isinstance(event, changes_forecast) for event in news):
            self._forecast_at = self._forecast_allowed_at

    def _signs_of_life(self) -> list[events.HeardEvent]:
        """Beats are no reason for a turn, so the pool hears of them only with the next one."""
        heard = [connection for connection in self._connections.values() if connection.has_spoken]
        if not heard:
            return []
        for connection in heard:
            connection.has_spoken = False
        return [events.HeardEvent(tuple(connection.number for connection in heard))]

    def _cancellations(self, news: list[events.Event]) -> list[events.JobCancelledEvent]:
        """Apply a new `snakemake-gpu cancel JOB` to all jobs, and the earlier ones to the jobs that arrive."""
        cancelled = self._run.lease.cancelled
        if len(cancelled) > self._cancellations_seen:
            keys = self.jobs.find_cancelled(cancelled)
        else:
            arrivals = [event.spec.key for event in news if isinstance(event, events.JobArrivedEvent)]
            keys = self.jobs.find_cancelled(cancelled, arrivals)
        self._cancellations_seen = len(cancelled)
        return [events.JobCancelledEvent(key) for key in keys]

    def _perform(self, action: actions.Action) -> None:
        run = self._run
        if isinstance(action, actions.NoticeAction):
            run.say(action.text, action.warning)
            if action.explains_wait:
                run.journal.add(journal.WaitReasonEntry(action.text))
        elif isinstance(action, actions.LearnedAction):
            avoided_until = {node: time.time() + seconds for node, seconds in action.avoided_nodes.items()}
            run.journal.add(journal.LearnedEntry(avoided_until, msgspec.to_builtins(list(action.limits))))
        elif isinstance(action, actions.JobAction):
            self.jobs.perform(action)
        else:
            self._allocations.perform(action)

    def _show_life(self, now: float) -> None:
        run = self._run
        if now >= self._flush_at:
            self._flush_at = now + HEARTBEAT_INTERVAL
            if run.lease.heartbeat_failed:  # Without a heartbeat the run looks dead, so it must not go on acting.
                run.retrying(run.lease.heartbeat)
            run.retrying(self._recorded.flush)
            run.flush_journal()
        if now >= self._beat_at:
            self._beat_at = now + min(BEAT_INTERVAL, run.site.settings.orphan_timeout / 4)
            for connection in self._connections.values():
                connection.send(Beat())

    def _forecast(self) -> None:
        began = time.monotonic()
        now = time.time()
        forecast = self._pool.forecast(began)
        if forecast:
            entry = journal.ForecastEntry(now + forecast.earliest, now + forecast.latest, forecast.is_partial)
            self._run.journal.add(entry)
            self._run.flush_journal()
        took = time.monotonic() - began
        self._forecast_allowed_at = began + max(took / FORECAST_TIME_SHARE, MIN_FORECAST_INTERVAL)
        self._forecast_at = max(began + MAX_FORECAST_INTERVAL, self._forecast_allowed_at)

    def _save_history(self) -> None:
        self._save_history_at = time.monotonic() + HISTORY_INTERVAL
        known = self._pool.knowledge()
        self._history.note_waits(known.waits)
        self._history.note_samples(known.samples)
        self._history.speeds = known.speeds
        if self._run.site.scheduler.has_queue:
            self._history.note_cards(known.cards)
        self._history.save(self._run.folder.workdir / HISTORY_FILE)

    def _shut_down(self, unhandled: list[events.Event]) -> None:
        run = self._run
        self.jobs.close()
        self._comments.close()
        if self._may_linger:
            self._allocations.linger(self._pool.worth_keeping())
        self._allocations.release_all()
        for event in unhandled + self._wait_for_posts(0):
            if isinstance(event, events.SubmittedEvent) and event.allocation in self._connections:
                self._allocations.note_accepted(event.allocation, event.job_id)
        self._allocations.wait_for_all(run.exit_timeout or EXIT_TIMEOUT)
        self._save_history()
        with contextlib.suppress(OSError):
            self._recorded.flush()
        with contextlib.suppress(OSError):
            run.finish()
