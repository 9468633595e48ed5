"""Fits a job's request to a cluster: where the job can run, and what it takes there.

`candidates.fit` is the entry. It takes three steps:

1. Fit the request to each partition that comes into question.
2. Choose the job's places among the partitions that hold it.
3. Turn each place into a `Candidate`, which is a node set and a shape.

Terms, beside those of `model`:

- A node is **eligible** if it has the job's features, generic resources and GPU model, and is not excluded.
- A node's **usable size** is the most that one allocation may take of it under the user's settings.
- A job is **sized** if its part of a GPU follows from GPU memory, as with gpus="20GB" or "auto".
- **Padding** is memory beyond what a job declares. With `exact_memory` there is none.

Invariants:

- Fitting is pure. It looks at what nodes have, and never at what is free on them.
- A job that no node can hold raises a `GpuError` that names the fix, so that it does not pend for ever.
- The site's limits steer the choice of a partition, but refuse no job. The user's caps do.
- Equal node sets are one object.

Modules:

- `candidates`: the entry.
- `partition_fit`, `choice`, `nodesets`: the three steps.
- `partitions`: the partitions, nodes and GPU models that a job may get.
- `shape`: a job's tasks, GPUs, CPUs and memory on nodes of one type.
- `gpu_memory`: the cards that are large enough for a sized job, and its part of one.
"""
