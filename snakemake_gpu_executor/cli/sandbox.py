import signal
import subprocess
import sys
from argparse import Namespace

from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.sandbox.config import Cluster, Node
from snakemake_gpu_executor.sandbox.daemons import Sandbox


def main(arguments: Namespace) -> int:
    if not arguments.rest:
        raise GpuError("sandbox needs a command, as in `snakemake-gpu sandbox -- sinfo`.")
    if not (1 <= arguments.nodes <= 64 and 0 <= arguments.gpus <= 64):
        raise GpuError("The sandbox has 1 to 64 nodes, with 0 to 64 GPUs each.")
    if not all(line.strip() for line in arguments.qos):
        raise GpuError("--qos needs a name, and perhaps limits, as in --qos 'two MaxJobsPerUser=2'.")
    cluster = Cluster(
        nodes=[Node(gpus=[("a100", arguments.gpus)])] * arguments.nodes,
        partitions=[Cluster.partitions[0] + " OverSubscribe=EXCLUSIVE" * arguments.whole_nodes],
        conf=arguments.conf,
        queue_wait=arguments.queue_wait,
        submit_filter=arguments.filter,
        qos=arguments.qos,
        confine=arguments.confine,
    )
    endings = (signal.SIGTERM, signal.SIGHUP)
    for number in endings:
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    with Sandbox(cluster) as sandbox, subprocess.Popen(arguments.rest, env=sandbox.environment) as command:
        # The command decides when it is over: it may need the cluster to cancel its jobs.
        signal.signal(signal.SIGINT, lambda *_: None)
        for number in endings:
            signal.signal(number, lambda received, _: command.send_signal(received))
        code = command.wait()
    return code if code >= 0 else 128 - code
