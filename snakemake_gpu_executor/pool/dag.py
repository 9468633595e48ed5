"""The unfinished part of the DAG: what lies behind each job, and what is ready that we have not been given."""

from collections import Counter
from collections.abc import Iterable, Mapping

from snakemake_gpu_executor.model.job import DagNode, Job, JobClass
from snakemake_gpu_executor.planner.estimates import Runtimes
from snakemake_gpu_executor.pool.events import DagNodeSpec


class Dag:
    def __init__(self) -> None:
        self.dag_nodes: dict[int, DagNode] = {}  # in topological order
        self.withheld: dict[JobClass, dict[DagNode, None]] = {}
        self.coming = Counter[JobClass]()
        self.is_changing = False
        self._gone: set[int] = set()  # a snapshot may be older than our own news

    def replace(self, dag_nodes: Iterable[DagNodeSpec], in_hand: Iterable[Job], now: float) -> None:
        """Take a new snapshot, whose vertices come after those that they need."""
        self.dag_nodes = {
            v.number: DagNode(v.number, v.job_class, v.needs, v.checkpoint)
            for v in dag_nodes
            if v.number not in self._gone
        }
        self.withheld, self.coming, self.is_changing = {}, Counter(), False
        for dag_node in self.dag_nodes.values():
            for needed in self._needed_by(dag_node):
                needed.feeds.append(dag_node)
                dag_node.unmet += 1
            self._give_back(dag_node, now)
        for job in in_hand:
            self.hand_over(job, now)

    def refit(self, job_classes: Mapping[int, JobClass]) -> None:
        for number, job_class in job_classes.items():
            if dag_node := self.dag_nodes.get(number):
                is_coming = not dag_node.handed_over
                self._take_over(dag_node)
                dag_node.job_class = job_class
                if is_coming:
                    self._give_back(dag_node, dag_node.ready_at)

    def measure(self, runtimes: Runtimes) -> None:
        for dag_node in reversed(self.dag_nodes.values()):
            dag_node.tail = dag_node.chain = 0.0
            for later in dag_node.feeds:
                seconds = runtimes[later.job_class].mean
                dag_node.tail = max(dag_node.tail, later.tail + seconds)
                if later.unmet == 1 and later.job_class.nodeset == dag_node.job_class.nodeset:
                    dag_node.chain = max(dag_node.chain, later.chain + seconds)

    def of(self, job: Job) -> list[DagNode]:
        return [self.dag_nodes[number] for number in job.spec.members if number in self.dag_nodes]

    def hand_over(self, job: Job, now: float) -> None:
        members = self.of(job)
        # Local jobs end unseen, but whatever a ready job needed must be done.
        done = [needed for dag_node in members for needed in self._needed_by(dag_node) if needed not in members]
        while done:
            dag_node = done.pop()
            if dag_node.number in self.dag_nodes:
                done += self._needed_by(dag_node)
                self._finish(dag_node, now)
        for dag_node in members:
            self._take_over(dag_node)

    def succeeded(self, job: Job, now: float) -> None:
        for dag_node in self.of(job):
            self._finish(dag_node, now)
            self.is_changing |= dag_node.checkpoint

    def failed(self, members: tuple[int, ...], will_retry: bool, now: float) -> None:
        doomed = [self.dag_nodes[number] for number in members if number in self.dag_nodes]
        while doomed:
            dag_node = doomed.pop()
            if will_retry:
                self._give_back(dag_node, now)
            elif self.dag_nodes.pop(dag_node.number, None):
                self._take_over(dag_node)
                self._gone.add(dag_node.number)
                doomed += dag_node.feeds

    def _needed_by(self, dag_node: DagNode) -> list[DagNode]:
        return [self.dag_nodes[number] for number in dag_node.needs if number in self.dag_nodes]

    def _finish(self, dag_node: DagNode, now: float) -> None:
        self._take_over(dag_node)
        del self.dag_nodes[dag_node.number]
        self._gone.add(dag_node.number)
        for later in dag_node.feeds:
            later.unmet -= 1
            self._note_if_ready(later, now)

    def _take_over(self, dag_node: DagNode) -> None:
        """From here on the vertex is no longer part of the future."""
        if not dag_node.handed_over:
            dag_node.handed_over, job_class = True, dag_node.job_class
            self.coming[job_class] -= 1
            if not self.coming[job_class]:
                del self.coming[job_class]
            if dag_node in self.withheld.get(job_class, ()):
                del self.withheld[job_class][dag_node]
                if not self.withheld[job_class]:
                    del self.withheld[job_class]

    def _give_back(self, dag_node: DagNode, now: float) -> None:
        self.coming[dag_node.job_class] += 1
        dag_node.handed_over = False
        self._note_if_ready(dag_node, now)

    def _note_if_ready(self, dag_node: DagNode, now: float) -> None:
        if not dag_node.unmet and not dag_node.handed_over:
            dag_node.ready_at = now
            self.withheld.setdefault(dag_node.job_class, {})[dag_node] = None
