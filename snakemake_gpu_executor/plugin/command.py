"""Builds the command line of the Snakemake that runs one job.

Snakemake's own `format_job_exec` returns a string for a shell. A worker calls Snakemake's `main` in a forked process,
so it needs a list of arguments.
"""

import ast
import functools
import os
import re
import shlex
from collections.abc import Iterable
from typing import Any

from snakemake_interface_executor_plugins.settings import SharedFSUsage

from snakemake_gpu_executor.compat import declarations, internals, rule_text
from snakemake_gpu_executor.model.request import Request
from snakemake_gpu_executor.protocol.messages import Command
from snakemake_gpu_executor.schedulers import devices

# The shortest wait for a file to show up, in seconds. NFS may remember for this long that a file does not exist.
MIN_FILE_TIMEOUT = 60.0

# One argument: either a whole Python string literal, or a word in a shell's quoting.
_PYTHON_STRING = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_ARGUMENT = re.compile(rf"""(?P<literal>{_PYTHON_STRING})(?=\s|$)|(?P<shell>(?:'[^']*'|"[^"]*"|\S)+)""")

# A wildcard's value that --target-jobs would change, since it splits at commas and strips quotes.
_UNSAFE_WILDCARD = re.compile(r"""^['"]|,|['"]$""")


def split(general_arguments: str) -> list[str]:
    """Split the arguments that Snakemake has joined into one string.

    Snakemake quotes values with repr(), and paths for a shell. A shell would expand `$()` in the former.
    """
    arguments = []
    for match in _ARGUMENT.finditer(general_arguments):
        if match["literal"]:
            arguments.append(ast.literal_eval(match["literal"]))
        else:
            arguments.append("".join(shlex.split(match["shell"])))
    return arguments


class JobCommands:
    """Makes each job's `Command`. What is the same for all jobs is worked out once."""

    def __init__(self, workflow: Any, common_settings: Any) -> None:
        self._workflow = workflow
        factory = workflow.spawned_job_args_factory
        self._precommand: str = factory.precommand(executor_common_settings=common_settings)
        self._general_arguments = _general_arguments(workflow, common_settings)
        self._shares_files = SharedFSUsage.INPUT_OUTPUT in workflow.storage_settings.shared_fs_usage
        self._chooses_container_gpus = functools.cache(self._has_container_gpu_option)

    def of(self, job: Any, request: Request, is_solo: bool) -> Command:
        """Return the command of a job or group. `is_solo` says that no other job uses its allocation."""
        members = internals.members(job)
        outputs = [path for member in members for path in member.output]
        logs = [path for member in members for path in member.log]
        # Snakemake sets OMP_NUM_THREADS and its like from `threads`, and 0 leaves that as it is. A rule that names no
        # threads would get one, however many CPUs it has asked for.
        keeps_thread_counts = job.is_group() or declarations.names_threads(job.rule)
        return Command(
            arguments=tuple(self._arguments(job, request)),
            directory=self._workflow.workdir_init,
            precommand=self._precommand,
            inputs=self._shared_files(job.get_wait_for_files()),
            outputs=self._shared_files(outputs),
            timeout=max(self._workflow.execution_settings.latency_wait, MIN_FILE_TIMEOUT),
            library_threads=0 if keeps_thread_counts else request.task_cpus,
            is_solo=is_solo,
            needs_real_id=request.needs_real_id,
            is_resident=request.is_resident and not is_solo,
            logs=tuple(os.path.abspath(path) for path in logs),
            chooses_container_gpus=any(self._chooses_container_gpus(member.rule) for member in members),
        )

    def _arguments(self, job: Any, request: Request) -> list[str]:
        arguments = list(self._general_arguments)
        arguments += ["--allowed-rules", *sorted(job.rules)]
        arguments += ["--attempt", str(job.attempt)]

        unneeded = [str(path) for path in self._workflow.dag.get_unneeded_temp_files(job)]
        if unneeded:
            arguments.append("--unneeded-temp-files")
            # A path that begins with a dash would be taken for a flag.
            arguments += [path for path in unneeded if not path.startswith("-")]

        if job.is_group():
            arguments += ["--local-groupid", str(job.jobid)]
            # Snakemake 8 caps a group's threads at the cores of the login node.
            arguments += ["--cores", str(max(job.threads, request.task_cpus, 1))]
        else:
            arguments += ["--cores", str(max(job.threads, 1))]
            arguments += ["--set-threads", f"{job.name}={job.threads}"]
            arguments.append("--force-use-threads")
            # One job needs no solver, and no rate limiter, whose timer would delay the exit by a second.
            arguments += ["--scheduler", "greedy"]
            arguments += ["--max-jobs-per-timespan", "100/0s"]
        return arguments + _target_arguments(internals.members(job))

    def _shared_files(self, paths: Iterable[Any]) -> tuple[str, ...]:
        """Return the absolute paths of the files that both this machine and the node should come to see."""
        if not self._shares_files:
            return ()
        return tuple(os.path.abspath(path) for path in paths if internals.is_plain_file(path))

    def _has_container_gpu_option(self, rule: Any) -> bool:
        """Return whether the rule or --apptainer-args has an option that chooses a container's GPUs."""
        options = self._workflow.deployment_settings.apptainer_args or ""
        return bool(devices.CONTAINER_OPTION.search(f"{options} {rule_text.own(rule)}"))


def _general_arguments(workflow: Any, common_settings: Any) -> list[str]:
    """Return the arguments that all jobs of the run have in common."""
    arguments = ["--snakefile", str(workflow.main_snakefile)]
    arguments += split(workflow.spawned_job_args_factory.general_args(executor_common_settings=common_settings))
    # The job evaluates its resources anew, and must find them capped as they were here.
    if caps := declarations.caps(workflow):
        arguments.append("--resources")
        arguments += [f"{name}={cap}" for name, cap in caps.items()]
    # Snakemake leaves this out, and the job would then obey a `workdir:` that the user has overruled.
    if workflow.overwrite_workdir:
        arguments += ["--directory", workflow.workdir_init]
    arguments += ["--mode", "remote"]
    return arguments


def _target_arguments(jobs: list[Any]) -> list[str]:
    """Return the arguments that name the jobs: by rule and wildcards, or by an output where that is not safe."""
    target_jobs = []
    target_files = []
    for job in jobs:
        wildcards = job.wildcards_dict or {}
        if job.output and any(_UNSAFE_WILDCARD.search(str(value)) for value in wildcards.values()):
            target_files.append(str(job.output[0]))
        else:
            values = ",".join(f"{name}={value}" for name, value in wildcards.items())
            target_jobs.append(f"{job.name}:{values}")

    arguments = []
    if target_jobs:
        arguments += ["--target-jobs", *target_jobs]
    if target_files:
        arguments += ["--", *target_files]
    return arguments
