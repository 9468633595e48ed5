"""Answers one request through pythonlsf. `schedulers.bindings` describes requests and replies.

This program is started for every submission and every status query, so it
imports nothing but the standard library and pythonlsf. In its functions, `lsf`
is pythonlsf's module.
"""

import getpass
import json
import signal
import sys
from pathlib import Path
from typing import Any, NamedTuple

# A job's status bits combine, as in DONE with PDONE, so the first match in this order counts.
_STATES = ("EXIT", "DONE", "UNKWN", "SSUSP", "USUSP", "RUN")
# The values of a job's exitInfo, with the names that bjobs prints for them.
_EXIT_REASONS = {
    1: "TERM_PREEMPT",
    5: "TERM_RUNLIMIT",
    8: "TERM_FORCE_OWNER",
    9: "TERM_FORCE_ADMIN",
    12: "TERM_CPULIMIT",
    14: "TERM_OWNER",
    15: "TERM_ADMIN",
    16: "TERM_MEMLIMIT",
    17: "TERM_EXTERNAL_SIGNAL",
    19: "TERM_ZOMBIE",
    25: "TERM_CWD_NOTEXIST",
}
# The values of LSF's error number that are told apart.
_NO_JOB = 1
_JOB_FINISHED = 4
_LIBRARY_FAILED = 53
_TIMED_OUT = 63
# The value of JDATA_EXT_GPU_MODE that grants exclusive GPUs.
_EXCLUSIVE_MODE = "3"
# The level of a job's main pending reason. Higher levels add the reasons of
# hosts that the job could never get.
_MAIN_REASON = 1


class _JobRow(NamedTuple):
    job_id: str
    state: str
    reason: str
    name: str


def answer(request: dict[str, Any]) -> dict[str, Any]:
    """Carry out a request, and return the reply."""
    try:
        from pythonlsf import lsf
    except ImportError as error:
        return {"unusable": f"pythonlsf cannot be imported ({error}). Ask your site for its build of it."}
    verb = request["verb"]
    if lsf.lsb_init("snakemake-gpu") != 0:
        problem = f"lsb_init failed: {lsf.get_lsb_sysmsg()}."
        if verb == "check":
            return {"unusable": problem}
        # `states.UNREACHABLE` matches this wording.
        return {"error": f"Cannot connect: {problem}"}
    if verb == "check":
        return {}
    if verb == "submit":
        return _submit(lsf, request["job"])

    all_rows = _list_jobs(lsf)
    if all_rows is None:
        return {"error": lsf.get_lsb_sysmsg()}
    rows = [row for row in all_rows if row.job_id in request["ids"] or row.name in request["names"]]
    if verb == "cancel":
        return _cancel(lsf, rows)
    return _status(lsf, rows)


def _list_jobs(lsf: Any) -> list[_JobRow] | None:
    """Return all this user's jobs, or None if LSF does not answer."""
    count = lsf.lsb_openjobinfo(0, None, None, None, None, lsf.ALL_JOB)
    if count < 0:
        return [] if lsf.get_lsb_errno() == _NO_JOB else None
    rows = []
    try:
        for _ in range(count):
            job = lsf.lsb_readjobinfo(None)
            if job is None:
                # From half a list, the missing jobs would seem gone.
                return None
            state = _state_of(lsf, job)
            reason = _EXIT_REASONS.get(job.exitInfo, "") if state == "EXIT" else ""
            rows.append(_JobRow(str(job.jobId), state, reason, job.submit.jobName))
    finally:
        lsf.lsb_closejobinfo()
    return rows


def _state_of(lsf: Any, job: Any) -> str:
    for state in _STATES:
        if job.status & getattr(lsf, f"JOB_STAT_{state}"):
            return state
    return "PEND"


def _cancel(lsf: Any, rows: list[_JobRow]) -> dict[str, Any]:
    for row in rows:
        has_failed = lsf.lsb_signaljob(int(row.job_id), int(signal.SIGKILL)) < 0
        if has_failed and lsf.get_lsb_errno() not in (_NO_JOB, _JOB_FINISHED):
            return {"error": lsf.get_lsb_sysmsg()}
    return {"rows": rows}


def _status(lsf: Any, rows: list[_JobRow]) -> dict[str, Any]:
    if not any(row.state == "PEND" for row in rows):
        return {"rows": rows}
    pending_reasons = _pending_reasons(lsf)
    explained = []
    for row in rows:
        reason = row.reason or pending_reasons.get(row.job_id, "")
        explained.append(row._replace(reason=reason))
    return {"rows": explained}


def _pending_reasons(lsf: Any) -> dict[str, str]:
    """Return why each of this user's pending jobs waits, by its id."""
    # Only the extended listing has the reasons, and older builds lack that.
    if not hasattr(lsf, "lsb_pendreason_ex"):
        return {}
    query = lsf.jobInfoReq()
    query.jobId = 0
    query.options = lsf.ALL_JOB
    query.reasonLevel = _MAIN_REASON
    query.userName = getpass.getuser()
    query.sourceClusterName = lsf.ls_getclustername()
    listing = lsf.lsb_openjobinfo_req(query)
    if listing is None or listing.jobInfoHead is None:
        return {}

    reasons = {}
    remaining = lsf.new_intp()
    while (job := lsf.lsb_readjobinfo_cond(remaining, listing)) is not None:
        if job.status & lsf.JOB_STAT_PEND:
            reason = lsf.lsb_pendreason_ex(_MAIN_REASON, job, listing.jobInfoHead, job.clusterId)
            reasons[str(job.jobId)] = reason or ""
    lsf.lsb_closejobinfo()
    return reasons


def _submit(lsf: Any, job: dict[str, Any]) -> dict[str, Any]:
    """Submit `job`, which has the fields of an `LsfRequest`, a "command" and a count of "gpus"."""
    request = _build_request(lsf, job)
    if job["gpus"]:
        if not hasattr(lsf, "SUB4_GPU_REQ"):
            return {"unusable": "this pythonlsf has no GPU requests. Try --gpu-lsf-syntax rusage."}
        _add_gpus(lsf, request, job["gpus"])
    job_id = lsf.lsb_submit(request, lsf.submitReply())
    if job_id > 0:
        return {"id": job_id}
    # `states.refusal` tells from the ending whether the job may exist after all.
    is_unsure = lsf.get_lsb_errno() in (_LIBRARY_FAILED, _TIMED_OUT)
    ending = "Timeout" if is_unsure else "Job not submitted"
    return {"error": f"{lsf.get_lsb_sysmsg()}. {ending}."}


def _build_request(lsf: Any, job: dict[str, Any]) -> Any:
    """Return LSF's `submit` structure for the job, without its GPUs."""
    request = lsf.submit()
    request.command = job["command"]
    request.numProcessors = job["slots"]
    request.maxNumProcessors = job["slots"]
    request.options = 0
    request.options2 = 0
    request.options3 = lsf.SUB3_NOT_RERUNNABLE
    request.options4 = 0
    request.beginTime = 0
    request.termTime = 0

    # Each of these fields counts only if its flag is set.
    optional_fields = (
        ("jobName", lsf.SUB_JOB_NAME, job["name"]),
        ("outFile", lsf.SUB_OUT_FILE, job["log"]),
        ("resReq", lsf.SUB_RES_REQ, job["requirement"]),
        ("queue", lsf.SUB_QUEUE, job["queue"]),
        ("projectName", lsf.SUB_PROJECT_NAME, job["project"]),
    )
    for field, flag, value in optional_fields:
        if value:
            setattr(request, field, value)
            request.options |= flag

    # Reading rLimits gives a copy, so the whole list is assigned at once.
    limits = [lsf.DEFAULT_RLIMIT] * lsf.LSF_RLIM_NLIMITS
    if job["minutes"]:
        limits[lsf.LSF_RLIMIT_RUN] = 60 * job["minutes"]
    request.rLimits = limits
    return request


def _add_gpus(lsf: Any, request: Any, count: int) -> None:
    """Ask for exclusive GPUs, which go into the request as C arrays of keys and values."""
    values = {
        lsf.JDATA_EXT_GPU_NUM: str(count),
        lsf.JDATA_EXT_GPU_MODE: _EXCLUSIVE_MODE,
    }
    extension = lsf.submit_ext()
    extension.num = len(values)
    extension.keys = lsf.new_intArray(len(values))
    extension.values = lsf.new_stringArray(len(values))
    for index, (key, value) in enumerate(values.items()):
        lsf.intArray_setitem(extension.keys, index, key)
        lsf.stringArray_setitem(extension.values, index, value)
    request.submitExt = extension
    request.options4 |= lsf.SUB4_GPU_REQ
    # This is a flag of bmod's, but every GPU submission that is known to work sets it.
    request.options2 |= lsf.SUB2_MODIFY_PEND_JOB


if __name__ == "__main__":
    reply = answer(json.load(sys.stdin))
    Path(sys.argv[1]).write_text(json.dumps(reply))
