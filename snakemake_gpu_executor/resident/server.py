"""The resident process's loop, which takes a request, runs its program, and gets ready for the next."""

from __future__ import annotations

import array
import fcntl
import importlib
import json
import os
import re
import signal
import socket
import sys
from typing import NoReturn

from snakemake_gpu_executor.resident import program
from snakemake_gpu_executor.resident.ending import Ending, OpenFiles
from snakemake_gpu_executor.resident.folder import ACCEPTED, DECLINED, DONE, Folder, Job, Request, Status
from snakemake_gpu_executor.resident.imports import Imports
from snakemake_gpu_executor.resident.settings import Settings

# Seconds between an idle process's looks at whether its supervisor is still there.
SUPERVISOR_POLL_INTERVAL = 1.0
# Linux passes at most so many open files in one message.
MAX_DESCRIPTORS = 253
# The process's own descriptors begin here, above those that a shell hands to a command.
FIRST_OWN_DESCRIPTOR = 100

# The loader, Python itself and compiled libraries read these variables once, where `imports` cannot see it.
_READ_AT_START = re.compile(
    r"PATH|TZ|LANG|.*_THREADS|.*_VISIBLE_DEVICES|PYTHON.*"
    r"|(LC|LD|CONDA|MALLOC|OMP|KMP|MKL|CUDA|CUBLAS|CUDNN|NVIDIA|NCCL|HIP|HSA|XLA|TF|PYTORCH|TORCH)_.*"
)

# Snakemake's `shadow:` gives each job such a folder, in which a relative path still means the same file.
_SHADOW = re.compile(r"^.*/shadow/tmp\w+")


class Server:
    def __init__(self, folder: Folder, listener: socket.socket) -> None:
        self._folder = folder
        self._listener = _moved_up(listener)
        self._pid = os.getpid()
        self._supervisor = folder.job().supervisor
        self._search_path = list(sys.path)
        self._settings = Settings()
        self._imports = Imports(self._settings)
        self._ending = Ending(self._imports)
        self._latest: tuple[Job, Request] | None = None

    def serve(self) -> NoReturn:
        """Run programs until one fails, leaves something unfinished, or needs another process."""
        while True:
            with self._accept() as connection:
                request, files = _receive(connection)
                job = self._folder.job()
                why_not = self._why_unsuitable(job, request)
                if not why_not:
                    self._run(job, request, files, connection)
                elif self._latest and self._latest[0].id == job.id:
                    program.let_go_of(files)
                    connection.sendall(DECLINED)
                else:
                    self._folder.set_why_cold(why_not)
                    os._exit(0)  # Exit handlers could still write for a job that is over.

    def _accept(self) -> socket.socket:
        self._listener.settimeout(SUPERVISOR_POLL_INTERVAL)
        while os.path.exists(f"/proc/{self._supervisor}"):
            try:
                connection, _ = self._listener.accept()
            except socket.timeout:
                continue
            return _moved_up(connection)
        os._exit(0)

    def _why_unsuitable(self, job: Job, request: Request) -> str | None:
        """Return why a new process might give this job another result, or None."""
        if not self._latest:
            return None
        _, latest = self._latest
        if request.identity != latest.identity:
            return "its jobs run different programs, or its script has changed"
        if set(request.descriptors).difference(program.STANDARD_DESCRIPTORS).intersection(program.open_descriptors()):
            return "its command redirects a file descriptor that the resident process has in use"
        directories = {_SHADOW.sub("", one.directory) for one in (request, latest)}
        if len(directories) > 1 and self._imports.has_own_modules:
            return "its jobs run in different directories, where its modules may have read different files"
        for name in sorted({*request.variables, *latest.variables}):
            is_read_once = _READ_AT_START.fullmatch(name) or self._imports.depend_on(name, job.plugin_variables)
            if is_read_once and request.variables.get(name) != latest.variables.get(name):
                return f"${name} differs between its jobs, and is read only when a process starts"
        changed = self._imports.changed_file()
        return f"{changed} has changed" if changed else None

    def _run(self, job: Job, request: Request, files: list[int], connection: socket.socket) -> None:
        self._latest = (job, request)
        self._folder.set_status(Status(self._pid, is_idle=False))
        for file, descriptor in zip(files, request.descriptors):
            os.dup2(file, descriptor)
            os.close(file)
        handed_over = {descriptor: os.fstat(descriptor) for descriptor in request.descriptors}
        os.chdir(request.directory)
        os.umask(request.umask)
        program.set_up(request.program, self._search_path)
        self._settings.begin_job(request.variables)
        importlib.invalidate_caches()  # An earlier rule may have built modules since.
        _die_with_client(connection, True)
        connection.sendall(ACCEPTED)

        try:
            self._run_program(request)
            self._finish([request.directory, *job.files], handed_over)
        except BaseException:
            self._ending.leave_to_exit()
            self._listener.close()
            # The connection stays open through Python's exit, so that the process still dies with its client.
            connection.detach()
            raise

        program.let_go_of(request.descriptors)
        self._folder.set_status(Status(self._pid, is_idle=True))
        _die_with_client(connection, False)
        connection.sendall(DONE)

    def _run_program(self, request: Request) -> None:
        try:
            program.run(request.program)
        except SystemExit as ending:
            if ending.code not in (None, 0):
                raise
        if os.getpid() != self._pid:  # The program has forked, and this is the child.
            sys.exit(0)

    def _finish(self, job_paths: list[str], handed_over: OpenFiles) -> None:
        """Get ready for the next job, or else exit."""
        stale = self._imports.check_after_program()
        if stale:
            self._folder.set_why_cold(stale)
            sys.exit(f"snakemake-gpu: This result may differ from that of a new process, since {stale}.")
        why_not_kept = (
            self._imports.tied_to_job
            or self._settings.tied_to_job
            or self._ending.wait_for_work()
            or self._ending.clean_up(self._settings, job_paths, handed_over)
        )
        if why_not_kept:
            self._folder.set_why_cold(why_not_kept)
            sys.exit(0)


def _receive(connection: socket.socket) -> tuple[Request, list[int]]:
    """Return a client's request, and a descriptor for each of its open files."""
    received = array.array("i")
    _, parts, _, _ = connection.recvmsg(1, socket.CMSG_SPACE(MAX_DESCRIPTORS * received.itemsize))
    for _, _, data in parts:
        received.frombytes(data)
    with connection.makefile("rb") as stream:
        request = Request(*json.loads(stream.readline()))
    lowest = max(FIRST_OWN_DESCRIPTOR, max(request.descriptors) + 1)
    files = [fcntl.fcntl(file, fcntl.F_DUPFD_CLOEXEC, lowest) for file in received]
    for file in received:
        os.close(file)
    return request, files


def _moved_up(low: socket.socket) -> socket.socket:
    with low:
        return socket.socket(fileno=fcntl.fcntl(low, fcntl.F_DUPFD_CLOEXEC, FIRST_OWN_DESCRIPTOR))


def _die_with_client(connection: socket.socket, is_on: bool) -> None:
    """Have the kernel kill this process when the client's end closes, which works even while C code runs."""
    fcntl.fcntl(connection, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(connection, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(connection, fcntl.F_SETFL, os.O_ASYNC if is_on else 0)
