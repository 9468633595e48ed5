"""What Snakemake's lock and metadata tell of other runs in the same directory.

Snakemake's lock is a list of paths with no owner, and unlocking removes every run's. So a run adds a path to its own
list that names the run, and removes only the list that has it.
"""

import contextlib
import importlib.metadata
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_MARK = re.compile(r"\.snakemake/gpu/[^/]+/lock")
_TIMES = ("starttime", "endtime")


class Lock:
    def __init__(self, workflow: Any, run: str) -> None:
        self._persistence = persistence = workflow.persistence
        self._mark = f".snakemake/gpu/{run}/lock"
        self._is_in_files = hasattr(persistence, "_lockdir")  # or else in a database

    def own(self) -> None:
        """Mark the lock that this process has just taken, and have Snakemake lift no other at its end."""
        if self._is_in_files:
            self._sign_files()
        else:
            self._sign_rows()
        self._persistence.unlock = lambda *_: self.lift()

    def _sign_files(self) -> None:
        ours = set(map(Path, self._persistence._lockfile.values()))
        for file, _, paths in self._files():
            # While software was deployed, another Snakemake may have removed our files, and a third reused the names.
            if file in ours and not any(map(_MARK.match, paths)):
                with file.open("a") as lines:
                    print(self._mark, file=lines)

    def _sign_rows(self) -> None:
        """A row has no neighbours, so each gets a marked twin. A path is in the table only once."""
        persistence, dag = self._persistence, self._persistence.dag
        rows = set(persistence._read_locks())
        twins = {path for _, path in rows if _MARK.match(path)}
        signed = {_MARK.sub("", twin, count=1) for twin in twins}
        ours = {(kind, path) for kind, path in rows if path not in twins and f"/{kind}/{path}" not in signed}
        if not (dag.untilrules or dag.untilfiles):  # With --until, the DAG has lost jobs since their paths were locked.
            inputs = {("input", str(path)) for path in persistence.all_inputfiles()}
            ours &= inputs | {("output", str(path)) for path in persistence.all_outputfiles()}
        persistence._write_locks("input", [self._twin(*row) for row in ours])

    def sign_in_advance(self) -> None:
        """Have the mark written with the lock that Snakemake takes next, so that no kill can come between them."""
        if self._is_in_files:
            for name in ("all_inputfiles", "all_outputfiles"):
                listed = getattr(self._persistence, name)
                setattr(self._persistence, name, lambda listed=listed: [self._mark, *listed()])

    def lift(self) -> None:
        if self._is_in_files:
            for path, _, paths in self._files():
                if self._mark in paths:
                    path.unlink(missing_ok=True)
            return
        from snakemake.persistence import db

        own = self._own_rows()
        with db.Session(self._persistence.engine) as session:
            for row in session.scalars(db.select(db.LockORM)).all():
                if row.namespace == self._persistence.namespace and (row.lock_type, row.file_path) in own:
                    session.delete(row)
            session.commit()

    def held_by_others(self) -> list[str]:
        """The paths that this process's Snakemake needs, and that another run has locked."""
        persistence = self._persistence
        if self._is_in_files:
            rows = {(kind, path) for _, kind, paths in self._files() if self._mark not in paths for path in paths}
        else:
            rows = set(persistence._read_locks()) - self._own_rows()
        outputs = set(map(str, persistence.all_outputfiles()))
        inputs = set(map(str, persistence.all_inputfiles()))
        return sorted({path for kind, path in rows if path in outputs or (kind == "output" and path in inputs)})

    def _files(self) -> Iterator[tuple[Path, str, list[str]]]:
        for kind in ("input", "output"):
            for path in Path(self._persistence._lockdir).glob(f"*.{kind}.lock"):
                with contextlib.suppress(FileNotFoundError):  # Its run has just ended.
                    yield path, kind, path.read_text().splitlines()

    def _twin(self, kind: str, path: str) -> str:
        return f"{self._mark}/{kind}/{path}"

    def _own_rows(self) -> set[tuple[str, str]]:
        rows = set(self._persistence._read_locks())
        twins = {path for _, path in rows if path.startswith(self._mark)}
        return {(kind, path) for kind, path in rows if path in twins or self._twin(kind, path) in twins}


def finished_at(persistence: Any, path: Any) -> float | None:
    """The time that the file had when a Snakemake last recorded it as made."""
    record = persistence.metadata(path)
    fields = record if isinstance(record, dict) else {name: getattr(record, name, None) for name in _TIMES}
    start, end = map(fields.get, _TIMES)
    # Snakemake also records the missing outputs of a failed job, and puts the present moment in place of their times.
    is_missing = not (getattr(path, "is_storage", False) or os.path.lexists(path))
    return None if is_missing or start == end else end


def jobs_record_outputs() -> bool:
    """Before 9.10.1, a job's own Snakemake records its outputs too, also after the run has died."""
    return tuple(map(int, re.findall(r"\d+", importlib.metadata.version("snakemake"))[:3])) < (9, 10, 1)
