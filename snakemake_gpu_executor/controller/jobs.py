"""Carries out the pool's actions on jobs: sends them to agents, and their results to their owner."""

import itertools
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import assert_never

from snakemake_gpu_executor.controller.connection import AgentConnection
from snakemake_gpu_executor.controller.run import LiveRun
from snakemake_gpu_executor.controller.sizer import Sizer
from snakemake_gpu_executor.controller.threads import Call, Errands, OutputWatch
from snakemake_gpu_executor.model.job import CANCELLED, JobSpec, Outcome, Result
from snakemake_gpu_executor.model.layout import describe_devices
from snakemake_gpu_executor.model.units import plural, printable
from snakemake_gpu_executor.pool import actions
from snakemake_gpu_executor.protocol import jsonl, visibility
from snakemake_gpu_executor.protocol.messages import Command, Kill, Memory, RunJob
from snakemake_gpu_executor.protocol.paths import RunFolder
from snakemake_gpu_executor.schedulers import job_ids
from snakemake_gpu_executor.store import journal
from snakemake_gpu_executor.store.history import History

TAIL_LINES = 25
TAIL_BYTES = 8192


@dataclass(slots=True)
class InHand:
    spec: JobSpec
    command: Command
    rule_logs: tuple[str, ...]
    members: tuple[str, ...]
    signature: str
    # Of its latest start
    log: str = ""
    nodes: Sequence[str] = ()
    job_id: str = ""  # of the allocation
    may_have_resumed: bool = False  # from a checkpoint, so that its runtime says little


class Jobs:
    def __init__(
        self, run: LiveRun, connections: Mapping[int, AgentConnection], earlier: History, sizer: Sizer
    ) -> None:
        self._sizer = sizer
        self._run, self._owner, self._connections, self._earlier = run, run.owner, connections, earlier
        self._logs = run.folder
        if logdir := run.site.settings.logdir:
            self._logs = RunFolder(Path(logdir).absolute() / run.folder.name)
            self._logs.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._logs.logs.mkdir(mode=0o700, exist_ok=True)
        self._starts = itertools.count(run.earlier_starts)
        self._in_hand: dict[str, InHand] = {}
        self._telling, self._outputs = Errands("tell", run.fail), OutputWatch(run.fail)

    def expect(self, job: InHand) -> None:
        """From any thread."""
        self._in_hand[job.spec.key] = job

    def adopt(self, job: InHand, result: Result | None) -> None:
        """With its result if it has ended. A failure is told at once, so that it can keep other jobs from starting."""
        self.expect(job)
        self.arrived(job.spec)
        if result:
            del self._in_hand[job.spec.key]
            self._tell(job, result, lambda tell: tell())

    def among(self, cancelled: Collection[tuple[str, ...]], keys: Iterable[str] | None = None) -> list[str]:
        jobs = list(self._in_hand.values()) if keys is None else (self._in_hand[key] for key in keys)
        return [job.spec.key for job in jobs if job.members in cancelled]

    def arrived(self, spec: JobSpec) -> None:
        request, shape, job = spec.request, spec.job_class.shape, self._in_hand[spec.key]
        self._run.journal.add(
            journal.JobEntry(
                job=spec.key,
                jobid=spec.jobid,
                rule=spec.job_class.rule,
                wildcards=spec.wildcards,
                attempt=spec.attempt,
                gpus=float(request.fraction or request.gpus),
                tasks=request.tasks,
                cpus=shape.cpus_per_task * request.tasks,
                mem_mb=request.mem_mb,
                runtime=request.runtime,
                gpus_alone=max(shape.gpus, spec.job_class.nodeset.whole_node_gpus * len(shape.parts)),
                rule_logs=job.rule_logs,
                members=job.members,
                signature=job.signature,
                gpu_mb=request.gpu_mb,
                is_auto=request.is_auto,
            )
        )

    def perform(self, action: actions.OnJob) -> None:
        job = self._in_hand[action.job]
        match action:
            case actions.StartAction():
                self._start(job, action)
            case actions.RunningAction():
                self._running(job, action)
            case actions.StopAction(key, allocation):
                self._connections[allocation].send(Kill(key))
            case actions.FinishAction(_, result):
                self._done(job, "succeeded" if result.outcome is Outcome.SUCCEEDED else "failed", result)
                self._tell(job, result, self._telling.add)
            case actions.RequeueAction(_, result):
                job.may_have_resumed |= result.outcome is Outcome.INTERRUPTED
                self._done(job, "waiting", result)
                self._run.say(f"Placing {job.spec.label} again, at no cost in retries: {result.cause}.", True)
            case actions.RejectAction(_, reason, allocation):
                self._done(
                    job, "failed" if reason == CANCELLED else "rejected", Result(Outcome.UNSTARTED, cause=reason)
                )
                log = f"\n{_tail(self._run.folder.allocation(allocation).log)}" if allocation else ""
                self._telling.add(partial(self._owner.rejected, job.spec, reason + log))
            case actions.WithdrawAction():
                self._done(job, "withdrawn", Result(Outcome.UNSTARTED))
                self._telling.add(partial(self._owner.withdrawn, job.spec))
            case _:
                assert_never(action)

    def close(self) -> None:
        self._outputs.close()
        self._telling.close()

    def _start(self, job: InHand, start: actions.StartAction) -> None:
        run, connection, layout = self._run, self._connections[start.allocation], start.layout
        spec, gpu = self._sizer.start(job.spec, bool(layout.fraction))
        is_as_shaped = bool(layout.fraction) == bool(spec.job_class.shape.fraction)
        log = self._logs.job_log(spec.key, spec.job_class.rule, start.count)
        job.log, job.nodes, job.job_id = str(log), start.layout.nodes, connection.job_id or ""
        order = RunJob(
            job=spec.key,
            id=f"{run.folder.name}-{spec.key}-{start.count}",
            rule=spec.job_class.rule,
            share=start.share,
            layout=layout,
            command=job.command,
            log=str(log),
            runtime=spec.request.runtime,
            warning=spec.request.warning,
            suspects=start.suspects,
            memory=Memory(
                spec.job_class.shape.seat.mem_mb if is_as_shaped else layout.parts[0].mem_mb, spec.request.names_memory
            ),
            session=run.lease.session,
            gpu=gpu,
            number=job_ids.number(run.folder.name, next(self._starts)),
        )
        run.retrying(jsonl.append, log)
        relative_log = os.path.relpath(log, run.folder.path)
        part = (layout.fraction or 1) if spec.request.may_share else None
        run.journal.add(journal.PlacedEntry(spec.key, start.allocation, layout.nodes, relative_log, part))
        run.retrying(run.journal.flush)  # now, so that a crash leaves no unknown job
        self._telling.add(partial(self._owner.placed, spec, job.job_id))
        connection.send(order)

    def _running(self, job: InHand, running: actions.RunningAction) -> None:
        self._run.journal.add(journal.RunningEntry(running.job, running.devices, running.step))
        where, shape = describe_devices(running.devices, job.nodes), job.spec.job_class.shape
        if shape.launched and shape.gpus and not running.devices:
            where += f" ({plural(shape.gpus, 'GPU')} for its tasks)"
        self._run.say(f"Started {job.spec.label} on {where}; log: {os.path.relpath(job.log)}")

    def _tell(self, job: InHand, result: Result, on_failure: Callable[[Call], object]) -> None:
        spec = job.spec
        if result.outcome is Outcome.SUCCEEDED:
            tell = partial(self._telling.add, partial(self._owner.succeeded, spec, result, job.job_id))
            self._outputs.add(result.outputs, job.command.timeout, tell)
            if spec.fingerprint and not job.may_have_resumed:
                self._earlier.note_run(spec.fingerprint, result.seconds, spec.request.runtime)
        else:
            where = describe_devices(result.devices, job.nodes)
            where += f" (allocation {job.job_id})" * (not self._run.site.config.is_single_allocation)
            on_failure(partial(self._tell_failure, job, result, f"Failed on {where}: {result.cause}."))

    def _tell_failure(self, job: InHand, result: Result, summary: str) -> None:
        visibility.refresh(job.rule_logs)
        written = (Path(path) for path in job.rule_logs if os.path.isfile(path) and os.path.getsize(path))
        tails = [_tail(Path(job.log)), *(_tail(path, "The rule's log") for path in written)]
        self._owner.failed(job.spec, result, job.job_id, "\n".join([summary, *tails]), job.log)

    def _done(self, job: InHand, state: journal.JobState, result: Result) -> None:
        key = job.spec.key
        self._run.journal.add(journal.done_entry(key, state, result))
        if state != "waiting":
            del self._in_hand[key]
            self._sizer.forget(key)


def last_lines(path: Path) -> list[str]:
    return visibility.read_tail(path, TAIL_BYTES).splitlines()[-TAIL_LINES:]


def _tail(path: Path, whose: str = "Its log") -> str:
    subject = f"{whose}, {printable(os.path.relpath(path))},"
    try:
        lines = last_lines(path)
    except OSError as error:
        return f"{subject} cannot be read: {error.strerror}."
    if not lines:
        return f"{subject} is empty. Can the nodes see and write this directory?"
    return "\n".join([f"{subject} ends:", *(f"  | {printable(line)}" for line in lines)])
