"""Allocations through sbatch, squeue and scancel."""

import itertools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce

from snakemake_gpu_executor.model.cluster import Partition
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.limits import Limits
from snakemake_gpu_executor.model.request import SubmitOptions
from snakemake_gpu_executor.model.scheduling import AllocationSpec, Refusal, Status, SubmitFailure
from snakemake_gpu_executor.schedulers.commands import Commands, Output, Unavailable
from snakemake_gpu_executor.schedulers.scheduler import Findings, JobRef, Scheduler, Submission, SubmitError, statuses
from snakemake_gpu_executor.schedulers.settings import SchedulerSettings
from snakemake_gpu_executor.schedulers.slurm import nodes, states, text
from snakemake_gpu_executor.schedulers.slurm.forms import Forms
from snakemake_gpu_executor.schedulers.slurm.site import Site
from snakemake_gpu_executor.schedulers.slurm.spelling import Spelling

# The user's standing choices. The other SBATCH_ variables would change the allocation's shape.
USER_DEFAULTS = ("SBATCH_ACCOUNT", "SBATCH_QOS", "SBATCH_RESERVATION", "SBATCH_WCKEY", "SBATCH_CONSTRAINT")
DATABASE_TIMEOUT = 10.0
MAX_STANDINGS = 8  # pairs of account and QOS that `doctor` tries


def request_options(spec: AllocationSpec, spelling: Spelling) -> dict[str, str]:
    options = spec.options
    chosen = {
        "nodes": spec.nodes,
        "ntasks-per-node": 1,
        "cpus-per-task": spec.size.cpus,
        **spelling.options(spec),
        "account": options.account,
        "qos": options.qos,
        "reservation": options.reservation,
        "constraint": options.constraint,
        "clusters": options.cluster,
        "exclude": ",".join(sorted(options.exclude)),
    }
    return {name: str(value) for name, value in chosen.items() if value}


def long_options(submission: Submission) -> dict[str, str]:
    """The allocation as sbatch's long options. Both clients start from this."""
    log = {"output": str(submission.folder.log).replace("%", "%%"), "open-mode": "append"}
    return {"job-name": submission.name, **log, **request_options(submission.spec, Spelling.read(submission.spelling))}


def _words(options: Mapping[str, str], spec: AllocationSpec, spelling: Spelling) -> list[str]:
    given = [f"--{name}={value}" for name, value in options.items()]
    return ["--no-requeue", "--export=ALL", *given, *["--exclusive"] * spelling.exclusive, *spec.options.extra]


class SlurmCli(Scheduler):
    def __init__(self, settings: SchedulerSettings) -> None:
        super().__init__()
        self._settings = settings
        self._sites: dict[str | None, tuple[Site, Forms]] = {}
        self._submitted: dict[str, SubmitOptions] = {}  # by name

    def _run(self, argv: Sequence[str], cluster: str | None = None, commands: Commands | None = None) -> Output:
        on_cluster = [f"--clusters={cluster}"] if cluster else []
        return (commands or self.commands).run([argv[0], *on_cluster, *argv[1:]], text.without_slurm(os.environ))

    def version(self) -> str:
        return self._run(["sbatch", "--version"]).checked().strip()

    def is_outage(self, words: str) -> bool:
        return bool(text.UNREACHABLE.search(words))

    def site(self, cluster: str | None) -> tuple[Site, Forms]:
        if cluster not in self._sites:
            first = cluster and cluster.split(",")[0]
            config = self._run(["scontrol", "show", "config"], first).checked()
            answers = [self._run(["scontrol", "--all", "-o", "show", what], first) for what in ("partition", "node")]
            listed = [answer.checked() for answer in answers if not text.DENIED.search(answer.err)]
            if not all([config, *listed]):
                raise Unavailable("scontrol answered with nothing")
            site = Site(config, answers[0].out, answers[1].out, self._settings, partial(self._ask_if_allowed, first))
            self._sites[cluster] = site, Forms(site, self._settings)
        return self._sites[cluster]

    def _ask_if_allowed(self, cluster: str | None, *argv: str) -> str:
        """Limits that cannot be read are inferred, so a run does not wait for the database."""
        commands = Commands()
        commands.timeout = DATABASE_TIMEOUT
        try:
            return self._run(argv, cluster if argv[0] == "scontrol" else None, commands).checked()
        except GpuError:
            return ""

    def partitions(self, options: SubmitOptions) -> Sequence[Partition]:
        site, forms = self.site(options.cluster)
        return [forms.applied_to(partition, options) for partition in site.partitions(options)]

    def spelling(self, spec: AllocationSpec) -> Mapping[str, str]:
        site, forms = self.site(spec.options.cluster)
        return forms.spelling(spec).as_text() | site.for_agents()

    def negotiate(self, submission: Submission, alone: AllocationSpec, refusal: Refusal) -> Refusal:
        return self._negotiate(alone, refusal, submission.environment)

    def _negotiate(self, spec: AllocationSpec, refusal: Refusal, environ: Mapping[str, str]) -> Refusal:
        if states.NO_ACCOUNT in refusal.words and self._lacks_account(spec, environ):
            own = self.site(spec.options.cluster)[0].accounting.own
            which = f" to one of {', '.join(sorted({row['Account'] for row in own}))}" if own else ""
            fix = f"You have no jobs, so this is how the site asks for an account. Set slurm_account{which}."
            return Refusal(SubmitFailure.WRONG_OPTIONS, f"{refusal.words}. {fix}")
        if (
            refusal.failure is SubmitFailure.QUEUE_FULL
            and not states.is_full(refusal.words)
            and not self._has_jobs(spec)
        ):
            refusal = replace(refusal, failure=SubmitFailure.UNKNOWN)
        if not states.may_be_about_form(refusal):
            return refusal

        def passes(one: AllocationSpec, spelling: Spelling) -> bool:
            again = self._dry_run(one, spelling, environ)
            return not again or states.is_full(again.words)  # Slurm counts jobs after the filter

        return self.site(spec.options.cluster)[1].negotiate(spec, refusal, passes)

    def _has_jobs(self, spec: AllocationSpec) -> bool:
        argv = ["squeue", "-h", "--all", f"--user={os.getuid()}"]
        return bool(self._run(argv, spec.options.cluster).checked().strip())

    def _lacks_account(self, spec: AllocationSpec, environ: Mapping[str, str]) -> bool:
        options = spec.options
        if options.account or "SBATCH_ACCOUNT" in environ or self._has_jobs(spec):
            return False
        # The last job may have ended just now.
        again = self._dry_run(spec, self.site(options.cluster)[1].spelling(spec), environ)
        return again is not None and states.NO_ACCOUNT in again.words

    def _dry_run(self, spec: AllocationSpec, spelling: Spelling, environ: Mapping[str, str]) -> Refusal | None:
        """It passes the filter and the limits as a submission does, and queues nothing."""
        options = {"job-name": self._settings.job_name_prefix, "output": os.devnull, **request_options(spec, spelling)}
        argv = ["sbatch", "--test-only", *_words(options, spec, spelling), "--wrap=true"]
        output = self.commands.run(argv, self.environment(environ))
        if not output.code or states.WOULD_WAIT.search(output.words):
            return None
        if (refusal := states.refusal(output.words)).failure is SubmitFailure.UNSURE:
            raise Unavailable(output.words)
        return refusal

    def accepted(self, submission: Submission) -> list[str]:
        self._submitted[submission.name] = submission.spec.options
        forms = self.site(submission.spec.options.cluster)[1]
        return forms.notes(submission.spec, Spelling.read(submission.spelling))

    def try_out(self, spec: AllocationSpec) -> Findings:
        site, forms = self.site(spec.options.cluster)
        standings = [(row["Account"], qos) for row in site.accounting.own for qos in ("", *row["QOS"].split(","))]
        default, refusals = site.accounting.default_account(), []
        standings.sort(key=lambda pair: (bool(pair[1]), pair[0] != default))
        for account, qos in [("", ""), *standings][:MAX_STANDINGS]:
            tried = replace(spec, options=replace(spec.options, account=account or None, qos=qos or None))
            refusal = self._dry_run(tried, forms.spelling(tried), os.environ)
            if refusal and (refusal := self._negotiate(tried, refusal, os.environ)).failure is SubmitFailure.MISSPELLED:
                refusal = self._dry_run(tried, forms.spelling(tried), os.environ)
            if not refusal or refusal.failure is SubmitFailure.QUEUE_FULL:
                spelling = forms.spelling(tried)
                resources = {name: value for name, value in (("slurm_account", account), ("qos", qos)) if value}
                settings = {f"slurm_{name}": value for name, value in spelling.form._asdict().items()}
                return Findings(settings, resources, forms.notes(tried, spelling))
            refusals.append(refusal.words)
        return Findings(notes=[f"PROBLEM: the site refuses a small job. It said: {refusals[0]}"])

    def free_gpus(self) -> Mapping[str, int]:
        return nodes.free_gpus(self._run(["scontrol", "--all", "-d", "-o", "show", "node"]).out)

    def command(self, submission: Submission) -> list[str]:
        words = _words(long_options(submission), submission.spec, Spelling.read(submission.spelling))
        return ["sbatch", "--parsable", *words, str(submission.folder.script)]

    def environment(self, environ: Mapping[str, str]) -> Mapping[str, str]:
        return text.without_slurm(environ, keep=USER_DEFAULTS)

    def submit(self, submission: Submission) -> str:
        output = self.commands.run(self.command(submission), self.environment(submission.environment))
        if output.code:
            raise SubmitError(states.refusal(output.words))
        # A site's banner may hold lines of digits too; the name settles it if there are several.
        ids = re.findall(r"^(?:Submitted batch job )?(\d+)(?:;\S+| on cluster \S+)?\s*$", output.out, re.MULTILINE)
        if len(ids) != 1:
            raise SubmitError(Refusal(SubmitFailure.UNSURE, f"sbatch printed no single job id: {output.words}"))
        return str(ids[0])

    def status(self, jobs: Sequence[JobRef]) -> dict[str, Status]:
        found: dict[str, Status] = {}
        for cluster, alike in _by_cluster(jobs):
            # For a list of ids, squeue would fetch everyone's jobs.
            argv = ["squeue", "-h", "--all", "--states=all", f"--user={os.getuid()}", "-o", "%i|%T|%r|%a|%q|%j"]
            rows = [line.split("|", 5) for line in self._run(argv, cluster).checked().splitlines()]
            found |= self.read_rows(alike, [row for row in rows if len(row) == 6])
        return found

    def read_rows(self, jobs: Sequence[JobRef], rows: Sequence[Sequence[str]]) -> dict[str, Status]:
        """Each is id, state, reason, account, QOS and name."""
        rows = [row for row in rows if row[1] != states.REVOKED]
        found = statuses(jobs, [(*row[:3], row[5]) for row in rows], states.status)
        standings = {row[0]: row[3:5] for row in rows}
        return {name: replace(s, limits=self._moved_to(name, *standings[s.job_id])) for name, s in found.items()}

    def _moved_to(self, name: str, account: str, qos: str) -> Limits | None:
        """The limits that hold, if a filter has given the job an account or QOS with others."""
        if (asked := self._submitted.get(name)) is None:
            return None
        site = self.site(asked.cluster)[0]
        thought, real = ([p.limits for p in site.chosen(o)] for o in (asked, replace(asked, account=account, qos=qos)))
        return reduce(Limits.or_else, real) if real != thought and site.accounting.qos(qos) else None

    def cancel(self, jobs: Sequence[JobRef]) -> None:
        for cluster, alike in _by_cluster(jobs):
            selections = [[f"--user={os.getuid()}", f"--name={job.name}"] for job in alike if not job.job_id]
            for selection in filter(None, [[job.job_id for job in alike if job.job_id], *selections]):
                output = self._run(["scancel", *selection], cluster)
                if text.UNREACHABLE.search(output.err):
                    raise Unavailable(output.words)


def _by_cluster(jobs: Sequence[JobRef]) -> Iterator[tuple[str | None, list[JobRef]]]:
    for cluster, alike in itertools.groupby(sorted(jobs, key=lambda j: j.cluster or ""), lambda j: j.cluster):
        yield cluster, list(alike)
