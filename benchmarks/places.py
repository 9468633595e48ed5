"""Runs workflows on sites with several partitions, against plain jobs in the main one.

docs/contributing/benchmarks.md has the method.
"""

import argparse
import random
import re
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any

from benchmarks import scenes
from benchmarks.partitioned_site import Hardware, PartitionedSite
from benchmarks.simulate import EARLIER_RUN_DIFFERS_BY
from benchmarks.simulator import Packed
from benchmarks.site import DAY, Booking
from benchmarks.workflow import OnePerJob, Task, Trace
from snakemake_gpu_executor.model.cluster import Size
from snakemake_gpu_executor.model.config import PRICES
from snakemake_gpu_executor.store.history import History

# The partitions and models follow three real sites. Their sizes, speeds and prices are invented.
LAYOUTS = {
    "kempner": (
        Hardware("a100", "a100", 12),
        Hardware("h100", "h100", 8, speed=1.6, price=1.8),
        Hardware("h200", "h200", 6, speed=1.8, price=2.2),
        Hardware("requeue", "a100", 12, price=0.5, preemptible=True),
    ),
    "delta": (
        Hardware("a100", "a100", 12),
        Hardware("a40", "a40", 12, speed=0.6, price=0.5),
        Hardware("mi100", "mi100", 4, speed=0.45, price=0.5),
        Hardware("a100-preempt", "a100", 12, price=0.5, preemptible=True),
    ),
    "yale": (
        Hardware("gpu", "rtx_5000_ada", 8),
        Hardware("gpu_h200", "h200", 12, speed=2.5, price=3),
        Hardware("scavenge_gpu", "rtx_5000_ada", 12, price=0.5, preemptible=True),
    ),
}

CONDITIONS: dict[str, dict[str, Any]] = {
    "idle": {},
    "busy": {"users_per_gpu": 1.2},
    "jam": {"users_per_gpu": 2.5},
    "caps": {"cap": 8},
    "sharedcap": {"shared_cap": 16},
}

WORKFLOWS = ("train", "fold", "sweep")

# Each seed's jobs reach a power of each card's speed between these, which the planner is not told.
GPU_BOUND = (0.5, 1.2)

# In the earlier run, each queue's waits were up to this many times longer or shorter.
OTHER_WAITS = 2

COLUMNS = ("one partition", "all, first run", "all, second run", "preemptible")


def measure(options: argparse.Namespace, scene: str, seed: int) -> list[float]:
    """Return each column's wall time and bill, and the lowest wall time that `all` could have, over the baseline's."""
    layout, condition, workflow = scene.split("/")
    draw = random.Random(seed)
    tasks = scenes.WORKFLOWS[workflow](draw)
    site = partial(PartitionedSite, layout=LAYOUTS[layout], gpu_bound=draw.uniform(*GPU_BOUND), **CONDITIONS[condition])

    def run(tasks: list[Task], history: History | None = None, **settings: Any) -> Trace:
        executor = Packed(
            tasks, site(seed), scenes.JOBS, history, options.prefer, use_solver=not options.greedy, **settings
        )
        trace = executor.run()
        assert not any("planner failed" in notice for notice in executor.notices), executor.notices
        return trace

    baseline_site = site(seed)
    plain = OnePerJob(tasks, baseline_site, scenes.JOBS).run()
    history = History()
    traces = [run(tasks, partitions=(LAYOUTS[layout][0].name,)), run(tasks, history, all_partitions=True)]
    traces.append(run(tasks, _blurred(history, tasks, draw), all_partitions=True))
    traces.append(run([replace(task, resumes=task.gpus > 0) for task in tasks]))
    figures = [
        ratio
        for trace in traces
        for ratio in (trace.wall / plain.wall, trace.bill(baseline_site) / plain.bill(baseline_site))
    ]
    return [*figures, _lowest_wall(tasks, site(seed), LAYOUTS[layout], CONDITIONS[condition]) / plain.wall]


def _blurred(history: History, tasks: list[Task], draw: random.Random) -> History:
    """Return the history as if that run had been on another day, with other waits and somewhat other runtimes."""
    for waits in history.waits.values():
        factor = OTHER_WAITS ** draw.uniform(-1, 1)
        waits[:] = [factor * wait for wait in waits]
    for index, task in enumerate(tasks):
        fingerprint = Packed.fingerprint(task, index)
        seconds = history.of_job(fingerprint) * (1 + draw.uniform(-1, 1) * EARLIER_RUN_DIFFERS_BY)
        history.note_run(fingerprint, seconds, task.runtime)
    return history


def _lowest_wall(
    tasks: list[Task], site: PartitionedSite, layout: tuple[Hardware, ...], condition: dict[str, Any]
) -> float:
    """Return the longest job in its best partition, or all work spread over what the caps allow, whichever is longer.

    No job starts in a partition before a single request would, and only the first waits at all.
    """
    safe = sorted((hardware for hardware in layout if not hardware.preemptible), key=site.speed_of, reverse=True)
    requests = [site.submit(Booking(Size(1, 1, 1), DAY, lambda _: None, partition=one.name)) for one in safe]
    site.clock.run_until(lambda: all(request.started for request in requests))
    ends: list[float] = []
    for task in tasks:
        ready = max((ends[needed] for needed in task.needs), default=0)
        on_gpus = (max(ready, one.started - one.submitted) + task.seconds / one.speed for one in requests)
        ends.append(min(on_gpus) if task.gpus else ready + task.seconds)
    left = min(condition.get("shared_cap", scenes.JOBS), scenes.JOBS)
    throughput = 0.0
    for hardware in safe:
        gpus = min(condition.get("cap", left), 4 * hardware.nodes, left)
        throughput += gpus * site.speed_of(hardware)
        left -= gpus
    return max(*ends, sum(task.gpus * task.seconds for task in tasks) / throughput)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", metavar="REGEX", help="which scenes, named LAYOUT/CONDITION/WORKFLOW")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--prefer", choices=PRICES, default="balanced")
    parser.add_argument("--greedy", action="store_true", help="without PuLP")
    options = parser.parse_args()
    names = [
        f"{layout}/{condition}/{workflow}" for condition in CONDITIONS for layout in LAYOUTS for workflow in WORKFLOWS
    ]
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    print(f"{'wall, bill':26}{''.join(f'{column:18}' for column in COLUMNS)}bound")
    with ProcessPoolExecutor() as workers:
        chosen = (name for name in names if re.search(options.only, name))
        runs = {name: [workers.submit(measure, options, name, seed) for seed in seeds] for name in chosen}
        for name, futures in runs.items():
            *means, bound = map(fmean, zip(*(future.result() for future in futures), strict=True))
            cells = (f"{wall:.3f}, {bill:.3f}" for wall, bill in zip(means[::2], means[1::2], strict=True))
            print(f"{name:26}{''.join(f'{cell:18}' for cell in cells)}{bound:.2f}", flush=True)


if __name__ == "__main__":
    main()
