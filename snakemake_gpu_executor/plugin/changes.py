"""Which of a dead run's jobs are still what Snakemake would run, and what has changed for the others."""

import os
import re
from collections.abc import Mapping
from typing import Any

from snakemake_gpu_executor.compat import internals
from snakemake_gpu_executor.plugin import fingerprints
from snakemake_gpu_executor.protocol.variables import digests
from snakemake_gpu_executor.store.records import PLACED, JobRecord, RunRecord

NOT_READY = "a job before it is to run again, or it is no longer needed"


def compare(record: RunRecord, workflow: Any, keep_changed: bool) -> tuple[dict[JobRecord, Any], dict[JobRecord, str]]:
    """Snakemake's job for each that is the same, at the attempt that it had reached; and why running ones are not."""
    same, signatures = {}, fingerprints.Signatures()
    reasons = {old: NOT_READY for old in record.jobs.values() if old.state in PLACED}
    for job in [job for job in workflow.dag.ready_jobs if not job.is_local]:
        members = fingerprints.identities(job)
        old = record.latest.get(members[0])
        if old and old.members == members and all(record.latest.get(member) is old for member in members):
            job.attempt = old.attempt
            job.reset_params_and_resources()
            changed = fingerprints.changes(old.signature, signatures.of(job))
            if not changed or (keep_changed and "outputs" not in changed):
                same[old] = job
            else:
                job.attempt, reasons[old] = 1, f"its {' and '.join(changed)} changed"
    return same, {old: why for old, why in reasons.items() if old.state in PLACED and old not in same}


def variables(before: Mapping[str, str], workflow: Any) -> list[str]:
    """Those that the Snakefiles seem to read, and that have another value than when the run began."""
    now, named = digests(os.environ), set(re.findall(r"""["'](\w+)["']""", internals.snakefiles(workflow)))
    return sorted(name for name in named if before.get(name) != now.get(name))
