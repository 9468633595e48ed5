"""Refuses to resume a run whose outputs another run, of any executor, holds or has made since it died."""

from typing import Any

from snakemake_gpu_executor.compat import locks
from snakemake_gpu_executor.controller import housekeeping
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.units import printable
from snakemake_gpu_executor.plugin import fingerprints
from snakemake_gpu_executor.protocol import visibility
from snakemake_gpu_executor.store.records import RunRecord


def check(record: RunRecord, workflow: Any, lock: locks.Lock) -> None:
    """Call this when Snakemake knows which jobs it would run, and before any of them is touched."""
    cannot = f"Run {record.folder.name} cannot be resumed"
    jobs = list(workflow.dag.needrun_jobs())
    if held := lock.held_by_others():
        raise GpuError(
            f"{cannot}: another run has locked {_some(held)}, and both would write. Let that run finish. If it has "
            "died, resume it, or run `snakemake-gpu cancel` and `snakemake --unlock`."
        )
    # Any Snakemake that ends may lift every lock, so our own runs are also known by their journals.
    outputs = {fingerprints.identity(job): job.output for job in jobs}
    for other in housekeeping.unsettled():
        begun = other.begun & outputs.keys() if other.folder != record.folder else set()
        if begun and (other.is_alive() or housekeeping.survivors(other)):
            making = [str(path) for member in begun for path in outputs[member]] or ["the same jobs"]
            raise GpuError(f"{cannot}: run {other.folder.name} is making {_some(making)}. Go on with that run instead.")
    if made := [path for job in jobs for path in _made_by_another(job, record, workflow)]:
        raise GpuError(
            f"{cannot}: a later run has made {_some(made)}, which this one would replace. "
            "`snakemake-gpu cancel` ends what it left; then start Snakemake as usual."
        )


def _made_by_another(job: Any, record: RunRecord, workflow: Any) -> list[str]:
    """The job's outputs that a Snakemake has recorded since this run last could. All times are the file server's."""
    recorded = {str(path): locks.finished_at(workflow.persistence, path) for path in job.output}
    if not any(recorded.values()):
        return []
    until = record.last_heartbeat_at()
    own = record.latest.get(fingerprints.identity(job))
    if own and own.starts and locks.jobs_record_outputs():  # The job writes its log after that.
        until = max([until, *visibility.stamps([str(record.folder.path / own.starts[-1].log)]).values()])
    return [path for path, at in recorded.items() if at and at > until]


def _some(paths: list[str]) -> str:
    first = printable(min(paths))
    return first if len(paths) == 1 else f"{first} and {len(paths) - 1} more"
