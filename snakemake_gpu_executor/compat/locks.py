"""What Snakemake's lock and metadata tell of other runs in the same directory.

Snakemake's lock is a list of input paths and a list of output paths, with no owner, and unlocking removes every run's.
So a run adds a *mark* to its own lock, and removes only the lock that has it. The mark is a path that names the run,
`.snakemake/gpu/RUN/lock`. No such file exists, and to other Snakemakes it is just one more locked path.
"""

import abc
import contextlib
import functools
import importlib.metadata
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

_ANY_MARK = re.compile(r"\.snakemake/gpu/[^/]+/lock")


class _LockedPath(NamedTuple):
    # Either "input" or "output".
    kind: str
    path: str


class RunLock(abc.ABC):
    """The part of Snakemake's lock that belongs to one run."""

    def __init__(self, persistence: Any, run_name: str) -> None:
        self._persistence = persistence
        self._mark = f".snakemake/gpu/{run_name}/lock"

    def mark_as_own(self) -> None:
        """Mark the lock that this process has just taken, and have Snakemake lift no other at its end."""
        self._add_mark()
        self._persistence.unlock = lambda *_: self.lift()

    def held_by_others(self) -> list[str]:
        """Return the paths that this process's Snakemake needs, and that another run has locked.

        Two runs may read the same input. Every other overlap is a conflict.
        """
        others = self._locked_by_others()
        outputs = {str(path) for path in self._persistence.all_outputfiles()}
        inputs = {str(path) for path in self._persistence.all_inputfiles()}
        conflicts = {path for kind, path in others if path in outputs or (kind == "output" and path in inputs)}
        return sorted(conflicts)

    @abc.abstractmethod
    def mark_next_lock(self) -> None:
        """Have the mark written with the lock that Snakemake takes next, so that no kill can come between them."""

    @abc.abstractmethod
    def lift(self) -> None:
        """Remove the lock that has this run's mark, whichever process took it."""

    @abc.abstractmethod
    def _add_mark(self) -> None: ...

    @abc.abstractmethod
    def _locked_by_others(self) -> set[_LockedPath]: ...


def run_lock(workflow: Any, run_name: str) -> RunLock:
    """Return a run's lock, of the class that suits the workflow's persistence."""
    if hasattr(workflow.persistence, "_lockdir"):
        return _LockInFiles(workflow.persistence, run_name)
    return _LockInDatabase(workflow.persistence, run_name)


class _LockFile(NamedTuple):
    file: Path
    kind: str
    paths: list[str]


class _LockInFiles(RunLock):
    """Each Snakemake writes a pair of files, such as `0.input.lock` and `0.output.lock`. The mark is a line in both."""

    def mark_next_lock(self) -> None:
        persistence = self._persistence
        persistence.all_inputfiles = functools.partial(self._with_mark, persistence.all_inputfiles)
        persistence.all_outputfiles = functools.partial(self._with_mark, persistence.all_outputfiles)

    def lift(self) -> None:
        for lock in self._lock_files():
            if self._mark in lock.paths:
                lock.file.unlink(missing_ok=True)

    def _with_mark(self, list_paths: Callable[[], Iterable[Any]]) -> list[Any]:
        return [self._mark, *list_paths()]

    def _add_mark(self) -> None:
        own_files = {Path(file) for file in self._persistence._lockfile.values()}
        for lock in self._lock_files():
            # While software was deployed, another Snakemake may have removed our files, and a third reused the names.
            if lock.file in own_files and not any(_ANY_MARK.match(path) for path in lock.paths):
                with lock.file.open("a") as stream:
                    print(self._mark, file=stream)

    def _locked_by_others(self) -> set[_LockedPath]:
        locked: set[_LockedPath] = set()
        for lock in self._lock_files():
            if self._mark not in lock.paths:
                locked.update(_LockedPath(lock.kind, path) for path in lock.paths)
        return locked

    def _lock_files(self) -> Iterator[_LockFile]:
        for kind in ("input", "output"):
            for file in Path(self._persistence._lockdir).glob(f"*.{kind}.lock"):
                # The file is gone if its run has just ended.
                with contextlib.suppress(FileNotFoundError):
                    yield _LockFile(file, kind, file.read_text().splitlines())


class _LockInDatabase(RunLock):
    """All Snakemakes write into one table, with a row for each locked path. A path is in the table only once.

    Nothing tells which rows belong together. So for each of its rows a run adds a *mark row*, whose path is the mark
    followed by that row: `.snakemake/gpu/RUN/lock/output/a.txt`.
    """

    def mark_next_lock(self) -> None:
        """Do nothing. Mark rows are added only once the lock has been taken."""

    def lift(self) -> None:
        from snakemake.persistence import db

        own_rows = self._own_rows()
        with db.Session(self._persistence.engine) as session:
            for row in session.scalars(db.select(db.LockORM)).all():
                if row.namespace == self._persistence.namespace and (row.lock_type, row.file_path) in own_rows:
                    session.delete(row)
            session.commit()

    def _add_mark(self) -> None:
        persistence = self._persistence
        rows = self._unmarked_rows()
        # Unmarked rows may also be those of a run with another executor, so only this DAG's paths are marked. With
        # --until that cannot be done, since the DAG has lost jobs since their paths were locked.
        if not (persistence.dag.untilrules or persistence.dag.untilfiles):
            needed = {_LockedPath("input", str(path)) for path in persistence.all_inputfiles()}
            needed |= {_LockedPath("output", str(path)) for path in persistence.all_outputfiles()}
            rows &= needed
        persistence._write_locks("input", [self._mark + _mark_suffix(row) for row in rows])

    def _locked_by_others(self) -> set[_LockedPath]:
        return self._rows() - self._own_rows()

    def _rows(self) -> set[_LockedPath]:
        return {_LockedPath(kind, path) for kind, path in self._persistence._read_locks()}

    def _unmarked_rows(self) -> set[_LockedPath]:
        """Return the rows that are no mark rows, and for which no run has added one."""
        rows = self._rows()
        mark_rows = {row for row in rows if _ANY_MARK.match(row.path)}
        suffixes = {_ANY_MARK.sub("", row.path, count=1) for row in mark_rows}
        return {row for row in rows - mark_rows if _mark_suffix(row) not in suffixes}

    def _own_rows(self) -> set[_LockedPath]:
        """Return this run's mark rows, and the rows that they stand for."""
        rows = self._rows()
        marks = {row.path for row in rows if row.path.startswith(self._mark)}
        return {row for row in rows if row.path in marks or self._mark + _mark_suffix(row) in marks}


def _mark_suffix(row: _LockedPath) -> str:
    """Return what follows the mark in the mark row for a row."""
    return f"/{row.kind}/{row.path}"


def finished_at(persistence: Any, path: Any) -> float | None:
    """Return the time that an output had when a Snakemake last recorded it as made, or None if none has."""
    record = persistence.metadata(path)
    # The record is a dict in some releases, and an object or None in others.
    if isinstance(record, dict):
        start = record.get("starttime")
        end: float | None = record.get("endtime")
    else:
        start = getattr(record, "starttime", None)
        end = getattr(record, "endtime", None)
    # Snakemake also records the missing outputs of a failed job, and puts the present moment in place of their times.
    exists = getattr(path, "is_storage", False) or os.path.lexists(path)
    if not exists or start == end:
        return None
    return end


def jobs_record_outputs() -> bool:
    """Return whether a job's own Snakemake records its outputs too, even after the run has died, as before 9.10.1."""
    numbers = re.findall(r"\d+", importlib.metadata.version("snakemake"))
    version = tuple(int(number) for number in numbers[:3])
    return version < (9, 10, 1)
