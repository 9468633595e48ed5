"""Starts Snakemake from a process that has done its imports, which would take a third of the suite's time."""

import gc
import importlib
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile

_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(
    [
        __name__,
        "snakemake.api",
        "snakemake.cli",
        "snakemake.report.html_reporter",
        "snakemake.storage",
        "smart_open",
        "snakemake_gpu_executor.cli.resume",
    ]
)


class ForkedSnakemake:
    """A forked Snakemake, with as much of the interface of `subprocess.Popen` as the tests use."""

    def __init__(self, arguments, directory, environment, log, module="snakemake.cli"):
        umask = os.umask(0)  # Reading the umask takes setting it.
        os.umask(umask)
        self._process = _SERVER.Process(target=_run, args=(arguments, directory, dict(environment), log, umask, module))
        self._process.start()
        self.pid = self._process.pid

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired("snakemake", timeout)
        return self.returncode

    def send_signal(self, number):
        os.kill(self.pid, number)

    def kill(self):
        self._process.kill()


def _run(arguments, directory, environment, log, umask, module):
    """In the fork, set up what a new process would have inherited from the test, and call the module's `main`."""
    gc.freeze()
    os.setsid()
    os.umask(umask)
    os.chdir(directory)
    os.environ.clear()
    os.environ.update(environment)
    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    tempfile.tempdir = None
    sys.path[:0] = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
    sys.argv = ["snakemake", *arguments]
    sys.exit(importlib.import_module(module).main())
