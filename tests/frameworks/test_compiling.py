"""Resident processes and compile caches with the real PyTorch, JAX and Abseil, on their CPU back ends."""

import pytest

from tests.harness import ROOT
from tests.resident_rules import ONE_GPU, results, served_before, write

pytestmark = pytest.mark.frameworks
COMMAND = "python predict.py {wildcards.i} {output}"
RESIDENT_COMMAND = f"snakemake-gpu resident -- {COMMAND}"

# Each has a function, and a count of the programs that this process has compiled and not found in a cache.
MODULES = {
    "jax": """
        import jax
        events = []
        jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
        function = jax.jit(lambda x: (jax.numpy.sin(jax.numpy.arange(1000) * x)).sum())
        compiled = lambda: events.count("/jax/compilation_cache/cache_misses")
        argument = float
    """,
    "torch": """
        import torch
        function = torch.compile(lambda x: torch.sin(torch.arange(1000) * x).sum())
        compiled = lambda: torch._dynamo.utils.counters["inductor"]["fxgraph_cache_miss"]
        argument = lambda text: torch.tensor(float(text))
    """,
}
CALL = "seen = {'result': float(model.function(model.argument(index))), 'compiled': model.compiled()}"


@pytest.fixture
def project(local):
    local.add_program("python", f'exec {ROOT}/.venv-frameworks/bin/python "$@"')
    return local


@pytest.mark.parametrize("framework", MODULES)
def test_sharers_that_begin_together_compile_once(project, framework):
    script = f"model.probe('ready', 'meet=3')\n{CALL}"
    write(project, script, module=MODULES[framework], resources='gpus="1/3"', shell=COMMAND).run("--cores", "4")
    assert sorted(one.compiled for one in results(project)) == [0, 0, 1]


@pytest.mark.parametrize("framework", MODULES)
def test_a_resident_process_gives_what_new_ones_give(project, framework):
    write(project, CALL, module=MODULES[framework], resources="gpus=1", shell=COMMAND).run(*ONE_GPU)
    expected = [one.result for one in results(project)]
    project.forget()
    write(project, CALL, module=MODULES[framework], shell=f"SAMPLE={{wildcards.i}} {RESIDENT_COMMAND}").run(*ONE_GPU)
    assert [one.result for one in results(project)] == expected
    assert served_before(project) == [0, 1, 2]


def test_jax_goes_on_where_it_cannot_write_its_cache(project):
    """A container may not see the folder."""
    command = f"touch $SNAKEMAKE_GPU_CACHE/jax && {COMMAND}"
    script = f"{CALL}\nseen['xla'] = model.jax.config.jax_persistent_cache_enable_xla_caches"
    write(project, script, module=MODULES["jax"], resources="gpus=1", shell=command, jobs=1).run()
    assert [(one.result, one.xla) for one in results(project)] == [(0, "none")]


def test_a_flag_of_abseil_holds_for_one_job(project):
    script = """
        from absl import flags
        given = flags.DEFINE_integer("given", -1, "")
        flags.FLAGS([sys.argv[0], *([] if earlier else ["--given=1", "--shared=1"])])
        seen["flags"] = [given.value, flags.FLAGS.shared]
    """
    module = "from absl import flags\nflags.DEFINE_integer('shared', -1, '')"
    write(project, script, module=module, shell=RESIDENT_COMMAND, jobs=2).run(*ONE_GPU)
    assert {one.earlier: one.flags for one in results(project)} == {0: [1, 1], 1: [-1, -1]}
