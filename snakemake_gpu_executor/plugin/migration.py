"""Reads what a profile still holds for another executor, so that changing `executor:` is enough to migrate.

- A flag of a scheduler's official plugin is taken as the `--gpu-…` flag that means the same, or is named as having no
  effect.
- The submit command of cluster-generic is filled in for each job and read for its options. It is never run.
"""

import os
import re
from collections.abc import Mapping
from dataclasses import MISSING, replace
from pathlib import Path
from typing import Any

from snakemake_gpu_executor.compat import declarations, internals
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.settings import flag
from snakemake_gpu_executor.plugin.executor import ExecutorSettings
from snakemake_gpu_executor.plugin.reporter import Reporter
from snakemake_gpu_executor.resources import other_names
from snakemake_gpu_executor.resources.declared import TBD
from snakemake_gpu_executor.resources.dialect import Dialect
from snakemake_gpu_executor.resources.submit_command import (
    SUBMIT_COMMAND_KEY,
    SubmitCall,
    find_call,
    without_unresolved,
)
from snakemake_gpu_executor.schedulers.backend import OfficialPlugin
from snakemake_gpu_executor.schedulers.registry import BACKENDS, choose

# Flags go by their names in Snakemake's parsed arguments here, such as `slurm_qos` for --slurm-qos.
_SUBMIT_COMMAND = "cluster_generic_submit_cmd"

# The flags with which cluster-generic follows and cancels its jobs. The controller does both itself.
_JOB_CONTROL_FLAGS = (
    "cluster_generic_status_cmd",
    "cluster_generic_cancel_cmd",
    "cluster_generic_cancel_nargs",
    "cluster_generic_sidecar_cmd",
)

_OTHER_PLUGINS = [backend.official_plugin for backend in BACKENDS.values() if backend.official_plugin]
_OTHER_PLUGINS.append(OfficialPlugin("cluster_generic_", {}, _JOB_CONTROL_FLAGS))
_OTHER_PLUGINS.append(OfficialPlugin("cluster_sync_", {}, ()))

# Snakemake's own flags for job scripts, which have no effect here, and what to do in their place.
_JOB_SCRIPT_FLAGS = {
    "jobscript": "Put what it does before a job into --gpu-setup or --precommand.",
    "jobname": "Allocations are named after their rules; see --gpu-job-name-prefix.",
}

# The value that --jobname has if it is not given.
_DEFAULT_JOBNAME = "snakejob.{name}.{jobid}.sh"


def read_old_flags(settings: ExecutorSettings, reporter: Reporter) -> tuple[ExecutorSettings, str]:
    """Return the settings with other plugins' flags taken over, and cluster-generic's submit command or ""."""
    flags = _given_flags()
    flags |= _given_variables(settings, flags)
    submit_command = flags.pop(_SUBMIT_COMMAND, "")

    needless = []
    for plugin in _OTHER_PLUGINS:
        needless += [name for name in plugin.needless_settings if name in flags]
    if needless:
        typed = ", ".join(_as_typed(name) for name in needless)
        reporter.say(f"Not needed, as this executor sees to that itself: {typed}.")

    for name, value in flags.items():
        if name not in needless:
            settings = _take_over_flag(settings, name, value, reporter)
    return settings, submit_command


def _given_flags() -> dict[str, Any]:
    """Return the flags for other executors that the command line or the profile sets."""
    prefixes = [plugin.prefix for plugin in _OTHER_PLUGINS]
    prefixes += _JOB_SCRIPT_FLAGS
    flags = {}
    for name, value in internals.parsed_arguments().items():
        if not name.startswith(tuple(prefixes)):
            continue
        # The test is by identity, since 0 equals False and is a value.
        is_unset = value is MISSING or value is None or value is False
        if not is_unset and value != _DEFAULT_JOBNAME:
            flags[name] = value
    return flags


def _given_variables(settings: ExecutorSettings, flags: Mapping[str, Any]) -> dict[str, str]:
    """Return the environment variables that stand for a flag of the chosen back end's plugin, unless that is given."""
    variables = {}
    for plugin in _OTHER_PLUGINS:
        for variable, name in plugin.variables.items():
            if not os.environ.get(variable) or name in flags:
                continue
            backend, _ = choose(settings)
            if backend.official_plugin is plugin:
                variables[variable] = os.environ[variable]
    return variables


def _take_over_flag(settings: ExecutorSettings, name: str, value: Any, reporter: Reporter) -> ExecutorSettings:
    """Return the settings with one flag or variable applied, or warn that it has no effect."""
    old_flag = _as_typed(name)
    setting = _equivalent_setting(name)
    if setting is None:
        fix = _JOB_SCRIPT_FLAGS.get(name, "Remove it from your profile.")
        reporter.warn(f"{old_flag} has no effect with --executor gpu. {fix}")
        return settings
    if getattr(settings, setting) != getattr(ExecutorSettings(), setting):
        reporter.warn(f"{old_flag} has no effect, because {flag(setting)} is set.")
        return settings

    if setting == "partitions":
        value = _partition_names(old_flag, Path(value))
    elif setting == "keep_days":
        value = max(int(value), 0)
    elif isinstance(value, Path):
        value = str(value)
    reporter.say(f"Taking {old_flag} as {flag(setting)} {value}.")
    return replace(settings, **{setting: value})


def _equivalent_setting(name: str) -> str | None:
    """Return the setting that means the same as another plugin's flag or variable, if there is one."""
    for plugin in _OTHER_PLUGINS:
        flag_name = plugin.variables.get(name, name)
        if flag_name in plugin.equivalents:
            return plugin.equivalents[flag_name]
    return None


def _as_typed(name: str) -> str:
    """Return a flag's or variable's name as users write it."""
    if name.isupper():
        return name
    return "--" + name.replace("_", "-")


def _partition_names(old_flag: str, config: Path) -> str:
    """Return the names in the official plugin's file of partitions. The scheduler itself tells their limits."""
    try:
        return ",".join(internals.read_config(config)["partitions"])
    except Exception as error:
        raise GpuError(f"{old_flag} {config} cannot be read ({error}). Remove it, or use --gpu-partitions.") from None


class SubmitTemplate:
    """The submit command of a cluster-generic profile, such as `sbatch --gres=gpu:{resources.cards}`.

    The *call* is the one use of sbatch or bsub in the command. A template that is empty, or has no single call, leaves
    every job's resources as they are.
    """

    def __init__(self, template: str, dialect: Dialect, reporter: Reporter) -> None:
        self._template = template
        self._dialect = dialect
        self._reporter = reporter
        self._dialect_of_program = {known.program: known for known in (dialect, *dialect.foreign) if known.program}
        # The call with its placeholders still in it.
        self._unfilled = self._find_call(template.replace("{{", "{").replace("}}", "}"))
        self._named_resources: set[str] = set()
        if self._unfilled:
            options = " ".join(self._unfilled.words)
            self._named_resources = set(re.findall(r"\{resources[.\[](\w+)", options))
            self._say_what_is_read(self._unfilled)
        elif template:
            self._warn_that_nothing_is_read()

    def call_for(self, job: Any, group: Any = None) -> SubmitCall | None:
        """Return the call as filled in for a single job, or None if the template has none."""
        if not self._unfilled:
            return None
        filled = self._fill_in(job, group)
        call = self._find_call(filled)
        if not call:
            raise GpuError(
                f"{SUBMIT_COMMAND_KEY} has no single submit call once it is filled in: `{filled}`. "
                "Check the resources that it uses."
            )
        # An option with <TBD> in it is unread too, but only because its value is not known.
        needing_shell = [option for option in call.unread if TBD not in option]
        if len(needing_shell) > len(self._unfilled.unread):
            self._reporter.warn_once(
                f"Rule {job.rule.name}: an option that it adds to {SUBMIT_COMMAND_KEY} needs a shell and is left out."
            )
        return replace(call, unread=())

    def other_resources(self, rule: Any, resources: dict[str, Any]) -> dict[str, Any]:
        """Return the resources less those that the call uses, which mean only what the call makes of them."""
        if not self._unfilled:
            return resources
        if self._unfilled.program != self._dialect.program:
            # Only the GPUs are read from another scheduler's call, so the plugin's other resources keep their meaning.
            used = {
                name
                for name in self._named_resources
                if name not in self._dialect.spellings or other_names.is_about_gpus(name, "")
            }
        elif "mem_mb" in declarations.defaults(rule) and "mem_mb" not in " ".join(self._unfilled.unread):
            # The default is Snakemake's guess, which cluster-generic did not pass to the scheduler by itself.
            used = self._named_resources | {"mem_mb"}
        else:
            used = self._named_resources
        return {name: value for name, value in resources.items() if name not in used}

    def _fill_in(self, job: Any, group: Any) -> str:
        try:
            resources = job.resources if group is None else declarations.resources_in_group(job, group, TBD)
            filled: str = job.format_wildcards(self._template, dependencies="", resources=resources)
        except Exception as error:
            cause = re.split(r", when formatting|\n", str(error).strip())[0]
            raise GpuError(
                f"{SUBMIT_COMMAND_KEY} cannot be filled in ({cause}). Add what it lacks to the rule."
            ) from None
        return filled

    def _find_call(self, command: str) -> SubmitCall | None:
        """Return the command's call without the options for names and logs, in which like jobs differ."""
        call = find_call(command, self._dialect_of_program)
        if not call:
            return None
        words, notice = self._dialect_of_program[call.program].without_replaced(call.words)
        if notice and call.program == self._dialect.program:
            self._reporter.say_once(notice)
        return without_unresolved(replace(call, words=tuple(words)))

    def _say_what_is_read(self, call: SubmitCall) -> None:
        reporter = self._reporter
        if call.program == self._dialect.program:
            reporter.say_once(f"Reading each job's {call.program} options from {SUBMIT_COMMAND_KEY}, which is not run.")
        else:
            reporter.warn_once(
                f"{SUBMIT_COMMAND_KEY} calls {call.program}, which this run does not use. Only its GPUs are read."
            )
        for option in call.unread:
            reporter.warn_once(
                f"`{option}` in {SUBMIT_COMMAND_KEY} needs a shell, so it is left out. Use the resource for it."
            )

    def _warn_that_nothing_is_read(self) -> None:
        resources = ["gpus", "gpu_model", "threads", "mem_mb", "runtime"]
        for meaning in ("partition", "account", "extra"):
            if name := self._dialect.resource_for(meaning):
                resources.append(name)
        programs = " or ".join(self._dialect_of_program)
        self._reporter.warn_once(
            f"{SUBMIT_COMMAND_KEY} is not used: it has no single call of {programs} to read, and is never run. "
            f"Jobs get what these resources say: {', '.join(resources)} and the others in the manual."
        )
