"""Allocations through bsub, bjobs and bkill."""

import json
import os
import re
import shlex
from collections.abc import Mapping, Sequence

from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.request import SubmitOptions
from snakemake_gpu_executor.model.scheduling import Refusal, Status, Trouble
from snakemake_gpu_executor.model.site import Partition
from snakemake_gpu_executor.schedulers import devices
from snakemake_gpu_executor.schedulers.commands import Commands, Output, Unavailable
from snakemake_gpu_executor.schedulers.lsf import request, site, states
from snakemake_gpu_executor.schedulers.lsf.conventions import Conventions
from snakemake_gpu_executor.schedulers.scheduler import JobRef, Scheduler, Submission, SubmitError, statuses

_OF_AN_OUTER_JOB = re.compile(
    r"LSB_(JOB(ID|INDEX|NAME|FILENAME)|(MCPU_)?HOSTS|DJOB_[A-Z]*FILE|DJOB_NUMPROC)|BSUB_QUIET"
)


def environment(environ: Mapping[str, str]) -> dict[str, str]:
    kept = {name: value for name, value in environ.items() if not _OF_AN_OUTER_JOB.fullmatch(name)}
    devices.clear(kept)
    # Without the first, commands retry for ever; without the second, a job may run in /tmp.
    return kept | {"LSB_NTRIES": "2", "LSB_EXIT_IF_CWD_NOTEXIST": "Y"}


def bjobs(commands: Commands, columns: str, selection: Sequence[str]) -> list[dict[str, str]]:
    """The exit code says nothing useful, and messages may come before the JSON."""
    output = commands.run(["bjobs", "-a", "-o", columns, "-json", *selection], environment(os.environ))
    try:
        answer, _ = json.JSONDecoder().raw_decode(output.out, output.out.index("{"))
        return [record for record in answer["RECORDS"] if "ERROR" not in record]
    except (ValueError, KeyError):
        if re.search(r"is not found|No .*job found", output.words) and not states.UNREACHABLE.search(output.words):
            return []
        raise Unavailable(output.words) from None


class LsfCli(Scheduler):
    def __init__(self, conventions: Conventions, shape: site.HostShape) -> None:
        super().__init__()
        self.conventions = conventions
        self._shape = shape
        self._answers: dict[tuple[str, ...], str] = {}

    def environment(self, environ: Mapping[str, str]) -> Mapping[str, str]:
        return environment(environ)

    def _run(self, argv: Sequence[str]) -> Output:
        return self.commands.run(argv, environment(os.environ))

    def _ask(self, *argv: str) -> str:
        """Sites may hide or lack the commands that describe them, and then the settings must do."""
        if argv not in self._answers:
            try:
                output = self._run(argv)
            except Unavailable:
                raise
            except GpuError:
                output = Output(0, "", "")
            if output.code and states.UNREACHABLE.search(output.words):
                raise Unavailable(output.words)
            self._answers[argv] = output.out
        return self._answers[argv]

    def version(self) -> str:
        return self._ask("lsid").partition("\n")[0]

    def is_outage(self, words: str) -> bool:
        return bool(states.UNREACHABLE.search(words))

    def partitions(self, options: SubmitOptions) -> Sequence[Partition]:
        kinds = site.hosts(self._ask("lshosts", "-w"), self._ask("lshosts", "-gpu"), self._shape, options.gpu_model)
        partitions = []
        for name in options.partition.split(",") if options.partition else [None]:
            queue = self._ask("bqueues", "-l", name) if name else site.default_queue(self._ask("bqueues", "-l"))
            groups = site.queue_hosts(queue)
            members = set(self._ask("bhosts", "-w", *groups).split()) if groups else set()
            partitions.append(site.partition(name, kinds, queue, members))
        return partitions

    def command(self, submission: Submission) -> list[str]:
        job = request.describe(submission, self.conventions)
        options = {
            "-J": job.name,
            "-o": job.log,
            "-n": job.slots,
            "-R": job.requirement,
            "-gpu": ":".join(f"{key}={value}" for key, value in job.gpu.items()),
            "-W": job.minutes,
            "-M": job.mem_limit,
            "-q": job.queue,
            "-P": job.project,
            "-U": job.reservation,
        }
        given = [word for option, value in options.items() if value for word in (option, str(value))]
        return ["bsub", "-rn", *given, *job.extra]

    def job_command(self, submission: Submission) -> str:
        """LSF hands a job's command to a shell."""
        return shlex.join(["exec", "bash", str(submission.folder.script)])

    def submit(self, submission: Submission) -> str:
        argv, script = self.command(submission), f"#!/bin/bash\n{self.job_command(submission)}\n"
        output = self.commands.run(argv, environment(submission.environment), script)
        if match := re.search(r"Job <(\d+)> is submitted", f"{output.out}\n{output.err}"):
            return match[1]
        words = " ".join(f"{output.out} {output.err}".split()) or output.words
        is_refusal = output.code or "not submitted" in words
        raise SubmitError(states.refusal(words) if is_refusal else Refusal(Trouble.UNSURE, words))

    def status(self, jobs: Sequence[JobRef]) -> dict[str, Status]:
        ids = [job.job_id for job in jobs if job.job_id]
        # Without ids, bjobs lists all the user's jobs.
        columns = "jobid stat exit_reason pend_reason job_name"
        records = bjobs(self.commands, columns, ids if len(ids) == len(jobs) else [])
        rows = [(r["JOBID"], r["STAT"], r["EXIT_REASON"] or r["PEND_REASON"], r["JOB_NAME"]) for r in records]
        return statuses(jobs, rows, states.status)

    def cancel(self, jobs: Sequence[JobRef]) -> None:
        by_name = [["-J", job.name] for job in jobs if not job.job_id]
        for selection in filter(None, [[job.job_id for job in jobs if job.job_id], *by_name]):
            output = self._run(["bkill", *selection])
            if output.code and states.UNREACHABLE.search(output.words):
                raise Unavailable(output.words)
