"""Submission, status and cancelling through a C binding, which runs in a process of its own.

A binding may hold the GIL, print, block for minutes or call exit(), so it is
never imported here. Each call starts a back end's `binding` module, which reads
one request as JSON on its input. The module writes its reply to the file that
its argument names, since the library may print to its output.

    Request's "verb"   Further keys     Reply
    check              version          {}
    submit             job              {"id": ...}
    status, cancel     ids, names       {"rows": [...]}, a list of strings for each job

A reply may instead have "error", with the scheduler's message, or "unusable",
with the reason why the binding can never work here.
"""

import json
import os
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.scheduling import Refusal
from snakemake_gpu_executor.schedulers.commands import Unavailable
from snakemake_gpu_executor.schedulers.scheduler import JobRef, Scheduler, Submission, SubmitError


class ThroughBinding(Scheduler):
    """What the clients for `--gpu-client api` have in common."""

    # The name of the module that answers requests.
    binding: str
    # Says what the scheduler's message about a failed submission means.
    classify: Callable[[str], Refusal]

    def checked(self) -> Self:
        """Return this client, or raise if its binding cannot be used here."""
        self._call({"verb": "check", "version": self.version()}, os.environ)
        return self

    def submit_job(self, job: Mapping[str, object], submission: Submission) -> str:
        """Submit `job`, whose keys the binding module defines, and return its id."""
        reply = self._call({"verb": "submit", "job": job}, submission.environment)
        if "error" in reply:
            raise SubmitError(self.classify(reply["error"]))
        return str(reply["id"])

    def about(self, verb: str, jobs: Sequence[JobRef]) -> list[list[str]]:
        """Apply "status" or "cancel" to the jobs, and return the rows of the reply."""
        request = {
            "verb": verb,
            "ids": [job.job_id for job in jobs],
            "names": [job.name for job in jobs],
        }
        reply = self._call(request, os.environ)
        if "error" in reply:
            raise Unavailable(reply["error"])
        return list(reply["rows"])

    def _call(self, request: Mapping[str, object], environ: Mapping[str, str]) -> dict[str, Any]:
        with tempfile.TemporaryDirectory() as folder:
            reply_file = Path(folder, "answer.json")
            argv = [sys.executable, "-m", self.binding, str(reply_file)]
            output = self.commands.run(argv, self.environment(environ), json.dumps(request))
            if not reply_file.exists():
                raise Unavailable(output.message)
            reply: dict[str, Any] = json.loads(reply_file.read_text())
        if "unusable" in reply:
            raise GpuError(f"--gpu-client api cannot be used: {reply['unusable']} Or use --gpu-client cli.")
        return reply
