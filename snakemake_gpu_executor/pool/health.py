"""Notices a node or GPU that fails every job at once, before it has failed all waiting jobs.

A broken GPU frees its share within seconds, so it would attract one job after the other. But a
rule with a bug fails as quickly everywhere. Hardware is therefore blamed only while the same rule
works elsewhere.
"""

from collections import defaultdict
from collections.abc import Mapping

from snakemake_gpu_executor.model.job import Job
from snakemake_gpu_executor.model.ledger import Share
from snakemake_gpu_executor.model.results import Outcome, Result
from snakemake_gpu_executor.pool.allocations import Allocations
from snakemake_gpu_executor.pool.runtimes import RuntimeStats
from snakemake_gpu_executor.pool.turn import Turn

# So many different jobs must fail in a row on a device before it is blamed.
FAILURES_TO_BLAME = 3
# Only a failure within these seconds of the start counts.
QUICK_FAILURE = 30.0
# New allocations stay off a blamed node for these seconds.
AVOID_FOR = 3600.0

# The failures of jobs without a GPU are kept under this device.
NO_DEVICE = ""

# Each job that has failed on a device since the last success there has the seconds that it lasted.
Failures = dict[object, float]


class Health:
    def __init__(self, turn: Turn, allocations: Allocations, stats: RuntimeStats) -> None:
        self._turn = turn
        self._allocations = allocations
        self._stats = stats
        self._failures: defaultdict[str, dict[str, Failures]] = defaultdict(dict)  # The keys are node and device.
        self.avoided_until: dict[str, float] = {}

    def avoided_nodes(self) -> dict[str, float]:
        """Return the nodes to stay off, each with the seconds that are left."""
        now = self._turn.now
        return {node: until - now for node, until in self.avoided_until.items() if until > now}

    def restore(self, avoided_nodes: Mapping[str, float]) -> None:
        for node, seconds in avoided_nodes.items():
            self.avoided_until[node] = self._turn.now + seconds

    def suspects(self, job: Job, share: Share) -> tuple[str, ...]:
        """Return the devices that one more failure, of this job, would show to be broken."""
        by_device = self._failures.get(share.nodes[0].name)
        if not by_device or job.shape.gpus != 1 or job.shape.launched or job.nodeset.capacity < 2:
            return ()
        suspects = []
        for device, failures in by_device.items():
            other_jobs = failures.keys() - {_identity(job)}
            is_last_chance = device != NO_DEVICE and len(other_jobs) >= FAILURES_TO_BLAME - 1
            if is_last_chance and self._rule_works(job, max(failures.values())):
                suspects.append(device)
        return tuple(suspects)

    def record(self, job: Job, share: Share, result: Result, outcome: Outcome) -> None:
        node = share.nodes[0].name
        devices = [device for _, device in result.devices] or [NO_DEVICE]
        if outcome is Outcome.SUCCEEDED:
            for device in [*devices, NO_DEVICE]:
                self._failures.get(node, {}).pop(device, None)
        elif outcome is Outcome.FAILED and result.seconds < QUICK_FAILURE and len(share.nodes) == 1:
            for device in devices:
                self._failures[node].setdefault(device, {})[_identity(job)] = result.seconds
            if result.parked:
                self._avoid(node, f"GPU {devices[0]} of {node}", job)
            elif self._is_node_broken(job, node, result.seconds):
                self._avoid(node, f"Node {node}", job)
                self._allocations.close_node(node)

    def _is_node_broken(self, job: Job, node: str, failed_after: float) -> bool:
        by_device = self._failures[node]
        # One bad GPU among good ones is not the node's fault.
        if NO_DEVICE not in by_device and len(by_device) == 1:
            return False
        failed_jobs = set[object]().union(*by_device.values())
        if len(failed_jobs) < FAILURES_TO_BLAME + len(by_device) - 1:
            return False
        other_nodes = job.nodeset.node_names - {node} - self.avoided_until.keys()
        working_nodes = {other.share.nodes[0].name for other in self._survivors(job, failed_after) if other.share}
        return bool(other_nodes and working_nodes) and node not in working_nodes

    def _rule_works(self, job: Job, failed_after: float) -> bool:
        return self._stats.successes[job.job_class.rule] > 0 or bool(self._survivors(job, failed_after))

    def _survivors(self, job: Job, failed_after: float) -> list[Job]:
        """Return the rule's jobs that have run well past the point at which others failed."""
        started_before = self._turn.now - 2 * failed_after - 2
        return [
            other
            for other in self._allocations.placed_jobs()
            if other.job_class.rule == job.job_class.rule
            and other.started_at is not None
            and other.started_at < started_before
        ]

    def _avoid(self, node: str, what: str, job: Job) -> None:
        self.avoided_until[node] = self._turn.now + AVOID_FOR
        self._turn.review_within(0)
        self._turn.say_once(
            f"{what} failed at least {FAILURES_TO_BLAME} jobs in a row right after they started, while rule "
            f"{job.job_class.rule} works elsewhere. It looks broken, so no more jobs are started there.",
            warning=True,
            topic=f"{what} looks broken",
        )


def _identity(job: Job) -> object:
    """All of Snakemake's attempts at a job count as one, so that one bad input cannot get a GPU blamed."""
    return job.spec.members or job.key
