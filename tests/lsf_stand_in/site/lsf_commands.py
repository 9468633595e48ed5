"""The stand-in's commands, with the outputs and the traps that LSF's reference describes."""

import getpass
import json
import math
import os
import subprocess
import sys
import time

import lsf_state

BSUB_VALUES = (
    "-J",
    "-o",
    "-oo",
    "-e",
    "-n",
    "-R",
    "-gpu",
    "-W",
    "-M",
    "-q",
    "-P",
    "-G",
    "-U",
    "-cwd",
    "-app",
    "-u",
    "-w",
)


def fail(text, code=255):
    print(text, file=sys.stderr)
    sys.exit(code)


def bsub(words, state):
    options = {}
    while words and words[0].startswith("-"):
        option = words.pop(0)
        if option == "-R":
            options.setdefault("-R", []).append(words.pop(0))
        elif option in (*BSUB_VALUES, "-rn", "-r", "-x", "-hl", "-N", "-B"):
            options[option] = words.pop(0) if option in BSUB_VALUES else True
        else:
            fail(f"bsub: illegal option -- {option[1:]}\nJob not submitted.")
    try:
        job_id = lsf_state.submit(options, " ".join(words) or sys.stdin.read())
    except lsf_state.Rejected as reason:
        if isinstance(reason, lsf_state.Full) and os.environ.get("LSB_NTRIES") != "1":
            print(f"{reason}. Retrying in 60 seconds...", file=sys.stderr, flush=True)
            time.sleep(600)
        fail(f"{reason}. Job not submitted.", state["site"]["rejection_code"])
    print("***Site notice 2026: job <checks> passed")
    if not state["site"]["silent_bsub"]:
        print(f"Job <{job_id}> is submitted to default queue <normal>.")


def bjobs(words, state):
    words = [word for word in words if word != "-a"]
    if words[0] != "-o" or words[2] != "-json":
        fail("bjobs: illegal option")
    known = {job_id: job for job_id, job in state["jobs"].items() if not job.get("forgotten")}
    records = []
    for job_id in words[3:] or known:
        job = known.get(job_id)
        if job is None:
            records.append({"JOBID": job_id, "ERROR": f"Job <{job_id}> is not found"})
            continue
        limit = int(job["options"].get("-W", 0)) // job.get("cpu_factor", 1)
        left = limit - math.ceil((time.time() - job.get("began", time.time())) / 60)
        fields = {
            "time_left": "{}:{} L".format(*divmod(left, 60)) if job["stat"] == "RUN" and left >= 0 else "",
            "jobid": job_id,
            "stat": job["stat"],
            "job_name": job["options"].get("-J", ""),
            "exit_reason": job["reason"] if job["stat"] == "EXIT" else "",
            "pend_reason": job["reason"] if job["stat"] == "PEND" else "",
            "gpu_alloc": ";".join(f"{host}:{','.join(ids)}" for host, ids in job.get("held", {}).items()),
        }
        records.append({name.upper(): fields[name] for name in words[1].split()})
    print("LSF is processing your request. Please wait ...")
    print(json.dumps({"COMMAND": "bjobs", "JOBS": len(records), "RECORDS": records}, indent=2))
    sys.exit(255 if len(records) > 1 and any("ERROR" in record for record in records) else 0)


def bmod(words, _):
    if len(words) != 2 or words[0] != "-wn":
        fail("bmod: illegal option")
    with lsf_state.queue() as state:
        job = state["jobs"].get(words[1])
        if not job or job["stat"] != "PEND":
            fail(f"Job <{words[1]}>: Job has already started")
        job["options"].pop("-w", None)
    print(f"Parameters of job <{words[1]}> are being changed")


def bkill(words, _):
    with lsf_state.queue() as state:
        named = [i for i, job in state["jobs"].items() if job["options"].get("-J") == words[-1]]
        ids = named if words[0] == "-J" else words
        assert "0" not in ids, "bkill 0 would kill all the user's jobs"
        alive = [i for i in ids if state["jobs"].get(i, {}).get("stat") in ("PEND", *lsf_state.ACTIVE)]
        for job_id in alive:
            lsf_state.kill(state["jobs"][job_id])
            print(f"Job <{job_id}> is being terminated")
    if not ids or alive != ids:
        fail("Job has already finished")


def blaunch(words, state):
    flags, hosts = [], None
    while words[0].startswith("-"):
        if (flag := words.pop(0)) == "-z":
            hosts = words.pop(0).split()
        else:
            flags.append(flag)
    job, hosts = state["jobs"].get(os.environ.get("LSB_JOBID")), hosts or [words.pop(0)]
    if not job or set(hosts) - set(job["held"]) or set(flags) - {"-n", "-no-shell"}:
        fail("blaunch: bad option, or host not allocated to the job")
    sys.exit(max(run_task(host, words, flags, job, state) for host in hosts))


def run_task(host, command, flags, job, state):
    environ = os.environ | {"STAND_IN_HOST": host}
    environ |= lsf_state.from_starter(state["site"], environ)
    if state["site"]["blaunch_sets_devices"]:
        environ["CUDA_VISIBLE_DEVICES"] = ",".join(job["held"][host])
    argv = command if "-no-shell" in flags else ["sh", "-c", " ".join(command)]
    code = subprocess.run(argv, env=environ, stdin=subprocess.DEVNULL if "-n" in flags else None).returncode
    # The harshest reading of the manual: unless told otherwise, a task that fails takes the job with it.
    is_tolerated = code < 0 and os.environ.get("LSB_DJOB_RTASK_GONE_ACTION") == "IGNORE_TASKCRASH"
    if code and not is_tolerated:
        with lsf_state.queue() as current:
            lsf_state.kill(current["jobs"][job["id"]], "TERM_UNKNOWN: a remote task crashed")
    return 1 if code else 0


def lshosts(words, state):
    site = state["site"]
    width = None if "-w" in words else 11
    if words[0] == "-gpu":
        print("HOST_NAME   gpu_id       gpu_model   gpu_driver   gpu_factor      numa_id")
        for host in site["hosts"]:
            for index in range(site["gpus"]):
                print(f"{'' if index else host[:width]:11} {index:6} {site['model'][:15]:15}   535.54   8.0   0")
    else:
        print("HOST_NAME  type    model  cpuf ncpus maxmem maxswp server RESOURCES")
        print("client     UNKNOWN UNKNOWN 1.0     -      -      -     No ()")
        for host in site["hosts"]:
            print(f"{host[:width]}      X86_64  Intel  12.5    {site['cpus']}  62.5G     4G    Yes (mg)")


def bqueues(words, state):
    for name in words[1:] or state["site"]["queues"]:
        if name not in state["site"]["queues"]:
            fail(f"{name}: No such queue")
        print(f"QUEUE: {name}\n  -- For GPU jobs.{'  This is the default queue.' * (name == 'normal')}\n")
        print(f"PRIO NICE STATUS      MAX JL/U\n {state['site']['priorities'].get(name, 30)} 0 Open:Active - -\n")
        if limit := state["site"]["default_mem_limit"]:
            print(f"DEFAULT LIMITS:\n MEMLIMIT\n    {limit} M\n")
        print(f"MAXIMUM LIMITS:\n RUNLIMIT\n {state['site']['run_limit']}.0 min\n")
        print(f"USERS: all\nHOSTS:  {state['site']['queue_hosts'].get(name, 'all')}\n")


def bhosts(words, state):
    site = state["site"]
    if "-gpu" in words:
        held = [
            gpu for job in state["jobs"].values() if job["stat"] == "RUN" for ids in job["held"].values() for gpu in ids
        ]
        print("HOST_NAME  GPU_ID  MODEL  MUSED  MRSV  NJOBS  RUN  SUSP  RSV")
        for number, host in enumerate(site["hosts"]):
            for index in range(site["gpus"]):
                jobs = held.count(f"GPU-{number}{index}")
                print(f"{'' if index else host:20} {index} {site['model']}  0M  0M  {jobs}  {jobs}  0  0")
        return
    hosts = [host for word in [w for w in words if w[0] != "-"] or ["all"] for host in lsf_state.members(word, site)]
    condensed = {host: group for group, members in site["groups"].items() for host in members if "-X" not in words}
    print("HOST_NAME  STATUS  JL/U  MAX  NJOBS  RUN  SSUSP  USUSP  RSV")
    for name in dict.fromkeys(condensed.get(host, host) for host in hosts):
        print(f"{name}      ok      -     {site['slots'] or site['cpus']}   0      0    0      0      0")


def blimits(words, state):
    site, jobs = state["site"], [job for job in state["jobs"].values() if job["stat"] in lsf_state.ACTIVE]
    if not site["shows_quotas"]:
        fail("User permission denied")
    if not site["quotas"] or not (jobs or "-a" in words):
        print("No resource usage found.")
        return
    cells = {name: f"{lsf_state.use(name, jobs)}/{most}" for name, most in site["quotas"].items()}
    for title, columns in (("INTERNAL", ["SLOTS", "MEM", "TMP", "SWP", "JOBS"]), ("EXTERNAL", ["ngpus_physical"])):
        print(f"{title} RESOURCE LIMITS:\n\n    NAME   USERS   QUEUES   HOSTS   PROJECTS   {'   '.join(columns)}")
        print(
            f" each_user   {getpass.getuser()}   -   -   -   {'   '.join(cells.get(name, '-') for name in columns)}\n"
        )


def lsid(*_):
    print("IBM Spectrum LSF stand-in 10.1\nMy cluster name is test")


COMMANDS = {
    command.__name__: command
    for command in (bsub, bjobs, bkill, bmod, blaunch, lshosts, bqueues, bhosts, blimits, lsid)
}

if __name__ == "__main__":
    name, *arguments = sys.argv[1:]
    tries = 0
    while True:
        with lsf_state.queue() as snapshot:
            snapshot["calls"].append(name)
        if not snapshot["site"]["down"] or name == "blaunch":
            break
        print("LSF is down. Please wait ...", file=sys.stderr)
        if (tries := tries + 1) >= int(os.environ.get("LSB_NTRIES", sys.maxsize)):
            sys.exit(255)
        time.sleep(0.2)
    if name in ("lshosts", "bqueues", "bhosts", "blimits") and not snapshot["site"]["describes_itself"]:
        fail("User permission denied")
    COMMANDS[name](arguments, snapshot)
