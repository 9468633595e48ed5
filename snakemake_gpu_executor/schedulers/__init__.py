"""The back ends: Slurm, LSF, and this machine.

A back end builds a scheduler's commands and reads their output. What to
request, and when, is decided elsewhere. Every scheduler's names, options and
error texts are in this package and nowhere else.

The parts of a back end
-----------------------
A back end's code runs in different processes, which is why it comes in parts:

`Backend` (backend.py)
    The descriptor, which is all that the rest of the plugin may know about a
    scheduler. It says whether the scheduler is here, and makes the `Scheduler`
    and the `Dialect`.
`Scheduler` (scheduler.py)
    The part where Snakemake runs, also called the client. It lists partitions,
    and submits, follows and cancels allocations.
`Host` (host.py)
    The part inside an allocation, for the agent and its steps. It says what
    was granted, and how to run a command on a part of that.

Two smaller parts serve the user's rules:

`Dialect` (resources/dialect.py)
    Reads the scheduler's own resources and raw options, such as `lsf_extra`.
`Wrappers` (wrapped.py)
    Answer a job that calls the scheduler's commands, such as `bjobs`, as if the
    job had its allocation to itself.

Adding a back end
-----------------
1. Write a package with the five parts. `lsf/` is the shorter example.
2. Add its `Backend` to `BACKENDS`, and its `Dialect` to `DIALECTS`, in
   registry.py.
3. Add its name to `CHOICES` in settings.py, and any flags of its own there.
4. Add a branch to `host_for` and to `wrappers_for` below.
5. List the variables that hold its job id in job_ids.py.
6. Add the package to the contract "A back end is reached through its
   descriptor" in pyproject.toml, and its client to `CLIENTS` in
   tests/end_to_end/test_clients.py.

Modules, besides those above
----------------------------
registry    The list of back ends, and the choice among them.
settings    The flags that name a back end, or that only one has.
commands    Runs a scheduler's commands, with a timeout.
bindings    Calls a scheduler's C binding, in a subprocess.
remembered  The spellings of a request that sites have accepted.
devices     The variables that show GPUs to a process, and limit their use.
job_ids     The id that a packed job has in place of its allocation's.
embedded    The `Scheduler` for an allocation that is already there.
local       The back end for this machine.

Every step, task and wrapper imports this module, so it imports a back end only
when asked for one.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from snakemake_gpu_executor.protocol.agent_config import AgentConfig
    from snakemake_gpu_executor.schedulers.host import Host
    from snakemake_gpu_executor.schedulers.wrapped import Wrappers


def wrappers_for(scheduler: str) -> "Wrappers":
    """Return the functions that answer a job's calls of this scheduler's commands."""
    if scheduler == "slurm":
        from snakemake_gpu_executor.schedulers.slurm import inside as slurm

        return slurm.WRAPPERS
    from snakemake_gpu_executor.schedulers.lsf import inside as lsf

    return lsf.WRAPPERS


def host_for(config: "AgentConfig") -> "Host":
    """Return the part of the configured back end that runs inside an allocation."""
    if config.backend == "slurm":
        from snakemake_gpu_executor.schedulers.slurm.host import SlurmHost

        return SlurmHost(config)
    if config.backend == "lsf":
        from snakemake_gpu_executor.schedulers.lsf.host import LsfHost

        return LsfHost(config)
    from snakemake_gpu_executor.schedulers.host import Host

    return Host(config)
