"""Holds one MPS daemon for as long as its own input is open, so that it ends however its worker does."""

import contextlib
import os
import secrets
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from snakemake_gpu_executor.agent import mps, processes
from snakemake_gpu_executor.agent.scratch import Scratch
from snakemake_gpu_executor.schedulers import job_ids


def main() -> None:
    """Prints one line: the daemon's folder, or why there is none."""
    processes.adopt_orphans()  # the daemon forks itself away
    for number in processes.ENDING_SIGNALS:  # jobs may need the GPU in their grace time
        signal.signal(number, lambda *_: None)
    scratch = Scratch(secrets.choice(job_ids.NUMBERS))
    scratch.hold()
    folder = Path(scratch.shortened(scratch.folder_in(tempfile.gettempdir())))
    try:
        with tempfile.TemporaryFile("w+", errors="replace") as said:  # the daemon would keep a pipe open
            environ = os.environ | mps.folders(folder)
            with contextlib.suppress(subprocess.TimeoutExpired):
                start = [mps.CONTROL, "-d"]
                subprocess.run(start, env=environ, stdin=subprocess.DEVNULL, stdout=said, stderr=said, timeout=30)
            if mps.ask(folder, "get_server_list") is None:
                said.seek(0)
                print("It said:", " ".join(said.read().split())[-300:] or "nothing", flush=True)
                return
        print(folder, flush=True)
        sys.stdin.read()
        mps.ask(folder, "quit")
    finally:
        processes.end_all(processes.descendants)
        processes.reap()
        scratch.remove()


if __name__ == "__main__":
    main()
