"""The allocation's steps: which exist, which a job can reuse, and which must make way."""

import itertools
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO

from snakemake_gpu_executor.agent.channel import Channel
from snakemake_gpu_executor.agent.sweeper import STEP, SWEPT
from snakemake_gpu_executor.model.cluster import Size
from snakemake_gpu_executor.model.layout import Part
from snakemake_gpu_executor.model.scheduling import Grant
from snakemake_gpu_executor.protocol.messages import FromWorker, RunJob, ToWorker
from snakemake_gpu_executor.protocol.paths import AllocationFolder, safe_name
from snakemake_gpu_executor.schedulers.host import Host


@dataclass(eq=False)
class Step:
    """A worker, and the parts that it holds. For a job that launches tasks, it only stands for them."""

    mark: str
    parts: Sequence[Part]
    launched: bool
    process: "subprocess.Popen[bytes]"
    channel: Channel[ToWorker, FromWorker]
    log: Path
    share: int | None = None  # the pool's number for what it serves; None while idle
    ready: bool = False
    give_up_at: float | None = None  # unless it is ready by then
    retired: bool = False
    parked: bool = False  # its GPU is broken, and it keeps others from getting that

    @property
    def idle(self) -> bool:
        return self.share is None and not self.retired and not self.parked

    def last_words(self) -> str:
        return " ".join(self.log.read_text(errors="replace").split())[-500:] if self.log.exists() else ""


@dataclass(frozen=True)
class Sweep:
    process: "subprocess.Popen[bytes]"
    output: IO[bytes]  # a file, since it is read only at the end and a site's prolog may print more than a pipe holds

    def succeeded(self) -> bool:
        with self.process, self.output:
            self.output.seek(0)
            return SWEPT.encode() in self.output.read()


@dataclass
class Steps:
    host: Host
    folder: AllocationFolder
    grant: Grant
    tokens: dict[str, list[str]] | None
    live: list[Step] = field(default_factory=list)
    _used: int = 0  # of the steps that the site allows, with those that running jobs are expected to start
    _launches: dict[str, int] = field(default_factory=dict)  # the most by one job of each rule
    _numbers: "itertools.count[int]" = field(default_factory=itertools.count)

    def reuse(self, job: RunJob) -> Step | None:
        """The step that already serves the job's share, or an idle one of the same size."""
        wanted = [(part.node, part.size) for part in job.layout.parts], job.layout.launched
        serving = (step for step in self.live if step.share == job.share and not step.retired)
        alike = (s for s in self.live if s.idle and ([(p.node, p.size) for p in s.parts], s.launched) == wanted)
        if step := next(itertools.chain(serving, alike), None):
            step.share = job.share
        return step

    def make_room(self, jobs: Iterable[RunJob]) -> None:
        """An idle step still holds its share, so retire as many as are in the way."""
        wanted = [part for job in {job.share: job for job in jobs}.values() for part in job.layout.parts]
        for step in sorted((step for step in self.live if step.idle), key=lambda s: s.parts[0].size, reverse=True):
            free = self._free([*wanted, *(part for s in self.live if not s.retired for part in s.parts)])
            if any(left < 0 < held for p in step.parts for left, held in zip(free[p.node], p.size, strict=True)):
                self.retire(step)

    def start(self, job: RunJob) -> Step | None:
        """A new step for the job, unless retired ones have yet to exit: Slurm would make it wait."""
        parts = job.layout.parts
        free = self._free([*parts, *(part for step in self.live for part in step.parts)])
        if any(min(free[part.node]) < 0 for part in parts):
            return None
        if self.tokens is not None:
            parts = tuple(replace(part, devices=self._free_tokens(part.node)[: part.gpus]) for part in parts)
        number = next(self._numbers)
        mark, log = (
            f"{self.host.config.run}/{self.folder.path.name}/{number}",
            self.folder.path / f"step-{number}.log",
        )
        command = ["env", f"{STEP}={mark}", *_python("worker"), str(self.folder.path)]
        host, where = self.host, (parts[0], safe_name(job.rule))
        prefix = host.launcher_command(*where) if job.layout.launched else host.step_command(*where, overlap=False)
        process = self._spawn([*prefix, *command], subprocess.PIPE, log)
        self._used += bool(prefix)
        assert process.stdin and process.stdout
        channel = Channel[ToWorker, FromWorker](
            process.stdout.fileno(), process.stdin.fileno(), FromWorker, is_parent=True
        )
        step = Step(mark, parts, job.layout.launched, process, channel, log, job.share)
        self.live.append(step)
        return step

    def book_launches(self, job: RunJob) -> bool:
        """Whether enough steps are left for the job's tasks. One that finds none half way would lose its work."""
        needed = self._launches.get(job.rule, 1) * job.layout.launched
        if len(job.layout.parts) > 1:  # One more removes its scratch folders.
            needed += 1
        if needed and self._used and self._used + needed > self.host.max_steps:
            return False
        self._used += needed
        return True

    def count_launches(self, job: RunJob, tasks: int) -> None:
        launches, expected = tasks // len(job.layout.ranks()), self._launches.get(job.rule, 1)
        if launches > expected:
            self._used += launches - expected
            self._launches[job.rule] = launches

    def sweep(self, step: Step) -> Sweep:
        """Always through the scheduler, so that it fails if the node is lost and the job is not blamed."""
        prefix = self.host.step_command(step.parts[0], "sweep", overlap=True)
        output = tempfile.TemporaryFile()  # noqa: SIM115
        return Sweep(self._spawn([*prefix, *_python("sweeper"), step.mark], output, step.log), output)

    def retire(self, step: Step) -> None:
        assert step.process.stdin
        step.retired, step.channel.unsent = True, b""
        step.process.stdin.close()

    def remove(self, step: Step) -> None:
        assert step.process.stdout
        self.retire(step)
        step.process.stdout.close()
        self.live.remove(step)
        if words := step.last_words():
            print(f"Step {step.mark}: {words}", flush=True)
        step.log.unlink(missing_ok=True)

    def _spawn(self, argv: list[str], output: int | IO[bytes], log: Path) -> "subprocess.Popen[bytes]":
        with log.open("ab") as errors:
            environ = self.host.step_environment(os.environ)
            return subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=output, stderr=errors, env=environ)

    def _free(self, taken: Sequence[Part]) -> dict[str, Size]:
        free = {node.name: node.size for node in self.grant.nodes}
        for part in taken:
            free[part.node] = free[part.node].minus(part.size)
        return free

    def _free_tokens(self, node: str) -> tuple[str, ...]:
        assert self.tokens
        taken = {t for step in self.live for part in step.parts if part.node == node for t in part.devices or ()}
        return tuple(token for token in self.tokens[node] if token not in taken)


def _python(module: str) -> list[str]:
    return [sys.executable, "-m", f"snakemake_gpu_executor.agent.{module}"]
