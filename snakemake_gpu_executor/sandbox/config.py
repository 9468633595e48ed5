"""The description of a sandbox's cluster, and Slurm's configuration files for it."""

import getpass
import itertools
import os
import stat
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from snakemake_gpu_executor.sandbox import cgroups

# The major number of the devices that stand in for GPUs. Linux reserves it for local use.
DEVICE_MAJOR = 60


@dataclass(frozen=True)
class Node:
    """What one node claims to have, which may be more than this machine has."""

    # Each model, with the number of its GPUs.
    gpus: Sequence[tuple[str, int]] = (("a100", 4),)
    cpus: int = 16
    memory: int = 64000  # in megabytes
    threads_per_core: int = 1
    features: str = ""
    # Generic resources other than GPUs, written as in slurm.conf.
    gres: str = ""


@dataclass(frozen=True)
class Cluster:
    """The site that a sandbox imitates."""

    # The nodes are named n1, n2 and so on.
    nodes: Sequence[Node] = (Node(), Node())
    # A line of slurm.conf for each partition.
    partitions: Sequence[str] = ("PartitionName=gpu Nodes=ALL Default=YES MaxTime=24:00:00",)
    # Further lines of slurm.conf, which replace ours of the same key.
    conf: Sequence[str] = ()
    # The Flags of every GPU in gres.conf.
    gres_flags: str = ""
    # The seconds by which every job's start is delayed.
    queue_wait: int = 0
    # Lua statements that are run for each submitted `job`.
    submit_filter: str = ""
    # Whether there is an accounting database, which needs slurmdbd and MariaDB.
    accounting: bool = False
    # Each QOS as its name and sacctmgr's settings. With any, limits are
    # enforced, and the first is the user's default.
    qos: Sequence[str] = ()
    # Whether jobs are held to their devices and memory, which needs root.
    confine: bool = False

    @property
    def has_database(self) -> bool:
        return self.accounting or bool(self.qos)


class Endpoints(NamedTuple):
    """Where a sandbox's daemons listen."""

    # This machine's name for Slurm, and the loopback address of that name.
    host: str
    address: str
    slurmctld_port: int
    slurmdbd_port: int
    database_port: int
    node_ports: Sequence[int]


def node_names(cluster: Cluster) -> list[str]:
    return [f"n{number}" for number in range(1, len(cluster.nodes) + 1)]


def munge_socket(folder: Path) -> Path:
    return folder / "munge.sock"


def write(cluster: Cluster, folder: Path, endpoints: Endpoints, release: int) -> None:
    """Write Slurm's files into the sandbox's folder. `release` is the year in Slurm's version, as in 23."""
    settings = _basic_settings(cluster, folder, endpoints)
    if cluster.queue_wait or cluster.submit_filter:
        settings["JobSubmitPlugins"] = "lua"
        _write_submit_filter(cluster, folder)
    if cluster.qos:
        settings["AccountingStorageEnforce"] = "associations,limits,qos,safe"
        settings["PriorityType"] = "priority/multifactor"
    if cluster.has_database:
        settings |= {
            "AccountingStorageType": "accounting_storage/slurmdbd",
            "AccountingStorageHost": endpoints.address,
            "AccountingStoragePort": endpoints.slurmdbd_port,
            "AccountingStoragePass": munge_socket(folder),
            "AccountingStorageTRES": "gres/gpu",
        }
        _write_slurmdbd_conf(folder, endpoints)

    replaced = {line.partition("=")[0].lower() for line in cluster.conf}
    lines = [f"{key}={value}" for key, value in settings.items() if key.lower() not in replaced]
    lines += cluster.conf
    for name, node, port in zip(node_names(cluster), cluster.nodes, endpoints.node_ports, strict=True):
        lines.append(_node_line(name, node, port, endpoints))
        (folder / f"spool-{name}").mkdir()
    lines += cluster.partitions
    _write_lines(folder / "slurm.conf", lines)

    (folder / "state").mkdir()
    _write_gres_conf(cluster, folder)
    _write_cgroup_conf(cluster, folder, release)


def _basic_settings(cluster: Cluster, folder: Path, endpoints: Endpoints) -> dict[str, object]:
    """Return the settings of slurm.conf that every sandbox has."""
    user = getpass.getuser()
    return {
        "ClusterName": "sandbox",
        "SlurmctldHost": f"{endpoints.host}({endpoints.address})",
        "SlurmctldPort": endpoints.slurmctld_port,
        "SlurmUser": user,
        "SlurmdUser": user,
        "AuthInfo": f"socket={munge_socket(folder)}",
        # Without these, the daemons would listen on every address.
        "CommunicationParameters": "NoInAddrAny,NoCtldInAddrAny",
        "StateSaveLocation": folder / "state",
        "SlurmdSpoolDir": folder / "spool-%n",
        # Slurm's PMIx plugin names a folder in here after the step, which would be the same for all nodes.
        "TmpFS": folder / "spool-%n",
        "SlurmctldPidFile": folder / "slurmctld.pid",
        "SlurmdPidFile": folder / "slurmd-%n.pid",
        "SlurmdLogFile": folder / "steps-%n.log",
        "ProctrackType": "proctrack/cgroup" if cluster.confine else "proctrack/linuxproc",
        "TaskPlugin": "task/cgroup" if cluster.confine else "task/none",
        "MpiDefault": "none",
        "MailProg": "/bin/true",
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_Core_Memory",
        "DefMemPerCPU": 1000,
        "GresTypes": "gpu",
        # With this, nodes may claim more than the machine has.
        "SlurmdParameters": "config_overrides",
        "ReturnToService": 2,
        "JobCompType": "jobcomp/filetxt",
        "JobCompLoc": folder / "jobs.log",
        "SchedulerParameters": "sched_interval=1,bf_interval=1,batch_sched_delay=0",
    }


def _node_line(name: str, node: Node, port: int, endpoints: Endpoints) -> str:
    """Return a node's line of slurm.conf."""
    fields = [
        f"NodeName={name}",
        f"NodeHostname={endpoints.host}",
        f"NodeAddr={endpoints.address}",
        f"Port={port}",
        f"CPUs={node.cpus}",
        "Sockets=1",
        f"CoresPerSocket={node.cpus // node.threads_per_core}",
        f"ThreadsPerCore={node.threads_per_core}",
        f"RealMemory={node.memory}",
    ]
    gres = [f"gpu:{model}:{count}" for model, count in node.gpus if count]
    if node.gres:
        gres.append(node.gres)
    if gres:
        fields.append(f"Gres={','.join(gres)}")
    if node.features:
        fields.append(f"Features={node.features}")
    return " ".join(fields)


def _write_submit_filter(cluster: Cluster, folder: Path) -> None:
    delay = ""
    if cluster.queue_wait:
        delay = f"job.begin_time = os.time() + {cluster.queue_wait}"
    lines = [
        "function slurm_job_submit(job, partitions, uid)",
        delay,
        cluster.submit_filter,
        "return slurm.SUCCESS",
        "end",
        "function slurm_job_modify() return slurm.SUCCESS end",
    ]
    _write_lines(folder / "job_submit.lua", lines)


def _write_slurmdbd_conf(folder: Path, endpoints: Endpoints) -> None:
    lines = [
        f"AuthInfo=socket={munge_socket(folder)}",
        f"DbdHost={endpoints.host}",
        f"DbdAddr={endpoints.address}",
        f"DbdPort={endpoints.slurmdbd_port}",
        f"SlurmUser={getpass.getuser()}",
        "CommunicationParameters=NoInAddrAny",
        f"PidFile={folder}/slurmdbd.pid",
        "StorageUser=root",
        "StorageType=accounting_storage/mysql",
        "StorageHost=127.0.0.1",
        f"StoragePort={endpoints.database_port}",
    ]
    path = folder / "slurmdbd.conf"
    # slurmdbd refuses a file that everybody can read.
    path.touch(mode=0o600)
    _write_lines(path, lines)


def _write_gres_conf(cluster: Cluster, folder: Path) -> None:
    """Make a device file for each GPU, and list them in gres.conf."""
    lines = []
    minors = itertools.count()
    for name, node in zip(node_names(cluster), cluster.nodes, strict=True):
        model_of_each_gpu = []
        for model, count in node.gpus:
            model_of_each_gpu += [model] * count
        for index, model in enumerate(model_of_each_gpu):
            device = folder / f"{name}-gpu{index}"
            if cluster.confine:
                # A cgroup tells devices apart by their numbers.
                os.mknod(device, stat.S_IFCHR | 0o666, os.makedev(DEVICE_MAJOR, next(minors)))
            else:
                # For a plain file, Slurm would set no CUDA_VISIBLE_DEVICES.
                device.symlink_to(os.devnull)
            line = f"NodeName={name} Name=gpu Type={model} File={device}"
            if cluster.gres_flags:
                line += f" Flags={cluster.gres_flags}"
            lines.append(line)
    _write_lines(folder / "gres.conf", lines)


def _write_cgroup_conf(cluster: Cluster, folder: Path, release: int) -> None:
    if cluster.confine:
        lines = [
            *cgroups.conf_lines(folder),
            "ConstrainDevices=yes",
            "ConstrainRAMSpace=yes",
            "ConstrainSwapSpace=yes",
        ]
        _write_lines(folder / "cgroup.conf", lines)
    elif release >= 23:
        _write_lines(folder / "cgroup.conf", ["CgroupPlugin=disabled"])


def _write_lines(path: Path, lines: Sequence[str]) -> None:
    path.write_text("".join(f"{line}\n" for line in lines))
