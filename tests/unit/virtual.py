"""The real pool and policy, on the simulator's site. All times here are virtual."""

from functools import partial

from benchmarks import workflow
from benchmarks.simulator import Packed
from benchmarks.site import Site

HOUR, DAY = 3600, 86400
Task = partial(workflow.Task, cpus=1, mem_mb=2000)


def small_site(**site):
    return Site(**{"nodes": 2, "queue_wait": 0} | site)


def run(tasks, site=None, jobs=1000, **settings):
    executor = Packed(tasks, site if isinstance(site, Site) else small_site(**site or {}), jobs, **settings)
    trace = executor.run()
    assert not [notice for notice in executor.notices if "planner failed" in notice]
    return trace


def plain(tasks, site=None, jobs=1000):
    return workflow.OnePerJob(tasks, small_site(**site or {}), jobs).run()


def starts(trace):
    return {run.task: run.start - trace.began for run in trace.runs}


def widths(trace):
    return [booking.size.gpus for booking in trace.with_gpus]
