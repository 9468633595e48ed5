"""The two clients that submit, follow and cancel allocations on LSF.

`LsfCli` uses bsub, bjobs and bkill. `LsfApi` uses pythonlsf for the requests
that it is known to express. Both learn of the site from LSF's commands.
"""

import getpass
import json
import math
import os
import re
import shlex
import shutil
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace

import tenacity

from snakemake_gpu_executor.model.cluster import NodeType, Partition
from snakemake_gpu_executor.model.request import SubmitOptions
from snakemake_gpu_executor.model.scheduling import AllocationSpec, Refusal, Status, SubmitFailure
from snakemake_gpu_executor.schedulers import devices
from snakemake_gpu_executor.schedulers.bindings import ThroughBinding
from snakemake_gpu_executor.schedulers.commands import Commands, Output, Unavailable
from snakemake_gpu_executor.schedulers.lsf import site, states
from snakemake_gpu_executor.schedulers.lsf.request import LsfRequest, MemoryForm, build_request, wrong_options
from snakemake_gpu_executor.schedulers.lsf.site import Conventions, HostSettings, LsfQueue
from snakemake_gpu_executor.schedulers.remembered import SEARCH_INTERVAL, Remembered
from snakemake_gpu_executor.schedulers.scheduler import Findings, JobRef, Scheduler, Submission, SubmitError, statuses

# How often a query about the site is tried. Its answer is kept for the run, so
# one passing fault would otherwise look like a site without GPUs.
QUERY_ATTEMPTS = 3
# The seconds between those attempts.
QUERY_PAUSE = 0.5
# The commands that may list each host's GPUs, in the order in which they are
# tried. -w keeps names whole.
_GPU_LISTINGS = (
    ("lshosts", "-gpu", "-w"),
    ("lshosts", "-gpu"),
    ("bhosts", "-gpu", "-w"),
)
# The variables of a job that Snakemake itself runs in, and BSUB_QUIET, which
# would keep bsub from printing the new job's id.
_MISLEADING_VARIABLES = re.compile(
    r"LSB_(JOB(ID|INDEX|NAME|FILENAME)|(MCPU_)?HOSTS|DJOB_[A-Z]*FILE|DJOB_NUMPROC)|BSUB_QUIET"
)


def without_job(environ: Mapping[str, str]) -> dict[str, str]:
    """Return the environment without the ids, hosts and GPUs of the LSF job that it comes from."""
    kept = {name: value for name, value in environ.items() if not _MISLEADING_VARIABLES.fullmatch(name)}
    devices.clear(kept)
    return kept


def command_environment(environ: Mapping[str, str]) -> dict[str, str]:
    """Return the environment for LSF's commands, which bsub also passes on to the job."""
    return without_job(environ) | {
        # Without this, commands retry for ever, and bsub sleeps for a minute at
        # the limit on pending jobs.
        "LSB_NTRIES": "1",
        # Without this, a job that cannot reach its directory runs in /tmp.
        "LSB_EXIT_IF_CWD_NOTEXIST": "Y",
    }


def bjobs(commands: Commands, columns: str, job_ids: Sequence[str]) -> list[dict[str, str]]:
    """Return a record for each of the jobs that LSF knows, or without ids, for all the user's jobs."""
    argv = ["bjobs", "-a", "-o", columns, "-json", *job_ids]
    output = commands.run(argv, command_environment(os.environ))
    # The exit code says nothing useful, and messages may come before the JSON.
    try:
        answer, _ = json.JSONDecoder().raw_decode(output.out, output.out.index("{"))
        return [record for record in answer["RECORDS"] if "ERROR" not in record]
    except (ValueError, KeyError):
        found_none = re.search(r"is not found|No .*job found", output.message)
        if found_none and not states.UNREACHABLE.search(output.message):
            return []
        raise Unavailable(output.message) from None


def _bsub_command(request: LsfRequest) -> list[str]:
    options = {
        "-J": request.name,
        "-o": request.log,
        "-n": request.slots,
        "-R": request.requirement,
        "-gpu": ":".join(f"{key}={value}" for key, value in request.gpu.items()),
        "-W": request.minutes,
        "-M": request.mem_limit,
        "-q": request.queue,
        "-P": request.project,
        "-U": request.reservation,
    }
    # -rn keeps LSF from running the allocation again after a host's failure,
    # whatever the queue says. The pool reruns jobs itself.
    argv = ["bsub", "-rn"]
    for option, value in options.items():
        if value:
            argv += [option, str(value)]
    if request.is_for_each_host:
        argv.append("-hl")
    return [*argv, *request.extra]


def _job_command(submission: Submission) -> str:
    """Return the command that runs the allocation's script, quoted for the shell that LSF hands it to."""
    return shlex.join(["exec", "bash", str(submission.folder.script)])


def _check_reachable(output: Output) -> None:
    if output.code and states.UNREACHABLE.search(output.message):
        raise Unavailable(output.message)


def _is_worth_repeating(output: Output) -> bool:
    return output.code != 0 and not states.FINAL.search(output.message)


def _last_output(attempts: tenacity.RetryCallState) -> Output:
    assert attempts.outcome
    output: Output = attempts.outcome.result()
    return output


class LsfCli(Scheduler):
    """The client for `--gpu-client cli`."""

    def __init__(self, conventions: Conventions, host_settings: HostSettings, named_queues: Sequence[str] = ()) -> None:
        """`named_queues` are those of --gpu-partitions."""
        super().__init__()
        self._named_queues = named_queues
        self.conventions = conventions
        self._host_settings = host_settings
        # The output of each query about the site, by its command line.
        self._answers: dict[tuple[str, ...], str] = {}
        self._remembered = Remembered()
        # The memory form in use for each queue. None is the default queue.
        self._forms: dict[str | None, MemoryForm] = {}
        # When other forms were last tried, by the message of the refusal.
        self._searched_at: dict[str, float] = {}

    def environment(self, environ: Mapping[str, str]) -> Mapping[str, str]:
        return command_environment(environ)

    def is_outage(self, words: str) -> bool:
        return bool(states.UNREACHABLE.search(words))

    def _run(self, argv: Sequence[str]) -> Output:
        return self.commands.run(argv, command_environment(os.environ))

    # The site

    def _query(self, *argv: str) -> str:
        """Return the output of a command that describes the site, which is asked only once.

        Sites may hide or lack such a command. That is no error, and then the
        settings must do.
        """
        if argv in self._answers:
            return self._answers[argv]
        text = ""
        if shutil.which(argv[0]):
            retrying = tenacity.Retrying(
                retry=tenacity.retry_if_result(_is_worth_repeating),
                stop=tenacity.stop_after_attempt(QUERY_ATTEMPTS),
                wait=tenacity.wait_fixed(QUERY_PAUSE),
                retry_error_callback=_last_output,
            )
            output = retrying(self._run, argv)
            _check_reachable(output)
            text = output.out
        self._answers[argv] = text
        return text

    def version(self) -> str:
        first_line, _, _ = self._query("lsid").partition("\n")
        return first_line

    def partitions(self, options: SubmitOptions) -> Sequence[Partition]:
        all_hosts = site.node_types(
            gpu_listing=self._gpu_listing(),
            lshosts=self._query("lshosts", "-w"),
            bhosts=self._query("bhosts", "-w", "-X"),
            settings=self._host_settings,
            model=options.gpu_model,
        )
        partitions = []
        queues = self._queues(options)
        for name, queue in queues.items():
            hosts = self._hosts_of(queue, all_hosts)
            limits = queue.limits(
                self._quotas_in(queue),
                project=options.account,
                unit_mb=self.conventions.reserve_unit_mb,
            )
            # LSF publishes no prices, and sites charge more for queues that are served first.
            may_cost_more = queue.priority > queues.get(None, queue).priority
            partitions.append(replace(queue.partition(name, hosts, limits), may_cost_more=may_cost_more))
        return partitions

    def free_gpus(self) -> Mapping[str, int]:
        return site.free_gpus(self._query("bhosts", "-gpu", "-w"))

    def _gpu_listing(self) -> str:
        for argv in _GPU_LISTINGS:
            listing = self._query(*argv)
            if site.gpus_by_host(listing):
                return listing
        return ""

    def _queues(self, options: SubmitOptions) -> dict[str | None, LsfQueue]:
        """Return the queues that the options name. Or else return the default queue under None, and the others."""
        if options.partition:
            return {name: self._queue(name) for name in options.partition.split(",")}
        listed = LsfQueue.all_in(self._query("bqueues", "-l"))
        if users_defaults := os.environ.get("LSB_DEFAULTQUEUE", "").split():
            default = self._queue(users_defaults[0])
        else:
            default = next((queue for queue in listed if queue.is_default), LsfQueue(""))
        others = {queue.name: queue for queue in listed if queue.name != default.name}
        return {None: default, **others, **{name: self._queue(name) for name in self._named_queues}}

    def _queue(self, name: str) -> LsfQueue:
        return LsfQueue(self._query("bqueues", "-l", name))

    def _hosts_of(self, queue: LsfQueue, all_hosts: Mapping[str, NodeType]) -> dict[str, NodeType]:
        """Return the hosts that the queue uses. One that names no known host is taken to use all."""
        named = queue.hosts()
        used = self._expand_groups(named.used) & set(all_hosts)
        if not used:
            used = set(all_hosts)
        used -= self._expand_groups(named.excluded)
        return {host: all_hosts[host] for host in sorted(used)}

    def _expand_groups(self, names: Sequence[str]) -> set[str]:
        if not names:
            return set()
        # -X lists each host of a group.
        return site.host_names(self._query("bhosts", "-w", "-X", *names))

    def _quotas_in(self, queue: LsfQueue) -> str:
        """Return what blimits prints for this user in the queue."""
        selection = ["-w", "-u", getpass.getuser()]
        if queue.name:
            selection += ["-q", queue.name]
        # -a adds the quotas that are not in use.
        return self._query("blimits", "-a", *selection) or self._query("blimits", *selection)

    # Memory forms

    def _possible_forms(self) -> list[MemoryForm]:
        """Return the forms that this site may want, the likeliest first."""
        conventions = self.conventions
        # The other syntaxes are for releases that do not know /host.
        if conventions.syntax == "gpu" and not conventions.is_scope_known:
            lenient = [MemoryForm(names_scope=True), MemoryForm(names_scope=False)]
        else:
            lenient = [MemoryForm(names_scope=False)]
        forms = []
        for form in lenient:
            forms.append(form)
            if conventions.may_limit:
                forms.append(form._replace(is_strict=True))
        return forms

    def _site_key(self, queue: str | None) -> str:
        """Return the key under which the form of this cluster and queue is remembered."""
        folder = os.environ.get("LSF_ENVDIR", "")
        cluster = " ".join(self._query("lsid").split())
        return f"{folder} {cluster} {queue or ''}"

    def _form_for(self, queue: str | None) -> MemoryForm:
        """Return the form that the queue has accepted, in this run or an earlier one, or else the likeliest."""
        if queue not in self._forms:
            forms = self._possible_forms()
            remembered = self._remembered.of(self._site_key(queue)).get("memory")
            matching = [form for form in forms if form.describe() == remembered]
            self._forms[queue] = matching[0] if matching else forms[0]
        return self._forms[queue]

    def _notes_on_form(self, queue: str | None) -> list[str]:
        form = self._form_for(queue)
        if form == self._possible_forms()[0]:
            return []
        return [f"This site wants memory as {form.describe()}; it is written that way."]

    def accepted(self, submission: Submission) -> list[str]:
        return self._notes_on_form(submission.spec.options.partition)

    def try_out(self, spec: AllocationSpec) -> Findings:
        """Report the conventions and what is remembered, since LSF has no dry run."""
        spelling = {
            "lsf_syntax": self.conventions.syntax,
            "lsf_mem_scope": self.conventions.mem_scope,
            "lsf_mem_limit": self.conventions.mem_limit,
        }
        return Findings(spelling, notes=self._notes_on_form(None))

    # Allocations

    def _request(self, submission: Submission, form: MemoryForm | None = None) -> LsfRequest:
        """Write the submission in LSF's terms, by default in its queue's form."""
        options = submission.spec.options
        queues = self._queues(options).values()
        if form is None:
            form = self._form_for(options.partition)
        has_default_limit = any(queue.default_mem_mb for queue in queues)
        return build_request(submission, self.conventions, form, has_default_limit=has_default_limit)

    def command(self, submission: Submission) -> list[str]:
        return _bsub_command(self._request(submission))

    def submit(self, submission: Submission) -> str:
        """Submit in the queue's form. If that is surely refused, and may be the cause, try the others."""
        first_form = self._form_for(submission.spec.options.partition)
        request = self._request(submission, first_form)
        try:
            return self._send(submission, request)
        except SubmitError as error:
            refusal = error.refusal

        other_forms = [form for form in self._possible_forms() if self._request(submission, form) != request]
        if not other_forms or not states.may_be_about_form(refusal):
            raise SubmitError(refusal)
        # The first form is tried again, lest a passing fault be taken for a rule.
        forms = [first_form, *other_forms]
        # The pool retries a refused request, and not every retry should try all forms.
        searched_at = self._searched_at.get(refusal.message, -math.inf)
        if time.monotonic() > searched_at + SEARCH_INTERVAL:
            job_id = self._search_forms(submission, forms, refusal)
            if job_id is not None:
                return job_id
        tried = "; ".join(form.describe() for form in forms)
        raise SubmitError(replace(refusal, message=f"{refusal.message} [Tried: {tried}.]"))

    def _search_forms(self, submission: Submission, forms: Sequence[MemoryForm], refusal: Refusal) -> str | None:
        """Submit in each form until one is accepted, and remember that. Returns the job id, or None.

        LSF has no dry run, so these are real submissions.
        """
        queue = submission.spec.options.partition
        for form in forms:
            self._searched_at[refusal.message] = time.monotonic()
            try:
                job_id = self._send(submission, self._request(submission, form))
            except SubmitError as error:
                if not states.may_be_about_form(error.refusal):
                    raise
                continue
            self._forms[queue] = form
            self._remembered.keep(self._site_key(queue), {"memory": form.describe()})
            return job_id
        return None

    def _send(self, submission: Submission, request: LsfRequest) -> str:
        """Submit the request once, and return the job id. Raises `SubmitError`."""
        output = self.commands.run(
            _bsub_command(request),
            env=command_environment(submission.environment),
            stdin=f"#!/bin/bash\n{_job_command(submission)}\n",
        )
        # The id may be on either stream, after lines of the site's own.
        printed = f"{output.out}\n{output.err}"
        if match := re.search(r"Job <(\d+)> is submitted", printed):
            return match[1]
        message = " ".join(printed.split()) or output.message
        # At some sites bsub exits with 0 after a refusal.
        if output.code or "not submitted" in message:
            raise SubmitError(states.refusal(message))
        raise SubmitError(Refusal(SubmitFailure.UNSURE, message))

    def options_to_follow(self, job_id: str) -> tuple[str, ...]:
        return ("-w", f"ended({job_id})")

    def stop_following(self, job: JobRef) -> None:
        self._run(["bmod", "-wn", str(job.job_id)]).checked()

    def options_for_mail(self, address: str) -> tuple[str, ...]:
        return ("-N", "-u", address)

    def status(self, jobs: Sequence[JobRef]) -> dict[str, Status]:
        ids = [job.job_id for job in jobs if job.job_id]
        if len(ids) < len(jobs):
            # A job without an id is found by its name, among all the user's jobs.
            ids = []
        rows = []
        for record in bjobs(self.commands, "jobid stat exit_reason pend_reason job_name", ids):
            reason = record["EXIT_REASON"] or record["PEND_REASON"]
            rows.append((record["JOBID"], record["STAT"], reason, record["JOB_NAME"]))
        return statuses(jobs, rows, states.status)

    def cancel(self, jobs: Sequence[JobRef]) -> None:
        # bkill also fails for a job that has ended, which is no error here.
        ids = [job.job_id for job in jobs if job.job_id]
        if ids:
            _check_reachable(self._run(["bkill", *ids]))
        for job in jobs:
            if not job.job_id:
                _check_reachable(self._run(["bkill", "-J", job.name]))


class LsfApi(ThroughBinding, LsfCli):
    """The client for `--gpu-client api`.

    What pythonlsf cannot express with certainty is refused if the user asked
    for it, and submitted with bsub if the site or the plugin added it.
    """

    binding = "snakemake_gpu_executor.schedulers.lsf.binding"
    classify = staticmethod(states.refusal)

    def _send(self, submission: Submission, request: LsfRequest) -> str:
        if unsupported := _unsupported_option(request):
            raise wrong_options(f"pythonlsf cannot express {unsupported} with certainty. Use --gpu-client cli.")
        if self._part_that_needs_bsub(request):
            return super()._send(submission, request)
        job = asdict(request)
        job["gpus"] = submission.spec.size.gpus if request.gpu else 0
        job["command"] = _job_command(submission)
        return self.submit_job(job, submission)

    def _part_that_needs_bsub(self, request: LsfRequest) -> str | None:
        """Name what pythonlsf cannot express and the user could not leave out, or return None."""
        if request.gpu.get("mode") == "shared":
            return "GPUs in shared mode"
        if request.gpu and self.conventions.reserves_per_task:
            return "GPUs for each host, where LSF reserves for each task"
        if request.mem_limit:
            return "a memory limit"
        return None

    def accepted(self, submission: Submission) -> list[str]:
        notes = super().accepted(submission)
        if part := self._part_that_needs_bsub(self._request(submission)):
            notes.append(
                f"pythonlsf cannot express {part} with certainty, so such allocations are submitted with bsub."
            )
        return notes

    def status(self, jobs: Sequence[JobRef]) -> dict[str, Status]:
        return statuses(jobs, self.about("status", jobs), states.status)

    def cancel(self, jobs: Sequence[JobRef]) -> None:
        self.about("cancel", jobs)


def _unsupported_option(request: LsfRequest) -> str | None:
    """Name the first of the user's options that pythonlsf cannot express, or return None."""
    # The API's mode 3 grants exclusive GPUs, presumably as exclusive_process. No
    # other value is documented. Shared mode is left to bsub.
    supported = (("j_exclusive", "yes"), ("mode", "exclusive_process"), ("mode", "shared"))
    for key, value in request.gpu.items():
        if key != "num" and (key, value) not in supported:
            return f"the GPU option {key}={value}"
    if request.extra:
        return f"lsf_extra ({' '.join(request.extra)})"
    if request.reservation:
        return "a reservation"
    return None
