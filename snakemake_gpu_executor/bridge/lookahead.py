"""Snapshots of the DAG. It has no lock, so they are taken on Snakemake's own thread."""

import contextlib
import graphlib
from collections.abc import Iterable
from typing import Any

from snakemake_gpu_executor.bridge.requests import Requests, members
from snakemake_gpu_executor.pool.outlook import Vertex
from snakemake_gpu_executor.run.backend import Backend


class Lookahead:
    def __init__(self, dag: Any, requests: Requests, backend: Backend) -> None:
        self._dag, self._requests, self._backend = dag, requests, backend
        self._numbers: dict[Any, int] = {}
        self._checkpoints: list[Any] = []

    def numbers(self, job: Any) -> tuple[int, ...]:
        return tuple(self._numbers.setdefault(member, len(self._numbers)) for member in members(job))

    def is_stale(self, ready: Iterable[Any]) -> bool:
        """Only a checkpoint or a queue input changes the DAG during a run."""
        has_new_job = any(member not in self._numbers for job in ready for member in members(job))
        return has_new_job or any(map(self._dag.finished, self._checkpoints))

    def snapshot(self) -> list[Vertex]:
        jobs = set(self._dag.needrun_jobs())
        needs = {job: [other for other in self._dag.job_dependencies(job) if other in jobs] for job in jobs}
        self._checkpoints = [job for job in jobs if job.is_checkpoint]
        return [self._vertex(job, needs[job]) for job in graphlib.TopologicalSorter(needs).static_order()]

    def _vertex(self, job: Any, needs: list[Any]) -> Vertex:
        needed = tuple(self._numbers[other] for other in needs)
        vertex = Vertex(self.numbers(job)[0], job.name, needed, checkpoint=job.is_checkpoint)
        if not job.is_local:
            # The user's resource functions may fail while inputs are missing. If it lasts, it is reported then.
            with contextlib.suppress(Exception):
                request = self._requests.of(job)
                vertex.runtime = request.runtime
                vertex.fitted = self._backend.fit(request)
        return vertex
