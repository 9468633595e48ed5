"""The loop that feeds the pool with events and hands out its actions. It has a thread of its own."""

import contextlib
import queue
import threading
import time
from collections.abc import Iterator, Mapping

from snakemake_gpu_executor.journal import archive
from snakemake_gpu_executor.journal import events as journal
from snakemake_gpu_executor.journal.reader import PULSE
from snakemake_gpu_executor.model.job import JobSpec
from snakemake_gpu_executor.pool import actions, events
from snakemake_gpu_executor.protocol import mailbox
from snakemake_gpu_executor.protocol.folders import MEMORY
from snakemake_gpu_executor.protocol.messages import BEAT, Beat, Command
from snakemake_gpu_executor.runtime.allocations import Allocations
from snakemake_gpu_executor.runtime.earlier_runs import EarlierRuns
from snakemake_gpu_executor.runtime.jobs import Jobs
from snakemake_gpu_executor.runtime.owner import Owner
from snakemake_gpu_executor.runtime.recording import RecordedPool
from snakemake_gpu_executor.runtime.run import CALM_EXIT, HURRIED_EXIT, Run
from snakemake_gpu_executor.runtime.site import Site

STOP_POLL = 0.25
REMEMBER_EVERY = 600.0  # so that a run that is killed still teaches the next


class Driver:
    def __init__(self, site: Site, owner: Owner, environ: Mapping[str, str], earlier: EarlierRuns) -> None:
        self._run = run = Run(site, owner)
        self._earlier, self._remember_at = earlier, time.monotonic() + REMEMBER_EVERY
        self._recorded = RecordedPool(run.folder.recording, site.terms, dict(earlier.waits))
        self._inbox: queue.SimpleQueue[list[events.Event]] = queue.SimpleQueue()
        self._allocations = Allocations(run, environ, self.post, self._rules_of)
        self._connections = self._allocations.connections
        self._jobs = Jobs(run, self._connections, earlier)
        self._pulse_at = self._beat_at = self._handled_at = 0.0
        self._is_stopping = False
        self._thread = threading.Thread(target=self._main, name="gpu-pool", daemon=True)
        self._thread.start()

    # From any thread

    def post(self, *news: events.Event) -> None:
        self._inbox.put(list(news))

    def add(self, jobs: list[tuple[JobSpec, Command, tuple[str, ...]]]) -> None:
        for spec, command, rule_logs in jobs:
            self._jobs.expect(spec, command, rule_logs)
        self.post(*(events.JobArrived(spec) for spec, *_ in jobs))

    def close(self, hurry: bool) -> None:
        self._run.exit_patience = self._run.exit_patience or (HURRIED_EXIT if hurry else CALM_EXIT)
        self.post()
        self._thread.join(2 * CALM_EXIT)
        if not hurry and not self._thread.is_alive() and self._run.final_record:
            archive.pack(self._run.final_record)

    # On the pool's thread

    def _main(self) -> None:
        run, posted = self._run, []
        try:
            while True:
                posted = self._take(self._pause())
                if run.exit_patience is not None:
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
        news = [*self._listen(to_all=any(isinstance(event, events.Answered) for event in posted)), *posted]
        if not self._is_stopping and run.owner.is_stopping():
            self._is_stopping = True
            news.append(events.Stopping())
        now = time.monotonic()
        if news or now >= min(recorded.pool.wake_at, self._handled_at + BEAT):
            self._handled_at = now
            for event in news:
                self._note(event)
            for action in recorded.handle(now, [*self._signs_of_life(), *news]):
                self._perform(action)
            run.retrying(run.journal.flush)
        self._show_life(now)
        if now > self._remember_at:
            self._remember()

    def _listen(self, to_all: bool) -> Iterator[events.Event]:
        crowd = len(self._connections)
        soon = time.monotonic() + 0.02 * (1 + crowd / 10)
        for connection in self._connections.values():
            if to_all or connection.poll_due(crowd) <= soon:
                yield from connection.receive()

    def _signs_of_life(self) -> Iterator[events.Heard]:
        if heard := [connection for connection in self._connections.values() if connection.has_spoken]:
            for connection in heard:
                connection.has_spoken = False
            yield events.Heard(tuple(connection.number for connection in heard))

    def _note(self, event: events.Event) -> None:
        if isinstance(event, events.JobArrived):
            self._jobs.arrived(event.spec)
        elif isinstance(event, events.RoundTrip):
            self._run.journal.add(journal.RoundTrip(event.seconds))

    def _perform(self, action: actions.Action) -> None:
        if isinstance(action, actions.Notice):
            self._run.say(action.text, action.warning)
            if action.holds_jobs:
                self._run.journal.add(journal.Holdup(action.text))
        elif isinstance(action, actions.OnJob):
            self._jobs.perform(action)
        else:
            self._allocations.perform(action)

    def _rules_of(self, number: int) -> list[str]:
        allocation = self._recorded.pool.state.allocations.get(number)
        return [kind.rule for kind in allocation.sized_for] if allocation else []

    def _show_life(self, now: float) -> None:
        run = self._run
        if now >= self._pulse_at:
            self._pulse_at = now + PULSE
            run.retrying(mailbox.append, run.folder.pulse, Beat())
            run.retrying(self._recorded.flush)
        if now >= self._beat_at:
            self._beat_at = now + min(BEAT, run.site.settings.orphan_timeout / 4)
            for connection in self._connections.values():
                connection.send(Beat())

    def _remember(self) -> None:
        self._remember_at = time.monotonic() + REMEMBER_EVERY
        self._earlier.note_waits(self._recorded.pool.state.queues.values())
        self._earlier.save(self._run.folder.path.parents[1] / MEMORY.name)

    def _shut_down(self, unhandled: list[events.Event]) -> None:
        self._jobs.close()
        self._allocations.stop_asking()
        for event in [*unhandled, *self._take(0)]:
            if isinstance(event, events.Submitted) and event.allocation in self._connections:
                self._allocations.accepted(event.allocation, event.job_id)
        self._allocations.see_off(self._run.exit_patience or CALM_EXIT)
        self._remember()
        with contextlib.suppress(OSError):
            self._recorded.flush()
        with contextlib.suppress(OSError):
            self._run.finish()
