"""What a run says, and what it leaves behind."""

import json
import re

SNAKEFILE = """
    rule all:
        input: expand("out/{i}", i=range(6)), "out/counted", "out/bad"
    rule train:
        output: touch("out/{i,[0-9]}")
        log: "logs/train {i}.log"
        resources: gpus=1, runtime=1
        shell: "probe train; echo printed-{wildcards.i}; echo logged-{wildcards.i} > {log:q}"
    rule count:
        output: touch("out/counted")
        shell: "probe count"
    rule bad:
        output: "out/bad"
        log: "logs/bad.log", "logs/never-written.log"
        resources: gpus=1, runtime=1
        shell: "probe bad; echo cause-$((6 * 7)) > {log[0]}; false"
"""


def test_one_name_for_each_thing_and_few_files_that_the_commands_still_read(on_cluster):
    is_slurm = on_cluster.site.name == "slurm"
    # An unrelated job comes first, so that the scheduler's ids differ from the run's own numbers.
    unrelated_job = ["sbatch", "--wrap=true", "-o/dev/null"] if is_slurm else ["bsub", "true"]
    on_cluster.spawn(unrelated_job).finish()
    output = on_cluster.write(SNAKEFILE).run("--keep-going", ok=False)
    said = "\n".join(line for line in output.splitlines() if line.startswith("[gpu]"))
    ids = {
        str(job.get("JobId") or job["id"]): job.get("JobName") or job["options"].get("-J")
        for job in on_cluster.site.jobs()
    }
    del ids[min(ids, key=int)]
    assert set(re.findall(r"[Aa]llocation (\d+)", said)) == set(ids)
    assert "train" in "".join(ids[job.allocation] for job in on_cluster.seen("train"))
    assert " 0 GPUs" not in said
    assert said.count("which has no slurm_partition") == (3 if is_slurm else 0)  # LSF picks the queue itself.
    assert output.count("Failed on") == 1
    assert "exit code 1.\nThe rule's log, logs/bad.log, ends:\n  | cause-42\n" in output

    folder = on_cluster.journal().folder.path
    files = sorted(path.name.partition("-")[0] for path in folder.rglob("*") if path.is_file())
    assert files == ["allocations.zip", "bad", "journal.jsonl", "logs.zip", "pool.jsonl", "pulse.jsonl"]
    printed = on_cluster.tool("logs", "train", "3")
    assert re.search(r"^printed-3\n.*==> .*logs/train 3.log <==\nlogged-3\n$", printed, re.DOTALL)
    assert "\n    resources: " in on_cluster.tool("logs", "train", "3", "--whole")
    rule_log = json.loads(on_cluster.tool("logs", "bad", "--json"))["rule_logs"][0]
    assert rule_log == {"log": str(on_cluster.path / "logs/bad.log"), "text": "cause-42\n"}
    assert set(re.findall(r"^(\d+) +ended", on_cluster.tool("status", "--all"), re.MULTILINE)) == set(ids)
    assert "7 succeeded" in on_cluster.tool("report")
