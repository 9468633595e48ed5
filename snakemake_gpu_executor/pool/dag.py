"""The unfinished part of the DAG, from which the planner sees what is coming and what each job holds up."""

from collections import Counter
from collections.abc import Iterable

from snakemake_gpu_executor.model.job import DagNode, Job, JobClass
from snakemake_gpu_executor.planner.estimates import Runtimes
from snakemake_gpu_executor.pool.events import DagNodeSpec


class Dag:
    def __init__(self) -> None:
        self.dag_nodes: dict[int, DagNode] = {}  # Each comes after those that it needs.
        # This counts the jobs that Snakemake has not handed over.
        self.coming = Counter[JobClass]()
        # These coming jobs are ready, but local, on their way, or held back by --jobs. The dicts are ordered sets.
        self.withheld: dict[JobClass, dict[DagNode, None]] = {}
        # A checkpoint has ended, and Snakemake has yet to say what follows.
        self.is_changing = False
        # A snapshot may be older than our own news, and must not bring these back.
        self._removed: set[int] = set()

    def replace(self, specs: Iterable[DagNodeSpec], jobs_in_pool: Iterable[Job], now: float) -> None:
        self.dag_nodes = {
            spec.number: DagNode(spec.number, spec.job_class, spec.needs, spec.checkpoint, spec.sharing)
            for spec in specs
            if spec.number not in self._removed
        }
        self.coming = Counter()
        self.withheld = {}
        self.is_changing = False
        for dag_node in self.dag_nodes.values():
            for needed in self._needed_by(dag_node):
                needed.feeds.append(dag_node)
                dag_node.unmet += 1
            self._add_to_coming(dag_node, now)
        for job in jobs_in_pool:
            self.hand_over(job, now)

    def of(self, job: Job) -> list[DagNode]:
        return self._existing(job.spec.members)

    def tail_of(self, job: Job) -> float:
        """Return the seconds of the longest path of work after a job."""
        tail = 0.0
        for number in job.spec.members:
            if number in self.dag_nodes:
                tail = max(tail, self.dag_nodes[number].tail)
        return tail

    def set_class(self, dag_node: DagNode, job_class: JobClass) -> None:
        is_coming = not dag_node.handed_over
        self._remove_from_coming(dag_node)
        dag_node.job_class = job_class
        if is_coming:
            self._add_to_coming(dag_node, dag_node.ready_at)

    def measure_paths(self, runtimes: Runtimes) -> None:
        """Work out each DAG node's `tail`."""
        for dag_node in reversed(self.dag_nodes.values()):
            if dag_node.feeds:
                dag_node.tail = max(runtimes[later.job_class].mean + later.tail for later in dag_node.feeds)

    def hand_over(self, job: Job, now: float) -> None:
        """Note that the pool has the job. All that it needs is then done, even local jobs, which end unseen."""
        members = self.of(job)
        done: list[DagNode] = []
        for member in members:
            done += [needed for needed in self._needed_by(member) if needed not in members]
        while done:
            dag_node = done.pop()
            if dag_node.number in self.dag_nodes:
                done += self._needed_by(dag_node)
                self._finish(dag_node, now)
        for member in members:
            self._remove_from_coming(member)

    def succeeded(self, job: Job, now: float) -> None:
        for dag_node in self.of(job):
            self._finish(dag_node, now)
            if dag_node.checkpoint:
                self.is_changing = True

    def expect_retry(self, job: Job, now: float) -> None:
        """Note that the job has failed, and that Snakemake will hand it over again."""
        for dag_node in reversed(self.of(job)):
            self._add_to_coming(dag_node, now)

    def give_up(self, members: Iterable[int]) -> None:
        """Remove a job that will never succeed, and every job that needs it."""
        doomed = self._existing(members)
        while doomed:
            dag_node = doomed.pop()
            if dag_node.number in self.dag_nodes:
                self._remove(dag_node)
                doomed += dag_node.feeds

    def validate(self) -> None:
        coming = [dag_node for dag_node in self.dag_nodes.values() if not dag_node.handed_over]
        assert self.coming == Counter(dag_node.job_class for dag_node in coming)
        for job_class, dag_nodes in self.withheld.items():
            assert dag_nodes
            assert all(dag_node.job_class is job_class and not dag_node.handed_over for dag_node in dag_nodes)

    def _existing(self, numbers: Iterable[int]) -> list[DagNode]:
        return [self.dag_nodes[number] for number in numbers if number in self.dag_nodes]

    def _needed_by(self, dag_node: DagNode) -> list[DagNode]:
        return self._existing(dag_node.needs)

    def _finish(self, dag_node: DagNode, now: float) -> None:
        self._remove(dag_node)
        for later in dag_node.feeds:
            later.unmet -= 1
            self._note_if_ready(later, now)

    def _remove(self, dag_node: DagNode) -> None:
        self._remove_from_coming(dag_node)
        del self.dag_nodes[dag_node.number]
        self._removed.add(dag_node.number)

    def _remove_from_coming(self, dag_node: DagNode) -> None:
        if dag_node.handed_over:
            return
        dag_node.handed_over = True
        job_class = dag_node.job_class
        self.coming[job_class] -= 1
        if not self.coming[job_class]:
            del self.coming[job_class]
        if dag_node in self.withheld.get(job_class, ()):
            del self.withheld[job_class][dag_node]
            if not self.withheld[job_class]:
                del self.withheld[job_class]

    def _add_to_coming(self, dag_node: DagNode, now: float) -> None:
        self.coming[dag_node.job_class] += 1
        dag_node.handed_over = False
        self._note_if_ready(dag_node, now)

    def _note_if_ready(self, dag_node: DagNode, now: float) -> None:
        if not dag_node.unmet and not dag_node.handed_over:
            dag_node.ready_at = now
            self.withheld.setdefault(dag_node.job_class, {})[dag_node] = None
