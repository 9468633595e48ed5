"""`snakemake-gpu sandbox`: runs a command against a private Slurm with stand-in GPUs."""

import math
import re
import signal
import subprocess
import sys
from argparse import Namespace
from typing import NamedTuple

from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.units import duration_seconds
from snakemake_gpu_executor.sandbox.config import Cluster, Node
from snakemake_gpu_executor.sandbox.daemons import Sandbox

# The most nodes that --nodes may ask for. Each is a daemon on this machine.
MAX_NODES = 64
# The most stand-in GPUs that --gpus may put on a node.
MAX_GPUS_PER_NODE = 64

_SIZE_LIMITS = f"The sandbox has 1 to {MAX_NODES} nodes, with 0 to {MAX_GPUS_PER_NODE} GPUs each."

_NAME = re.compile(r"[\w.-]+")

# By default these would end this process at once, and leave the daemons running.
_TERMINATION_SIGNALS = (signal.SIGTERM, signal.SIGHUP)


def main(arguments: Namespace) -> int:
    """Start the cluster, run the command, remove the cluster, and return the command's exit code."""
    _check_arguments(arguments)
    cluster = _cluster_from(arguments)
    # Until the command runs, a signal raises SystemExit, so that the sandbox cleans up.
    for number in _TERMINATION_SIGNALS:
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    with Sandbox(cluster) as sandbox, _start(arguments.rest, sandbox) as command:
        # From here the command decides when to end, since it may need the cluster to
        # cancel its jobs. Ctrl-C reaches it from the terminal, and is not forwarded.
        signal.signal(signal.SIGINT, lambda *_: None)
        for number in _TERMINATION_SIGNALS:
            signal.signal(number, lambda received, _: command.send_signal(received))
        exit_code = command.wait()
    if exit_code < 0:
        # A signal killed the command. Report that as a shell would.
        return 128 + abs(exit_code)
    return exit_code


def _start(argv: list[str], sandbox: Sandbox) -> "subprocess.Popen[bytes]":
    if sys.stderr.isatty():
        join = f"export SLURM_CONF={sandbox.environment['SLURM_CONF']}"
        print(f"A private Slurm runs until `{argv[0]}` ends. To use it in another terminal: {join}", file=sys.stderr)
    return subprocess.Popen(argv, env=sandbox.environment)


def _check_arguments(arguments: Namespace) -> None:
    if not arguments.rest:
        raise GpuError("sandbox needs a command, as in `snakemake-gpu sandbox -- sinfo`.")
    if not all(line.strip() for line in arguments.qos):
        raise GpuError("--qos needs a name, and perhaps limits, as in --qos 'two MaxJobsPerUser=2'.")


class _Partition(NamedTuple):
    name: str
    nodes: int
    gpus: int  # On each node.
    model: str
    minutes: int


def _read_partition(typed: str, arguments: Namespace) -> _Partition:
    """Read a value of --partition. What it leaves out comes from --nodes and --gpus."""
    values = {"nodes": str(arguments.nodes), "gpus": str(arguments.gpus), "model": "a100", "time": "24h"}
    unreadable = GpuError(f"--partition is {typed!r}. Write it as in 'long nodes=1 gpus=2 model=h100 time=3d'.")
    name, *settings = typed.split() or [""]
    for setting in settings:
        key, _, value = setting.lower().partition("=")
        if key not in values:
            raise unreadable
        values[key] = value
    try:
        minutes = math.ceil(duration_seconds(values["time"]) / 60)
        partition = _Partition(name, int(values["nodes"]), int(values["gpus"]), values["model"], minutes)
    except (ValueError, OverflowError):
        raise unreadable from None
    if not (_NAME.fullmatch(name) and _NAME.fullmatch(partition.model) and minutes > 0):
        raise unreadable
    if not (1 <= partition.nodes <= MAX_NODES and 0 <= partition.gpus <= MAX_GPUS_PER_NODE):
        raise GpuError(_SIZE_LIMITS)
    return partition


def _cluster_from(arguments: Namespace) -> Cluster:
    nodes: list[Node] = []
    lines: list[str] = []
    for typed in arguments.partition or ["gpu"]:
        partition = _read_partition(typed, arguments)
        names = ",".join(f"n{len(nodes) + number + 1}" for number in range(partition.nodes))
        line = f"PartitionName={partition.name} Nodes={names} MaxTime={partition.minutes}"
        if not lines:
            line += " Default=YES"
        if arguments.whole_nodes:
            line += " OverSubscribe=EXCLUSIVE"
        lines.append(line)
        nodes += [Node(gpus=[(partition.model, partition.gpus)])] * partition.nodes
    if len(nodes) > MAX_NODES:
        raise GpuError(_SIZE_LIMITS)
    return Cluster(
        nodes=nodes,
        partitions=lines,
        conf=arguments.conf,
        queue_wait=arguments.queue_wait,
        submit_filter=arguments.filter,
        qos=arguments.qos,
        confine=arguments.confine,
    )
