"""Decides which jobs to start, which allocations to request, and which to give back.

`plan.decide` turns a `Snapshot` of the pool into a `Plan`. docs/contributing/planner.md has the cost and the rules.

Terms, beside those of `model`:

- A **job class** is all that the planner knows of a job. Jobs of one class are interchangeable.
- A job is **waiting** once Snakemake has handed it over, **withheld** while it is ready but not handed
  over, and **coming** until it is handed over.
- A **review** decides on requests and releases. It takes far longer than deciding on a start.
- A **proposal** is an allocation that might be requested, and an **order** one that the pool is told to request.
- A **host** is an allocation that may take a job. Its **intended jobs** are those that it was sized for
  and has not started yet. A **follower** is a job that may run in it after those.
- A job's **planned place** is where it should run. A **spare request** is its second one, in another place.
- A **round** is as many allocations as the limits let run at once.
- The **fee** is the cost of one allocation beside its bill, and **haste** the cost of waiting.
- The **lead** is how long before a job is ready its allocation is requested.

Invariants:

- The planner changes nothing that it is given, reads no clock and does no I/O, except to run the solver.
- The same snapshot gives the same plan, so that a recording can be replayed. Samples are
  seeded, and the order of iteration and of ties is part of the result.
- No order exceeds the user's caps.
- The runtimes of earlier runs have no say in an allocation's width.

Modules:

- `plan`: the entry point, and the steps of a review.
- `snapshot`: the input and the output.
- `estimates`: runtimes and queue waits, as distributions.
- `cost`: what each choice costs.
- `places`: where jobs with several places should run.
- `spares`: in which places each job has requests.
- `assignment`: the division of jobs among places, under limits, prices and speeds.
- `placement`: which job starts where.
- `warmth`: what resident processes are worth.
- `outlook`: when coming jobs should be ready.
- `requests`: how many allocations to order, and for how long.
- `grouping`: which jobs share a new allocation.
- `milp`: the integer programs for places and for widths.
- `proposals`: a new allocation's size, time and request.
- `simulation`: the rest of the run, for the width under a limit on allocations and for the forecast.
- `caps`: the user's caps on what is held and queued.
- `fallback`: plans that need no estimate.
"""
