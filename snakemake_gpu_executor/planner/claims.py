"""A job that finds no share claims room in a queued allocation, or else in a new one of the class being tried."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from itertools import islice

from snakemake_gpu_executor.model.cluster import Size
from snakemake_gpu_executor.model.job import JobClass
from snakemake_gpu_executor.model.limits import Amounts
from snakemake_gpu_executor.model.shapes import NodeSet, gpu_equivalents
from snakemake_gpu_executor.planner.caps import Caps
from snakemake_gpu_executor.planner.list_scheduler import MAX_LOOKAHEAD, ListScheduler
from snakemake_gpu_executor.planner.proposals import AllocationClass, ProposedAllocation
from snakemake_gpu_executor.planner.simulated_allocation import NOTHING, SimulatedAllocation, would_suit
from snakemake_gpu_executor.planner.snapshot import Snapshot

PLAIN = AllocationClass()


@dataclass(eq=False, slots=True)
class Story:
    """What becomes of one allocation."""

    room: SimulatedAllocation
    draft: ProposedAllocation | None = None
    claimed_at: float = math.inf
    is_for_withheld: bool = False
    walltime: float = math.inf
    began: float = math.inf
    first_start: float = math.inf
    last_start: float = 0.0
    emptied: float = 0.0
    worked: float = 0.0
    billed: float = 0.0
    peak: Amounts = NOTHING
    largest: Size = NOTHING
    longest_limit: float = 0.0


class Claims(ListScheduler):
    def __init__(self, snapshot: Snapshot, offers: Mapping[NodeSet, AllocationClass]) -> None:
        super().__init__(snapshot)
        self.offers, self.caps = offers, Caps(snapshot.config)
        self.stories: dict[SimulatedAllocation, Story] = {}
        self.binding: set[str] = set()
        self.live: dict[SimulatedAllocation, None] = {}  # started, and not given back
        self.uncovered: dict[JobClass, None] = {}
        self._queued: dict[SimulatedAllocation, None] = {}
        self._queued_count, self._queued_width = Counter[NodeSet](), Counter[NodeSet]()
        self._spare: dict[SimulatedAllocation, None] = {}  # queued, with room that no job has claimed
        self._claims: defaultdict[JobClass, list[SimulatedAllocation]] = defaultdict(list)

    def drafted(self, story: Story, job_class: JobClass) -> None:
        raise NotImplementedError

    def planned_width(self, nodeset: NodeSet) -> float:
        return self.offers.get(nodeset, PLAIN).width

    def join_queue(self, room: SimulatedAllocation) -> None:
        self._queued[room] = self._spare[room] = None
        self._queued_count[room.nodeset] += 1
        self._queued_width[room.nodeset] += room.width

    def leave_queue(self, room: SimulatedAllocation) -> None:
        for job_class in room.intended_jobs.copy():
            self._unclaim(job_class, room)
        del self._queued[room]
        self._spare.pop(room, None)
        self._queued_count[room.nodeset] -= 1
        self._queued_width[room.nodeset] -= room.width

    def lacks_claim(self, job_class: JobClass) -> bool:
        return len(self.ready.by_class.get(job_class, ())) > len(self._claims[job_class])

    def claim(self, job_class: JobClass, room: SimulatedAllocation) -> None:
        story = self.stories[room]
        story.claimed_at = min(story.claimed_at, self.now)
        room.take(job_class.shape.need)
        room.intended_jobs.append(job_class)
        self._claims[job_class].append(room)
        if room.nodeset.solo or room.is_full:
            self._spare.pop(room, None)

    def drop_needless_claim(self, job_class: JobClass) -> None:
        if len(claims := self._claims[job_class]) > len(self.ready.by_class.get(job_class, ())):
            self._unclaim(job_class, claims[-1])

    def _unclaim(self, job_class: JobClass, room: SimulatedAllocation) -> None:
        room.take(job_class.shape.need, -1)
        room.intended_jobs.remove(job_class)
        claims = self._claims[job_class]
        del claims[-1 if claims[-1] is room else claims.index(room)]
        self._spare[room] = None

    def cover(self, job_class: JobClass, is_withheld: bool = False) -> bool:
        """Finds room for one more job of the kind, if one lacks it."""
        if not self.lacks_claim(job_class):
            return False
        for room in self._spare:
            if room.fits(job_class.shape.need) and room.suits(job_class) and self._would_take(job_class, room):
                self.claim(job_class, room)
                return True
        nodeset, offer = job_class.nodeset, self.offers.get(job_class.nodeset, PLAIN)
        for room in islice(
            reversed(self._queued), MAX_LOOKAHEAD if offer.width > 1 or nodeset.min_gpu_equivalents else 0
        ):
            story = self.stories[room]
            if not story.draft or story.claimed_at < self.now:
                break
            if room.nodeset is nodeset and self._grow(story, job_class, offer.width):
                return True
        has_enough = self.loads[nodeset].allocations + self._queued_count[nodeset] >= offer.max_allocations
        can_wait = has_enough and any(self.is_home(job_class, room) for room in (*self.live, *self._queued))
        if can_wait or not self._draft(job_class, is_withheld):
            self.uncovered[job_class] = None
            return False
        return True

    def cover_together(self, job_classes: tuple[JobClass, ...]) -> None:
        story = None
        for job_class in filter(self.lacks_claim, job_classes):
            if story is None:
                story = self._draft(job_class, False)
            elif story.room.fits(job_class.shape.need) and story.room.suits(job_class):
                self.claim(job_class, story.room)
            else:
                self._grow(story, job_class, math.inf)

    def is_home(self, job_class: JobClass, room: SimulatedAllocation) -> bool:
        return room.closes_at >= self.now and room.suits(job_class)

    def _would_take(self, job_class: JobClass, room: SimulatedAllocation) -> bool:
        """A job that would not be let in must not count on it."""
        story = self.stories[room]
        if job_class.limit > story.walltime or (
            not job_class.shape.gpus and not self.leaves_gpus_usable(job_class, room)
        ):
            return False
        if story.draft and story.claimed_at == self.now:
            return job_class.nodeset is room.nodeset or job_class.nodeset.whole_nodes
        return bool(room.intended_jobs) or self.cost_of(job_class, room) <= 0

    def _draft(self, job_class: JobClass, is_withheld: bool) -> Story | None:
        draft, nodeset = ProposedAllocation.for_one(job_class), job_class.nodeset
        cap = self.caps.exceeded_by(draft.held) or self.caps.full_queue(nodeset, self._queued_count)
        if cap and self.now == self.snapshot.now:
            self.binding.add(cap)
        if cap or self.snapshot.queues[nodeset].broken:
            return None
        room = SimulatedAllocation(nodeset, bool, NOTHING, NOTHING, 0, 0)
        story = self.stories[room] = Story(room, draft, self.now, is_withheld)
        self.join_queue(room)
        self.reshape(story, draft)
        self.claim(job_class, room)
        self.drafted(story, job_class)
        return story

    def _grow(self, story: Story, job_class: JobClass, width: float) -> bool:
        assert story.draft
        draft = story.draft.grown_for(job_class, min(width, self.width_left(story.room)))
        if (
            not draft
            or self.caps.exceeded_by(draft.held, story.room)
            or not draft.is_within_limits(self.snapshot, job_class)
        ):
            return False
        need, more = job_class.shape.need, [draft.nodes * amount for amount in draft.size.minus(story.draft.size)]
        if not story.room.fits((need[0] - more[0], need[1] - more[1], need[2] - more[2])):
            return False  # its GPUs were all there from the start, and are claimed
        self.reshape(story, draft)
        self._spare[story.room] = None
        self.claim(job_class, story.room)
        return True

    def width_left(self, room: SimulatedAllocation) -> float:
        """What the site's limit leaves to a draft beside all others, or if nothing, once those have ended."""
        most = self.snapshot.queues[room.nodeset].max_width
        ahead = self.loads[room.nodeset].width + self._queued_width[room.nodeset] - room.width
        return most - ahead if ahead < most else most

    def reshape(self, story: Story, draft: ProposedAllocation) -> None:
        room, size, width = story.room, draft.size, draft.nodes * draft.nodeset.width(draft.size)
        amounts = draft.nodes * size.gpus, draft.nodes * size.cpus, draft.nodes * size.mem_mb
        room.take((room.size[0] - amounts[0], room.size[1] - amounts[1], room.size[2] - amounts[2]))
        self._queued_width[room.nodeset] += width - room.width
        room.size, room.width, room.gpu_equivalents = (
            amounts,
            width,
            max(gpu_equivalents(*amounts), draft.nodeset.min_gpu_equivalents),
        )
        room.suits, story.draft = partial(would_suit, draft.nodeset, draft.nodes, size), draft
        self.caps.set_held(room, draft.held)
