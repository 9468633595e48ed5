from pathlib import Path

from snakemake_gpu_executor.journal.events import Event
from snakemake_gpu_executor.protocol import mailbox


class Journal:
    """Collects events and writes them in batches."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._unwritten: list[Event] = []

    def add(self, event: Event) -> None:
        self._unwritten.append(event)

    def flush(self) -> None:
        if self._unwritten:
            mailbox.append(self._path, *self._unwritten)
            self._unwritten.clear()
