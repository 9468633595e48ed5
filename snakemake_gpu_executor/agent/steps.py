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

from snakemake_gpu_executor.agent import cache, scratch
from snakemake_gpu_executor.agent.processes import Channel
from snakemake_gpu_executor.agent.sweeper import STEP, SWEPT
from snakemake_gpu_executor.model.cluster import Size
from snakemake_gpu_executor.model.scheduling import Grant
from snakemake_gpu_executor.model.shapes import Layout, Part
from snakemake_gpu_executor.protocol.messages import FromWorker, RunJob, ToWorker
from snakemake_gpu_executor.protocol.paths import AllocationFolder, safe_name
from snakemake_gpu_executor.schedulers.host import Host

# The characters from the end of a step's log that a message quotes.
LOG_TAIL_LENGTH = 500

# Each node's GPUs, where the agent splits them. Where the scheduler gives each step its own, there is None instead.
TokensByNode = dict[str, list[str]]


@dataclass(eq=False)
class Step:
    """A worker, and the parts of the allocation that it holds.

    For a job that launches tasks, the step only stands for the parts, and the tasks hold them.
    """

    mark: str  # The value of `STEP`, by which a sweep finds the step's processes.
    parts: Sequence[Part]
    launched: bool
    process: "subprocess.Popen[bytes]"
    channel: Channel[ToWorker, FromWorker]
    log: Path
    share: int | None = None  # The pool's number for the share that the step serves. None while it has no job.
    ready: bool = False
    # By the agent's clock, the step has been awaited since then: to get ready, or once it is retired, to exit.
    awaited_since: float | None = None
    is_slow: bool = False  # The user has been told that the step is still awaited.
    has_timed_out: bool = False  # The step was ended, since it did not get ready or did not exit.
    retired: bool = False
    parked: bool = False  # The step's GPU is broken, and it keeps other steps from getting that one.
    # The worker may have idle resident processes of these rules. Only the worker knows for sure.
    resident_rules: set[str] = field(default_factory=set)

    @property
    def idle(self) -> bool:
        return self.share is None and not self.retired and not self.parked

    def matches(self, layout: Layout) -> bool:
        """Return whether the step has the nodes and sizes that the layout needs."""
        held = [(part.node, part.size) for part in self.parts]
        needed = [(part.node, part.size) for part in layout.parts]
        return held == needed and self.launched == layout.launched

    def log_tail(self) -> str:
        """Return the end of what the step and its launcher have printed, as one line."""
        if not self.log.exists():
            return ""
        text = self.log.read_text(errors="replace")
        return " ".join(text.split())[-LOG_TAIL_LENGTH:]


@dataclass
class Sweep:
    """A run of `sweeper` on the node of a dead worker."""

    process: "subprocess.Popen[bytes]"
    output: IO[bytes]  # A file, since it is read only at the end and a site's prolog may print more than a pipe holds.
    started_at: float  # By the agent's clock.

    def succeeded(self) -> bool:
        """Return whether the sweeper ran to its end. Call this once, after the process has exited."""
        with self.process, self.output:
            self.output.seek(0)
            return SWEPT.encode() in self.output.read()


class Steps:
    def __init__(self, host: Host, folder: AllocationFolder, grant: Grant, tokens: TokensByNode | None) -> None:
        self.live: list[Step] = []
        self._used_parts: dict[str, Part] = {}  # Each node that has had a step has the latest part there.
        self._host = host
        self._folder = folder
        self._grant = grant
        self._tokens = tokens
        self._numbers = itertools.count()
        # The count against the site's limit on steps. It includes those that running jobs are expected to start.
        self._steps_used = 0
        self._max_launches_by_rule: dict[str, int] = {}

    def exited(self) -> list[Step]:
        """Return the steps whose process has exited and whose reports have all been read."""
        return [step for step in self.live if step.channel.closed and step.process.poll() is not None]

    def reuse(self, job: RunJob, *, only_warm: bool = False) -> Step | None:
        """Return the step that already serves the job's share, or else claim an idle one of the same size.

        That is one with a resident process of the job's rule, or failing that one with none to lose.
        """
        for step in self.live:
            if step.share == job.share and not step.retired:
                return step
        idle = [step for step in self.live if step.idle and step.matches(job.layout)]
        warm = [step for step in idle if job.rule in step.resident_rules]
        chosen = min(warm if warm or only_warm else idle, key=lambda step: len(step.resident_rules), default=None)
        if chosen:
            chosen.share = job.share
        return chosen

    def make_room(self, jobs: Iterable[RunJob]) -> None:
        """Retire the idle steps that hold what these jobs need, largest first, and warm ones last."""
        layouts_by_share = {job.share: job.layout for job in jobs}
        needed = [part for layout in layouts_by_share.values() for part in layout.parts]
        idle_steps = [step for step in self.live if step.idle]
        for step in sorted(idle_steps, key=lambda step: (not step.resident_rules, step.parts[0].size), reverse=True):
            staying = _parts_of(other for other in self.live if not other.retired)
            free = self._free_after(needed + staying)
            if any(_holds_what_is_short(part, free[part.node]) for part in step.parts):
                self.retire(step)

    def start(self, job: RunJob) -> Step | None:
        """Start a step for the job. Return None while retired steps have yet to exit, as Slurm would make it wait."""
        parts = job.layout.parts
        free = self._free_after([*parts, *_parts_of(self.live)])
        if any(min(free[part.node]) < 0 for part in parts):
            return None
        if self._tokens is not None:
            parts = tuple(replace(part, devices=self._free_tokens(part.node)[: part.gpus]) for part in parts)

        number = next(self._numbers)
        mark = f"{self._host.config.run}/{self._folder.path.name}/{number}"
        log = self._folder.path / f"step-{number}.log"
        if job.layout.launched:
            prefix = self._host.launcher_command(parts[0], safe_name(job.rule))
        else:
            prefix = self._host.step_command(parts[0], safe_name(job.rule), overlap=False)
        worker = ["env", f"{STEP}={mark}", *_module_argv("worker"), str(self._folder.path)]
        process = self._spawn(prefix + worker, subprocess.PIPE, log)
        if prefix:  # Without a prefix, the scheduler knows of no step.
            self._steps_used += 1

        assert process.stdin and process.stdout
        channel = Channel[ToWorker, FromWorker](
            process.stdout.fileno(), process.stdin.fileno(), FromWorker, is_parent=True
        )
        step = Step(
            mark=mark,
            parts=parts,
            launched=job.layout.launched,
            process=process,
            channel=channel,
            log=log,
            share=job.share,
        )
        self.live.append(step)
        self._used_parts |= {part.node: part for part in parts}
        return step

    def reserve_launches(self, job: RunJob) -> bool:
        """Count the steps that the job is expected to start. Return False if the site's limit leaves too few.

        A job that finds no step half way would lose its work.
        """
        needed = 0
        if job.layout.launched:
            needed += self._expected_launches(job.rule)
        if len(job.layout.parts) > 1:  # One more step removes its scratch folders.
            needed += 1
        if needed and self._steps_used and self._steps_used + needed > self._host.max_steps:
            return False
        self._steps_used += needed
        return True

    def record_launches(self, job: RunJob, launched_tasks: int) -> None:
        """Correct the count for a job that launched more often than expected, and expect that of its rule."""
        launches = launched_tasks // len(job.layout.ranks())
        expected = self._expected_launches(job.rule)
        if launches > expected:
            self._steps_used += launches - expected
            self._max_launches_by_rule[job.rule] = launches

    def _expected_launches(self, rule: str) -> int:
        return self._max_launches_by_rule.get(rule, 1)

    def remove_caches(self) -> None:
        """Have the allocation's cache removed on the further nodes that have had a job."""
        parts = [part for node, part in self._used_parts.items() if node != self._grant.nodes[0].name]
        if parts:
            scratch.remove_on(parts, cache.number(str(self._folder.path)), self._host)

    def start_sweep(self, step: Step, now: float) -> Sweep:
        """Sweep through the scheduler even on this node, so that a lost node shows and the job is not blamed."""
        prefix = self._host.step_command(step.parts[0], "sweep", overlap=True)
        output = tempfile.TemporaryFile()  # noqa: SIM115
        process = self._spawn([*prefix, *_module_argv("sweeper"), step.mark], output, step.log)
        return Sweep(process, output, now)

    def retire(self, step: Step) -> None:
        """Close the worker's input, at which it kills any jobs and exits."""
        assert step.process.stdin
        step.retired = True
        step.channel.unsent = b""
        step.process.stdin.close()

    def remove(self, step: Step) -> None:
        """Forget a step that has exited, and move the end of its log into the agent's."""
        assert step.process.stdout
        self.retire(step)
        step.process.stdout.close()
        self.live.remove(step)
        if log_tail := step.log_tail():
            print(f"Step {step.mark}: {log_tail}", flush=True)
        step.log.unlink(missing_ok=True)

    def _spawn(self, argv: list[str], output: int | IO[bytes], log: Path) -> "subprocess.Popen[bytes]":
        environ = self._host.step_environment(os.environ)
        with log.open("ab") as errors:
            return subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=output, stderr=errors, env=environ)

    def _free_after(self, taken: Sequence[Part]) -> dict[str, Size]:
        """Return what those parts leave of each node. An amount is negative where they do not fit."""
        free = {node.name: node.size for node in self._grant.nodes}
        for part in taken:
            free[part.node] = free[part.node].minus(part.size)
        return free

    def _free_tokens(self, node: str) -> tuple[str, ...]:
        assert self._tokens
        taken: set[str] = set()
        for part in _parts_of(self.live):
            if part.node == node and part.devices:
                taken.update(part.devices)
        return tuple(token for token in self._tokens[node] if token not in taken)


def _parts_of(steps: Iterable[Step]) -> list[Part]:
    return [part for step in steps for part in step.parts]


def _holds_what_is_short(part: Part, free: Size) -> bool:
    return any(held > 0 and left < 0 for held, left in zip(part.size, free, strict=True))


def _module_argv(module: str) -> list[str]:
    return [sys.executable, "-m", f"snakemake_gpu_executor.agent.{module}"]
