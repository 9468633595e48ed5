"""Snapshots of the DAG. It has no lock, so they are taken on Snakemake's own thread."""

import contextlib
import graphlib
from collections.abc import Iterable, Sequence
from typing import Any

from snakemake_gpu_executor.model.job import Vertex, kind_of
from snakemake_gpu_executor.plugin.fingerprints import Fingerprints
from snakemake_gpu_executor.plugin.requests import Requests, members
from snakemake_gpu_executor.pool.experience import Run
from snakemake_gpu_executor.runtime.earlier_runs import EarlierRuns
from snakemake_gpu_executor.runtime.site import Backend


class DagReader:
    def __init__(
        self, dag: Any, requests: Requests, backend: Backend, memory: EarlierRuns, fingerprints: Fingerprints
    ) -> None:
        self._dag, self._requests, self._backend = dag, requests, backend
        self._memory, self._fingerprints = memory, fingerprints
        self._earlier_runs: dict[str, Sequence[Run]] = {}
        self._numbers: dict[Any, int] = {}
        self._checkpoints: list[Any] = []

    def numbers(self, job: Any) -> tuple[int, ...]:
        return tuple(self._numbers.setdefault(member, len(self._numbers)) for member in members(job))

    def is_stale(self, ready: Iterable[Any]) -> bool:
        """Only a checkpoint or a queue input changes the DAG during a run."""
        has_new_job = any(member not in self._numbers for job in ready for member in members(job))
        return has_new_job or any(map(self._dag.finished, self._checkpoints))

    def snapshot(self) -> tuple[list[Vertex], dict[str, Sequence[Run]]]:
        """The jobs that are yet to end, and what their rules took in earlier runs."""
        jobs = set(self._dag.needrun_jobs())
        needs = {job: [other for other in self._dag.job_dependencies(job) if other in jobs] for job in jobs}
        self._checkpoints = [job for job in jobs if job.is_checkpoint]
        vertices = [self._vertex(job, needs[job]) for job in graphlib.TopologicalSorter(needs).static_order()]
        return vertices, dict(self._earlier_runs)

    def _vertex(self, job: Any, needs: list[Any]) -> Vertex:
        needed = tuple(self._numbers[other] for other in needs)
        vertex = Vertex(self.numbers(job)[0], kind_of(job.name), needed, job.is_checkpoint)
        # The user's resource functions may fail while inputs are missing. If it lasts, it is reported then.
        with contextlib.suppress(Exception):
            if job.is_local:
                vertex.kind = kind_of(job.name, runtime=60.0 * job.resources.get("runtime", 0) or None)
                return vertex
            request = self._requests.of(job)
            fitted = self._backend.fit(request)
            keys = self._fingerprints.of(job, fitted[0])
            if keys and (runs := self._memory.of_rule(keys)):
                self._earlier_runs.setdefault(job.name, list(runs))
            remembered = self._memory.of_job(keys) if keys else None
            vertex.kind = kind_of(job.name, fitted, request.runtime, remembered, job.priority)
        return vertex
