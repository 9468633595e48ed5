"""Takes snapshots of Snakemake's DAG, from which the planner knows the jobs to come.

The DAG has no lock, so everything here runs on Snakemake's own thread.
"""

import contextlib
import graphlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from snakemake_gpu_executor.compat import declarations, internals
from snakemake_gpu_executor.controller.site import Site
from snakemake_gpu_executor.model.job import Fingerprint, JobClass, PastRuntime, SharingRequest, job_class_of
from snakemake_gpu_executor.model.request import Request
from snakemake_gpu_executor.plugin.fingerprints import Fingerprints
from snakemake_gpu_executor.plugin.requests import Requests
from snakemake_gpu_executor.pool.events import DagChangedEvent, DagNodeSpec
from snakemake_gpu_executor.pool.runtimes import MAX_SAMPLES
from snakemake_gpu_executor.store.history import History
from snakemake_gpu_executor.store.journal import DagEntry


def rules_in_order(dag: Any) -> list[str]:
    """Return the rules that have jobs to run, in the order in which their first jobs can start."""
    position = {rule.name: index for index, rule in enumerate(dag.workflow.rules)}
    sorter = graphlib.TopologicalSorter(_dependencies_among(dag, set(dag.needrun_jobs())))
    sorter.prepare()
    rules: list[str] = []
    while level := sorter.get_ready():
        rules += sorted({job.name for job in level}, key=position.__getitem__)
        sorter.done(*level)
    return list(dict.fromkeys(rules))


def _dependencies_among(dag: Any, jobs: set[Any]) -> dict[Any, list[Any]]:
    return {job: [other for other in dag.dependencies.get(job, ()) if other in jobs] for job in jobs}


class DagReader:
    """Describes the DAG to the pool, which knows each single job by a number that lasts for the session."""

    def __init__(
        self,
        dag: Any,
        requests: Requests,
        site: Site,
        history: History,
        fingerprints: Fingerprints,
    ) -> None:
        self._dag = dag
        self._requests = requests
        self._site = site
        self._history = history
        self._fingerprints = fingerprints
        self._numbers: dict[Any, int] = {}
        # What the jobs of each rule took before this session.
        self._past_runtimes: dict[str, tuple[PastRuntime, ...]] = {}
        # The checkpoints that were yet to finish at the last snapshot.
        self._open_checkpoints: list[Any] = []

    def numbers(self, job: Any) -> tuple[int, ...]:
        """Return the number of each member of a job. A member that has none yet gets the next."""
        return tuple(self._numbers.setdefault(member, len(self._numbers)) for member in internals.members(job))

    def is_stale(self, ready_jobs: Iterable[Any]) -> bool:
        """Return whether the DAG needs a new snapshot. Only a checkpoint or a queue input changes it during a run."""
        for job in ready_jobs:
            if any(member not in self._numbers for member in internals.members(job)):
                return True
        return any(self._dag.finished(job) for job in self._open_checkpoints)

    def classify(
        self, job: Any, request: Request, input_bytes: int | None = None
    ) -> tuple[JobClass, Fingerprint | None]:
        """Fit a request to the site, and return the job's class and the fingerprint under which its history is kept."""
        candidates = self._site.fit(request)
        fingerprint = self._fingerprints.of(job, candidates[0].nodeset)
        remembered = self._history.of_job(fingerprint, input_bytes) if fingerprint else None
        job_class = job_class_of(
            internals.name_of(job),
            candidates,
            request.runtime,
            remembered,
            float(job.priority),
            input_bytes=input_bytes,
            resumes=request.resumes,
        )
        return job_class, fingerprint

    def add_past_runtimes(self, runtimes: Mapping[str, Sequence[PastRuntime]]) -> None:
        """Use what each rule took before the run was resumed in place of its history, since that says more."""
        for rule, of_rule in runtimes.items():
            self._past_runtimes[rule] = tuple(of_rule[-MAX_SAMPLES:])

    def snapshot(self, succeeded: Iterable[Any] = ()) -> DagChangedEvent:
        """Return the jobs that are yet to end, each after those that it needs, and what their rules took earlier.

        `succeeded` has jobs that have ended while Snakemake was dead, and that it does not know to be finished.
        """
        jobs = set(self._dag.needrun_jobs())
        self._open_checkpoints = [job for job in jobs if job.is_checkpoint]
        for job in succeeded:
            jobs.difference_update(internals.members(job))

        dependencies = _dependencies_among(self._dag, jobs)
        in_order = graphlib.TopologicalSorter(dependencies).static_order()
        dag_nodes = [self._dag_node(job, dependencies[job]) for job in in_order]
        return DagChangedEvent(tuple(dag_nodes), dict(self._past_runtimes))

    def count_jobs(self) -> DagEntry:
        """Return how many jobs of each rule are yet to be concluded, for the progress that `status` shows."""
        jobs = [job for job in self._dag.needrun_jobs() if not job.is_norun]
        counts = Counter(job.name for job in jobs)
        in_order = {rule: counts[rule] for rule in rules_in_order(self._dag) if rule in counts}
        return DagEntry(in_order, is_partial=any(job.is_checkpoint for job in jobs))

    def _dag_node(self, job: Any, dependencies: list[Any]) -> DagNodeSpec:
        needed = tuple(self._numbers[other] for other in dependencies)
        job_class = job_class_of(job.name)
        sharing = None
        # The user's resource functions may fail while inputs are missing. An error that lasts is reported when the
        # job is ready.
        with contextlib.suppress(Exception), declarations.as_if_ready(job):
            job_class, sharing = self._expected_class(job)
        return DagNodeSpec(self.numbers(job)[0], job_class, needed, job.is_checkpoint, sharing)

    def _expected_class(self, job: Any) -> tuple[JobClass, SharingRequest | None]:
        """Return the class of a job that may not be ready yet, and look up its rule's history."""
        if job.is_local:
            seconds = 60.0 * job.resources.get("runtime", 0)
            return job_class_of(job.name, runtime=seconds or None), None
        request = self._requests.of(job)
        job_class, fingerprint = self.classify(job, request)
        if fingerprint and job.name not in self._past_runtimes:
            runtimes = self._history.of_rule(fingerprint)
            if runtimes:
                self._past_runtimes[job.name] = tuple(runtimes)
        return job_class, self._site.sharing(request, fingerprint)
