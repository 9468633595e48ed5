"""Workflows and profiles that were written for another executor."""

from tests.harness import allocations

FOR_SLURM = """
executor: gpu
jobs: 20
cluster-generic-submit-cmd:
  mkdir -p logs/{rule} && touch was-run &&
  sbatch
    --parsable --export=ALL,TEST_WHERE={resources.where} --mail-type=FAIL
    --partition={resources.where}
    --ntasks={threads}
    --gres=gpu:{resources.cards}
    --time={resources.time}
    --job-name=smk-{rule}-{wildcards}
    --output=logs/{rule}/%j-$(date +%F).out
    $(if [[ '{resources.qos}' ]]; then echo '-q {resources.qos}'; fi)
cluster-generic-status-cmd: status.sh
cluster-generic-cancel-cmd: scancel
default-resources: {where: other, cards: 0, time: 3, qos: "''"}
set-threads: [train=2]
"""

FOR_LSF = """
executor: gpu
jobs: 20
cluster-generic-submit-cmd: |
  mkdir -p logs
  bsub -q {resources.queue} {resources.gpu_opts} \\
    -n {threads} -R "rusage[mem={resources.mem_mb}] span[hosts=1]" \\
    -J "{rule}-{wildcards}" -o logs/%J.out -e logs/%J.err
default-resources:
  queue: normal
  gpu_opts: "''"
"""


def run_profile(project, profile):
    project.write(profile, "profile/config.yaml")
    return project.snakemake("--profile", "profile", *project.site.flags).finish()


def test_a_cluster_generic_profile_for_slurm(slurm):
    partitions = ["PartitionName=cards Nodes=n2", "PartitionName=other Nodes=n1"]
    project = slurm(conf=partitions).rules(
        train=(2, 'cards=1, where="cards"', "probe meet=2"), after=(1, "", "probe", "train")
    )
    output = run_profile(project, FOR_SLURM)
    saw = {job.name: (len(job.gpus), job.env["SLURM_JOB_PARTITION"]) for job in project.seen()}
    assert saw == {"train-0": (1, "cards"), "train-1": (1, "cards"), "after-0": (0, "other")}
    assert [job.env["SLURM_CPUS_PER_TASK"] for job in project.seen("train")] == ["2", "2"]
    assert len(allocations(project.seen("train"))) == 1
    assert {job.env["TEST_WHERE"] for job in project.seen("train")} == {"cards"}
    assert output.count("sends mail") == 1
    assert not (project.path / "was-run").exists()
    assert output.count("Leaving out --job-name, --output") == 1
    assert output.count("needs a shell") == 1


def test_a_cluster_generic_profile_for_lsf(lsf):
    resources = 'queue="long", gpu_opts="-gpu num=1:j_exclusive=yes"'
    project = lsf().rules(call=(2, resources, "probe meet=2"), after=(1, "", "probe", "call"))
    output = run_profile(project, FOR_LSF)
    queues = {str(job["id"]): job["options"]["-q"] for job in project.site.jobs()}
    saw = {job.name: (len(job.gpus), queues[job.allocation]) for job in project.seen()}
    assert saw == {"call-0": (1, "long"), "call-1": (1, "long"), "after-0": (0, "normal")}
    assert "requests nothing" not in output


def test_what_has_no_effect_is_named_before_anything_is_submitted(slurm):
    project = slurm(conf=["PartitionName=cards Nodes=n2"])
    project.rules(
        work=(2, 'gpus=1, time="0:02:00", cpus=4, gpu_kind="big", slurm_extra="--requeue"', "probe"),
        here=(1, "gpus=lambda wildcards: 1", "true"),
    )
    project.write((project.path / "Snakefile").read_text() + "\nlocalrules: here\n")
    project.write("{exec_job}", "job.sh").write("partitions: {cards: {max_gpu: 4}}", "partitions.yaml")
    project.environment["SNAKEMAKE_SLURM_PARTITIONS"] = "partitions.yaml"
    output = project.run("--jobscript", "job.sh", "--cluster-generic-submit-cmd", "submit.py {dependencies}")
    before = output.partition("requested")[0]
    for text in (
        "--jobscript has no effect",
        "cluster-generic-submit-cmd is not used",
        "Rule here asks for a GPU, but Snakemake will run it on this machine",
        "Rule work: the resource gpu_kind requests nothing",
        "the resource cpus is not read",
        "Reading the resource time",
        "Leaving out --requeue",
    ):
        assert before.count(text) == output.count(text) == 1, text
    assert {job.env["SLURM_JOB_PARTITION"] for job in project.seen()} == {"cards"}


def test_a_submit_command_is_filled_in_from_a_whole_group_and_may_ask_for_all_memory(slurm):
    project = slurm(conf=["PartitionName=cards Nodes=n2"])
    project.rules(first=(1, "cards=1", "probe"), then=(1, 'where="cards"', "probe", "first"))
    template = "sbatch --gres=gpu:{resources.cards} -p {resources.where} --mem=0"
    project.run("--cluster-generic-submit-cmd", template, "--groups", "first=both", "then=both")
    assert [(len(job.gpus), job.env["SLURM_JOB_PARTITION"]) for job in project.seen()] == [(1, "cards")] * 2
    assert [job["MinMemoryNode"] for job in project.site.jobs()] == ["0"]


def test_threads_that_snakemake_lowers_are_named(lsf):
    project = lsf().write('rule wide:\n output: touch("o")\n threads: 4\n shell: "probe wide"')
    assert "Rule wide: Snakemake lowers its 4 threads to 2" in project.run("--cores", "2")


def test_a_resource_that_the_submit_command_misses_is_named(local):
    local.rules(work=(1, "gpus=1", "probe"))
    output = local.run("--cluster-generic-submit-cmd", "sbatch -p {resources.where}", ok=False)
    assert "cannot be filled in" in output
    assert "where" in output.partition("cannot be filled in")[2]
