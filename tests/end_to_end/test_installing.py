"""Snakemake finds the plugin however it was installed, and runs with other executors do not notice it."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.harness import ROOT

# A Snakefile that lists the attributes of Snakemake's modules, classes and live objects that hold the plugin's code.
LISTS_REPLACED_ATTRIBUTES = """
import inspect
import sys

def replaced_attributes():
    owners = [workflow, workflow.dag, workflow.persistence, workflow.scheduler]
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "snakemake":
            owners.append(module)
            owners += [value for value in vars(module).values() if inspect.isclass(value)]
    found = set()
    for owner in owners:
        owner_name = getattr(owner, "__name__", type(owner).__name__)
        for name, value in vars(owner).items():
            if inspect.isfunction(value) and "snakemake_gpu_executor" in value.__code__.co_filename:
                found.add(f"{owner_name}.{name}")
    return sorted(found)

onsuccess:
    assert "snakemake_executor_plugin_gpu" in sys.modules
    with open("replaced", "w") as file:
        print(*replaced_attributes(), file=file)

rule work:
    output: "made"
    shell: "touch {output}"
"""


def copy_source(source):
    for package in ("snakemake_gpu_executor", "snakemake_executor_plugin_gpu"):
        shutil.copytree(ROOT / package, source / package, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)


def create_environment(home):
    """Create a virtual environment that borrows this one's packages, but not the plugin, and return its Python."""
    venv.create(home)
    packages = Path(sysconfig.get_path("purelib", vars={"base": home}))
    # A folder that a .pth file adds does not bring its own .pth files, and so not the editable install of the plugin.
    (packages / "zz-dependencies.pth").write_text(sysconfig.get_path("purelib"))
    return home / "bin/python"


def pip_arguments(source, how):
    """Prepare the source for one way of installing it, and return what pip is to be given."""
    if how == "wheel":
        subprocess.run([sys.executable, "-m", "build", "--wheel", source], check=True, capture_output=True)
        return list(source.glob("dist/*.whl"))
    if how == "git":
        git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@localhost"]
        for words in (["init"], ["add", "."], ["commit", "-m", "."]):
            subprocess.run(git + words, check=True, capture_output=True)
        return [f"git+file://{source}"]
    return ["--editable", source]


@pytest.mark.parametrize("how", ["wheel", "git", "editable"])
def test_install(local, tmp_path, how):
    source = tmp_path / "source"
    home = tmp_path / "venv"
    copy_source(source)
    python = create_environment(home)
    install = [python, "-m", "pip", "install", "-q", "--no-deps", "--ignore-installed"]
    subprocess.run(install + pip_arguments(source, how), check=True, cwd=tmp_path)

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


def replaced_attributes(project, command):
    project.write(LISTS_REPLACED_ATTRIBUTES)
    project.spawn(command).finish()
    return (project.path / "replaced").read_text().split()


def test_snakemake_is_untouched_under_another_executor(local):
    command = [sys.executable, "-m", "snakemake", "--executor", "local", "--cores", "1"]
    assert replaced_attributes(local, command) == []


def test_snakemakes_errors_about_a_dead_run_get_advice_under_this_executor(local):
    replaced = replaced_attributes(local, local.command())
    assert "LockException.__init__" in replaced
    assert "IncompleteFilesException.__init__" in replaced
