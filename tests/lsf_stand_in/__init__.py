"""A strict stand-in for LSF, written from its reference. It keeps a queue and really runs the jobs."""

import contextlib
import json
import os
import shlex
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil

from tests.lsf_stand_in.site import lsf_state

SITE = Path(__file__).parent / "site"
DEFAULTS = {
    "hosts": ["n1", "n2"],
    "gpus": 4,
    "cpus": 16,
    "model": "NVIDIAA100_SXM4_80GB",
    "queues": ["normal", "long"],
    "priorities": {"long": 40},  # The other queues have 30.
    "run_limit": 1440,
    "cpu_factor": 1,  # Without ABS_RUNLIMIT, a job's run limit is divided by this.
    "unit_mb": 1,
    "per_task": False,
    "needs_project": False,
    "rejection_code": 255,
    "silent_bsub": False,
    "describes_itself": True,
    "blaunch_sets_devices": True,
    "down": False,
    "slots": None,  # bhosts' MAX, if it is not the number of CPUs
    "groups": {},  # of hosts, which bhosts condenses without -X
    "queue_hosts": {},  # each queue's HOSTS line
    "gpu_mode": "shared",  # of a request that names none
    "knows_scopes": True,  # as in mem=N/host
    "strict_esub": False,  # the same memory in select[], rusage[] and -M
    "default_mem_limit": None,
    "quotas": {},  # for the user: ngpus_physical, SLOTS, MEM, JOBS
    "shows_quotas": True,
    "max_pending": None,
    "starter": None,  # a program that prints `export NAME=value` lines for each job and task, as a job starter may
}
TERMINATE_INTERVAL = 2


def _over_quota(job, state):
    jobs = [job, *(other for other in state["jobs"].values() if other["stat"] in lsf_state.ACTIVE)]
    reasons = {
        "JOBS": "JOBS limit defined for the user or user group has been reached",
        "SLOTS": "User has reached the per-user job slot limit of the queue",
        "MEM": "Resource limit defined on user or user group has been reached",
        "ngpus_physical": "Resource (ngpus_physical) limit defined on user or user group has been reached",
    }
    return next(
        (reasons[name] for name, most in state["site"]["quotas"].items() if lsf_state.use(name, jobs) > most), ""
    )


class StandIn:
    def __init__(self, folder, conf="", **site):
        self.folder = folder
        (folder / "bin").mkdir(parents=True)
        (folder / "lsf.conf").write_text(f"LSB_GPU_NEW_SYNTAX=extend\n{conf}\n")
        state = {"site": DEFAULTS | site | {"conf": conf}, "jobs": {}, "environments": {}, "calls": []}
        (folder / "queue.json").write_text(json.dumps(state))
        for name in ("bsub", "bjobs", "bkill", "bmod", "blaunch", "lshosts", "bqueues", "bhosts", "blimits", "lsid"):
            command = shlex.join([sys.executable, "-S", str(SITE / "lsf_commands.py"), name])
            (folder / "bin" / name).write_text(f'#!/bin/bash\nexec {command} "$@"\n')
            (folder / "bin" / name).chmod(0o755)
        self.environment = os.environ | {
            "PATH": f"{folder / 'bin'}:{os.environ['PATH']}",
            "LSF_ENVDIR": str(folder),
            "PYTHONPATH": str(SITE),
        }
        self._scripts = {}
        self._closing = threading.Event()
        self._daemon = threading.Thread(target=self._serve)

    def __enter__(self):
        self._daemon.start()
        return self

    def __exit__(self, *_):
        self._closing.set()
        self._daemon.join()
        for job_id, script in self._scripts.items():
            self._signal(job_id, signal.SIGKILL)
            script.wait()

    def state(self):
        return lsf_state.queue(self.folder)

    def kill(self, job_id, reason):
        with self.state() as state:
            lsf_state.kill(state["jobs"][job_id], reason)

    def _serve(self):
        while not self._closing.wait(0.1):
            with self.state() as state:
                for job in state["jobs"].values():
                    if job["stat"] == "PEND":
                        self._try_to_start(job, state)
                    elif job["stat"] in lsf_state.ACTIVE:
                        self._mind(job)

    def _try_to_start(self, job, state):
        site, held = state["site"], {}
        if "-w" in job["options"] and state["jobs"][job["options"]["-w"][6:-1]]["stat"] not in ("DONE", "EXIT"):
            job["reason"] = "Job dependency condition not satisfied;"
            return
        if reason := _over_quota(job, state):
            job["reason"] = reason
            return
        for number, host in enumerate(site["hosts"]):
            others = [j for j in state["jobs"].values() if j["stat"] in lsf_state.ACTIVE and host in j["held"]]
            # Opaque names, different on each host, so that using another host's list shows.
            gpus = [f"GPU-{number}{index}" for index in range(site["gpus"])]
            # Only an exclusive request keeps others off its GPUs.
            exclusive = [j for j in others if "excl" in j["options"].get("-gpu", "excl").replace("j_exclusive=no", "")]
            free = [gpu for gpu in gpus if all(gpu not in other["held"][host] for other in exclusive)]
            fits = all(
                sum(j[key] for j in (job, *others)) <= most
                for key, most in (("slots", site["slots"] or site["cpus"]), ("mem", 60000))
            )
            fits = fits and not (others and any("-x" in j["options"] for j in (job, *others)))
            if fits and len(free) >= job["gpus"] and host not in job["excluded"] and len(held) < job["hosts"]:
                held[host] = free[: job["gpus"]]
        if len(held) < job["hosts"]:
            job["reason"] = "Job's requirements for reserving resource (ngpus_physical) not satisfied"
            return
        first = next(iter(held))
        environ = state["environments"].pop(job["id"]) | {
            "LSB_JOBID": job["id"],
            "LSB_MCPU_HOSTS": " ".join(f"{host} {job['slots']}" for host in held),
            "STAND_IN_HOST": first,
            "TEST_GPU_MODE": job["gpu_mode"],
            "TEST_MEMORY_LIMIT": str(job["mem_limit"]),
            "STAND_IN_JOB": f"{job['id']} {self.folder}",  # With the path first, it would look like scratch.
        }
        environ |= lsf_state.from_starter(site, environ)
        if job["gpus"]:
            environ |= dict.fromkeys(("CUDA_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES1"), ",".join(held[first]))
        with open(job["options"].get("-o", os.devnull), "a") as log:
            self._scripts[job["id"]] = subprocess.Popen(
                ["bash" if job["command"].startswith("#!/bin/bash") else "sh", "-c", job["command"]],
                cwd=job["cwd"],
                env=environ,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        job.update(stat="RUN", reason="", held=held, began=time.time(), cpu_factor=site["cpu_factor"])

    def _mind(self, job):
        if time.time() - job["began"] > 60 * int(job["options"].get("-W", sys.maxsize)) / job["cpu_factor"]:
            job.setdefault("kill", "TERM_RUNLIMIT: job killed after reaching LSF run time limit")
        if "kill" in job and time.time() > job.get("signalled", 0) + TERMINATE_INTERVAL:
            first = signal.SIGUSR2 if "RUNLIMIT" in job["kill"] else signal.SIGINT
            job["signals"], job["signalled"] = job.get("signals", 0) + 1, time.time()
            self._signal(job["id"], {1: first, 2: signal.SIGTERM}.get(job["signals"], signal.SIGKILL))
        if (code := self._scripts[job["id"]].poll()) is not None:
            self._signal(job["id"], signal.SIGKILL)
            job.update(stat="EXIT" if code or "kill" in job else "DONE", reason=job.get("kill", ""))

    def _signal(self, job_id, number):
        """To every process that the job started, which all carry its mark."""
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("STAND_IN_JOB") == f"{job_id} {self.folder}":
                    process.send_signal(number)
