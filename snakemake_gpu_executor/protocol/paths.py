"""Where a run keeps its files."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

RUNS = Path(".snakemake/gpu")
HISTORY_FILE = Path(".snakemake/gpu-memory.json")


@dataclass(frozen=True)
class ExecFolder:
    """Of one `snakemake-gpu exec`."""

    path: Path

    @property
    def output(self) -> Path:
        return self.path / "output"

    @property
    def errors(self) -> Path:
        return self.path / "errors"

    @property
    def to_node(self) -> Path:
        return self.path / "to-node.jsonl"

    @property
    def to_caller(self) -> Path:
        return self.path / "to-caller.jsonl"


@dataclass(frozen=True)
class AllocationFolder:
    path: Path

    @property
    def config(self) -> Path:
        return self.path / "agent.json"

    @property
    def script(self) -> Path:
        return self.path / "job.sh"

    @property
    def log(self) -> Path:
        return self.path / "agent.log"

    @property
    def to_agent(self) -> Path:
        return self.path / "to-agent.jsonl"

    @property
    def to_pool(self) -> Path:
        return self.path / "to-pool.jsonl"

    @property
    def from_user(self) -> Path:
        """What commands ask of the agent, whether or not the run is alive."""
        return self.path / "from-user.jsonl"

    @property
    def booking(self) -> Path:
        return self.path / "booking.json"

    @property
    def changes(self) -> Path:
        return self.path / "changes.jsonl"

    @property
    def wrappers(self) -> Path:
        """The programs that stand for the scheduler's commands on a job's PATH."""
        return self.path / "bin"

    def dependents(self, number: int) -> Path:
        """The ids of the jobs that a job has submitted to wait for itself."""
        return self.path / f"dependents-{number}.jsonl"

    @property
    def fence(self) -> Path:
        """Once this has a record, every job of the allocation is killed, even without the agent."""
        return self.path / "fence.jsonl"


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def workdir(self) -> Path:
        return self.path.parents[len(RUNS.parts)]

    @property
    def journal(self) -> Path:
        return self.path / "journal.jsonl"

    @property
    def recording(self) -> Path:
        return self.path / "pool.jsonl"

    @property
    def invocation(self) -> Path:
        return self.path / "invocation.json"

    @property
    def control(self) -> Path:
        """What commands ask of the run."""
        return self.path / "control.jsonl"

    @property
    def heartbeat(self) -> Path:
        """Grows for as long as the run is alive."""
        return self.path / "pulse.jsonl"

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    @property
    def packed_logs(self) -> Path:
        return self.path / "logs.zip"

    @property
    def packed_allocations(self) -> Path:
        return self.path / "allocations.zip"

    @property
    def is_ours(self) -> bool:
        return self.path.stat().st_uid == os.getuid()

    def recording_of(self, session: int) -> Path:
        return self.recording if session == 1 else self.path / f"pool-{session}.jsonl"

    def heartbeat_of(self, session: int) -> Path:
        """A later session's begins with its claim."""
        return self.heartbeat if session == 1 else self.path / f"claim-{session}.jsonl"

    def allocation(self, number: int) -> AllocationFolder:
        return AllocationFolder(self.path / f"allocation-{number}")

    def job_log(self, key: str, rule: str, start: int) -> Path:
        return self.logs / f"{safe_name(rule)}-{key}-{start}.log"


def safe_name(text: str) -> str:
    """Text that means nothing to a shell, a scheduler or a file system."""
    return re.sub(r"[^A-Za-z0-9_.-]", "_", text)[:64]


def runs_in(workdir: Path) -> list[RunFolder]:
    """The runs of a working directory, oldest first."""
    return [RunFolder(journal.parent) for journal in sorted((workdir / RUNS).glob("*/journal.jsonl"))]
