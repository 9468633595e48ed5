"""From a rule's resources to its `Request`, in every spelling and on every back end."""

from dataclasses import replace
from fractions import Fraction

import pytest

from snakemake_gpu_executor.fit.candidates import fit
from snakemake_gpu_executor.model.cluster import Gres
from snakemake_gpu_executor.model.config import PlannerConfig
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.request import Request, SubmitOptions
from snakemake_gpu_executor.resources.collect import collect
from snakemake_gpu_executor.resources.other_names import probably_meant
from snakemake_gpu_executor.resources.parse import parse_request
from snakemake_gpu_executor.schedulers import registry
from snakemake_gpu_executor.schedulers.lsf.dialect import LsfDialect
from snakemake_gpu_executor.schedulers.settings import SchedulerSettings
from tests.unit.scripted import PARTITION


def dialect(backend):
    """Return the dialect of the back end with this name, with the other schedulers' as foreign."""
    return registry.dialect(registry.BACKENDS[backend](SchedulerSettings()))


def parse(backend="slurm", threads=1, defaults=(), **resources):
    """Return the request for these resources. `defaults` names those that come from --default-resources."""
    return parse_request(resources, threads, dialect(backend), defaults)


@pytest.mark.parametrize(
    "resources",
    [
        {"gpus": 2},
        {"gpu": 2},
        {"nvidia_gpu": 2},
        {"gpus_per_node": 2},
        {"gpus": "2"},
        {"gpus": " 2 "},
        {"gpus": "'2'"},
        {"gpus": "2.0"},
        {"gres": "gpu:2"},
        {"gres": "'gpu:2'"},
        {"gres": "gres/gpu:2"},
        {"slurm_extra": "--gres=gpu:2"},
        {"slurm_extra": "'--gres gpu:2'"},
        {"slurm_extra": "--gpus=2"},
        {"slurm_extra": "--gpus 2"},
        {"slurm_extra": "-G2"},
        {"slurm_extra": "-G 2"},
        {"slurm_extra": "--gpus-per-node=2"},
        {"gpus": 2, "gpu": "2", "gres": "gpu:2"},
        # These values count as not set.
        {"gpus": 2, "tasks": -1, "tasks_per_gpu": 0, "cpus_per_task": -1, "cpus_per_gpu": -1},
        {"gpus": 2, "gres": "", "gpu_model": "<TBD>", "slurm_partition": " ", "mem_mb": "<TBD>"},
        {"gpus": 2, "slurm_extra": "--no-requeue"},
        # Of the other scheduler's options, only the GPUs count.
        {"lsf_extra": "-gpu num=2 -q ignored"},
    ],
)
def test_spellings_of_two_gpus(resources):
    request = parse(**resources)
    assert request.gpus == 2
    assert request.tasks == 1
    assert request.cpus_per_task == 1
    assert request.options == SubmitOptions()


@pytest.mark.parametrize(
    "extra", ["-gpu num=2", "-gpu 'num=2/host'", '-R "rusage[ngpus_physical=2]"', "-R rusage[ngpus_physical=2]"]
)
def test_lsf_spellings_of_two_gpus(extra):
    assert parse("lsf", lsf_extra=extra) == Request(gpus=2, nodes=1, names_cpus=False)


@pytest.mark.parametrize(
    ("resources", "model", "gpus"),
    [
        ({"gpus": "a100:2"}, "a100", 2),
        ({"gres": "gpu:nvidia_h100_nvl_1g.12gb:1"}, "nvidia_h100_nvl_1g.12gb", 1),
        ({"gres": "gpu:a100"}, "a100", 1),
        ({"gres": "gpu"}, None, 1),
        ({"gpu_model": "a100-80gb"}, "a100-80gb", 1),
        ({"gpu_model": 4090, "gpu": 3}, "4090", 3),
        ({"gpu_model": "a100", "gpu": 0}, None, 0),
        ({"gpu_model": "a100", "defaults": ["gpu_model"]}, None, 0),
    ],
)
def test_models_are_opaque_text(resources, model, gpus):
    request = parse(**resources)
    assert request.options.gpu_model == model
    assert request.gpus == gpus


@pytest.mark.parametrize(
    ("resources", "gpus_tasks_nodes"),
    [
        ({"tasks": 3, "gpus_per_task": 2}, (6, 3, None)),
        ({"nodes": 2, "gres": "gpu:4"}, (8, 2, 2)),
        ({"nodes": 2, "tasks_per_node": 3, "gpus_per_task": 1}, (6, 6, 2)),
        ({"tasks": 4, "gpus": 4, "gpus_per_node": 2}, (4, 4, 2)),
        ({"gpu": 2, "tasks_per_gpu": 2, "mpi": "srun"}, (2, 4, None)),
        ({"gpu": 2, "tasks_per_gpu": 2}, (2, 1, None)),
        ({"gpu": 0, "gpu_model": "a100", "defaults": ["gpu"]}, (1, 1, None)),
        ({"tasks": 1, "nodes": 2, "gpus_per_node": 4, "defaults": ["tasks"]}, (8, 2, 2)),
        ({"nodes": 1, "tasks": 8, "tasks_per_node": 4, "defaults": ["nodes"]}, (0, 8, 2)),
        ({"nodes": 1, "tasks": 8, "defaults": ["nodes"]}, (0, 8, 1)),
        ({"backend": "lsf", "gpus": 2, "lsf_extra": "-gpu mode=shared"}, (2, 1, None)),
        ({"backend": "lsf", "lsf_extra": "-gpu mode=shared", "defaults": ["lsf_extra"]}, (1, 1, None)),
    ],
)
def test_gpus_tasks_and_nodes_follow_from_each_other(resources, gpus_tasks_nodes):
    request = parse(**resources)
    assert (request.gpus, request.tasks, request.nodes) == gpus_tasks_nodes


@pytest.mark.parametrize("text", ["1/4", "0.25", ".25", "1 / 4", "2/8"])
def test_part_of_a_gpu(text):
    request = parse(gpus=text)
    assert request.gpus == 1
    assert request.fraction == Fraction(1, 4)


def test_cpus_follow_the_official_precedence():
    assert parse(threads=4).cpus_per_task == 4
    assert parse(threads=4, gpu=1, cpus_per_gpu=2).cpus_per_gpu == 2
    both = parse(threads=4, gpu=1, cpus_per_gpu=2, cpus_per_task=6)
    assert both.cpus_per_task == 6
    assert both.cpus_per_gpu is None


def test_the_rule_beats_a_default_of_another_spelling():
    assert parse(gpu=0, gres="gpu:2", defaults=["gpu"]).gpus == 2
    assert parse(runtime=60, slurm_extra="--time=1-00:00:00", defaults=["runtime"]).runtime == 86400
    assert parse(mem_mb=1000, slurm_extra="--mem=2G", defaults=["mem_mb"]).mem_mb == 2048
    assert parse(mem_mb=9000, mem_mb_per_cpu=100, defaults=["mem_mb_per_cpu"]).mem_mb_per_cpu is None


def test_what_the_scheduler_decides_per_allocation():
    request = parse(slurm_partition="a, b", slurm_account=123, clusters="c", slurm_extra="-q high -x n[1-2] --nice=5")
    assert request.options == SubmitOptions(
        partition="a,b",
        account="123",
        qos="high",
        cluster="c",
        exclude=frozenset({"n1", "n2"}),
        extra=("--nice=5",),
    )
    assert request.pack


@pytest.mark.parametrize(
    ("resources", "gres", "reason"),
    [
        ({"gres": "gpu:1,lscratch:20"}, ("lscratch:20",), "lscratch:20"),
        ({"gres": "shard:1"}, ("shard:1",), "shard:1"),
        ({"slurm_extra": "--licenses=matlab:1"}, (), "slurm_extra"),
        ({"slurm_extra": "--tmp 10G"}, (), "slurm_extra"),
        ({"backend": "lsf", "lsf_extra": "-R rusage[matlab=1]"}, (), "lsf_extra"),
        ({"backend": "lsf", "lsf_extra": "-M 8000"}, (), "lsf_extra"),
        ({"backend": "lsf", "lsf_extra": "-M8000"}, (), "lsf_extra"),
        ({"gpu_pack": False}, (), "gpu_pack"),
    ],
)
def test_what_is_per_job_by_nature_keeps_the_job_unpacked(resources, gres, reason):
    request = parse(**resources)
    ((nodeset, _),) = fit(request, [PARTITION], PlannerConfig())
    assert nodeset.solo
    assert nodeset.options.gres == gres
    assert reason in nodeset.why_solo


def test_the_official_lsf_plugins_resources():
    request = parse("lsf", lsf_queue="q", lsf_project="p", walltime="1:30", mpi="mpirun", tasks=4, ptile=2)
    assert request.options == SubmitOptions(partition="q", account="p")
    assert request.runtime == 5400
    assert request.nodes == 2
    assert parse("lsf", time_min=5).runtime == parse("lsf", time="00:05:00").runtime == 300
    assert parse("lsf", tasks=4, span="hosts=1").nodes == 1


@pytest.mark.parametrize(
    ("resources", "message"),
    [
        ({"gpus": 1, "gpu": 2}, "gpus=1 and gpu=2 disagree"),
        ({"gpu": 1, "gres": "gpu:2"}, "gpu=1 and gres='gpu:2' disagree"),
        ({"gpu_model": "a", "gres": "gpu:b:1"}, "gpu_model='a' and gres='gpu:b:1' disagree"),
        ({"slurm_partition": "a", "slurm_extra": "-p b"}, "disagree"),
        ({"gpus": True}, "not a whole number"),
        ({"gpus": 10**9}, "above the limit of 100,000"),
        ({"nodes": 10**5, "tasks_per_node": 10**5}, "above the limit of 100,000"),
        ({"gpus": "1.5"}, "whole GPUs, or a part of one"),
        ({"gpus": "1/0"}, "not a whole number"),
        ({"gpus": "1/2", "tasks": 2}, "needs one task"),
        ({"nodes": 2, "tasks": 1}, "a task cannot span nodes"),
        ({"nodes": 2, "gpus": 1}, "without a GPU"),
        ({"mem_mb": -5}, "negative"),
        ({"slurm_account": "a\n#SBATCH --x"}, "control character"),
        ({"gpu_model": "a:1,shard"}, "single name"),
        ({"gpu_signal": "KILL@5"}, "SIGNAL@MINUTES"),
        ({"slurm_extra": "--comment='open"}, "never closed"),
        ({"slurm_extra": "script.sh"}, "not an option"),
        ({"slurm_extra": "--gres"}, "no value"),
        ({"slurm_extra": "--input=x"}, "cannot hold --input"),
        ({"slurm_extra": "--array=x"}, "cannot hold --array"),
        ({"slurm_extra": "--wrap=x"}, "cannot hold --wrap"),
        ({"slurm_extra": "--export=x"}, "cannot hold --export"),
        ({"slurm_extra": "-a 1-5"}, "cannot hold --array"),
        ({"slurm_extra": "--arr=1-5"}, "cannot hold --array"),
        ({"backend": "lsf", "lsf_extra": "-Is"}, "cannot hold -Is"),
        ({"backend": "lsf", "lsf_extra": "-gpu nmu=1"}, "unknown -gpu key 'nmu'"),
        ({"backend": "lsf", "gpus": "1/2", "lsf_gpu_mode": "exclusive_process"}, "admits one process"),
    ],
)
def test_bad_input_names_its_cause(resources, message):
    with pytest.raises(GpuError, match=message):
        parse(**resources)


def test_lsf_slots_and_memory_keep_their_totals():
    def tasks_cpus_nodes(threads=1, **resources):
        request = parse("lsf", threads, **resources)
        return request.tasks, request.cpus_per_task, request.nodes or 1

    assert tasks_cpus_nodes(lsf_extra='-n 8 -R "span[ptile=8]" -gpu num=1') == (1, 8, 1)
    assert tasks_cpus_nodes(threads=8, ptile=8) == (1, 8, 1)
    assert tasks_cpus_nodes(threads=8, mpi="mpirun", ptile=4) == (8, 1, 2)
    assert parse("lsf", lsf_extra="-R rusage[mem=4000/task]").mem_mb_per_cpu == 4000
    # The site's conventions say what a size without a unit or a scope means.
    bare = {"lsf_extra": "-R rusage[mem=4]"}
    assert parse_request(bare, 1, LsfDialect(unit_mb=1024)).mem_mb == 4096
    assert parse_request(bare, 1, LsfDialect(mem_per_slot=True)).mem_mb_per_cpu == 4


def test_the_other_schedulers_options_count_only_for_their_gpus():
    assert parse("local", slurm_extra="--requeue -o log --gres=gpu:2").gpus == 2
    assert parse("slurm", lsf_extra="-J name -gpu -").gpus == 1


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("gpu_per_task", "gpus_per_task"),
        ("GPUs", "gpus"),
        ("ngpus", "gpus"),
        ("gpus", None),
        ("disk_mb", None),
        ("api_calls", None),
        ("tmpdir", None),
    ],
)
def test_a_typo_is_matched_with_the_resource_that_was_meant(name, meant):
    assert probably_meant(name, dialect("local").known) == meant


@pytest.mark.parametrize(
    ("attached", "apart"),
    [
        ("-qgpu -Pp1 -W30 -n4", "-q gpu -P p1 -W 30 -n 4"),
        ('-R"rusage[mem=4000]" -gpu"num=2"', "-R rusage[mem=4000] -gpu num=2"),
        ("-n 4,8 -R span[hosts=-1]", "-n 4"),
        ("-n4,8", "-n 4"),
    ],
)
def test_lsf_values_may_be_attached(attached, apart):
    request = parse("lsf", lsf_extra=attached)
    assert request == parse("lsf", lsf_extra=apart)
    assert request != parse("lsf")


def test_lsf_options_that_only_begin_alike_are_passed_on():
    words = ("-We", "10", "-nnodes", "2", "-outdir", "/x", "-ext", "y", "-network", "z")
    assert parse("lsf", lsf_extra=" ".join(words)).options.extra == words


def test_only_a_rule_that_says_nothing_of_cpus_leaves_them_to_the_site():
    assert not parse(gpus=1).names_cpus
    assert parse(gpus=1, threads=2).names_cpus
    assert parse(gpus=1, cpus_per_task=1).names_cpus
    assert parse(gpus=1, cpus_per_gpu=1).names_cpus
    assert parse(gpus=1, slurm_extra="-c1").names_cpus


def test_two_aliases_that_disagree_are_refused_and_two_that_agree_are_read():
    assert parse(time="2h", walltime="2h").runtime == 7200
    with pytest.raises(GpuError, match=r"time='1h'.*walltime='2h'"):
        parse(time="1h", walltime="2h")


@pytest.mark.parametrize(
    "gres",
    [
        "--gres=gpu:2",
        "--gres gpu:2",
        "--gres='gpu:2'",
        "--gres=gres:gpu:2",
        "--gres=gres/gpu:2",
        "gres=gpu:2",
        "gres:gres/gpu:2",
        "gres/gpu=2",
        "gpu=2",
        "gpu: 2",
        "gpu::2",
    ],
)
@pytest.mark.parametrize("backend", ["slurm", "lsf", "local"])
def test_a_gres_with_one_meaning_is_read_however_it_is_written(backend, gres):
    assert parse(backend, gres=gres) == parse(backend, gpus_per_node=2)


def test_the_prefixes_of_a_gres_are_removed_from_every_entry():
    request = parse(gres='--gres="gres:gpu:a100:1, gres/lscratch=20G,10gbe"')
    assert request.gpus == 1
    assert request.options == SubmitOptions(gpu_model="a100", gres=("lscratch:20G", "10gbe"))
    assert parse(slurm_extra="--gres=--gres=gpu:1") == parse(gres="gpu:1")


@pytest.mark.parametrize("gres", [0, "none", "--gres=none", "--gres="])
def test_a_gres_can_ask_for_nothing(gres):
    assert parse(gres=gres) == parse()


@pytest.mark.parametrize(
    "gres", [1, "gpu:1 lscratch:20", "gpu:1;lscratch:20", "lscratch 20", "lscratch:", "lscratch:-5", ":1", "a=b"]
)
def test_what_cannot_be_a_gres_is_refused_and_quoted(gres):
    with pytest.raises(GpuError, match=r"NAME\[:TYPE\]\[:COUNT\]") as error:
        parse(gres=gres)
    assert f"gres={gres!r}" in str(error.value)


@pytest.mark.parametrize(
    ("backend", "resource", "value", "option"),
    [
        ("slurm", "gres", "--gpus=1", "--gpus"),
        ("slurm", "gres", "--gres=gpu:1 --mem=4G", "--mem"),
        ("slurm", "slurm_partition", "--partition=gpu", "--partition"),
        ("slurm", "slurm_partition", "-p gpu", "-p"),
        ("slurm", "slurm_partition", "gpu --gres=gpu:1", "--gres"),
        ("slurm", "partition", "-p gpu", "-p"),
        ("slurm", "slurm_account", "-A lab", "-A"),
        ("slurm", "qos", "--qos=high", "--qos"),
        ("slurm", "constraint", "--constraint=a100", "--constraint"),
        ("slurm", "reservation", "--reservation course", "--reservation"),
        ("slurm", "clusters", "-M other", "-M"),
        ("slurm", "gpu_model", "-C a100", "-C"),
        ("slurm", "gpus", "--gres=gpu:1", "--gres"),
        ("lsf", "lsf_queue", "-q gpu", "-q"),
        ("lsf", "lsf_project", "-P lab", "-P"),
        ("lsf", "lsf_gpu_mode", "-gpu shared", "-gpu"),
        ("lsf", "span", "-R span[hosts=1]", "-R"),
    ],
)
def test_an_option_in_place_of_a_value_is_refused_and_quoted(backend, resource, value, option):
    with pytest.raises(GpuError) as error:
        parse(backend, **{resource: value})
    assert f"{resource}={value!r} holds the option {option}." in str(error.value)


def test_a_dash_does_not_make_a_value_an_option():
    request = parse(slurm_partition="gpu-a,gpu-b", slurm_account="my-lab", mpi="srun --mpi=pmix")
    assert request.options == SubmitOptions(partition="gpu-a,gpu-b", account="my-lab")
    assert parse("lsf", span="hosts=-1") == parse("lsf")


@pytest.mark.parametrize(
    ("resources", "message"),
    [
        ({"constraint": "fast", "slurm_extra": "-x a,b"}, "Every node with constraint='fast' is excluded"),
        ({"constraint": "slow", "slurm_extra": "-x a"}, "No node has constraint='slow'"),
        ({"gpus": 1, "gres": "gpumem:24G"}, "No node has the gres gpumem:24G"),
    ],
)
def test_a_job_that_no_node_suits_is_told_the_true_cause(resources, message):
    node_type = replace(PARTITION.nodes[0], features=frozenset({"fast"}), gres=(Gres("gpumem", 1024),))
    with pytest.raises(GpuError, match=message):
        fit(parse(**resources), [replace(PARTITION, nodes=(node_type,))], PlannerConfig())


@pytest.mark.parametrize("defaults", [(), ("time",)])
def test_a_warning_is_about_the_rule_unless_its_value_is_a_default(defaults):
    declared = collect({"time": 12}, dialect("slurm"), defaults, call=None)
    assert bool(declared.warnings) == bool(defaults)
    assert bool(declared.rule_warnings) != bool(defaults)
