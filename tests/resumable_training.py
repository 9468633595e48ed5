"""A training that saves a checkpoint when it is warned or preempted, and resumes from it."""

import os
import signal
import sys
import time
from pathlib import Path

rank = os.environ.get("RANK", "")
checkpoint = Path(f"checkpoint{rank}")
if checkpoint.exists():
    Path(f"resumed{rank}").write_text(checkpoint.read_text())
    sys.exit(0)

received = []
for number in (signal.SIGUSR1, signal.SIGTERM):
    signal.signal(number, lambda number, _: received.append(signal.Signals(number).name))
Path(f"training{rank}").touch()
while not received:
    time.sleep(0.05)
time.sleep(0 if rank == "1" else 5)  # saving takes longer than leftover processes are given
checkpoint.write_text(" ".join(received))
sys.exit(1)
