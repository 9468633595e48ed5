"""Everything that Snakemake offers keeps its meaning under warm workers."""

import os
import stat

import pytest
from snakemake.common import tests as stock

from snakemake_gpu_executor.plugin.executor import ExecutorSettings
from tests.harness import SNAKEMAKE, max_at_once

ONE_GPU = ("--gpu-devices", "7")


@pytest.mark.since_snakemake(8, 21)
class TestStockWorkflows(stock.TestWorkflowsLocalStorageBase):
    __test__ = True

    @pytest.fixture(autouse=True)
    def _on_site(self, anywhere, monkeypatch):
        for name, value in anywhere.site.environment.items():
            monkeypatch.setenv(name, value)
        self.backend = anywhere.site.name
        yield
        assert not anywhere.site.live()

    def get_executor(self):
        return "gpu"

    def get_executor_settings(self):
        """As programs give them: nothing has parsed these."""
        return ExecutorSettings(backend=self.backend, orphan_timeout=60)


def test_directives(anywhere):
    anywhere.write("import os\nopen(snakemake.output[0], 'w').write(os.environ['SNAKEMAKE_GPU_NODE'])", "script.py")
    anywhere.write("open(snakemake.output[0], 'w').write(snakemake.params.word)", "tool/wrapper.py")
    anywhere.write("dependencies: []", "tool/environment.yaml")
    if SNAKEMAKE < (9, 0):  # which asks conda about a wrapper's environment even where it uses none
        info = """echo '{"platform": "linux-64", "conda_prefix": "/none", "get": {}}'"""
        anywhere.add_program("conda", f'if [ "$1" = --version ]; then echo conda 25.1.0; else {info}; fi')
    anywhere.write(
        """
        import os
        envvars: "GREETING"
        rule all:
            input: "joined", "script", "wrapped", "ran", "shadowed", "piped", "module"
        rule script:
            output: "script"
            script: "script.py"
        rule wrapped:
            output: "wrapped"
            params: word="wrapped"
            wrapper: "file:tool"
        rule ran:
            output: "ran"
            run:
                import atexit
                atexit.register(lambda: open("exit-handler", "w").close())
                open(output[0], "w").write(os.environ["GREETING"] + " " + config["quoted"])
        rule shadowed:
            output: "shadowed"
            shadow: "minimal"
            log: "shadowed.log"
            benchmark: "shadowed.tsv"
            threads: 2
            shell: "touch litter; echo {threads} > {output}; echo logged > {log}"
        rule module:
            output: "module"
            envmodules: "cuda/12"
            shell: "echo $LOADED > {output}"
        rule producer:
            output: pipe("stream")
            shell: "echo flowing > {output}"
        rule consumer:
            input: "stream"
            output: "piped"
            shell: "cat {input} > {output}"
        checkpoint split:
            output: directory("parts")
            shell: "mkdir parts; touch parts/a parts/b"
        rule part:
            output: temp("part-{name}")
            shell: "echo {wildcards.name} > {output}"
        def parts(_):
            return sorted(f"part-{name}" for name in os.listdir(checkpoints.split.get().output[0]) if name[0] != ".")
        rule joined:
            input: parts
            output: "joined"
            localrule: True
            shell: "cat {input} > {output}; echo ${{SNAKEMAKE_GPU_JOB_ID:-here}} >> {output}"
        """
    )
    anywhere.environment |= {"GREETING": "hello", "BASH_FUNC_module%%": '() { export LOADED="${2:-}"; }'}
    flags = ("--default-resources", "gpus=1", "--sdm", "env-modules", "--config", "quoted=it's $(this) \\ one")
    anywhere.run(*flags, "--cores", "4")
    expected = {
        "joined": "a\nb\nhere",
        "wrapped": "wrapped",
        "ran": "hello it's $(this) \\ one",
        "shadowed": "2",
        "shadowed.log": "logged",
        "piped": "flowing",
        "module": "cuda/12",
        "exit-handler": "",
    }
    assert {name: (anywhere.path / name).read_text().strip() for name in expected} == expected
    assert (anywhere.path / "script").read_text()
    assert "max_rss" in (anywhere.path / "shadowed.tsv").read_text()
    assert not {"litter", "part-a"} & set(os.listdir(anywhere.path))


def test_nothing_leaks_from_one_job_to_the_next(local):
    local.write(
        """
        rule then:
            input: "first"
            output: "then"
            resources: gpus=1
            shell: "probe then && touch {output}"
        rule first:
            output: "first"
            resources: gpus=1
            run:
                import os
                shell("probe first && touch {output}")
                os.environ["TEST_LEAK"] = "yes"
                os.umask(0o777)
        """
    ).run(*ONE_GPU)
    first, then = local.seen()
    assert first.env["SNAKEMAKE_GPU_STEP"] == then.env["SNAKEMAKE_GPU_STEP"]
    assert "TEST_LEAK" not in then.env
    assert (local.path / "then").stat().st_mode & stat.S_IRUSR


def test_jobs_of_one_worker_draw_different_random_numbers(local):
    local.write("import numpy.random  # as another plugin may", "site/sitecustomize.py").write(
        """
        rule all:
            input: "drawn-0", "drawn-1"
        rule draw:
            output: "drawn-{i}"
            resources: gpus=1
            run: import numpy; open(output[0], "w").write(str(numpy.random.random()))
        """
    )
    local.environment["PYTHONPATH"] = str(local.path / "site")
    local.run(*ONE_GPU)
    assert len({path.read_text() for path in local.path.glob("drawn-*")}) == 2


def test_retries_see_their_attempts_resources(anywhere):
    anywhere.rules(work=(1, "gpus=lambda wildcards, attempt: attempt", "probe && [ {resources.gpus} = 2 ]"))
    anywhere.run("--retries", "1")
    assert [len(job.gpus) for job in anywhere.seen()] == [1, 2]


@pytest.mark.since_snakemake(8, 29)
def test_a_failed_job_fails_alone_with_a_full_message(anywhere):
    anywhere.rules(
        bad=(1, "gpus=1", "echo the-cause; probe meet=2 exit=7"),
        good=(1, "gpus=1", "probe meet=2 until=go"),
        later=(1, "gpus=1", "probe", "good"),
    )
    run = anywhere.start("--keep-going")
    run.wait_for_text("exit code 7")
    anywhere.open_gate()
    output = run.finish(ok=False)
    (bad,) = anywhere.seen("bad")
    assert (
        f"Failed on {bad.node} GPU {bad.gpus[0]}" + f" (allocation {bad.allocation})" * bool(bad.allocation) in output
    )
    assert "| the-cause" in output
    assert "/logs/bad-" in output
    assert anywhere.outputs() == ["good-0", "later-0"]


def test_priorities_order_the_jobs_that_wait(local):
    rules = "".join(
        f'rule p{n}:\n    output: touch("p{n}")\n    priority: {n}\n    resources: gpus=1\n    shell: "probe {n}"\n'
        for n in (2, 3, 1)
    )
    local.write(f'rule all:\n    input: "p1", "p2", "p3"\n{rules}').run(*ONE_GPU)
    assert [job.name for job in local.seen()] == ["3", "2", "1"]


@pytest.mark.since_snakemake(9, 17)
def test_a_priority_may_be_any_kind_of_number(local):
    priority = "priority: lambda wildcards: __import__('numpy').float64(1.5)"
    local.write(f'rule work:\n    output: touch("made")\n    {priority}\n    shell: "probe work"').run()
    assert len(local.seen()) == 1


def test_a_resources_cap_limits_and_clamps(local):
    local.rules(work=(4, "gpus=1", "probe meet=2"), big=(1, "gpus=8", "probe && [ {resources.gpus} = 2 ]", "work"))
    local.run("--resources", "gpus=2")
    assert max_at_once(local.seen()) == 2
    assert len(local.seen("big")[0].gpus) == 2


def test_a_group_gets_one_share_computed_from_its_members(slurm):
    project = slurm().rules(work=(3, "gpus_per_task=1, cpus_per_gpu=4, tasks=1", "probe meet=3"))
    output = project.run("--groups", "work=g", "--group-components", "g=3")
    assert [len(member.gpus) for member in project.seen()] == [3, 3, 3]
    assert project.site.jobs()[0]["NumCPUs"] == "12"
    assert "they will all see the same GPUs" in output


def test_a_precommand_runs_before_each_job(local):
    output = local.rules(work=(1, "gpus=1", "probe")).run("--precommand", "export TEST_BEFORE=yes")
    is_passed_on = SNAKEMAKE >= (9, 6)
    assert ("TEST_BEFORE" in local.seen()[0].env) == ("ignores --precommand" not in output) == is_passed_on


def test_immediate_submit_is_refused(local):
    output = local.rules(work=(1, "gpus=1", "probe")).run("--immediate-submit", "--notemp", ok=False)
    assert "--immediate-submit cannot work" in output
    assert not local.seen()


def test_bad_requests_fail_before_submission_and_lose_nothing(slurm):
    bad = {
        "negative": ("gpus=-1", "gpus=-1 is negative"),
        "wordy": ('gpus="many"', "gpus='many' is not a whole number"),
        "wide": ("gpus=5", "gpus=5 needs 5 GPUs on a node"),
        "absurd": ("tasks=10**9", "above the limit of 100,000"),
        "hungry": ("gpus=1, mem_mb=100000", "mem_mb=100000 is more than the 64000 MB"),
        "long": ("gpus=1, runtime=2000", "runtime=2000 (minutes) is above the time limit of 24 h"),
        "model": ('gpu_model="h100"', "No node has gpu_model='h100'. Use one of a100"),
        "lost": ('slurm_partition="nope"', "there is no partition 'nope'"),
        "torn": ("gpus=1, gpus_per_task=2", "gpus=1 and gpus_per_task=2 disagree"),
    }
    project = slurm().rules(**{name: (1, resources, "probe") for name, (resources, _) in bad.items()})
    for name in bad:
        project.write("precious", f"out/{name}-0")
    lines = project.run("--forceall", "--keep-going", ok=False).splitlines()
    for name, (_, message) in bad.items():
        assert any(f"Rule {name} " in line and message in line for line in lines), name
        assert (project.path / f"out/{name}-0").read_text() == "precious"
    assert not project.site.jobs()


def test_without_gpus_the_local_backend_says_what_to_do(local):
    local.site.flags, local.environment["CUDA_VISIBLE_DEVICES"] = ("--gpu-backend", "local"), ""
    output = local.rules(work=(1, "gpus=1", "probe"), cpu=(1, "GPUs=1", "probe")).run("--keep-going", ok=False)
    assert "this machine shows no GPU" in output
    assert "--gpu-devices 0,1" in output
    assert "the resource GPUs requests nothing. Did you mean gpus?" in output
    assert local.outputs() == ["cpu-0"]


def test_the_local_backend_splits_the_devices_that_it_is_shown(local):
    local.site.flags, local.environment["CUDA_VISIBLE_DEVICES"] = ("--gpu-backend", "local"), "GPU-aa,MIG-bb"
    local.rules(work=(2, "gpus=1", "probe meet=2")).run()
    assert sorted(job.gpus for job in local.seen()) == [["GPU-aa"], ["MIG-bb"]]


def test_users_text_stays_text_and_secrets_stay_out_of_files(anywhere):
    values = ["a b", "it's $(touch pwned)", 'q"(x)', "%j", "line\nbreak", "ünï/çode", "a,b", "'edge'", "-dash"]
    home = anywhere.path / "dir %j $(touch pwned) 'é"
    home.mkdir()
    anywhere.write(
        f"""
        import os
        envvars: "SECRET"
        rule all:
            input: expand("out/{{value}}.txt", value={values!r})
        rule work:
            output: "out/{{value}}.txt"
            wildcard_constraints: value="(?s:.+)"
            resources: gpus=1, note="$(touch pwned)"
            run: open(output[0], "w").write(wildcards.value + str(len(os.environ["SECRET"] + config["word"])))
        """
    )
    anywhere.environment["SECRET"] = "hunter2-envvar"
    previous = os.umask(0)
    try:
        anywhere.run("--directory", str(home), "--config", "word=in-the-command", "--gpu-max-gpus", "2")
    finally:
        os.umask(previous)
    assert [(home / f"out/{value}.txt").read_text() for value in values] == [f"{value}28" for value in values]
    assert not list(anywhere.path.rglob("pwned"))
    (run,) = (home / ".snakemake/gpu").iterdir()
    assert stat.S_IMODE(run.stat().st_mode) == 0o700
    assert not any(b"hunter2" in path.read_bytes() for path in run.rglob("*") if path.is_file())
    anywhere.tool("report", "--directory", str(home))
    for path in (run / "journal.jsonl", anywhere.path / "gpu-report.html"):
        assert "in-the-command" not in path.read_text()


@pytest.mark.parametrize(("flags", "folder"), [((), "results"), (("--directory", "other"), "other")])
def test_the_working_directory_is_changed_once(local, flags, folder):
    local.write("where: results", "config.yaml").write("where: unused", "other/config.yaml").write(
        """
        configfile: "config.yaml"
        workdir: config["where"]
        rule work:
            output: "made"
            resources: gpus=1
            shell: "pwd > {output}"
        """
    )
    local.run(*flags)
    assert (local.path / folder / "made").read_text() == f"{local.path / folder}\n"


def test_devices_may_be_given_as_a_range(local):
    local.site.flags = ("--gpu-devices", "0-2,5")
    local.rules(work=(1, "gpus=4", "probe")).run()
    assert local.seen()[0].gpus == ["0", "1", "2", "5"]
