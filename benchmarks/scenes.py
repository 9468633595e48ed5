"""Workflows and crowded clusters for the simulator, all from a seed."""

import math
import random

from benchmarks.simulator import Task
from snakemake_gpu_executor.cluster import Size


def minutes(seconds):
    return 60.0 * math.ceil(seconds / 60)


def chains(count, stages, seconds, runtime):
    return [
        Task(f"stage{stage}", seconds, runtime, needs=((stage - 1) * count + chain,) if stage else ())
        for stage in range(stages)
        for chain in range(count)
    ]


def distinct_memory(count, seed=0):
    """Every job with a memory size of its own, as when it is derived from the input."""
    draw = random.Random(seed)
    return [Task("work", draw.uniform(60, 600), 1200, mem_mb=1000 + 59000 * i // count) for i in range(count)]


def mixed(count, seed=0):
    """Widths of 1 to 8 GPUs, and runtimes from 1 to 100 minutes that are declared 1.2 to 2 times too long."""
    draw, tasks = random.Random(seed), []
    for _ in range(count):
        gpus, seconds = draw.choices((1, 2, 4, 8), (8, 4, 2, 1))[0], 60 * 100 ** draw.random()
        tasks.append(Task(f"width{gpus}", seconds, minutes(seconds * draw.uniform(1.2, 2)), gpus, 8000 * gpus))
    return tasks


def crowd(cluster, users, seed=0):
    """Other users, each of whom submits another job of 1 or 2 GPUs as soon as the last has ended."""
    draw = random.Random(seed)

    def submit(draw):
        seconds = draw.uniform(600, 7200)
        gpus = draw.choice((1, 1, 2))
        cluster.add_other_user(Size(gpus, gpus, 1000), seconds, minutes(1.5 * seconds), lambda: submit(draw))

    for _ in range(users):
        submit(random.Random(draw.random()))
    cluster.clock.after(4 * 3600, lambda: None)
    cluster.clock.run_until(lambda: cluster.clock.now >= 4 * 3600)
    return cluster
