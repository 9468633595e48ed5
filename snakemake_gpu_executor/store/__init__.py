"""What a run keeps on disk, and how commands and later runs read it. docs/contributing/formats.md describes the files.

Terms
    journal    A run's append-only file of entries. The controller writes an entry before it acts on it.
    record     What the journal says about a run, an allocation, a job or a start, once its entries are applied.
    start      One time that a job was placed in an allocation. A job that is run again has several.
    member     A digest of a rule and its wildcards, by which any Snakemake finds a job again. A group job has several.
    session    One process's turn at acting for a run. The run's first Snakemake is session 1.
    claim      The file by which a process begins a later session, to resume or cancel the run or use what lingers.
    holder     The process of the latest session.
    heartbeat  A file that grows for as long as its session is alive.
    lease      The holder's side of all this: it writes the heartbeat, and exits when a later session has begun.
    pid space  One boot of one kernel and one PID namespace. A process id means something only within its pid space.
    history    Runtimes, queue waits and GPU usage of earlier runs in a directory.
    baseline   The same jobs with one allocation each.

Invariants
    Only one process can create a session's claim, so a run has one holder.
    A holder counts as dead only if its process is known to be gone or its heartbeat has stopped.
    A damaged line of a journal costs only that line. Every start's allocation has a record, and a job that is starting
    or running has a start.

Modules
    journal     The types of entries, and their writer.
    records     The reader, which builds the records.
    totals      A run's counts of jobs and failures, and its GPU-hours.
    progress    How far each rule has come.
    batch_log   What has become of the batch jobs of a submitted run.
    liveness    Claims, and whether a holder is alive.
    lease       Taking and holding a run.
    invocation  How a run's Snakemake was started.
    archive     Packing a finished run's files, and opening a packed log.
    history     The history's file.
    baseline    The estimate of the baseline.
"""
