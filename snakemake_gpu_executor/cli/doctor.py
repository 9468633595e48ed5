"""`snakemake-gpu doctor`: shows what the plugin sees of the site, and suggests a profile.

Without --submit, the scheduler is only asked questions. With it, the *check* follows:
the two jobs of doctor.smk run side by side in one real allocation.
"""

import math
import os
import shutil
import subprocess
import sys
import tempfile
from argparse import Namespace
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from snakemake_gpu_executor.cli import common
from snakemake_gpu_executor.cli.common import Block, Table
from snakemake_gpu_executor.controller.site import Site
from snakemake_gpu_executor.model.cluster import ASSUMED_NODES, UNLIMITED, NodeType, Partition
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.gpu_memory import by_name
from snakemake_gpu_executor.model.request import Request, SubmitOptions
from snakemake_gpu_executor.model.results import Device
from snakemake_gpu_executor.model.scheduling import AllocationSpec
from snakemake_gpu_executor.model.settings import flag
from snakemake_gpu_executor.model.units import format_duration, plural
from snakemake_gpu_executor.protocol import messages
from snakemake_gpu_executor.protocol.paths import runs_in
from snakemake_gpu_executor.resources.parse import parse_request
from snakemake_gpu_executor.schedulers.backend import Backend
from snakemake_gpu_executor.schedulers.scheduler import Findings
from snakemake_gpu_executor.schedulers.settings import SchedulerSettings
from snakemake_gpu_executor.store.records import RunRecord

# The job for which the site is asked whether it would accept it. Those of doctor.smk are alike.
SMALL_JOB = Request(gpus=1, runtime=180.0, names_cpus=False)

# The suggested `jobs` is this many for each GPU, so that the next job is always at hand.
JOBS_PER_GPU = 4
# The suggested `jobs` is at least this, however few GPUs the site shows.
MIN_SUGGESTED_JOBS = 100
# The suggested `jobs` is at most this, however many GPUs the site has.
MAX_SUGGESTED_JOBS = 2000
# A failed check shows this many of Snakemake's last lines.
MAX_FAILURE_LINES = 15


class _NodeRow(NamedTuple):
    """One node type in one partition. The fields are JSON keys, and None means unknown."""

    partition: str | None
    nodes: int | None
    gpus: str
    free_gpus: int | None
    cpus: int | None
    mem_mb: int | None
    max_seconds: float | None  # None if there is no limit
    notes: str
    gpu_mem_mb: list[int | None]  # for each model, as far as its name tells
    gpu_price: float | None  # the site's charge for one GPU's part of the node
    preemptible: bool
    preemptible_qos: list[str]


class _SiteSurvey(NamedTuple):
    """What can be learned about a site without submitting anything."""

    site: Site
    version: str
    has_gpus: bool  # whether the scheduler shows any
    local_gpus: dict[str, str] | None  # their models, if jobs run on this machine
    nodes: list[_NodeRow]
    limits: dict[str, list[str]]  # in words, by partition
    limit_sources: list[str]  # what each QOS, account or partition sets
    findings: Findings
    profile: str


def main(arguments: Namespace) -> int:
    """Describe the site and, with --submit, run the check. The exit code is 1 if the check fails."""
    survey = _survey_site(arguments.backend)
    blocks = _survey_blocks(survey)
    data = _survey_json(survey)
    if not arguments.submit:
        common.show(blocks, data, arguments.json)
        return 0

    # Text appears before the wait in the queue. JSON is one object, so it comes at the end.
    if not arguments.json:
        blocks.append("Submitting the check; it waits in the queue like any job.")
        common.show(blocks, None, as_json=False)
    # The user's own arguments come last, so that they win.
    check = _run_check(survey.site.backend.name, _arguments_for_check(survey) + arguments.rest)
    data["check"] = check
    common.show(check["findings"], data, arguments.json)
    return 0 if check["ok"] else 1


def _survey_site(backend_name: str) -> _SiteSurvey:
    site = Site(SchedulerSettings(backend=backend_name))
    scheduler = site.scheduler
    has_gpus = any(partition.gpus for partition in scheduler.partitions(SubmitOptions()))
    if has_gpus:
        findings = _try_small_job(site)
    else:
        # The site may hide its GPUs. Assume one on each node, as the suggested profile does.
        settings = SchedulerSettings(backend=site.backend.name, gpus_per_node=1)
        findings = _try_small_job(Site(settings))

    # Partitions and limits depend on the account or QOS that the site turned out to need.
    request = parse_request(findings.resources, threads=1, dialect=site.dialect)
    partitions = scheduler.partitions(request.options)
    free_gpus = scheduler.free_gpus()
    nodes = []
    limits = {}
    limit_sources: list[str] = []
    for partition in partitions:
        for node_type in partition.nodes:
            nodes.append(_node_row(partition, node_type, free_gpus))
        partition_limits = list(partition.limits.in_words())
        if partition_limits:
            limits[partition.name or ""] = partition_limits
            limit_sources += partition.limits.in_words_by_source()

    return _SiteSurvey(
        site=site,
        version=scheduler.version(),
        has_gpus=has_gpus,
        local_gpus=site.backend.gpus_here(),
        nodes=nodes,
        limits=limits,
        limit_sources=list(dict.fromkeys(limit_sources)),
        findings=findings,
        profile=_suggest_profile(site.backend, partitions, findings),
    )


def _try_small_job(site: Site) -> Findings:
    """Return what it takes for the site to accept the smallest GPU job. Nothing is submitted."""
    try:
        nodeset, shape = site.fit(SMALL_JOB)[0]
    except GpuError as error:
        if site.scheduler.has_queue:
            return Findings(notes=[f"PROBLEM: {error}"])
        return Findings(notes=[])
    options = replace(nodeset.options, partition=nodeset.partition)
    spec = AllocationSpec(options, nodeset.min_nodes, shape.largest, SMALL_JOB.runtime or 0)
    return site.scheduler.try_out(spec)


def _node_row(partition: Partition, node_type: NodeType, free_by_node: Mapping[str, int]) -> _NodeRow:
    notes = []
    if partition.default:
        notes.append("default")
    if partition.whole_nodes:
        notes.append("whole nodes")
    if partition.closed:
        notes.append(partition.closed)
    if partition.why_avoided:
        notes.append(partition.why_avoided)
    if partition.is_for_tests:
        notes.append("for tests")

    free_gpus = None
    if free_by_node and node_type.gpus:
        free_gpus = sum(free_by_node.get(name, 0) for name in node_type.names)

    return _NodeRow(
        partition=partition.name,
        nodes=None if node_type.names == ASSUMED_NODES else len(node_type.names),
        gpus=", ".join(f"{count} {model or node_type.listed_model}".strip() for model, count in node_type.gpus),
        free_gpus=free_gpus,
        cpus=node_type.cpus if node_type.cpus < UNLIMITED else None,
        mem_mb=node_type.mem_mb if node_type.mem_mb < UNLIMITED else None,
        max_seconds=None if math.isinf(partition.max_time) else partition.max_time,
        notes=", ".join(notes),
        gpu_mem_mb=[_card_mb(model or node_type.listed_model) for model, _ in node_type.gpus],
        gpu_price=_gpu_price(partition, node_type),
        preemptible=partition.preemptible,
        preemptible_qos=[other.qos for other in partition.under_preemptible_qos if other.qos],
    )


def _card_mb(model: str) -> int | None:
    """Return the most memory that a card of this name is sold with."""
    card = by_name(model)
    return int(card.most) if card else None


def _gpu_price(partition: Partition, node_type: NodeType) -> float | None:
    gpus = node_type.gpu_count()
    if not partition.billing or not gpus or node_type.cpus >= UNLIMITED:
        return None
    return partition.usage_factor * partition.billing.rate((gpus, node_type.cpus, node_type.mem_mb)) / gpus


def _suggest_profile(backend: Backend, partitions: Sequence[Partition], findings: Findings) -> str:
    """Return the text of a profile's config.yaml for this site."""
    jobs = JOBS_PER_GPU * _count_usable_gpus(partitions)
    jobs = min(max(jobs, MIN_SUGGESTED_JOBS), MAX_SUGGESTED_JOBS)
    has_gpus = any(partition.gpus for partition in partitions)
    lines = [
        "executor: gpu",
        f"gpu-backend: {backend.name}",
        f"jobs: {jobs}",
    ]
    lines += backend.profile_lines(has_gpus, findings.resources)
    return "\n".join(lines) + "\n"


def _count_usable_gpus(partitions: Sequence[Partition]) -> int:
    """Count the GPUs in the partitions that are open to the user. A node may be in several."""
    gpus_by_node = {}
    for partition in partitions:
        if partition.closed:
            continue
        for node_type in partition.nodes:
            for node in node_type.names:
                gpus_by_node[node] = node_type.gpu_count()
    return sum(gpus_by_node.values())


def _survey_json(survey: _SiteSurvey) -> dict[str, Any]:
    data: dict[str, Any] = {
        "backend": survey.site.backend.name,
        "version": survey.version,
        "nodes": [row._asdict() for row in survey.nodes],
        "profile": survey.profile,
        "limits": survey.limits,
        "limit_sources": survey.limit_sources,
        "spelling": survey.findings.spelling,
        "notes": survey.findings.notes,
    }
    if survey.local_gpus is not None:
        data["gpus"] = survey.local_gpus
    return data


def _survey_blocks(survey: _SiteSurvey) -> list[Block]:
    site = survey.site
    blocks: list[Block] = [f"Backend: {site.backend.name} ({site.why}). {survey.version}".strip()]
    if survey.local_gpus:
        blocks += [f"GPU {index}: {model}" for index, model in survey.local_gpus.items()]
    if not survey.has_gpus:
        blocks.append(f"A GPU rule cannot run yet: {site.backend.without_gpus}")
    blocks += _describe_nodes(survey.nodes)

    for partition, limits in survey.limits.items():
        where = f" in {partition}" if partition else ""
        blocks.append(f"Your limits{where}: {', '.join(limits)}.")
    blocks += [f"Set by {source}." for source in survey.limit_sources]
    if site.scheduler.has_queue and not survey.limits:
        blocks.append("No limits could be read. Any that there are will be learned during a run.")

    if survey.findings.spelling:
        flags = [f"{flag(setting)} {value}" for setting, value in survey.findings.spelling.items()]
        blocks.append(
            f"The plugin knows how this cluster wants requests written, so you need not give {', '.join(flags)}."
        )
    blocks += survey.findings.notes
    blocks += ["", "A profile to start from, as profiles/default/config.yaml:", "", survey.profile]
    return blocks


def _describe_nodes(nodes: Sequence[_NodeRow]) -> list[Block]:
    """Return a table that fits 80 columns, and below it what else is known of each partition."""
    columns = ("partition", "nodes", "each node has", "free GPUs", "time limit")
    rows = []
    remarks = []
    for row in nodes:
        hardware = [row.gpus] if row.gpus else []
        if row.cpus:
            hardware.append(plural(row.cpus, "CPU"))
        if row.mem_mb:
            hardware.append(f"{row.mem_mb} MB")
        time_limit = format_duration(row.max_seconds or math.inf)
        rows.append((row.partition, row.nodes, ", ".join(hardware), row.free_gpus, time_limit))
        if notes := _notes_on(row):
            remarks.append(f"{row.partition or 'Default queue'}: {'; '.join(notes)}.")
    return [Table(columns, rows), "", *dict.fromkeys(remarks)]


def _notes_on(row: _NodeRow) -> list[str]:
    notes = [row.notes] if row.notes else []
    if sizes := [f"{mb // 1024} GB" for mb in row.gpu_mem_mb if mb]:
        notes.append(f"GPUs of up to {' and '.join(sizes)}")
    if row.gpu_price is not None:
        notes.append(f"billed {row.gpu_price:.4g} for each GPU")
    if row.preemptible:
        notes.append("preemptible")
    if row.preemptible_qos:
        notes.append(f"preemptible under QOS {', '.join(row.preemptible_qos)}")
    return notes


def _arguments_for_check(survey: _SiteSurvey) -> list[str]:
    """Return what the check needs of the suggested profile, as Snakemake's arguments."""
    arguments = []
    if survey.site.scheduler.has_queue and not survey.has_gpus:
        # The check needs a GPU for each of its two jobs.
        arguments += ["--gpu-gpus-per-node", "2"]
    if survey.findings.resources:
        arguments.append("--default-resources")
        arguments += [f"{name}={value!r}" for name, value in survey.findings.resources.items()]
    return arguments


def _run_check(backend_name: str, extra_arguments: list[str]) -> dict[str, Any]:
    """Run doctor.smk, and return the "check" of the JSON, whose "findings" are the lines to print.

    The workflow runs in a folder under the current one, so that the mailbox is tested
    on this very file system. The folder is kept if Snakemake fails.
    """
    folder = Path(tempfile.mkdtemp(prefix="gpu-doctor-", dir=Path.cwd()))
    snakefile = folder / "Snakefile"
    shutil.copy(Path(__file__).with_suffix(".smk"), snakefile)
    argv = [sys.executable, "-m", "snakemake"]
    argv += ["--snakefile", str(snakefile), "--directory", str(folder)]
    argv += ["--executor", "gpu", "--gpu-backend", backend_name]
    argv += ["--jobs", "2", "--gpu-max-allocations", "1"]
    argv += extra_arguments
    # On Ctrl-C, subprocess.run would kill Snakemake before it had cancelled its allocation.
    with subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as snakemake:
        output, _ = snakemake.communicate()
    if snakemake.returncode:
        return {"ok": False, "findings": _describe_failure(output, folder)}

    record = RunRecord(runs_in(folder)[-1])
    # Each job wrote its node and the value of its variable for visible devices.
    visible = [(folder / f"met-{number}").read_text().strip() for number in range(2)]
    shutil.rmtree(folder, ignore_errors=True)
    return _judge_check(record, visible)


def _describe_failure(output: str, folder: Path) -> list[str]:
    """Return the plugin's last messages or, if it printed none, Snakemake's last lines."""
    all_lines = output.splitlines()
    plugin_lines = [line for line in all_lines if line.startswith("[gpu]")]
    lines = (plugin_lines or all_lines)[-MAX_FAILURE_LINES:]
    lines.append(f"The check failed. Its files are in {os.path.relpath(folder)}.")
    return lines


def _judge_check(record: RunRecord, visible: list[str]) -> dict[str, Any]:
    """Judge whether the two jobs each had a GPU of their own, and whether the mailbox is fast enough."""
    held = [job.starts[-1].devices for job in record.jobs.values()]
    has_own_gpus = all(len(devices) == 1 for devices in held) and held[0] != held[1]
    verdict = "OK" if has_own_gpus else "PROBLEM"
    where = " and ".join(_describe_devices(devices) for devices in held)
    findings = [f"{verdict}: two concurrent steps held {where}."]
    if has_own_gpus and visible[0] == visible[1]:
        findings.append("Both saw their GPU under the same number, as they do where devices are confined.")

    seconds = record.round_trips[0]
    is_slow = seconds > messages.SLOW_ROUND_TRIP
    if is_slow:
        findings.append(f"PROBLEM: a message to a node and back took {format_duration(seconds)}. {messages.WHY_SLOW}")
    else:
        findings.append(f"OK: messages reach the node; a round trip took {1000 * seconds:.0f} ms.")
    return {
        "ok": has_own_gpus and not is_slow,
        "devices": held,
        "round_trip_seconds": seconds,
        "findings": findings,
    }


def _describe_devices(devices: Sequence[Device]) -> str:
    if not devices:
        return "no GPU"
    return ", ".join(f"{node} GPU {device}" for node, device in devices)
