"""Allocations through bsub, bjobs and bkill."""

import getpass
import json
import math
import os
import re
import shlex
import shutil
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace

import tenacity

from snakemake_gpu_executor.model.cluster import Partition
from snakemake_gpu_executor.model.request import SubmitOptions
from snakemake_gpu_executor.model.scheduling import AllocationSpec, Refusal, Status, SubmitFailure
from snakemake_gpu_executor.schedulers import devices
from snakemake_gpu_executor.schedulers.commands import Commands, Output, Unavailable
from snakemake_gpu_executor.schedulers.lsf import hosts, request, states
from snakemake_gpu_executor.schedulers.lsf.conventions import Conventions
from snakemake_gpu_executor.schedulers.lsf.queues import Queue
from snakemake_gpu_executor.schedulers.lsf.request import Form, LsfRequest
from snakemake_gpu_executor.schedulers.remembered import SEARCH_LASTS, Remembered
from snakemake_gpu_executor.schedulers.scheduler import Findings, JobRef, Scheduler, Submission, SubmitError, statuses

_OF_AN_OUTER_JOB = re.compile(
    r"LSB_(JOB(ID|INDEX|NAME|FILENAME)|(MCPU_)?HOSTS|DJOB_[A-Z]*FILE|DJOB_NUMPROC)|BSUB_QUIET"
)


def without_job(environ: Mapping[str, str]) -> dict[str, str]:
    kept = {name: value for name, value in environ.items() if not _OF_AN_OUTER_JOB.fullmatch(name)}
    devices.clear(kept)
    return kept


def environment(environ: Mapping[str, str]) -> dict[str, str]:
    # Without the first, commands retry for ever, and bsub sleeps for a minute at the limit on pending jobs.
    # Without the second, a job may run in /tmp.
    return without_job(environ) | {"LSB_NTRIES": "1", "LSB_EXIT_IF_CWD_NOTEXIST": "Y"}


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


def _may_be_about_form(refusal: Refusal) -> bool:
    is_unexplained = refusal.failure is SubmitFailure.UNKNOWN or states.BAD_SYNTAX.search(refusal.words)
    return bool(is_unexplained) and "not submitted" in refusal.words


class LsfCli(Scheduler):
    def __init__(self, conventions: Conventions, shape: hosts.HostShape) -> None:
        super().__init__()
        self.conventions = conventions
        self._shape = shape
        self._answers: dict[tuple[str, ...], str] = {}
        self._remembered = Remembered()
        self._forms: dict[str | None, Form] = {}  # by queue
        self._searched_at: dict[str, float] = {}  # by the refusal's words

    def environment(self, environ: Mapping[str, str]) -> Mapping[str, str]:
        return environment(environ)

    def _run(self, argv: Sequence[str]) -> Output:
        return self.commands.run(argv, environment(os.environ))

    def _ask(self, *argv: str) -> str:
        """Sites may hide or lack the commands that describe them, and then the settings must do."""
        if argv not in self._answers:
            asking = tenacity.Retrying(
                retry=tenacity.retry_if_result(lambda said: said.code and not states.FINAL.search(said.words)),
                stop=tenacity.stop_after_attempt(3),
                wait=tenacity.wait_fixed(0.5),
                retry_error_callback=lambda state: state.outcome and state.outcome.result(),
            )
            output = asking(self._run, argv) if shutil.which(argv[0]) else Output(0, "", "")
            if output.code and states.UNREACHABLE.search(output.words):
                raise Unavailable(output.words)
            self._answers[argv] = output.out
        return self._answers[argv]

    def version(self) -> str:
        return self._ask("lsid").partition("\n")[0]

    def is_outage(self, words: str) -> bool:
        return bool(states.UNREACHABLE.search(words))

    def _queues(self, options: SubmitOptions) -> dict[str | None, Queue]:
        if options.partition:
            return {name: Queue(self._ask("bqueues", "-l", name)) for name in options.partition.split(",")}
        if own := os.environ.get("LSB_DEFAULTQUEUE", "").split():
            return {None: Queue(self._ask("bqueues", "-l", own[0]))}
        return {None: Queue.default_in(self._ask("bqueues", "-l"))}

    def partitions(self, options: SubmitOptions) -> Sequence[Partition]:
        # -w keeps names whole, and -X lists each host of a group.
        listings = (("lshosts", "-gpu", "-w"), ("lshosts", "-gpu"), ("bhosts", "-gpu", "-w"))
        with_gpus = next((text for argv in listings if hosts.gpu_rows(text := self._ask(*argv))), "")
        sizes, slots = self._ask("lshosts", "-w"), self._ask("bhosts", "-w", "-X")
        kinds = hosts.kinds(sizes, with_gpus, slots, self._shape, options.gpu_model)
        partitions = []
        for name, queue in self._queues(options).items():
            used, left_out = (hosts.names_in(self._ask("bhosts", "-w", "-X", *n) if n else "") for n in queue.hosts())
            own = {host: kinds[host] for host in sorted((used & kinds.keys() or kinds.keys()) - left_out)}
            which = ["-w", "-u", getpass.getuser(), *(["-q", queue.name] if queue.name else [])]
            quotas = self._ask("blimits", "-a", *which) or self._ask("blimits", *which)  # -a adds those not in use
            limits = queue.limits(quotas, options.account, self.conventions.reserve_unit_mb)
            partitions.append(queue.partition(name, own, limits))
        return partitions

    def free_gpus(self) -> Mapping[str, int]:
        return hosts.free_gpus(self._ask("bhosts", "-gpu", "-w"))

    def _choices(self) -> list[Form]:
        site = self.conventions
        scopes = (True, False) if site.syntax == "gpu" and not site.is_scope_known else (False,)
        return [Form(scope, strict) for scope in scopes for strict in (False, True) if site.may_limit or not strict]

    def _key(self, queue: str | None) -> str:
        return f"{os.environ.get('LSF_ENVDIR', '')} {' '.join(self._ask('lsid').split())} {queue or ''}"

    def _form(self, queue: str | None) -> Form:
        if queue not in self._forms:
            choices, words = self._choices(), self._remembered.of(self._key(queue)).get("memory")
            self._forms[queue] = next((form for form in choices if form.in_words() == words), choices[0])
        return self._forms[queue]

    def request(self, submission: Submission, form: Form | None = None) -> LsfRequest:
        options = submission.spec.options
        has_low_limit = any(queue.default_mem_mb for queue in self._queues(options).values())
        return request.describe(submission, self.conventions, form or self._form(options.partition), has_low_limit)

    def accepted(self, submission: Submission) -> list[str]:
        return self._notes(submission.spec.options.partition)

    def _notes(self, queue: str | None) -> list[str]:
        form = self._form(queue)
        return [f"This site wants memory as {form.in_words()}; it is written that way."] * (form != self._choices()[0])

    def try_out(self, spec: AllocationSpec) -> Findings:
        """LSF has no dry run."""
        site = self.conventions
        spelling = {"lsf_syntax": site.syntax, "lsf_mem_scope": site.mem_scope, "lsf_mem_limit": site.mem_limit}
        return Findings(spelling, notes=self._notes(None))

    def command(self, submission: Submission) -> list[str]:
        return self._command(self.request(submission))

    def _command(self, job: LsfRequest) -> list[str]:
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
        return ["bsub", "-rn", *given, *["-hl"] * job.is_for_each_host, *job.extra]

    def job_command(self, submission: Submission) -> str:
        """LSF hands a job's command to a shell."""
        return shlex.join(["exec", "bash", str(submission.folder.script)])

    def submit(self, submission: Submission) -> str:
        """LSF has no dry run, so another form is tried for real, once the first has surely been refused."""
        queue = submission.spec.options.partition
        first, job = self._form(queue), self.request(submission)
        try:
            return self.send(submission, job)
        except SubmitError as error:
            refusal = error.refusal
        others = [form for form in self._choices() if self.request(submission, form) != job]
        is_new = time.monotonic() > self._searched_at.get(refusal.words, -math.inf) + SEARCH_LASTS
        if not (others and _may_be_about_form(refusal)):
            raise SubmitError(refusal)
        for form in (first, *others) if is_new else ():  # the first again, lest a passing fault be taken for a rule
            self._searched_at[refusal.words] = time.monotonic()
            try:
                job_id = self.send(submission, self.request(submission, form))
            except SubmitError as error:
                if not _may_be_about_form(error.refusal):
                    raise
            else:
                self._forms[queue] = form
                self._remembered.keep(self._key(queue), {"memory": form.in_words()})
                return job_id
        tried = "; ".join(form.in_words() for form in (first, *others))
        raise SubmitError(replace(refusal, words=f"{refusal.words} [Tried: {tried}.]"))

    def send(self, submission: Submission, job: LsfRequest) -> str:
        argv, script = self._command(job), f"#!/bin/bash\n{self.job_command(submission)}\n"
        output = self.commands.run(argv, environment(submission.environment), script)
        if match := re.search(r"Job <(\d+)> is submitted", f"{output.out}\n{output.err}"):
            return match[1]
        words = " ".join(f"{output.out} {output.err}".split()) or output.words
        is_refusal = output.code or "not submitted" in words
        raise SubmitError(states.refusal(words) if is_refusal else Refusal(SubmitFailure.UNSURE, words))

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
