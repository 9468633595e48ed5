"""What runs inside an allocation.

Terms, in the order in which the processes start each other:

- The *agent* is what the allocation's script runs. It takes jobs from the mailbox and reports how they end.
- A *step* holds one share of the allocation's GPUs, CPUs and memory, and serves one job after another. Jobs that share
  a GPU run in one step side by side. A step is *retired* by closing its input, and *parked* to keep a suspect GPU.
- A *worker* is the process that a step runs. It imports Snakemake once.
- A *supervisor* is a fork of the worker for one job. It forks the job's own Snakemake, which runs the rule.
  It is *idle* while it keeps a resident process for the next job, and the worker *dismisses* it to make room.
- A *launch* is one call of `snakemake-gpu launch` by a rule's command. It starts the job's *tasks*, one for each rank.

Further terms:

- A *token* names a GPU as CUDA_VISIBLE_DEVICES does, by index or UUID.
- The *fence* is a file by which the run orders every job of an allocation killed, without the agent's help.
- *Scratch* is a temporary folder that a plain job would have to itself. A packed job gets a folder inside it.
- A *sweep* removes what a killed worker or supervisor has left on a node.
- An *exec session* is a command that `snakemake-gpu exec` runs beside a job.

Invariants:

- Only a supervisor's or task's own report means success. A launcher's exit code never does.
- A job is reported as ended only once its processes are gone, or killed and stuck in the kernel. Where that cannot be
  known, the agent says nothing, and the run waits for the allocation's end. Only an idle resident process may stay.
- A step's running jobs and idle resident processes together fit its GPUs and memory.
- No order runs twice, even if its message is repeated or the scheduler starts the allocation again.
- No step is started that would have to wait for another step's resources.
- A parent never blocks on writing to a child, so one stuck process stalls no other job.

Modules. Those marked with * also run as programs, so what they import adds to a start-up time.

- `__main__`*: the agent's start, and its handover to the next run.
- `agent`: the agent's loop. `connection`: its end of the mailbox.
- `assignment`: a job inside the agent, and the cause of its end. `steps`: starting, reusing and retiring steps.
- `start_failures`: when to give up on steps that do not start.
- `worker`*, `supervisor`, `interpreter`*: the processes from a step down to the job's Snakemake.
- `environment`: the variables of a job and its tasks. `scratch`*: their temporary folders.
- `cache`: the allocation's folder on each node. `compile_lock`: has sharers compile one at a time.
- `residence`: a supervisor's hold on a resident process.
- `wrappers`*: the programs on a job's PATH that stand for the scheduler's commands.
- `launch`*, `task`*: jobs of several tasks. `exec_session`*: a command beside a job.
- `gpu_share`: a job's part of a GPU, and the failures that sharing causes. `mps`*: NVIDIA's MPS.
- `memory`: a job's memory limit. `usage`: what it uses. `log_evidence`: what its logs show of a failure.
- `processes`: channels, signals and process trees.
- `sweeper`*: ends what a dead worker has left.
"""

# The variable that marks every process which one launch starts. Its value describes the launch.
LAUNCH = "SNAKEMAKE_GPU_LAUNCH"
