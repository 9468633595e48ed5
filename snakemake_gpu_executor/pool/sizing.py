"""Turns the jobs that should start now into allocations: how many, how wide, for how long."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import reduce

from snakemake_gpu_executor.cluster import AllocationSpec, GrantedNode, Size
from snakemake_gpu_executor.planning.fitting import within_site_limits
from snakemake_gpu_executor.planning.ledger import Ledger
from snakemake_gpu_executor.planning.packing import Item, Problem, greedy, total
from snakemake_gpu_executor.planning.shapes import Shape, round_up
from snakemake_gpu_executor.planning.solver import best_packing
from snakemake_gpu_executor.pool.lane import Concession, Lane
from snakemake_gpu_executor.pool.model import Job
from snakemake_gpu_executor.pool.state import State

SLACK = 1.25
MARGIN = 120.0  # for start-up, and the grace that an overrunning job gets
# Not every allocation may start, so each has time for up to this many of its jobs in a row.
MAX_ROUNDS = 8
# A few cores start sooner than a whole node, and nothing is gained by holding more together.
MAX_CPUS = 32


@dataclass(frozen=True)
class Plan:
    spec: AllocationSpec
    horizon: float
    jobs: tuple[Job, ...]


def usable(state: State, lane: Lane) -> int:
    """The most GPUs (or CPUs) that the lane could hold at once."""
    policy, venue = state.policy, lane.venue
    if not venue.node.gpus:
        return venue.capacity
    widest = max((shape.gpus for shape in lane.queues), default=0)
    by_count = (policy.max_allocations or venue.capacity) * max(venue.node.gpus * venue.min_nodes, widest)
    return min(venue.capacity, policy.max_gpus or venue.capacity, by_count)


class Sizer:
    def __init__(self, state: State, lane: Lane, wave: list[Job]) -> None:
        self._state, self._lane, self._venue = state, lane, lane.venue
        self._wave = wave
        self._work = state.work(lane)
        self._held = sum(a.width for a in state.allocations.values() if a.venue is lane.venue and a.jobs)
        self._shapes = lane.shape_counts()
        self._backlog = self._backlog_seconds()

    def plans(self, most: int) -> list[Plan]:
        """Allocations for the wave, those with its first jobs first."""
        plans: list[Plan] = []
        rest = self._wave
        while len(plans) < most and (first := next(filter(self._spans_nodes, rest), None)):
            plan = self._multi_node(first, rest)
            plans.append(plan)
            rest = [job for job in rest if job not in plan.jobs]
        if rest and len(plans) < most:
            plans += self._single_node(rest, most - len(plans))
        position = {job: index for index, job in enumerate(self._wave)}
        return sorted(plans, key=lambda plan: min(position.get(job, math.inf) for job in plan.jobs))[:most]

    def _backlog_seconds(self) -> float:
        """Until when there is work to refill a place. Jobs longer than that keep their own."""
        state, work = self._state, self._work
        heaviest = max(job.shape.weight for job in self._wave)
        width = min(usable(state, self._lane), state.policy.max_jobs * heaviest)
        for job in sorted(self._wave, key=state.expected, reverse=True):
            if state.expected(job) <= work / width or width <= job.shape.weight:
                break
            work -= state.expected(job) * job.shape.weight
            width -= job.shape.weight
        return work / width

    def _horizon(self, job: Job) -> float:
        tails = [v.gpu_tail if job.shape.gpus else v.tail - v.gpu_tail for v in self._state.outlook.of(job)]
        own = self._state.expected(job) + max(tails, default=0.0)
        return self._backlog if own <= self._backlog else round_up(own, steps_per_doubling=8)

    def _spans_nodes(self, job: Job) -> bool:
        return len(job.shape.parts) > 1 or self._venue.min_nodes > 1

    def _multi_node(self, first: Job, jobs: list[Job]) -> Plan:
        venue = self._venue
        nodes, size = max(len(first.shape.parts), venue.min_nodes), first.shape.largest
        if venue.solo:
            return self._plan([first], nodes, size)
        if venue.min_nodes > 1:
            size = reduce(Size.at_least, (job.shape.largest for job in jobs))
            copies = math.ceil(sum(job.shape.weight for job in jobs) / nodes / venue.width(size))
            size = Size(*(amount * copies for amount in size)).at_most(venue.node)
            if size.gpus and (cap := self._state.policy.max_gpus):
                size = size._replace(gpus=max(first.shape.largest.gpus, min(size.gpus, cap // nodes)))
        size = self._with_headroom(size)
        ledger = Ledger(GrantedNode("", size, venue.route.gpu_model) for _ in range(nodes))
        taken = []
        for job in dict.fromkeys([first, *jobs]):
            if share := ledger.find(job.shape, job.request.route):
                ledger.take(share, job.shape)
                taken.append(job)
        return self._plan(taken, nodes, size)

    def _single_node(self, jobs: list[Job], most: int) -> list[Plan]:
        venue, lane, policy = self._venue, self._lane, self._state.policy
        steps = list(_steps(jobs))
        items = [Item(step[0].shape.largest, max(map(self._horizon, step)), i) for i, step in enumerate(steps)]
        is_fixed = venue.whole_nodes or bool(venue.node.gpus and policy.gpus_per_node)
        if venue.solo or (not is_fixed and (lane.crowded or Concession.WIDTH in lane.concessions)):
            bins = [[item] for item in items[:most]]
        else:
            node = venue.node
            if not node.gpus and not is_fixed:
                node = node._replace(cpus=min(node.cpus, max(MAX_CPUS, *(item.size.cpus for item in items))))
            pack = best_packing if policy.use_solver else greedy
            bins = pack(Problem(items, node, is_fixed))
            if len(bins) > most and node.gpus and most < policy.max_pending // 2:
                # With few allocations to be had, filling them matters more than like runtimes.
                bins = greedy(Problem([item._replace(horizon=1.0) for item in items], node, is_fixed))
        return [
            self._plan(
                [job for item in bin for job in steps[item.number]],
                nodes=1,
                size=self._with_headroom(total(item.size for item in bin)),
            )
            for bin in bins
        ]

    def _with_headroom(self, size: Size) -> Size:
        """Enough CPUs and memory that the lane's hungriest jobs can keep this width busy later."""
        venue, policy = self._venue, self._state.policy
        if venue.whole_nodes:
            return venue.node
        if venue.solo:
            return size
        if size.gpus and policy.gpus_per_node:
            size = size._replace(gpus=venue.node.gpus)
        if Concession.MEMORY in self._lane.concessions:
            return size
        width = venue.width(size)
        parts = [
            (part, math.ceil(count / shape.seats))
            for shape, count in self._shapes.items()
            for part in shape.parts
            if venue.width(part) <= width
        ]

        def most(resource: str) -> int:
            amount, left = 0, width
            for part, count in sorted(parts, key=lambda p: -getattr(p[0], resource) / venue.width(p[0])):
                taken = min(count, left // venue.width(part))
                amount += taken * getattr(part, resource)
                left -= taken * venue.width(part)
            if size.gpus:  # more than its GPUs' part would strand the node's others
                amount = min(amount, getattr(venue.node, resource) * width // venue.node.gpus)
            return max([amount, *(getattr(part, resource) for part, _ in parts)])

        roomy = Size(size.gpus, most("cpus"), most("mem_mb")).at_most(venue.node)
        return within_site_limits(roomy, policy).at_least(size)

    def _plan(self, jobs: list[Job], nodes: int, size: Size) -> Plan:
        state, venue = self._state, self._venue
        horizon = max(map(self._horizon, jobs))
        needed = max(job.time_needed for job in jobs)
        is_declared = any(job.request.runtime == needed for job in jobs)
        least = min(needed + MARGIN * is_declared, venue.max_time)
        walltime = least
        if size.gpus and state.policy.walltime:
            walltime = least = state.policy.walltime
        elif Concession.TIME in self._lane.concessions:
            walltime = least = needed
        elif self._lane.short_requests:
            self._lane.short_requests -= 1
        elif is_declared and not venue.solo:
            expected = max(map(state.expected, jobs))
            alone = self._work / (self._held + nodes * venue.width(size))
            busy = max(horizon, min(alone, MAX_ROUNDS * expected))
            later = [vertex.gpu_time_needed for job in jobs for vertex in state.outlook.of(job) if size.gpus]
            wanted = SLACK * (busy - expected) + max([needed, *later]) + MARGIN
            walltime = max(least, min(wanted, venue.max_time, state.policy.max_lifetime))
        avoided = {name for name, until in state.avoided_nodes.items() if until > state.now}
        if len(venue.node_names - avoided) < nodes:
            avoided = set()
        route = replace(venue.route, partition=venue.partition, exclude=venue.route.exclude | avoided)
        spec = AllocationSpec(route, nodes, size, _minutes(walltime), _minutes(least), venue.whole_nodes)
        return Plan(spec, horizon, tuple(jobs))


def _steps(jobs: list[Job]) -> Iterator[list[Job]]:
    """Each job alone, except that those which share a GPU come together."""
    filling: dict[Shape, list[Job]] = {}
    for job in jobs:
        filling.setdefault(job.shape, []).append(job)
        if len(filling[job.shape]) == job.shape.seats:
            yield filling.pop(job.shape)
    yield from filling.values()


def _minutes(seconds: float) -> float:
    return seconds if math.isinf(seconds) else math.ceil(seconds / 60) * 60.0
