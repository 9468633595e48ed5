import contextlib
import os
import signal

import pytest

from snakemake_gpu_executor.pool.pool import Pool
from snakemake_gpu_executor.sandbox import cgroups
from snakemake_gpu_executor.sandbox.config import Cluster
from snakemake_gpu_executor.sandbox.daemons import DATABASE_PROGRAMS, PROGRAMS, Sandbox, missing_programs
from tests.harness import SNAKEMAKE, LocalSite, LsfSite, Project, RealLsfSite, SlurmSite
from tests.lsf_stand_in import StandIn

# Snakemake imports NumPy, whose idle threads would spin for a quarter of each start.
os.environ["OPENBLAS_NUM_THREADS"] = "1"

# Under `nohup` every process that a test starts would ignore hang-ups. A handler, unlike that, is not inherited.
if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)

NO_SLURM = "SLURM IS NOT INSTALLED (apt-get install slurmctld slurmd slurm-client munge slurmdbd mariadb-server)"


def require(is_installed, message):
    """Skip the test for what is missing. In CI, which installs it, that is a failure."""
    if not is_installed:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(message)


def pytest_addoption(parser):
    parser.addoption("--real-lsf", action="store_true", help="run the LSF tests against the LSF on the PATH")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not item.get_closest_marker("long_wait"))
    for item in items:
        if (needed := item.get_closest_marker("since_snakemake")) and needed.args > SNAKEMAKE:
            item.add_marker(pytest.mark.skip(f"Snakemake itself can do this only since {needed.args}"))
        for name in {"slurm", "lsf"} & set(item.fixturenames):
            if "anywhere" not in item.fixturenames and "on_cluster" not in item.fixturenames:
                item.add_marker(name)


def pytest_terminal_summary(terminalreporter):
    if missing_programs():
        terminalreporter.section(f"{NO_SLURM}: no test ran against Slurm", "!", red=True, bold=True)


@pytest.fixture(autouse=True)
def validate_every_turn(monkeypatch):
    """Covers the pools of this process. A real run's pool is validated when its recording is replayed."""
    handle = Pool.handle

    def handle_and_validate(pool, *arguments):
        actions = handle(pool, *arguments)
        pool.validate()
        return actions

    monkeypatch.setattr(Pool, "handle", handle_and_validate)


@pytest.fixture
def cleanup():
    with contextlib.ExitStack() as stack:
        yield stack


def _project(tmp_path, site, cleanup):
    return cleanup.enter_context(contextlib.closing(Project(tmp_path, site)))


@pytest.fixture
def local(tmp_path, cleanup):
    return _project(tmp_path, LocalSite(), cleanup)


@pytest.fixture
def slurm(tmp_path, cleanup):
    """Call it, with the sandbox's settings, for a project on a Slurm of its own."""

    def make(**settings):
        cluster = Cluster(**settings)
        require(not missing_programs(PROGRAMS + DATABASE_PROGRAMS * cluster.has_database), NO_SLURM)
        if cluster.confine and (obstacle := cgroups.obstacle()):
            pytest.skip(obstacle)
        return _project(tmp_path, SlurmSite(cleanup.enter_context(Sandbox(cluster))), cleanup)

    return make


@pytest.fixture
def lsf(request, tmp_path, cleanup):
    """Call it, with the stand-in's settings, for a project on LSF."""

    def make(portable=False, **site):
        if not request.config.getoption("--real-lsf"):
            return _project(tmp_path, LsfSite(cleanup.enter_context(StandIn(tmp_path / "lsf", **site))), cleanup)
        if not portable:
            pytest.skip("needs control over the LSF stand-in")
        return _project(tmp_path, RealLsfSite(), cleanup)

    return make


CLUSTERS = [pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("slurm", "lsf")]


@pytest.fixture(params=CLUSTERS)
def on_cluster(request, slurm, lsf):
    return slurm() if request.param == "slurm" else lsf(portable=True)


@pytest.fixture(params=[*CLUSTERS, "local"])
def anywhere(request, slurm, lsf):
    if request.param == "local":
        return request.getfixturevalue("local")
    return slurm() if request.param == "slurm" else lsf(portable=True)
