"""As `sitecustomize`, gives agents a clock that runs fast until it is as far ahead as the file `ahead` says."""

import sys
import time
from pathlib import Path

if sys.orig_argv[1:3] == ["-m", "snakemake_gpu_executor.agent"]:
    from snakemake_gpu_executor.agent import clock

    def ahead():
        return int(Path(__file__).with_name("ahead").read_text())

    class Ahead(clock.Clock):
        def __init__(self):
            self.gained = ahead()  # what has passed before an agent starts is none of its time
            super().__init__(lambda: time.monotonic() + self.gained)

        def awake(self):
            # A second at each reading, since it takes a leap for having been suspended.
            self.gained = min(self.gained + 1, ahead())
            return super().awake()

    clock.Clock = Ahead
