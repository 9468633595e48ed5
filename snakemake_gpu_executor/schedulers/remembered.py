"""spellings.json: the spellings that sites have accepted, for all the user's workflows.

See docs/contributing/formats.md.
"""

import contextlib
import time

import msgspec
import platformdirs

from snakemake_gpu_executor.protocol import versioned

FORMAT = 1

# How many seconds a spelling is remembered. A site that has become more lenient refuses nothing, so only asking anew
# finds that out.
SPELLING_LIFETIME = 7 * 86400.0

# For how many seconds a search that found no spelling is not repeated, while the refused submission is retried.
SEARCH_INTERVAL = 30.0


class SiteSpelling(msgspec.Struct):
    spelling: dict[str, str]
    time: float  # When the spelling was found, in Unix seconds.


class SpellingsFile(msgspec.Struct):
    sites: dict[str, SiteSpelling] = msgspec.field(default_factory=dict)


class Remembered:
    """Reads and writes the file. The file only saves a search, so failing to read or write it is no error."""

    def __init__(self) -> None:
        self._path = platformdirs.user_cache_path("snakemake-gpu") / "spellings.json"

    def of(self, site: str) -> dict[str, str]:
        """Return the site's spelling, which is empty if none is remembered."""
        sites = self._read() or {}
        return sites[site].spelling if site in sites else {}

    def keep(self, site: str, spelling: dict[str, str]) -> None:
        """Remember the site's spelling, unless the file is a later release's."""
        sites = self._read()
        if sites is None:
            return
        sites[site] = SiteSpelling(spelling, time.time())
        with contextlib.suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            versioned.write_stored(self._path, SpellingsFile(sites), FORMAT)

    def _read(self) -> dict[str, SiteSpelling] | None:
        """Return the entries that have not expired. None means that the file is a later release's."""
        try:
            stored = versioned.read_stored(self._path, SpellingsFile, FORMAT)
        except versioned.LaterFormat:
            return None
        except (OSError, versioned.DamagedFile):
            return {}
        now = time.time()
        return {site: entry for site, entry in stored.sites.items() if now < entry.time + SPELLING_LIFETIME}
