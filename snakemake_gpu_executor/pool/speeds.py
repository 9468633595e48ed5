"""What jobs have shown of each rule's speed on cards other than those of its first place.

No job runs twice in a run, so the jobs on one kind of card are compared with those on the
other, each as a multiple of its own earlier runtime, of its input's size or of its declared runtime.
"""

import math
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping

from snakemake_gpu_executor.model.job import Job, JobClass
from snakemake_gpu_executor.model.speed import Speed
from snakemake_gpu_executor.planner.estimates import Evidence, speed_key

# A comparison rests on at most so many of the latest jobs on each kind of card.
MAX_SAMPLES = 256

# An earlier run's speed has at least this error, since the rule may have changed.
MIN_EARLIER_ERROR = 0.1

# The logarithms of like jobs' runtimes are taken to scatter by at least this.
MIN_SCATTER = 0.1
# Until enough have ended to tell, they scatter by this around each job's earlier runtime.
REPEAT_SCATTER = 0.2

# A median has this many times the standard error of a mean.
ERROR_OF_MEDIAN = 1.25

# A key is a `speed_key` and the name of a scale.
Key = tuple[str, str]


class SpeedStats:
    def __init__(self, earlier: Mapping[str, Speed]) -> None:
        self._earlier = {key: Speed(speed.log, max(speed.error, MIN_EARLIER_ERROR)) for key, speed in earlier.items()}
        self._seen: defaultdict[Key, deque[float]] = defaultdict(lambda: deque(maxlen=MAX_SAMPLES))
        self._on_other_cards: dict[Key, JobClass] = {}  # Each has one of the jobs that have ended.

    def record(self, job_class: JobClass, seconds: float) -> None:
        """Learn from a job that has succeeded."""
        if len(job_class.candidates) > 1:
            key, scale = _key_and_scale(job_class)
            self._seen[key].append(max(seconds, 1) / scale)
            if job_class.on_other_cards:
                self._on_other_cards[key] = job_class

    def estimate(self, running: Iterable[Job], now: float) -> dict[str, Speed]:
        """Return each speed that is more than a guess. Running jobs count too, since the first to end are short."""
        speeds = dict(self._earlier)
        if not self._on_other_cards:
            return speeds
        ages = defaultdict(list)
        for job in running:
            key, scale = _key_and_scale(job.job_class)
            ages[key].append(job.age(now) / scale)

        for key, job_class in self._on_other_cards.items():
            name, scale_name = key
            reference = (speed_key(job_class, in_first_place=True), scale_name)
            here = Evidence.of(self._seen[key], ages[key])
            there = Evidence.of(self._seen[reference], ages[reference])
            if measured := _compare(here, there, are_repeats=scale_name == "remembered"):
                speeds[name] = speeds.get(name, job_class.guessed_speed).combined(measured)
        return speeds


def _key_and_scale(job_class: JobClass) -> tuple[Key, float]:
    """Take the scale that says most about the job, since the planner sends long and short jobs to different cards."""
    scales = dict(job_class.scales)
    name = "remembered" if "remembered" in scales else job_class.scales[-1][0]
    return (speed_key(job_class), name), scales[name]


def _compare(here: Evidence, there: Evidence, are_repeats: bool) -> Speed | None:
    """Return the ratio of the two medians, or None while too few jobs have ended."""
    median_here = here.median
    median_there = there.median
    scatters = [evidence.scatter for evidence in (here, there) if evidence.scatter < math.inf]
    if not median_here or not median_there or (len(scatters) < 2 and not are_repeats):
        return None
    scatter = max(*scatters, MIN_SCATTER) if scatters else REPEAT_SCATTER
    error = ERROR_OF_MEDIAN * scatter * math.sqrt(1 / len(here.ends) + 1 / len(there.ends))
    return Speed(math.log(median_there / median_here), error)
