"""Tells what happens in a run, to the journal and to the user."""

import math
import os
import socket
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from snakemake_gpu_executor.journal import writer, yardstick
from snakemake_gpu_executor.journal.reader import RunRecord, describe_devices, printable
from snakemake_gpu_executor.model.allocation import Allocation
from snakemake_gpu_executor.model.job import Result
from snakemake_gpu_executor.model.scheduling import Grant, Phase
from snakemake_gpu_executor.model.units import format_duration, plural
from snakemake_gpu_executor.pool.actions import Notice
from snakemake_gpu_executor.pool.experience import QueueState
from snakemake_gpu_executor.protocol.folders import RunFolder
from snakemake_gpu_executor.protocol.mailbox import Record
from snakemake_gpu_executor.runtime.site import Backend
from snakemake_gpu_executor.runtime.submissions import in_words
from snakemake_gpu_executor.runtime.tickets import Ticket

TAIL_LINES = 25
TAIL_BYTES = 8192


def tail(path: Path) -> str:
    try:
        with path.open("rb") as file:
            file.seek(max(0, file.seek(0, 2) - TAIL_BYTES))
            lines = file.read().decode(errors="replace").splitlines()[-TAIL_LINES:]
    except OSError as error:
        return f"Its log, {os.path.relpath(path)}, cannot be read: {error.strerror}."
    if not lines:
        return f"Its log, {os.path.relpath(path)}, is empty. Can the nodes see and write this directory?"
    return "\n".join([f"Its log, {os.path.relpath(path)}, ends:", *(f"  | {printable(line)}" for line in lines)])


class Reporter:
    def __init__(self, run: RunFolder, backend: Backend, say: Callable[[str, bool], None]) -> None:
        self._run, self._backend, self._say = run, backend, say
        self.journal = writer.Journal(run.journal)
        self._pending_reasons: dict[int, str] = {}
        settings = backend.settings
        self.journal.add(
            "run",
            format=writer.FORMAT,
            backend=backend.name,
            embedded=backend.terms.embedded,
            host=socket.gethostname(),
            pid=os.getpid(),
            process_started=psutil.Process().create_time(),
            keep_logs=settings.keep_successful_logs or bool(settings.logdir),
        )
        self.journal.flush()

    def notice(self, notice: Notice) -> None:
        self._say(notice.text, notice.warning)
        if notice.holds_jobs:
            self.journal.add("holdup", text=notice.text)

    def requested(self, allocation: Allocation, name: str) -> None:
        spec = allocation.spec
        self.journal.add(
            "requested",
            allocation=allocation.number,
            name=name,
            description=in_words(allocation, self._backend),
            gpus=spec.gpus,
            cluster=spec.options.cluster,
        )

    def submitted(self, allocation: Allocation, job_id: str) -> None:
        self.journal.add("submitted", allocation=allocation.number, job_id=job_id)
        if not self._backend.terms.embedded:
            self._say(
                f"Allocation {allocation.number} requested as job {job_id}: {allocation.spec.describe()}.",
                False,
            )

    def status(self, allocation: Allocation) -> None:
        status = allocation.status
        if status and status.phase is Phase.PENDING and self._pending_reasons.get(allocation.number) != status.reason:
            self._pending_reasons[allocation.number] = status.reason
            self.journal.add("pending", allocation=allocation.number, reason=status.reason)

    def granted(self, allocation: Allocation, grant: Grant, waited: float, queue: QueueState) -> None:
        nodes = {node.name: node.size.gpus for node in grant.nodes}
        left = None if math.isinf(grant.seconds_left) else grant.seconds_left
        self.journal.add("granted", allocation=allocation.number, job_id=grant.job_id, nodes=nodes, seconds_left=left)
        most_gpus = min(queue.most_width, queue.nodeset.capacity, self._backend.terms.max_gpus or math.inf)
        self.journal.add(
            "queue",
            for_gpus=allocation.for_gpus,
            wait=None if allocation.was_held_up else round(waited, 3),
            most_gpus=max(most_gpus, queue.peak[1]) if allocation.for_gpus else None,
            most_jobs=None if math.isinf(queue.most_jobs) else queue.most_jobs,
        )
        where = f"{', '.join(nodes)} with {plural(sum(nodes.values()), 'GPU')}"
        self._say(f"Allocation {allocation.number} started on {where}, after {format_duration(waited)}.", False)

    def released(self, allocation: Allocation, reason: str) -> None:
        self.journal.add("released", allocation=allocation.number, reason=reason)
        if not allocation.fault:
            self._say(f"Allocation {allocation.number} given back: {reason}.", False)

    def ended(self, allocation: Allocation) -> None:
        self.journal.add("ended", allocation=allocation.number, reason=allocation.fault or "")
        if allocation.fault and allocation.job_id:
            self._say(f"Allocation {allocation.number} (job {allocation.job_id}) ended: {allocation.fault}.", True)

    def queued(self, ticket: Ticket) -> None:
        job, request = ticket.job, ticket.job.request
        self.journal.add(
            "job",
            job=job.key,
            jobid=ticket.jobid,
            rule=job.rule,
            wildcards=ticket.wildcards,
            attempt=ticket.attempt,
            gpus=float(request.fraction or request.gpus),
            tasks=request.tasks,
            gpus_alone=max(job.shape.gpus, job.nodeset.whole_node_gpus * len(job.shape.parts)),
            cpus=job.shape.cpus_per_task * request.tasks,
            mem_mb=request.mem_mb,
            runtime=request.runtime,
        )

    def placed(self, ticket: Ticket, allocation: Allocation) -> None:
        log = os.path.relpath(ticket.log or "", self._run.path)
        self.journal.add("placed", job=ticket.job.key, allocation=allocation.number, nodes=ticket.nodes, log=log)

    def running(self, ticket: Ticket, record: Record) -> None:
        self.journal.add("running", job=ticket.job.key, devices=record["devices"], step=record["step"])
        where = describe_devices(record["devices"], ticket.nodes)
        if ticket.job.shape.launched and ticket.job.shape.gpus and not record["devices"]:
            where += f" ({plural(ticket.job.shape.gpus, 'GPU')} for its tasks)"
        self._say(f"Started {ticket.label} on {where}; log: {os.path.relpath(ticket.log or '')}", False)

    def done(self, ticket: Ticket, state: str, result: Result, report: Record) -> None:
        self.journal.add(
            "done",
            job=ticket.job.key,
            state=state,
            outcome=result.outcome,
            cause=result.cause,
            seconds=result.seconds,
            devices=result.devices,
            usage=report.get("usage", {}),
        )

    def finished(self) -> None:
        self.journal.add("finished")
        self.journal.flush()
        record, now = RunRecord(self._run), time.time()
        for line in [*record.summary(now), *yardstick.in_words(record, now)]:
            self._say(line, False)
        self._say("For the timeline and advice: snakemake-gpu report", False)
