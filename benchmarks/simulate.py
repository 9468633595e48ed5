"""Prints the simulator's figures: scale, mixed workloads and a crowded cluster."""

import argparse
import resource
import statistics

from benchmarks import scenes
from benchmarks.simulator import OnePerJob, Packed, Task, lower_bound
from benchmarks.virtual_cluster import Clock, VirtualCluster


def large():
    return VirtualCluster(Clock(), nodes=32, gpus=8, queue_wait=120)


def scale():
    print("jobs      ms/job  longest step s  peak MB  wall/bound  held/used  allocations")
    for count in (10_000, 100_000):
        tasks = scenes.distinct_memory(count)
        run = Packed(tasks, large(), jobs=count).run()
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(
            f"{count:<8}{1000 * run.bookkeeping / count:8.3f}{run.longest_step:16.2f}{peak:9.0f}"
            f"{run.wall / lower_bound(tasks, large()):12.3f}{run.held / run.used:11.3f}{len(run.started):13}"
        )


def mixed():
    print("jobs   plan     wall h  bound h  wall/bound  GPU-hours  held/used  allocations  ms/job  longest step s")
    for count in (60, 300, 1000, 10_000):
        for name in ("PuLP", "greedy", "per job"):
            runs, bounds = [], []
            for seed in range(3):
                tasks = scenes.mixed(count, seed)
                arguments = tasks, large(), count
                executor = OnePerJob(*arguments) if name == "per job" else Packed(*arguments, use_solver=name == "PuLP")
                runs.append(executor.run())
                bounds.append(lower_bound(tasks, large()))
            wall, held, used, bookkeeping = (
                statistics.mean(getattr(run, figure) for run in runs)
                for figure in ("wall", "held", "used", "bookkeeping")
            )
            bound, allocations = statistics.mean(bounds), statistics.mean(len(run.started) for run in runs)
            print(
                f"{count:<7}{name:8}{wall / 3600:7.2f}{bound / 3600:9.2f}{wall / bound:12.3f}{held / 3600:11.1f}"
                f"{held / used:11.3f}{allocations:13.0f}{1000 * bookkeeping / count:8.2f}"
                f"{max(run.longest_step for run in runs):16.2f}",
                flush=True,
            )


def crowded():
    print("wall time over that of one allocation per job; 16 nodes of 4 GPUs, --jobs 64, 10 seeds")
    print("workflow  other users  median  worst")
    workflows = {
        "burst": [Task("work", 600, 1200)] * 200,
        "chains": scenes.chains(16, 5, 600, 1200),
        "few": [Task("work", 3600, 7200)] * 8,
    }
    for name, tasks in workflows.items():
        for users in (30, 44, 60):
            ratios = []
            for seed in range(10):
                clusters = (scenes.crowd(VirtualCluster(Clock(), 16, 4, queue_wait=10), users, seed) for _ in range(2))
                packed, plain = (run(tasks, next(clusters), 64).run() for run in (Packed, OnePerJob))
                ratios.append(packed.wall / plain.wall)
            print(f"{name:10}{users:11}{statistics.median(ratios):8.2f}{max(ratios):7.2f}", flush=True)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (scale, mixed, crowded)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    for part in [parts[only]] if only else parts.values():
        part()
        print()
