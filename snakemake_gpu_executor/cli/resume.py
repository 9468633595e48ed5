from argparse import Namespace

from snakemake_gpu_executor.cli import common
from snakemake_gpu_executor.plugin.resumption import resume


def main(arguments: Namespace) -> int:
    last = common.runs(Namespace(directory=arguments.directory.absolute(), run=None))[-1]
    return 0 if resume(common.read(last)) else 1
