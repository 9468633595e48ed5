"""Jobs' and agents' logs, which may be huge and hold any bytes."""

import os
from pathlib import Path


def tail(path: Path | str, most_bytes: int) -> str:
    with open(path, "rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - most_bytes))
        return file.read().decode(errors="replace")
