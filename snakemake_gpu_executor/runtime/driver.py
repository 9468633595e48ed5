"""The loop that feeds the pool with events and carries out its actions. It has a thread of its own."""

import contextlib
import queue
import threading
import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from snakemake_gpu_executor.journal.reader import PULSE, describe_devices
from snakemake_gpu_executor.model.allocation import BEFORE_START, Allocation, Stage
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.job import Outcome, Result
from snakemake_gpu_executor.model.scheduling import Status, Trouble
from snakemake_gpu_executor.pool import actions
from snakemake_gpu_executor.pool.pool import Pool
from snakemake_gpu_executor.protocol import mailbox
from snakemake_gpu_executor.protocol.folders import MEMORY, RunFolder
from snakemake_gpu_executor.protocol.mailbox import Record
from snakemake_gpu_executor.runtime import housekeeping, submissions, teardown
from snakemake_gpu_executor.runtime.agents import Contact, grant_from, result_from
from snakemake_gpu_executor.runtime.earlier_runs import EarlierRuns
from snakemake_gpu_executor.runtime.reporting import Reporter, tail
from snakemake_gpu_executor.runtime.retrying import Retrying
from snakemake_gpu_executor.runtime.site import Backend
from snakemake_gpu_executor.runtime.threads import Call, Errands, OutputWatch
from snakemake_gpu_executor.runtime.tickets import Owner, Ticket
from snakemake_gpu_executor.schedulers.base import JobRef, SubmitError
from snakemake_gpu_executor.schedulers.commands import Unavailable

STOP_POLL = 0.25
BEAT = 5.0
REMEMBER_EVERY = 600.0  # so that a run that is killed still teaches the next
HURRIED_EXIT, CALM_EXIT = 3.0, 20.0


class Driver:
    def __init__(
        self, backend: Backend, owner: Owner, environ: Mapping[str, str], patience: float, memory: EarlierRuns
    ) -> None:
        self._backend, self._owner, self._environ, self._patience = backend, owner, environ, patience
        self.run = housekeeping.new_folder()
        housekeeping.create(self.run)
        self._logs = self.run
        if backend.settings.logdir:
            self._logs = RunFolder(Path(backend.settings.logdir).absolute() / self.run.name)
            self._logs.path.mkdir(mode=0o700, parents=True)
            self._logs.logs.mkdir()
        self.pool = Pool(backend.terms, time.monotonic, lambda job: backend.fit(job.request, True)[1], memory.of_queue)
        self._memory, self._remember_at = memory, time.monotonic() + REMEMBER_EVERY
        self._reporter = Reporter(self.run, backend, owner.say)
        self._inbox: queue.SimpleQueue[Call] = queue.SimpleQueue()
        self._contacts: dict[int, Contact] = {}
        self._tickets: dict[str, Ticket] = {}
        self._reports: dict[str, Record] = {}
        self._submitting, self._asking, self._telling = (Errands(n, self._fail) for n in ("submit", "ask", "tell"))
        self._outputs = OutputWatch(patience, self._fail)
        self._pulse_at = self._beat_at = 0.0
        self._exit_patience: float | None = None
        self._retrying = Retrying(
            backend.settings.orphan_timeout, lambda: self._exit_patience is not None, lambda text: owner.say(text, True)
        )
        self._thread = threading.Thread(target=self._main, name="gpu-pool", daemon=True)
        self._thread.start()

    # From any thread

    def post(self, call: Call) -> None:
        self._inbox.put(call)

    def add(self, tickets: list[Ticket]) -> None:
        self.post(partial(self._add, tickets))

    def close(self, hurry: bool) -> None:
        self._exit_patience = self._exit_patience or (HURRIED_EXIT if hurry else CALM_EXIT)
        self.post(lambda: None)
        self._thread.join(2 * CALM_EXIT)

    def _fail(self, error: Exception) -> None:
        if isinstance(error, OSError):
            where = error.filename or self.run.path
            error = GpuError(f"The run cannot go on: {where}: {error.strerror}. Fix that, then start Snakemake again.")
        if self._exit_patience is None:
            self._exit_patience = CALM_EXIT
            threading.Thread(target=self._owner.crashed, args=[error], daemon=True).start()

    # On the pool's thread

    def _main(self) -> None:
        try:
            while self._exit_patience is None:
                self._turn()
        except Exception as error:
            self._fail(error)
        self._shut_down()

    def _turn(self) -> None:
        crowd = len(self._contacts)
        due = min([self.pool.wake_at, *(contact.poll_due(crowd) for contact in self._contacts.values())])
        with contextlib.suppress(queue.Empty):
            self._inbox.get(timeout=min(max(due - time.monotonic(), 0.005), STOP_POLL))()
            while True:
                self._inbox.get_nowait()()
        if self._exit_patience is not None:
            return
        now = time.monotonic()
        for contact in [c for c in self._contacts.values() if c.poll_due(crowd) <= now + 0.02 * (1 + crowd / 10)]:
            self._listen(contact)
        if self._owner.is_stopping():
            self.pool.stop()
        if self.pool.has_news or now >= min(self.pool.wake_at, self._pulse_at):
            for action in self.pool.step():
                self._perform(action)
        self._show_life(now)
        self._retrying(self._reporter.journal.flush)

    def _show_life(self, now: float) -> None:
        if now >= self._pulse_at:
            self._pulse_at = now + PULSE
            self._retrying(partial(mailbox.append, self.run.pulse, {}))
        if now >= self._beat_at:
            self._beat_at = now + min(BEAT, self._backend.settings.orphan_timeout / 4)
            for contact in self._contacts.values():
                contact.send(now, {"type": "beat"})

    def _add(self, tickets: list[Ticket]) -> None:
        for ticket in tickets:
            self._tickets[ticket.job.key] = ticket
            self._reporter.queued(ticket)
            self.pool.add(ticket.job)

    def _listen(self, contact: Contact) -> None:
        allocation, now = contact.allocation, time.monotonic()
        for record in contact.receive(now):
            self.pool.agent_is_alive(allocation)
            if record["type"] == "hello" and allocation.stage in BEFORE_START:
                grant, queue = grant_from(record), self.pool.state.queue(allocation.nodeset)
                self._reporter.granted(allocation, grant, now - contact.submitted_at, queue)
                self.pool.agent_started(allocation, grant)
                contact.pinged_at = now
                contact.send(now, {"type": "ping"})
            elif record["type"] == "pong":
                self._reporter.journal.add("round_trip", seconds=round(now - contact.pinged_at, 3))
            elif record["type"] == "leaving":
                self.pool.agent_is_leaving(allocation, record["why"])
            elif record["type"] == "started" and record["job"] in allocation.jobs:
                self._reporter.running(self._tickets[record["job"]], record)
                self.pool.job_started(allocation, record["job"])
            elif record["type"] == "ended" and record["job"] in allocation.jobs:
                self._reports[record["job"]] = record
                self.pool.job_ended(allocation, record["job"], result_from(record))

    def _perform(self, action: actions.Action) -> None:
        match action:
            case actions.Submit(allocation):
                self._submit(allocation)
            case actions.Query(allocations):
                refs = {a.number: self._contacts[a.number].ref for a in allocations}
                self._asking.add(partial(self._ask, action, refs))
            case actions.Release(allocation, reason):
                self._contacts[allocation.number].send(time.monotonic(), {"type": "release"})
                self._reporter.released(allocation, reason)
            case actions.Cancel(allocation):
                self._asking.add(partial(self._cancel, self._contacts[allocation.number].ref))
            case actions.Fence(allocation):
                self._contacts[allocation.number].fence()
            case actions.Gone(allocation):
                del self._contacts[allocation.number]
                self._reporter.ended(allocation)
            case actions.Start():
                self._start(action)
            case actions.Finish(job, result):
                self._finish(self._tickets.pop(job.key), result)
            case actions.Requeue(job, result):
                self._reporter.done(ticket := self._tickets[job.key], "waiting", result, self._reports.pop(job.key, {}))
                self._owner.say(f"Placing {ticket.label} again, at no cost in retries: {result.cause}.", True)
            case actions.Reject(job, reason, allocation):
                ticket = self._tickets.pop(job.key)
                self._reporter.done(ticket, "rejected", Result(Outcome.UNSTARTED, cause=reason), {})
                log = f"\n{tail(self.run.allocation(allocation.number).log)}" if allocation else ""
                self._telling.add(partial(self._owner.rejected, ticket, reason + log))
            case actions.Withdraw(job):
                self._reporter.done(ticket := self._tickets.pop(job.key), "withdrawn", Result(Outcome.UNSTARTED), {})
                self._telling.add(partial(self._owner.withdrawn, ticket))
            case actions.Notice():
                self._reporter.notice(action)

    def _submit(self, allocation: Allocation) -> None:
        submission = submissions.describe(allocation, self.run, self._backend, self._environ)
        self._retrying(partial(submissions.prepare, submission, self.run, self._backend))
        self._reporter.requested(allocation, submission.name)
        self._retrying(self._reporter.journal.flush)  # now, so that a crash leaves no unknown allocation
        reader, now = mailbox.Reader(submission.folder.to_pool), time.monotonic()
        self._contacts[allocation.number] = Contact(allocation, submission, reader, self._retrying, now, now)

        def submit() -> None:
            try:
                job_id = self._backend.scheduler.submit(submission)
            except (SubmitError, Unavailable) as error:
                trouble = error.trouble if isinstance(error, SubmitError) else Trouble.UNSURE
                self.post(partial(self.pool.submission_failed, allocation, trouble, str(error)))
            else:
                self.post(partial(self._submitted, allocation, job_id))

        self._submitting.add(submit)

    def _submitted(self, allocation: Allocation, job_id: str) -> None:
        self._reporter.submitted(allocation, job_id)
        self.pool.submitted(allocation, job_id)

    def _ask(self, query: actions.Query, refs: dict[int, JobRef]) -> None:
        scheduler = self._backend.scheduler
        try:
            by_name = scheduler.status(list(refs.values()))
        except Unavailable as error:
            self.post(partial(self.pool.unanswered, str(error)))
        else:
            statuses = {number: by_name[ref.name] for number, ref in refs.items() if ref.name in by_name}
            self.post(partial(self._answered, query, statuses))

    def _answered(self, query: actions.Query, statuses: dict[int, Status]) -> None:
        for allocation in query.allocations:
            if contact := self._contacts.get(allocation.number):
                self._listen(contact)  # an agent's last words come before the news of its end
            if allocation.stage is Stage.UNSURE and allocation.number in statuses:
                self._reporter.submitted(allocation, statuses[allocation.number].job_id)
        self.pool.answered(query, statuses)
        for allocation in query.allocations:
            self._reporter.status(allocation)

    def _cancel(self, ref: JobRef) -> None:
        with contextlib.suppress(Unavailable):  # the pool asks again while the allocation is still there
            self._backend.scheduler.cancel([ref])

    def _start(self, start: actions.Start) -> None:
        job, allocation, ticket = start.job, start.allocation, self._tickets[start.job.key]
        ticket.log = self._logs.job_log(job.key, job.rule, job.starts)
        ticket.nodes, ticket.allocation = [node.name for node in start.share.nodes], allocation.job_id or ""
        self._retrying(partial(mailbox.append, ticket.log))
        self._reporter.placed(ticket, allocation)
        self._telling.add(partial(self._owner.placed, ticket))
        self._contacts[allocation.number].send(time.monotonic(), ticket.order(start, self.run.name, self._patience))

    def _finish(self, ticket: Ticket, result: Result) -> None:
        report = self._reports.pop(ticket.job.key, {})
        self._reporter.done(ticket, result.outcome, result, report)
        if report.get("launches") == 0 and not ticket.may_launch_unseen:
            self._owner.say(
                f"Rule {ticket.job.rule} has several tasks but never started them, so its command ran once and its "
                "GPUs may have been idle. Put `snakemake-gpu launch` before the program, or set tasks=1.",
                True,
            )
        if result.outcome is Outcome.SUCCEEDED:
            tell = partial(self._telling.add, partial(self._owner.succeeded, ticket))
            self._outputs.add(report["outputs"], tell)
            if ticket.keys and not ticket.job.interruptions:  # else it may have resumed from a checkpoint
                self._memory.note_run(ticket.keys, result.seconds, ticket.job.request.runtime)
            if time.monotonic() > self._remember_at:
                self._remember()
        else:
            assert ticket.log
            where, log = describe_devices(list(result.devices), ticket.nodes), ticket.log
            summary = f"Failed on {where} (allocation {ticket.allocation}): {result.cause}."
            self._telling.add(lambda: self._owner.failed(ticket, f"{summary}\n{tail(log)}"))

    def _remember(self) -> None:
        self._remember_at = time.monotonic() + REMEMBER_EVERY
        self._memory.note_waits(self.pool.state.queues.values())
        self._memory.save(self.run.path.parents[1] / MEMORY.name)

    def _shut_down(self) -> None:
        contacts = list(self._contacts.values())
        teardown.dismiss(contacts)
        self._outputs.close()
        self._telling.close()
        self._submitting.close(timeout=1.0)  # a submission that is nearly through brings its job id
        self._asking.close()
        self._backend.scheduler.commands.abort()
        while not self._inbox.empty():
            with contextlib.suppress(Exception):
                self._inbox.get()()
        for contact in contacts:
            if contact.allocation.stage is not Stage.RELEASED:
                self._reporter.released(contact.allocation, "the run is over")
        patience = self._exit_patience or CALM_EXIT
        if doubtful := teardown.see_off(
            contacts, self._backend, patience, lambda c: self._reporter.ended(c.allocation)
        ):
            names = ", ".join(contact.allocation.job_id or contact.submission.name for contact in doubtful)
            self._owner.say(
                f"The scheduler has not confirmed the end of {names}. Their agents will exit by themselves; "
                "to make sure, run `snakemake-gpu cancel`.",
                True,
            )
        self._remember()
        with contextlib.suppress(OSError):
            self._reporter.finished()
