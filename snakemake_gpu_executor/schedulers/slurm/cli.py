"""Allocations through sbatch, squeue and scancel."""

import itertools
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence

from snakemake_gpu_executor.model.request import SubmitOptions
from snakemake_gpu_executor.model.scheduling import Refusal, Status, Trouble
from snakemake_gpu_executor.model.site import Partition
from snakemake_gpu_executor.schedulers.commands import Output, Unavailable
from snakemake_gpu_executor.schedulers.scheduler import JobRef, Scheduler, Submission, SubmitError, statuses
from snakemake_gpu_executor.schedulers.slurm import site, states, text

# The user's standing choices. The other SBATCH_ variables would change the allocation's shape.
USER_DEFAULTS = ("SBATCH_ACCOUNT", "SBATCH_QOS", "SBATCH_RESERVATION", "SBATCH_WCKEY", "SBATCH_CONSTRAINT")


def long_options(submission: Submission) -> dict[str, str]:
    """The allocation as sbatch's long options. Both clients start from this."""
    spec, options = submission.spec, submission.spec.options
    gpus = ":".join(filter(None, ["gpu", options.gpu_model, str(spec.size.gpus)]))
    chosen = {
        "job-name": submission.name,
        "output": str(submission.folder.log).replace("%", "%%"),
        "open-mode": "append",
        "nodes": spec.nodes,
        "ntasks-per-node": 1,
        "cpus-per-task": spec.size.cpus,
        # A whole-node partition grants only the memory asked for, and 0 asks for all.
        "mem": ("0" if spec.whole_nodes else f"{spec.size.mem_mb}M") if spec.size.mem_mb else None,
        "gres": ",".join([gpus] * (spec.size.gpus > 0) + list(options.gres)),
        # Not --time-min: 22.05's backfill then grants only the minimum, even on an idle cluster.
        "time": None if math.isinf(spec.walltime) else math.ceil(spec.walltime / 60),
        "partition": options.partition,
        "account": options.account,
        "qos": options.qos,
        "reservation": options.reservation,
        "constraint": options.constraint,
        "clusters": options.cluster,
        "exclude": ",".join(sorted(options.exclude)),
    }
    return {name: str(value) for name, value in chosen.items() if value}


class SlurmCli(Scheduler):
    def __init__(self) -> None:
        super().__init__()
        self._sites: dict[str | None, site.Site] = {}

    def _run(self, argv: list[str], cluster: str | None = None) -> Output:
        on_cluster = [f"--clusters={cluster}"] if cluster else []
        return self.commands.run([argv[0], *on_cluster, *argv[1:]], text.without_slurm(os.environ))

    def version(self) -> str:
        return self._run(["sbatch", "--version"]).checked().strip()

    def is_outage(self, words: str) -> bool:
        return bool(text.UNREACHABLE.search(words))

    def partitions(self, options: SubmitOptions) -> Sequence[Partition]:
        if options.cluster not in self._sites:
            cluster = options.cluster and options.cluster.split(",")[0]
            questions = (
                ["show", "config"],
                ["--all", "-o", "show", "partition"],
                ["--all", "-o", "show", "node"],
            )
            answers = [self._run(["scontrol", *question], cluster).checked() for question in questions]
            if not all(answers):
                raise Unavailable("scontrol answered with nothing")
            self._sites[options.cluster] = site.Site(*answers)
        return self._sites[options.cluster].partitions(options)

    def command(self, submission: Submission) -> list[str]:
        given = [f"--{name}={value}" for name, value in long_options(submission).items()]
        extra, script = submission.spec.options.extra, str(submission.folder.script)
        return ["sbatch", "--parsable", "--no-requeue", "--export=ALL", *given, *extra, script]

    def environment(self, environ: Mapping[str, str]) -> Mapping[str, str]:
        return text.without_slurm(environ, keep=USER_DEFAULTS)

    def submit(self, submission: Submission) -> str:
        output = self.commands.run(self.command(submission), self.environment(submission.environment))
        if output.code:
            raise SubmitError(states.refusal(output.words))
        # A site's banner may hold lines of digits too; the name settles it if there are several.
        ids = re.findall(r"^(?:Submitted batch job )?(\d+)(?:;\S+| on cluster \S+)?\s*$", output.out, re.MULTILINE)
        if len(ids) != 1:
            raise SubmitError(Refusal(Trouble.UNSURE, f"sbatch printed no single job id: {output.words}"))
        return str(ids[0])

    def status(self, jobs: Sequence[JobRef]) -> dict[str, Status]:
        found: dict[str, Status] = {}
        for cluster, alike in _by_cluster(jobs):
            ids = [job.job_id for job in alike if job.job_id]
            # Alone, an id that Slurm has forgotten is an error; in a list it is just left out.
            which = f"--jobs={','.join([*ids, ids[0]])}" if len(ids) == len(alike) else f"--user={os.getuid()}"
            output = self._run(["squeue", "-h", "--all", "--states=all", which, "-o", "%i|%T|%r|%j"], cluster)
            if output.code and "Invalid job id" not in output.err:
                raise Unavailable(output.words)
            rows = [line.split("|", 3) for line in output.out.splitlines() if line.count("|") >= 3]
            found |= statuses(alike, rows, states.status)
        return found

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
