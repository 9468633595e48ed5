"""What Snakemake turns into flags and profile keys."""

from snakemake_interface_executor_plugins.settings import CommonSettings, ExecutorSettingsBase

from snakemake_gpu_executor.schedulers.settings import SchedulerSettings


class ExecutorSettings(SchedulerSettings, ExecutorSettingsBase):
    pass


common_settings = CommonSettings(
    non_local_exec=True,
    implies_no_shared_fs=False,
    job_deploy_sources=False,
    pass_envvar_declarations_to_cmd=False,
    auto_deploy_default_storage_provider=False,
)
