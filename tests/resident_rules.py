"""Writes resident rules whose jobs note which process they had."""

import json
import textwrap
from types import SimpleNamespace

ONE_GPU = ("--gpu-max-gpus", "1")

MODEL = """
import json, os, pathlib, subprocess, sys, time

served = []


def begin():
    "Return how many jobs this process has served before."
    served.append(os.environ.get("SNAKEMAKE_GPU_JOB_ID"))
    return len(served) - 1


def note(path, **seen):
    pathlib.Path(path).write_text(json.dumps({"pid": os.getpid(), "earlier": len(served) - 1, **seen}))


def probe(*words):
    subprocess.run(["probe", *words], check=True)
"""

SCRIPT_RULE = """
rule {name}:
    output: "out/{name}-{{i}}"
    log: "logs/{name}-{{i}}"
    resources: {resources}
    {more}
    {action}
"""


def write(project, script="", *, module="", jobs=3, resources="gpus=1, gpu_resident=1", more="", shell=None, rules="a"):
    """The script has `earlier`, `index` and `output`, and may add to `seen`. `module` is added to the imported one."""
    names = "snakemake.wildcards.i, snakemake.output[0]" if shell is None else "sys.argv[-2:]"
    project.write(MODEL + textwrap.dedent(module), "model.py")
    project.write(
        f"import os, sys, model\nindex, output = {names}\nearlier = model.begin()\nseen = {{}}\n"
        f"{textwrap.dedent(script)}\nmodel.note(output, **seen)\n",
        "predict.py",
    )
    action = 'script: "predict.py"' if shell is None else f"shell: {shell!r}"
    text = f"rule all:\n    input: {[f'out/{name}-{index}' for name in rules for index in range(jobs)]}\n"
    for name in rules:
        text += SCRIPT_RULE.format(name=name, resources=resources, more=more, action=action)
    return project.write(text)


def results(project, prefix=""):
    """In the order of the jobs' names."""
    return [SimpleNamespace(name=name, **json.loads(text)) for name, text in project.contents(prefix).items()]


def served_before(project, prefix=""):
    return sorted(result.earlier for result in results(project, prefix))


def starts(project):
    """Each job's processes and outcomes."""
    jobs = project.journal().jobs.values()
    return sorted([(start.process, start.outcome) for start in job.starts] for job in jobs)
