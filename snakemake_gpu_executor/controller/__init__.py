"""The threads and I/O around the pool, in Snakemake's process, and the recovery of runs whose Snakemake is gone.

The controller decides nothing about jobs or allocations. It turns what Snakemake, the scheduler
and the agents say into the pool's events, and carries out the pool's actions.

Terms
    run       All that belongs to one `snakemake --executor gpu`, with its resumes. It has one folder.
    session   One process's hold on a run. The first Snakemake is session 1, and each takeover is the next.
    owner     Whoever hands the jobs over and hears their results. In practice that is the plugin.
    manifest  What an allocation was requested as, kept in its folder for a later session.
    settled   A run is settled once it is known to have no allocation left.

A live run
    loop.py         The loop that feeds the pool. Start reading here.
    jobs.py         Carries out actions on jobs.
    allocations.py  Carries out actions on allocations.
    comments.py     Shows each allocation's jobs in the scheduler's queue.
    connection.py   The controller's end of one mailbox.
    submission.py   An allocation's name, folder, script and manifest.
    recording.py    Writes down the pool's turns, and replays them.
    run.py          What those share: the folder, the journal and the way to the owner.
    site.py         The back end, the settings for it, and where each request fits.
    threads.py      Keeps slow calls off the loop's thread.

A run whose Snakemake is gone
    recovery.py     Finds out what has happened since. `status`, `cancel`, `resume` and linger all begin here.
    takeover.py     Becomes the run's next session, for `resume`.
    adoption.py     Hands allocations to a new pool, after a takeover or from a run that lingers.
    cleanup.py      Ends allocations and waits for that, and tidies up after earlier runs.

A submitted run
    batch.py        Submits, finds and cancels the batch jobs in which its Snakemake runs.
    batch_job.py    The program in each of them.

Invariants
    The journal has each submission and each start before the scheduler or the agent hears of it.
    So after a crash, the journal names everything that may be running, and the mailboxes have the rest.
    Only the loop's thread touches the pool and the connections, once it has started.
    Only the process that holds the run's lease writes to its journal and its agents' mailboxes.
"""
