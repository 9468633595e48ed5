"""The life of jobs and allocations: events come in, and actions go out.

`Pool.handle(now, events)` is one *turn*. The pool reads no clock and does no I/O, so the same
turns always give the same actions. The controller feeds it in a real run, and so do the
simulator and the replay of a recording. What to request and where to start a job is the planner's
to decide. The pool knows the facts, asks the planner, and carries out its plan.

Terms
    queue           All allocations for one node set, and what we have learned about getting them.
    review          A call of the planner that also decides what to request and release. That is
                    slow, so most turns only ask which waiting jobs can start.
    inferred limit  A limit that the site does not publish, but that a refusal or a pending reason
                    has shown. Each expires, since it may owe more to the moment than to the site.
    release         Tell an allocation's agent to exit. To *cancel* is to have the scheduler end it.
    sharer          A job that may share a GPU: it asks for a fraction, a size or "auto".

Each piece of state has one module that writes it. Other modules read it, and call that module.
    jobs.py             `Job`: waits, starts, ends, and perhaps waits again.
    allocations.py      `Allocation`: is planned, submitted, runs and ends.
    queues.py           `QueueState`, with the `InferredLimits` of inferred_limits.py.
    dag.py              `DagNode`: the unfinished part of the DAG.
    sizing.py           The known cards, and the part of a GPU that each sharer gets.
    samples.py          What the jobs that share without a size have used.
    shortages.py        What jobs have lacked, and how much more they and their like get.
    runtimes.py         How long jobs have taken.
    resident_times.py   What a cold start costs each resident rule.
    speeds.py           How fast each rule is on each kind of card.
    health.py           The nodes and GPUs that seem broken.
    turn.py             The time, the turn's actions, and what is due.

These modules decide, and keep at most their own timers.
    pool.py             Hands each event to its module. Start reading here.
    retries.py          What follows the end of a job.
    open_places.py      Which of its places a job may still use.
    submitting.py       When to submit, and what follows a refusal.
    polling.py          When to ask the scheduler, and what follows a status.
    pending.py          What follows a pending reason.
    planning.py         When to ask the planner.
    lingering.py        Which idle allocations --gpu-linger keeps.
    adoption.py         How the allocations and jobs of an earlier Snakemake come in.

Invariants, which `Pool.validate` checks and the tests check after every turn
    A job is either in the waiting line of its class or in exactly one allocation, as its stage says.
    A node's free resources are its size less the shares of the jobs on it.
    Only an allocation whose agent has said hello holds jobs.
    At most one submission is unanswered.

Promises, which tests/unit/test_pool_promises.py checks under random faults
    Only an agent's report makes a job a success.
    A job starts again only after its earlier start is surely dead.
    No job fails for what may have been a passing fault of the scheduler.
    Every allocation ends.
"""
