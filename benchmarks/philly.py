"""How long and how wide real GPU jobs are.

The runtimes are quantiles of 5,000 jobs in Microsoft's Philly trace (msr-fiddle/philly-traces, CC BY 4.0, by way of
alibaba/clusterdata). The widths are counts from S-Lab-System-Group/ChronusArtifact (MIT).
"""

import math
import random

# Seconds, at every second percentile.
QUANTILES = (
    1, 23, 43, 50, 56, 61, 64, 67, 69, 72, 76, 83, 102, 137, 177, 214, 282, 339, 472, 556, 626, 705, 837, 927, 1042,
    1177, 1329, 1445, 1527, 1625, 1846, 1965, 2075, 2263, 2437, 2559, 2657, 2829, 3450, 3966, 4542, 5351, 5866, 7883,
    10123, 13043, 20539, 41559, 78123, 183696, 2887748,
)  # fmt: skip
JOBS_BY_WIDTH = {1: 28319, 2: 215, 4: 1186, 8: 894, 16: 121}


def seconds(draw: random.Random, low: float = 0, high: float = math.inf) -> float:
    while True:
        index, part = divmod(draw.random() * (len(QUANTILES) - 1), 1)
        below, above = QUANTILES[int(index)], QUANTILES[int(index) + 1]
        if low <= (drawn := below * (above / below) ** part) <= high:
            return drawn


def gpus(draw: random.Random) -> int:
    return draw.choices(list(JOBS_BY_WIDTH), list(JOBS_BY_WIDTH.values()))[0]
