"""Inside a Slurm allocation: what was granted, and srun command lines that take exactly a share."""

import itertools
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from snakemake_gpu_executor.model import hostlist, units
from snakemake_gpu_executor.model.layout import Layout, Part
from snakemake_gpu_executor.model.scheduling import Grant, GrantedNode
from snakemake_gpu_executor.model.site import Size
from snakemake_gpu_executor.schedulers import devices
from snakemake_gpu_executor.schedulers.commands import Commands, Unavailable
from snakemake_gpu_executor.schedulers.host import Host
from snakemake_gpu_executor.schedulers.slurm import text


def parse_grant(job_id: str, shown: str) -> Grant:
    """Read `scontrol -dd show job`, which has a line for each group of like nodes."""
    nodes = []
    for group in (text.fields(line) for line in shown.splitlines() if line.lstrip().startswith("Nodes=")):
        gpus = text.gpus(group.get("GRES", ""))
        size = Size(sum(count for _, count in gpus), text.range_size(group["CPU_IDs"]), int(group["Mem"]))
        model = (gpus[0][0] or None) if len(gpus) == 1 else None
        nodes += [GrantedNode(name, size, model) for name in hostlist.expand(group["Nodes"])]
    job = text.fields(shown)
    # scontrol counts by this node's clock, which may lag behind the controller's.
    elapsed = 0 if job["RunTime"] == "INVALID" else units.clock_seconds(job["RunTime"])
    return Grant(job_id, tuple(nodes), units.clock_seconds(job["TimeLimit"]) - elapsed)


class SlurmHost(Host):
    def granted(self) -> tuple[Grant, None]:
        return parse_grant(os.environ["SLURM_JOB_ID"], self._show_job()), None

    def is_ending(self) -> bool:
        try:
            job = text.fields(self._show_job())
        except Unavailable:
            return False
        return job.get("PreemptTime", "None") != "None" or job["JobState"] != "RUNNING"

    def _show_job(self) -> str:
        argv = ["scontrol", "-dd", "show", "job", os.environ["SLURM_JOB_ID"]]
        shown = Commands().run(argv, self.step_environment(os.environ)).checked()
        if "JobState=" not in shown:
            raise Unavailable(f"scontrol did not show the job: {shown.strip() or 'it answered with nothing'}")
        return shown

    def step_environment(self, environ: Mapping[str, str]) -> dict[str, str]:
        return text.without_slurm(environ, keep=("SLURM_JOB_ID",))

    def launcher_command(self, part: Part, name: str) -> list[str]:
        """Outside any step if possible: preemption sends TERM to all in one, and srun then kills its tasks."""
        return [] if part.node == os.environ.get("SLURMD_NODENAME") else super().launcher_command(part, name)

    def step_command(self, part: Part, name: str, overlap: bool) -> list[str]:
        placed = self._placed([replace(part, tasks=1)], part.cpus, overlap)
        return ["srun", f"--job-name={name}", "--mpi=none", *placed]

    def _placed(self, parts: Sequence[Part], cpus_per_task: int, overlap: bool = False) -> list[str]:
        """Options for like parts. --gres counts per node; a step's --gpus would be split greedily."""
        first, tasks = parts[0], sum(part.tasks for part in parts)
        gres = [] if overlap else [f"gpu:{first.gpus}"] * (first.gpus > 0) + list(self.config.other_gres)
        return [
            "--exact",
            *["--overlap"] * overlap,
            f"--nodes={len(parts)}",
            f"--ntasks={tasks}",
            *[f"--ntasks-per-node={first.tasks}"] * (len(parts) > 1),
            f"--nodelist={','.join(part.node for part in parts)}",
            f"--cpus-per-task={cpus_per_task}",
            *[f"--mem={first.mem_mb}M"] * (first.mem_mb > 0),
            f"--gres={','.join(gres) or 'none'}",
        ]

    def is_passing(self, words: str) -> bool:
        return bool(text.UNREACHABLE.search(words))

    def step_id(self) -> str:
        return f"{os.environ['SLURM_JOB_ID']}.{os.environ.get('SLURM_STEP_ID', 'batch')}"

    def node_wide(self, tokens: Sequence[str]) -> list[str]:
        """Where devices are confined, every step counts its GPUs from 0."""
        seen, real = devices.visible(os.environ) or [], devices.split(os.environ.get("SLURM_STEP_GPUS", ""))
        return devices.translate(tokens, seen, real)

    def launcher_environment(self, layout: Layout, scratch: Path) -> dict[str, str]:
        """Variables under which a plain `srun -n N program` keeps to the job's share."""
        last = layout.parts[-1]  # the smallest: srun takes the same on every node
        hostfile = scratch / ".hosts"
        hostfile.write_text("".join(f"{part.node}\n" for part, _ in layout.ranks()))
        environ = self.step_environment(os.environ) | {
            "SLURM_EXACT": "1",
            "SLURM_HOSTFILE": str(hostfile),
            "SLURM_DISTRIBUTION": "arbitrary",
            "SRUN_CPUS_PER_TASK": str(layout.cpus_per_task),  # read by 22.05
            "SLURM_CPUS_PER_TASK": str(layout.cpus_per_task),  # read by later releases
        }
        if last.mem_mb:
            environ["SLURM_MEM_PER_NODE"] = str(last.mem_mb)
        if layout.gpus_per_task:
            environ["SLURM_GPUS_PER_TASK"] = str(layout.gpus_per_task)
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
