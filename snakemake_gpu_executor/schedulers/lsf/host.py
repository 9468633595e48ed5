"""Inside an LSF job, which has no steps: the agent splits the GPUs, and blaunch reaches further hosts."""

import math
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from snakemake_gpu_executor.model.cluster import Size
from snakemake_gpu_executor.model.layout import Layout, Part
from snakemake_gpu_executor.model.scheduling import Grant, GrantedNode
from snakemake_gpu_executor.schedulers import devices
from snakemake_gpu_executor.schedulers.commands import Commands
from snakemake_gpu_executor.schedulers.host import Host
from snakemake_gpu_executor.schedulers.lsf import cli, states


class LsfHost(Host):
    def granted(self) -> tuple[Grant, dict[str, list[str]]]:
        asked, slots = self.config.size, _slots()
        tokens = {host: self._devices_on(host) if not asked or asked.gpus else [] for host in slots}
        if asked:  # some sites show a job more devices than it was granted
            tokens = {host: found[: asked.gpus] for host, found in tokens.items()}
        nodes = tuple(
            GrantedNode(host, Size(len(tokens[host]), cpus, asked.mem_mb if asked else 0), self.config.gpu_model)
            for host, cpus in slots.items()
        )
        return Grant(os.environ["LSB_JOBID"], nodes, self.config.walltime or math.inf), tokens

    def _devices_on(self, host: str) -> list[str]:
        if host == next(iter(_slots())):
            return devices.visible(os.environ) or []
        if self.config.backend_settings["remote_devices"] == "bjobs":
            records = cli.bjobs(Commands(), "gpu_alloc", [os.environ["LSB_JOBID"]])
            granted = (entry.partition(":") for record in records for entry in record["GPU_ALLOC"].split(";"))
            return next((devices.split(ids) for name, _, ids in granted if name == host), [])
        printed = Commands().run(["blaunch", "-n", "-no-shell", host, "env"]).checked()
        return devices.visible(dict(re.findall(r"^(\w+_VISIBLE_DEVICES)=(.*)$", printed, re.MULTILINE))) or []

    def step_environment(self, environ: Mapping[str, str]) -> dict[str, str]:
        # Our tasks always exit 0. Should one be killed, that must not end its neighbours.
        return {"LSB_DJOB_RTASK_GONE_ACTION": "IGNORE_TASKCRASH", **environ}

    def submission_environment(self, environ: Mapping[str, str]) -> dict[str, str]:
        return cli.without_job(super().submission_environment(environ))

    def site_variables(self) -> dict[str, str]:
        launcher = ["blaunch", "-n", "-no-shell", next(iter(_slots()))]
        return self._added_by(launcher, lambda name: name.startswith(("LSF_", "LSB_", "LS_", "EGO_")))

    def owns_cgroup(self, name: str) -> bool:
        return f"/job.{os.environ['LSB_JOBID']}." in name

    def job_environment(self, layout: Layout, mem_mb: int, scratch: Path) -> dict[str, str]:
        """MPI libraries start a process for each slot that these name."""
        slots = {part.node: part.tasks * layout.cpus_per_task for part in layout.parts}
        hosts = [host for host, count in slots.items() for _ in range(count)]
        hostfile = scratch / ".hosts"
        hostfile.write_text("".join(f"{host}\n" for host in hosts))
        return {
            **os.environ,
            **dict.fromkeys(("LSB_DJOB_NUMPROC", "LSB_MAX_NUM_PROCESSORS"), str(len(hosts))),
            **dict.fromkeys(("LSB_DJOB_HOSTFILE", "LSB_DJOB_RANKFILE"), str(hostfile)),
            "LSB_HOSTS": " ".join(hosts),
            "LSB_MCPU_HOSTS": " ".join(f"{host} {count}" for host, count in slots.items()),
        }

    def step_command(self, part: Part, name: str, overlap: bool) -> list[str]:
        is_here = part.node == os.environ.get("SNAKEMAKE_GPU_NODE", next(iter(_slots())))
        return [] if is_here else ["blaunch", "-no-shell", part.node]

    def is_passing(self, words: str) -> bool:
        return bool(states.UNREACHABLE.search(words))

    def node_wide(self, tokens: Sequence[str]) -> list[str]:
        seen, real = devices.visible(os.environ) or [], os.environ.get("CUDA_VISIBLE_DEVICES_ORIG", "")
        return devices.translate(tokens, seen, devices.split(real))


def _slots() -> Counter[str]:
    """The job's hosts, the first being the one that runs its script."""
    words = os.environ["LSB_MCPU_HOSTS"].split()
    slots: Counter[str] = Counter()
    for host, count in zip(words[::2], words[1::2], strict=True):
        slots[host] += int(count)
    return slots
