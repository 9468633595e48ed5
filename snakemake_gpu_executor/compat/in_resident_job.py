"""What the Snakemake of a resident job does differently: how it starts a script, and what `benchmark:` measures."""

import contextlib
import importlib
import operator
import os
import sys
from typing import Any

import psutil

from snakemake_gpu_executor.resident.command import CLIENT, identity
from snakemake_gpu_executor.resident.folder import VARIABLE, Folder


def preload_for_scripts() -> None:
    """Import what Snakemake needs only for a `script:`, which would take a third of a trivial job's time."""
    with contextlib.suppress(ImportError):
        importlib.import_module("nbformat")


def run_scripts_resident() -> None:
    """Have Snakemake start a client of the resident process for a Python script, with the Python that it has chosen."""
    from snakemake.script import PythonScript

    execute = PythonScript._execute_cmd
    get_preamble = PythonScript.get_preamble

    def get_preamble_without_imports(script: Any) -> Any:
        # Snakemake imports these only to see whether a parameter is one of their tables, which then none can be.
        hidden: dict[str, Any] = dict.fromkeys({"pandas", "polars", "numpy"} - sys.modules.keys())
        sys.modules.update(hidden)
        try:
            return get_preamble(script)
        finally:
            for name in hidden:
                del sys.modules[name]

    def execute_through_client(script: Any, command: str, **options: Any) -> Any:
        if options.get("is_python_script"):
            command = command.replace("{py_exec}", "{py_exec} {client:q} {identity}")
            options |= {"client": CLIENT, "identity": identity(str(script.path), script.source)}
        return execute(script, command, **options)

    PythonScript._execute_cmd = execute_through_client
    PythonScript.get_preamble = get_preamble_without_imports


def benchmark_resident_process() -> None:
    """Have `benchmark:` count the resident process as a child of the rule's command, from the command's start on."""
    from snakemake.benchmark import BenchmarkTimer

    set_up = BenchmarkTimer.__init__

    def set_up_with_resident(timer: Any, *arguments: Any, **options: Any) -> None:
        set_up(timer, *arguments, **options)
        timer.main = _CommandWithResident(timer.main.pid)

    BenchmarkTimer.__init__ = set_up_with_resident


class _CommandWithResident(psutil.Process):
    def __init__(self, pid: int) -> None:
        super().__init__(pid)
        self._folder = Folder(os.environ[VARIABLE])
        self._resident: Any = None
        with contextlib.suppress(psutil.Error):
            if status := self._folder.status():
                self._resident = _CountedFromNow(status.pid)

    def children(self, recursive: bool = False) -> list[psutil.Process]:
        found = super().children(recursive)
        with contextlib.suppress(psutil.Error):
            if status := self._folder.status():
                if not self._resident or self._resident.pid != status.pid:
                    self._resident = psutil.Process(status.pid)
                found += [self._resident, *self._resident.children(recursive)]
        return found


class _CountedFromNow:
    """A `psutil.Process` without the CPU time and I/O of its earlier jobs."""

    def __init__(self, pid: int) -> None:
        self._process = psutil.Process(pid)
        self._earlier_times = self._process.cpu_times()
        self._earlier_io = self._process.io_counters()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._process, name)

    def cpu_times(self) -> Any:
        return _difference(self._process.cpu_times(), self._earlier_times)

    def io_counters(self) -> Any:
        return _difference(self._process.io_counters(), self._earlier_io)


def _difference(counts: Any, earlier: Any) -> Any:
    return type(counts)(*map(operator.sub, counts, earlier))
