"""Counts how far each rule of a run has come. A member of a group counts as a job, and all attempts as one."""

from collections import Counter
from collections.abc import Collection, Iterable
from typing import NamedTuple

from snakemake_gpu_executor.store.records import PLACED, JobRecord, RunRecord


class RuleProgress(NamedTuple):
    rule: str
    jobs: int
    done: int
    running: int
    stopped: int  # These had started when the run finished without them.
    failed: int
    refused: int

    @property
    def waiting(self) -> int:
        """The other jobs, which wait for the queue or for their inputs, or which a finished run never got to."""
        return self.jobs - self.done - self.running - self.stopped - self.failed - self.refused


def last_attempts(jobs: Collection[JobRecord]) -> list[JobRecord]:
    """Leave out the attempts that another has followed, so that each job counts once."""
    # The first release's journals give no members, and a job keeps its id from attempt to attempt.
    return list({job.members or job.jobid: job for job in jobs}.values())


def state_in_words(job: JobRecord, record: RunRecord) -> str:
    """Return the word that users are shown for a job's state. In a finished run, no job runs or waits any more."""
    if record.finished and job.state in PLACED:
        return "stopped"
    if record.finished and job.state in ("waiting", "withdrawn"):
        was_interrupted = any(start.began for start in job.starts)
        return "stopped" if was_interrupted else "not run"
    return "refused" if job.state == "rejected" else job.state


def progress_by_rule(record: RunRecord, jobs: Iterable[JobRecord]) -> list[RuleProgress]:
    """Return the rules with the earlier ones first. `jobs` has each job's last attempt.

    An older journal knows only the jobs that were handed over.
    """
    knows_dag = record.jobs_by_rule is not None
    by_state = Counter[tuple[str, str]]()
    known = Counter[str]()
    # Snakemake concludes a job a moment after its success, or not until it is resumed.
    kinds = Counter(
        (job.member_rules, state_in_words(job, record))
        for job in jobs
        if not (knows_dag and job.members and job.members[0] in record.concluded and job.state == "succeeded")
    )
    for (rules, state), count in kinds.items():
        for rule in rules:
            by_state[rule, state] += count
            known[rule] += count
    known.update(record.concluded_by_rule)

    planned = record.jobs_by_rule or {}
    return [
        RuleProgress(
            rule=rule,
            jobs=max(planned.get(rule, 0), known[rule]),
            done=record.concluded_by_rule[rule] + by_state[rule, "succeeded"],
            running=sum(by_state[rule, state] for state in PLACED),
            stopped=by_state[rule, "stopped"],
            failed=by_state[rule, "failed"],
            refused=by_state[rule, "refused"],
        )
        for rule in dict.fromkeys([*planned, *known])
    ]


def total(rules: list[RuleProgress]) -> RuleProgress:
    return RuleProgress(
        rule="",
        jobs=sum(rule.jobs for rule in rules),
        done=sum(rule.done for rule in rules),
        running=sum(rule.running for rule in rules),
        stopped=sum(rule.stopped for rule in rules),
        failed=sum(rule.failed for rule in rules),
        refused=sum(rule.refused for rule in rules),
    )
