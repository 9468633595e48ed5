"""The private folder on the node through which a supervisor, its jobs' clients and the resident process meet."""

from __future__ import annotations

import json
import os
from typing import Any, NamedTuple

# This variable names the folder. Only a job that may use a resident process has it.
VARIABLE = "SNAKEMAKE_GPU_RESIDENT"

# The resident process answers a request with one of the first two, or else exits. The third follows a success.
ACCEPTED = b"a"
DECLINED = b"d"
DONE = b"."


class Job(NamedTuple):
    """What the supervisor tells the resident process of the job that runs now."""

    id: str
    supervisor: int  # This is its process id.
    files: list[str]  # These are the job's outputs and logs.
    plugin_variables: list[str]  # The plugin has set these, such as the job's id.


class Request(NamedTuple):
    """What a client sends, together with its open files."""

    identity: str
    program: list[str]  # These are the words that would follow `python`.
    variables: dict[str, str]
    directory: str
    umask: int
    descriptors: list[int]  # The open files have these numbers in the client.


class Status(NamedTuple):
    """What the resident process says of itself."""

    pid: int
    is_idle: bool


class Folder:
    def __init__(self, path: str) -> None:
        self.path = path
        self.socket = os.path.join(path, "socket")
        self.lock = os.path.join(path, "lock")  # A client holds this for as long as it uses the process.

    def job(self) -> Job:
        return Job(*self._read("job"))

    def set_job(self, job: Job) -> None:
        self._write("job", job)

    def status(self) -> Status | None:
        fields = self._read("status")
        return Status(*fields) if fields else None

    def set_status(self, status: Status | None) -> None:
        self._write("status", status)

    def exit_code(self, pid: int) -> int | None:
        """Return how a resident process has ended, or None if it has not. Only its parent can find that out."""
        ended = self._read("exit")
        return int(ended[1]) if ended and ended[0] == pid else None

    def set_exit_code(self, pid: int, code: int) -> None:
        self._write("exit", [pid, code])

    def why_cold(self) -> str | None:
        """Return why a process could not be used or kept, in words for the user."""
        why: str | None = self._read("why-cold")
        return why

    def set_why_cold(self, why: str | None) -> None:
        self._write("why-cold", why)

    def _read(self, name: str) -> Any:
        try:
            with open(os.path.join(self.path, name)) as file:
                return json.load(file)
        except FileNotFoundError:
            return None

    def _write(self, name: str, value: object) -> None:
        path = os.path.join(self.path, name)
        new_path = f"{path}.{os.getpid()}"
        with open(new_path, "w") as file:
            json.dump(value, file)
        os.replace(new_path, path)
