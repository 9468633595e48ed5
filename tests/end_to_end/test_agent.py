"""A real agent, with the test at the other end of its mailbox."""

import secrets
import sys

import pytest

from snakemake_gpu_executor.agent.agent import Clock
from snakemake_gpu_executor.model.cluster import Size
from snakemake_gpu_executor.model.shapes import Layout, Part
from snakemake_gpu_executor.protocol import jsonl, messages
from snakemake_gpu_executor.protocol.agent_config import AgentConfig
from snakemake_gpu_executor.protocol.paths import AllocationFolder
from snakemake_gpu_executor.protocol.variables import folder_digests
from snakemake_gpu_executor.schedulers.job_ids import NUMBERS
from tests.harness import wait_for


class AgentUnderTest:
    """Starts an agent on the local back end, and plays the run for it."""

    def __init__(self, project):
        self.project = project
        self.folder = AllocationFolder(project.path / "allocation")
        self._unread = []
        self.folder.path.mkdir()
        for path in (self.folder.to_agent, self.folder.to_pool, self.folder.fence):
            path.touch()
        folders = folder_digests(project.environment)
        AgentConfig("local", size=Size(0, 4, 1000), fresh_steps=True, folders=folders).write(self.folder.config)
        self._inbox = jsonl.Reader(self.folder.to_pool, messages.FromAgent)
        self.run = self.start()
        self.node = self.next(messages.Hello).grant.nodes[0].name

    def start(self):
        return self.project.spawn([sys.executable, "-m", "snakemake_gpu_executor.agent", str(self.folder.path)])

    def order(self, shell, inputs=()):
        """Return a job that runs `shell` as its precommand, and exits before Snakemake would start."""
        command = messages.Command((), str(self.project.path), f"{shell}; exit", inputs, (), timeout=200)
        layout = Layout((Part(self.node, 0, 1, 100),))
        return messages.RunJob(
            "1.1",
            "run-1.1-1",
            "rule",
            1,
            layout,
            command,
            str(self.project.path / "log"),
            number=secrets.choice(NUMBERS),
        )

    def send(self, *orders):
        jsonl.append(self.folder.to_agent, *orders)

    def next(self, kind):
        """Wait for the agent's next message of that type, and drop those before it."""

        def take():
            self._unread += self._inbox.read()
            while self._unread:
                message = self._unread.pop(0)
                if isinstance(message, kind):
                    return message
            return None

        return wait_for(take, kind)


@pytest.fixture
def agent(local):
    return AgentUnderTest(local)


def test_an_order_that_a_retried_write_repeats_is_run_once(agent):
    order = agent.order("probe once")
    agent.send(order)
    assert agent.next(messages.Ended).result.succeeded
    agent.send(order, messages.Release())
    agent.run.finish()
    assert agent.folder.to_pool.read_text().count('"ended"') == len(agent.project.seen()) == 1


def test_an_allocation_that_is_started_again_runs_nothing(agent):
    agent.send(agent.order("probe once"))
    agent.next(messages.Ended)
    agent.run.kill()
    assert "has run before" in agent.start().finish(ok=False)
    assert len(agent.project.seen()) == 1


def test_a_job_waits_for_inputs_that_become_visible_late(agent):
    agent.send(agent.order("test -e late", inputs=(str(agent.project.path / "late"),)))
    agent.next(messages.Started)
    assert agent.next(messages.Beat | messages.Ended) == messages.Beat()
    agent.project.open_gate("late")
    assert agent.next(messages.Ended).result.succeeded


def test_a_line_that_cannot_be_read_is_reported_and_the_agent_goes_on(agent):
    agent.send({"type": "pause"}, agent.order("probe once"))
    agent.next(messages.Garbled)
    ended = agent.next(messages.Ended)
    agent.send(messages.Repeat((ended.start, "unknown")))
    assert agent.next(messages.Hello | messages.Ended).grant
    assert agent.next(messages.Ended) == ended


def test_time_spent_suspended_does_not_count():
    readings = iter([0, 1, 3601, 3602])
    clock = Clock(lambda: next(readings))
    assert [clock.awake() for _ in range(3)] == [1, 3, 4]
