"""What the plugin itself costs: at import, for each job, at rest, and on Ctrl-C."""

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

REST = 120
IMPORT = """
import time, snakemake_interface_executor_plugins.executors.real  # which Snakemake imports anyway
began = time.perf_counter()
import snakemake_executor_plugin_gpu
print(time.perf_counter() - began)
"""


def cpu_seconds(process):
    return sum(process.cpu_times()[:4])  # its own and its finished children's


def import_time():
    seconds = statistics.median(float(subprocess.check_output([sys.executable, "-c", IMPORT])) for _ in range(9))
    print(f"Importing the plugin: {1000 * seconds:.1f} ms")


def warm_job(project, jobs=40):
    project.rules(
        warm=(1, "gpus=1, runtime=9", "probe until=go"),
        empty=(jobs, "gpus=1, runtime=5", "true"),
        last=(1, "gpus=1, runtime=1", "probe until=end"),
    )
    before_last = ["out/warm-0", *(f"out/empty-{index}" for index in range(jobs))]
    run = project.start("--gpu-max-gpus", "1", "--prioritize", *before_last)
    project.wait_for_probes(1)
    (worker,) = project.processes("agent.worker")
    before = cpu_seconds(worker)
    project.open_gate()
    project.wait_for_probes(2)
    assert len(project.outputs()) == jobs + 1
    print(f"CPU for each trivial job in a warm worker: {(cpu_seconds(worker) - before) / (jobs + 1):.3f} s")
    project.open_gate("end")
    run.finish()


def at_rest(project):
    for name in ("squeue", "scontrol"):
        project.add_program(name, f'echo >> {project.path}/asked; PATH=${{PATH#*:}} exec {name} "$@"')
    run = project.spawn(project.rules(work=(8, "gpus=1", "probe && sleep 900")).command())
    project.wait_for_probes(8)
    time.sleep(15)
    watched = [psutil.Process(run.process.pid), *project.processes("agent")]
    before, asked = list(map(cpu_seconds, watched)), (project.path / "asked").stat().st_size
    time.sleep(REST)
    executor, *agents = (100 * (cpu_seconds(p) - then) / REST for p, then in zip(watched, before, strict=True))
    asked = (project.path / "asked").stat().st_size - asked
    print(f"At rest: executor {executor:.2f} % of a core, agent {max(agents):.2f} %, {asked} questions in {REST} s")
    began = time.monotonic()
    run.interrupt()
    wait_for(lambda: not project.site.live())
    print(f"From Ctrl-C to an empty queue: {time.monotonic() - began:.1f} s")
    run.finish(ok=False)


if __name__ == "__main__":
    import_time()
    for part in (warm_job, at_rest):
        with Sandbox(Cluster()) as sandbox, tempfile.TemporaryDirectory() as folder:
            part(Project(Path(folder), SlurmSite(sandbox)))
