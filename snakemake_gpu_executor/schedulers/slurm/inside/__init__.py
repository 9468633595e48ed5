"""Slurm's commands as a packed job finds them on its PATH. They take the job's own id, and answer for that job alone.

Terms:

- Own id: the number that the job has in SLURM_JOB_ID. Slurm does not know it.
- Real id: Slurm's id for the allocation.
- Neighbours: the other jobs in the same allocation.

Invariants:

- A wrapper never returns. It becomes the real command, or exits.
- What a job does to its own id does not reach its neighbours. Where that cannot be arranged, the call is refused.

Modules:

- `srun`: starts the job's tasks.
- `submitting`: sbatch and salloc, which start new jobs.
- `job_commands`: squeue, sacct, sstat, scontrol, scancel and sbcast, which show or act on a job.
- `options`: finds and changes single options in these commands' arguments.
"""

from snakemake_gpu_executor.schedulers.slurm.inside import job_commands, srun, submitting
from snakemake_gpu_executor.schedulers.wrapped import Wrappers

WRAPPERS = Wrappers(
    {
        "srun": srun.srun,
        "squeue": job_commands.squeue,
        "sacct": job_commands.sacct,
        "sstat": job_commands.sstat,
        "scontrol": job_commands.scontrol,
        "scancel": job_commands.scancel,
        "sbcast": job_commands.sbcast,
        "sbatch": submitting.sbatch,
        "salloc": submitting.salloc,
    },
    srun.print_as_prolog,
)
