"""Snapshots of the DAG. It has no lock, so they are taken on Snakemake's own thread."""

import contextlib
import graphlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from snakemake_gpu_executor.compat import declarations
from snakemake_gpu_executor.controller.site import Site
from snakemake_gpu_executor.controller.sizer import Sizer
from snakemake_gpu_executor.model.job import Fingerprint, JobClass, PastRuntime, job_class_of
from snakemake_gpu_executor.model.request import Request
from snakemake_gpu_executor.plugin.fingerprints import Fingerprints
from snakemake_gpu_executor.plugin.requests import Requests, members, name_of
from snakemake_gpu_executor.pool.events import DagChangedEvent, DagNodeSpec
from snakemake_gpu_executor.pool.experience import MAX_RUNS
from snakemake_gpu_executor.store.history import History


class DagReader:
    def __init__(
        self, dag: Any, requests: Requests, site: Site, earlier: History, fingerprints: Fingerprints, sizer: Sizer
    ) -> None:
        self._dag, self._requests, self._site, self._sizer = dag, requests, site, sizer
        self._earlier, self._fingerprints = earlier, fingerprints
        self._earlier_runs: dict[str, tuple[PastRuntime, ...]] = {}
        self._numbers: dict[Any, int] = {}
        self._checkpoints: list[Any] = []

    def numbers(self, job: Any) -> tuple[int, ...]:
        return tuple(self._numbers.setdefault(member, len(self._numbers)) for member in members(job))

    def is_stale(self, ready: Iterable[Any]) -> bool:
        """Only a checkpoint or a queue input changes the DAG during a run."""
        has_new_job = any(member not in self._numbers for job in ready for member in members(job))
        return has_new_job or any(map(self._dag.finished, self._checkpoints))

    def classify(self, job: Any, request: Request) -> tuple[JobClass, Fingerprint | None]:
        fitted = self._site.fit(request)
        fingerprint = self._fingerprints.of(job, fitted[0])
        remembered = self._earlier.of_job(fingerprint) if fingerprint else None
        return job_class_of(name_of(job), fitted, request.runtime, remembered, float(job.priority)), fingerprint

    def recall(self, runs: Mapping[str, Sequence[PastRuntime]]) -> None:
        """What each rule took before the run was resumed, which says more than any other run."""
        self._earlier_runs |= {rule: tuple(own[-MAX_RUNS:]) for rule, own in runs.items()}

    def snapshot(self, succeeded: Iterable[Any] = ()) -> DagChangedEvent:
        """The jobs that are yet to end, and what their rules took in earlier runs."""
        jobs = set(self._dag.needrun_jobs())
        self._checkpoints = [job for job in jobs if job.is_checkpoint]
        jobs.difference_update(*map(members, succeeded))
        needs = {job: [other for other in self._dag.dependencies.get(job, ()) if other in jobs] for job in jobs}
        dag_nodes = [self._vertex(job, needs[job]) for job in graphlib.TopologicalSorter(needs).static_order()]
        return DagChangedEvent(tuple(dag_nodes), dict(self._earlier_runs))

    def _vertex(self, job: Any, needs: list[Any]) -> DagNodeSpec:
        needed, job_class = tuple(self._numbers[other] for other in needs), job_class_of(job.name)
        # The user's resource functions may fail while inputs are missing. If it lasts, it is reported then.
        with contextlib.suppress(Exception), declarations.as_if_ready(job):
            job_class = self._job_class(job)
        return DagNodeSpec(self.numbers(job)[0], job_class, needed, job.is_checkpoint)

    def _job_class(self, job: Any) -> JobClass:
        if job.is_local:
            return job_class_of(job.name, runtime=60.0 * job.resources.get("runtime", 0) or None)
        job_class, fingerprint = self.classify(job, request := self._requests.of(job))
        self._sizer.foresee(self.numbers(job)[0], request, fingerprint)
        if fingerprint and job.name not in self._earlier_runs and (runs := self._earlier.of_rule(fingerprint)):
            self._earlier_runs[job.name] = tuple(runs)
        return job_class
