"""Submits, watches and cancels allocations through sbatch, squeue and scancel."""

import os
import re
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import NamedTuple

from snakemake_gpu_executor.model.cluster import Partition
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.limits import Limits, across
from snakemake_gpu_executor.model.request import SubmitOptions
from snakemake_gpu_executor.model.scheduling import AllocationSpec, Phase, Refusal, Status, SubmitFailure
from snakemake_gpu_executor.schedulers.commands import Commands, Output, Unavailable
from snakemake_gpu_executor.schedulers.scheduler import (
    COMMENT_PREFIX,
    Findings,
    JobRef,
    Scheduler,
    Submission,
    SubmitError,
    statuses,
)
from snakemake_gpu_executor.schedulers.settings import SchedulerSettings
from snakemake_gpu_executor.schedulers.slurm import states, text
from snakemake_gpu_executor.schedulers.slurm.negotiation import SlurmNegotiator
from snakemake_gpu_executor.schedulers.slurm.site import SlurmSiteInfo, free_gpus
from snakemake_gpu_executor.schedulers.slurm.spelling import SlurmSpelling

# sbatch gets these standing choices of the user's. The other SBATCH_ variables would change the allocation's shape.
USER_DEFAULTS = ("SBATCH_ACCOUNT", "SBATCH_QOS", "SBATCH_RESERVATION", "SBATCH_WCKEY", "SBATCH_CONSTRAINT")
# The seconds to wait for the accounting database. They are few, since limits that cannot be read are inferred.
DATABASE_TIMEOUT = 10.0
# `doctor` tries at most this many pairs of account and QOS, each of which may take a whole search for a form.
MAX_ACCOUNT_QOS_PAIRS = 8

# Matches sbatch's line with the job id, with or without --parsable and a cluster's name.
_JOB_ID_LINE = re.compile(r"^(?:Submitted batch job )?(\d+)(?:;\S+| on cluster \S+)?\s*$", re.MULTILINE)
# Matches what `sbatch --test-only` prints if Slurm itself refuses, and no filter has added anything.
_SLURMS_OWN_REFUSAL = re.compile(r"allocation failure: [^:]*")
# The fields of `SqueueRow`. The name comes last, since it may hold the separator.
_SQUEUE_FORMAT = "%i|%T|%r|%a|%q|%S|%j"


class SqueueRow(NamedTuple):
    """What we ask Slurm about each of the user's jobs."""

    job_id: str
    state: str
    reason: str
    account: str
    qos: str
    start: str  # The local time at which the job has started or is expected to, or a text such as N/A.
    name: str


class _SlurmCluster(NamedTuple):
    site: SlurmSiteInfo
    negotiator: SlurmNegotiator


def long_options(submission: Submission) -> dict[str, str]:
    """Return the allocation as sbatch's long options, by name. Both clients start from these."""
    options = {
        "job-name": submission.name,
        # Slurm would take a % in the path for a placeholder.
        "output": str(submission.folder.log).replace("%", "%%"),
        "open-mode": "append",
    }
    return options | SlurmSpelling.from_text(submission.spelling).request_options(submission.spec)


def _sbatch_arguments(options: Mapping[str, str], spec: AllocationSpec, spelling: SlurmSpelling) -> list[str]:
    """Return the options as arguments, with those that every submission has and the rule's raw ones."""
    arguments = ["--no-requeue", "--export=ALL"]
    arguments += [f"--{name}={value}" for name, value in options.items()]
    if spelling.exclusive:
        arguments.append("--exclusive")
    arguments += spec.options.extra
    return arguments


class SlurmCli(Scheduler):
    """The client that runs Slurm's commands. A `cluster` of None is the local one."""

    def __init__(self, settings: SchedulerSettings) -> None:
        super().__init__()
        self._settings = settings
        self._clusters: dict[str | None, _SlurmCluster] = {}
        self._submitted_options: dict[str, SubmitOptions] = {}  # By the allocation's name.
        self._commented: set[JobRef] = set()  # These allocations had no comment but ours.

    def _run(self, argv: Sequence[str], cluster: str | None = None, commands: Commands | None = None) -> Output:
        program, *arguments = argv
        if cluster:
            arguments.insert(0, f"--clusters={cluster}")
        return (commands or self.commands).run([program, *arguments], text.without_slurm(os.environ))

    def version(self) -> str:
        return self._run(["sbatch", "--version"]).checked().strip()

    def is_outage(self, words: str) -> bool:
        return bool(text.UNREACHABLE.search(words))

    def environment(self, environ: Mapping[str, str]) -> Mapping[str, str]:
        return text.without_slurm(environ, keep=USER_DEFAULTS)

    # Describing the site

    def site(self, cluster: str | None) -> SlurmSiteInfo:
        """Return the cluster's description, which is read on the first call."""
        return self._cluster(cluster).site

    def _negotiator(self, options: SubmitOptions) -> SlurmNegotiator:
        return self._cluster(options.cluster).negotiator

    def _cluster(self, cluster: str | None) -> _SlurmCluster:
        if cluster not in self._clusters:
            # Of a list of clusters the first stands for the others, and for the keyword `all` the local one does.
            site = self._read_site(cluster.split(",")[0] if cluster and cluster.lower() != "all" else None)
            self._clusters[cluster] = _SlurmCluster(site, SlurmNegotiator(site, self._settings))
        return self._clusters[cluster]

    def _read_site(self, cluster: str | None) -> SlurmSiteInfo:
        config = self._run(["scontrol", "show", "config"], cluster).checked()
        partitions = self._run(["scontrol", "--all", "-o", "show", "partition"], cluster)
        nodes = self._run(["scontrol", "--all", "-o", "show", "node"], cluster)
        # A site may hide either list. Any other failure, or an empty answer, must not pass for that.
        shown = [output.checked() for output in (partitions, nodes) if not text.DENIED.search(output.err)]
        if not config or not all(shown):
            raise Unavailable("scontrol answered with nothing")
        query = partial(self._query_accounting, cluster)
        return SlurmSiteInfo(config, partitions.out, nodes.out, self._settings, query)

    def _query_accounting(self, cluster: str | None, *argv: str) -> str:
        """Return the output of a command that reads accounts or limits, or "" if it fails or is slow."""
        commands = Commands(DATABASE_TIMEOUT)
        # sacctmgr gets the cluster among its conditions.
        if argv[0] != "scontrol":
            cluster = None
        try:
            return self._run(argv, cluster, commands).checked()
        except GpuError:
            return ""

    def partitions(self, options: SubmitOptions) -> Sequence[Partition]:
        site, negotiator = self._cluster(options.cluster)
        return [negotiator.adjust_partition(partition, options) for partition in site.partitions(options)]

    def free_gpus(self) -> Mapping[str, int]:
        return free_gpus(self._run(["scontrol", "--all", "-d", "-o", "show", "node"]).out)

    # Submitting

    def spelling(self, spec: AllocationSpec) -> Mapping[str, str]:
        site, negotiator = self._cluster(spec.options.cluster)
        return negotiator.spelling(spec).as_text() | site.agent_settings()

    def command(self, submission: Submission) -> list[str]:
        spelling = SlurmSpelling.from_text(submission.spelling)
        arguments = _sbatch_arguments(long_options(submission), submission.spec, spelling)
        return ["sbatch", "--parsable", *arguments, str(submission.folder.script)]

    def submit(self, submission: Submission) -> str:
        output = self.commands.run(self.command(submission), self.environment(submission.environment))
        if output.code:
            raise SubmitError(states.refusal(output.message))
        job_ids = _JOB_ID_LINE.findall(output.out)
        if len(job_ids) != 1:
            # A site's banner may hold lines of digits too. The pool then finds the job by its name.
            raise SubmitError(Refusal(SubmitFailure.UNSURE, f"sbatch printed no single job id: {output.message}"))
        return str(job_ids[0])

    def accepted(self, submission: Submission) -> list[str]:
        spec = submission.spec
        self._submitted_options[submission.name] = spec.options
        return self._negotiator(spec.options).notes(spec, SlurmSpelling.from_text(submission.spelling))

    def sure_refusal(self, spec: AllocationSpec) -> str | None:
        refusal = self._dry_run(spec, os.environ)
        if not refusal or refusal.failure is not SubmitFailure.WRONG_OPTIONS:
            return None
        # A filter may use any of Slurm's errors, and may only want another form.
        return refusal.message if _SLURMS_OWN_REFUSAL.fullmatch(refusal.message) else None

    def options_to_follow(self, job_id: str) -> tuple[str, ...]:
        return (f"--dependency=afterany:{job_id}",)

    def options_for_mail(self, address: str) -> tuple[str, ...]:
        return ("--mail-type=END,FAIL", f"--mail-user={address}")

    # Changing a job

    def stop_following(self, job: JobRef) -> None:
        self._run(["scontrol", "update", f"JobId={job.job_id}", "Dependency="], job.cluster).checked()

    def set_comment(self, job: JobRef, comment: str) -> bool:
        if job not in self._commented:
            present = self._run(["squeue", "-h", f"--jobs={job.job_id}", "-o", "%k"], job.cluster).checked().strip()
            if present not in ("", "(null)") and not present.startswith(COMMENT_PREFIX):
                return False
            self._commented.add(job)
        argv = ["scontrol", "update", f"JobId={job.job_id}", f"Comment={COMMENT_PREFIX}{comment}"]
        output = self._run(argv, job.cluster)
        return not output.code or self.is_outage(output.message)

    # After a refusal

    def negotiate(self, submission: Submission, alone: AllocationSpec, refusal: Refusal) -> Refusal:
        return self._handle_refusal(alone, refusal, submission.environment)

    def _handle_refusal(self, spec: AllocationSpec, refusal: Refusal, environ: Mapping[str, str]) -> Refusal:
        """Find out what is behind a refusal, look for another form if that may help, and return the result."""
        if states.NO_ACCOUNT in refusal.message and self._lacks_account(spec, environ):
            return self._missing_account_refusal(spec, refusal)
        # A filter's "too many jobs" cannot mean a full queue if the user has none.
        is_filter_text = refusal.failure is SubmitFailure.QUEUE_FULL and not states.names_submit_limit(refusal.message)
        if is_filter_text and not self._user_has_jobs(spec):
            refusal = replace(refusal, failure=SubmitFailure.UNKNOWN)
        if not states.may_be_about_form(refusal):
            return refusal

        def is_accepted(request: AllocationSpec, spelling: SlurmSpelling) -> bool:
            refused = self._dry_run(request, environ, spelling)
            # Slurm counts the user's jobs after the filter has run, so a full queue means that the filter agreed.
            return not refused or states.names_submit_limit(refused.message)

        return self._negotiator(spec.options).negotiate(spec, refusal, is_accepted)

    def _user_has_jobs(self, spec: AllocationSpec) -> bool:
        argv = ["squeue", "-h", "--all", f"--user={os.getuid()}"]
        return bool(self._run(argv, spec.options.cluster).checked().strip())

    def _lacks_account(self, spec: AllocationSpec, environ: Mapping[str, str]) -> bool:
        """Return whether a refusal for too many submitted jobs really means that the site demands an account."""
        if spec.options.account or "SBATCH_ACCOUNT" in environ or self._user_has_jobs(spec):
            return False
        # The user's last job may have ended just now, so the request is tried once more.
        refused = self._dry_run(spec, environ)
        return refused is not None and states.NO_ACCOUNT in refused.message

    def _missing_account_refusal(self, spec: AllocationSpec, refusal: Refusal) -> Refusal:
        advice = "You have no jobs, so this is how the site asks for an account. Set slurm_account"
        if accounts := self.site(spec.options.cluster).accounting.user_accounts():
            advice += f" to one of {', '.join(sorted(accounts))}"
        return Refusal(SubmitFailure.WRONG_OPTIONS, f"{refusal.message}. {advice}.")

    def _dry_run(
        self,
        spec: AllocationSpec,
        environ: Mapping[str, str],
        spelling: SlurmSpelling | None = None,
    ) -> Refusal | None:
        """Return how a submission would be refused, or None if it would be accepted. Nothing is queued.

        The request is written in `spelling`, by default the one in use.
        """
        spelling = spelling or self._negotiator(spec.options).spelling(spec)
        options = {"job-name": self._settings.job_name_prefix, "output": os.devnull}
        options |= spelling.request_options(spec)
        argv = ["sbatch", "--test-only", *_sbatch_arguments(options, spec, spelling), "--wrap=true"]
        output = self.commands.run(argv, self.environment(environ))
        if not output.code or states.WOULD_WAIT.search(output.message):
            return None
        refusal = states.refusal(output.message)
        if refusal.failure is SubmitFailure.UNSURE:
            raise Unavailable(output.message)
        return refusal

    # For `doctor`

    def try_out(self, spec: AllocationSpec) -> Findings:
        """Find an account, a QOS and a form with which the site accepts the request, by dry runs."""
        refusals = []
        for account, qos in self._accounts_and_qos_to_try(spec.options.cluster):
            options = replace(spec.options, account=account or None, qos=qos or None)
            request = replace(spec, options=options)
            refusal = self._dry_run_with_negotiation(request)
            if not refusal or refusal.failure is SubmitFailure.QUEUE_FULL:
                return self._findings(request)
            refusals.append(refusal)
        return Findings(notes=[f"PROBLEM: the site refuses a small job. It said: {refusals[0].message}"])

    def _accounts_and_qos_to_try(self, cluster: str | None) -> list[tuple[str, str]]:
        """Return pairs of account and QOS, in which "" means none is given.

        Pairs that demand less of the user come first: nothing, then only an account, and the default before others.
        """
        accounting = self.site(cluster).accounting
        pairs = []
        for row in accounting.user_associations:
            pairs.append((row["Account"], ""))
            pairs += [(row["Account"], qos) for qos in row["QOS"].split(",")]
        default_account = accounting.default_account()

        def rank(pair: tuple[str, str]) -> tuple[bool, bool]:
            account, qos = pair
            return bool(qos), account != default_account

        return [("", ""), *sorted(pairs, key=rank)][:MAX_ACCOUNT_QOS_PAIRS]

    def _dry_run_with_negotiation(self, spec: AllocationSpec) -> Refusal | None:
        refusal = self._dry_run(spec, os.environ)
        if not refusal:
            return None
        refusal = self._handle_refusal(spec, refusal, os.environ)
        if refusal.failure is SubmitFailure.MISSPELLED:
            return self._dry_run(spec, os.environ)
        return refusal

    def _findings(self, accepted: AllocationSpec) -> Findings:
        negotiator = self._negotiator(accepted.options)
        spelling = negotiator.spelling(accepted)
        settings = {f"slurm_{field}": choice for field, choice in spelling.form._asdict().items()}
        resources = {}
        if accepted.options.account:
            resources["slurm_account"] = accepted.options.account
        if accepted.options.qos:
            resources["qos"] = accepted.options.qos
        return Findings(settings, resources, negotiator.notes(accepted, spelling))

    # Status and cancelling

    def status(self, jobs: Sequence[JobRef]) -> dict[str, Status]:
        # For a list of ids, squeue would fetch everyone's jobs, so it is asked for all of the user's.
        argv = ["squeue", "-h", "--all", "--states=all", f"--user={os.getuid()}", "-o", _SQUEUE_FORMAT]
        columns = len(SqueueRow._fields)
        found: dict[str, Status] = {}
        for cluster, cluster_jobs in _by_cluster(jobs).items():
            rows = []
            for line in self._run(argv, cluster).checked().splitlines():
                cells = line.split("|", columns - 1)
                if len(cells) == columns:
                    rows.append(SqueueRow(*cells))
            found |= self.read_rows(cluster_jobs, rows)
        return found

    def read_rows(self, jobs: Sequence[JobRef], rows: Sequence[SqueueRow]) -> dict[str, Status]:
        """Return the status of each of the jobs that has a row, by the job's name."""
        rows = [row for row in rows if row.state != states.REVOKED]
        rows_by_id = {row.job_id: row for row in rows}
        found = statuses(jobs, [(row.job_id, row.state, row.reason, row.name) for row in rows], states.status)
        return {
            name: replace(
                status,
                limits=self._changed_limits(name, rows_by_id[status.job_id]),
                starts_in=_seconds_until(rows_by_id[status.job_id].start) if status.phase is Phase.PENDING else None,
            )
            for name, status in found.items()
        }

    def _changed_limits(self, name: str, row: SqueueRow) -> Limits | None:
        """Return the allocation's limits if a filter has given it an account or QOS with other limits, else None."""
        requested = self._submitted_options.get(name)
        if requested is None:
            return None
        site = self.site(requested.cluster)
        given = replace(requested, account=row.account, qos=row.qos)
        expected = [partition.limits for partition in site.target_partitions(requested)]
        actual = [partition.limits for partition in site.target_partitions(given)]
        if actual == expected or not site.accounting.qos(row.qos):
            return None
        return across(actual)

    def cancel(self, jobs: Sequence[JobRef]) -> None:
        for cluster, cluster_jobs in _by_cluster(jobs).items():
            if job_ids := [job.job_id for job in cluster_jobs if job.job_id]:
                self._scancel(job_ids, cluster)
            for job in cluster_jobs:
                if not job.job_id:
                    self._scancel([f"--user={os.getuid()}", f"--name={job.name}"], cluster)

    def _scancel(self, selection: Sequence[str], cluster: str | None) -> None:
        """Run scancel. Only an outage is an error, since a job may have ended already."""
        output = self._run(["scancel", *selection], cluster)
        if text.UNREACHABLE.search(output.err):
            raise Unavailable(output.message)


def _seconds_until(start: str) -> float | None:
    try:
        return round(datetime.fromisoformat(start).timestamp() - time.time())
    except ValueError:
        return None


def _by_cluster(jobs: Sequence[JobRef]) -> dict[str | None, list[JobRef]]:
    groups = defaultdict(list)
    for job in sorted(jobs, key=lambda job: job.cluster or ""):
        groups[job.cluster].append(job)
    return groups
