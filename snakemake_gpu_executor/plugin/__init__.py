"""What Snakemake calls: the executor, its settings, and the way from Snakemake's jobs to the controller.

Terms:

- A *job* in this package is Snakemake's own object: a single job, or a group of them. The *members* of a group are
  its single jobs, and a single job is its own only member. The controller knows a job only as a `JobSpec`.
- A *local* job is one that Snakemake runs itself, on its own machine. The executor is never given one.
- A *session* is one Snakemake process's part of a run. A run that has been resumed has had several.
- A job's *identity*, *signature* and *fingerprint* are digests that are the same in every process. They tell which
  job it is, what it computes, and what its runtime depends on.
- A job is *concluded* once Snakemake has recorded its success. To *adopt* a job is to take it over from a dead
  session without starting it again.

Invariants:

- Every Snakemake start imports `executor`, whichever executor is chosen. That import loads nothing heavy, and changes
  nothing in Snakemake.
- The DAG has no lock, so it is read only on Snakemake's own thread.
- Snakemake's modules and private names are reached through `compat`.

Modules:

- `executor`: the executor class and the settings that Snakemake loads.
- `session`: sets a run up, and hands its jobs to the controller.
- `reporter`: takes the controller's results to Snakemake, and its messages to the user.
- `requests`: turns the resources of a job or group into a `Request`.
- `rule_checks`: reads a rule's text for what packing would change.
- `command`: builds the command line of the Snakemake that runs one job.
- `dag`: takes snapshots of the DAG for the planner.
- `fingerprints`: computes identities, signatures and fingerprints.
- `migration`: reads what a profile still holds for another executor.
- `resume`: `snakemake-gpu resume`.
- `precheck`: finds the jobs of the whole DAG that the site would refuse.
- `preview`: builds the DAG without running anything.
- `plan`, `submit`: `snakemake-gpu plan` and `snakemake-gpu submit`.
- `in_batch_job`: the Snakemake of a submitted run.
"""
