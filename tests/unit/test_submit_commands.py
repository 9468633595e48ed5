"""How a cluster-generic submit command, raw options and other plugins' resource names are read."""

from types import SimpleNamespace

import pytest

from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.resources.collect import collect
from snakemake_gpu_executor.resources.parse import request_from
from snakemake_gpu_executor.resources.submit_command import SubmitCall, find_call, without_unresolved
from tests.unit.test_resources import dialect, parse

PROGRAMS = ("sbatch", "bsub")


@pytest.mark.parametrize(
    "command",
    [
        "sbatch -p gpu --comment 'a && b'",
        "mkdir -p logs/sbatch && sbatch -p gpu --comment 'a && b'",
        "mkdir -p logs/$(date +%F; true)\n/usr/bin/sbatch \\\n  -p gpu \\\r\n  --comment 'a && b'\n",
        "sbatch\n  -p gpu  # don't use cpu\n\n  --comment 'a && b'",
        'sbatch \\ -p "gpu" \\ --comment "a && b"',
        "module load x; A=1 exec sbatch -p gpu --comment a\\ \\&\\&\\ b 2>&1 | cut -d' ' -f4",
        "sbatch $TEST_OPTIONS --comment 'a && b' <",
    ],
)
def test_the_call_is_found(command, monkeypatch):
    monkeypatch.setenv("TEST_OPTIONS", "-p gpu")
    assert find_call(command, PROGRAMS) == SubmitCall("sbatch", ("-p", "gpu", "--comment", "a && b"))


@pytest.mark.parametrize(
    "command",
    ["", "submit.py", "python sbatch.py", "qsub -N sbatch", "if true; then sbatch -p a; else sbatch -p b; fi"],
)
def test_only_a_single_call_is_read(command):
    assert find_call(command, PROGRAMS) is None


@pytest.mark.parametrize(
    "option",
    [
        "--mem=$((2 * (3 + 4)))",
        "-p $(if true; then echo a; else echo b; fi)",
        "-A `id -gn`",
        "--qos $TEST_UNSET",
        "$(if [[ 'x' ]]; then echo '-q x'; fi)",
        "--mem=<TBD>",
    ],
)
def test_what_needs_a_shell_is_set_aside(option):
    call = without_unresolved(find_call(f"sbatch --exclusive {option} -c 2", PROGRAMS))
    assert call == SubmitCall("sbatch", ("--exclusive", "-c", "2"), (option,))


def read(backend, command, defaults=(), **resources):
    """Return the request, notices and warnings of a one-thread job. `command` is None for no submit command."""
    call = find_call(command, PROGRAMS) if command else None
    declared = collect(resources, dialect(backend), defaults, call)
    request = request_from(declared, 1, dialect(backend))
    warnings = " ".join(declared.warnings + declared.rule_warnings)
    return SimpleNamespace(request=request, notices=" ".join(declared.notices), warnings=warnings)


@pytest.mark.parametrize(
    ("backend", "command", "resources"),
    [
        ("slurm", "sbatch --parsable --export ALL --gres=gpu:0 --qos= -A '' -t 1-0", {"runtime": 1440}),
        ("slurm", "sbatch -p a --gres=gpu:0 -p b --gres=gpu:2", {"slurm_partition": "b", "gpus_per_node": 2}),
        ("slurm", "sbatch -J -o x --error= --requeue -D . -c2", {"cpus_per_task": 2}),
        ("lsf", "bsub -J x -oo x -r -env all -q gpu -gpu num=1", {"lsf_queue": "gpu", "gpus_per_node": 1}),
        ("local", "bsub -q gpu -gpu num=1", {"gpus_per_node": 1}),
        ("lsf", "bsub -R rusage[ngpus_excl_p=2]", {"gpus_per_node": 2, "lsf_gpu_mode": "exclusive_process"}),
        ("slurm", "bsub -R rusage[ngpus_shared=1]", {"gpus_per_node": 1}),
        ("lsf", "bsub -q 'short long'", {"lsf_queue": "short,long"}),
        ("slurm", "sbatch --nodes=1-2 -t UNLIMITED", {"nodes": 1}),
    ],
)
def test_a_call_means_what_the_resources_would(backend, command, resources):
    assert read(backend, command).request == parse(backend, **resources)


@pytest.mark.parametrize(
    ("backend", "command", "passed"),
    [
        ("slurm", "sbatch --export all,A=1", ("--export=all,A=1",)),
        ("lsf", "bsub -env 'ALL, A=1'", ("-env", "ALL, A=1")),
    ],
)
def test_variables_may_be_added_to_the_environment(backend, command, passed):
    assert read(backend, command).request.options.extra == passed


@pytest.mark.parametrize("backend", ["lsf", "slurm"])
def test_a_gpu_under_a_name_of_the_sites_own_is_warned_of(backend):
    assert "rusage[gpu_k80]" in read(backend, "bsub -R rusage[gpu_k80=1]").warnings
    assert not read(backend, "bsub -R rusage[gpu_k80=0]").warnings


def test_an_option_does_not_take_the_next_one_for_its_value():
    with pytest.raises(GpuError, match="gives -q no value"):
        read("lsf", "bsub -q -gpu num=1")


def test_the_call_comes_before_resources_and_says_so():
    found = read("slurm", "sbatch --gres=gpu:0 --mem-per-cpu=1G", ["mem_mb"], gpus=1, mem_mb=5, runtime=3)
    assert found.request == parse(mem_mb_per_cpu=1024, runtime=3)
    assert found.warnings == "The resource gpus is overridden by cluster-generic-submit-cmd."


@pytest.mark.parametrize(
    ("backend", "extra", "named"),
    [
        ("slurm", "--job-name a --out=x -ey --requeue", "--job-name, --output, --error, --requeue"),
        ("lsf", "-J a[1-5] -ologs/%J.out -eo x -r -Q all", "-J, -o, -eo, -r, -Q"),
    ],
)
def test_options_for_names_logs_and_reruns_are_left_out_with_a_notice(backend, extra, named):
    found = read(backend, None, **{f"{backend}_extra": extra})
    assert found.request == parse(backend)
    assert found.notices.startswith(f"Leaving out {named}: ")


@pytest.mark.parametrize(
    ("backend", "theirs", "ours"),
    [
        ("slurm", {"time": "12:00:00"}, {"runtime": 720}),
        ("slurm", {"time": "0-12"}, {"runtime": 720}),
        ("slurm", {"time": " '12H'"}, {"runtime": 720}),
        ("slurm", {"time": "720min"}, {"runtime": 720}),
        ("slurm", {"time_min": 5, "mem_gb": 1.5}, {"runtime": 5, "mem_mb": 1536}),
        ("slurm", {"partition": "a", "account": "b"}, {"slurm_partition": "a", "slurm_account": "b"}),
        ("lsf", {"queue": "a", "project": "b"}, {"lsf_queue": "a", "lsf_project": "b"}),
    ],
)
def test_other_names_are_read_where_they_are_certain(backend, theirs, ours):
    found = read(backend, None, **theirs)
    assert found.request == parse(backend, **ours)
    assert found.warnings == ""


@pytest.mark.parametrize("theirs", [{"time": 12}, {"time": "12:00"}, {"partition": 3}, {"mem_gb": "much"}])
def test_other_names_are_warned_of_where_they_are_not(theirs):
    found = read("slurm", None, **theirs)
    assert found.request == parse()
    assert f"The resource {next(iter(theirs))} is not read" in found.warnings


def test_our_names_come_before_other_names_unless_they_are_mere_defaults():
    both = {"partition": "theirs", "slurm_partition": "ours", "mem_gb": 2, "mem_mb": 1000}
    assert parse(**both) == parse(slurm_partition="ours", mem_mb=1000)
    assert parse(defaults=["slurm_partition", "mem_mb"], **both) == parse(slurm_partition="theirs", mem_mb=2048)
    assert parse(defaults=list(both), **both) == parse(slurm_partition="ours", mem_mb=2048)
