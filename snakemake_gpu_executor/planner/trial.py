"""One choice of allocation classes, played through every sample, and what follows from it for today."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cached_property
from statistics import fmean, median_high, median_low

from snakemake_gpu_executor.fit.shape import within_site_limits
from snakemake_gpu_executor.model.allocation import Allocation
from snakemake_gpu_executor.model.cluster import Size
from snakemake_gpu_executor.model.shapes import NodeSet
from snakemake_gpu_executor.planner import cost
from snakemake_gpu_executor.planner.claims import Story
from snakemake_gpu_executor.planner.future import Future
from snakemake_gpu_executor.planner.play import Play
from snakemake_gpu_executor.planner.proposals import SHORT_REQUEST, AllocationClass
from snakemake_gpu_executor.planner.snapshot import Order

# A plan is looked at again this many times while it lasts, since jobs that do not end are news too.
REVIEWS = 8


class Trial:
    def __init__(
        self, future: Future, offers: Mapping[NodeSet, AllocationClass], without: Collection[Allocation] = ()
    ) -> None:
        self.future, self.offers, self.without = future, offers, without
        self._snapshot, self._now = future.snapshot, future.snapshot.now
        self.plays = [Play(future, sample, offers, without) for sample in range(future.samples)]
        # What the waiting jobs claim before anything happens is the same in every sample.
        self._at_once = list(zip(*(list(play.stories.values()) for play in self.plays), strict=True))
        self.totals = cost.Totals(*map(fmean, zip(*(play.run() for play in self.plays), strict=True)))

    def but(self, nodeset: NodeSet, offer: AllocationClass) -> "Trial":
        return Trial(self.future, {**self.offers, nodeset: offer}, self.without)

    @cached_property
    def due(self) -> list[Sequence[Story]]:
        """The allocations to request now, each with its story in the samples."""
        due: list[Sequence[Story]] = []
        later: defaultdict[NodeSet, set[str]] = defaultdict(set)
        for stories in reversed(self._at_once):
            if draft := stories[0].draft:
                # No rule's request may get ahead, in the site's queue, of that for an earlier job of another.
                rules = {job_class.rule for job_class in draft.job_classes}
                if self._is_needed(stories, draft.nodeset in self.future.deep) or later[draft.nodeset] - rules:
                    due.insert(0, stories)
                    later[draft.nodeset] |= rules
        ahead = [[story for story, at in self._later(play) if at <= self._now] for play in self.plays]
        return due + [[story] for story in sorted(ahead, key=len)[(len(ahead) - 1) // 2]]

    def _is_needed(self, stories: Sequence[Story], is_deep: bool) -> bool:
        """Asking costs next to nothing, unless our own allocations will probably get to its jobs first."""
        queue, starts = self._snapshot.queues[stories[0].room.nodeset], [story.first_start for story in stories]
        soon = self._now + 2 * self.future.quantiles(queue.wait)[-1] + cost.START_UP
        # Behind a deep backlog, what starts only after the next review can be asked for then.
        sure = soon + self.totals.finish / REVIEWS if is_deep else math.inf
        return queue.crowded or min(starts) < soon or max(starts) < sure

    def _later(self, play: Play) -> Iterator[tuple[Story, float]]:
        """The allocations for coming jobs, each with the time to ask for it."""
        for story in list(play.stories.values())[len(self._at_once) :]:
            is_wanted = story.worked and not story.is_for_withheld
            if story.draft and is_wanted and (lead := cost.lead(self._snapshot, story.draft.job_classes[0])):
                yield story, story.claimed_at - lead

    def order(self, stories: Sequence[Story], why: Callable[[NodeSet, int], str]) -> Order:
        """With the CPUs, memory and time that its jobs turn out to need."""
        draft, used = stories[0].draft, [story for story in stories if story.worked]
        assert draft
        used = used or list(stories)
        peak = [median_low(story.peak[index] for story in used) / draft.nodes for index in range(3)]
        whole = math.ceil(peak[0] - 1e-6) / peak[0] if peak[0] else 1  # steps take whole GPUs
        size = Size(*(math.ceil(amount * whole - 1e-6) for amount in peak)).at_most(draft.nodeset.node)
        size = size.at_least(draft.size).at_least(median_low(story.largest for story in used))
        # Jobs do not spread evenly over nodes, and those out of sight will fill it too.
        uneven = [job_class.shape.need for job_class in draft.job_classes if draft.nodes > 1]
        unseen = [self.plays[0].loads[draft.nodeset].needs] * (draft.nodeset in self.future.out_of_sight)
        snapshot, queue = self._snapshot, self._snapshot.queues[draft.nodeset]
        may_round_up = len(draft.job_classes) > 1 and not (queue.is_tight or snapshot.config.max_cpus)
        for needs in (*uneven, *unseen) if may_round_up else ():
            full = Size(*(math.ceil(size.gpus * need / (needs[0] or math.inf) - 1e-6) for need in needs))
            full = within_site_limits(size.at_least(full).at_most(draft.nodeset.node), snapshot.config)
            size = full if queue.limits.hold(full.times(draft.nodes), 0) else size
        least, most = draft.walltimes(snapshot, self.offers.get(draft.nodeset, AllocationClass()).stretch, size)
        last_starts = [max(story.last_start - story.began, 0) for story in used]
        longest = median_low(story.longest_limit for story in used)
        reuse = max(fmean(last_starts), min(max(last_starts), SHORT_REQUEST))
        walltime = min(
            max(least, reuse + longest + (least - max(job_class.limit for job_class in draft.job_classes))), most
        )
        walltime = most if math.isnan(walltime) else walltime
        if linger := snapshot.config.linger:  # with room for the next run's job
            walltime = max(min(walltime + linger + least, draft.walltimes(snapshot, math.inf, size)[1]), walltime)
        spec = draft.spec(self._snapshot, size, walltime)
        return Order(
            draft.nodeset,
            spec,
            draft.job_classes,
            why(draft.nodeset, len(draft.job_classes)),
            draft.wait_factor(size, least, walltime),
        )

    def fates(self) -> Iterator[tuple[Allocation, Sequence[Story]]]:
        return ((stories[0].room.real, stories) for stories in self._at_once if stories[0].room.real)

    def next_request_in(self) -> float:
        """When coming jobs will call for an allocation that is not due yet."""
        firsts = [min((at for _, at in self._later(p) if at > self._now), default=math.inf) for p in self.plays]
        return median_high(firsts) - self._now
