"""Allocations through pythonlsf, for the requests that it is known to express."""

from collections.abc import Sequence
from dataclasses import asdict

from snakemake_gpu_executor.model.scheduling import Refusal, Status, SubmitFailure
from snakemake_gpu_executor.schedulers.bindings import ThroughBinding
from snakemake_gpu_executor.schedulers.lsf import cli, states
from snakemake_gpu_executor.schedulers.lsf.request import LsfRequest
from snakemake_gpu_executor.schedulers.scheduler import JobRef, Submission, SubmitError, statuses


class LsfApi(ThroughBinding, cli.LsfCli):
    binding = "snakemake_gpu_executor.schedulers.lsf.binding"
    classify = staticmethod(states.refusal)

    def send(self, submission: Submission, job: LsfRequest) -> str:
        # Mode 3 grants exclusive GPUs, presumably as exclusive_process. No other value is documented.
        certain = {"num": job.gpu.get("num"), "j_exclusive": "yes", "mode": "exclusive_process"}
        asked = (pair for pair in job.gpu.items() if pair != ("mode", "shared"))
        doubtful = [f"the GPU option {key}={value}" for key, value in asked if certain.get(key) != value]
        doubtful += [f"lsf_extra ({' '.join(job.extra)})"] * bool(job.extra)
        doubtful += ["a reservation"] * bool(job.reservation)
        if doubtful:
            words = f"pythonlsf cannot express {doubtful[0]} with certainty. Use --gpu-client cli."
            raise SubmitError(Refusal(SubmitFailure.WRONG_OPTIONS, words))
        if self._needs_bsub(job):
            return super().send(submission, job)
        gpus = submission.spec.size.gpus if job.gpu else 0
        return self.submit_job(asdict(job) | {"gpus": gpus, "command": self.job_command(submission)}, submission)

    def _needs_bsub(self, job: LsfRequest) -> str | None:
        """For what the site or the plugin adds, which the user could not leave out."""
        if job.gpu.get("mode") == "shared":
            return "GPUs in shared mode"
        if job.gpu and self.conventions.reserves_per_task:
            return "GPUs for each host, where LSF reserves for each task"
        return "a memory limit" if job.mem_limit else None

    def accepted(self, submission: Submission) -> list[str]:
        what = self._needs_bsub(self.request(submission))
        note = f"pythonlsf cannot express {what} with certainty, so such allocations are submitted with bsub."
        return super().accepted(submission) + [note] * bool(what)

    def status(self, jobs: Sequence[JobRef]) -> dict[str, Status]:
        return statuses(jobs, self.about("status", jobs), states.status)

    def cancel(self, jobs: Sequence[JobRef]) -> None:
        self.about("cancel", jobs)
