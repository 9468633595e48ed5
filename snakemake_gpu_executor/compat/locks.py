"""What Snakemake's lock and metadata tell of other runs in the same directory.

Snakemake's lock is a list of paths with no owner, and unlocking removes every run's. So a run adds a path to its own
list that names the run, and removes only the list that has it.
"""

import contextlib
import importlib.metadata
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any


class Lock:
    def __init__(self, workflow: Any, run: str) -> None:
        self._persistence = persistence = workflow.persistence
        self._mark = f".snakemake/gpu/{run}/lock"
        self._is_in_files = hasattr(persistence, "_lockdir")  # or else in a database

    def own(self) -> None:
        """Mark the lock that this process has just taken, and have Snakemake lift no other at its end."""
        self._sign()
        self._persistence.unlock = lambda *_: self.lift()

    def _sign(self) -> None:
        persistence = self._persistence
        jobs = list(persistence.dag.jobs)
        wanted = {(kind, str(path)) for kind in ("input", "output") for job in jobs for path in getattr(job, kind)}
        wanted -= {("output", str(path)) for job in jobs if not persistence.dag.needrun(job) for path in job.output}
        if self._is_in_files:
            # While software was deployed, another Snakemake may have removed our files, and a third reused the names.
            ours = set(map(Path, persistence._lockfile.values()))
            for file, kind, paths in self._files():
                if file in ours and any((kind, path) in wanted for path in paths):
                    with file.open("a") as lines:
                        print(self._mark, file=lines)
            return
        # A row has no neighbours, so each gets a marked twin. A path is in the table only once.
        persistence._write_locks("input", [self._twin(*row) for row in wanted & set(persistence._read_locks())])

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
    end: float | None = record.get("endtime") if isinstance(record, dict) else getattr(record, "endtime", None)
    return end


def jobs_record_outputs() -> bool:
    """Before 9.10.1, a job's own Snakemake records its outputs too, also after the run has died."""
    return tuple(map(int, re.findall(r"\d+", importlib.metadata.version("snakemake"))[:3])) < (9, 10, 1)
