"""Allocations through pythonlsf, for the requests that it is known to express."""

from dataclasses import asdict

from snakemake_gpu_executor.model.scheduling import Refusal, Trouble
from snakemake_gpu_executor.schedulers.bindings import ThroughBinding
from snakemake_gpu_executor.schedulers.lsf import cli, request, states
from snakemake_gpu_executor.schedulers.scheduler import Submission, SubmitError


class LsfApi(ThroughBinding, cli.LsfCli):
    binding = "snakemake_gpu_executor.schedulers.lsf.binding"
    interpret = staticmethod(states.status)
    classify = staticmethod(states.refusal)

    def describe(self, submission: Submission) -> dict[str, object]:
        job = request.describe(submission, self.conventions)
        # Mode 3 grants exclusive GPUs, presumably as exclusive_process. No other value is documented.
        certain = {"num": job.gpu.get("num"), "j_exclusive": "yes", "mode": "exclusive_process"}
        doubtful = [f"the GPU option {key}={value}" for key, value in job.gpu.items() if certain.get(key) != value]
        doubtful += [f"lsf_extra ({' '.join(job.extra)})"] * bool(job.extra)
        doubtful += ["a memory limit (--gpu-lsf-mem-limit)"] * bool(job.mem_limit)
        doubtful += ["a reservation"] * bool(job.reservation)
        doubtful += ["GPUs for each host, where LSF reserves for each task"] * bool(
            job.gpu and self.conventions.reserves_per_task
        )
        if doubtful:
            words = f"pythonlsf cannot express {doubtful[0]} with certainty. Use --gpu-client cli."
            raise SubmitError(Refusal(Trouble.WRONG_OPTIONS, words))
        gpus = submission.spec.size.gpus if job.gpu else 0
        return asdict(job) | {"gpus": gpus, "command": self.job_command(submission)}
