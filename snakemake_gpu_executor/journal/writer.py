import threading
from pathlib import Path

from snakemake_gpu_executor.journal.events import Event
from snakemake_gpu_executor.protocol import mailbox


class Journal:
    """Collects events and writes them in batches, from any thread."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._unwritten: list[Event] = []
        self._lock = threading.Lock()

    def add(self, event: Event) -> None:
        with self._lock:
            self._unwritten.append(event)

    def flush(self) -> None:
        with self._lock:
            if self._unwritten:
                mailbox.append(self._path, *self._unwritten)
                self._unwritten.clear()
