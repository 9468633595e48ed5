"""A stand-in for the part of pythonlsf that is documented, with its quirks. Unknown fields are refused."""

import getpass
import os
from types import SimpleNamespace

import lsf_state

SUB_JOB_NAME, SUB_QUEUE, SUB_OUT_FILE, SUB_RES_REQ, SUB_PROJECT_NAME = 0x1, 0x2, 0x10, 0x40000, 0x2000000
SUB2_MODIFY_PEND_JOB, SUB3_NOT_RERUNNABLE = 0x1000, 0x100
SUB4_GPU_REQ, JDATA_EXT_GPU_NUM, JDATA_EXT_GPU_MODE = 0x7000, 7001, 7002  # the real values are not public
LSF_RLIM_NLIMITS, LSF_RLIMIT_RUN, DEFAULT_RLIMIT, ALL_JOB = 12, 9, -1, 1
JOB_STAT_PEND, JOB_STAT_RUN, JOB_STAT_SSUSP, JOB_STAT_USUSP = 0x1, 0x4, 0x8, 0x10
JOB_STAT_EXIT, JOB_STAT_DONE, JOB_STAT_PDONE, JOB_STAT_UNKWN = 0x20, 0x40, 0x80, 0x10000
_TERMS = {"TERM_PREEMPT": 1, "TERM_RUNLIMIT": 5, "TERM_OWNER": 14, "TERM_MEMLIMIT": 16}
_FLAGGED = {
    "-J": ("jobName", SUB_JOB_NAME),
    "-q": ("queue", SUB_QUEUE),
    "-o": ("outFile", SUB_OUT_FILE),
    "-R": ("resReq", SUB_RES_REQ),
    "-P": ("projectName", SUB_PROJECT_NAME),
}
_library = {"ready": False, "errno": 0, "message": "", "open": []}


class submit:
    __slots__ = (
        *("_limits", "beginTime", "command", "jobName", "maxNumProcessors", "numProcessors", "options", "options2"),
        *("options3", "options4", "outFile", "projectName", "queue", "resReq", "submitExt", "termTime"),
    )
    # Reading gives a copy, so changing one element has no effect.
    rLimits = property(lambda self: list(self._limits), lambda self, limits: setattr(self, "_limits", list(limits)))


class submit_ext:
    __slots__ = ("keys", "num", "values")


class submitReply:
    queue = "normal"


class _JobInfo:
    submit = submit()


def new_intArray(size):
    return [None] * size


def intArray_setitem(array, index, value):
    array[index] = value


def stringArray_setitem(array, index, value):
    assert isinstance(value, str)
    array[index] = value


new_stringArray = new_intArray


def _failed(errno, message):
    _library.update(errno=errno, message=message)
    return -1


def get_lsb_errno():
    return _library["errno"]


def get_lsb_sysmsg():
    return _library["message"]


def lsb_init(_name):
    with lsf_state.queue() as state:
        _library["ready"] = not state["site"]["down"]
    return 0 if _library["ready"] else _failed(53, "Failed in an LSF library call")


def lsb_submit(request, _reply):
    assert _library["ready"] and request.beginTime == request.termTime == 0
    assert len(request.rLimits) == LSF_RLIM_NLIMITS and request.numProcessors == request.maxNumProcessors
    options = {option: getattr(request, field) for option, (field, flag) in _FLAGGED.items() if request.options & flag}
    options |= {"-n": str(request.numProcessors), "-R": [options["-R"]], "api": True}
    if request.rLimits[LSF_RLIMIT_RUN] != DEFAULT_RLIMIT:
        options["-W"] = str(request.rLimits[LSF_RLIMIT_RUN] // 60)
    if request.options3 & SUB3_NOT_RERUNNABLE:
        options["-rn"] = True
    if request.options4 & SUB4_GPU_REQ:
        values = dict(zip(request.submitExt.keys, request.submitExt.values, strict=True))
        assert request.submitExt.num == 2 and values[JDATA_EXT_GPU_MODE] == "3"
        options["-gpu"] = f"num={values[JDATA_EXT_GPU_NUM]}:mode=exclusive_process"
    try:
        job_id = lsf_state.submit(options, request.command)
    except lsf_state.Rejected as reason:
        return _failed(120, str(reason))
    os.write(1, f"Job <{job_id}> is submitted to default queue <normal>.\n".encode())
    return int(job_id)


def lsb_openjobinfo(job_id, _name, _user, _queue, _host, options):
    assert _library["ready"] and options == ALL_JOB
    with lsf_state.queue() as state:
        jobs = [job for job in state["jobs"].values() if not job.get("forgotten") and job_id in (0, int(job["id"]))]
    _library["open"] = jobs
    return len(jobs) or _failed(1, "No matching job found")


def lsb_readjobinfo(_more):
    """Every call returns the same object, changed."""
    job = _library["open"].pop(0)
    _JobInfo.jobId, _JobInfo.submit.jobName = int(job["id"]), job["options"].get("-J", "")
    _JobInfo.status = globals()[f"JOB_STAT_{job['stat']}"] | (JOB_STAT_PDONE if job["stat"] == "DONE" else 0)
    _JobInfo.exitInfo = _TERMS.get(job["reason"].partition(":")[0], 0)
    _JobInfo.clusterId, _JobInfo.opaque = 0, job["reason"]
    return _JobInfo


class jobInfoReq:
    __slots__ = ("jobId", "options", "reasonLevel", "sourceClusterName", "userName")


def ls_getclustername():
    return "test"


def new_intp():
    return [0]


def lsb_openjobinfo_req(query):
    assert query.userName == getpass.getuser() and query.sourceClusterName == "test"
    count = lsb_openjobinfo(query.jobId, None, None, None, None, query.options)
    return SimpleNamespace(jobInfoHead=SimpleNamespace(numJobs=count)) if count > 0 else None


def lsb_readjobinfo_cond(more, _listing):
    return lsb_readjobinfo(more) if _library["open"] else None


def lsb_pendreason_ex(level, job, head, cluster):
    assert level in range(4) and head.numJobs and cluster == job.clusterId
    return f" {job.opaque};\n"


def lsb_closejobinfo():
    _library["open"] = []


def lsb_signaljob(job_id, number):
    assert _library["ready"] and job_id and number == 9
    with lsf_state.queue() as state:
        job = state["jobs"][str(job_id)]
        if job["stat"] in ("DONE", "EXIT"):
            return _failed(4, "Job has already finished")
        lsf_state.kill(job)
    return 0
