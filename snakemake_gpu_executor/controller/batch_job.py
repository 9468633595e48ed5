"""The program in a batch job of `snakemake-gpu submit`. It runs Snakemake, and sees to it that another can go on.

1. It submits its successor, to start when this job has ended. So a lost node costs only a wait in the queue.
2. It waits until its predecessor's Snakemake has made way, and starts its own, which resumes the run.
3. Well before its time limit it lets the successor start. The two then overlap, so that no allocation finds the run
   without a Snakemake, and gives up its GPUs or its place in the queue.
4. When the workflow has ended, it cancels the successor.

A signal ends this program at once, and the successor then goes on.
"""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from snakemake_gpu_executor.controller import batch
from snakemake_gpu_executor.controller.batch import BatchConfig, BatchSubmitter
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.scheduling import Phase
from snakemake_gpu_executor.model.units import format_moment, plural
from snakemake_gpu_executor.protocol.paths import RunFolder
from snakemake_gpu_executor.schedulers.scheduler import JobRef
from snakemake_gpu_executor.store import progress
from snakemake_gpu_executor.store.batch_log import BatchLog, BeganEntry, OutcomeEntry, WaitedEntry
from snakemake_gpu_executor.store.records import UNDER_WAY, RunRecord

# The successor may start after this part of the time limit. The rest is for its wait in the queue.
HANDOVER_AFTER = 2 / 3

# The run is given up after so many batch jobs in a row that have brought it no further.
MAX_JOBS_WITHOUT_PROGRESS = 3

# Seconds between two questions to the scheduler, and between two tries of what it has refused.
ASK_INTERVAL = 30.0
# While waiting for the predecessor, the run is looked at this often.
POLL_INTERVAL = 1.0

# Snakemake's process exits with this code when it makes way for the successor.
MADE_WAY = 75

_SNAKEMAKE_MODULE = "snakemake_gpu_executor.plugin.in_batch_job"


class BatchJob:
    def __init__(self, run: RunFolder, number: int, job_environment: Mapping[str, str]) -> None:
        """`job_environment` is the one that the scheduler has given this batch job."""
        config = BatchConfig.read(run)
        self._run = run
        self._number = number
        self._handover_at = time.monotonic() + HANDOVER_AFTER * config.spec.walltime
        self._log = BatchLog(run)
        self._record = RunRecord(run)
        self._submitter = BatchSubmitter(run, config, os.environ)
        self._own_job_id = job_environment[self._submitter.backend.job_variable]
        self._successor: JobRef | None = None
        self._has_handed_over = False

    def run(self) -> int:
        """Return the batch job's exit code."""
        if self._log.outcome:
            return 0
        _say(f"Batch job {self._own_job_id} has started for run {self._run.name}, at {format_moment(time.time())}.")
        self._log.add(BeganEntry(self._number, len(self._record.concluded), _count_begun_anew(self._record)))
        self._attend_to_successor()
        outcome = self._wait_for_predecessor() or self._reason_to_stop() or self._run_snakemake()
        if not outcome:
            return 0
        self._conclude(outcome)
        return 0 if outcome.state == "succeeded" else 1

    def _attend_to_successor(self) -> None:
        """See to it that a successor is in the queue, and let it start when that is due."""
        with _reporting_errors("No further batch job is ready to take over yet"):
            if self._successor and self._is_lost(self._successor):
                _say(f"Batch job {self._successor.job_id} has ended before its turn, so another is submitted.")
                self._successor = None
                self._has_handed_over = False
            if not self._successor:
                self._successor = self._submitter.submit(self._log, self._number + 1, after_job_id=self._own_job_id)
            if time.monotonic() >= self._handover_at and not self._has_handed_over:
                self._note_whether_jobs_are_under_way()
                self._submitter.scheduler.stop_following(self._successor)
                self._has_handed_over = True

    def _is_lost(self, successor: JobRef) -> bool:
        status = self._submitter.scheduler.status([successor]).get(successor.name)
        self._log.refresh()
        is_wanted = not self._log.outcome and self._number + 1 not in self._log.began
        return is_wanted and status is not None and status.phase is Phase.ENDED

    def _note_whether_jobs_are_under_way(self) -> None:
        self._record.refresh()
        if any(job.state in UNDER_WAY for job in self._record.jobs.values()):
            self._log.add(WaitedEntry(self._number))

    def _wait_for_predecessor(self) -> OutcomeEntry | None:
        """Wait until the run is free to be resumed. Return an outcome if a process of no batch job has it.

        Once the run has finished, the predecessor has yet to run `onsuccess:` and tell the outcome.
        """
        ask_at = time.monotonic() + ASK_INTERVAL
        has_predecessor = self._has_predecessor()
        while not self._log.outcome and (self._record.holder_lives() or (self._record.finished and has_predecessor)):
            if time.monotonic() > ask_at:
                # A Snakemake may outlive its batch job for a moment, so the last answer counts only now.
                if not has_predecessor:
                    return OutcomeEntry("cancelled", "Another Snakemake has resumed the run.")
                ask_at = time.monotonic() + ASK_INTERVAL
                has_predecessor = self._has_predecessor()
                self._attend_to_successor()
            time.sleep(POLL_INTERVAL)
            self._log.refresh()
            self._record.refresh()
        return None

    def _has_predecessor(self) -> bool:
        try:
            live_names = {job.name for job in batch.live_jobs(self._record)}
        except GpuError:
            return True
        return any(entry.name in live_names for entry in self._log.queued.values() if entry.number < self._number)

    def _reason_to_stop(self) -> OutcomeEntry | None:
        self._log.refresh()
        self._record.refresh()
        if self._log.outcome:
            return self._log.outcome
        if self._record.finished and not self._record.holds_lock:
            return self._outcome_of_run(exit_code=None)
        if self._log.jobs_without_progress(self._number) < MAX_JOBS_WITHOUT_PROGRESS:
            return None
        return OutcomeEntry(
            "failed",
            f"The workflow has got no further in {MAX_JOBS_WITHOUT_PROGRESS} batch jobs in a row. Snakemake may keep "
            "failing, or it or a local rule may need more runtime or mem_mb than --gpu-submit-resources gives.",
        )

    def _run_snakemake(self) -> OutcomeEntry | None:
        """Return the workflow's outcome, or None if the successor is to go on with it."""
        argv = [sys.executable, "-P", "-m", _SNAKEMAKE_MODULE, str(self._run.path), str(self._number)]
        # With a process group of its own, Snakemake can interrupt itself and its local jobs, as Ctrl-C would.
        snakemake = subprocess.Popen(argv, stdin=subprocess.DEVNULL, process_group=0)
        while snakemake.poll() is None:
            until_handover = self._handover_at - time.monotonic()
            with contextlib.suppress(subprocess.TimeoutExpired):
                snakemake.wait(until_handover if 0 < until_handover < ASK_INTERVAL else ASK_INTERVAL)
            if snakemake.returncode is None:
                self._attend_to_successor()

        code = snakemake.returncode
        self._log.refresh()
        self._record.refresh()
        if self._log.outcome or code == MADE_WAY:
            return self._log.outcome
        if code >= 0 and self._record.finished:
            return self._outcome_of_run(exit_code=code)
        if code >= 0 and not self._record.has_begun:
            return OutcomeEntry("failed", "Snakemake has stopped before it had any job.")
        how = f"was killed by signal {-code}" if code < 0 else f"has exited with {code}"
        self._attend_to_successor()
        if not self._successor:
            return OutcomeEntry("failed", f"Snakemake {how}, and no further batch job could be submitted.")
        _say(f"Snakemake {how} before the workflow's end. The next batch job goes on with it.")
        if code >= 0:  # The cause may be an outage, which should not use up all tries at once.
            time.sleep(ASK_INTERVAL)
        return None

    def _outcome_of_run(self, exit_code: int | None) -> OutcomeEntry:
        """Judge a finished run by Snakemake's exit code or, if that was lost with a batch job, by its jobs."""
        jobs = progress.last_attempts(self._record.jobs.values())
        counts = progress.total(progress.progress_by_rule(self._record, jobs))
        done = f"{counts.done} of {plural(counts.jobs, 'job')} done"
        has_succeeded = counts.done == counts.jobs if exit_code is None else exit_code == 0
        if has_succeeded:
            return OutcomeEntry("succeeded", f"The workflow has succeeded, with {done}.")
        return OutcomeEntry("failed", f"The workflow has failed, with {done}.")

    def _conclude(self, outcome: OutcomeEntry) -> None:
        is_news = not self._log.outcome
        if is_news:
            _say(outcome.message)  # This comes first, since `logs --follow` ends with the outcome.
            self._log.conclude(outcome)
        if self._number + 1 in self._log.queued:
            with _reporting_errors("The next batch job could not be cancelled, and will end as it starts"):
                self._submitter.scheduler.cancel([batch.job_ref(self._log, self._number + 1)])
        if is_news:
            with _reporting_errors("No mail is sent"):
                self._submitter.send_mail(outcome)


def _count_begun_anew(record: RunRecord) -> int:
    """Count the attempts that a later Snakemake has started from scratch, as it does with a job that has changed."""
    attempts = [(job.members, job.attempt) for job in record.jobs.values() if job.starts]
    return len(attempts) - len(set(attempts))


@contextlib.contextmanager
def _reporting_errors(consequence: str) -> Iterator[None]:
    try:
        yield
    except (GpuError, OSError) as error:
        _say(f"{consequence}: {error}")


def _say(text: str) -> None:
    print(f"[gpu] {text}", flush=True)


def main(run_path: str, number: str) -> int:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    job_environment = dict(os.environ)
    environ = batch.submitted_environment()
    os.environ.clear()
    os.environ.update(environ)
    with _reporting_errors("This batch job cannot go on with the workflow"):
        return BatchJob(RunFolder(Path(run_path)), int(number), job_environment).run()
    return 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
