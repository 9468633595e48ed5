"""Runs the manual's first walk as it is written, and compares what it says with what is printed."""

import re

import pytest

from snakemake_gpu_executor.sandbox.daemons import missing_programs
from tests.conftest import NO_SLURM, require
from tests.harness import ROOT, SNAKEMAKE


def simplified(text):
    """Snakemake's job ids vary, and its older releases do not log a command's exit code."""
    if SNAKEMAKE < (8, 29):
        text = re.sub(r"exit code \d+", "exit code", text)
    return re.sub(r"Job \d+", "Job", text)


@pytest.mark.slurm
def test_the_walk(local):
    require(not missing_programs(), NO_SLURM)
    page = (ROOT / "docs/first-run.md").read_text()
    (_, open_sandbox), *blocks = re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL)
    (snakefile,) = (text for language, text in blocks if language == "python")
    commands = [line for language, text in blocks if language == "sh" for line in text.splitlines()]
    local.write(snakefile).write("".join(f"{command}\necho $? >> codes\n" for command in commands), "walk.sh")
    output = local.spawn(["bash", "-c", f"{open_sandbox.strip()} walk.sh"]).finish(ok=True)

    codes = (local.path / "codes").read_text().split()
    failed = [command.split()[:2] for command, code in zip(commands, codes, strict=True) if code != "0"]
    assert failed == [["snakemake-gpu", "plan"], ["snakemake", "--executor"]]
    printed = iter(simplified(output).splitlines())
    for line in simplified("".join(text for language, text in blocks if language == "text")).splitlines():
        assert line in printed, "each quoted line is printed, and in this order"
    assert (local.path / "models/3").read_text() == "15\n"
    assert (local.path / "gpu-report.html").exists()
