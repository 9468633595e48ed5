"""A Snakemake of the future: a copy of the installed one, in which a private name has changed."""

import re
import shutil
from pathlib import Path

import pytest
import snakemake


def rename(project, *names):
    packages = project.path.parent / "future"
    for package in Path(snakemake.__file__).parent.parent.glob("snakemake*/__init__.py"):
        shutil.copytree(package.parent, packages / package.parent.name)
    for source in packages.rglob("*.py"):
        text, changes = re.subn(rf"\b({'|'.join(names)})\b", r"\1_2", source.read_text())
        if changes:
            source.write_text(text)
    project.environment["PYTHONPATH"] = str(packages)
    return project


@pytest.mark.parametrize(
    ("names", "effects"),
    [
        (["needrun_jobs", "get_argument_parser"], ["no look at those to come", "an interpreter of its own"]),
        (["ready_jobs", "job_rate_limiter"], ["no hint"]),
        (["sp"], ["OMP_NUM_THREADS"]),
    ],
    ids=["planning and warm starts", "limits", "threads"],
)
def test_a_run_goes_on_without_what_it_can_spare_and_warns_once(local, names, effects):
    output = rename(local, *names).rules(work=(3, "gpus=1", "probe")).spawn(local.command("--jobs", "2")).finish()
    assert [len(job.gpus) for job in local.seen("work")] == [1, 1, 1]
    (warning,) = [line for line in output.splitlines() if " lacks " in line]
    assert all(part in warning for part in names + effects)


@pytest.mark.parametrize("name", ["_open_jobs", "is_flagged", "overwrite_threads"])
def test_a_run_that_cannot_do_without_a_name_stops_before_any_job(local, name):
    output = rename(local, name).rules(work=(1, "gpus=1", "probe")).spawn(local.command()).finish(ok=False)
    assert re.search(rf"which lacks .*{name}\. Nothing ran\. Upgrade", output)
    assert "Traceback" not in output
    assert not local.seen("work")
