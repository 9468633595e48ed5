"""Carries out the pool's actions on allocations, and brings it the scheduler's answers."""

import contextlib
import time
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import assert_never

from snakemake_gpu_executor.controller import submissions, teardown
from snakemake_gpu_executor.controller.connection import AgentConnection
from snakemake_gpu_executor.controller.run import LiveRun
from snakemake_gpu_executor.controller.threads import Errands
from snakemake_gpu_executor.model.allocation import Allocation
from snakemake_gpu_executor.model.scheduling import AllocationSpec, Refusal, SubmitFailure
from snakemake_gpu_executor.model.units import format_duration, plural
from snakemake_gpu_executor.pool import actions, events
from snakemake_gpu_executor.protocol import messages
from snakemake_gpu_executor.schedulers.commands import Unavailable
from snakemake_gpu_executor.schedulers.scheduler import JobRef, SubmitError
from snakemake_gpu_executor.store import journal


class Allocations:
    def __init__(
        self,
        run: LiveRun,
        environ: Mapping[str, str],
        post: Callable[[events.Event], None],
        planned: Mapping[int, Allocation],
    ) -> None:
        self._planned = planned
        self._run, self._scheduler, self._environ, self._post = run, run.site.scheduler, environ, post
        self._submitting, self._asking = Errands("submit", run.fail), Errands("ask", run.fail)
        self.connections: dict[int, AgentConnection] = {}
        self._said: set[str] = set()

    def perform(self, action: actions.OnAllocation) -> None:
        match action:
            case actions.SubmitAction(number, spec, alone):
                self._submit(number, spec, alone or spec)
            case actions.AcceptedAction(number, job_id):
                self.accepted(number, job_id)
            case actions.PendingAction(number, reason):
                self._run.journal.add(journal.PendingEntry(number, reason))
            case actions.GrantedAction():
                self._granted(action)
            case actions.QueryAction(numbers):
                self._asking.add(partial(self._ask, {number: self.connections[number].ref for number in numbers}))
            case actions.ReleaseAction(number, reason, is_faulty):
                self.connections[number].is_faulty |= is_faulty
                self.connections[number].send(messages.Release())
                self._released(self.connections[number], reason)
            case actions.CancelAction(number):
                self._asking.add(partial(self._cancel, self.connections[number].ref))
            case actions.FenceAction(number):
                self.connections[number].fence()
            case actions.GoneAction(number, fault):
                self._gone(self.connections[number], fault)
            case _:
                assert_never(action)

    def accepted(self, number: int, job_id: str) -> None:
        connection = self.connections[number]
        connection.job_id = job_id
        self._run.journal.add(journal.SubmittedEntry(number, job_id))
        for note in self._scheduler.accepted(connection.submission):
            if note not in self._said:
                self._said.add(note)
                self._run.say(note)
        if not self._run.site.config.is_single_allocation:
            self._run.say(f"Allocation {job_id} requested: {connection.submission.spec.describe()}.")

    def linger(self, kept: Iterable[Allocation]) -> None:
        """From here on they are their agents' business, and the next run's."""
        run = self._run
        for allocation in kept:
            seconds = min(run.site.config.linger, allocation.ends_at - time.monotonic())
            with contextlib.suppress(OSError):
                self.connections[allocation.number].send(messages.Linger(seconds))
                run.journal.add(journal.LingeringEntry(allocation.number, time.time() + seconds))
                del self.connections[allocation.number]

    def stop_asking(self) -> None:
        teardown.dismiss(self.connections.values())
        self._submitting.close(timeout=1.0)  # a submission that is nearly through brings its job id
        self._asking.close()
        self._scheduler.commands.abort()

    def see_off(self, timeout: float) -> None:
        connections = list(self.connections.values())
        for connection in (connection for connection in connections if not connection.is_released):
            self._released(connection, "the run is over")
        if doubtful := teardown.see_off(connections, self._run.site, timeout, self._gone):
            names = ", ".join(connection.job_id or connection.submission.name for connection in doubtful)
            self._run.say(
                f"The scheduler has not confirmed the end of {names}. Their agents will exit by themselves; "
                "to make sure, run `snakemake-gpu cancel`.",
                True,
            )

    def _submit(self, number: int, spec: AllocationSpec, alone: AllocationSpec) -> None:
        run, planned = self._run, self._planned[number]
        jobs = tuple((job_class.rule, job_class.shape, job_class.runtime) for job_class in planned.sized_for)
        submission = submissions.describe(number, spec, (job[0] for job in jobs), run.folder, run.site, self._environ)
        booked = events.Booked(planned.nodeset, spec, jobs, planned.bulk)
        run.retrying(submissions.prepare, submission, booked, run.folder, run.site)
        described = self._scheduler.in_words(spec)
        run.journal.add(journal.RequestedEntry(number, submission.name, described, spec.gpus, spec.options.cluster))
        run.retrying(run.journal.flush)  # now, so that a crash leaves no unknown allocation
        self.connections[number] = AgentConnection(number, submission, run.retrying)

        def submit() -> None:
            try:
                self._post(events.SubmittedEvent(number, self._scheduler.submit(submission)))
            except SubmitError as error:
                refusal = error.refusal
                with contextlib.suppress(Unavailable):
                    refusal = self._scheduler.negotiate(submission, alone, refusal)
                self._post(events.RefusedEvent(number, refusal))
            except Unavailable as error:
                self._post(events.RefusedEvent(number, Refusal(SubmitFailure.UNSURE, str(error))))

        self._submitting.add(submit)

    def _ask(self, refs: dict[int, JobRef]) -> None:
        try:
            by_name = self._scheduler.status(list(refs.values()))
        except Unavailable as error:
            self._post(events.UnansweredEvent(str(error)))
        else:
            self._post(events.AnsweredEvent({n: by_name[ref.name] for n, ref in refs.items() if ref.name in by_name}))

    def _cancel(self, ref: JobRef) -> None:
        with contextlib.suppress(Unavailable):  # the pool asks again while the allocation is still there
            self._scheduler.cancel([ref])

    def _granted(self, action: actions.GrantedAction) -> None:
        number, grant, add = action.allocation, action.grant, self._run.journal.add
        granted = journal.granted_entry(number, grant)
        for_gpus = self.connections[number].submission.spec.gpus > 0
        wait = None if action.was_held_up else round(action.waited, 3)
        add(granted)
        add(journal.QueueEntry(for_gpus, wait, action.max_gpus if for_gpus else None, journal.finite(action.max_jobs)))
        gpus = sum(granted.nodes.values())
        where = ", ".join(granted.nodes) + f" with {plural(gpus, 'GPU')}" * bool(gpus)
        if self._run.site.config.is_single_allocation:
            self._run.say(f"Running jobs on {where}.")
        else:
            self._run.say(f"Allocation {grant.job_id} started on {where}, after {format_duration(action.waited)}.")

    def _released(self, connection: AgentConnection, reason: str) -> None:
        connection.is_released = True
        self._run.journal.add(journal.ReleasedEntry(connection.number, reason))
        if connection.job_id and not connection.is_faulty and not self._run.site.config.is_single_allocation:
            self._run.say(f"Allocation {connection.job_id} given back: {reason}.")

    def _gone(self, connection: AgentConnection, fault: str | None = None) -> None:
        del self.connections[connection.number]
        with contextlib.suppress(OSError):
            connection.submission.folder.changes.unlink()  # if its agent never did
        self._run.journal.add(journal.EndedEntry(connection.number, fault or ""))
        if fault and connection.job_id:
            subject = "The agent" if self._run.site.config.is_single_allocation else f"Allocation {connection.job_id}"
            self._run.say(f"{subject} ended: {fault}.", True)
