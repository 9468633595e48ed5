"""Measures what the plugin itself costs: at import, for each job, at rest, and on Ctrl-C.

Usage: python -m benchmarks.overheads [import] [job] [rest]
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from snakemake_gpu_executor.sandbox.config import Cluster
from snakemake_gpu_executor.sandbox.daemons import Sandbox
from tests.harness import Project, SlurmSite, wait_for

TRIVIAL_JOBS = 40
REST_SECONDS = 120
IMPORT_SCRIPT = """
import time, snakemake_interface_executor_plugins.executors.real  # which Snakemake imports anyway
began = time.perf_counter()
import snakemake_executor_plugin_gpu
print(time.perf_counter() - began)
"""


def cpu_seconds(process):
    """Return the CPU time of a process and of its children that have ended."""
    times = process.cpu_times()
    return times.user + times.system + times.children_user + times.children_system


def measure_import():
    command = [sys.executable, "-c", IMPORT_SCRIPT]
    seconds = statistics.median(float(subprocess.check_output(command)) for _ in range(9))
    print(f"Importing the plugin: {1000 * seconds:.1f} ms")


def measure_warm_job(project):
    """Run trivial jobs in one worker, between two jobs that wait while its CPU time is read."""
    project.rules(
        warm=(1, "gpus=1, runtime=9", "probe until=go"),
        empty=(TRIVIAL_JOBS, "gpus=1, runtime=5", "true"),
        last=(1, "gpus=1, runtime=1", "probe until=end"),
    )
    before_last = ["out/warm-0", *(f"out/empty-{index}" for index in range(TRIVIAL_JOBS))]
    run = project.start("--gpu-max-gpus", "1", "--prioritize", *before_last)
    project.wait_for_probes(1)
    (worker,) = project.processes("agent.worker")
    at_start = cpu_seconds(worker)
    print(f"A worker's start: {at_start:.2f} s of CPU, {worker.memory_info().rss >> 20} MB")

    project.open_gate()
    project.wait_for_probes(2)
    finished = len(project.outputs())
    assert finished == TRIVIAL_JOBS + 1
    per_job = (cpu_seconds(worker) - at_start) / finished
    print(f"CPU for each trivial job in a warm worker: {per_job:.3f} s")
    project.open_gate("end")
    run.finish()


def measure_rest_and_interrupt(project):
    """Watch a run whose eight jobs only sleep, then interrupt it."""
    queries = project.path / "queries"  # It grows by a byte with each query.
    for name in ("squeue", "scontrol"):
        project.add_program(name, f'echo >> {queries}; PATH=${{PATH#*:}} exec {name} "$@"')
    project.rules(work=(8, "gpus=1", "probe && sleep 900"))
    run = project.spawn(project.command())
    project.wait_for_probes(8)
    time.sleep(15)

    executor = psutil.Process(run.process.pid)
    agents = project.processes("agent")
    before = {process: cpu_seconds(process) for process in (executor, *agents)}
    queries_before = queries.stat().st_size
    time.sleep(REST_SECONDS)
    percent = {process: 100 * (cpu_seconds(process) - then) / REST_SECONDS for process, then in before.items()}
    busiest_agent = max(percent[agent] for agent in agents)
    query_count = queries.stat().st_size - queries_before
    print(
        f"At rest: executor {percent[executor]:.2f} % of a core, agent {busiest_agent:.2f} %, "
        f"{query_count} questions in {REST_SECONDS} s"
    )

    began = time.monotonic()
    run.interrupt()
    wait_for(lambda: not project.site.live())
    print(f"From Ctrl-C to an empty queue: {time.monotonic() - began:.1f} s")
    run.finish(ok=False)


def in_sandbox(measure):
    with Sandbox(Cluster()) as sandbox, tempfile.TemporaryDirectory() as folder:
        measure(Project(Path(folder), SlurmSite(sandbox)))


PARTS = {
    "import": measure_import,
    "job": lambda: in_sandbox(measure_warm_job),
    "rest": lambda: in_sandbox(measure_rest_and_interrupt),
}

if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
