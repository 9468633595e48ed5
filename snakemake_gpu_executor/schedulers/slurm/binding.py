"""Answers one request through pyslurm. See `schedulers.bindings`."""

import json
import os
import re
import sys
from pathlib import Path
from typing import Any


def answer(request: dict[str, Any]) -> dict[str, Any]:
    try:
        import pyslurm
    except ImportError as error:
        return {"unusable": f"pyslurm cannot be imported ({error}). Install the one made for your Slurm."}
    if request["verb"] == "check":
        return _check(pyslurm, request["version"])
    try:
        if request["verb"] == "submit":
            return {"id": pyslurm.JobSubmitDescription(environment=dict(os.environ), **request["job"]).submit()}
        loaded = (_load(pyslurm, int(job_id)) for job_id in request["ids"])
        ours = [job for job in loaded if job and job.user_id == os.getuid()]
        if request["verb"] == "cancel":
            for job in ours:
                job.cancel()
        rows = ((job.id, job.state, job.state_reason, job.account, job.qos, job.name) for job in ours)
        return {"rows": [[str(cell or "") for cell in row] for row in rows]}
    except (pyslurm.RPCError, ValueError, TypeError) as error:
        return {"error": str(error)}


def _load(pyslurm: Any, job_id: int) -> Any:
    try:
        return pyslurm.Job.load(job_id)
    except pyslurm.RPCError as error:
        if "Invalid job id" in str(error):
            return None
        raise


def _check(pyslurm: Any, slurm_version: str) -> dict[str, Any]:
    def release(version: str) -> list[int]:
        return [int(number) for number in re.findall(r"\d+", version)[:2]]

    if not hasattr(pyslurm, "JobSubmitDescription"):
        return {"unusable": f"pyslurm {pyslurm.__version__} is too old. Install 23.02 or later."}
    if release(pyslurm.__version__) != release(slurm_version):
        return {"unusable": f"pyslurm {pyslurm.__version__} does not match {slurm_version}. Install one that does."}
    return {}


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(answer(json.load(sys.stdin))))
