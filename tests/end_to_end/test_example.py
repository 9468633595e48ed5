import json
import shutil

import pytest

from tests.harness import ROOT


def run_example(project, *flags):
    ignored = shutil.ignore_patterns("results", ".snakemake")
    shutil.copytree(ROOT / "example_workflow", project.path, ignore=ignored, dirs_exist_ok=True)
    profile = ("--profile", f"profiles/{project.site.name}", "--config", "epochs=10")
    project.snakemake(*flags, *profile).finish()
    final = json.loads((project.path / "results/final.json").read_text())
    assert final["test_accuracy"] > 0.9
    # Two tasks that add up their halves of each batch must arrive at the model that one task found.
    assert final["validation_accuracy"] == pytest.approx(final["accuracy"])
    assert (project.path / "results/summary.png").stat().st_size > 10_000
    assert not project.site.live()


def test_on_slurm(slurm):
    run_example(slurm())


def test_on_this_machine(local):
    run_example(local, *local.site.flags)


@pytest.mark.parametrize("client", ["cli", "api"])
def test_on_lsf(lsf, client):
    run_example(lsf(portable=True), "--gpu-client", client)
