"""Allocations through pyslurm. The site is still described by scontrol, and steps still use srun."""

import os
from collections.abc import Sequence

from snakemake_gpu_executor.model.scheduling import Refusal, Status, SubmitFailure
from snakemake_gpu_executor.schedulers.bindings import ThroughBinding
from snakemake_gpu_executor.schedulers.scheduler import JobRef, Submission, SubmitError
from snakemake_gpu_executor.schedulers.slurm import cli, states
from snakemake_gpu_executor.schedulers.slurm.spelling import Spelling

# sbatch's options as attributes of JobSubmitDescription. It has `clusters` too, but ignores it.
ATTRIBUTES = {
    "account": "account", "comment": "comment", "constraint": "constraints", "cpus-per-task": "cpus_per_task",
    "exclude": "excluded_nodes", "gres": "gres_per_node", "job-name": "name", "licenses": "licenses",
    "mail-type": "mail_types", "mail-user": "mail_user", "mem": "memory_per_node", "nice": "nice",
    "mem-per-cpu": "memory_per_cpu", "gpus": "gpus", "gpus-per-task": "gpus_per_task",
    "nodelist": "required_nodes", "nodes": "nodes", "ntasks-per-node": "ntasks_per_node",
    "open-mode": "log_files_open_mode", "output": "standard_output", "partition": "partitions", "qos": "qos",
    "reservation": "reservations", "time": "time_limit",
    "tmp": "temporary_disk_per_node", "wckey": "wckey",
}  # fmt: skip
NUMBERS = ("cpus-per-task", "nice", "nodes", "ntasks-per-node", "time")
MAX_ASKED_SINGLY = 16


def description(submission: Submission) -> dict[str, object]:
    defaults = {
        name.removeprefix("SBATCH_").lower(): submission.environment[name]
        for name in cli.USER_DEFAULTS
        if name in submission.environment
    }
    options = defaults | cli.long_options(submission)
    if options.get("mem") == "0":  # pyslurm takes that for "not set"
        options["mem"] = f"{submission.spec.size.mem_mb}M"
    for word in submission.spec.options.extra:
        name, _, value = word.partition("=")
        options[name.removeprefix("--")] = value
    attributes: dict[str, object] = {
        "script": str(submission.folder.script),
        "working_directory": os.getcwd(),
        "is_requeueable": False,
        "ntasks": submission.spec.nodes,
    }
    if Spelling.read(submission.spelling).exclusive:
        attributes["resource_sharing"] = "no"
    for name, value in options.items():
        if name not in ATTRIBUTES or not value or (name in NUMBERS and not value.lstrip("-").isdigit()):
            raise SubmitError(
                Refusal(
                    SubmitFailure.WRONG_OPTIONS,
                    f"pyslurm cannot express the option {name!r}. Write it as --name=value if it is one of "
                    f"{', '.join(ATTRIBUTES)}; else use --gpu-client cli.",
                )
            )
        attributes[ATTRIBUTES[name]] = int(value) if name in NUMBERS else value
    return attributes


class SlurmApi(ThroughBinding, cli.SlurmCli):
    binding = "snakemake_gpu_executor.schedulers.slurm.binding"
    classify = staticmethod(states.refusal)

    def submit(self, submission: Submission) -> str:
        return self.submit_job(description(submission), submission)

    # pyslurm loads either one job by its id or everyone's, so squeue and scancel do the rest.

    def status(self, jobs: Sequence[JobRef]) -> dict[str, Status]:
        if len(jobs) > MAX_ASKED_SINGLY or not all(job.job_id for job in jobs):
            return super().status(jobs)
        return self.read_rows(jobs, self.about("status", jobs))

    def cancel(self, jobs: Sequence[JobRef]) -> None:
        self.about("cancel", [job for job in jobs if job.job_id])
        super().cancel([job for job in jobs if not job.job_id])
