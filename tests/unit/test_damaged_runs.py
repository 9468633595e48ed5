"""Recovery, cancelling and the mailbox's two ends, on files that the tests write and damage."""

import time
from types import SimpleNamespace

import pytest
from msgspec import structs

from snakemake_gpu_executor.agent.connection import RunConnection
from snakemake_gpu_executor.controller import cleanup, recovery
from snakemake_gpu_executor.controller.allocations import AllocationRunner
from snakemake_gpu_executor.controller.connection import AgentConnection
from snakemake_gpu_executor.model.cluster import Size
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.request import SubmitOptions
from snakemake_gpu_executor.model.results import FailureCause, Outcome, Result, RetryPolicy
from snakemake_gpu_executor.model.scheduling import AllocationSpec, Grant, GrantedNode, Phase, Status
from snakemake_gpu_executor.model.shapes import Layout, Part
from snakemake_gpu_executor.protocol import jsonl, messages
from snakemake_gpu_executor.protocol.paths import RUNS, RunFolder
from snakemake_gpu_executor.schedulers.scheduler import Submission
from snakemake_gpu_executor.store import journal
from snakemake_gpu_executor.store.invocation import Invocation
from snakemake_gpu_executor.store.records import RunRecord
from tests.unit.scripted import Scripted

GRANT = Grant("9", (GrantedNode("n1", Size(1, 1, 1)),), 9999.0)


class FakeScheduler:
    has_queue = True

    def __init__(self):
        self.cancelled = []
        self.commands = SimpleNamespace()

    def status(self, refs):
        return {ref.name: Status("9", Phase.ENDED if ref in self.cancelled else Phase.RUNNING) for ref in refs}

    def cancel(self, refs):
        self.cancelled += refs


class DeadRun:
    """A run with one granted allocation, and one job that it has been handed."""

    def __init__(self, workdir, name="20260101-000000-aaaa"):
        self.folder = RunFolder(workdir / RUNS / name)
        self.mailbox = self.folder.allocation(1)
        self.mailbox.path.mkdir(parents=True)
        Invocation((), str(workdir), None, {}).write(self.folder)
        jsonl.append(self.mailbox.to_agent)
        self.report(messages.Hello(GRANT))
        self.note(
            journal.RunEntry("slurm", False, "elsewhere", 1, 0, False, str(workdir)),
            journal.RequestedEntry(1, "name", "", 1, None),
            journal.granted_entry(1, GRANT),
            journal.JobEntry("1.1", "1", "work", {}, 1, 1, 1, 1, None, None, members=("work",)),
        )

    def note(self, *entries):
        jsonl.append(self.folder.journal, *entries)

    def report(self, *news):
        jsonl.append(self.mailbox.to_pool, *news)

    def order(self, count):
        start = messages.start_id(self.folder.name, "1.1", count)
        command = messages.Command((), "", "", (), (), 1)
        layout = Layout((Part("n1", 1, 1, 1),))
        return messages.RunJob("1.1", start, "work", 1, layout, command, "log", retry_policy=RetryPolicy(3))

    def start(self, count, begins=True):
        order = self.order(count)
        self.note(journal.PlacedEntry("1.1", 1, ["n1"], f"logs/work-1.1-{count}.log", count=count))
        jsonl.append(self.mailbox.to_agent, order)
        if begins:
            self.report(messages.Started("1.1", start=order.id))
            self.note(journal.RunningEntry("1.1", (("n1", "0"),), "9.0"))
        return order.id

    def end(self, start, cause, state=None):
        self.report(messages.Ended("1.1", Result(cause), start))
        if state:
            self.note(
                journal.DoneEntry("1.1", state, Outcome.INTERRUPTED if cause else Outcome.SUCCEEDED, "", 1, (), {})
            )

    def recover(self):
        return recovery.recover(RunRecord(self.folder))

    def connection(self):
        spec = AllocationSpec(SubmitOptions(), 1, Size(1, 1, 1), 60)
        return AgentConnection(1, Submission("name", spec, self.mailbox, {}), lambda call, *arguments: call(*arguments))


def damage(path, text):
    lines = path.read_text().splitlines()
    index = next(index for index, line in enumerate(lines) if text in line)
    lines[index] = "#"
    path.write_text("\n".join(lines) + "\n")


@pytest.fixture
def scheduler(monkeypatch):
    fake = FakeScheduler()
    for module in (recovery, cleanup):
        monkeypatch.setattr(module, "scheduler_of", lambda record: fake)
    return fake


@pytest.fixture
def run(tmp_path, monkeypatch, scheduler):
    monkeypatch.chdir(tmp_path)
    return DeadRun(tmp_path)


def test_the_lost_order_of_an_earlier_start_does_not_hide_the_running_one(run):
    first = run.start(1)
    run.end(first, FailureCause.NEIGHBOUR_MEMORY, "waiting")
    second = run.start(2)
    damage(run.mailbox.to_agent, first)
    assert run.recover().mailboxes[1].open_starts() == {"1.1": second}


def test_a_job_that_only_the_journal_shows_running_may_still_run(run):
    start = run.start(1)
    damage(run.mailbox.to_agent, start)
    damage(run.mailbox.to_pool, start)
    found = run.recover()
    assert (found.record.jobs["1.1"].state, found.mailboxes[1].open_starts()) == ("running", {"1.1": start})


def test_the_lost_entry_of_an_earlier_start_does_not_discard_a_success(run):
    run.end(run.start(1, begins=False), FailureCause.NOT_STARTED, "waiting")
    run.end(run.start(2), None)
    damage(run.folder.journal, '"placed"')
    assert run.recover().record.jobs["1.1"].state == "succeeded"


def test_a_lost_result_is_found_in_the_mailbox_of_an_allocation_that_has_ended(run):
    run.end(run.start(1), None, "succeeded")
    run.note(journal.EndedEntry(1, ""))
    damage(run.folder.journal, '"done"')
    assert run.recover().record.jobs["1.1"].state == "succeeded"


@pytest.mark.parametrize("lost", ['"lingering"', '"finished"'])
def test_an_allocation_that_lingers_unknown_to_the_journal_does_not_block_the_next_run(run, lost):
    jsonl.append(run.mailbox.to_agent, messages.Linger(600), messages.Beat())
    run.note(journal.LingeringEntry(1, time.time() + 600), journal.FinishedEntry())
    damage(run.folder.journal, lost)
    cleanup.tidy_up(0, print)
    assert not cleanup.is_settled(run.folder)


def test_cancel_spares_an_allocation_whose_handover_the_journal_has_lost(run, scheduler, tmp_path):
    later = DeadRun(tmp_path, "20260101-000001-bbbb")
    jsonl.append(run.mailbox.to_agent, messages.HandOver(str(later.mailbox.path)))
    assert cleanup.cancel_run(RunRecord(run.folder)) == []
    assert (scheduler.cancelled, RunRecord(run.folder).unended()) == ([], [])


def test_cancel_gives_the_schedulers_refusal_at_once(run, scheduler, monkeypatch):
    def refuse(refs):
        raise GpuError("Access denied")

    scheduler.cancel = refuse
    monkeypatch.setattr(cleanup, "CANCEL_TIMEOUT", 0.1)
    with pytest.raises(GpuError, match="Access denied"):
        cleanup.cancel_run(RunRecord(run.folder))


def test_an_unanswered_submission_is_cancelled_until_the_runs_last_moment(run, scheduler, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    monkeypatch.setattr(time, "sleep", lambda seconds: now.__setitem__(0, now[0] + seconds))
    cancelled_at = []
    scheduler.status = lambda refs: {}
    scheduler.cancel = lambda refs: cancelled_at.append(now[0])
    site = SimpleNamespace(scheduler=scheduler)
    live = SimpleNamespace(site=site, fail=print, say=print, journal=journal.JournalWriter(run.folder.journal))
    runner = AllocationRunner(live, {}, Scripted().pool.allocations, print)
    runner.connections[1] = run.connection()
    runner.wait_for_all(3)
    assert cancelled_at[-1] > 1.5


def test_a_report_of_a_start_that_was_never_ordered_counts_as_damage(run):
    connection = run.connection()
    connection.start_job(run.order(1))
    run.end("garbled", None)
    list(connection.receive())
    assert messages.Repeat((run.order(1).id,)) in jsonl.Reader(run.mailbox.to_agent, messages.ToAgent).read()


def test_an_order_that_never_arrives_whole_ends_its_allocation(run):
    connection = run.connection()
    agent = RunConnection(run.mailbox, 60, time.monotonic)
    connection.start_job(structs.replace(run.order(1), share="unreadable"))
    received, news = [], []
    for _ in range(100):
        received += agent.receive()
        agent.flush()
        news += [event.news for event in connection.receive()]
    assert run.mailbox.to_agent.read_text().count("runjob") < 20
    assert messages.Release() in received
    assert any(isinstance(message, messages.Leaving) and "damaged" in message.why for message in news)


@pytest.mark.parametrize(("gpus", "needs"), [(1, ()), (4, ("own_allocation",))])
def test_a_job_that_lost_a_wider_allocation_while_its_run_was_dead_gets_its_own(run, gpus, needs):
    run.note(journal.granted_entry(1, Grant("9", (GrantedNode("n1", Size(gpus, 1, 1)),), 9999.0)))
    run.end(run.start(1), FailureCause.ALLOCATION_LOST)
    assert recovery.retries_of(run.recover().record.jobs["1.1"]).needs == needs
