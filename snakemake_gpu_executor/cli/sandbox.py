"""`snakemake-gpu sandbox`: runs a command against a private Slurm with stand-in GPUs."""

import signal
import subprocess
import sys
from argparse import Namespace

from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.sandbox.config import Cluster, Node
from snakemake_gpu_executor.sandbox.daemons import Sandbox

# The most nodes that --nodes may ask for. Each is a daemon on this machine.
MAX_NODES = 64
# The most stand-in GPUs that --gpus may put on a node.
MAX_GPUS_PER_NODE = 64

# By default these would end this process at once, and leave the daemons running.
_TERMINATION_SIGNALS = (signal.SIGTERM, signal.SIGHUP)


def main(arguments: Namespace) -> int:
    """Start the cluster, run the command, remove the cluster, and return the command's exit code."""
    _check_arguments(arguments)
    cluster = _cluster_from(arguments)
    # Until the command runs, a signal raises SystemExit, so that the sandbox cleans up.
    for number in _TERMINATION_SIGNALS:
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    with Sandbox(cluster) as sandbox, subprocess.Popen(arguments.rest, env=sandbox.environment) as command:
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


def _check_arguments(arguments: Namespace) -> None:
    if not arguments.rest:
        raise GpuError("sandbox needs a command, as in `snakemake-gpu sandbox -- sinfo`.")
    if not (1 <= arguments.nodes <= MAX_NODES and 0 <= arguments.gpus <= MAX_GPUS_PER_NODE):
        raise GpuError(f"The sandbox has 1 to {MAX_NODES} nodes, with 0 to {MAX_GPUS_PER_NODE} GPUs each.")
    if not all(line.strip() for line in arguments.qos):
        raise GpuError("--qos needs a name, and perhaps limits, as in --qos 'two MaxJobsPerUser=2'.")


def _cluster_from(arguments: Namespace) -> Cluster:
    """Return a cluster of like nodes, in the sandbox's one default partition."""
    partition = Cluster.partitions[0]
    if arguments.whole_nodes:
        partition += " OverSubscribe=EXCLUSIVE"
    node = Node(gpus=[("a100", arguments.gpus)])
    return Cluster(
        nodes=[node] * arguments.nodes,
        partitions=[partition],
        conf=arguments.conf,
        queue_wait=arguments.queue_wait,
        submit_filter=arguments.filter,
        qos=arguments.qos,
        confine=arguments.confine,
    )
