"""Slurm: allocations through sbatch or pyslurm, steps through srun."""
