"""The one owner of scheduler subprocesses: none blocks for ever, and all can be ended at once."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from snakemake_gpu_executor.model.errors import GpuError

# The seconds that a command may take. Some retry for ever while their scheduler is down.
TIMEOUT = 60.0
# The characters of a command's output that go into a message, counted from its end.
MAX_MESSAGE_LENGTH = 1000


class Unavailable(GpuError):
    """The scheduler gave no usable answer, but may give one later."""


class Output(NamedTuple):
    """A finished command's exit code, standard output and standard error."""

    code: int
    out: str
    err: str

    @property
    def message(self) -> str:
        """The command's message on one line: its errors, else its output, else its exit code."""
        text = self.err.strip() or self.out
        one_line = " ".join(text.split())
        return one_line[-MAX_MESSAGE_LENGTH:] or f"exit code {self.code}"

    def checked(self) -> str:
        """Return the standard output, or raise `Unavailable` if the command failed."""
        if self.code:
            raise Unavailable(self.message)
        return self.out


class Commands:
    """Runs commands, and keeps track of those that are running, for `abort`."""

    def __init__(self, timeout: float = TIMEOUT) -> None:
        self.timeout = timeout
        self._running: set[subprocess.Popen[str]] = set()

    def run(self, argv: Sequence[str], env: Mapping[str, str] | None = None, stdin: str = "") -> Output:
        """Run a command to its end. Raises `Unavailable` if it times out or is killed."""
        process = _start(argv, env)
        self._running.add(process)
        try:
            out, err = process.communicate(stdin, self.timeout)
        except subprocess.TimeoutExpired as expired:
            _kill(process)
            # Reading on could wait for ever, for a daemon that the command left
            # with its pipes. So they are only closed, by leaving this block.
            with process:
                partial = Output(1, _decode(expired.stdout), _decode(expired.stderr))
            raise Unavailable(f"{argv[0]} gave no answer in {self.timeout:.0f} s ({partial.message})") from None
        except BaseException:
            _kill(process)
            raise
        finally:
            self._running.discard(process)
        if process.returncode < 0:
            raise Unavailable(f"{argv[0]} was killed by signal {-process.returncode}")
        return Output(process.returncode, out, err)

    def abort(self) -> None:
        """Kill every running command, so that the threads that wait for them go on."""
        for process in list(self._running):
            _kill(process)


def _start(argv: Sequence[str], env: Mapping[str, str] | None) -> "subprocess.Popen[str]":
    try:
        return subprocess.Popen(
            argv,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=env,
            errors="replace",
            # Ctrl-C must not end a submission before we have its job id.
            start_new_session=True,
        )
    except FileNotFoundError:
        raise GpuError(f"{argv[0]} is not on the PATH. Load the scheduler, or set --gpu-backend.") from None
    except OSError as error:
        raise Unavailable(f"{argv[0]} could not be started: {error}") from None


def _decode(output: bytes | None) -> str:
    return (output or b"").decode(errors="replace")


def _kill(process: "subprocess.Popen[str]") -> None:
    """Kill a command and the processes that it has started."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
