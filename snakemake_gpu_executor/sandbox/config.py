"""The sandbox's shape, and the Slurm configuration for it."""

import getpass
import itertools
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

FIRST_DEVICE = (60, 0)  # a major number reserved for local use


@dataclass(frozen=True)
class Node:
    gpus: Sequence[tuple[str, int]] = (("a100", 4),)
    cpus: int = 16
    memory: int = 64000
    threads_per_core: int = 1
    features: str = ""
    gres: str = ""  # other than GPUs, as in slurm.conf


@dataclass(frozen=True)
class Cluster:
    nodes: Sequence[Node] = (Node(), Node())  # named n1, n2, …
    partitions: Sequence[str] = ("PartitionName=gpu Nodes=ALL Default=YES MaxTime=24:00:00",)
    conf: Sequence[str] = ()  # further lines of slurm.conf, which replace ours of the same key
    gres_flags: str = ""
    queue_wait: int = 0
    submit_filter: str = ""  # Lua, run for each `job`
    accounting: bool = False  # needs slurmdbd and MariaDB
    # With any, limits are enforced. Each is a name and sacctmgr's settings; the first is the user's default.
    qos: Sequence[str] = ()
    confine: bool = False  # devices and memory; needs root and cgroup v1

    @property
    def has_database(self) -> bool:
        return self.accounting or bool(self.qos)


def write(cluster: Cluster, folder: Path, host: str, address: str, ports: Sequence[int], release: int) -> None:
    """`ports` are the controller's, the accounting daemon's, the database's, and then the nodes'."""
    user, munge = getpass.getuser(), folder / "munge.sock"
    settings = {
        "ClusterName": "sandbox",
        "SlurmctldHost": f"{host}({address})",
        "SlurmctldPort": ports[0],
        "SlurmUser": user,
        "SlurmdUser": user,
        "AuthInfo": f"socket={munge}",
        "CommunicationParameters": "NoInAddrAny,NoCtldInAddrAny",
        "StateSaveLocation": folder / "state",
        "SlurmdSpoolDir": folder / "spool-%n",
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
        "SlurmdParameters": "config_overrides",  # nodes may claim more than the machine has
        "ReturnToService": 2,
        "JobCompType": "jobcomp/filetxt",
        "JobCompLoc": folder / "jobs.log",
        "SchedulerParameters": "sched_interval=1,bf_interval=1,batch_sched_delay=0",
    }
    if cluster.queue_wait or cluster.submit_filter:
        settings["JobSubmitPlugins"] = "lua"
        wait = f"job.begin_time = os.time() + {cluster.queue_wait}" if cluster.queue_wait else ""
        (folder / "job_submit.lua").write_text(
            f"function slurm_job_submit(job, partitions, uid)\n{wait}\n{cluster.submit_filter}\n"
            "return slurm.SUCCESS\nend\nfunction slurm_job_modify() return slurm.SUCCESS end\n"
        )
    if cluster.qos:
        settings |= {"AccountingStorageEnforce": "associations,limits,qos,safe", "PriorityType": "priority/multifactor"}
    if cluster.has_database:
        settings |= {
            "AccountingStorageType": "accounting_storage/slurmdbd",
            "AccountingStorageHost": address,
            "AccountingStoragePort": ports[1],
            "AccountingStoragePass": munge,
            "AccountingStorageTRES": "gres/gpu",
        }
        daemon = folder / "slurmdbd.conf"
        daemon.touch(mode=0o600)
        daemon.write_text(
            f"AuthInfo=socket={munge}\nDbdHost={host}\nDbdAddr={address}\nDbdPort={ports[1]}\nSlurmUser={user}\n"
            f"CommunicationParameters=NoInAddrAny\nPidFile={folder}/slurmdbd.pid\nStorageUser=root\n"
            f"StorageType=accounting_storage/mysql\nStorageHost=127.0.0.1\nStoragePort={ports[2]}\n"
        )
    replaced = {line.partition("=")[0].lower() for line in cluster.conf}
    lines = [f"{key}={value}" for key, value in settings.items() if key.lower() not in replaced]
    lines += [*cluster.conf, *_nodes(cluster, folder, host, address, ports[3:]), *cluster.partitions]
    (folder / "slurm.conf").write_text("\n".join(lines) + "\n")
    (folder / "state").mkdir()
    if cluster.confine:
        confined = "".join(f"Constrain{what}=yes\n" for what in ("Devices", "RAMSpace", "SwapSpace"))
        (folder / "cgroup.conf").write_text(f"CgroupPlugin=cgroup/v1\nCgroupMountpoint={folder}/cgroup\n{confined}")
    elif release >= 23:
        (folder / "cgroup.conf").write_text("CgroupPlugin=disabled\n")


def _nodes(cluster: Cluster, folder: Path, host: str, address: str, ports: Sequence[int]) -> list[str]:
    lines, gres, minors = [], [], itertools.count(FIRST_DEVICE[1])
    for number, (node, port) in enumerate(zip(cluster.nodes, ports, strict=True), start=1):
        name = f"n{number}"
        (folder / f"spool-{name}").mkdir()
        for index, model in enumerate(model for model, count in node.gpus for _ in range(count)):
            device = folder / f"{name}-gpu{index}"
            if cluster.confine:
                os.mknod(device, 0o020666, os.makedev(FIRST_DEVICE[0], next(minors)))
            else:
                device.symlink_to(os.devnull)  # for a plain file, Slurm would set no CUDA_VISIBLE_DEVICES
            flags = f" Flags={cluster.gres_flags}" if cluster.gres_flags else ""
            gres.append(f"NodeName={name} Name=gpu Type={model} File={device}{flags}\n")
        offered = [f"gpu:{model}:{count}" for model, count in node.gpus if count] + [node.gres] * bool(node.gres)
        lines.append(
            f"NodeName={name} NodeHostname={host} NodeAddr={address} Port={port} CPUs={node.cpus} Sockets=1 "
            f"CoresPerSocket={node.cpus // node.threads_per_core} ThreadsPerCore={node.threads_per_core} "
            f"RealMemory={node.memory}"
            + f" Gres={','.join(offered)}" * bool(offered)
            + f" Features={node.features}" * bool(node.features)
        )
    (folder / "gres.conf").write_text("".join(gres))
    return lines
