"""Decides which jobs to start, which allocations to request, and which to give back.

`plan.decide` turns a `Snapshot` of the pool into a `Plan`. docs/policy.md explains the reasoning.

Terms, beside those of `model`:

- A **job class** is all that the planner knows of a job. Jobs of one class are interchangeable.
- A job is **waiting** once Snakemake has handed it over, **withheld** while it is ready but not handed
  over, and **coming** until it is handed over.
- A **review** decides on requests and releases. It takes far longer than deciding on starts.
- An **order** is an allocation that the plan asks the pool to request.
- The **list scheduler** starts ready jobs in order of rank, each where it costs least.
- A **simulated allocation** is the list scheduler's view of a real or a proposed allocation.
  Its **intended jobs** are those that it was sized for and has not started yet.
- A **proposed allocation** exists only in a simulation, unless it becomes an order.
- An **allocation class** says how wide and how long proposed allocations are.
- A request's **bulk** is how many times longer it waits among other users than a request for one job.

The search for the cheapest plan has further terms:

- The **future** is the foreseeable jobs, with a few **samples** of how long each takes.
  Ready jobs beyond those are **out of sight**, and count only as an amount of work.
- A **play** simulates one sample to the end of the run. A **trial** plays all samples with one allocation class
  for each node set. The **plain** trial, with allocations one job wide and reused, is the plan to beat.
- A **room** is a simulated allocation, a **draft** a proposed one, and an **offer** an allocation class.
- A **story** is what becomes of one allocation in one play.
- A job that finds no free share **claims** space in a queued allocation, and is then **covered**.
- A draft is **due** if it should be requested now. The **lead** is how long before a job is ready to ask for it.
- **Haste** is the price on finishing later. A job's **worth** is its GPU equivalents.

Invariants:

- The planner changes nothing that it is given, reads no clock and does no I/O, except to run the solver.
- The same snapshot gives the same plan, so that a recording can be replayed. Samples are
  seeded, and the order of iteration and of ties is part of the result.
- Real starts and simulated ones are made by the same list scheduler.
- No order exceeds the user's caps.

Modules:

- `plan`: the entry points, `decide` and `forecast`.
- `snapshot`: the input and the output.
- `estimates`: runtimes and queue waits, as distributions.
- `list_scheduler`: which job starts where.
- `simulated_allocation`: simulated allocations, and which jobs an allocation may serve.
- `proposals`: proposed allocations and their classes.
- `caps`: the user's caps on what is held and queued.
- `cost`: the cost of a plan, and of one start.
- `future`, `claims`, `play`, `trial`, `choosing`: the search.
- `milp`: the integer program that mixes allocation classes.
- `fallback`: plans that need no estimate.
"""
