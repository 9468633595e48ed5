"""Inside a Slurm allocation: what was granted, and srun command lines that take exactly a share."""

import contextlib
import itertools
import math
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from snakemake_gpu_executor.model.cluster import Size
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.layout import Layout, Part
from snakemake_gpu_executor.model.scheduling import Grant, GrantedNode
from snakemake_gpu_executor.protocol.agent_config import AgentConfig
from snakemake_gpu_executor.protocol.messages import Dependent
from snakemake_gpu_executor.schedulers import devices
from snakemake_gpu_executor.schedulers.commands import Commands, Unavailable
from snakemake_gpu_executor.schedulers.host import Host
from snakemake_gpu_executor.schedulers.slurm import environment, text
from snakemake_gpu_executor.schedulers.slurm.grant import from_variables, parse_grant
from snakemake_gpu_executor.schedulers.slurm.inside import submitting
from snakemake_gpu_executor.schedulers.slurm.spelling import Spelling, typed


class SlurmHost(Host):
    limits_steps = True
    launchers = ("srun",)

    def __init__(self, config: AgentConfig) -> None:
        super().__init__(config)
        self._spelling = Spelling.read(config.backend_settings)
        self._form = self._spelling.form
        self.max_steps = float(config.backend_settings.get("most_steps", math.inf))

    def granted(self) -> tuple[Grant, dict[str, list[str]] | None]:
        asked = self.config.size
        if self.config.backend_settings.get("nodes") == "hidden":
            counted = asked._replace(gpus=0) if asked and self._form.gpus == "none" else asked
            grant = from_variables(os.environ, self._show_job(), counted or Size(), self.config.gpu_model)
        else:
            grant = parse_grant(os.environ["SLURM_JOB_ID"], self._show_job("-dd"))
        tokens = self._uncounted_gpus() if self._form.gpus == "none" else None
        # Memory for each CPU is rounded, and the site's default is not ours to divide. Shares are of what was asked.
        least = Size(len(tokens or ()), 0, asked.mem_mb if asked and self._form.memory != "mem" else 0)
        model = None if tokens is None else self.config.gpu_model
        nodes = tuple(GrantedNode(n.name, n.size.at_least(least), n.gpu_model or model) for n in grant.nodes)
        return replace(grant, nodes=nodes), None if tokens is None else {node.name: tokens for node in nodes}

    def _uncounted_gpus(self) -> list[str]:
        """This node's, which the others are taken to have too. With no tool to look, the setting is believed."""
        count = self.config.size.gpus if self.config.size else int(self.config.backend_settings.get("gpus_per_node", 0))
        found = devices.visible(os.environ) or list(devices.detect()) if count else []
        return found[:count] if found or shutil.which("nvidia-smi") else [str(index) for index in range(count)]

    def is_out_of_steps(self, words: str | None = None) -> bool:
        if words is None:
            trial = [*self._idle_step("count"), "--nodes=1", "--ntasks=1", "true"]
            with contextlib.suppress(Unavailable):
                words = Commands().run(trial, self.step_environment(os.environ)).err
        return "Step limit reached" in (words or "")

    def is_ending(self) -> bool:
        try:
            job = text.fields(self._show_job())
        except Unavailable:
            return False
        return job.get("PreemptTime", "None") != "None" or job["JobState"] != "RUNNING"

    def _show_job(self, *options: str) -> str:
        argv = ["scontrol", *options, "show", "job", os.environ["SLURM_JOB_ID"]]
        shown = Commands().run(argv, self.step_environment(os.environ)).checked()
        if "JobState=" not in shown:
            raise Unavailable(f"scontrol did not show the job: {shown.strip() or 'it answered with nothing'}")
        return shown

    def step_environment(self, environ: Mapping[str, str]) -> dict[str, str]:
        # Where no memory may be asked for, a step gets the site's default for its CPUs, as a plain job would.
        inherited = ["SLURM_MEM_PER_CPU"] * (self._form.memory == "none")
        return text.without_slurm(environ, keep=(*environment.DESCRIPTIVE, *inherited))

    def submission_environment(self, environ: Mapping[str, str]) -> dict[str, str]:
        return text.without_slurm(environ, keep=tuple(name for name in environ if name.startswith("SBATCH_")))

    def site_variables(self) -> dict[str, str]:
        return self._added_by([*self._idle_step("site"), "--nodes=1", "--ntasks=1"], lambda name: name == "SLURM_CONF")

    def settle_dependents(self, dependents: Sequence[Dependent], own_id: str, has_succeeded: bool) -> None:
        for dependent in dependents:
            left = submitting.remaining(dependent.dependency, own_id, has_succeeded)
            update = ["scontrol", "update", f"JobId={dependent.job_id}", f"Dependency={left}"]
            with contextlib.suppress(GpuError):  # It then waits for the allocation's end.
                Commands().run(
                    ["scancel", dependent.job_id] if left is None else update, self.step_environment(os.environ)
                )

    def commands_for_each_node(self, parts: Sequence[Part], name: str, command: list[str]) -> list[list[str]]:
        """One step does for all, since a site may limit their number."""
        nodes = [f"--nodes={len(parts)}", f"--ntasks={len(parts)}", f"--nodelist={','.join(p.node for p in parts)}"]
        return [[*self._idle_step(name), *nodes, "--ntasks-per-node=1", *command]]

    def _idle_step(self, name: str) -> list[str]:
        return ["srun", "--overlap", "--mpi=none", f"--job-name={name}", *self._gpu_options(0)]

    def owns_cgroup(self, name: str) -> bool:
        return bool(re.search(r"/step_\w+", name))

    def launcher_command(self, part: Part, name: str) -> list[str]:
        """Without cgroups a step confines nothing, and preemption's TERM reaches srun in it, which kills its tasks."""
        is_here, cgroups = part.node == os.environ.get("SLURMD_NODENAME"), Path("/proc/self/cgroup").read_text()
        return [] if is_here and not self.owns_cgroup(cgroups) else super().launcher_command(part, name)

    def step_command(self, part: Part, name: str, overlap: bool) -> list[str]:
        placed = self._placed([replace(part, tasks=1)], part.cpus, overlap)
        return ["srun", f"--job-name={name}", "--mpi=none", *placed]

    def _placed(self, parts: Sequence[Part], cpus_per_task: int, overlap: bool = False) -> list[str]:
        """Options for like parts. GPUs are counted for each node, since a total would be split greedily."""
        first, tasks = parts[0], sum(part.tasks for part in parts)
        gpus = self._gpu_options(0) if overlap else self._gpu_options(first.gpus, len(parts), self.config.other_gres)
        memory = self._memory(first, first.tasks * cpus_per_task)
        return [
            "--exact",
            *["--overlap"] * overlap,
            f"--nodes={len(parts)}",
            f"--ntasks={tasks}",
            *[f"--ntasks-per-node={first.tasks}"] * (len(parts) > 1),
            f"--nodelist={','.join(part.node for part in parts)}",
            f"--cpus-per-task={cpus_per_task}",
            *[f"--{self._form.memory}={memory}M"] * (memory > 0),
            *gpus,
        ]

    def _gpu_options(self, count: int, nodes: int = 1, others: Sequence[str] = ()) -> list[str]:
        """A step that names no GPUs would take them all. One that names a model needs an allocation that does."""
        model = (self._spelling.model or self.config.gpu_model) if self._form.model == "always" and count else None
        if self._form.gpus == "gres":
            return [f"--gres={','.join([f'gpu:{typed(model, count)}'] * (count > 0) + list(others)) or 'none'}"]
        option = "--gpus-per-node" if nodes > 1 and count else "--gpus"
        gres = [f"--gres={','.join(others)}"] * bool(others)
        return [f"{option}={typed(model, count)}"] * (self._form.gpus == "gpus") + gres

    def _memory(self, part: Part, cpus: int) -> int:
        """The number for the site's option, or 0 for none."""
        if self._form.memory != "mem-per-cpu" or not part.mem_mb:
            return part.mem_mb * (self._form.memory == "mem")
        asked = self.config.size
        # The steps bear what the allocation has lost to rounding.
        lost = asked.mem_mb % asked.cpus / asked.mem_mb if asked and asked.mem_mb else 0
        return max(int(part.mem_mb * (1 - lost) / cpus + 1e-6), 1)

    def is_passing(self, words: str) -> bool:
        return bool(text.UNREACHABLE.search(words))

    def step_id(self) -> str:
        return f"{os.environ['SLURM_JOB_ID']}.{os.environ.get('SLURM_STEP_ID', 'batch')}"

    def node_wide(self, tokens: Sequence[str]) -> list[str]:
        """Where devices are confined, every step counts its GPUs from 0."""
        seen, real = devices.visible(os.environ) or [], devices.split(os.environ.get("SLURM_STEP_GPUS", ""))
        return devices.translate(tokens, seen, real)

    def job_environment(self, layout: Layout, mem_mb: int, scratch: Path) -> dict[str, str]:
        environ = self._launcher_environment(layout, scratch) if layout.launched else self._step_environment(mem_mb)
        return environ | environment.of_job(layout)

    def task_environment(self, layout: Layout, rank: int) -> dict[str, str]:
        return {**os.environ, **environment.of_task(layout, rank)}

    def _step_environment(self, mem_mb: int) -> dict[str, str]:
        own = {"SLURM_MEM_PER_NODE": str(mem_mb)} if mem_mb and "SLURM_MEM_PER_CPU" not in os.environ else {}
        if gpus := os.environ.get("SLURM_STEP_GPUS"):
            own["SLURM_JOB_GPUS"] = gpus
            own |= dict.fromkeys(("SLURM_GPUS", "SLURM_GPUS_PER_NODE"), str(len(devices.split(gpus))))
        return {**os.environ, **own, **environment.NOT_SLURMS_RANKS}

    def _launcher_environment(self, layout: Layout, scratch: Path) -> dict[str, str]:
        """Variables under which a plain `srun -n N program` keeps to the job's share."""
        last = layout.parts[-1]  # the smallest: srun takes the same on every node
        hostfile = scratch / ".hosts"
        hostfile.write_text("".join(f"{part.node}\n" for part, _ in layout.ranks()))
        environ = self.step_environment(os.environ) | {
            "SLURM_JOB_NAME": "tasks",
            "SLURM_EXACT": "1",
            "SLURM_HOSTFILE": str(hostfile),
            "SLURM_DISTRIBUTION": "arbitrary",
            "SRUN_CPUS_PER_TASK": str(layout.cpus_per_task),  # read by 22.05; later ones read the job's variable
        }
        environ.pop("ZE_AFFINITY_MASK", None)  # Intel's list, which names all of the allocation's GPUs
        if memory := self._memory(last, last.tasks * layout.cpus_per_task):
            environ["SLURM_MEM_PER_NODE" if self._form.memory == "mem" else "SLURM_MEM_PER_CPU"] = str(memory)
        if self._form.gpus == "none":
            return environ
        if layout.gpus_per_task:
            environ["SLURM_GPUS_PER_TASK"] = str(layout.gpus_per_task)
        elif self._form.gpus == "gpus" and last.gpus:
            environ["SLURM_GPUS_PER_NODE"] = str(last.gpus)
        else:
            environ["SLURM_GRES"] = f"gpu:{last.gpus}" if last.gpus else "none"
        return environ

    def task_commands(self, layout: Layout, command: list[str]) -> list[list[str]]:
        """One step. If nodes get different parts, it is a heterogeneous one, with a component for each kind."""
        argv = ["srun", "--kill-on-bad-exit=1"]
        for _, alike in itertools.groupby(layout.parts, key=lambda part: (part.size, part.tasks)):
            argv += ["--job-name=tasks", *self._placed(list(alike), layout.cpus_per_task), *command, ":"]
        return [argv[:-1]]

    def rank(self, layout: Layout) -> int:
        """Slurm orders a step's nodes its own way, but rank 0 must be where MASTER_ADDR points."""
        here = os.environ["SLURMD_NODENAME"], int(os.environ["SLURM_LOCALID"])
        return [(part.node, local) for part, local in layout.ranks()].index(here)
