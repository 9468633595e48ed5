"""Notices a node or GPU that fails every job at once, before it eats the queue."""

from collections import defaultdict

from snakemake_gpu_executor.model.job import Job, Outcome, Result
from snakemake_gpu_executor.model.ledger import Share
from snakemake_gpu_executor.pool.state import State

STRIKES = 3
QUICK = 30.0
AVOID_FOR = 3600.0


class Health:
    def __init__(self, state: State) -> None:
        self._state = state
        # For each node and device ("" for none), the different jobs that failed there since a success.
        self._failures: defaultdict[str, dict[str, dict[object, float]]] = defaultdict(dict)

    def suspects(self, job: Job, share: Share) -> tuple[str, ...]:
        """The devices on which one more failure settles it."""
        failures = self._failures.get(share.nodes[0].name)
        if not failures or job.shape.gpus != 1 or job.shape.launched or job.nodeset.capacity < 2:
            return ()
        return tuple(
            device
            for device, jobs in failures.items()
            if device and len(jobs.keys() - {job.spec.members}) >= STRIKES - 1 and self._works(job, max(jobs.values()))
        )

    def record(self, job: Job, share: Share, result: Result) -> None:
        node = share.nodes[0].name
        devices = [device for _, device in result.devices] or [""]
        if result.outcome is Outcome.SUCCEEDED:
            for device in [*devices, ""]:
                self._failures.get(node, {}).pop(device, None)
        elif result.outcome is Outcome.FAILED and result.seconds < QUICK and len(share.nodes) == 1:
            failures = self._failures[node]
            for device in devices:
                failures.setdefault(device, {})[job.spec.members or job.key] = result.seconds
            if result.parked:
                self._avoid(node, f"GPU {devices[0]} of {node}")
            elif self._is_node_broken(job, node, result.seconds):
                self._avoid(node, f"Node {node}")
                for allocation in self._state.allocations.values():
                    for held in allocation.ledger.nodes:
                        held.closed = held.closed or held.name == node

    def _is_node_broken(self, job: Job, node: str, seconds: float) -> bool:
        failures = self._failures[node]
        jobs = {failed for on_device in failures.values() for failed in on_device}
        # One bad GPU among good ones is not the node's fault.
        is_general = len(jobs) >= STRIKES + len(failures) - 1 and ("" in failures or len(failures) > 1)
        survivors = {other.share.nodes[0].name for other in self._survivors(job, seconds) if other.share}
        healthy = job.nodeset.node_names - {node} - self._state.avoided_nodes.keys()
        return is_general and bool(healthy) and bool(survivors) and node not in survivors

    def _works(self, job: Job, failed_after: float) -> bool:
        """A rule that fails everywhere says nothing about the hardware."""
        return job.job_class.rule in self._state.experience.runs or bool(self._survivors(job, failed_after))

    def _survivors(self, job: Job, failed_after: float) -> list[Job]:
        latest = self._state.now - 2 * failed_after - 2
        running = self._state.running_jobs()
        return [
            j
            for j in running
            if j.job_class.rule == job.job_class.rule and j.started_at is not None and j.started_at < latest
        ]

    def _avoid(self, node: str, what: str) -> None:
        self._state.avoided_nodes[node] = self._state.now + AVOID_FOR
        self._state.review_within(0)
        self._state.say_once(
            f"{what} failed at least {STRIKES} jobs in a row at once, while the same rule runs elsewhere. "
            "It looks broken, so no more jobs are placed there.",
            warning=True,
        )
