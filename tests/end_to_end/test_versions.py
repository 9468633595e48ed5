"""A Snakemake of the future: a copy of the installed one, in which a private name has changed."""

import os
import re
import shutil
from pathlib import Path

import pytest
import snakemake

from snakemake_gpu_executor.compat.required_names import NEWEST, OLDEST


def rename(project, names):
    """Have the project use a copy of Snakemake and its plugins in which each of the names ends in `_2`."""
    packages = project.path.parent / "future"
    site_packages = Path(snakemake.__file__).parent.parent
    for init_file in site_packages.glob("snakemake*/__init__.py"):
        shutil.copytree(init_file.parent, packages / init_file.parent.name)
    pattern = re.compile(rf"\b({'|'.join(names)})\b")
    for source in packages.rglob("*.py"):
        text, changes = pattern.subn(r"\1_2", source.read_text())
        if changes:
            source.write_text(text)
    search_path = [str(packages)]
    if inherited := project.environment.get("PYTHONPATH"):
        search_path.append(inherited)
    project.environment["PYTHONPATH"] = os.pathsep.join(search_path)


@pytest.mark.parametrize(
    "names",
    [
        pytest.param(["is_flagged", "get_argument_parser", "sp"], id="modules"),
        pytest.param(["needrun_jobs", "ready_jobs", "overwrite_threads"], id="workflow"),
        pytest.param(["_open_jobs", "job_rate_limiter", "_user_kill"], id="scheduler"),
    ],
)
def test_a_missing_name_stops_the_run_before_any_job(local, names):
    rename(local, names)
    local.rules(work=(1, "gpus=1", "probe"))
    output = local.spawn(local.command()).finish(ok=False)
    for name in names:
        assert re.search(rf"which lacks .*\.{name}\b.* Nothing was submitted\. Upgrade", output)
    assert f"a Snakemake from {OLDEST} to {NEWEST}" in output
    assert "Traceback" not in output
    assert not local.seen("work")
