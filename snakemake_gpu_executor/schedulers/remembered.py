"""The spellings that sites have accepted, for all the user's workflows. docs/formats.md describes the file."""

import contextlib
import os
import time

import msgspec
import platformdirs

FORMAT = 1
# A site that has become more lenient refuses nothing, so only asking anew finds that out.
LASTS = 7 * 86400.0
SEARCH_LASTS = 30.0  # one that found nothing, while the refusal is retried


class Entry(msgspec.Struct):
    spelling: dict[str, str]
    time: float


class Stored(msgspec.Struct):
    format: int
    sites: msgspec.Raw = msgspec.Raw(b"{}")  # read only once the format is known


class Remembered:
    """It is only a help, so a file that cannot be read or written is no error."""

    def __init__(self) -> None:
        self._path = platformdirs.user_cache_path("snakemake-gpu") / "spellings.json"

    def of(self, site: str) -> dict[str, str]:
        entry = (self._read() or {}).get(site)
        return entry.spelling if entry else {}

    def keep(self, site: str, spelling: dict[str, str]) -> None:
        if (entries := self._read()) is not None:
            sites = msgspec.Raw(msgspec.json.encode(entries | {site: Entry(spelling, time.time())}))
            with contextlib.suppress(OSError):
                self._path.parent.mkdir(parents=True, exist_ok=True)
                draft = self._path.with_suffix(f".{os.getpid()}")
                draft.write_bytes(msgspec.json.encode(Stored(FORMAT, sites)))
                draft.replace(self._path)

    def _read(self) -> dict[str, Entry] | None:
        """None if the file is a later release's."""
        try:
            stored = msgspec.json.decode(self._path.read_bytes(), type=Stored)
            if stored.format > FORMAT:
                return None
            entries = msgspec.json.decode(stored.sites, type=dict[str, Entry])
        except (OSError, msgspec.MsgspecError):
            return {}
        return {site: entry for site, entry in entries.items() if time.time() < entry.time + LASTS}
