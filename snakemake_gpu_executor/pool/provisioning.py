"""Decides which waiting jobs need a new allocation, within the caps."""

import heapq
import itertools
import math

from snakemake_gpu_executor.cluster import AllocationSpec, Size
from snakemake_gpu_executor.planning.ledger import Ledger
from snakemake_gpu_executor.pool.admission import SHORT_WHILE, admits, can_be_narrower
from snakemake_gpu_executor.pool.lane import Lane
from snakemake_gpu_executor.pool.model import BEFORE_START, Allocation, Job, Stage
from snakemake_gpu_executor.pool.placement import leaves_gpus_usable, order
from snakemake_gpu_executor.pool.sizing import Plan, Sizer, usable
from snakemake_gpu_executor.pool.state import State
from snakemake_gpu_executor.resources.request import Request

MAX_FAILED_STARTS = 3
AT_REST = 30.0
GATHER = 0.1  # jobs that arrive this close together are planned together
STARVED_AFTER = 60.0
SPARE_CORE_PATIENCE = 120.0
# Jobs this close to ready are planned for along with those that are.
NEARLY_READY = 10.0


class Provisioner:
    def __init__(self, state: State) -> None:
        self._state = state
        self._numbers = itertools.count(1)

    def plan(self) -> None:
        state = self._state
        state.plan_at = state.now + AT_REST
        state.starved = None
        lanes = sorted((lane for lane in state.lanes.values() if lane.queues), key=_lane_order)
        promised = {a: a.requested_ledger() for a in self._queued()}
        for allocation in promised:
            allocation.needed = state.policy.embedded
        for lane in lanes:
            if state.policy.embedded:
                self._plan_embedded(lane)
            else:
                self._plan_lane(lane, promised)
        if state.starved:
            self._make_room_for(state.starved)

    def reconsider(self) -> None:
        """After placements: a queued allocation may have lost its jobs, and an empty one may suit none."""
        state = self._state
        has_backlog = any(lane.queues for lane in state.lanes.values())
        for allocation in state.allocations.values():
            if allocation.stage in BEFORE_START:
                state.plan_within(2)
            elif has_backlog and allocation.stage is Stage.RUNNING and not allocation.jobs:
                state.plan_within(GATHER)

    def _queued(self) -> list[Allocation]:
        return [a for a in self._state.allocations.values() if a.stage in BEFORE_START and not a.draining]

    def _plan_embedded(self, lane: Lane) -> None:
        if lane.failed_starts >= MAX_FAILED_STARTS:
            self._give_up(lane, list(lane.jobs()))
        elif not self._state.allocations:
            venue = lane.venue
            size = Size(0, 1).at_least(venue.node)
            spec = AllocationSpec(venue.route, len(venue.node_names), size, math.inf, math.inf)
            self._add(lane, Plan(spec, 0.0, ()))

    def _plan_lane(self, lane: Lane, promised: dict[Allocation, Ledger]) -> None:
        state = self._state
        state.measure_backlog(lane)
        wave, homeless = self._wave(lane, promised)
        if lane.failed_starts >= MAX_FAILED_STARTS:
            self._give_up(lane, [job for job in lane.jobs() if not self._hosts(job)])
            return
        if not wave:
            return
        most = self._allocations_left(lane)
        wave += self._nearly_ready(lane, wave)
        plans = Sizer(state, lane, wave).plans(most) if most else []
        accepted: list[Plan] = []
        for plan in plans:
            if sum(lane.venue.most_gpus(other.spec) for other in [*accepted, plan]) > self._gpus_left():
                self._say_cap("--gpu-max-gpus", state.policy.max_gpus)
                break
            accepted.append(plan)
        # The widest go first, so that narrow ones do not break up the nodes that they need.
        for plan in sorted(accepted, key=lambda plan: -plan.spec.nodes * lane.venue.width(plan.spec.size)):
            allocation = self._add(lane, plan)
            promised[allocation] = allocation.requested_ledger()
            for job in plan.jobs:
                self._promise(job, {allocation: promised[allocation]})
        if len(accepted) == most and sum(len(plan.jobs) for plan in accepted) < len(wave):
            self._say_which_cap_binds(lane)
        if not most:
            self._trade_up(lane)
        if homeless and not accepted and lane.venue.node.gpus and not any(a.for_gpus for a in self._queued()):
            state.starved = state.starved or homeless

    def _wave(self, lane: Lane, promised: dict[Allocation, Ledger]) -> tuple[list[Job], Job | None]:
        """The jobs to request room for, and the first job that no allocation would ever take."""
        state = self._state
        limit = usable(state, lane)
        backlog = state.work(lane) / limit
        gpus_left = self._gpus_left() if lane.venue.node.gpus else math.inf
        most = state.policy.max_pending * lane.venue.width(lane.venue.node) * lane.venue.min_nodes
        heads = [(order(queue[-1], backlog), len(queue) - 1, queue) for queue in lane.queues.values()]
        heapq.heapify(heads)
        wave: list[Job] = []
        width, homeless = 0.0, None
        hosts: dict[tuple[int, int], int] = {}
        while heads:
            _, index, queue = heapq.heappop(heads)
            job = queue[index]
            if not self._promise(job, promised) and not self._waits_for_spare_cores(job):
                kind = id(queue), round(2 * math.log2(state.expected(job) + 1))
                if kind not in hosts:
                    hosts[kind] = self._hosts(job)
                homeless = homeless or (None if hosts[kind] else job)
                grown = math.ceil(width + job.shape.weight - 1e-9)
                if grown > gpus_left or (hosts[kind] + grown > limit and limit < lane.venue.capacity):
                    self._say_which_cap_binds(lane)
                too_many = grown > min(limit - hosts[kind], gpus_left) or width >= most
                if too_many or (hosts[kind] and self._is_nearly_done(lane, job, hosts[kind])):
                    if homeless is job and not wave and grown > gpus_left:
                        state.starved = state.starved or job
                        break  # narrower jobs must not use up what it waits for
                    for allocation in promised:
                        allocation.needed = allocation.needed or self._would_take(allocation, queue[0])
                    continue
                wave.append(job)
                width += job.shape.weight
            if index:
                heapq.heappush(heads, (order(queue[index - 1], backlog), index - 1, queue))
        return wave, homeless

    def _promise(self, job: Job, promised: dict[Allocation, Ledger]) -> bool:
        """Count the job against an allocation that is already queued, if one has room for it."""
        own_first = sorted(promised, key=lambda allocation: job not in allocation.sized_for)
        for allocation in own_first:
            ledger = promised[allocation]
            share = ledger.find(job.shape, job.request.route)
            if not share or not admits(self._state, allocation, job):
                continue
            if job.shape.gpus or leaves_gpus_usable(self._state, allocation, share):
                ledger.take(share, job.shape)
                allocation.needed = True
                if allocation.venue.solo:
                    del promised[allocation]
                return True
        return False

    def _waits_for_spare_cores(self, job: Job) -> bool:
        """Where a CPU job would get a whole node with its GPUs, a short one first tries those that we hold."""
        state = self._state
        if job.shape.gpus or not job.venue.whole_nodes:
            return False
        if state.estimates.hopeful(job.rule, job.request.runtime) > SPARE_CORE_PATIENCE:
            return False
        return any(
            state.now - max(job.waiting_since, a.started_at or state.now) < SPARE_CORE_PATIENCE
            and a.ledger.could_hold(job.shape, job.request.route)
            and admits(state, a, job)
            for a in state.allocations.values()
            if a.for_gpus and a.venue.partition == job.venue.partition
        )

    def _would_take(self, allocation: Allocation, job: Job, delay: float = 0.0) -> bool:
        return (
            allocation.for_gpus == (job.shape.gpus > 0)
            and allocation.ledger.could_hold(job.shape, job.request.route)
            and admits(self._state, allocation, job, delay)
        )

    def _hosts(self, job: Job) -> int:
        """The width of the allocations that would still take the job after one more queue wait.

        One that runs out of time drops out of this sum early enough for its successor to be ready.
        """
        state = self._state
        return sum(a.width for a in state.allocations.values() if self._would_take(a, job, state.queue_wait))

    def _is_nearly_done(self, lane: Lane, job: Job, hosts: int) -> bool:
        """Whether what we hold will have started every waiting job before anything new could."""
        state = self._state
        work = lane.waiting_work.seconds(state.estimates)
        if not state.estimates.observed(job.rule) or work > hosts * (state.queue_wait + 1):
            return False
        work += sum(j.shape.weight * state.time_left(j) for j in state.running_jobs() if j.venue is lane.venue)
        state.plan_within(2)
        return work <= hosts * (state.queue_wait + 1)

    def _nearly_ready(self, lane: Lane, wave: list[Job]) -> list[Job]:
        """Stand-ins for jobs whose predecessors are just ending, so that they need not queue one by one."""
        state, venue = self._state, lane.venue
        room = usable(state, lane) - state.held(lane) - sum(job.shape.weight for job in wave)
        if not venue.node.gpus or venue.solo or not lane.future_shapes or room < 1 or self._queued():
            return []
        room = min(room, self._gpus_left() - sum(job.shape.weight for job in wave))
        in_hand = list(state.in_hand(hopeful=False))
        most = state.policy.max_jobs - sum(job.shape.gpus > 0 for job, _ in in_hand)
        jobs: list[Job] = []
        for vertex, withheld in state.outlook.coming(True, NEARLY_READY, in_hand, hopeful=False):
            if withheld or not vertex.fitted or vertex.fitted[0] != venue or vertex.fitted[1].weight > room:
                continue
            if len(jobs) >= most:
                break
            room -= vertex.fitted[1].weight
            request = Request(runtime=vertex.runtime, route=venue.route)
            jobs.append(Job("", vertex.rule, request, venue, vertex.fitted[1], (vertex.number,)))
        return jobs

    def _add(self, lane: Lane, plan: Plan) -> Allocation:
        state = self._state
        allocation = Allocation(next(self._numbers), lane.venue, plan.spec, plan.horizon, plan.jobs)
        allocation.stage_since = state.now
        state.allocations[allocation.number] = allocation
        return allocation

    def _gpus_left(self) -> float:
        cap = self._state.policy.max_gpus
        if cap is None:
            return math.inf
        return cap - sum(a.held_gpus for a in self._state.allocations.values() if a.for_gpus)

    def _allocations_left(self, lane: Lane) -> int:
        policy = self._state.policy
        alike = [a for a in self._state.allocations.values() if a.for_gpus == (lane.venue.node.gpus > 0)]
        queued = [a for a in alike if a.stage in BEFORE_START]
        left = policy.max_pending - len(queued)
        if not any(a.venue is lane.venue for a in queued) and len({a.venue for a in queued}) < policy.max_pending:
            left = max(left, 1)  # a full queue in one partition must not shut out another
        if lane.venue.node.gpus and policy.max_allocations:
            left = min(left, policy.max_allocations - len(alike))
        return max(left, 0)

    def _say_which_cap_binds(self, lane: Lane) -> None:
        state, policy = self._state, self._state.policy
        count = sum(a.for_gpus for a in state.allocations.values())
        if lane.venue.node.gpus and policy.max_allocations and count >= policy.max_allocations:
            self._say_cap("--gpu-max-allocations", policy.max_allocations)
        elif lane.venue.node.gpus and policy.max_gpus and policy.max_gpus < lane.venue.capacity:
            self._say_cap("--gpu-max-gpus", policy.max_gpus)
        elif len(self._queued()) >= policy.max_pending:
            self._say_cap("--gpu-max-pending", policy.max_pending)

    def _say_cap(self, flag: str, value: int | None) -> None:
        self._state.say_once(f"{flag} {value} is reached; further jobs wait for room.", holds_jobs=True)

    def _make_room_for(self, job: Job) -> None:
        """Under a cap, a steady flow of other jobs must not keep this one out for ever."""
        state = self._state
        held = [a for a in state.allocations.values() if a.for_gpus]
        running = [a for a in held if a.stage is Stage.RUNNING]
        if state.now - job.waiting_since > STARVED_AFTER and running and all(a.takes_work for a in held):
            min(running, key=state.busy_for).draining = True

    def _trade_up(self, lane: Lane) -> None:
        """Under a cap on their number, a narrow allocation makes way for a wide one if that saves enough time."""
        state, venue = self._state, lane.venue
        held = [a for a in state.allocations.values() if a.for_gpus]
        ours = [a for a in held if a.venue is venue]
        if not ours or any(a.stage is not Stage.RUNNING or a.draining for a in held):
            return
        if venue.solo or lane.crowded or lane.concessions or not can_be_narrower(state, venue):
            return
        narrow, width = min(ours, key=lambda a: a.width), state.held(lane)
        gain = min(lane.fillable(venue.node) - narrow.width, usable(state, lane) - width, self._gpus_left())
        work = lane.waiting_work.seconds(state.estimates)
        if gain > 0 and work / width - work / (width + gain) > max(SHORT_WHILE, 2 * state.queue_wait):
            narrow.draining = True

    def _give_up(self, lane: Lane, jobs: list[Job]) -> None:
        failure = lane.last_failure
        assert failure
        reason = f"{MAX_FAILED_STARTS} allocations in a row ended before they ran a job. The last: {failure.fault}."
        for job in jobs:
            self._state.drop(job, reason, failure)


def _lane_order(lane: Lane) -> tuple[bool, int, float]:
    first = max((queue[-1] for queue in lane.queues.values()), key=Job.rank)
    return not lane.venue.node.gpus, -first.priority, -first.path
