"""Counts how far each rule of a run has come. A member of a group counts as a job, and all attempts as one."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from snakemake_gpu_executor.store.records import PLACED, JobRecord, RunRecord
from snakemake_gpu_executor.store.totals import state_in_words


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


def progress_by_rule(record: RunRecord, last_attempts: Iterable[JobRecord]) -> list[RuleProgress]:
    """Return the rules with the earlier ones first. An older journal knows only the jobs that were handed over."""
    knows_dag = record.jobs_by_rule is not None
    by_state = Counter[tuple[str, str]]()
    known = Counter[str]()
    # Snakemake concludes a job a moment after its success, or not until it is resumed.
    kinds = Counter(
        (job.member_rules, state_in_words(job, record))
        for job in last_attempts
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
