"""What keeps failing ends within five minutes, with the scheduler's words and a true count. Times are virtual."""

import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from snakemake_gpu_executor.agent import processes
from snakemake_gpu_executor.agent.start_failures import RETRY_DELAY, StartFailures
from snakemake_gpu_executor.model.request import SubmitOptions
from snakemake_gpu_executor.model.results import FailureCause, Result
from snakemake_gpu_executor.model.scheduling import Refusal, SubmitFailure
from snakemake_gpu_executor.pool import events
from snakemake_gpu_executor.pool.actions import NoticeAction, RejectAction, StartAction, SubmitAction
from snakemake_gpu_executor.protocol.messages import Ended, Leaving, Started
from snakemake_gpu_executor.schedulers.slurm import states
from tests.unit.scripted import Scripted

FIVE_MINUTES = 300
HOUR = 3600
TIMED_OUT = Refusal(SubmitFailure.UNSURE, "Socket timed out")


@pytest.mark.parametrize("state", ["CANCELLED", "FAILED"])
def test_every_allocation_that_ended_before_a_job_is_counted(state):
    site = Scripted().add_jobs(2, pack=False)
    while not site.done(RejectAction) and site.now < FIVE_MINUTES:
        for number in site.pending():
            site.statuses[number] = states.status(str(number), state, "None")
        site.wait(1)
    ended = len(site.accepted) - len(site.pending())
    assert ended > 3
    assert f"{ended} allocations in a row" in site.done(RejectAction)[-1].reason


def test_submissions_that_never_arrive_end_their_jobs():
    site = Scripted()
    site.refusal = lambda spec: TIMED_OUT
    (rejection,) = site.add_jobs(1).wait(FIVE_MINUTES).done(RejectAction)
    assert rejection.reason.startswith(f"{len(site.done(SubmitAction))} submissions in a row")
    assert TIMED_OUT.message in rejection.reason


def test_an_outage_ends_a_run_that_has_no_allocation():
    site = Scripted()
    site.refusal = lambda spec: TIMED_OUT
    site.is_down = True
    (rejection,) = site.add_jobs(1).wait(FIVE_MINUTES).done(RejectAction)
    assert rejection.reason.endswith("It said: down")


def test_an_outage_costs_no_place_in_the_queue_and_is_not_waited_for_in_silence():
    site = Scripted().add_jobs(1)
    site.is_down = True
    site.wait(HOUR)
    assert sum("has answered none of" in notice.text for notice in site.done(NoticeAction)) == 4
    site.is_down = False
    site.wait(60).start(1)
    assert (len(site.done(StartAction)), site.done(RejectAction)) == (1, [])


def test_a_job_whose_step_starts_nowhere_ends_though_other_jobs_start():
    site = Scripted().add_jobs(1, pack=False)
    used = 0
    while not site.done(RejectAction) and site.now < FIVE_MINUTES:
        (number,) = site.pending()
        site.start(number)
        # Its neighbour's start shows that the queue works.
        site.tell(events.ReportedEvent(number, Started("0.1")))
        site.wait(10)
        site.tell(events.ReportedEvent(number, Leaving("its steps do not start")))
        site.tell(events.ReportedEvent(number, Ended("0.1", Result(FailureCause.NO_STEP, message="srun's words"))))
        site.wait(5)
        used += 1
    (rejection,) = site.done(RejectAction)
    assert rejection.reason == f"Its job step failed to start in {used} allocations. In the last, srun's words"
    assert used == 3


@pytest.mark.parametrize(
    ("is_transient", "answers", "tries"), [(False, False, 3), (True, True, 31), (True, False, None)]
)
def test_an_agent_keeps_trying_only_while_the_scheduler_is_down(is_transient, answers, tries):
    host = SimpleNamespace(is_transient=lambda words: is_transient, scheduler_answers=lambda: answers)
    warnings = []
    failures = StartFailures(host, warnings.append)
    now = 0
    while not failures.is_final and now < HOUR:
        failures.note_failure("Zero Bytes", now)
        failures.note_failure("Zero Bytes", now)
        now += RETRY_DELAY
    assert failures.is_final == bool(tries)
    assert failures.describe() == f"{tries or HOUR // 2} attempts to start a step failed; the last: Zero Bytes"
    assert sum("Zero Bytes" in warning for warning in warnings) == is_transient


def test_a_process_that_no_signal_ends_is_named_and_not_waited_for(monkeypatch):
    monkeypatch.setattr(processes, "TERM_GRACE", 0)
    monkeypatch.setattr(processes, "KILL_TIMEOUT", 0)
    monkeypatch.setattr(processes, "send_signal", lambda *_: None)
    with subprocess.Popen([sys.executable, "-S", "-c", "import sys; sys.stdin.read()"], stdin=subprocess.PIPE) as stuck:
        left = processes.end_all(lambda: [psutil.Process(stuck.pid)])
        assert f"({stuck.pid})" in processes.describe_unkillable(left)


@pytest.mark.parametrize("failure", [SubmitFailure.WRONG_OPTIONS, SubmitFailure.TOO_LARGE, SubmitFailure.UNKNOWN])
def test_a_final_refusal_quotes_the_options_that_were_sent(failure):
    site = Scripted()
    site.refusal = lambda spec: Refusal(failure, "No.")
    options = SubmitOptions(account="lab", gpu_model="a100", gres=("disk:5",), extra=("--comment", "a b"))
    site.add_jobs(1, options=options).wait(600)
    (rejection,) = site.done(RejectAction)
    assert rejection.reason.endswith(
        "in p (account 'lab', GPU model 'a100', gres 'disk:5', options `--comment 'a b'`): No."
    )


def test_an_invalid_gres_is_not_blamed_on_the_time():
    site = Scripted()
    error = "sbatch: error: Invalid generic resource (gres) specification"
    site.refusal = lambda spec: states.refusal(error)
    site.add_jobs(1, options=SubmitOptions(gres=("nothing:1",))).wait(600)
    assert len(site.done(SubmitAction)) == 1
    assert len(site.done(RejectAction)) == 1
