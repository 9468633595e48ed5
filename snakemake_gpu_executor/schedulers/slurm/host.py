"""Slurm inside an allocation: what was granted, srun command lines that take exactly a share, and a job's variables.

Every step and task imports this module, so its imports stay light.
"""

import contextlib
import itertools
import math
import os
import re
import shutil
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from snakemake_gpu_executor.model import units
from snakemake_gpu_executor.model.cluster import Size
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.scheduling import Grant, GrantedNode
from snakemake_gpu_executor.model.shapes import Layout, Part
from snakemake_gpu_executor.protocol.agent_config import AgentConfig
from snakemake_gpu_executor.protocol.messages import Dependent
from snakemake_gpu_executor.schedulers import devices
from snakemake_gpu_executor.schedulers.commands import TIMEOUT, Commands, Unavailable
from snakemake_gpu_executor.schedulers.host import ANSWER_TIMEOUT, Host
from snakemake_gpu_executor.schedulers.slurm import text
from snakemake_gpu_executor.schedulers.slurm.inside import submitting
from snakemake_gpu_executor.schedulers.slurm.spelling import SlurmSpelling, gpu_amount

# To Lightning this job name means that Slurm's tasks are not its ranks, and that it must not requeue the job.
_INTERACTIVE_JOB_NAME = "interactive"
# srun reads this variable as the option --oom-kill-step.
_OOM_KILL_STEP = "SLURM_OOM_KILL_STEP"
# Steps keep these variables, which say whose job it is and where, and change nothing that a step gets.
_DESCRIPTIVE_VARIABLES = (
    "SLURM_JOB_ID", "SLURM_JOBID", "SLURM_CLUSTER_NAME", "SLURM_SUBMIT_DIR", "SLURM_SUBMIT_HOST", "SLURM_JOB_ACCOUNT",
    "SLURM_JOB_PARTITION", "SLURM_JOB_QOS", "SLURM_JOB_RESERVATION", "SLURM_JOB_USER", "SLURM_JOB_UID", "SLURM_JOB_GID",
    "SLURM_JOB_START_TIME", "SLURM_JOB_END_TIME", "SLURM_TMPDIR", "SLURM_JOB_SLUID", "SLURM_JOB_EXCLUSIVE",
    "SLURM_JOB_OVERSUBSCRIBE",
)  # fmt: skip


class SlurmHost(Host):
    """Starts steps with srun, written in the same form as the allocation's own request."""

    limits_steps = True
    launchers = ("srun",)

    def __init__(self, config: AgentConfig) -> None:
        super().__init__(config)
        self._spelling = SlurmSpelling.from_text(config.backend_settings)
        self._form = self._spelling.form
        self.max_steps = float(config.backend_settings.get("max_steps", math.inf))

    # The allocation

    def granted(self) -> tuple[Grant, dict[str, list[str]] | None]:
        grant = self._read_grant()
        min_size = Size()
        # Memory for each CPU is rounded, and the site's default is not ours to divide. Shares are of what was asked.
        if self.config.size and self._form.memory != "mem":
            min_size = Size(mem_mb=self.config.size.mem_mb)
        if self._form.gpus != "none":
            return _with_min_size(grant, min_size, default_model=None), None
        # Slurm does not count the GPUs, so the agent splits them.
        tokens = self._uncounted_gpus()
        grant = _with_min_size(grant, min_size._replace(gpus=len(tokens)), default_model=self.config.gpu_model)
        return grant, {node.name: tokens for node in grant.nodes}

    def _read_grant(self) -> Grant:
        if self.config.backend_settings.get("nodes") != "hidden":
            return parse_grant(os.environ["SLURM_JOB_ID"], self._show_job("-dd"))
        # Where nodes are hidden, `scontrol -dd` counts cores for CPUs, and in 22.05 it crashes.
        requested = self.config.size or Size()
        if self._form.gpus == "none":
            requested = requested._replace(gpus=0)
        return _grant_from_variables(os.environ, self._show_job(), requested, self.config.gpu_model)

    def _uncounted_gpus(self) -> list[str]:
        """Return this node's GPUs, which the other nodes are taken to have too."""
        size = self.config.size
        count = size.gpus if size else int(self.config.backend_settings.get("gpus_per_node", 0))
        if not count:
            return []
        found = devices.visible(os.environ) or list(devices.detect())
        if found or shutil.which("nvidia-smi"):
            return found[:count]
        # There is no tool to look with, so the setting is believed.
        return [str(index) for index in range(count)]

    def is_ending(self) -> bool:
        try:
            job = text.fields(self._show_job())
        except Unavailable:
            return False
        # A preempted job keeps running through its grace time.
        return job.get("PreemptTime", "None") != "None" or job["JobState"] != "RUNNING"

    def scheduler_answers(self) -> bool:
        try:
            self._show_job(timeout=ANSWER_TIMEOUT)
        except Unavailable:
            return False
        return True

    def _show_job(self, *options: str, timeout: float = TIMEOUT) -> str:
        argv = ["scontrol", *options, "show", "job", os.environ["SLURM_JOB_ID"]]
        shown = Commands(timeout).run(argv, self.step_environment(os.environ)).checked()
        if "JobState=" not in shown:
            raise Unavailable(f"scontrol did not show the job: {shown.strip() or 'it answered with nothing'}")
        return shown

    def settle_dependents(self, dependents: Sequence[Dependent], own_id: str, has_succeeded: bool) -> None:
        for dependent in dependents:
            remaining = submitting.remaining(dependent.dependency, own_id, has_succeeded)
            if remaining is None:
                argv = ["scancel", dependent.job_id]
            else:
                argv = ["scontrol", "update", f"JobId={dependent.job_id}", f"Dependency={remaining}"]
            # If the command fails, the dependent job waits for the allocation's end.
            with contextlib.suppress(GpuError):
                Commands().run(argv, self.step_environment(os.environ))

    # Starting steps

    def step_command(self, part: Part, name: str, overlap: bool) -> list[str]:
        options = self._share_options([replace(part, tasks=1)], cpus_per_task=part.cpus, overlap=overlap)
        return ["srun", f"--job-name={name}", "--mpi=none", *options]

    def launcher_command(self, part: Part, name: str) -> list[str]:
        """Return what to put before a launcher's worker: nothing, if it runs on this node and there are no cgroups.

        Without cgroups a step confines nothing, and preemption's TERM would reach srun in it, which kills its tasks.
        """
        is_this_node = part.node == os.environ.get("SLURMD_NODENAME")
        has_cgroups = self.owns_cgroup(Path("/proc/self/cgroup").read_text())
        if is_this_node and not has_cgroups:
            return []
        return super().launcher_command(part, name)

    def task_commands(self, layout: Layout, command: list[str]) -> list[list[str]]:
        """Return one srun for all tasks.

        If nodes get different parts, the step is heterogeneous, with a component for each run of equal parts.
        """
        argv = ["srun", "--kill-on-bad-exit=1"]
        groups = itertools.groupby(layout.parts, key=lambda part: (part.size, part.tasks))
        for index, (_, parts) in enumerate(groups):
            if index > 0:
                argv.append(":")
            argv.append("--job-name=tasks")
            argv += self._share_options(list(parts), layout.cpus_per_task)
            argv += command
        return [argv]

    def commands_for_each_node(self, parts: Sequence[Part], name: str, command: list[str]) -> list[list[str]]:
        """Return one srun for all the nodes, since a site may limit the number of steps."""
        options = [
            f"--nodes={len(parts)}",
            f"--ntasks={len(parts)}",
            f"--nodelist={','.join(part.node for part in parts)}",
            "--ntasks-per-node=1",
        ]
        return [self._auxiliary_step(name) + options + command]

    def _auxiliary_step(self, name: str) -> list[str]:
        """Return the start of an srun command whose step holds nothing, and so waits for no other."""
        return ["srun", "--overlap", "--mpi=none", f"--job-name={name}", *self._gres_options(gpus=0)]

    def _share_options(self, parts: Sequence[Part], cpus_per_task: int, overlap: bool = False) -> list[str]:
        """Return srun's options for a step that takes exactly these parts, which must be equal."""
        first = parts[0]
        options = ["--exact"]
        if overlap:
            options.append("--overlap")
        options.append(f"--nodes={len(parts)}")
        options.append(f"--ntasks={sum(part.tasks for part in parts)}")
        if len(parts) > 1:
            options.append(f"--ntasks-per-node={first.tasks}")
        options.append(f"--nodelist={','.join(part.node for part in parts)}")
        options.append(f"--cpus-per-task={cpus_per_task}")
        megabytes = self._memory_option_value(first, cpus=first.tasks * cpus_per_task)
        if megabytes > 0:
            options.append(f"--{self._form.memory}={megabytes}M")
        if overlap:
            # An overlapping step would take the lowest-numbered GPUs, whoever holds them.
            return options + self._gres_options(gpus=0)
        return options + self._gres_options(first.gpus, nodes=len(parts), other_gres=self.config.other_gres)

    def _gres_options(self, gpus: int, nodes: int = 1, other_gres: Sequence[str] = ()) -> list[str]:
        """Return the options for that many GPUs on each node, since Slurm would split a total greedily.

        A step that names no GPUs would take them all, so a step without any says so.
        """
        model = None
        # A step may name a model only if its allocation does.
        if gpus and self._form.model == "always":
            model = self._spelling.model or self.config.gpu_model
        amount = gpu_amount(model, gpus)

        if self._form.gpus == "gres":
            gres = list(other_gres)
            if gpus:
                gres.insert(0, f"gpu:{amount}")
            return [f"--gres={','.join(gres) or 'none'}"]
        options = []
        if self._form.gpus == "gpus":
            option = "--gpus-per-node" if nodes > 1 and gpus else "--gpus"
            options.append(f"{option}={amount}")
        if other_gres:
            options.append(f"--gres={','.join(other_gres)}")
        return options

    def _memory_option_value(self, part: Part, cpus: int) -> int:
        """Return the megabytes for the site's memory option, --mem or --mem-per-cpu, or 0 to leave it out."""
        if self._form.memory == "none" or not part.mem_mb:
            return 0
        if self._form.memory == "mem":
            return part.mem_mb
        # The allocation's memory for each CPU was rounded down, and each step bears its part of that loss.
        requested = self.config.size
        lost_fraction = 0.0
        if requested and requested.mem_mb:
            lost_fraction = (requested.mem_mb % requested.cpus) / requested.mem_mb
        mb_per_cpu = part.mem_mb * (1 - lost_fraction) / cpus
        # The small addend keeps a floating-point error from costing a whole megabyte.
        return max(int(mb_per_cpu + 1e-6), 1)

    # Steps that fail to start

    def is_transient(self, words: str) -> bool:
        return bool(text.UNREACHABLE.search(words))

    def says_out_of_memory(self, words: str) -> bool:
        return bool(re.search("oom.kill event|Out Of Memory", words))

    def is_out_of_steps(self, words: str | None = None) -> bool:
        if words is None:
            argv = [*self._auxiliary_step("count"), "--nodes=1", "--ntasks=1", "true"]
            try:
                words = Commands().run(argv, self.step_environment(os.environ)).err
            except Unavailable:
                return False
        return "Step limit reached" in words

    # Inside a step

    def step_id(self) -> str:
        return f"{os.environ['SLURM_JOB_ID']}.{os.environ.get('SLURM_STEP_ID', 'batch')}"

    def owns_cgroup(self, name: str) -> bool:
        return bool(re.search(r"/step_\w+", name))

    def node_wide(self, tokens: Sequence[str]) -> list[str]:
        """Return the node's own ids for the GPUs. Where devices are confined, every step counts its GPUs from 0."""
        in_step = devices.visible(os.environ) or []
        on_node = devices.split(os.environ.get("SLURM_STEP_GPUS", ""))
        return devices.translate(tokens, in_step, on_node)

    def rank(self, layout: Layout) -> int:
        """Return this task's rank in the layout.

        Slurm orders a step's nodes its own way, but rank 0 must be where MASTER_ADDR points.
        """
        places = [(part.node, local_rank) for part, local_rank in layout.ranks()]
        return places.index((os.environ["SLURMD_NODENAME"], int(os.environ["SLURM_LOCALID"])))

    # Environments

    def step_environment(self, environ: Mapping[str, str]) -> dict[str, str]:
        keep: tuple[str, ...] = _DESCRIPTIVE_VARIABLES
        if self._form.memory == "none":
            # Where no memory may be asked for, a step gets the site's default for its CPUs, as a plain job would.
            keep += ("SLURM_MEM_PER_CPU",)
        kept = text.without_slurm(environ, keep=keep)
        # With a token, Slurm's commands use no other authentication, and slurmd does not accept it.
        kept.pop("SLURM_JWT", None)
        # Under OOMKillStep the kernel would kill the supervisor and the neighbours along with a job that is over its
        # memory. Releases before 24.11 lack that option, and ignore the variable.
        kept[_OOM_KILL_STEP] = "0"
        return kept

    def submission_environment(self, environ: Mapping[str, str]) -> dict[str, str]:
        sbatch_defaults = tuple(name for name in environ if name.startswith("SBATCH_"))
        return text.without_slurm(environ, keep=sbatch_defaults)

    def site_variables(self) -> dict[str, str]:
        launcher = [*self._auxiliary_step("site"), "--nodes=1", "--ntasks=1"]
        return self._added_by(launcher, lambda name: name == "SLURM_CONF")

    def job_environment(self, layout: Layout, mem_mb: int, scratch: Path) -> dict[str, str]:
        if layout.launched:
            return self._launcher_environment(layout, scratch) | _job_variables(layout)
        return _single_task_environment(mem_mb) | _job_variables(layout)

    def task_environment(self, layout: Layout, rank: int) -> dict[str, str]:
        return dict(os.environ) | _job_variables(layout) | _task_variables(layout, rank)

    def _launcher_environment(self, layout: Layout, scratch: Path) -> dict[str, str]:
        """Return an environment in which a plain `srun -n N program` keeps to the job's share."""
        # The host file has a line for each task, in the order of their ranks.
        hostfile = scratch / ".hosts"
        hostfile.write_text("".join(f"{part.node}\n" for part, _ in layout.ranks()))
        environ = self.step_environment(os.environ) | {
            "SLURM_JOB_NAME": "tasks",
            "SLURM_EXACT": "1",
            "SLURM_HOSTFILE": str(hostfile),
            "SLURM_DISTRIBUTION": "arbitrary",
            # Slurm 22.05 reads this variable. Later releases read the job's SLURM_CPUS_PER_TASK.
            "SRUN_CPUS_PER_TASK": str(layout.cpus_per_task),
            # Otherwise Open MPI's mpirun would start this node's ranks itself, where there is no GPU.
            "OMPI_MCA_ras_base_launch_orted_on_hn": "1",
            "PRTE_MCA_ras_base_launch_orted_on_hn": "1",
        }
        # The rule's own srun starts no process of ours, so the site's choice holds for it.
        del environ[_OOM_KILL_STEP]

        # srun takes the same on every node, so the smallest part, which is the last, sets the amounts.
        smallest = layout.parts[-1]
        if megabytes := self._memory_option_value(smallest, cpus=smallest.tasks * layout.cpus_per_task):
            variable = "SLURM_MEM_PER_NODE" if self._form.memory == "mem" else "SLURM_MEM_PER_CPU"
            environ[variable] = str(megabytes)
        if self._form.gpus == "none":
            return environ
        if layout.gpus_per_task:
            environ["SLURM_GPUS_PER_TASK"] = str(layout.gpus_per_task)
        elif not smallest.gpus:
            environ["SLURM_GRES"] = "none"
        elif self._form.gpus == "gpus":
            environ["SLURM_GPUS_PER_NODE"] = str(smallest.gpus)
        else:
            environ["SLURM_GRES"] = f"gpu:{smallest.gpus}"
        return environ


# What was granted


def parse_grant(job_id: str, shown: str) -> Grant:
    """Parse the output of `scontrol -dd show job`, which has a line for each group of equal nodes, such as:

    Nodes=n[1-2] CPU_IDs=0-1 Mem=2000 GRES=gpu:a100:2(IDX:0-1)
    """
    nodes = []
    for line in shown.splitlines():
        if not line.lstrip().startswith("Nodes="):
            continue
        group = text.fields(line)
        gpus = text.gpus(group.get("GRES", ""))
        size = Size(
            gpus=sum(count for _, count in gpus),
            cpus=text.range_size(group["CPU_IDs"]),
            mem_mb=int(group["Mem"]),
        )
        models = [model for model, _ in gpus]
        model = models[0] if len(models) == 1 else None
        nodes += [GrantedNode(name, size, model or None) for name in units.expand_hostlist(group["Nodes"])]
    return Grant(job_id, tuple(nodes), _seconds_left(shown))


def _grant_from_variables(environ: Mapping[str, str], shown: str, requested: Size, model: str | None) -> Grant:
    """Work out the grant from the batch script's variables, and from the request where they say nothing.

    `shown` is the output of `scontrol show job`. `requested` is empty for an allocation that we did not submit.
    """
    gpus = requested.gpus
    if requested == Size():
        gpus = int(environ.get("SLURM_GPUS_ON_NODE", 0))
    mb_per_node = int(environ.get("SLURM_MEM_PER_NODE", 0))
    mb_per_cpu = int(environ.get("SLURM_MEM_PER_CPU", 0))
    names = units.expand_hostlist(environ["SLURM_JOB_NODELIST"])
    cpu_counts = _expand_counts(environ["SLURM_JOB_CPUS_PER_NODE"])
    nodes = []
    for name, cpus in zip(names, cpu_counts, strict=True):
        mem_mb = mb_per_node or mb_per_cpu * cpus or requested.mem_mb
        nodes.append(GrantedNode(name, Size(gpus, cpus, mem_mb), model))
    return Grant(environ["SLURM_JOB_ID"], tuple(nodes), _seconds_left(shown))


def _with_min_size(grant: Grant, min_size: Size, default_model: str | None) -> Grant:
    nodes = tuple(
        GrantedNode(node.name, node.size.at_least(min_size), node.gpu_model or default_model) for node in grant.nodes
    )
    return replace(grant, nodes=nodes)


def _seconds_left(shown: str) -> float:
    job = text.fields(shown)
    # scontrol counts by this node's clock, and prints INVALID if that lags behind the clock of slurmctld.
    elapsed = 0 if job["RunTime"] == "INVALID" else units.clock_seconds(job["RunTime"])
    return units.clock_seconds(job["TimeLimit"]) - elapsed


# Slurm's variables, as a plain job of the same shape would have them


def _single_task_environment(mem_mb: int) -> dict[str, str]:
    """Return this step's environment, in which the step's memory and GPUs are given as the job's."""
    environ = dict(os.environ)
    # Open MPI 4 takes a step's id to mean that srun has started it, and aborts if it then finds no PMI.
    environ.pop("SLURM_STEP_ID", None)
    environ.pop("SLURM_STEPID", None)
    if mem_mb and "SLURM_MEM_PER_CPU" not in environ:
        environ["SLURM_MEM_PER_NODE"] = str(mem_mb)
    if gpus := environ.get("SLURM_STEP_GPUS"):
        count = str(len(devices.split(gpus)))
        environ["SLURM_JOB_GPUS"] = gpus
        environ["SLURM_GPUS"] = count
        environ["SLURM_GPUS_PER_NODE"] = count
    environ["SLURM_JOB_NAME"] = _INTERACTIVE_JOB_NAME
    return environ


def _job_variables(layout: Layout) -> dict[str, str]:
    """Return the variables that describe the job's nodes and tasks, as its batch script would see them."""
    first = layout.parts[0]
    node_list = ",".join(layout.nodes)
    tasks = [part.tasks for part in layout.parts]
    values = {
        "SLURM_JOB_NODELIST": node_list,
        "SLURM_NODELIST": node_list,
        "SLURM_JOB_NUM_NODES": len(layout.parts),
        "SLURM_NNODES": len(layout.parts),
        "SLURM_NTASKS": sum(tasks),
        "SLURM_NPROCS": sum(tasks),
        "SLURM_NODEID": 0,
        "SLURM_PROCID": 0,
        "SLURM_LOCALID": 0,
        "SLURMD_NODENAME": first.node,
        "SLURM_TASKS_PER_NODE": _compress_counts(tasks),
        "SLURM_CPUS_PER_TASK": layout.cpus_per_task,
        "SLURM_CPUS_ON_NODE": first.tasks * layout.cpus_per_task,
        "SLURM_JOB_CPUS_PER_NODE": _compress_counts(count * layout.cpus_per_task for count in tasks),
    }
    if len(set(tasks)) == 1:
        values["SLURM_NTASKS_PER_NODE"] = first.tasks
    if first.gpus:
        values["SLURM_GPUS_ON_NODE"] = first.gpus
    return {name: str(value) for name, value in values.items()}


def _task_variables(layout: Layout, rank: int) -> dict[str, str]:
    """Return the variables in which one task differs from its job.

    Slurm numbers a step's tasks its own way, and a framework that reads both its numbers and ours must find them equal.
    """
    part, local_rank = layout.ranks()[rank]
    values = {
        "SLURM_JOB_NAME": _INTERACTIVE_JOB_NAME,
        "SLURM_PROCID": rank,
        "SLURM_LOCALID": local_rank,
        "SLURM_NODEID": layout.parts.index(part),
        "SLURMD_NODENAME": part.node,
        "SLURM_CPUS_ON_NODE": part.tasks * layout.cpus_per_task,
    }
    if part.gpus:
        values["SLURM_GPUS_ON_NODE"] = part.gpus
    return {name: str(value) for name, value in values.items()}


def _compress_counts(counts: Iterable[int]) -> str:
    """Write a count for each node as Slurm does: 4, 4 and 3 become `4(x2),3`."""
    entries = []
    for count, equal in itertools.groupby(counts):
        repeats = len(list(equal))
        entries.append(f"{count}(x{repeats})" if repeats > 1 else str(count))
    return ",".join(entries)


def _expand_counts(compressed: str) -> list[int]:
    """Read what `_compress_counts` writes."""
    counts = []
    for count, repeats in re.findall(r"(\d+)(?:\(x(\d+)\))?", compressed):
        counts += [int(count)] * int(repeats or 1)
    return counts
