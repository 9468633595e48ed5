"""The arguments of the Snakemake that runs one job, as a list."""

import ast
import os
import re
import shlex
from typing import Any

from snakemake.io import is_flagged
from snakemake_interface_executor_plugins.settings import SharedFSUsage

from snakemake_gpu_executor.compat import internals
from snakemake_gpu_executor.plugin.requests import members

_LITERAL = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_WORD = re.compile(rf"""(?P<literal>{_LITERAL})(?=\s|$)|(?P<shell>(?:'[^']*'|"[^"]*"|\S)+)""")


def split(general_arguments: str) -> list[str]:
    """Snakemake quotes values with repr() and paths for a shell. A shell would expand `$()` in the former."""
    return [
        ast.literal_eval(word["literal"]) if word["literal"] else "".join(shlex.split(word["shell"]))
        for word in _WORD.finditer(general_arguments)
    ]


class Command:
    def __init__(self, workflow: Any, common_settings: Any) -> None:
        self._workflow = workflow
        factory = workflow.spawned_job_args_factory
        self.precommand: str = factory.precommand(executor_common_settings=common_settings)
        caps = [f"{name}={cap}" for name, cap in internals.resource_caps(workflow).items()]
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

    def arguments(self, job: Any) -> list[str]:
        rules = sorted(job.rules)
        arguments = [*self._general, "--allowed-rules", *rules, "--attempt", str(job.attempt)]
        if unneeded := [str(path) for path in self._workflow.dag.get_unneeded_temp_files(job)]:
            arguments += ["--unneeded-temp-files", *(p for p in unneeded if not p.startswith("-"))]
        if job.is_group():
            arguments += ["--local-groupid", str(job.jobid), "--cores", str(max(job.threads, 1))]
        else:
            arguments += ["--cores", str(max(job.threads, 1)), "--set-threads", f"{job.name}={job.threads}"]
            # One job needs no solver, and no rate limiter, whose timer would delay the exit by a second.
            arguments += ["--force-use-threads", "--scheduler", "greedy", "--max-jobs-per-timespan", "100/0s"]
        return arguments + _targets(members(job))

    def inputs(self, job: Any) -> list[str]:
        return _plain_files(job.get_wait_for_files()) if self._shares_files else []

    def outputs(self, job: Any) -> list[str]:
        return _plain_files(path for member in members(job) for path in member.output) if self._shares_files else []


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


def _plain_files(paths: Any) -> list[str]:
    """Snakemake fetches and checks what is in storage, and pipes exist only within their group."""
    return [
        os.path.abspath(path)
        for path in paths
        if not getattr(path, "is_storage", False) and not is_flagged(path, "pipe") and not is_flagged(path, "service")
    ]
