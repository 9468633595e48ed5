"""From what a rule writes and what is known of the cards, to a job's place and its part of a GPU."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import structs

from snakemake_gpu_executor.controller.site import Site, device_memory
from snakemake_gpu_executor.fit.candidates import fit
from snakemake_gpu_executor.model.cluster import NodeType, Partition, Size, is_slice
from snakemake_gpu_executor.model.config import PlannerConfig
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.gpu_memory import CONTEXT_MB, Cards, by_name
from snakemake_gpu_executor.model.job import Fingerprint, JobSpec, PartitionList, job_class_of
from snakemake_gpu_executor.model.ledger import Ledger
from snakemake_gpu_executor.model.results import FailureCause, Outcome, Result
from snakemake_gpu_executor.model.scheduling import Grant, GrantedNode, Phase, Status
from snakemake_gpu_executor.model.usage import Sample
from snakemake_gpu_executor.pool import actions, events
from snakemake_gpu_executor.pool.pool import Pool
from snakemake_gpu_executor.protocol import messages
from snakemake_gpu_executor.schedulers.settings import SchedulerSettings
from snakemake_gpu_executor.store.history import History
from tests.unit.scripted import Scripted
from tests.unit.test_resources import parse

GIB = 1024
NO_GPU_USE = {"mem_mb": 100, "cpu_seconds": 1}


def nodes(names, *models, cpus=16):
    return NodeType(frozenset(names), cpus, 256000, tuple((model, 2) for model in models))


SMALL_AND_BIG = [Partition("small", (nodes("a", "v100"),), default=True), Partition("big", (nodes("b", "h200"),))]


class Sized(Scripted):
    """A pool whose jobs are fitted by a real `Site`, as the controller does it."""

    def __init__(self, partitions, earlier=None, **config):
        super().__init__(**config)
        listed = PartitionList(tuple(partitions))
        self.site, self.specs = Site(SchedulerSettings(backend="local")), {}
        self.site.config, self.site.partitions = self.config, lambda options: listed
        self.site.scheduler.has_queue = True
        self.earlier = earlier or History()
        self.pool = Pool(self.config, self.site.recall(self.earlier))

    @property
    def said(self):
        return [notice.text for notice in self.done(actions.NoticeAction) if notice.warning]

    def spec(self, rule="rule", **resources):
        request, key = parse(**{"runtime": 60, "mem_mb": 2000} | resources), f"{len(self.specs)}.1"
        job_class = job_class_of(rule, self.site.fit(request), request.runtime)
        self.specs[key] = JobSpec(key, job_class, request, sharing=self.site.sharing(request, Fingerprint(rule, key)))
        return self.specs[key]

    def ask(self, count=1, **resources):
        self.tell(*[events.JobArrivedEvent(self.spec(**resources)) for _ in range(count)])
        return self.wait(5)

    def tell(self, *news):
        super().tell(*news)
        self.site.cards = self.pool.sizer.cards
        self.earlier.note_cards(self.pool.knowledge().cards)

    def grant(self, node, gpu_mb, **more):
        number = self.pending()[0]
        self.statuses[number] = Status(str(number), Phase.RUNNING)
        self.speaking.add(number)
        granted = GrantedNode(node, self.accepted[number].size, gpu_mb=gpu_mb, **more)
        self.tell(events.ReportedEvent(number, messages.Hello(Grant(str(number), (granted,)))))
        return self.wait(5)

    def finish(self, start, result):
        self.tell(events.ReportedEvent(start.allocation, messages.Ended(start.job, result)))
        return self.wait(5)

    def waits_for(self):
        return [self.accepted[number].options for number in self.pending()]


@pytest.mark.parametrize(
    ("typed", "mib"),
    [
        *((text, 19074) for text in ("20GB", "20G", "20 gb", " '20GB' ", "20000MB", "0.02TB", "20 gigabytes")),
        *((text, 20480) for text in ("20GiB", "20 gib", "20Gi", "20480MiB")),
        ("1.5GiB", 1536),
    ],
)
def test_a_size_as_people_type_it(typed, mib):
    assert parse(gpus=typed) == replace(parse(gpus=1), gpu_mb=mib)
    assert device_memory(SchedulerSettings(device_memory=typed)) == mib


@pytest.mark.parametrize(
    ("resources", "said"),
    [
        *(({"gpus": text}, 'a size "20GB" or "auto"') for text in ("2 gpus", "20Gbit", "1,5GB", "automatic", "-2GB")),
        *(({"gpus": text}, "no size that a GPU can have") for text in ("0GB", "9" * 20 + "TB")),
        *(({"gpus": text, "tasks": 2}, "needs one task") for text in ("20GB", "auto")),
        ({"gpus": "20GB", "gpu": "30GB"}, "gpu='30GB'"),
        ({"gpus": "auto", "gres": "gpu:2"}, "gres="),
    ],
)
def test_what_is_no_size_or_cannot_have_one(resources, said):
    with pytest.raises(GpuError, match=said):
        parse(**resources)


def test_the_memory_of_a_device_needs_its_unit():
    with pytest.raises(GpuError, match=r"--gpu-device-memory '90' is not a size.*unit"):
        device_memory(SchedulerSettings(device_memory=90))


@pytest.mark.parametrize(
    ("model", "real_mb"),
    [
        ("NVIDIA H100 80GB HBM3", 81559),
        ("h200", 143771),
        ("a100", 40960),
        ("a100", 81920),
        ("a100_80", 81920),
        ("nvidia_a100-sxm4-40gb", 40960),
        ("TeslaV100_SXM2_32GB", 32768),
        ("Tesla T4", 15360),
        ("l40s", 46068),
        ("rtx_2080_ti", 11264),
        ("a100_3g.20gb", 19968),
        ("nvidia_h100_80gb_hbm3_1g.10gb", 9984),
        ("mig-a100-10gb", 9984),
        ("a100_1g.5g", 4864),
        ("gpua100", 40960),
        ("nvidia_gh200_120gb", 97871),
        ("nvidia_gh200_480gb", 97871),
        ("gh200_144g", 146831),
        ("ada_5000", 32760),
        ("nvidia_rtx_5000_ada_generation", 32760),
        ("Ada_RTX_6000", 49140),
        ("rtx4000ada", 20475),
        ("nvidia_rtxa5000", 24564),
    ],
)
def test_a_models_name_bounds_its_memory(model, real_mb):
    card = by_name(model)
    assert 0.4 * real_mb < card.usable < real_mb - 700 and real_mb <= card.most <= 2 * real_mb


def test_a_name_promises_no_more_than_the_card_has_and_tells_a_slice():
    assert by_name("nvidia_gh200_120gb").usable < 97871
    assert [is_slice(model) for model in ("a100_3g", "a100_80g", "gh200_144g")] == [True, False, False]


@pytest.mark.parametrize("model", ["", "tesla", "gpu", "a1000", "t400", "a100_3g", "a100_mig_3g", "nvidia_5000"])
def test_other_names_say_nothing(model):
    assert by_name(model) is None


@given(st.integers(4, 200), st.lists(st.integers(1, 1000), min_size=1, max_size=30))
def test_sizes_never_overfill_a_device_and_like_ones_fill_it(card_gib, thousandths):
    usable, partition = card_gib * GIB, Partition("p", (nodes("a", "", cpus=64),))
    ledger, held = Ledger([GrantedNode("a", Size(2, 64, 256000))]), {}
    for size in (max(usable * part // 1000, 1) for part in thousandths):
        request = replace(parse(gpus=f"{size}MiB", mem_mb=100), max_sharers=64)
        ((nodeset, shape),) = fit(request, [partition], PlannerConfig(), cards=Cards(usable))
        assert shape.seats == max(min(usable // (size + CONTEXT_MB), 64), 1)
        if share := ledger.find(shape, nodeset.options):
            ledger.take(share, shape)
            held.setdefault(share, []).append(size + CONTEXT_MB)
    assert all(len(sizes) == 1 or sum(sizes) <= usable for sizes in held.values())


def test_on_nodes_with_two_models_the_large_one_is_named():
    ((nodeset, shape),) = fit(
        replace(parse(gpus="30GB"), max_sharers=9), [Partition("p", (nodes("ab", "t4", "h100"),))], PlannerConfig()
    )
    assert (nodeset.options.gpu_model, nodeset.options.exclude, shape.seats) == ("h100", frozenset(), 2)


def test_a_list_of_partitions_loses_those_with_small_cards():
    (options,) = Sized(SMALL_AND_BIG).ask(gpus="60GB", slurm_partition="small,big").waits_for()
    assert options.partition == "big"


def test_a_free_gpu_in_a_partition_of_small_cards_does_not_get_a_large_job():
    site = Sized(SMALL_AND_BIG).ask(gpus=1).grant("a", 16 * GIB).ask(gpus="60GB")
    site.finish(site.done(actions.StartAction)[0], Result(None, 9))
    assert [start.job for start in site.done(actions.StartAction)] == ["0.1"]
    assert [options.partition for options in site.waits_for()] == ["big"]


def test_a_job_that_was_not_foreseen_moves_on_from_a_card_that_is_too_small():
    site = Sized([Partition("p", (nodes("a", "a100"), nodes("b", "a100", cpus=32)))]).ask(gpus="60GB")
    site.grant("a", 40 * GIB)
    assert (site.done(actions.StartAction), [options.exclude for options in site.waits_for()]) == ([], [{"a"}])


@pytest.mark.parametrize("named", ["p", "p,q"])
def test_where_nodes_are_hidden_parts_are_of_the_smallest_card_and_the_largest_bounds_a_size(named):
    hidden, earlier = [Partition(name, (nodes("?", ""),)) for name in "pq"], History()
    for gib in (80, 16):
        Sized(hidden, earlier).ask(gpus=1, slurm_partition=named).grant(f"node{gib}", gib * GIB)
    site = Sized(hidden, earlier)
    request = replace(parse(gpus="6GB", slurm_partition=named), max_sharers=9)
    assert (
        site.site.fit(request)[0].shape.seats,
        site.spec(gpus="40GB", slurm_partition=named).job_class.shape.fraction,
    ) == (
        2,
        None,
    )
    site.ask(gpus="100GB", slurm_partition=named).grant("node80", 80 * GIB)
    assert "the largest available GPU has 80 GiB" in site.done(actions.RejectAction)[0].reason


def test_a_card_that_is_larger_than_its_name_promised_is_used_by_the_jobs_that_waited_for_it():
    site = Sized([Partition("p", (nodes("a", "h100"),))], max_gpus=1).ask(8, gpus="9000MiB").grant("a", 80 * GIB)
    assert [start.allocation for start in site.done(actions.StartAction)] == [1] * 7


def test_a_machine_whose_cards_differ_says_how_to_use_the_large_ones():
    site = Sized([Partition("p", (nodes("a", ""),))]).ask(gpus="40GB").grant("a", 24 * GIB, gpus_differ=True)
    assert len(site.done(actions.RejectAction)) == 1 and "--gpu-devices" in site.said[0]


@pytest.mark.parametrize("is_foreseen", [True, False])
def test_a_lone_job_books_no_seats_for_the_sharers_that_end_before_it(is_foreseen):
    site = Sized([Partition("p", (nodes("a", "h100"),))])
    trainings, last = [site.spec(gpus="2GB") for _ in range(8)], site.spec("evaluate", gpus="2GB")
    if is_foreseen:
        dag = [events.DagNodeSpec(n, spec.job_class, sharing=spec.sharing) for n, spec in enumerate(trainings)]
        dag.append(events.DagNodeSpec(8, last.job_class, tuple(range(8)), sharing=last.sharing))
        site.tell(events.DagChangedEvent(tuple(dag), {}))
    seats = []
    for specs in (trainings, [last]):
        site.tell(*map(events.JobArrivedEvent, specs))
        seats.append(site.pool.jobs.waiting_jobs()[0].shape.seats)
        site.tell(*(events.JobCancelledEvent(spec.key) for spec in specs))
    assert seats == [8, 1]


def test_adopted_sharers_keep_their_cpus_and_memory():
    partition, job = Partition("p", (nodes("a", "h100"),)), {"gpus": "2GB", "mem_mb": 16000, "threads": 4}
    first = Sized([partition], max_gpus=1).ask(7, **job).grant("a", 80 * GIB)
    starts, (allocation,) = first.done(actions.StartAction), first.pool.allocations
    assert len(starts) == 4

    second = Sized([partition], max_gpus=1)
    adopted = tuple(
        events.AdoptedJob(second.spec(**job), s.share, s.layout, s.retry_policy, 1, 5, True, s.memory.mb)
        for s in starts
    )
    grant = Grant("1", (GrantedNode("a", allocation.spec.size, gpu_mb=80 * GIB),))
    booked = events.AllocationRequest(allocation.nodeset, allocation.spec, (), 1)
    second.speaking.add(1)
    second.tell(events.TookOverEvent((events.AdoptedAllocation(1, booked, 5, grant, adopted, 4),), 1))
    assert second.ask(3, **job).done(actions.StartAction) == []
    assert len(second.finish(starts[0], Result(None, 9)).done(actions.StartAction)) == 1


def measured(*samples):
    earlier = History()
    earlier.cards["/a/"] = 80 * GIB
    earlier.samples["rule"] = samples
    return earlier


@pytest.mark.parametrize("cause", [FailureCause.GPU_MEMORY, FailureCause.ERROR, FailureCause.SUSPECT_RESULT])
@pytest.mark.parametrize(("reruns", "parts"), [(0, [None]), (1, [1 / 8, None]), (2, [1 / 8, None])])
def test_auto_leaves_a_job_a_last_try_on_a_whole_gpu(reruns, parts, cause):
    earlier = measured(Sample(gpu_mb=4000, gpu_percent=5, mem_mb=2000, cpus=1))
    site = Sized([Partition("p", (nodes("a", "h100"),))], earlier, max_gpus=1, max_reruns=reruns)
    site.ask(8, gpus="auto").grant("a", 80 * GIB)
    tries, ended = [], 0
    while ended < len(starts := site.done(actions.StartAction)):
        start, ended = starts[ended], ended + 1
        tries += [start.layout.fraction] * (start.job == "0.1")
        lacks = start.job == "0.1" and start.layout.fraction
        site.finish(start, Result(cause, 9) if lacks else Result(None, 9, usage={"gpu_total_mb": 1, **NO_GPU_USE}))
    assert (tries, bool(site.said)) == (parts, not reruns)
    assert [end.verdict.outcome for end in site.done(actions.FinishAction)] == [Outcome.SUCCEEDED] * 8


def test_a_job_whose_input_is_far_larger_than_any_measured_starts_on_a_whole_gpu():
    earlier = measured(Sample(gpu_mb=1000, gpu_percent=5, mem_mb=2000, cpus=1, input_bytes=1000))
    site = Sized([Partition("p", (nodes("a", "h100"),))], earlier)
    specs = [structs.replace(site.spec(gpus="auto"), input_bytes=size) for size in (900, 1900, 2200, None)]
    site.tell(*map(events.JobArrivedEvent, specs))
    assert {job.key for job in site.pool.jobs.waiting_jobs() if not job.shape.fraction} == {"2.1"}


def test_a_remembered_card_refuses_nothing():
    earlier = History()
    earlier.cards["/a/"] = 40 * GIB
    site = Sized([Partition("p", (nodes("a", "a100"),))], earlier).ask(gpus="60GB").grant("a", 80 * GIB)
    assert len(site.done(actions.StartAction)) == 1


def test_a_job_is_refused_for_unseen_nodes_only_after_three_of_their_type():
    site = Sized([Partition("p", (nodes("abcde", "a100"),))]).ask(gpus="60GB")
    for node in "abc":
        assert not site.done(actions.RejectAction)
        site.grant(node, 40 * GIB)
    assert "the largest available GPU has 40 GiB" in site.done(actions.RejectAction)[0].reason


def test_a_list_of_partitions_whose_whole_gpus_differ_beside_slices():
    first = Partition("p", (NodeType(frozenset("a"), 16, 256000, (("a100", 2), ("a100_3g.20gb", 2))),))
    second = Partition("q", (NodeType(frozenset("b"), 64, 256000, (("h100", 2),)),), default_cpus_per_gpu=32)
    request = replace(parse(gpus=1, slurm_partition="p,q"), names_cpus=False)
    found = [(one.options.gpu_model, one.node_names) for one, _ in fit(request, [first, second], PlannerConfig())]
    assert found == [("a100", {"a"}), (None, {"b"})]
