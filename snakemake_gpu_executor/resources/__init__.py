"""Reads a job's resources, however its rule spells them, into one frozen `Request`.

Terms
-----
resource        A key and value under a rule's `resources:`, such as `gpu=2`.
canonical name  The one name under which equivalent resources and options are
                filed. `gpu=2` and `slurm_extra="--gpus=2"` both become "gpus".
spelling        One value for a canonical name, still as text, with the words in
                which the user wrote it (`Spelling`).
default         A spelling that comes from --default-resources, not from the rule.
reader          A function that checks a spelling and converts it, such as `count`.
dialect         The resources and scheduler options that one back end understands.
                The dialects of the other back ends are "foreign".
alias           A resource name that workflows choose for themselves, such as `time`.
raw options     A scheduler's own options, in `slurm_extra`, `lsf_extra` or the
                submit command of a cluster-generic profile.

Invariants
----------
- An error about a value is a `GpuError` that quotes what the user wrote.
- A rule's own value beats a default. Two of the rule's values that disagree are an
  error, except that an alias gives way and a submit command wins.
- No command is run and no scheduler is asked. Whether a node can hold the request
  is for the package `fit` to say.
- A back end's names are in its `Dialect` subclass, under `schedulers/`.

One resource, from Snakefile to Request
---------------------------------------
Take a rule with `resources: gpu_signal="USR1@5"`.

1. `plugin/requests.py` passes the job's resources to `collect.collect`.
2. `collect` finds "gpu_signal" in the dialect's `spellings`, which include
   `dialect.COMMON_RESOURCES`. Under that canonical name it adds to a `Declared` the
   `Spelling(value="USR1@5", source="gpu_signal='USR1@5'", default=False)`.
3. `parse.request_from` calls `declared.get("gpu_signal", _read_signal)`. `get` drops
   defaults if the rule has a value, applies the reader to each spelling, and
   checks that the results agree.
4. The result is `Request(warning=("SIGUSR1", 300.0))`. The controller copies that
   field into the `RunJob` message, and the agent sends the signal.

Adding a resource
-----------------
1. Add its name to `_COMMON_NAMES` in `dialect.py` or, if only one scheduler has
   it, to the `spellings` of that back end's dialect. `collect` skips other names.
2. Add a hashable field with a default to `Request` in `model/request.py`. If jobs
   must agree on the value to share an allocation, add it to `SubmitOptions` instead.
3. Fill the field with `declared.get(name, reader)`, in `request_from` or
   `_read_submit_options` of `parse.py`. `declared.py` has the usual readers.
4. Use the field. If the node needs it, add it to `RunJob` too, fill it in
   `controller/jobs.py`, and raise `PROTOCOL`. `agent/supervisor.py` applies it to the
   job's process. The scheduler starts a job's tasks, so they inherit nothing: for
   them, pass it on in `JobShare` and apply it in `agent/task.py`.
5. A group job takes the value of one of its members. If that is wrong, combine the
   members' values in `_of_group` of `plugin/requests.py`. Members with several tasks
   must agree on every field that `_check_same_tasks` there does not leave out, and
   Snakemake itself refuses a group whose members differ in a value that is a string.
   `tests/end_to_end/test_snakemake_features.py` has a test of a group to copy.
6. Add a row to the table in `docs/resources.md`. `tests/unit/test_docs.py` fails
   until the manual has the name between backquotes.
7. Add a good and a bad value to `tests/unit/test_resources.py`.

A second name for an existing resource needs only an entry in `COMMON_RESOURCES`, as "gpu"
has, and a row in `docs/migrating.md`.

Modules
-------
dialect         The names that every back end knows, and the base class `Dialect`.
declared        `Spelling`, `Declared` and the readers.
collect         First stage: resources and submit command to a `Declared`.
parse           Second stage: a `Declared` to a `Request`.
raw_options     Helpers for reading `gres` and raw options.
other_names     Aliases, and suggestions for resources that are not read.
submit_command  Finds the call of sbatch or bsub in a shell command.
"""
