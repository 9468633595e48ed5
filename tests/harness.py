"""Runs real Snakemake processes on a site, and reads what their jobs and the scheduler saw."""

import contextlib
import getpass
import importlib.metadata
import importlib.util
import itertools
import json
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import textwrap
import time
import zipfile
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from snakemake_gpu_executor.controller import recording
from snakemake_gpu_executor.protocol import jsonl
from snakemake_gpu_executor.protocol.paths import runs_in
from snakemake_gpu_executor.sandbox.config import Cluster
from snakemake_gpu_executor.store.records import RunRecord
from tests.forks import ForkedSnakemake

ROOT = Path(__file__).parent.parent
TIMEOUT = 200
SNAKEMAKE = tuple(map(int, importlib.metadata.version("snakemake").split(".")[:2]))
ONE_NODE = ("--gpu-gpus-per-node", "4", "--gpu-max-allocations", "1", "--cores", "8")  # so that jobs are neighbours
PREEMPTIBLE = {
    "conf": ["PreemptType=preempt/partition_prio", "PreemptMode=CANCEL"],
    "partitions": [
        f"{Cluster.partitions[0]} GraceTime=60 PriorityTier=1",
        "PartitionName=owner Nodes=ALL PriorityTier=2 Hidden=YES",  # Otherwise our jobs would go there too.
    ],
}
needs_pyslurm = pytest.mark.skipif(not importlib.util.find_spec("pyslurm"), reason="pyslurm cannot be imported")


def wait_for(condition, what="a condition", timeout=TIMEOUT):
    give_up_at = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < give_up_at, f"waited in vain for {what}"
        time.sleep(0.1)
    return value


def is_running(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


class LocalSite:
    name, gpus = "local", 4
    flags = ("--gpu-devices", "0,1,2,3")
    environment = os.environ

    def live(self):
        return []


class SlurmSite:
    name, gpus = "slurm", 8
    flags = ()

    def __init__(self, sandbox):
        self.sandbox, self.environment, self.run = sandbox, sandbox.environment, sandbox.run

    def live(self):
        return self.run("squeue", "-h", "-a", "-o", "%i").split()

    def jobs(self):
        """Every submission, as the controller recorded it."""
        lines = self.run("scontrol", "-a", "-o", "show", "job").splitlines()
        return [dict(re.findall(r"(\S+?)=(\S*)", line)) for line in lines if line.startswith("JobId")]

    def cancel(self, job_id):
        self.run("scancel", job_id)

    def preempt(self):
        """Takes a GPU of a PREEMPTIBLE site."""
        self.run("sbatch", "-p", "owner", "--gres=gpu:1", "-o", "/dev/null", "--wrap", "true")

    def occupy(self, *options):
        """Another user's job, as far as the plugin can tell."""
        return self.run(
            "sbatch", "--parsable", "-o", "/dev/null", "--mem=100", *options, "--wrap", "sleep 3600"
        ).strip()


class RealLsfSite:
    name, gpus = "lsf", 8
    flags = ("--gpu-backend", "lsf", "--gpu-max-gpus", "8")
    environment = os.environ

    def live(self):
        argv = ["bjobs", "-u", getpass.getuser(), "-J", "snakemake-*", "-noheader", "-o", "jobid"]
        return subprocess.run(argv, capture_output=True, text=True).stdout.split()

    def cancel(self, job_id):
        subprocess.run(["bkill", job_id], check=True)


class LsfSite:
    name, gpus = "lsf", 8
    flags = ("--gpu-backend", "lsf")

    def __init__(self, stand_in):
        self.stand_in, self.environment = stand_in, stand_in.environment

    def jobs(self):
        with self.stand_in.state() as state:
            return list(state["jobs"].values())

    def live(self):
        return [job["id"] for job in self.jobs() if job["stat"] not in ("DONE", "EXIT")]

    def cancel(self, job_id):
        self.stand_in.kill(job_id, "TERM_ADMIN: job killed by root or an administrator")


class Run:
    def __init__(self, process, log):
        self.process, self._log = process, log

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    def wait_until(self, condition, what="a condition"):
        def check():
            has_ended = self.process.poll() is not None
            value = condition()
            assert value or not has_ended, f"Snakemake ended before {what}"
            return value

        return wait_for(check, what)

    def wait_for_text(self, text):
        self.wait_until(lambda: text in self.output, repr(text))

    def finish(self, ok=True):
        code = self.process.wait(TIMEOUT)
        assert (code == 0) == ok, f"Snakemake exited with {code}"
        assert "Traceback" not in self.output or not ok
        return self.output

    def interrupt(self):
        os.killpg(self.process.pid, signal.SIGINT)

    def kill(self):
        self.process.kill()
        self.process.wait()


class Project:
    """A working directory. Its rules can run `probe`."""

    def __init__(self, path, site):
        self.path, self.site, self.runs = path / "work", site, []
        self.bin, self.tmp = path / "bin", path / "tmp"
        for folder in (self.path / "seen", self.bin, self.tmp):
            folder.mkdir(parents=True)
        self.add_program("probe", f'exec {shlex.join([sys.executable, "-S", str(ROOT / "tests/probe.py")])} "$@"')
        search = [str(self.bin), site.environment["PATH"], str(Path(sys.executable).parent)]
        self.environment = {
            **site.environment,
            "PATH": os.pathsep.join(search),
            "PROBE_ROOT": str(self.path),
            "TMPDIR": str(self.tmp),
            "XDG_CACHE_HOME": str(path / "cache"),
        }

    def give_agents_a_clock(self):
        """Returns a function that puts the clocks of this project's agents so many seconds ahead."""
        ahead = self.path / "clock/ahead"
        self.write("0", "clock/ahead").write((ROOT / "tests/agent_clock.py").read_text(), "clock/sitecustomize.py")
        self.environment["PYTHONPATH"] = str(ahead.parent)

        def advance(seconds):
            ahead.with_name("next").write_text(str(int(ahead.read_text()) + seconds))
            ahead.with_name("next").replace(ahead)

        return advance

    def move_to_fuse(self, cleanup):
        """Gives Snakemake and the agents each a mount that caches attributes for an hour, as two hosts may have.

        Returns the --gpu-setup that takes an agent to its own, or None if that cannot be done here.
        """
        if os.geteuid() or not shutil.which("bindfs"):
            return None
        stored, remote = self.path.with_name("stored"), self.path.with_name("remote")
        self.path.rename(stored)
        for mount in (remote, self.path):
            mount.mkdir()
            if subprocess.run(["bindfs", "-o", "attr_timeout=3600,entry_timeout=3600", stored, mount]).returncode:
                stored.rename(self.path)
                return None
            cleanup.callback(subprocess.run, ["umount", "--lazy", mount], check=True)
        self.add_program("elsewhere", f'mount --bind {remote} {self.path} && ELSEWHERE=1 exec bash "$1"')
        return '[ "$ELSEWHERE" ] || exec unshare --mount elsewhere "$0"'

    def add_program(self, name, script):
        (self.bin / name).write_text(f"#!/bin/bash\n{script}\n")
        (self.bin / name).chmod(0o755)

    def write(self, text, name="Snakefile"):
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        (self.path / name).write_text(textwrap.dedent(text))
        return self

    def rules(self, **rules):
        """Each rule as (jobs, resources, command) or (jobs, resources, command, the rule that it follows)."""
        targets = [f"out/{name}-{index}" for name, rule in rules.items() for index in range(rule[0])]
        text = f"rule all:\n    input: {targets}\n"
        for name, (_, resources, command, *after) in rules.items():
            text += f"\nrule {name}:\n" + "".join(f'    input: "out/{earlier}-{{i}}"\n' for earlier in after)
            text += f'    output: "out/{name}-{{i}}"\n' + f"    resources: {resources}\n" * bool(resources)
            shell = command.replace("probe", f"probe {name}-{{wildcards.i}}") + " && touch {output}"
            text += f"    shell: {shell!r}\n"
        return self.write(text)

    def command(self, *flags):
        return [sys.executable, "-m", "snakemake", "--executor", "gpu", "--jobs", "100", *self.site.flags, *flags]

    def _new_log(self):
        (log := self.path.parent / f"run-{len(self.runs)}.log").touch()
        return log

    def spawn(self, argv):
        log = self._new_log()
        with log.open("w") as file:
            process = subprocess.Popen(
                argv,
                cwd=self.path,
                env=self.environment,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                start_new_session=True,
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background shell ignores it
            )
        self.runs.append(Run(process, log))
        return self.runs[-1]

    def start(self, *flags):
        return self.snakemake(*self.command(*flags)[3:])

    def snakemake(self, *arguments, module="snakemake.cli"):
        log = self._new_log()
        self.runs.append(Run(ForkedSnakemake(arguments, self.path, self.environment, log, module), log))
        return self.runs[-1]

    def command_line(self, *words):
        """`snakemake-gpu`, without the time of its imports."""
        return self.snakemake(*words, module="snakemake_gpu_executor.cli")

    def resume(self):
        return self.command_line("resume")

    def status(self):
        return json.loads(self.tool("status", "--json").splitlines()[-1])

    def move_to_another_host(self):
        """As if the last run's processes had been on another login node."""
        folder = self.journal().folder
        for path in (folder.journal, *folder.path.glob("claim-*")):
            with path.open("r+b") as file:  # in place and at the same length, since its writer may live
                first, name = file.readline(), socket.gethostname().encode()
                file.seek(0)
                file.write(first.replace(b'"host":"' + name, b'"host":"' + b"_" * len(name)))

    def run(self, *flags, ok=True):
        output = self.start(*flags).finish(ok)
        assert set(self.site.live()) <= set(getattr(self.site, "others", ())), "an allocation outlived the run"
        return output

    def tool(self, *words, ok=True):
        run = self.spawn(["snakemake-gpu", *words]) if words[0] == "doctor" else self.command_line(*words)
        return run.finish(ok)

    def forget(self):
        """So that the next run is a first one."""
        self.assert_replays()
        for name in ("seen", "out", ".snakemake"):
            shutil.rmtree(self.path / name)
        (self.path / "seen").mkdir()

    def open_gate(self, name="go"):
        (self.path / name).touch()

    def seen(self, prefix=""):
        records = (json.loads(path.read_text()) for path in sorted((self.path / "seen").glob("*.json")))
        return [SimpleNamespace(**record) for record in records if record["name"].startswith(prefix)]

    def wait_for_probes(self, count, prefix=""):
        self.runs[-1].wait_until(lambda: len(self.seen(prefix)) >= count, "its jobs began")
        return self.seen(prefix)

    def scratch_left(self):
        return list(self.tmp.glob("g[4-7]*"))

    def contents(self, prefix=""):
        """Of each output, by its name."""
        return {path.name: path.read_text().strip() for path in sorted((self.path / "out").glob(f"{prefix}*"))}

    def outputs(self):
        return sorted(path.name for path in (self.path / "out").glob("*"))

    def journal(self, directory=""):
        return RunRecord(runs_in(self.path / directory)[-1])

    def processes(self, module):
        """This project's agents or workers, oldest first. A worker's forks share its command line."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                words = process.cmdline()
                if words[1:3] == ["-m", f"snakemake_gpu_executor.{module}"] and str(self.path) in words[3]:
                    found += [process] * (process.parent().cmdline() != words)
        return found

    def close(self):
        for run in self.runs:
            if run.process.poll() is None:
                run.kill()
            print(run.output[-6000:])
        for log in self.path.glob(".snakemake/gpu/*/*/agent.log"):
            print(log.parent.name, log.read_text()[-1500:])
        for packed in self.path.glob(".snakemake/gpu/*/allocations.zip"):
            for folder in zipfile.Path(packed).iterdir():
                print(folder.name, (folder / "agent.log").read_text()[-1500:])
        for agent in self.processes("agent"):
            with contextlib.suppress(psutil.Error):
                agent.kill()
        self.assert_replays()

    def assert_replays(self):
        for path in self.path.glob(".snakemake/gpu/*/pool*.jsonl"):
            if jsonl.whole_lines(path):
                assert_replays(path)


def assert_replays(path):
    for turn, actions in recording.replay(path):
        assert tuple(actions) == turn.actions, f"the replay differs at {turn.now}, on {turn.events}"


def overlap(one, other):
    return one.start < (other.end or float("inf")) and other.start < (one.end or float("inf"))


def assert_no_gpu_held_twice(seen):
    for one, other in itertools.combinations(seen, 2):
        if one.name != other.name and one.node == other.node and overlap(one, other):
            assert not set(one.gpus) & set(other.gpus), f"{one.name} and {other.name} shared a GPU"


def max_at_once(seen):
    return max(len({other.name for other in seen if other.start <= one.start < other.end}) for one in seen)


def allocations(seen):
    return {record.allocation for record in seen}
