"""The stand-in's queue: one JSON file under a lock, which every command and the daemon share."""

import contextlib
import fcntl
import json
import os
import re
import subprocess
import sys
from pathlib import Path

GPU_KEYS = {
    "num": r"\d+(/(task|host))?",
    "mode": "shared|exclusive_process",
    "j_exclusive": "yes|no",
    "mps": "(no|yes|per_socket|per_gpu)(,shared)?(,nocvd)?",
    "aff": "yes|no",
    "block": "yes|no",
    "gpack": "yes|no",
    "gvendor": "amd|nvidia",
    "gmodel": r"\w+(-\w+)?",
    "gmem": r"\d+[MGT]?",
    "gtile": r"\d+|'!'",
    "glink": "yes",
    "mig": r"\d+(/\d+)?",
}
SECTION_KEYS = {
    "span": {"hosts": "1", "ptile": r"\d+", "gtile": r"\d+"},
    "rusage": {
        "mem": r"[\d.]+(/(host|task))?",
        "ngpus_physical": r"[\d.]+",
        "gmodel": r"[\w#]+",
        "gmem": r"\d+[MG]?",
        "tmp": r"\d+",
    },
}
ACTIVE = ("RUN", "SSUSP", "USUSP", "UNKWN")


class Rejected(Exception):
    pass


class Full(Rejected):
    pass


@contextlib.contextmanager
def queue(folder=None):
    path = Path(folder or os.environ["LSF_ENVDIR"], "queue.json")
    with path.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        text = path.read_text()
        state = json.loads(text)
        yield state
        if (changed := json.dumps(state)) != text:
            # A command may be killed at any moment, as when a run ends during a poll.
            (draft := path.with_suffix(".new")).write_text(changed)
            draft.replace(path)


def pairs(text, grammar, complaint):
    found = {}
    for key, _, value in (item.partition("=") for item in text.split(":")):
        if key in found or key not in grammar or not re.fullmatch(grammar[key], value):
            raise Rejected(complaint)
        found[key] = value
    return found


def sections(requirements):
    text = " ".join(requirements)
    found = re.findall(r"(\w+)\[([^]]*)\]", text)
    if re.sub(r"\w+\[[^]]*\]", "", text).strip() or any(n not in ("select", *SECTION_KEYS) for n, _ in found):
        raise Rejected("Bad resource requirement syntax")
    if len(dict(found)) < len(found):
        raise Rejected('Error near "select" : duplicate section')
    parsed = {n: pairs(body, SECTION_KEYS[n], f"Error in {n} section") for n, body in found if n != "select"}
    return (
        parsed.get("span", {}),
        parsed.get("rusage", {}),
        re.findall(r"hname!='(\w+)'", dict(found).get("select", "")),
    )


def submit(options, command):
    """Checks a submission as bsub's options, queues it and returns its id."""
    span, usage, excluded = sections(options.get("-R", []))
    gpu = pairs(options["-gpu"], GPU_KEYS, "Invalid GPU requirement") if "-gpu" in options else {}
    if gpu and "ngpus_physical" in usage:
        raise Rejected("Invalid GPU requirement")
    if any(not re.fullmatch(r"\d+", options.get(option, "1")) for option in ("-n", "-M")):
        raise Rejected("Bad argument")
    if not re.fullmatch(r"(\d+:)?\d+", options.get("-W", "1")):
        raise Rejected("Bad RUNLIMIT specification")
    if "[" in options.get("-J", ""):
        raise Rejected("Bad job name")
    slots = int(options.get("-n", 1))
    # Without a span the slots may scatter, and the stand-in makes sure that they do.
    per_host = slots if "hosts" in span else int(span.get("ptile", 1))
    count, _, scope = gpu.get("num", usage.get("ngpus_physical", "1" if gpu else "0")).partition("/")
    with queue() as state:
        site = state["site"]
        per_task = per_host if site["per_task"] else 1
        memory, _, counted = usage.get("mem", "0").partition("/")
        if counted and not site["knows_scopes"]:
            raise Rejected("Bad resource requirement syntax")
        name = options.get("-q", os.environ.get("LSB_DEFAULTQUEUE", "normal")).split()[0]
        # Under cgroups, a limit counts for each task on the host unless -hl says otherwise.
        times = per_host if "memory" in site["conf"] and "-hl" not in options else 1
        limit_unit = site["unit_mb"] if "LSF_UNIT_FOR_LIMITS" in site["conf"] else 1 / 1024
        job = {
            "id": str(101 + len(state["jobs"])),
            "options": options,
            "command": command,
            "cwd": os.getcwd(),
            "hosts": -(-slots // per_host),
            "slots": per_host,
            "gpus": round(float(count) * {"task": per_host, "host": 1, "": per_task}[scope]),
            "mem": float(memory) * site["unit_mb"] * {"task": per_host, "host": 1, "": per_task}[counted],
            "mem_limit": round(int(options["-M"]) * limit_unit * times)
            if "-M" in options
            else site["default_mem_limit"],
            "gpu_mode": gpu.get("mode", site["gpu_mode"]),
            "excluded": excluded + [host for host in site["hosts"] if host not in hosts_of(name, site)],
            "stat": "PEND",
            "reason": "New job is waiting for scheduling;",
        }
        _check_site(job, gpu, state)
        state["jobs"][job["id"]] = job
        state["environments"][job["id"]] = dict(os.environ)
    return job["id"]


def hosts_of(queue_name, site):
    words = site["queue_hosts"].get(queue_name, "all").split()
    named = {word: members(word.strip("~/"), site) for word in words}
    return {host for word in words if word[0] != "~" for host in named[word]}.difference(
        *(named[word] for word in words if word[0] == "~")
    )


def members(name, site):
    return site["hosts"] if name == "all" else site["groups"].get(name, [name])


def use(quota, jobs):
    key = {"SLOTS": "slots", "ngpus_physical": "gpus", "MEM": "mem"}.get(quota)
    return sum(job["hosts"] * (job[key] or 0) if key else 1 for job in jobs)


def _check_site(job, gpu, state):
    site, options = state["site"], job["options"]
    if any(name not in site["queues"] for name in options.get("-q", "normal").split()):
        raise Rejected("No such queue")
    if "-w" in options and options["-w"] not in [f"ended({job_id})" for job_id in state["jobs"]]:
        raise Rejected("Dependency condition invalid or never satisfied")
    if site["needs_project"] and "-P" not in options:
        raise Rejected("A project is required. Request aborted by esub")
    if site["strict_esub"]:
        numbers = [re.findall(rf"mem{sign}(\d+)(?:]|\)| |:)", options["-R"][0]) for sign in ">="]
        if numbers != [[options.get("-M")]] * 2:
            raise Rejected("Give one size in -M, select and rusage. Request aborted by esub")
    if sum(other["stat"] == "PEND" for other in state["jobs"].values()) >= (site["max_pending"] or sys.maxsize):
        raise Full("User <you>: Pending job threshold reached")
    if job["slots"] > (site["slots"] or site["cpus"]) or job["hosts"] > len(site["hosts"]):
        raise Rejected("Too many tasks requested")
    if job["gpus"] > site["gpus"]:
        raise Rejected("GPU num not valid in gpu requirement")
    if gpu.get("gmodel", site["model"]) != site["model"]:
        raise Rejected("Invalid model in gpu requirement")
    if int(options.get("-W", 0)) > site["run_limit"]:
        raise Rejected("RUNLIMIT: Cannot exceed queue's hard limit(s)")


def kill(job, reason="TERM_OWNER: job killed by owner"):
    if job["stat"] == "PEND":
        job.update(stat="EXIT", reason=reason)
    else:
        job.setdefault("kill", reason)


def from_starter(site, environ):
    printed = subprocess.check_output([site["starter"]], env=environ, text=True) if site["starter"] else ""
    return dict(re.findall(r"^export (\w+)=(.*)$", printed, re.MULTILINE))
