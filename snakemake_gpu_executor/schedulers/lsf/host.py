"""Inside an LSF job, which has no steps: the agent splits the GPUs, and blaunch reaches further hosts."""

import math
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from snakemake_gpu_executor.model.cluster import Size
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.scheduling import Grant, GrantedNode
from snakemake_gpu_executor.model.shapes import Layout, Part
from snakemake_gpu_executor.schedulers import devices
from snakemake_gpu_executor.schedulers.commands import Commands
from snakemake_gpu_executor.schedulers.host import ANSWER_TIMEOUT, Host
from snakemake_gpu_executor.schedulers.lsf import clients, states

# The prefixes of LSF's own variables, which blaunch needs.
_LSF_PREFIXES = ("LSF_", "LSB_", "LS_", "EGO_")
# bjobs gives whole minutes, of which some have passed. Only a larger difference from the request shows another limit.
_TIME_LEFT_TOLERANCE = 60.0


class LsfHost(Host):
    def granted(self) -> tuple[Grant, dict[str, list[str]]]:
        """Return the hosts and slots that LSF names, with the memory that was asked for."""
        # Nothing was asked for under --gpu-current-allocation.
        requested = self.config.size
        mem_mb = requested.mem_mb if requested else 0
        tokens = {}
        nodes = []
        for host, slots in _slots_by_host().items():
            tokens[host] = self._granted_gpus(host)
            size = Size(len(tokens[host]), slots, mem_mb)
            nodes.append(GrantedNode(host, size, self.config.gpu_model))
        # Without ABS_RUNLIMIT=Y, LSF shortens the limit on a host that it takes to be faster.
        seconds = self.config.walltime or math.inf
        by_lsf = _seconds_left()
        if by_lsf < seconds - _TIME_LEFT_TOLERANCE:
            seconds = by_lsf
        return Grant(os.environ["LSB_JOBID"], tuple(nodes), seconds), tokens

    def _granted_gpus(self, host: str) -> list[str]:
        requested = self.config.size
        if requested is None:
            return self._visible_gpus(host)
        if not requested.gpus:
            return []
        # Some sites show a job more devices than it was granted.
        return self._visible_gpus(host)[: requested.gpus]

    def _visible_gpus(self, host: str) -> list[str]:
        if host == _first_host():
            return devices.visible(os.environ) or []
        if self.config.backend_settings["remote_devices"] == "bjobs":
            return _gpus_from_bjobs(host)
        return _gpus_from_blaunch(host)

    def step_environment(self, environ: Mapping[str, str]) -> dict[str, str]:
        # Our tasks always exit 0. Should one be killed, that must not end its neighbours.
        return {"LSB_DJOB_RTASK_GONE_ACTION": "IGNORE_TASKCRASH", **environ}

    def submission_environment(self, environ: Mapping[str, str]) -> dict[str, str]:
        return clients.without_job(super().submission_environment(environ))

    def site_variables(self) -> dict[str, str]:
        launcher = ["blaunch", "-n", "-no-shell", _first_host()]
        return self._added_by(launcher, lambda name: name.startswith(_LSF_PREFIXES))

    def owns_cgroup(self, name: str) -> bool:
        return f"/job.{os.environ['LSB_JOBID']}." in name

    def job_environment(self, layout: Layout, mem_mb: int, scratch: Path) -> dict[str, str]:
        """Name only the job's own slots, since MPI libraries start a process for each slot that is named."""
        slots = {part.node: part.tasks * layout.cpus_per_task for part in layout.parts}
        host_of_each_slot = []
        for host, count in slots.items():
            host_of_each_slot += [host] * count
        hostfile = scratch / ".hosts"
        hostfile.write_text("".join(f"{host}\n" for host in host_of_each_slot))
        return {
            **os.environ,
            "LSB_DJOB_NUMPROC": str(len(host_of_each_slot)),
            "LSB_MAX_NUM_PROCESSORS": str(len(host_of_each_slot)),
            "LSB_DJOB_HOSTFILE": str(hostfile),
            "LSB_DJOB_RANKFILE": str(hostfile),
            "LSB_HOSTS": " ".join(host_of_each_slot),
            "LSB_MCPU_HOSTS": " ".join(f"{host} {count}" for host, count in slots.items()),
        }

    def step_command(self, part: Part, name: str, overlap: bool) -> list[str]:
        # The variable is set for a job, and the agent runs on the first host.
        this_host = os.environ.get("SNAKEMAKE_GPU_NODE", _first_host())
        if part.node == this_host:
            return []
        return ["blaunch", "-no-shell", part.node]

    def is_transient(self, words: str) -> bool:
        return bool(states.UNREACHABLE.search(words))

    def scheduler_answers(self) -> bool:
        try:
            clients.bjobs(Commands(ANSWER_TIMEOUT), "jobid", [os.environ["LSB_JOBID"]])
        except GpuError:
            return False
        return True

    def node_wide(self, tokens: Sequence[str]) -> list[str]:
        # Where LSF confines GPUs it numbers them from 0, and may keep the host's ids here.
        host_ids = devices.split(os.environ.get("CUDA_VISIBLE_DEVICES_ORIG", ""))
        visible = devices.visible(os.environ) or []
        return devices.translate(tokens, visible, host_ids)


def _slots_by_host() -> Counter[str]:
    """Read LSB_MCPU_HOSTS, as in "hostA 4 hostB 4". LSF drops LSB_HOSTS when it gets long."""
    fields = os.environ["LSB_MCPU_HOSTS"].split()
    slots: Counter[str] = Counter()
    for host, count in zip(fields[::2], fields[1::2], strict=True):
        slots[host] += int(count)
    return slots


def _first_host() -> str:
    """Return the host that runs the job's script."""
    return next(iter(_slots_by_host()))


def _seconds_left() -> float:
    """Return the time until the run limit, or infinity if bjobs does not tell."""
    try:
        records = clients.bjobs(Commands(ANSWER_TIMEOUT), "time_left", [os.environ["LSB_JOBID"]])
    except GpuError:
        return math.inf
    return min((states.seconds_left(record.get("TIME_LEFT", "")) for record in records), default=math.inf)


def _gpus_from_bjobs(host: str) -> list[str]:
    """Read a host's GPUs from the job's gpu_alloc, as in "hostA:0,1;hostB:0,1"."""
    for record in clients.bjobs(Commands(), "gpu_alloc", [os.environ["LSB_JOBID"]]):
        for entry in record["GPU_ALLOC"].split(";"):
            name, _, ids = entry.partition(":")
            if name == host:
                return devices.split(ids)
    return []


def _gpus_from_blaunch(host: str) -> list[str]:
    """Start a task on the host, and read which GPUs LSF shows it."""
    printed = Commands().run(["blaunch", "-n", "-no-shell", host, "env"]).checked()
    variables = re.findall(r"^(\w+_VISIBLE_DEVICES)=(.*)$", printed, re.MULTILINE)
    return devices.visible(dict(variables)) or []
