"""Answers one request through pythonlsf. See `schedulers.bindings`."""

import getpass
import json
import sys
from pathlib import Path
from typing import Any

# Bits combine, as in DONE with PDONE, so the first match in this order counts.
_STATES = ("EXIT", "DONE", "UNKWN", "SSUSP", "USUSP", "RUN")
_REASONS = {
    1: "PREEMPT", 5: "RUNLIMIT", 8: "FORCE_OWNER", 9: "FORCE_ADMIN", 12: "CPULIMIT", 14: "OWNER", 15: "ADMIN",
    16: "MEMLIMIT", 17: "EXTERNAL_SIGNAL", 19: "ZOMBIE", 25: "CWD_NOTEXIST",
}  # fmt: skip
_NO_JOB, _JOB_FINISHED, _LIBRARY_FAILED, _TIMED_OUT = 1, 4, 53, 63
_EXCLUSIVE = "3"
_MAIN_REASON = 1  # higher levels add those of hosts that the job could never get


def answer(request: dict[str, Any]) -> dict[str, Any]:
    try:
        from pythonlsf import lsf
    except ImportError as error:
        return {"unusable": f"pythonlsf cannot be imported ({error}). Ask your site for its build of it."}
    if lsf.lsb_init("snakemake-gpu") != 0:
        problem = f"lsb_init failed: {lsf.get_lsb_sysmsg()}."
        return {"unusable": problem} if request["verb"] == "check" else {"error": f"Cannot connect: {problem}"}
    if request["verb"] == "check":
        return {}
    if request["verb"] == "submit":
        return _submit(lsf, request["job"])
    rows = _jobs(lsf)
    if rows is None:
        return {"error": lsf.get_lsb_sysmsg()}
    rows = [row for row in rows if row[0] in request["ids"] or row[3] in request["names"]]
    for job_id, *_ in rows if request["verb"] == "cancel" else ():
        if lsf.lsb_signaljob(int(job_id), 9) < 0 and lsf.get_lsb_errno() not in (_NO_JOB, _JOB_FINISHED):
            return {"error": lsf.get_lsb_sysmsg()}
    reasons = _pending_reasons(lsf) if request["verb"] == "status" and any(row[1] == "PEND" for row in rows) else {}
    return {"rows": [(job_id, state, reason or reasons.get(job_id, ""), name) for job_id, state, reason, name in rows]}


def _pending_reasons(lsf: Any) -> dict[str, str]:
    """Only the extended listing has them, and older builds lack that."""
    if not hasattr(lsf, "lsb_pendreason_ex"):
        return {}
    query, reasons = lsf.jobInfoReq(), {}
    query.jobId, query.options, query.reasonLevel = 0, lsf.ALL_JOB, _MAIN_REASON
    query.userName, query.sourceClusterName = getpass.getuser(), lsf.ls_getclustername()
    listing = lsf.lsb_openjobinfo_req(query)
    if listing is None or listing.jobInfoHead is None:
        return {}
    more = lsf.new_intp()
    while (job := lsf.lsb_readjobinfo_cond(more, listing)) is not None:
        if job.status & lsf.JOB_STAT_PEND:
            reasons[str(job.jobId)] = lsf.lsb_pendreason_ex(_MAIN_REASON, job, listing.jobInfoHead, job.clusterId) or ""
    lsf.lsb_closejobinfo()
    return reasons


def _submit(lsf: Any, job: dict[str, Any]) -> dict[str, Any]:
    request = lsf.submit()
    request.command = job["command"]
    request.numProcessors = request.maxNumProcessors = job["slots"]
    request.options, request.options3, request.options4 = 0, lsf.SUB3_NOT_RERUNNABLE, 0
    request.options2 = request.beginTime = request.termTime = 0
    for field, flag, key in (
        ("jobName", lsf.SUB_JOB_NAME, "name"),
        ("outFile", lsf.SUB_OUT_FILE, "log"),
        ("resReq", lsf.SUB_RES_REQ, "requirement"),
        ("queue", lsf.SUB_QUEUE, "queue"),
        ("projectName", lsf.SUB_PROJECT_NAME, "project"),
    ):
        if job[key]:
            setattr(request, field, job[key])
            request.options |= flag
    limits = [lsf.DEFAULT_RLIMIT] * lsf.LSF_RLIM_NLIMITS
    if job["minutes"]:
        limits[lsf.LSF_RLIMIT_RUN] = 60 * job["minutes"]
    request.rLimits = limits
    if job["gpus"]:
        if not hasattr(lsf, "SUB4_GPU_REQ"):
            return {"unusable": "this pythonlsf has no GPU requests. Try --gpu-lsf-syntax rusage."}
        values = {lsf.JDATA_EXT_GPU_NUM: str(job["gpus"]), lsf.JDATA_EXT_GPU_MODE: _EXCLUSIVE}
        extension = lsf.submit_ext()
        extension.num = len(values)
        extension.keys, extension.values = lsf.new_intArray(len(values)), lsf.new_stringArray(len(values))
        for index, (name, value) in enumerate(values.items()):
            lsf.intArray_setitem(extension.keys, index, name)
            lsf.stringArray_setitem(extension.values, index, value)
        request.submitExt = extension
        request.options4 |= lsf.SUB4_GPU_REQ
        request.options2 |= lsf.SUB2_MODIFY_PEND_JOB  # every GPU submission known to work sets it
    job_id = lsf.lsb_submit(request, lsf.submitReply())
    if job_id > 0:
        return {"id": job_id}
    is_unsure = lsf.get_lsb_errno() in (_LIBRARY_FAILED, _TIMED_OUT)
    return {"error": f"{lsf.get_lsb_sysmsg()}. {'Timeout' if is_unsure else 'Job not submitted'}."}


def _jobs(lsf: Any) -> list[tuple[str, str, str, str]] | None:
    """All this user's jobs, or None if LSF does not answer."""
    count = lsf.lsb_openjobinfo(0, None, None, None, None, lsf.ALL_JOB)
    if count < 0:
        return [] if lsf.get_lsb_errno() == _NO_JOB else None
    rows = []
    try:
        for _ in range(count):
            job = lsf.lsb_readjobinfo(None)
            if job is None:
                return None  # from half a list, the missing jobs would seem gone
            state = next((name for name in _STATES if job.status & getattr(lsf, f"JOB_STAT_{name}")), "PEND")
            reason = f"TERM_{_REASONS[job.exitInfo]}" if state == "EXIT" and job.exitInfo in _REASONS else ""
            rows.append((str(job.jobId), state, reason, job.submit.jobName))
    finally:
        lsf.lsb_closejobinfo()
    return rows


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(answer(json.load(sys.stdin))))
