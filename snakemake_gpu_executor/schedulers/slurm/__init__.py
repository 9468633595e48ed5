"""The Slurm back end: allocations are submitted with sbatch or pyslurm, and steps are started with srun.

Terms:

- GRES: a generic resource of a node, such as `gpu:a100:4`.
- TRES: any resource that Slurm counts, listed as in `cpu=64,gres/gpu=2,mem=250G`.
- Association: the accounting database's record of an account, or of a user in an account. Like a QOS, it holds limits.
- Submit filter: a site's own code, which may refuse or change any submission.
- Form: the options in which a site wants requests written, such as `--mem-per-cpu` in place of `--mem`.
- Spelling: a form, together with what follows from it for one request, such as the GPU model to name.
- Dry run: `sbatch --test-only`, which goes through the filter and the limits, and queues nothing.

Invariants:

- A filter may print anything, so its text is shown to the user, while the form is found by dry runs.
- An unknown state or an unanswered command never means that an allocation has ended.
- The commands that we run get none of the variables by which an enclosing Slurm job would change their request.
- Every step and task imports `host`, so `host` imports nothing that describes the site or submits allocations.

Modules that run beside Snakemake:

- `backend`: the descriptor, through which the rest of the plugin reaches this package.
- `dialect`: Slurm's resource names, and the options in `slurm_extra`.
- `cli`, `api`: submission, status and cancelling, through Slurm's commands and through pyslurm.
- `states`: what Slurm's states, pending reasons and refusals mean.
- `site`: partitions and nodes, from scontrol.
- `billing`: a partition's billing weights.
- `accounting`: accounts, QOS and limits, from sacctmgr.
- `negotiation`: the search for a form that the filter accepts.

Modules that run inside an allocation:

- `host`: what was granted, the command lines of steps, and Slurm's variables for a job.
- `inside`: the wrappers that make Slurm's commands answer for one packed job.

Modules for both:

- `spelling`: forms and spellings, and the sbatch options that they give.
- `text`: parsers for Slurm's notations, and the cleaning of its environment.
"""
