"""Carries out the pool's actions on allocations, and brings it the scheduler's answers."""

import contextlib
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import assert_never

from snakemake_gpu_executor.controller import submission as files
from snakemake_gpu_executor.controller.cleanup import Departure, cancel_and_wait
from snakemake_gpu_executor.controller.connection import AgentConnection
from snakemake_gpu_executor.controller.run import LiveRun
from snakemake_gpu_executor.controller.threads import CallQueue
from snakemake_gpu_executor.model.scheduling import AllocationSpec, Phase, Refusal, Status, SubmitFailure
from snakemake_gpu_executor.model.units import format_duration, plural
from snakemake_gpu_executor.pool import actions, events
from snakemake_gpu_executor.pool.allocations import Allocations
from snakemake_gpu_executor.pool.lingering import Kept
from snakemake_gpu_executor.protocol import messages
from snakemake_gpu_executor.schedulers.commands import Unavailable
from snakemake_gpu_executor.schedulers.scheduler import JobRef, Submission, SubmitError
from snakemake_gpu_executor.store import journal

# At the run's end an idle agent gets these seconds to exit by itself, which leaves a job that reads COMPLETED.
OWN_EXIT_TIMEOUT = 2.0


class AllocationRunner:
    def __init__(
        self, run: LiveRun, environ: Mapping[str, str], planned: Allocations, post: Callable[[events.Event], None]
    ) -> None:
        self._planned = planned
        self._run = run
        self._scheduler = run.site.scheduler
        self._environ = environ
        self._post = post
        self.connections: dict[int, AgentConnection] = {}
        # A submission may hang for minutes, and must not hold up queries and cancellations.
        self._submissions = CallQueue("submit", run.fail)
        self._queries = CallQueue("ask", run.fail)
        self._notes_said: set[str] = set()

    def perform(self, action: actions.AllocationAction) -> None:
        match action:
            case actions.SubmitAction():
                self._submit(action)
            case actions.AcceptedAction(number, job_id):
                self.note_accepted(number, job_id)
            case actions.PendingAction(number, reason, starts_in):
                expected_start = None if starts_in is None else round(time.time() + starts_in)
                self._run.journal.add(journal.PendingEntry(number, reason, expected_start))
            case actions.GrantedAction():
                self._note_granted(action)
            case actions.QueryAction(numbers):
                refs = {number: self.connections[number].ref for number in numbers}
                self._queries.add(partial(self._ask_scheduler, refs))
            case actions.ReleaseAction(number, reason, is_faulty):
                connection = self.connections[number]
                connection.is_faulty |= is_faulty
                connection.send(messages.Release())
                self._note_released(connection, reason)
            case actions.CancelAction(number):
                self._queries.add(partial(self._cancel, self.connections[number].ref))
            case actions.FenceAction(number):
                self.connections[number].fence()
            case actions.GoneAction(number, fault):
                self._note_gone(self.connections[number], fault)
            case _:
                assert_never(action)

    def _submit(self, action: actions.SubmitAction) -> None:
        run = self._run
        number = action.allocation
        spec = action.spec
        allocation = self._planned.get(number)
        assert allocation
        request = events.AllocationRequest.of(allocation)
        rules = [job.rule for job in request.sized_for]
        submission = files.describe(number, spec, rules, run.folder, run.site, self._environ)
        run.retrying(files.write_files, submission, request, run.folder, run.site)
        description = self._scheduler.in_words(spec)
        run.journal.add(journal.RequestedEntry(number, submission.name, description, spec.gpus, spec.options.cluster))
        run.flush_journal()  # A crash must not leave an allocation that the journal does not know.
        self.connections[number] = AgentConnection(number, submission, run.retrying)
        self._submissions.add(partial(self._send_submission, number, submission, action.alone))

    # These three run on the threads of the call queues.

    def _send_submission(self, number: int, submission: Submission, alone: AllocationSpec) -> None:
        try:
            self._post(events.SubmittedEvent(number, self._scheduler.submit(submission)))
        except SubmitError as error:
            refusal = error.refusal
            with contextlib.suppress(Unavailable):
                refusal = self._scheduler.negotiate(submission, alone, refusal)
            self._post(events.RefusedEvent(number, refusal))
        except Unavailable as error:
            self._post(events.RefusedEvent(number, Refusal(SubmitFailure.UNSURE, str(error))))

    def _ask_scheduler(self, refs: dict[int, JobRef]) -> None:
        try:
            by_name = self._scheduler.status(list(refs.values()))
        except Unavailable as error:
            self._post(events.UnansweredEvent(str(error)))
            return
        statuses = {number: by_name[ref.name] for number, ref in refs.items() if ref.name in by_name}
        self._post(events.AnsweredEvent(statuses))

    def _cancel(self, ref: JobRef) -> None:
        with contextlib.suppress(Unavailable):  # The pool asks again for as long as the allocation is there.
            self._scheduler.cancel([ref])

    # Telling the journal and the user

    def note_accepted(self, number: int, job_id: str) -> None:
        connection = self.connections[number]
        connection.job_id = job_id
        self._run.journal.add(journal.SubmittedEntry(number, job_id))
        for note in self._scheduler.accepted(connection.submission):
            if note not in self._notes_said:
                self._notes_said.add(note)
                self._run.say(note)
        if self._scheduler.has_queue:
            self._run.say(f"Allocation {job_id} requested: {connection.submission.spec.describe()}.")

    def _note_granted(self, action: actions.GrantedAction) -> None:
        run = self._run
        granted = journal.granted_entry(action.allocation, action.grant, action.billing_rate)
        for_gpus = self.connections[action.allocation].submission.spec.gpus > 0
        run.journal.add(granted)
        run.journal.add(
            journal.QueueEntry(
                for_gpus=for_gpus,
                wait=None if action.has_skewed_wait else round(action.waited, 3),
                max_gpus=action.max_gpus if for_gpus else None,
                max_jobs=journal.finite(action.max_jobs),
            )
        )
        where = ", ".join(granted.nodes)
        if gpus := sum(granted.nodes.values()):
            where += f" with {plural(gpus, 'GPU')}"
        if self._scheduler.has_queue:
            run.say(f"Allocation {action.grant.job_id} started on {where}, after {format_duration(action.waited)}.")
        else:
            run.say(f"Running jobs on {where}.")

    def _note_released(self, connection: AgentConnection, reason: str) -> None:
        connection.is_released = True
        self._run.journal.add(journal.ReleasedEntry(connection.number, reason))
        if connection.job_id and not connection.is_faulty and self._scheduler.has_queue:
            self._run.say(f"Allocation {connection.job_id} given back: {reason}.")

    def _note_gone(self, connection: AgentConnection, fault: str | None) -> None:
        del self.connections[connection.number]
        with contextlib.suppress(OSError):  # The file may hold secrets, and an agent that never came has left it.
            connection.submission.folder.changes.unlink()
        self._run.journal.add(journal.EndedEntry(connection.number, fault or ""))
        if fault and connection.job_id:
            subject = (
                f"Allocation {connection.job_id}" if self._scheduler.has_queue else "The process that runs the jobs"
            )
            self._run.say(f"{subject} ended: {fault}.", True)

    # The end of the run

    def linger(self, kept: Kept) -> None:
        """Leave allocations to their agents and to the next run, and say why any others are not kept."""
        run = self._run
        for number, reason in kept.reasons_against.items():
            self._note_released(self.connections[number], reason)
        for number, seconds in kept.seconds.items():
            allocation = self._planned.get(number)
            assert allocation
            idle_since = time.time() - allocation.gpu_idle_for(time.monotonic())
            with contextlib.suppress(OSError):
                self.connections[number].send(messages.Linger(seconds))
                run.journal.add(journal.LingeringEntry(number, time.time() + seconds, idle_since))
                del self.connections[number]

    def release_all(self) -> None:
        """Tell every agent to exit. That needs no scheduler, and even an allocation that starts later finds it."""
        for connection in self.connections.values():
            with contextlib.suppress(OSError):
                connection.send(messages.Release())
                if connection.open_orders:
                    connection.fence()
        self._submissions.close(timeout=1.0)  # A submission that is nearly through still brings its job id.
        self._queries.close()
        self._scheduler.commands.abort()

    def wait_for_all(self, timeout: float) -> None:
        """Cancel the allocations that do not exit by themselves, and wait until they are gone."""
        departures = {}
        for connection in self.connections.values():
            if not connection.is_released:
                self._note_released(connection, "the run is over")
            departures[Departure(connection.ref, self._seconds_to_exit(connection, timeout))] = connection
        give_up_at = time.monotonic() + timeout

        def find_ended(left: list[Departure]) -> list[Departure]:
            self._scheduler.commands.timeout = max(give_up_at - time.monotonic(), 1)
            statuses = self._scheduler.status([departure.ref for departure in left])
            ended = []
            for departure in left:
                if status := statuses.get(departure.ref.name):
                    has_ended = status.phase is Phase.ENDED
                else:
                    # An answer may leave out what is still there, and an unanswered submission may yet arrive.
                    is_last_answer = time.monotonic() > give_up_at - 0.5
                    has_ended = departure.is_cancelled or (not departure.ref.job_id and is_last_answer)
                if has_ended:
                    ended.append(departure)
                    connection = departures[departure]
                    self._note_gone(connection, self._fault_of(connection, status))
            return ended

        self._scheduler.commands.timeout = timeout
        left = cancel_and_wait(self._scheduler, list(departures), find_ended, timeout)
        doubtful = [departure.ref.job_id or departure.ref.name for departure in left if not departure.is_cancelled]
        if doubtful:
            self._run.say(
                f"The scheduler has not confirmed the end of {', '.join(doubtful)}. They will end by "
                "themselves; to make sure, run `snakemake-gpu cancel`.",
                True,
            )

    def _fault_of(self, connection: AgentConnection, status: Status | None) -> str | None:
        """Say why an allocation was lost, if it was. The pool has stopped, and will not hear of its end."""
        allocation = self._planned.get(connection.number)
        return allocation.explain_end(status) if allocation and allocation.fault else None

    def _seconds_to_exit(self, connection: AgentConnection, timeout: float) -> float:
        if not self._scheduler.has_queue:  # Cancelling would kill the agent before it has cleaned up.
            return timeout - 1
        is_idle = connection.has_greeted and not connection.open_orders and not connection.is_faulty
        return OWN_EXIT_TIMEOUT if is_idle else 0
