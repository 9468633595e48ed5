"""The run's record. docs/architecture.md describes the format, which later releases must read."""

import time
from pathlib import Path
from typing import Any

from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.protocol import mailbox
from snakemake_gpu_executor.protocol.mailbox import Record

FORMAT = 1


class Journal:
    """Collects events and writes them in batches."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._unwritten: list[Record] = []

    def add(self, event: str, **fields: Any) -> None:
        self._unwritten.append({"event": event, "time": round(time.time(), 3), **fields})

    def flush(self) -> None:
        if self._unwritten:
            mailbox.append(self._path, *self._unwritten)
            self._unwritten.clear()


def read(path: Path) -> list[Record]:
    """Every whole record. A last line torn by a crash is left out."""
    records = mailbox.Reader(path).read()
    if records and records[0].get("format", 0) > FORMAT:
        raise GpuError(
            f"{path} has format {records[0]['format']}, and this release reads formats up to {FORMAT}. "
            "Upgrade snakemake-executor-plugin-gpu."
        )
    return records
