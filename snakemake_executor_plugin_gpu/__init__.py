"""Makes `--executor gpu` known to Snakemake, which finds plugins by package name."""

from snakemake_gpu_executor.plugin.executor import Executor
from snakemake_gpu_executor.plugin.settings import ExecutorSettings, common_settings

__all__ = ["Executor", "ExecutorSettings", "common_settings"]
