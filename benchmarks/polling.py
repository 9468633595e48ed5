"""What one poll of `logs --follow`, `status --watch` and `cancel JOB` costs in CPU time, on a run of many jobs.

Run it as `python -m benchmarks.polling [JOBS]`. The commands are the real ones. This process plays the live run: each
time a command sleeps, one more job ends and another starts.
"""

import contextlib
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

from snakemake_gpu_executor import cli
from snakemake_gpu_executor.model.results import Outcome
from snakemake_gpu_executor.protocol import jsonl
from snakemake_gpu_executor.protocol.paths import RUNS, RunFolder
from snakemake_gpu_executor.store import journal, lease
from snakemake_gpu_executor.store.invocation import Invocation

POLLS = 20
RUNNING_JOBS = 64
JOBS_PER_ALLOCATION = 100

# Job 0 runs throughout, so that no command ends by itself.
COMMANDS = (
    ["logs", "0", "--follow"],
    ["status", "--watch"],
    ["status", "--watch", "--json"],
    ["cancel", "0"],
)


class FakeRun:
    """A live run's folder, in which jobs end in the order of their numbers."""

    def __init__(self, workdir, jobs, ended):
        self.folder = RunFolder(workdir / RUNS / "run")
        self.folder.logs.mkdir(parents=True)
        Invocation((), str(workdir), None, {}).write(self.folder)
        self.next_to_end = ended + 1

        entries = [journal.RunEntry("slurm", False, *lease.this_process(), keep_logs=False)]
        entries.append(journal.DagEntry({"train": jobs}, is_partial=False))
        for number in range(1, jobs // JOBS_PER_ALLOCATION + 2):
            entries.append(journal.RequestedEntry(number, f"name-{number}", "1 node with 8 GPUs", 8, None))
            entries.append(journal.GrantedEntry(number, str(number), {"n1": 8}, 86400))
        for number in range(jobs):
            wildcards = {"i": str(number)}
            members = (f"{number:016}",)
            entries.append(
                journal.JobEntry(f"{number}.1", str(number), "train", wildcards, 1, 1, 1, 1, 2000, 300, members=members)
            )
        for number in range(ended + RUNNING_JOBS):
            entries += self._start(number)
            if 0 < number <= ended:
                entries += self._end(number)
            else:
                self.folder.job_log(f"{number}.1", "train", 1).write_text("epoch 1\n")
        jsonl.append(self.folder.journal, *entries)

    def advance(self):
        number = self.next_to_end
        self.next_to_end += 1
        jsonl.append(self.folder.journal, *self._end(number), *self._start(number + RUNNING_JOBS - 1))

    def _start(self, number):
        key = f"{number}.1"
        return [
            journal.PlacedEntry(key, number // JOBS_PER_ALLOCATION + 1, ["n1"], f"logs/train-{key}-1.log"),
            journal.RunningEntry(key, (("n1", str(number % 8)),), "1.0"),
        ]

    def _end(self, number):
        usage = {"mem_mb": 900, "cpu_seconds": 59.5}
        return [
            journal.DoneEntry(f"{number}.1", "succeeded", Outcome.SUCCEEDED, "", 60, (), usage),
            journal.ConcludedEntry((f"{number:016}",), ("train",)),
        ]


def measure(command, jobs, ended):
    """Return the CPU seconds that the command took before its first sleep, and those of each poll after that."""
    with tempfile.TemporaryDirectory() as workdir, open(os.devnull, "w") as nowhere:
        run = FakeRun(Path(workdir), jobs, ended)
        costs = []
        began = time.process_time()

        def between_polls(seconds):
            nonlocal began
            costs.append(time.process_time() - began)
            if len(costs) > POLLS:
                raise KeyboardInterrupt
            run.advance()
            began = time.process_time()

        with mock.patch("time.sleep", between_polls), contextlib.redirect_stdout(nowhere):
            cli.main([*command, "--directory", workdir])
    return costs[0], costs[1:]


def main():
    jobs = int(sys.argv[1]) if len(sys.argv) > 1 else 20_000
    print("| Jobs | Command | Start (s) | Mean poll (s) | Slowest poll (s) |\n|---|---|---|---|---|")
    for state, ended in (("ended", jobs - RUNNING_JOBS - POLLS), ("waiting", 0)):
        for command in COMMANDS:
            start, polls = measure(command, jobs, ended)
            figures = f"{start:.2f} | {statistics.fmean(polls):.4f} | {max(polls):.4f}"
            print(f"| {jobs}, most {state} | `{' '.join(command)}` | {figures} |", flush=True)


if __name__ == "__main__":
    main()
