"""The one owner of scheduler subprocesses: none blocks for ever, and all can be ended at once."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from snakemake_gpu_executor.model.errors import GpuError

TIMEOUT = 60.0


class Unavailable(GpuError):
    """The scheduler gave no usable answer. It may later."""


class Output(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def words(self) -> str:
        return " ".join((self.err.strip() or self.out).split())[-1000:] or f"exit code {self.code}"

    def checked(self) -> str:
        if self.code:
            raise Unavailable(self.words)
        return self.out


class Commands:
    def __init__(self) -> None:
        self.timeout = TIMEOUT
        self._live: set[subprocess.Popen[str]] = set()

    def run(self, argv: Sequence[str], env: Mapping[str, str] | None = None, stdin: str = "") -> Output:
        pipe = subprocess.PIPE
        try:
            # In a session of its own, Ctrl-C cannot end a submission before we have its job id.
            process = subprocess.Popen(
                argv, stdin=pipe, stdout=pipe, stderr=pipe, env=env, errors="replace", start_new_session=True
            )
        except FileNotFoundError:
            raise GpuError(f"{argv[0]} is not on the PATH. Load the scheduler, or set --gpu-backend.") from None
        except OSError as error:
            raise Unavailable(f"{argv[0]} could not be started: {error}") from None
        self._live.add(process)
        try:
            out, err = process.communicate(stdin, self.timeout)
        except BaseException as error:
            _kill(process)
            if not isinstance(error, subprocess.TimeoutExpired):
                raise
            # Reading on could wait for ever, for a daemon that the command left with its pipes.
            out, err = ((said or b"").decode(errors="replace") for said in (error.stdout, error.stderr))
            with process:
                words = Output(1, out, err).words
            raise Unavailable(f"{argv[0]} gave no answer in {self.timeout:.0f} s ({words})") from None
        finally:
            self._live.discard(process)
        if process.returncode < 0:
            raise Unavailable(f"{argv[0]} was killed by signal {-process.returncode}")
        return Output(process.returncode, out, err)

    def abort(self) -> None:
        for process in list(self._live):
            _kill(process)


def _kill(process: "subprocess.Popen[str]") -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
