"""Messages between two processes on one pipe each way, or on a socket."""

import os
from typing import Generic, TypeVar

from snakemake_gpu_executor.protocol import jsonl

Outgoing = TypeVar("Outgoing")
Incoming = TypeVar("Incoming")


class Channel(Generic[Outgoing, Incoming]):
    """Two ends that both waited to write would wait for ever. So a parent's end never waits: it keeps what does not
    fit, and calls `flush` when there is room."""

    def __init__(self, read_end: int, write_end: int, incoming: object, is_parent: bool) -> None:
        self.read_end, self.write_end = read_end, write_end
        self.closed = False
        self.unsent = b""
        self._incoming, self._unfinished = incoming, b""
        os.set_blocking(write_end, not is_parent)

    def send(self, message: Outgoing) -> None:
        self.unsent += b"\n" + jsonl.encode(message)  # the newline ends whatever a site's prolog printed
        self.flush()

    def flush(self) -> None:
        try:
            while self.unsent:
                self.unsent = self.unsent[os.write(self.write_end, self.unsent) :]
        except BlockingIOError:
            pass
        except ConnectionError:  # the reader's death is noticed where it matters
            self.unsent = b""

    def receive(self) -> list[Incoming]:
        """Call this when `read_end` is ready."""
        try:
            data = os.read(self.read_end, 1 << 16)
        except ConnectionError:
            data = b""
        self.closed = not data
        *lines, self._unfinished = (self._unfinished + data).split(b"\n")
        return [jsonl.decode(line, self._incoming, "A step") for line in lines if line.startswith(b'{"type":')]
