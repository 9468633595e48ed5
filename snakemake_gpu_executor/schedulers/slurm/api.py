"""Submits, watches and cancels allocations through pyslurm. The site is still described by scontrol.

`SlurmApi` runs in Snakemake's process. For each request it runs this module as a program, in which `answer` calls
pyslurm. `schedulers.bindings` says why a binding gets a process of its own.
"""

import json
import os
import re
import resource
import socket
import sys
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from snakemake_gpu_executor.model.scheduling import Refusal, Status, SubmitFailure
from snakemake_gpu_executor.schedulers.bindings import ThroughBinding
from snakemake_gpu_executor.schedulers.scheduler import JobRef, Submission, SubmitError
from snakemake_gpu_executor.schedulers.slurm import cli, states
from snakemake_gpu_executor.schedulers.slurm.spelling import SlurmSpelling

# The attribute of JobSubmitDescription for each of sbatch's options. The class has `clusters` too, but ignores it.
_ATTRIBUTES = {
    "account": "account",
    "comment": "comment",
    "constraint": "constraints",
    "cpus-per-task": "cpus_per_task",
    "exclude": "excluded_nodes",
    "gres": "gres_per_node",
    "job-name": "name",
    "licenses": "licenses",
    "mail-type": "mail_types",
    "mail-user": "mail_user",
    "mem": "memory_per_node",
    "nice": "nice",
    "mem-per-cpu": "memory_per_cpu",
    "gpus": "gpus",
    "gpus-per-task": "gpus_per_task",
    "nodelist": "required_nodes",
    "nodes": "nodes",
    "ntasks-per-node": "ntasks_per_node",
    "open-mode": "log_files_open_mode",
    "output": "standard_output",
    "partition": "partitions",
    "qos": "qos",
    "reservation": "reservations",
    "time": "time_limit",
    "tmp": "temporary_disk_per_node",
    "wckey": "wckey",
}
# pyslurm takes these options as integers.
_INTEGER_OPTIONS = ("cpus-per-task", "nice", "nodes", "ntasks-per-node", "time")
# Of these limits, Slurm applies those that the site propagates.
_RESOURCE_LIMITS = ("AS", "CORE", "CPU", "DATA", "FSIZE", "MEMLOCK", "NOFILE", "NPROC", "RSS", "STACK")
# pyslurm loads either one job by its id or everyone's. For more allocations than this, one squeue is used instead.
MAX_JOBS_LOADED_SINGLY = 16


# In Snakemake's process


class SlurmApi(ThroughBinding, cli.SlurmCli):
    """The client for --gpu-client api. What pyslurm cannot do is left to Slurm's commands."""

    binding = __name__
    classify = staticmethod(states.refusal)

    def submit(self, submission: Submission) -> str:
        options = _sbatch_options(submission)
        if "clusters" in options and options["clusters"].lower() == self.site(None).name.lower():
            del options["clusters"]
        return self.submit_job(_job_description(submission, options), submission)

    def status(self, jobs: Sequence[JobRef]) -> dict[str, Status]:
        if len(jobs) > MAX_JOBS_LOADED_SINGLY or not all(job.job_id for job in jobs):
            return super().status(jobs)
        rows = [cli.SqueueRow(*cells) for cells in self.about("status", jobs)]
        return self.read_rows(jobs, rows)

    def cancel(self, jobs: Sequence[JobRef]) -> None:
        self.about("cancel", [job for job in jobs if job.job_id])
        super().cancel([job for job in jobs if not job.job_id])


def _job_description(submission: Submission, options: dict[str, str]) -> dict[str, object]:
    """Return the arguments for pyslurm's JobSubmitDescription."""
    attributes: dict[str, object] = {
        "script": str(submission.folder.script),
        "working_directory": os.getcwd(),
        "is_requeueable": False,
        "ntasks": submission.spec.nodes,
    }
    if SlurmSpelling.from_text(submission.spelling).exclusive:
        attributes["resource_sharing"] = "no"
    for name, value in options.items():
        is_integer = name in _INTEGER_OPTIONS
        is_valid = value.lstrip("-").isdigit() if is_integer else bool(value)
        if name not in _ATTRIBUTES or not is_valid:
            message = (
                f"pyslurm cannot express the option {name!r}. Write it as --name=value if it is one of "
                f"{', '.join(_ATTRIBUTES)}; else use --gpu-client cli."
            )
            if name == "clusters":
                message += " SLURM_CLUSTERS and SBATCH_CLUSTERS give that option too."
            raise SubmitError(Refusal(SubmitFailure.WRONG_OPTIONS, message))
        attributes[_ATTRIBUTES[name]] = int(value) if is_integer else value
    return attributes


def _sbatch_options(submission: Submission) -> dict[str, str]:
    """Return all that sbatch would read: the user's variables, overridden by our options and then by the raw ones."""
    options = {
        name.removeprefix("SBATCH_").lower(): submission.environment[name]
        for name in cli.USER_DEFAULTS
        if name in submission.environment
    }
    options |= cli.long_options(submission)
    # To sbatch 0 means all of a node's memory, but to pyslurm it means "not set".
    if options.get("mem") == "0":
        options["mem"] = f"{submission.spec.size.mem_mb}M"
    for argument in submission.spec.options.extra:
        name, _, value = argument.partition("=")
        options[name.removeprefix("--")] = value
    return options


# In the process that loads pyslurm


def answer(request: dict[str, Any]) -> dict[str, Any]:
    """Carry out one request, whose verb is check, submit, status or cancel."""
    try:
        import pyslurm
    except ImportError as error:
        return {"unusable": f"pyslurm cannot be imported ({error}). Install the one made for your Slurm."}
    if request["verb"] == "check":
        return _check_version(pyslurm, request["version"])
    try:
        if request["verb"] == "submit":
            # Without an explicit environment the submission fails.
            environment = dict(os.environ) | _variables_of_sbatch()
            description = pyslurm.JobSubmitDescription(environment=environment, **request["job"])
            return {"id": description.submit()}
        jobs = _load_own_jobs(pyslurm, request["ids"])
        if request["verb"] == "cancel":
            for job in jobs:
                job.cancel()
        return {"rows": [_as_row(job) for job in jobs]}
    except (pyslurm.RPCError, ValueError, TypeError) as error:
        return {"error": str(error)}


def _variables_of_sbatch() -> dict[str, str]:
    """Return the variables that sbatch adds and pyslurm does not. Without them a job has slurmd's umask and limits."""
    umask = os.umask(0o077)  # The umask can only be read by setting it.
    os.umask(umask)
    variables = {
        "SLURM_UMASK": f"{umask:04o}",
        "SLURM_PRIO_PROCESS": str(os.getpriority(os.PRIO_PROCESS, 0)),
        "SLURM_SUBMIT_DIR": os.getcwd(),
        "SLURM_SUBMIT_HOST": socket.gethostname(),
    }
    for name in _RESOURCE_LIMITS:
        soft_limit, _ = resource.getrlimit(getattr(resource, f"RLIMIT_{name}"))
        # Python may give -1 for no limit, where Slurm reads an unsigned number.
        variables[f"SLURM_RLIMIT_{name}"] = str(soft_limit % 2**64)
    return variables


def _load_own_jobs(pyslurm: Any, job_ids: Sequence[str]) -> list[Any]:
    """Return the jobs that Slurm still knows and that belong to this user."""
    jobs = []
    for job_id in job_ids:
        try:
            job = pyslurm.Job.load(int(job_id))
        except pyslurm.RPCError as error:
            if "Invalid job id" in str(error):
                continue
            raise
        if job and job.user_id == os.getuid():
            jobs.append(job)
    return jobs


def _as_row(job: Any) -> list[str]:
    """Return the fields of `SqueueRow`."""
    start = job.start_time and datetime.fromtimestamp(job.start_time).isoformat()
    cells = (job.id, job.state, job.state_reason, job.account, job.qos, start, job.name)
    return [str(cell or "") for cell in cells]


def _check_version(pyslurm: Any, slurm_version: str) -> dict[str, Any]:
    """Return why this pyslurm is unusable, or an empty answer. It works only with its own release of Slurm."""

    def release(version: str) -> list[int]:
        return [int(number) for number in re.findall(r"\d+", version)[:2]]

    if not hasattr(pyslurm, "JobSubmitDescription"):
        return {"unusable": f"pyslurm {pyslurm.__version__} is too old. Install 23.02 or later."}
    if release(pyslurm.__version__) != release(slurm_version):
        return {"unusable": f"pyslurm {pyslurm.__version__} does not match {slurm_version}. Install one that does."}
    return {}


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(answer(json.load(sys.stdin))))
