"""Submission, status and cancelling through a C binding, which runs in a process of its own.

A binding may hold the GIL, print, block for minutes or call exit(), so it is never imported here.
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
    binding: str  # a module that reads a request on its input and writes the answer to the file it is given
    classify: Callable[[str], Refusal]

    def checked(self) -> Self:
        self._call({"verb": "check", "version": self.version()}, os.environ)
        return self

    def submit_job(self, job: Mapping[str, object], submission: Submission) -> str:
        reply = self._call({"verb": "submit", "job": job}, submission.environment)
        if "error" in reply:
            raise SubmitError(self.classify(reply["error"]))
        return str(reply["id"])

    def about(self, verb: str, jobs: Sequence[JobRef]) -> list[list[str]]:
        request = {"verb": verb, "ids": [job.job_id for job in jobs], "names": [job.name for job in jobs]}
        reply = self._call(request, os.environ)
        if "error" in reply:
            raise Unavailable(reply["error"])
        return list(reply["rows"])

    def _call(self, request: Mapping[str, object], environ: Mapping[str, str]) -> dict[str, Any]:
        with tempfile.TemporaryDirectory() as folder:
            answer = Path(folder, "answer.json")
            argv = [sys.executable, "-m", self.binding, str(answer)]
            output = self.commands.run(argv, self.environment(environ), json.dumps(request))
            if not answer.exists():
                raise Unavailable(output.words)
            reply: dict[str, Any] = json.loads(answer.read_text())
        if "unusable" in reply:
            raise GpuError(f"--gpu-client api cannot be used: {reply['unusable']} Or use --gpu-client cli.")
        return reply
