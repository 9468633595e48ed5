"""Makes `--executor gpu` known to Snakemake, which finds plugins by package name.

These three names are the plugin's whole public Python surface. Everything in `snakemake_gpu_executor` is internal.
"""

from snakemake_gpu_executor.plugin.executor import Executor, ExecutorSettings, common_settings

__all__ = ["Executor", "ExecutorSettings", "common_settings"]
