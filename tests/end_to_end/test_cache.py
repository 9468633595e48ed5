"""The allocation's folder on each node, and the compile caches."""

import re
from pathlib import Path

import pytest

from tests.harness import ROOT, allocations, wait_for

CACHE = "SNAKEMAKE_GPU_CACHE"
JAX = "JAX_COMPILATION_CACHE_DIR"

# This stands for JAX's compiler. It waits until all jobs are about to compile, and notes who finds the cache empty.
COMPILER = """
import os, pathlib, time
from types import SimpleNamespace

def compile_or_get_cached(backend, computation):
    entry = pathlib.Path(os.environ["JAX_COMPILATION_CACHE_DIR"], "entry")
    if entry.exists():
        return "cached"
    locks = pathlib.Path(os.environ["SNAKEMAKE_GPU_CACHE"], "compile-lock")
    inodes = [f":{path.stat().st_ino} " for path in locks.iterdir()]
    pathlib.Path(f"compiling-{os.getpid()}").touch()

    def count_others():
        waiting = [line for line in open("/proc/locks") if "->" in line and any(inode in line for inode in inodes)]
        return len(waiting) + len(list(pathlib.Path().glob("compiling-*"))) - 1

    while count_others() < 2:
        time.sleep(0.05)
    entry.parent.mkdir(exist_ok=True)
    entry.touch()
    return "compiled"

program = SimpleNamespace(operation=SimpleNamespace(get_asm=lambda **options: "the same"))
"""


def test_the_documented_recipe_stages_once_and_the_folder_goes_with_the_allocation(anywhere):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/resident.md").read_text(), re.S)
    (rule,) = (block for block in blocks if "flock" in block)
    project = anywhere.write(f"rule all:\n    input: {[f'hits/{name}.tsv' for name in 'abc']}\n\n{rule}")
    project.write("records", "database/part")
    for name in "abc":
        project.write("", f"proteins/{name}.fasta")
    project.add_program("cp", 'echo once >> copies; exec /bin/cp "$@"')
    project.add_program("search", 'probe search meet=3 && cat "$1/part"')
    project.run("--gpu-gpus-per-node", "4", "--gpu-max-allocations", "1", "--cores", "8")
    assert [path.read_text() for path in project.path.glob("hits/*")] == ["records"] * 3
    assert (project.path / "copies").read_text() == "once\n"
    (folder,) = {Path(job.env[CACHE]) for job in project.seen()}
    wait_for(lambda: not folder.exists(), "the folder to go")


def test_each_allocation_has_its_own_and_it_goes_when_that_is_cancelled(on_cluster):
    project = on_cluster.rules(work=(2, "gpus=1, gpu_pack=0", "probe until=go"))
    run = project.start()
    seen = project.wait_for_probes(2)
    folders = {Path(job.env[CACHE]) for job in seen}
    assert len(folders) == len(allocations(seen)) == 2 and all(folder.is_dir() for folder in folders)
    run.interrupt()
    run.finish(ok=False)
    wait_for(lambda: not any(folder.exists() for folder in folders), "the folders to go")


def test_tasks_have_it_on_every_node_and_get_no_cache_for_jax(on_cluster):
    command = f"snakemake-gpu launch sh -c 'test -d ${CACHE} && probe'"
    project = on_cluster.rules(work=(1, "tasks=2, nodes=2, gpus_per_task=1", command))
    project.run()
    assert len({task.node for task in project.seen()}) == 2
    assert not [task for task in project.seen() if JAX in task.env]
    wait_for(lambda: not any(Path(task.env[CACHE]).exists() for task in project.seen()), "the folders to go")


@pytest.mark.parametrize("chosen", [None, "/the/users"])
def test_jax_gets_a_cache_unless_the_user_has_chosen_one(local, chosen):
    project = local.rules(work=(1, "gpus=1", "probe"))
    project.environment |= {JAX: chosen} if chosen else {}
    project.run()
    (job,) = project.seen()
    assert job.env[JAX] == (chosen or f"{job.env[CACHE]}/jax")


def test_of_sharers_that_compile_the_same_only_the_first_does(local):
    program = "import os, jax._src.compiler as c; print(c.compile_or_get_cached(None, c.program), os.environ['OWN'])"
    project = local.rules(work=(3, 'gpus="1/3"', f'python -c "{program}" > {{output}}'))
    project.write(COMPILER, "library/jax/_src/compiler.py")
    project.write("import os\nos.environ['OWN'] = 'set'", "library/sitecustomize.py")
    project.environment["PYTHONPATH"] = str(project.path / "library")
    project.write(f"shell.prefix('unset OWN; ')\n{(project.path / 'Snakefile').read_text()}")
    project.run("--cores", "4")
    assert sorted(project.contents().values()) == ["cached set", "cached set", "compiled set"]
