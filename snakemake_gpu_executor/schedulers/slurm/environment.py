"""Slurm's variables as a plain job of one job's shape would have them."""

import itertools
from collections.abc import Iterable

from snakemake_gpu_executor.model.layout import Layout

# To Lightning this name means that Slurm's tasks are not its ranks, and that it must not requeue the job.
NOT_SLURMS_RANKS = {"SLURM_JOB_NAME": "interactive"}
# They say whose job it is and where, and steer nothing.
DESCRIPTIVE = (
    "SLURM_JOB_ID", "SLURM_JOBID", "SLURM_CLUSTER_NAME", "SLURM_SUBMIT_DIR", "SLURM_SUBMIT_HOST", "SLURM_JOB_ACCOUNT",
    "SLURM_JOB_PARTITION", "SLURM_JOB_QOS", "SLURM_JOB_RESERVATION", "SLURM_JOB_USER", "SLURM_JOB_UID", "SLURM_JOB_GID",
    "SLURM_JOB_START_TIME", "SLURM_JOB_END_TIME", "SLURM_TMPDIR", "SLURM_JOB_SLUID", "SLURM_JOB_EXCLUSIVE",
    "SLURM_JOB_OVERSUBSCRIBE",
)  # fmt: skip


def of_job(layout: Layout) -> dict[str, str]:
    first, tasks = layout.parts[0], [part.tasks for part in layout.parts]
    values = {
        **dict.fromkeys(("SLURM_JOB_NODELIST", "SLURM_NODELIST"), ",".join(layout.nodes)),
        **dict.fromkeys(("SLURM_JOB_NUM_NODES", "SLURM_NNODES"), len(layout.parts)),
        **dict.fromkeys(("SLURM_NTASKS", "SLURM_NPROCS"), sum(tasks)),
        **dict.fromkeys(("SLURM_NODEID", "SLURM_PROCID", "SLURM_LOCALID"), 0),
        "SLURMD_NODENAME": first.node,
        "SLURM_TASKS_PER_NODE": _counts(tasks),
        "SLURM_CPUS_PER_TASK": layout.cpus_per_task,
        "SLURM_CPUS_ON_NODE": first.tasks * layout.cpus_per_task,
        "SLURM_JOB_CPUS_PER_NODE": _counts(count * layout.cpus_per_task for count in tasks),
    }
    if len(set(tasks)) == 1:
        values["SLURM_NTASKS_PER_NODE"] = first.tasks
    if first.gpus:
        values["SLURM_GPUS_ON_NODE"] = first.gpus
    return {name: str(value) for name, value in values.items()}


def of_task(layout: Layout, rank: int) -> dict[str, str]:
    """Slurm numbers a step's tasks its own way, and a framework that reads both numbers must find them alike."""
    part, local_rank = layout.ranks()[rank]
    own = {
        "SLURM_PROCID": rank,
        "SLURM_LOCALID": local_rank,
        "SLURM_NODEID": layout.parts.index(part),
        "SLURMD_NODENAME": part.node,
        "SLURM_CPUS_ON_NODE": part.tasks * layout.cpus_per_task,
        **({"SLURM_GPUS_ON_NODE": part.gpus} if part.gpus else {}),
    }
    return of_job(layout) | NOT_SLURMS_RANKS | {name: str(value) for name, value in own.items()}


def _counts(counts: Iterable[int]) -> str:
    """As in 4(x2),3."""
    runs = ((count, len(list(alike))) for count, alike in itertools.groupby(counts))
    return ",".join(f"{count}(x{times})" if times > 1 else str(count) for count, times in runs)
