"""What the import contracts cannot see."""

import ast
import re
import subprocess
import sys

import pytest

from tests.harness import ROOT

PACKAGE = ROOT / "snakemake_gpu_executor"
BACK_ENDS = re.compile(
    r"slurm|lsf|lsb_|sbatch|squeue|scontrol|scancel|srun|bsub|bjobs|bkill|blaunch|QOSMax", re.IGNORECASE
)


def code_of(path):
    """Without comments and docstrings."""
    tree = ast.parse(path.read_text())
    for node in ast.walk(tree):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            node.value.value = ""
    return ast.unparse(tree).splitlines()


def test_back_ends_are_named_only_in_their_package_and_in_the_slurm_sandbox():
    others = [
        path for path in PACKAGE.rglob("*.py") if not re.search("schedulers|sandbox", str(path.relative_to(ROOT)))
    ]
    assert len(others) > 50
    lines = (line for path in others for line in code_of(path) if "sandbox" not in line)
    assert [line.strip() for line in lines if BACK_ENDS.search(line)] == []


@pytest.mark.parametrize("command", ["resume", "plan", "exec", "submit", "status"])
def test_a_command_imports_by_itself(command):
    """The other tests fork from a process that has imported Snakemake, in which the order of imports matters."""
    subprocess.run([sys.executable, "-c", f"import snakemake_gpu_executor.cli.{command}"], check=True)
