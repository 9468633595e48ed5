"""The jobs to start now. Unlike a future that is only played through, this counts node by node."""

from snakemake_gpu_executor.model.allocation import Allocation, Stage
from snakemake_gpu_executor.model.job import Job, Kind
from snakemake_gpu_executor.model.ledger import Ledger
from snakemake_gpu_executor.policy.caps import Caps
from snakemake_gpu_executor.policy.dispatch import Dispatcher
from snakemake_gpu_executor.policy.drafts import Draft
from snakemake_gpu_executor.policy.room import Room, room_of, serves
from snakemake_gpu_executor.policy.snapshot import Snapshot


def starts(snapshot: Snapshot) -> list[tuple[Job, Allocation]]:
    if not snapshot.waiting:
        return []
    cpus_will_do = any(not kind.shape.gpus for kind in snapshot.waiting)
    with_space = [
        a
        for a in snapshot.allocations
        if (a.ledger.free_gpus or a.ledger.shared or (cpus_will_do and a.ledger.free_cpus))
        and a.stage is Stage.RUNNING
        and not (a.draining or a.outdated)
    ]
    return _Starter(snapshot, with_space).run() if with_space else []


class _Starter(Dispatcher):
    def __init__(self, snapshot: Snapshot, allocations: list[Allocation]) -> None:
        super().__init__(snapshot)
        self._ledgers: dict[Room, Ledger] = {room_of(a, snapshot): a.ledger.copy() for a in allocations}
        self._starts: list[tuple[Job, Allocation]] = []
        self._left = {kind: iter(jobs) for kind, jobs in snapshot.waiting.items()}
        for kind, jobs in (*snapshot.waiting.items(), *snapshot.withheld.items()):
            self.count_in(kind, len(jobs))
        for kind in snapshot.waiting:
            self._line_up(kind, 1 + sum(room.promised.count(kind) for room in self._ledgers if room.promised))
        for allocation in snapshot.allocations:
            if allocation.stage is Stage.RUNNING:
                self.hold(allocation.nodeset, allocation.ledger.worth, allocation.width)

    def run(self) -> list[tuple[Job, Allocation]]:
        for room in self._ledgers:
            self.keep_promise(room)
        self.dispatch(list(self._ledgers))
        return self._starts

    def _line_up(self, kind: Kind, count: int) -> None:
        for _, job in zip(range(count), self._left[kind], strict=False):
            self.line.add(job.rank, job)

    def fits(self, kind: Kind, room: Room) -> bool:
        return bool(self._ledgers[room].find(kind.shape, kind.nodeset.options) or self._laid_out_anew(kind, room))

    def _laid_out_anew(self, kind: Kind, room: Room) -> Ledger | None:
        """Jobs that start together may change nodes until they do, lest narrow ones scatter a wide one's room."""
        assert room.allocation
        if len(room.allocation.ledger.nodes) == 1 or not room.fits(kind.shape.need):
            return None
        ledger = room.allocation.ledger.copy()
        kinds = [job.kind for job, allocation in self._starts if allocation is room.allocation]
        return ledger if all(_take(ledger, each) for each in sorted([*kinds, kind], key=_bulk, reverse=True)) else None

    def start(self, kind: Kind, room: Room) -> None:
        (_, job), allocation = self.line.pop(kind), room.allocation
        assert allocation and isinstance(job, Job)
        ledger = None if _take(self._ledgers[room], kind) else self._laid_out_anew(kind, room)
        self._starts.append((job, allocation))
        if ledger:  # the pool finds the same places if it starts them in the same order
            self._ledgers[room] = ledger
            self._starts.sort(key=lambda start: _bulk(start[0].kind) if start[1] is allocation else (), reverse=True)
        self.occupy(room, job)
        self.count_in(kind, -1)
        self._line_up(kind, 1)

    def is_shut_out(self, kind: Kind) -> bool:
        terms, held = self.snapshot.terms, [a for a in self.snapshot.allocations if a.for_gpus]
        hosts = [
            a
            for a in held
            if a.takes_work and a.ledger.could_hold(kind.shape, kind.nodeset.options) and serves(a.nodeset, kind, True)
        ]
        if hosts or terms.embedded:
            return not terms.embedded and all(a.held_up for a in hosts)
        is_full = self.loads[kind.nodeset].width + kind.shape.gpus > self.snapshot.queues[kind.nodeset].most_width
        return is_full or bool(Caps(terms, held).passed_by(Draft.for_one(kind).held))


def _bulk(kind: Kind) -> tuple[int, ...]:
    return len(kind.shape.parts), *kind.shape.largest


def _take(ledger: Ledger, kind: Kind) -> bool:
    if share := ledger.find(kind.shape, kind.nodeset.options):
        ledger.take(share, kind.shape)
    return share is not None
