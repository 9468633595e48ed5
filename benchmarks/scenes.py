"""Workflows and sites for the simulator. As in real Snakefiles, all jobs of a rule declare one generous runtime."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from random import Random
from typing import Any

from benchmarks import philly
from benchmarks.site import DAY, HOUR, MINUTE
from benchmarks.workflow import Task

JOBS = 100  # Snakemake's --jobs


def fold(draw: Random) -> list[Task]:
    """A CPU stage, then heavy-tailed GPU jobs."""
    alignments = [Task("msa", draw.uniform(20 * MINUTE, 2 * HOUR), DAY, gpus=0) for _ in range(100)]
    return alignments + [Task("fold", philly.seconds(draw, 5 * MINUTE, 6 * HOUR), DAY, 1, (i,)) for i in range(100)]


def train(draw: Random, runtime: float | None = DAY) -> list[Task]:
    return [Task("train", draw.uniform(2 * HOUR, 20 * HOUR), runtime) for _ in range(30)]


def sweep(draw: Random) -> list[Task]:
    return [Task("trial", philly.seconds(draw, 5 * MINUTE, 23 * HOUR), DAY) for _ in range(150)]


def chains(draw: Random) -> list[Task]:
    """Twelve chains, each of a GPU job and a CPU job four times in turn."""
    tasks: list[Task] = []
    for step in range(12 * 4):
        needs = (len(tasks) - 1,) if step % 4 else ()
        tasks.append(Task("simulate", draw.uniform(30 * MINUTE, 90 * MINUTE), 4 * HOUR, 1, needs))
        tasks.append(Task("analyse", draw.uniform(5 * MINUTE, 30 * MINUTE), HOUR, 0, (len(tasks) - 1,)))
    return tasks


def barriers(draw: Random) -> list[Task]:
    """Four stages of 24 jobs, each merged before the next begins."""
    tasks: list[Task] = []
    for stage in range(4):
        first = len(tasks)
        needs = (first - 1,) if stage else ()
        tasks += [
            Task(f"stage{stage}", philly.seconds(draw, 10 * MINUTE, 2 * HOUR), 4 * HOUR, 1, needs) for _ in range(24)
        ]
        tasks.append(Task("merge", 10 * MINUTE, HOUR, 0, tuple(range(first, len(tasks)))))
    return tasks


def few(draw: Random, count: int) -> list[Task]:
    return [Task("work", philly.seconds(draw, 10 * MINUTE, 6 * HOUR), 8 * HOUR) for _ in range(count)]


def short(draw: Random, runtime: float = HOUR) -> list[Task]:
    return [Task("infer", philly.seconds(draw, MINUTE, 10 * MINUTE), runtime) for _ in range(400)]


def mixed(draw: Random, count: int = 120) -> list[Task]:
    """Three rules of 1, 2 and 4 GPUs."""
    widths = draw.choices((1, 2, 4), (4, 2, 1), k=count)
    return [Task(f"width{gpus}", philly.seconds(draw, 5 * MINUTE, 4 * HOUR), 8 * HOUR, gpus) for gpus in widths]


def early_stop(draw: Random) -> list[Task]:
    """Trials of which four in five are stopped after some minutes."""
    lengths = (draw.uniform(5, 20) * MINUTE if draw.random() < 0.8 else draw.uniform(8, 20) * HOUR for _ in range(40))
    return [Task("trial", seconds, DAY) for seconds in lengths]


def hungry(draw: Random) -> list[Task]:
    """Short jobs with half a node's memory, each followed by a long one with little."""
    first = [Task("embed", draw.uniform(10, 30) * MINUTE, 12 * HOUR, mem_mb=250_000) for _ in range(16)]
    return first + [Task("train", draw.uniform(4, 10) * HOUR, 12 * HOUR, 1, (index,), 16_000) for index in range(16)]


def sized(draw: Random) -> list[Task]:
    """Heavy-tailed jobs whose length follows their input's size, give or take a third."""
    lengths = [philly.seconds(draw, 5 * MINUTE, 6 * HOUR) for _ in range(100)]
    return [Task("fold", seconds, DAY, input_bytes=int(1000 * seconds * draw.uniform(0.7, 1.3))) for seconds in lengths]


def steps(draw: Random) -> list[Task]:
    """Twelve chains of four GPU jobs, with a local step of some seconds after each."""
    tasks: list[Task] = []
    for step in range(12 * 4):
        needs = (len(tasks) - 1,) if step % 4 else ()
        tasks.append(Task("refine", draw.uniform(10 * MINUTE, 30 * MINUTE), 2 * HOUR, 1, needs))
        tasks.append(Task("check", draw.uniform(5, 30), None, 0, (len(tasks) - 1,), local=True))
    return tasks


def staggered(draw: Random) -> list[Task]:
    """Long jobs of about equal length, which become ready one by one."""
    first = [Task("prepare", draw.uniform(10 * MINUTE, 3 * HOUR), 4 * HOUR, gpus=0) for _ in range(30)]
    return first + [Task("train", draw.uniform(4.5, 5.5) * HOUR, 8 * HOUR, 1, (index,)) for index in range(30)]


def branches(draw: Random) -> list[Task]:
    """One long job, beside chains of two that are nearly as long together."""
    first = [Task("pretrain", draw.uniform(40, 80) * MINUTE, 8 * HOUR) for _ in range(11)]
    second = [Task("tune", draw.uniform(3, 4) * HOUR, 8 * HOUR, 1, (index,)) for index in range(11)]
    return [*first, *second, Task("reference", 5 * HOUR, 8 * HOUR)]


def brief(draw: Random) -> list[Task]:
    """One round of uneven jobs that declare two minutes."""
    return [Task("infer", philly.seconds(draw, 5, 110), 2 * MINUTE) for _ in range(24)]


def widening(draw: Random) -> list[Task]:
    """Jobs of about a minute, each followed by a shorter one that needs twice the GPUs."""
    first = [Task("embed", draw.uniform(50, 70), 5 * MINUTE) for _ in range(12)]
    return first + [Task("fit", draw.uniform(15, 25), HOUR, 2, (index,)) for index in range(12)]


def varied_memory(draw: Random) -> list[Task]:
    """Short jobs whose memory is derived from their inputs."""
    return [replace(task, mem_mb=draw.randint(4000, 100_000)) for task in short(draw)]


def distinct_memory(draw: Random, count: int) -> list[Task]:
    """Every job with a memory size of its own, as when that is derived from its input."""
    return [Task("work", draw.uniform(60, 600), 1200, mem_mb=draw.randint(1000, 60_000)) for _ in range(count)]


WORKFLOWS: dict[str, Callable[[Random], list[Task]]] = {
    "fold": fold,
    "train": train,
    "train-undeclared": partial(train, runtime=None),
    "sweep": sweep,
    "chains": chains,
    "barriers": barriers,
    "few3": partial(few, count=3),
    "few10": partial(few, count=10),
    "short": short,
    "short-tight": partial(short, runtime=12 * MINUTE),
    "mixed": mixed,
    "few30": partial(few, count=30),
    "earlystop": early_stop,
    "hungry": hungry,
    "sized": sized,
    "steps": steps,
    "staggered": staggered,
    "branches": branches,
    "brief": brief,
    "widening": widening,
    "varied-memory": varied_memory,
}

SITES: dict[str, dict[str, Any]] = {
    "idle": {},
    "slow": {"queue_wait": 30 * MINUTE},
    "lab": {"nodes": 2},
    "busy": {"other_users": 150},
    "jam": {"other_users": 260},
    "4jobs": {"max_jobs": 4},
    "2gpus": {"max_gpus": 2},
    "6gpus": {"max_gpus": 6},
    "16gpus": {"max_gpus": 16},
    "busy16": {"other_users": 150, "max_gpus": 16},
    "whole": {"whole_nodes": True},
    "wholebusy": {"whole_nodes": True, "other_users": 60},
    "cap4": {"max_jobs": 4, "published": {"running_jobs": 4}},
    "cap8": {"max_jobs": 8, "published": {"running_jobs": 8}},
    "cap20": {"max_jobs": 20, "published": {"running_jobs": 20}},
    "20jobs": {"max_jobs": 20},
    "cap10-gpus16": {"gpus": 8, "max_jobs": 10, "max_gpus": 16, "published": {"running_jobs": 10, "user": 16}},
    "gpus16": {"max_gpus": 16, "published": {"user": 16}},
    "busy-memory": {"other_users": 150, "billed_mem_mb": 128_000},
}


def _trial_run(draw: Random, tasks: list[Task]) -> list[float]:
    return [draw.uniform(100, 140) for _ in tasks]


def _shuffled(draw: Random, tasks: list[Task]) -> list[float]:
    return draw.sample([task.seconds for task in tasks], len(tasks))


def _same(draw: Random, tasks: list[Task]) -> list[float]:
    return [task.seconds for task in tasks]


# Earlier runs, by the seconds that each job took in them. In "othersamples" the jobs had other wildcards.
EARLIER_RUNS = {"smoke": _trial_run, "othersamples": _trial_run, "shuffled": _shuffled, "same": _same}

_SITES_OF = {
    "fold": "idle busy jam 16gpus 4jobs whole",
    "train": "idle busy jam lab 4jobs 6gpus 16gpus whole cap20 idle/smoke gpus16/smoke idle/othersamples",
    "train-undeclared": "idle lab",
    "sweep": "idle lab 16gpus jam cap4",
    "chains": "idle slow busy jam whole wholebusy",
    "barriers": "idle busy jam 6gpus whole",
    "few3": "idle busy",
    "few10": "idle busy 2gpus whole cap4 cap8 whole/shuffled idle/smoke idle/othersamples",
    "few30": "cap20",
    "earlystop": "cap20 20jobs cap10-gpus16 idle/smoke idle/shuffled",
    "hungry": "busy-memory",
    "sized": "busy 16gpus",
    "steps": "busy",
    "staggered": "whole",
    "branches": "whole",
    "brief": "idle",
    "widening": "slow/same",
    "varied-memory": "busy",
    "short": "idle busy jam",
    "short-tight": "idle busy",
    "mixed": "idle lab busy busy16 whole",
}
# A scene is WORKFLOW/SITE, or WORKFLOW/SITE/EARLIER_RUN.
SCENES = [f"{workflow}/{site}" for workflow, sites in _SITES_OF.items() for site in sites.split()]
