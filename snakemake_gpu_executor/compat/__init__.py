"""All code that imports Snakemake itself or knows its private names. A new Snakemake should need changes here alone.

Terms:

- A *private name* is any name of Snakemake's that its interface for executor plugins does not promise, with or without
  a leading underscore.
- A *hook* replaces an attribute of Snakemake's at run time, where Snakemake offers no callback.
- The *scheduler* in this package is Snakemake's `JobScheduler`, not Slurm or LSF.
- The *persistence* is Snakemake's store of locks and of metadata about outputs, in files or in a database.

Invariants:

- Everything works on each Snakemake from `required_names.OLDEST` to `NEWEST`.
- A private name that a run cannot do without is listed in `required_names`, which checks it before anything is
  submitted.
- No hook is set on import, or in a Snakemake for which another executor has been chosen.

Modules for the Snakemake that runs the workflow:

- `required_names`: checks that the private names exist.
- `internals`: reads the command line, the scheduler, jobs and files.
- `declarations`: reads a rule's resources as they were declared.
- `rule_text`: reads the code that a rule runs.
- `hooks`: the hooks of every run.
- `locks`: tells one run's lock from another's.
- `resume`: the hooks that make Snakemake go on with a dead run.

Modules for the Snakemake that runs one job:

- `in_job`: imports it once in a worker, and makes each job's copy keep to the job's share.
- `in_resident_job`: has it run a script in the resident process, and measure that.
"""
