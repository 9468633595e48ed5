"""The names of a run's files and folders. Other releases look for the same names, so they must not change."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

# Both paths are relative to the working directory.
RUNS = Path(".snakemake/gpu")
HISTORY_FILE = Path(".snakemake/gpu-memory.json")


@dataclass(frozen=True)
class ExecFolder:
    """The files of one exec session, in a folder within its allocation's."""

    path: Path

    @property
    def output(self) -> Path:
        """The command's standard output."""
        return self.path / "output"

    @property
    def errors(self) -> Path:
        """The command's standard error."""
        return self.path / "errors"

    @property
    def to_node(self) -> Path:
        """The mailbox for the heartbeats of `snakemake-gpu exec`."""
        return self.path / "to-node.jsonl"

    @property
    def to_caller(self) -> Path:
        """The mailbox for the node's heartbeats and the command's exit code."""
        return self.path / "to-caller.jsonl"


@dataclass(frozen=True)
class AllocationFolder:
    """The files of one allocation, in a folder within its run's."""

    path: Path

    @property
    def config(self) -> Path:
        """The `AgentConfig`."""
        return self.path / "agent.json"

    @property
    def script(self) -> Path:
        """The script that is submitted. Its last word is the allocation's name."""
        return self.path / "job.sh"

    @property
    def log(self) -> Path:
        """What the script and the agent print."""
        return self.path / "agent.log"

    @property
    def to_agent(self) -> Path:
        """The mailbox from the controller to the agent."""
        return self.path / "to-agent.jsonl"

    @property
    def to_pool(self) -> Path:
        """The mailbox from the agent to the controller."""
        return self.path / "to-pool.jsonl"

    @property
    def from_user(self) -> Path:
        """The mailbox for what commands ask of the agent, whether or not the run is alive."""
        return self.path / "from-user.jsonl"

    @property
    def manifest(self) -> Path:
        """What a later Snakemake must know to take the allocation over."""
        return self.path / "manifest.json"

    @property
    def changes(self) -> Path:
        """How this run's environment differs from that of the run that left the allocation lingering."""
        return self.path / "changes.jsonl"

    @property
    def wrappers(self) -> Path:
        """The programs that stand for the scheduler's commands on a job's PATH."""
        return self.path / "bin"

    def dependents(self, number: int) -> Path:
        """Return the file that lists the scheduler's jobs that job `number` has submitted to wait for itself."""
        return self.path / f"dependents-{number}.jsonl"

    @property
    def loads(self) -> Path:
        """The folder with a file for each GPU of each running job. See `gpu_load`."""
        return self.path / "loads"

    @property
    def fence(self) -> Path:
        """Once this file has a record, every job of the allocation is killed, even without the agent."""
        return self.path / "fence.jsonl"


@dataclass(frozen=True)
class RunFolder:
    """The files of one run, in a folder under `RUNS`."""

    path: Path

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def workdir(self) -> Path:
        """The working directory that holds this folder now. The run may have begun in another."""
        return self.path.parents[len(RUNS.parts)]

    @property
    def journal(self) -> Path:
        return self.path / "journal.jsonl"

    @property
    def recording(self) -> Path:
        """The first session's recording of the pool's events and actions."""
        return self.path / "pool.jsonl"

    @property
    def invocation(self) -> Path:
        """How the run's Snakemake was started."""
        return self.path / "invocation.json"

    @property
    def settled(self) -> Path:
        """An empty file that marks a run with no allocation left, so that its journal need not be read again."""
        return self.path / "settled"

    @property
    def control(self) -> Path:
        """The mailbox for what commands ask of the run."""
        return self.path / "control.jsonl"

    @property
    def heartbeat(self) -> Path:
        """The first session's heartbeat file, which grows for as long as that session is alive."""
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
    def batch_log(self) -> Path:
        """What has become of the batch jobs of `snakemake-gpu submit`. Only a submitted run has this file."""
        return self.path / "batch.jsonl"

    @property
    def batch_config(self) -> Path:
        """How those batch jobs are to be requested."""
        return self.path / "batch.json"

    @property
    def snakemake_log(self) -> Path:
        """What the Snakemakes in those batch jobs have printed."""
        return self.path / "snakemake.log"

    def batch_job(self, name: str) -> AllocationFolder:
        """Return the folder of a batch job, which has a script and a log as an allocation has."""
        return AllocationFolder(self.path / f"batch-{name}")

    @property
    def is_ours(self) -> bool:
        """Whether the run belongs to this process's user."""
        return self.path.stat().st_uid == os.getuid()

    def recording_of(self, session: int) -> Path:
        return self.recording if session == 1 else self.path / f"pool-{session}.jsonl"

    def heartbeat_of(self, session: int) -> Path:
        """Return a session's heartbeat file. From session 2 on, its first line is the session's claim."""
        return self.heartbeat if session == 1 else self.path / f"claim-{session}.jsonl"

    def allocation(self, number: int) -> AllocationFolder:
        return AllocationFolder(self.path / f"allocation-{number}")

    def job_log(self, key: str, rule: str, start: int) -> Path:
        """Return the log of one start of a job. Starts count from 1."""
        return self.logs / f"{safe_name(rule)}-{key}-{start}.log"


def safe_name(text: str) -> str:
    """Return a short form of the text that has no special meaning to a shell, a scheduler or a file system."""
    return re.sub(r"[^A-Za-z0-9_.-]", "_", text)[:64]


def runs_in(workdir: Path) -> list[RunFolder]:
    """Return the runs of a working directory, oldest first. A run's name begins with its start time."""
    journals = sorted((workdir / RUNS).glob("*/journal.jsonl"))
    return [RunFolder(journal.parent) for journal in journals]
