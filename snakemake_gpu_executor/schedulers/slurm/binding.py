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
        ours = [
            job
            for job in pyslurm.Jobs.load().values()
            if job.user_id == os.getuid() and (str(job.id) in request["ids"] or job.name in request["names"])
        ]
        if request["verb"] == "cancel":
            for job in ours:
                job.cancel()
        return {"rows": [(str(job.id), job.state, job.state_reason or "", job.name) for job in ours]}
    except (pyslurm.RPCError, ValueError, TypeError) as error:
        return {"error": str(error)}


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
