"""When a job is paused for its neighbours' sake. A tree takes over signals and children, so it runs in a process."""

import subprocess
import sys

import pytest

PROGRAM = """
import subprocess, sys
from pathlib import Path
from snakemake_gpu_executor.agent.processes import ProcessTree
from snakemake_gpu_executor.protocol import jsonl, messages

fence = Path("fence.jsonl")
tree = ProcessTree(fence, launchers=())
if sys.argv[2] == "fenced":
    jsonl.append(fence, messages.Fence())
order = getattr(messages, sys.argv[1])("job")

def next_orders():
    tree.wakeup.wait([], 0.01)
    return [order]

job = subprocess.Popen(["sleep", "100"])
assert tree.wait(job.pid, next_orders, before_killing=lambda find: print("paused")) < 0
"""


@pytest.mark.parametrize("order", ["Terminate", "Kill"])
@pytest.mark.parametrize(("allocation", "printed"), [("unfenced", "paused"), ("fenced", "")])
def test_a_job_is_paused_before_its_end_unless_a_fence_ends_its_neighbours_too(tmp_path, order, allocation, printed):
    command = [sys.executable, "-c", PROGRAM, order, allocation]
    assert subprocess.check_output(command, cwd=tmp_path, text=True).strip() == printed
