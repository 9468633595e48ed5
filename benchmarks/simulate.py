"""Runs scenes on a model of a site, against one allocation for each job.

docs/contributing/benchmarks.md has the method.
"""

import argparse
import json
import random
import re
import resource
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean, median

from benchmarks import planners, scenes
from benchmarks.simulator import Packed
from benchmarks.site import Site
from benchmarks.workflow import Groups, OnePerJob, Task, Trace
from snakemake_gpu_executor.model.config import PRICES
from snakemake_gpu_executor.store.history import History

EARLIER_RUN_DIFFERS_BY = 0.2
FORECASTS_AT = (0.1, 0.5, 0.9)


def trace_of(scene: dict, prefer: str) -> Trace:
    """Run a scene in the format of docs/contributing/benchmarks.md."""
    site = partial(Site, scene["seed"], published=scene.get("published"), **scene["site"])
    tasks = []
    for task in scene["tasks"]:
        optional = {key: task[key] for key in ("mem_mb", "input_bytes") if key in task}
        tasks.append(
            Task(task["rule"], task["seconds"], task["runtime"], task["gpus"], tuple(task["needs"]), **optional)
        )
    history = None
    if scene.get("earlier"):
        sizes = scene.get("earlier_input_bytes") or [task.input_bytes for task in tasks]
        earlier = [replace(task, input_bytes=size) for task, size in zip(tasks, sizes, strict=True)]
        history = history_of(earlier, scene["earlier"], site(), bool(scene.get("other_samples")))
    return Packed(tasks, site(), scene["jobs"], history, prefer).run()


def history_of(tasks: list[Task], seconds: list[float], site: Site, other_samples: bool = False) -> History:
    """What a real run leaves behind, in which the jobs took these seconds."""
    earlier = [replace(task, seconds=took) for task, took in zip(tasks, seconds, strict=True)]
    executor = Packed(earlier, site, scenes.JOBS, samples="other" if other_samples else "")
    executor.run()
    return executor.history


def after_one_run(tasks: list[Task], site: Site) -> History:
    """The history of the same jobs with somewhat different runtimes."""
    draw = random.Random(0)
    seconds = []
    for task in tasks:
        factor = 1 + draw.uniform(-1, 1) * EARLIER_RUN_DIFFERS_BY
        seconds.append(min(task.seconds * factor, 0.99 * (task.runtime or site.partitions[0].max_time)))
    return history_of(tasks, seconds, site)


def measure(options: argparse.Namespace, scene: str, seed: int) -> list[float]:
    workflow, where, *earlier = scene.split("/")
    draw = random.Random(seed)
    tasks = scenes.WORKFLOWS[workflow](draw)
    site = partial(Site, **scenes.SITES[where])
    with planners.in_place(options.planner):
        history = None
        if earlier:
            seconds = scenes.EARLIER_RUNS[earlier[0]](draw, tasks)
            history = history_of(tasks, seconds, site(seed), other_samples=earlier == ["othersamples"])
        elif options.second_run:
            history = after_one_run(tasks, site(seed + 1000))
        executor = Packed(tasks, site(seed), scenes.JOBS, history, options.prefer, use_solver=not options.greedy)
        ours = executor.run()
    plain = OnePerJob(tasks, site(seed), scenes.JOBS).run()
    assert not any("planner failed" in notice for notice in executor.notices), executor.notices
    figures = [ours.wall / plain.wall, ours.billed / ours.used, ours.cut_off / ours.used, len(ours.with_gpus)]
    figures += [plain.billed / plain.used, len(plain.with_gpus), ours.bill(executor.site) / plain.bill(executor.site)]
    if executor.site.whole_nodes:
        groups = Groups(tasks, site(seed), scenes.JOBS).run()
        figures += [groups.wall / plain.wall, groups.billed / groups.used]
    return figures


def compare(options: argparse.Namespace) -> Iterator[str]:
    yield (
        f"{'':23}wall/plain (worst)  billed/used (worst)  cut off  allocations  plain: billed, allocations  groups"
        "      bill/plain"
    )
    chosen = [scene for scene in scenes.SCENES if re.search(options.only, scene)]
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    with ProcessPoolExecutor() as workers:
        runs = {scene: [workers.submit(measure, options, scene, seed) for seed in seeds] for scene in chosen}
        for scene, futures in runs.items():
            columns = list(zip(*(future.result() for future in futures), strict=True))
            wall, billed, cut_off, count, plain_billed, plain_count, bill, *groups = map(fmean, columns)
            yield (
                f"{scene:27}{wall:6.3f} ({max(columns[0]):.2f}){billed:14.3f} ({max(columns[1]):.2f}){cut_off:10.2%}"
                f"{count:13.0f}{plain_billed:15.3f}{plain_count:13.0f}  {', '.join(f'{x:.2f}' for x in groups):12}"
                f"{bill:10.3f}"
            )


def forecast_errors(scene: str, seed: int) -> list[tuple[bool, float, float]]:
    """At each part of the run: whether its end was in the range, by what factor it was off, and the range's width."""
    workflow, where = scene.split("/")
    tasks, site = scenes.WORKFLOWS[workflow](random.Random(seed)), partial(Site, seed, **scenes.SITES[where])
    wall, executor, asked = Packed(tasks, site(), scenes.JOBS).run().wall, Packed(tasks, site(), scenes.JOBS), []

    def ask() -> None:
        asked.append((executor.clock.now, executor.pool.forecast(executor.clock.now)))

    for part in FORECASTS_AT:
        executor.clock.after(part * wall, ask)
    trace = executor.run()
    lefts = ((trace.began + trace.wall - at, low, high) for at, (low, high, _) in asked)
    return [(low <= left <= high, max(low / left, left / high, 1), high / low) for left, low, high in lefts]


def forecasts(options: argparse.Namespace) -> Iterator[str]:
    yield "part of the run  end in range  within 1.25 times of it  median of latest/earliest"
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    first_runs = [scene for scene in scenes.SCENES if scene.count("/") == 1 and re.search(options.only, scene)]
    cases = [(scene, seed) for scene in first_runs for seed in seeds]
    with ProcessPoolExecutor() as workers:
        runs = list(workers.map(forecast_errors, *zip(*cases, strict=True)))
    for part, errors in zip(FORECASTS_AT, zip(*runs, strict=True), strict=True):
        hits, factors, widths = zip(*errors, strict=True)
        near = fmean(factor <= 1.25 for factor in factors)
        yield f"{part:<17.0%}{fmean(hits):12.0%}{near:25.0%}{median(widths):27.1f}"


def scale() -> Iterator[str]:
    yield "jobs      ms/job  longest round s  peak MB  wall/bound  billed/used  allocations"
    for count in (10_000, 100_000):
        site = Site(gpus=8, queue_wait=120)
        executor = Packed(scenes.distinct_memory(random.Random(0), count), site, jobs=count)
        trace, peak = executor.run(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        yield (
            f"{count:<8}{1000 * executor.bookkeeping / count:8.2f}{executor.longest_step:17.2f}{peak:9.0f}"
            f"{trace.wall / (site.queue_wait + trace.used / site.capacity):12.3f}{trace.billed / trace.used:13.3f}"
            f"{len(trace.started):13}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", metavar="REGEX", help="which of the built-in scenes")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--prefer", choices=PRICES, default="balanced")
    parser.add_argument("--second-run", action="store_true", help="after one earlier run of the same jobs")
    parser.add_argument("--greedy", action="store_true", help="without PuLP")
    parser.add_argument("--planner", choices=planners.NAMES, default="ours", help="the simplest, or ours less one part")
    parser.add_argument("--scale", action="store_true", help="the plugin's own time and memory, up to 100,000 jobs")
    parser.add_argument("--forecasts", action="store_true", help="how well `status` foretells the run's end")
    parser.add_argument("--scene", type=Path, metavar="FILE", help="run this one scene")
    parser.add_argument("--json", action="store_true", help="print its trace")
    options = parser.parse_args()
    if options.json and not options.scene:
        parser.error("--json prints the trace of one scene; name it with --scene FILE")
    if options.scene:
        trace = trace_of(json.loads(options.scene.read_bytes()), options.prefer)
        summary = (
            f"{trace.wall:.0f} s, billed/used {trace.billed / (trace.used or 1):.3f}, {len(trace.started)} allocations"
        )
        print(json.dumps(trace.as_json()) if options.json else summary)
        return
    for line in scale() if options.scale else forecasts(options) if options.forecasts else compare(options):
        print(line, flush=True)


if __name__ == "__main__":
    main()
