"""Slurm's commands as a job finds them on its PATH. They take the job's own id, and answer for that job alone."""

from snakemake_gpu_executor.schedulers.slurm.inside import control, queries, srun, submitting
from snakemake_gpu_executor.schedulers.wrapped import Wrappers

WRAPPERS = Wrappers(
    {
        "srun": srun.srun,
        "squeue": queries.squeue,
        "sacct": queries.sacct,
        "sstat": queries.sstat,
        "scontrol": control.scontrol,
        "scancel": control.scancel,
        "sbcast": control.sbcast,
        "sbatch": submitting.sbatch,
        "salloc": submitting.salloc,
    },
    srun.print_as_prolog,
)
