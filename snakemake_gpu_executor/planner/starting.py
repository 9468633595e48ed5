"""The jobs to start now. Unlike a future that is only played through, this counts node by node."""

from snakemake_gpu_executor.model.allocation import Allocation, Stage
from snakemake_gpu_executor.model.job import Job, JobClass
from snakemake_gpu_executor.model.ledger import Ledger
from snakemake_gpu_executor.planner.caps import Caps
from snakemake_gpu_executor.planner.dispatch import Dispatcher
from snakemake_gpu_executor.planner.drafts import Draft
from snakemake_gpu_executor.planner.room import Room, room_of, serves
from snakemake_gpu_executor.planner.snapshot import Snapshot


def starts(snapshot: Snapshot) -> list[tuple[Job, Allocation]]:
    if not snapshot.waiting:
        return []
    cpus_will_do = any(not job_class.shape.gpus for job_class in snapshot.waiting)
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
        self._left = {job_class: iter(jobs) for job_class, jobs in snapshot.waiting.items()}
        for job_class, jobs in (*snapshot.waiting.items(), *snapshot.withheld.items()):
            self.count_in(job_class, len(jobs))
        for job_class in snapshot.waiting:
            self._line_up(job_class, 1 + sum(room.promised.count(job_class) for room in self._ledgers if room.promised))
        for allocation in snapshot.allocations:
            if allocation.stage is Stage.RUNNING:
                self.hold(allocation.nodeset, allocation.ledger.gpu_equivalents, allocation.width)

    def run(self) -> list[tuple[Job, Allocation]]:
        for room in self._ledgers:
            self.keep_promise(room)
        self.dispatch(list(self._ledgers))
        return self._starts

    def _line_up(self, job_class: JobClass, count: int) -> None:
        for _, job in zip(range(count), self._left[job_class], strict=False):
            self.line.add(job.rank, job)

    def fits(self, job_class: JobClass, room: Room) -> bool:
        return bool(
            self._ledgers[room].find(job_class.shape, job_class.nodeset.options) or self._laid_out_anew(job_class, room)
        )

    def _laid_out_anew(self, job_class: JobClass, room: Room) -> Ledger | None:
        """Jobs that start together may change nodes until they do, lest narrow ones scatter a wide one's room."""
        assert room.allocation
        if len(room.allocation.ledger.nodes) == 1 or not room.fits(job_class.shape.need):
            return None
        ledger = room.allocation.ledger.copy()
        job_classes = [job.job_class for job, allocation in self._starts if allocation is room.allocation]
        return (
            ledger
            if all(_take(ledger, each) for each in sorted([*job_classes, job_class], key=_bulk, reverse=True))
            else None
        )

    def start(self, job_class: JobClass, room: Room) -> None:
        (_, job), allocation = self.line.pop(job_class), room.allocation
        assert allocation and isinstance(job, Job)
        ledger = None if _take(self._ledgers[room], job_class) else self._laid_out_anew(job_class, room)
        self._starts.append((job, allocation))
        if ledger:  # the pool finds the same places if it starts them in the same order
            self._ledgers[room] = ledger
            self._starts.sort(
                key=lambda start: _bulk(start[0].job_class) if start[1] is allocation else (), reverse=True
            )
        self.occupy(room, job)
        self.count_in(job_class, -1)
        self._line_up(job_class, 1)

    def is_shut_out(self, job_class: JobClass) -> bool:
        config, held = self.snapshot.config, [a for a in self.snapshot.allocations if a.for_gpus]
        hosts = [
            a
            for a in held
            if a.takes_work
            and a.ledger.could_hold(job_class.shape, job_class.nodeset.options)
            and serves(a.nodeset, job_class, True)
        ]
        if hosts or config.is_single_allocation:
            return not config.is_single_allocation and all(a.held_up for a in hosts)
        is_full = (
            self.loads[job_class.nodeset].width + job_class.shape.gpus
            > self.snapshot.queues[job_class.nodeset].max_width
        )
        return is_full or bool(Caps(config, held).passed_by(Draft.for_one(job_class).held))


def _bulk(job_class: JobClass) -> tuple[int, ...]:
    return len(job_class.shape.parts), *job_class.shape.largest


def _take(ledger: Ledger, job_class: JobClass) -> bool:
    if share := ledger.find(job_class.shape, job_class.nodeset.options):
        ledger.take(share, job_class.shape)
    return share is not None
