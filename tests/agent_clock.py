"""As `sitecustomize`, gives agents a clock that runs fast until it is as far ahead as the file `ahead` says."""

import sys
import time
from pathlib import Path

if sys.orig_argv[1:3] == ["-m", "snakemake_gpu_executor.agent"]:
    from snakemake_gpu_executor.agent import agent

    def seconds_ahead():
        return int(Path(__file__).with_name("ahead").read_text())

    class FastClock(agent.Clock):
        def __init__(self):
            self.gained = seconds_ahead()  # Time that passed before an agent started is none of its own.
            super().__init__(lambda: time.monotonic() + self.gained)

        def awake(self):
            # The clock gains a second at each reading, since the agent takes a leap for a suspension.
            self.gained = min(self.gained + 1, seconds_ahead())
            return super().awake()

    agent.Clock = FastClock
