"""What passes between processes and hosts: messages, the files that carry them, and the folders of those files.

Terms
    record        One typed value, written as one line of JSON.
    mailbox       An append-only file of messages for one direction, such as from the controller to an agent.
    torn line     The last line of a file, without its newline. Its writer is still busy or has died.
    hole          NUL bytes, which a network file system shows where a write has not arrived.
    stored file   A file that every later release must read. It carries a `format` of its own.
    private file  A file that only the release that wrote it reads. `versioned.PROTOCOL` covers all of these.

Invariants
    A file that grows is only appended to, and is opened anew for each read, which makes NFS fetch it again.
    A damaged line costs only that line.
    File names, the growth of heartbeat files, and the `Release`, `Fence` and `Superseded` lines are the same in every
    release, so that any release can tell whether a run is alive and can cancel it.

Modules
    messages      The types of all messages.
    jsonl         Encoding records, appending them to a file, and reading a growing file.
    versioned     Whole files with a version: checking that version, and writing the file atomically.
    agent_config  The settings that an allocation's processes read from agent.json.
    paths         The names of a run's files and folders.
    job_log       Telling a job's own output from Snakemake's lines around it.
    gpu_load      The files in which running jobs show their GPUs' load.
    variables     Digests of environment variables.
    visibility    Getting past the caches of network file systems.
"""
