"""The types that all other packages share: requests, sites, jobs and allocations.

Terms:

- A **request** is what a rule declares for one job. It says nothing about a site.
- A **partition** is a Slurm partition or an LSF queue. Its nodes are grouped into **node types**.
- A **size** is a number of GPUs, CPUs and megabytes on one node. **Amounts** are the same three, over all nodes.
- A **node set** is the nodes that a job's allocations may get, with the options and limits that hold there.
- A **shape** is what a job takes of each of its nodes. A **candidate** is a node set with the job's shape there.
- A job's **places** are its candidates that are in use. The **first place** is the preferred one.
- An **allocation** is one job of the scheduler's, in which many of Snakemake's jobs may run.
- A **step** runs one job, or the jobs that share one GPU. Its **share** is the part of the allocation that it holds.
- A **seat** is the place of one job in a step whose GPU is shared.
- **Width** counts GPUs, or CPUs where there are no GPUs.
- A **price** says how many GPUs would be billed as much as some GPUs, CPUs and memory together.
- A **quantity** is a figure of a request that a retry may get more of: its memory, its time or its card.
- A **limit** is set by the site, and a **cap** by the user, as with --gpu-max-gpus.

Invariants: nothing here does I/O, reads a clock or imports another package of ours. Times are in seconds.

Modules:

- `request`, `quantities`: what one job needs. `usage`: what a rule's jobs were seen to use.
- `cluster`, `limits`, `billing`, `gpu_memory`: what a site has, what it allows, and what it charges.
- `speed`: how fast one kind of GPU is beside another.
- `shapes`: shapes, node sets, candidates, and the layout of a placed job.
- `scheduling`: what is asked of a scheduler, and what it answers.
- `job`, `allocation`: the state of jobs and allocations.
- `results`: how a start ended, and the terms for what follows.
- `ledger`: what is free in an allocation.
- `settings`, `config`: the flags as typed, and as the planner reads them.
- `units`, `errors`: notations, and the error that users see.
"""
