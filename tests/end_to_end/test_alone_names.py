"""The fifth promise: nothing that a plain job has to itself is shared with a neighbour or a predecessor."""

import itertools
import json

import pytest

from tests.harness import ONE_NODE, SNAKEMAKE, allocations, max_at_once, overlap

ID = {"slurm": "SLURM_JOB_ID", "lsf": "LSB_JOBID", "local": "SLURM_JOB_ID"}


def test_folders_named_after_the_schedulers_id_are_each_jobs_own(anywhere):
    variable = ID[anywhere.site.name]
    keep = "echo {wildcards.i} > FOLDER/data; probe RULE meet=6; cat FOLDER/data > {output}"
    anywhere.write(f"""
        import os
        rule all:
            input: expand("out/{{rule}}-{{i}}", rule=["default", "literal", "computed"], i=[0, 1])
        rule default:
            output: "out/default-{{i}}"
            resources: gpus="1/2"
            shadow: "minimal"
            shell: {keep.replace("FOLDER", "$TMPDIR")!r} + "; pwd -P > $PROBE_ROOT/shadow-{{wildcards.i}}"
        rule literal:
            output: "out/literal-{{i}}"
            resources: gpus="1/2", tmpdir="literal/job_${{{variable}}}"
            shell: {keep.replace("FOLDER", "{resources.tmpdir}")!r}
        rule computed:
            output: "out/computed-{{i}}"
            resources: gpus="1/2", tmpdir=lambda w: "computed/" + os.environ.get("{variable}", "${variable}")
            shell: {keep.replace("FOLDER", "$TMPDIR")!r}
    """)
    default = f"tmpdir='{anywhere.path}/scratch/${variable}'"
    anywhere.run("--default-resources", default, "--shadow-prefix", f"shadows/${variable}", *ONE_NODE)
    assert [(anywhere.path / "out" / name).read_text() for name in anywhere.outputs()] == ["0\n", "1\n"] * 3
    seen = anywhere.seen()
    assert len({job.env["TMPDIR"] for job in seen}) == 6
    assert len(allocations(seen)) == 1
    shadows = [path.read_text().partition("/shadow/")[0] for path in anywhere.path.glob("shadow-?")]
    assert len(set(shadows)) == 2
    if anywhere.site.name != "local":  # a site may allow folders only below the one that it made
        assert all(f"/shadows/{seen[0].allocation}/" in shadow for shadow in shadows)


def test_staged_input_outlasts_a_neighbour_that_staged_it_too(on_cluster):
    on_cluster.write("reference", "ref.txt").write("""
        rule all:
            input: "out/0", "out/1"
        rule use:
            input: "ref.txt"
            output: "out/{i}"
            params: gate=lambda w: "until=out/0" * int(w.i)
            resources: gpus=1
            shell: "probe use meet=2 {params.gate}; sleep {wildcards.i}; cat {input} > {output}; echo {input} >> staged"
    """).write(
        f"""
        default-storage-provider: fs
        local-storage-prefix: on-login-node
        remote-job-local-storage-prefix: scratch/${ID[on_cluster.site.name]}
        shared-fs-usage: [persistence, software-deployment, sources, source-cache]
        """,
        "staging/config.yaml",
    )
    on_cluster.run("--profile", "staging", *ONE_NODE)
    assert [(on_cluster.path / "out" / name).read_text() for name in "01"] == ["reference"] * 2
    assert len(set((on_cluster.path / "staged").read_text().split())) == 2
    assert len(allocations(on_cluster.seen())) == 1


def test_a_scratch_folder_that_the_site_makes_for_the_allocation_is_divided(on_cluster):
    setup = f"export TEST_SCRATCH=$PWD/site/job_${ID[on_cluster.site.name]}; mkdir -p $TEST_SCRATCH"
    on_cluster.rules(use=(2, "gpus=1", "mkdir $TEST_SCRATCH/mine && probe meet=2")).run("--gpu-setup", setup, *ONE_NODE)
    assert len({job.env["TEST_SCRATCH"] for job in on_cluster.seen()}) == 2
    assert not list(on_cluster.path.glob("site/*/*"))


@pytest.mark.since_snakemake(9, 6)
def test_a_tmpdir_that_the_precommand_names_after_the_id_is_divided(lsf):
    project, precommand = lsf(), "export TMPDIR=$PWD/scratch/$LSB_JOBID; mkdir -p $TMPDIR"
    project.rules(use=(2, "gpus=1", "probe meet=2")).run("--precommand", precommand, *ONE_NODE)
    assert len({job.env["TMPDIR"] for job in project.seen()}) == 2


def test_a_rule_that_names_the_id_gets_allocations_of_its_own_unless_told_to_pack(on_cluster):
    variable = ID[on_cluster.site.name]
    output = on_cluster.rules(
        names=(2, "gpus=1", f"mkdir work-${{{{{variable}}}}} && probe"),
        insists=(2, "gpus=1, gpu_pack=1", f"echo ${variable} && probe meet=4"),
        plain=(2, "gpus=1", "probe meet=4"),
    ).run(*ONE_NODE, "--default-resources", f"tmpdir='scratch/${variable}'")
    packed = allocations(on_cluster.seen("insists") + on_cluster.seen("plain"))
    assert len(packed) == 1
    assert len(allocations(on_cluster.seen("names")) - packed) == 2
    if SNAKEMAKE >= (9, 14):  # which expands variables in tmpdir
        assert all(job.env["TMPDIR"] == f"scratch/{job.allocation}" for job in on_cluster.seen("names"))
    (said,) = [line for line in output.splitlines() if "with a real job id" in line]
    assert f"Rule names has {variable} in its text" in said
    assert all(job.job_id == job.allocation for job in on_cluster.seen("names"))
    assert len({job.job_id for job in on_cluster.seen()}) == 6


def test_the_id_is_found_wherever_a_rule_keeps_it(lsf):
    project = lsf().write("""
        import os
        config["scratch"] = "/scratch/$LSB_JOBID"
        JOB = os.environ.get("SLURM_JOBID", "none")
        def folder(wildcards):
            return os.environ.get("SLURM_JOB_ID")
        def harmless(wildcards):
            return "text"
        rule all:
            input: expand("{n}.out", n="param function config variable run script called logs comment plain".split())
    """)
    bodies = {
        "param": 'params: d="/tmp/$SLURM_JOB_ID"\n    shell: "ls {params.d}"',
        "function": 'params: d=lambda w: folder(w)\n    shell: "ls {params.d}"',
        "config": 'shell: "ls {config[scratch]}"',
        "variable": 'shell: "ls {JOB}"',
        "run": 'run:\n        os.mkdir(os.getenv("LSB_BATCH_JID"))',
        "script": 'script: "reads.py"',
        "called": 'shell: "bash {workflow.basedir}/names.sh"',
        "logs": 'shell: "python reads.py"',
        "comment": 'shell: "bash comment.sh"',
        "plain": 'params: d=harmless, tool="ls"\n    shell: "{params.tool} $SNAKEMAKE_GPU_JOB_ID"',
    }
    with (project.path / "Snakefile").open("a") as snakefile:
        for name, body in bodies.items():
            snakefile.write(f'rule in_{name}:\n    output: "{name}.out"\n    resources: gpus=1\n    {body}\n')
    project.write('import os\nprint("job", os.environ["SLURM_JOB_ID"])', "reads.py")
    project.write('mkdir "/tmp/${SLURM_JOB_ID}"', "names.sh").write("# not $SLURM_JOB_ID\nls", "comment.sh")
    output = project.tool("plan", "--json", *project.site.flags, "--gpu-gpus-per-node", "4")
    plan = json.JSONDecoder().raw_decode(output[output.index('{"rules"') :])[0]
    together = [sorted(allocation["jobs"]) for allocation in plan["allocations"] if len(allocation["jobs"]) > 1]
    assert together == [["in_called", "in_comment", "in_logs", "in_plain"]]
    assert len(plan["allocations"]) == 7
    assert "Rule in_script has SLURM_JOB_ID in its text" in output
    assert "Rule in_logs has" not in output


def test_the_local_backend_gives_ids_only_inside_a_schedulers_job(local):
    local.rules(names=(2, "gpus=1", "echo ${{SLURM_JOB_ID:-none}} > {output}")).run()
    assert set(local.contents().values()) == {"none"}
    local.environment["SLURM_JOB_ID"] = "4711"
    local.run("--forceall")
    assert len(set(local.contents().values()) - {"4711"}) == 2


def test_exclusive_jobs_are_alone_on_their_nodes(on_cluster):
    extra = {"slurm": 'slurm_extra="--exclusive"', "lsf": 'lsf_extra="-x"'}[on_cluster.site.name]
    on_cluster.rules(alone=(3, f"gpus=1, {extra}", "probe first=2 hold=1")).run()
    seen = on_cluster.seen()
    assert not any(one.node == other.node and overlap(one, other) for one, other in itertools.combinations(seen, 2))
    assert (len(allocations(seen)), max_at_once(seen)) == (3, 2)


@pytest.mark.parametrize("precommand", [(), ("--precommand", "true")], ids=["warm", "after a precommand"])
def test_each_attempt_gets_its_own_share_and_knows_that_it_is_a_job(anywhere, precommand):
    if precommand and anywhere.site.name != "local":
        pytest.skip("the same everywhere")
    anywhere.write("""
        import sys
        if not sys.argv[0].endswith("__main__.py"):
            print("set up", file=open("set-ups", "a"))
        rule grows:
            output: touch("done")
            retries: 2
            resources: gpus=lambda wildcards, attempt: attempt
            shell: "probe believes-{resources.gpus}; [ {resources.gpus} = 2 ]"
    """).spawn(["snakemake", *anywhere.command(*precommand)[3:]]).finish()
    assert [(job.name, len(job.gpus)) for job in anywhere.seen()] == [("believes-1", 1), ("believes-2", 2)]
    assert (anywhere.path / "set-ups").read_text() == "set up\n"


def test_mail_options_get_a_warning_and_their_variables_expanded(on_cluster):
    on_cluster.environment["TEST_ME"] = "me"
    extra = {"slurm": 'slurm_extra="--mail-type=FAIL --mail-user=$TEST_ME"', "lsf": 'lsf_extra="-N -u $TEST_ME"'}
    output = on_cluster.rules(mails=(2, f"gpus=1, {extra[on_cluster.site.name]}", "true")).run(*ONE_NODE)
    assert output.count("`onerror:`") == 1
    assert output.index("`onerror:`") < output.index("Started")
    (job,) = on_cluster.site.jobs()
    assert (job.get("MailUser") or job["options"]["-u"]) == "me"
