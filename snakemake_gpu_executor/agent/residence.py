"""A supervisor's hold on a resident process, which `resident/` runs. The supervisor stays for as long as that does."""

import os
import secrets
import signal
import tempfile
from collections.abc import Callable, Mapping

import psutil

from snakemake_gpu_executor.agent import processes
from snakemake_gpu_executor.agent.scratch import JobScratch
from snakemake_gpu_executor.agent.usage import ResidentUsage
from snakemake_gpu_executor.model.results import ProcessUse
from snakemake_gpu_executor.protocol.messages import RunJob
from snakemake_gpu_executor.resident.folder import VARIABLE, Folder, Job
from snakemake_gpu_executor.schedulers import job_ids

NOT_USED = "it ran no Python program through `script:` or `snakemake-gpu resident`, or has a Python older than 3.7"


class Residence:
    def __init__(self) -> None:
        self.scratch = JobScratch(secrets.choice(job_ids.NUMBERS))
        self.scratch.hold()
        self._folder = Folder(self.scratch.shortened(self.scratch.folder_in(tempfile.gettempdir())))
        self.usage = ResidentUsage(self.process)
        self._before_job: psutil.Process | None = None

    def process(self) -> psutil.Process | None:
        """Return the resident process, unless there is none or it has ended."""
        status = self._folder.status()
        if not status or self._folder.exit_code(status.pid) is not None:
            return None
        try:
            process = psutil.Process(status.pid)
            return process if process.status() != psutil.STATUS_ZOMBIE else None
        except psutil.Error:
            return None

    def idle_process(self) -> psutil.Process | None:
        status = self._folder.status()
        return self.process() if status and status.is_idle else None

    def add_variable(self, environ: dict[str, str]) -> None:
        environ[VARIABLE] = self._folder.path

    def begin_job(self, job: RunJob, environ: Mapping[str, str]) -> None:
        """Tell the process of the job. Call this once the job has all its variables."""
        self._before_job = self.process()
        self._folder.set_why_cold(None)
        self._folder.set_job(
            Job(
                id=job.id,
                supervisor=os.getpid(),
                files=[*job.command.outputs, *job.command.logs],
                plugin_variables=[name for name, value in environ.items() if value != os.environ.get(name)],
            )
        )
        self.usage.begin_job()

    def note_exits(self, codes: Mapping[int, int]) -> None:
        """Tell the client how the resident process has ended, if it is among these children."""
        status = self._folder.status() if codes else None
        if status and status.pid in codes:
            self._folder.set_exit_code(status.pid, codes[status.pid])

    def use(self) -> ProcessUse:
        """Return whether the latest job has had the process of an earlier one."""
        status = self._folder.status()
        is_warm = status and self._before_job and status.pid == self._before_job.pid
        return ProcessUse.WARM if is_warm else ProcessUse.COLD

    def explain(self, rule: str, warn: Callable[[str], None]) -> None:
        """Tell the user if a job that has succeeded could not use or leave a process."""
        why = self._folder.why_cold() if self._folder.status() else NOT_USED
        if why:
            warn(f"Rule {rule} loads its program anew and does not reuse a resident process, since {why}.")

    def end_process(self) -> None:
        """Kill an idle process. It gets no TERM, on which a module's handler could write for a job that is over."""
        if process := self.idle_process():
            processes.send_signal([process], signal.SIGKILL)
        processes.end_all(processes.descendants)
        processes.reap()

    def close(self) -> None:
        self.end_process()
        self.scratch.remove()
