"""Searches the classes of allocation for the cheapest plan. One job wide and reused is the plan to beat."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean

from snakemake_gpu_executor.model.shapes import NodeSet
from snakemake_gpu_executor.model.units import format_duration
from snakemake_gpu_executor.planner import cost, milp
from snakemake_gpu_executor.planner.claims import Story
from snakemake_gpu_executor.planner.future import Future
from snakemake_gpu_executor.planner.milp import Column
from snakemake_gpu_executor.planner.proposals import AllocationClass
from snakemake_gpu_executor.planner.trial import Trial

# A few cores start sooner than a whole node, and nothing is gained by holding more together.
MAX_CPUS = 32
SLIGHT = 0.02


def choose(future: Future) -> "Choice":
    """Requests that were made before we knew better are withdrawn only if the plan without them costs less."""
    snapshot = future.snapshot
    offers = {nodeset: AllocationClass(stretch=1) for nodeset, queue in snapshot.queues.items() if queue.crowded}
    trials = [Trial(future, offers)]
    if doubtful := [a for a in snapshot.allocations if a.outdated and a.takes_work]:
        trials.append(Trial(future, offers, doubtful))
    plain = min((trial.totals for trial in trials), key=lambda totals: totals.finish)
    return min((Choice(trial, plain) for trial in trials), key=lambda choice: choice.cost(choice.best))


class Choice:
    def __init__(self, narrow: Trial, plain: cost.Totals) -> None:
        self._snapshot = snapshot = narrow.future.snapshot
        self.best, self.plain = narrow, plain
        self._tried: defaultdict[NodeSet, dict[int, Trial]] = defaultdict(dict)
        nodesets = [stories[0].room.nodeset for stories in self.best.due]
        nodesets += (
            job_class.nodeset for job_class in snapshot.waiting if cost.has_job_limit(snapshot, job_class.nodeset)
        )
        for nodeset in dict.fromkeys(sorted(nodesets, key=lambda nodeset: not nodeset.node.gpus)):
            if not nodeset.solo:
                self._improve(nodeset)
        self.widths = {nodeset: self._offer(nodeset).width for nodeset in self._tried}

    def cost(self, trial: Trial) -> float:
        return cost.total(self._snapshot, trial.totals, self.plain)

    def _try(self, nodeset: NodeSet, offer: AllocationClass) -> tuple[Trial, bool]:
        trial = self.best.but(nodeset, offer)
        if is_better := self.cost(trial) < self.cost(self.best):
            self.best = trial
        return trial, is_better

    def _offer(self, nodeset: NodeSet) -> AllocationClass:
        return self.best.offers.get(nodeset, AllocationClass())

    def _improve(self, nodeset: NodeSet) -> None:
        narrow = self.best
        while (offer := self._offer(nodeset)).stretch < math.inf:
            if not self._try(nodeset, offer._replace(stretch=2 * offer.stretch))[1]:
                break
        if nodeset in narrow.future.deep and not cost.has_job_limit(self._snapshot, nodeset):
            # Behind a deep backlog no share stays free, so the widest class that pays will do.
            self._tried[nodeset][1] = self.best
            for width in sorted(self._widths(nodeset), reverse=True)[:2]:
                self._tried[nodeset][width], is_better = self._try(nodeset, self._offer(nodeset)._replace(width=width))
                if is_better:
                    break
            return
        self._mix(nodeset, self._widen(nodeset))
        # Fewer allocations can save no more than their price and their idle time.
        totals, prices = narrow.totals, self._snapshot.config.prices
        if totals.billed - totals.worked + totals.allocations * prices.allocation > SLIGHT * totals.worked:
            self._ration(nodeset)

    def _due(self, nodeset: NodeSet) -> list[Sequence[Story]]:
        return [stories for stories in self.best.due if stories[0].room.nodeset is nodeset]

    def _widen(self, nodeset: NodeSet) -> dict[Column, float]:
        """Returns every way to fill an allocation that came up, with its cost."""
        tried, costs = self._tried[nodeset], self._columns(nodeset, self.best)
        tried[1] = self.best
        for width in self._widths(nodeset):
            tried[width], is_better = self._try(nodeset, self._offer(nodeset)._replace(width=width))
            columns = self._columns(nodeset, tried[width])
            is_promising = any(self._beats_narrower(column, price, costs) for column, price in columns.items())
            costs = columns | costs
            if not (is_better or is_promising or cost.has_job_limit(self._snapshot, nodeset)):
                break
        return costs

    def _mix(self, nodeset: NodeSet, costs: dict[Column, float]) -> None:
        due = [stories[0].draft for stories in self._due(nodeset) if len(stories) > 1]
        jobs = Counter(job_class for draft in due if draft for job_class in draft.job_classes)
        has_choice = (
            len(jobs) > 1 and len(self._tried[nodeset]) > 1 and any(len(column.job_classes) > 1 for column in costs)
        )
        most = len(due) if cost.has_job_limit(self._snapshot, nodeset) else math.inf
        if self._snapshot.config.use_solver and has_choice and (groups := milp.mix(costs, jobs, most)):
            self._try(nodeset, self._offer(nodeset)._replace(width=1, groups=groups))

    def _ration(self, nodeset: NodeSet) -> None:
        """Lets jobs wait that have time to spare. A guess is too little for that, unless they would idle whole GPUs."""
        snapshot, new = self._snapshot, len(self._due(nodeset))
        is_guess = any(
            snapshot.runtimes[job_class].is_guess for job_class in snapshot.waiting if job_class.nodeset is nodeset
        )
        if not is_guess or (nodeset.whole_node_gpus and not nodeset.node.gpus):
            held = sum(room.nodeset is nodeset for room in self.best.future.rooms)
            for fewer in sorted({new * quarters // 4 for quarters in range(4)}, reverse=True):
                if not self._try(nodeset, self._offer(nodeset)._replace(max_allocations=held + fewer))[1]:
                    break

    def _widths(self, nodeset: NodeSet) -> Iterator[int]:
        """Twice the narrowest job, and so on while there are jobs to fill that."""
        snapshot = self._snapshot
        if nodeset.fixed_gpus or nodeset.whole_nodes:
            return
        widths = [stories[0].room.width for stories in self._due(nodeset)]
        future = self.best.future
        wanted = sum(job.shape.weight for job in future.waiting if job.nodeset == nodeset)
        if cost.has_job_limit(snapshot, nodeset):
            wanted += sum(
                v.job_class.shape.weight for v in (*future.withheld, *future.coming) if v.job_class.nodeset == nodeset
            )
        width = min(widths, default=1) // nodeset.min_nodes or 1
        queue = snapshot.queues[nodeset]
        allowed = min(queue.widest, queue.limits.job[0 if nodeset.node.gpus else 1])
        most = min(nodeset.node.gpus or min(nodeset.node.cpus, MAX_CPUS), math.ceil(wanted))
        # An odd width leaves a rest on each node, so a limit's own is worth having only where allocations are counted.
        if cost.has_job_limit(snapshot, nodeset):
            most = int(min(most, allowed))
        while width < most and (width := min(2 * width, most)) <= allowed:
            yield width

    def _columns(self, nodeset: NodeSet, trial: Trial) -> dict[Column, float]:
        """What each way to fill an allocation costs beyond its jobs' own time."""
        prices, queue, found = self._snapshot.config.prices, self._snapshot.queues[nodeset], defaultdict(list)
        for stories in trial.due:
            room, draft, used = stories[0].room, stories[0].draft, [story for story in stories if story.worked]
            if draft and used and room.nodeset == nodeset and len(stories) > 1:
                delay = queue.crowded * queue.wait.mean * (draft.wait_factor(draft.size, 0, 0) - 1)
                idle = fmean(story.billed - story.worked for story in used)
                found[Column(draft.job_classes, room.width)].append(idle + prices.haste * room.gpu_equivalents * delay)
        return {column: fmean(idle) + cost.allocation_price(self.plain, prices) for column, idle in found.items()}

    def _beats_narrower(self, column: Column, price: float, narrower: dict[Column, float]) -> bool:
        each = [
            other_price / other.width
            for other, other_price in narrower.items()
            if column.job_classes[0] in other.job_classes
        ]
        return len(column.job_classes) > 1 and price / column.width < min(each, default=0)

    def why(self, nodeset: NodeSet, jobs: int) -> str:
        """The reason for an allocation's shape, in the figures that decided it."""
        tried, best = self._tried[nodeset], self.best.totals
        if nodeset.solo:
            return f"Its job may not share an allocation, because of {nodeset.why_solo}."
        if nodeset.whole_nodes:
            return "Nodes are billed whole here, so each is filled."
        if nodeset.fixed_gpus:
            return "--gpu-gpus-per-node sets its width."
        if len(tried) < 2:
            return "No other job could share it."
        name, other = ("One job wide", tried[1]) if jobs > 1 else ("Wider", tried[max(tried)])
        unit = "GPU time" if nodeset.node.gpus else "time, counted in GPUs"

        def figures(totals: cost.Totals) -> str:
            idle, finish = format_duration(totals.billed - totals.worked), format_duration(totals.finish)
            return f"{totals.allocations:.0f} allocations, {idle} of idle {unit} and {finish} to the end"

        reason = "Its jobs may end far apart."
        if jobs > 1 and cost.has_job_limit(self._snapshot, nodeset):
            reason = "Allocations are counted, so only width buys more GPUs."
        elif jobs > 1:
            reason = "Its jobs are short, many or known to end together."
        return f"{reason} Estimated: {figures(best)}. {name}: {figures(other.totals)}."
