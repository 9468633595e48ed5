"""Lets Snakemake build its DAG, asks the pool what it would request, and leaves before anything runs."""

import sys
from collections import Counter
from typing import Any

from snakemake.cli import args_to_api, parse_args

from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.plugin.executor import Executor
from snakemake_gpu_executor.plugin.session import Session
from snakemake_gpu_executor.pool.actions import Notice
from snakemake_gpu_executor.pool.pool import Pool
from snakemake_gpu_executor.runtime import housekeeping, submissions

# With these Snakemake would act on files without ever making an executor.
_ACTIONS = ("touch", "delete_all_output", "delete_temp_output", "cleanup_metadata", "cleanup_shadow", "unlock")


class _Planned(BaseException):
    """Carries the plan out past Snakemake's own error handling."""


def preview(words: list[str]) -> dict[str, Any]:
    sys.argv = ["snakemake", *words]
    parser, arguments = parse_args(words)
    if action := next((name for name in _ACTIONS if getattr(arguments, name, None)), None):
        raise GpuError(f"plan changes nothing, so it does not take --{action.replace('_', '-')}. Leave that out.")
    # No lock is taken, so this works beside a live run, and no software is deployed.
    vars(arguments).update(executor="gpu", dryrun=False, nolock=True, rerun_incomplete=True)
    vars(arguments).update(software_deployment_method=set(), use_conda=False, use_apptainer=False)
    arguments.jobs = arguments.jobs or sys.maxsize
    Executor._preview = _plan
    try:
        args_to_api(arguments, parser)
    except _Planned as planned:
        return dict(planned.args[0])
    finally:
        Executor._preview = None
    raise GpuError("Snakemake stopped before it had jobs to plan; its message is above.")


def _plan(session: Session, workflow: Any) -> None:
    backend, now, errors = session.backend, 0.0, []
    pool = Pool(backend.terms, lambda: now, earlier_waits=session.memory.of_queue)
    pool.foresee(*session.dag.snapshot())
    ready = sorted((job for job in workflow.dag.ready_jobs if not job.is_local), key=lambda job: -job.priority)
    for job in ready[: workflow.nodes]:
        try:
            pool.add(session.describe(job))
        except GpuError as error:
            errors.append(f"Rule {job.name} cannot run. {error}")
    now = 1.0
    notes = [action.text for action in pool.step() if isinstance(action, Notice)]
    run, allocations = housekeeping.new_folder(), []
    for allocation in pool.state.allocations.values():
        submission = submissions.describe(allocation, run, backend, {})
        allocations.append(
            {
                "allocation": allocation.number,
                "request": submissions.in_words(allocation, backend),
                "gpus": allocation.spec.gpus,
                "jobs": Counter(kind.rule for kind in allocation.sized_for),
                "why": allocation.why,
                "command": backend.scheduler.command(submission),
                "script": submissions.script(submission, backend.settings.setup),
            }
        )
    raise _Planned({"ready": len(ready), "allocations": allocations, "notes": notes, "errors": sorted(set(errors))})
