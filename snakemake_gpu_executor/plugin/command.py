"""The command of the Snakemake that runs one job."""

import ast
import functools
import os
import re
import shlex
from typing import Any

from snakemake_interface_executor_plugins.settings import SharedFSUsage

from snakemake_gpu_executor.compat import declarations, internals, rule_text
from snakemake_gpu_executor.model.request import Request
from snakemake_gpu_executor.plugin.requests import members
from snakemake_gpu_executor.protocol.messages import Command
from snakemake_gpu_executor.schedulers import devices

FILE_TIMEOUT = 60.0  # for how long NFS may remember that a file does not exist
_LITERAL = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_WORD = re.compile(rf"""(?P<literal>{_LITERAL})(?=\s|$)|(?P<shell>(?:'[^']*'|"[^"]*"|\S)+)""")


def split(general_arguments: str) -> list[str]:
    """Snakemake quotes values with repr() and paths for a shell. A shell would expand `$()` in the former."""
    return [
        ast.literal_eval(word["literal"]) if word["literal"] else "".join(shlex.split(word["shell"]))
        for word in _WORD.finditer(general_arguments)
    ]


class JobCommands:
    def __init__(self, workflow: Any, common_settings: Any) -> None:
        self._workflow = workflow
        factory = workflow.spawned_job_args_factory
        self._precommand: str = factory.precommand(executor_common_settings=common_settings)
        caps = [f"{name}={cap}" for name, cap in declarations.caps(workflow).items()]
        self._general = [
            *("--snakefile", str(workflow.main_snakefile)),
            *split(factory.general_args(executor_common_settings=common_settings)),
            # The job evaluates its resources anew, and must find them capped as they were here.
            *(["--resources", *caps] if caps else []),
            # Snakemake leaves this out, and the job would then obey a `workdir:` that the user overruled.
            *(["--directory", workflow.workdir_init] if workflow.overwrite_workdir else []),
            *("--mode", "remote"),
        ]
        self._shares_files = SharedFSUsage.INPUT_OUTPUT in workflow.storage_settings.shared_fs_usage
        container_options = workflow.deployment_settings.apptainer_args or ""
        self._chooses_container_gpus = functools.cache(
            lambda rule: bool(devices.CONTAINER_OPTION.search(f"{container_options} {rule_text.own(rule)}"))
        )

    def of(self, job: Any, request: Request, is_alone: bool) -> Command:
        outputs = (path for member in members(job) for path in member.output)
        return Command(
            arguments=tuple(self._arguments(job, request)),
            directory=self._workflow.workdir_init,
            precommand=self._precommand,
            inputs=self._shared_files(job.get_wait_for_files()),
            outputs=self._shared_files(outputs),
            timeout=max(self._workflow.execution_settings.latency_wait, FILE_TIMEOUT),
            library_threads=0 if job.is_group() or declarations.names_threads(job.rule) else request.task_cpus,
            is_alone=is_alone,
            needs_real_id=request.needs_real_id,
            logs=tuple(os.path.abspath(path) for member in members(job) for path in member.log),
            chooses_container_gpus=any(self._chooses_container_gpus(member.rule) for member in members(job)),
        )

    def _arguments(self, job: Any, request: Request) -> list[str]:
        rules = sorted(job.rules)
        arguments = [*self._general, "--allowed-rules", *rules, "--attempt", str(job.attempt)]
        if unneeded := [str(path) for path in self._workflow.dag.get_unneeded_temp_files(job)]:
            arguments += ["--unneeded-temp-files", *(p for p in unneeded if not p.startswith("-"))]
        if job.is_group():
            # Snakemake 8 caps a group's threads at the cores of the login node.
            arguments += ["--local-groupid", str(job.jobid), "--cores", str(max(job.threads, request.task_cpus, 1))]
        else:
            arguments += ["--cores", str(max(job.threads, 1)), "--set-threads", f"{job.name}={job.threads}"]
            # One job needs no solver, and no rate limiter, whose timer would delay the exit by a second.
            arguments += ["--force-use-threads", "--scheduler", "greedy", "--max-jobs-per-timespan", "100/0s"]
        return arguments + _targets(members(job))

    def _shared_files(self, paths: Any) -> tuple[str, ...]:
        return tuple(map(os.path.abspath, filter(internals.is_plain_file, paths))) if self._shares_files else ()


def _targets(jobs: list[Any]) -> list[str]:
    """--target-jobs splits at commas and strips quotes, so such jobs are named by an output."""
    specs, files = [], []
    for job in jobs:
        wildcards = job.wildcards_dict or {}
        if job.output and any(re.search(r"""^['"]|,|['"]$""", str(value)) for value in wildcards.values()):
            files.append(str(job.output[0]))
        else:
            specs.append(f"{job.name}:" + ",".join(f"{name}={value}" for name, value in wildcards.items()))
    return [*["--target-jobs"] * bool(specs), *specs, *["--"] * bool(files), *files]
