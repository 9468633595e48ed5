"""Snakemake finds the plugin however it was installed, away from the checkout."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.harness import ROOT


@pytest.mark.parametrize("how", ["wheel", "git", "editable"])
def test_install(local, tmp_path, how):
    source, home = tmp_path / "source", tmp_path / "venv"
    for package in ("snakemake_gpu_executor", "snakemake_executor_plugin_gpu"):
        shutil.copytree(ROOT / package, source / package, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    venv.create(home)
    python = home / "bin/python"
    # The dependencies are borrowed. A folder added this way does not bring its own .pth files, and so not us.
    packages = Path(sysconfig.get_path("purelib", vars={"base": home}))
    (packages / "zz-dependencies.pth").write_text(sysconfig.get_path("purelib"))
    target = ["--editable", source]
    if how == "wheel":
        subprocess.run([sys.executable, "-m", "build", "--wheel", source], check=True, capture_output=True)
        target = list(source.glob("dist/*.whl"))
    elif how == "git":
        for words in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "."],
        ):
            subprocess.run(["git", "-C", source, *words], check=True, capture_output=True)
        target = [f"git+file://{source}"]
    subprocess.run(
        [python, "-m", "pip", "install", "-q", "--no-deps", "--ignore-installed", *target], check=True, cwd=tmp_path
    )

    local.environment.pop("PYTHONPATH", None)
    local.rules(work=(1, "gpus=1", "probe"))
    local.spawn([python, *local.command()[1:]]).finish()
    where = local.spawn([python, "-c", "import snakemake_gpu_executor as s; print(s.__file__)"]).finish()
    assert where.startswith(str(tmp_path))
    local.spawn([home / "bin/snakemake-gpu", "report"]).finish()
    assert "canvas" in (local.path / "gpu-report.html").read_text()


def test_importing_the_plugin_loads_nothing_heavy():
    code = "import sys, snakemake_executor_plugin_gpu; print(*sys.modules)"
    modules = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not modules & {"pulp", "rich", "psutil", "jinja2", "snakemake_gpu_executor.pool"}
