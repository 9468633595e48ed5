"""Reads requests out of `gres`, `slurm_extra` and `lsf_extra`, and passes the rest on."""

import math
import re
import shlex
from collections.abc import Callable, Iterator
from dataclasses import replace

from snakemake_gpu_executor.model import units
from snakemake_gpu_executor.resources.declared import Declared, Spelling, clean

SLURM_RESOURCES = {
    "account": "account",
    "clusters": "cluster",
    "constraint": "constraint",
    "cpus-per-gpu": "cpus_per_gpu",
    "cpus-per-task": "cpus_per_task",
    "exclude": "exclude",
    "gpus": "gpus",
    "gpus-per-node": "gpus_per_node",
    "gpus-per-task": "gpus_per_task",
    "gres": "gres",
    "mem": "mem_mb",
    "mem-per-cpu": "mem_mb_per_cpu",
    "mem-per-gpu": "mem_mb_per_gpu",
    "nodes": "nodes",
    "ntasks": "tasks",
    "ntasks-per-gpu": "tasks_per_gpu",
    "ntasks-per-node": "tasks_per_node",
    "partition": "partition",
    "qos": "qos",
    "reservation": "reservation",
    "time": "runtime",
}
SLURM_LETTERS = {
    "A": "account", "a": "array", "C": "constraint", "c": "cpus-per-task", "D": "chdir", "e": "error",
    "G": "gpus", "i": "input", "J": "job-name", "k": "no-kill", "L": "licenses", "M": "clusters",
    "N": "nodes", "n": "ntasks", "o": "output", "p": "partition", "q": "qos", "t": "time", "W": "wait",
    "x": "exclude",
}  # fmt: skip
OWN_LOGS = "each job has a log of its own (see `snakemake-gpu logs`)"
ONE_JOB = "the plugin submits and follows the allocation itself"
OWN_NAME = "use --gpu-job-name-prefix"
OWN_RERUNS = "the plugin runs interrupted jobs again itself (see --gpu-max-reruns)"
OWN_SIGNAL = "use the resource gpu_signal"
OWN_SETTING = "jobs need Snakemake's directory and environment"
SLURM_REFUSED = {
    "output": OWN_LOGS, "error": OWN_LOGS, "input": OWN_LOGS, "open-mode": OWN_LOGS,
    "array": ONE_JOB, "wrap": ONE_JOB, "wait": ONE_JOB, "test-only": ONE_JOB, "no-kill": ONE_JOB,
    "job-name": OWN_NAME, "requeue": OWN_RERUNS, "signal": OWN_SIGNAL,
    "chdir": OWN_SETTING, "export": OWN_SETTING, "export-file": OWN_SETTING,
    "gpus-per-socket": "use gpus_per_node", "tres-per-task": "use gpus_per_task and cpus_per_task",
}  # fmt: skip
SLURM_PER_JOB = ("licenses", "tmp", "bb", "bbf")

LSF_RESOURCES = {"-q": "partition", "-P": "account", "-W": "runtime", "-n": "cpus_per_task"}
LSF_REFUSED = {
    "-o": OWN_LOGS, "-oo": OWN_LOGS, "-e": OWN_LOGS, "-eo": OWN_LOGS, "-i": OWN_LOGS,
    "-I": ONE_JOB, "-Is": ONE_JOB, "-Ip": ONE_JOB, "-K": ONE_JOB, "-J": OWN_NAME,
    "-r": OWN_RERUNS, "-Q": OWN_RERUNS, "-wa": OWN_SIGNAL, "-wt": OWN_SIGNAL,
    "-cwd": OWN_SETTING, "-env": OWN_SETTING,
}  # fmt: skip
LSF_GPU_KEYS = ("mode", "mps", "j_exclusive", "gvendor", "glink", "gtile", "aff", "block", "gpack", "mig")


def add_gpus(declared: Declared, name: str, spelling: Spelling) -> None:
    """Add a GPU count that may come with a model, as in `a100:2`."""
    model, _, number = spelling.value.rpartition(":")
    declared.add(name, replace(spelling, value=number.strip()))
    if model:
        declared.add("gpu_model", replace(spelling, value=model.strip()))


def add_gres(declared: Declared, spelling: Spelling) -> None:
    for entry in filter(None, map(clean, spelling.value.split(","))):
        name, *fields = re.sub(r"^gres[/:]", "", entry).split(":")
        if name == "gpu":
            if not fields or (len(fields) == 1 and not re.fullmatch(r"-?[0-9.]+", fields[0])):
                fields.append("1")
            add_gpus(declared, "gpus_per_node", replace(spelling, value=":".join(fields)))
        elif name.lower() != "none":
            declared.add("other_gres", replace(spelling, value=entry))


def add_slurm_extra(declared: Declared, spelling: Spelling, submitted: bool = True) -> list[str]:
    """Move what the options request into `declared`, and return the other options."""
    passed: list[str] = []
    words = _words(spelling)
    for word in words:
        option, value = _slurm_option(word)
        if option in SLURM_REFUSED and submitted:
            raise spelling.error(f"cannot hold --{option}: {SLURM_REFUSED[option]}. Remove that option.")
        if option in SLURM_RESOURCES:
            given = replace(spelling, value=clean(value or _value_of(word, words, spelling)))
            _add_slurm_resource(declared, SLURM_RESOURCES[option], given)
            continue
        # sbatch would take a word that follows no option for the script to run.
        if not word.startswith("-") and not (passed and re.fullmatch(r"-\w|--[\w-]+", passed[-1])):
            raise spelling.error(f"holds {word!r}, which is not an option. Write options as --name=value.")
        if option in SLURM_PER_JOB:
            declared.add("per_job", spelling)
        if option != "no-requeue":
            passed.append(word)
    return passed


def _slurm_option(word: str) -> tuple[str, str]:
    """The long name of the option, and the value attached to it."""
    if not word.startswith("--"):
        return (SLURM_LETTERS.get(word[1:2], ""), word[2:].removeprefix("=")) if word[:1] == "-" else ("", "")
    name, _, value = word[2:].partition("=")
    known = [*SLURM_RESOURCES, *SLURM_REFUSED, *SLURM_PER_JOB]
    # sbatch accepts any unambiguous abbreviation.
    candidates = [option for option in known if option.startswith(name)]
    return (candidates[0] if name not in known and len(candidates) == 1 else name), value


def _add_slurm_resource(declared: Declared, name: str, spelling: Spelling) -> None:
    if name == "gres":
        add_gres(declared, spelling)
    elif name.startswith("gpus"):
        add_gpus(declared, name, spelling)
    elif name.startswith("mem"):
        declared.add(name, _converted(spelling, units.megabytes))
    elif name == "runtime":
        declared.add(name, _converted(spelling, lambda text: math.ceil(units.slurm_seconds(text) / 60)))
    else:
        declared.add(name, spelling)


def add_lsf_extra(declared: Declared, spelling: Spelling, submitted: bool = True) -> list[str]:
    """Move what the options request into `declared`, and return the other options."""
    passed: list[str] = []
    words = _words(spelling)
    for word in words:
        if word in LSF_REFUSED and submitted:
            raise spelling.error(f"cannot hold {word}: {LSF_REFUSED[word]}. Remove that option.")
        if word in (*LSF_RESOURCES, "-gpu", "-R"):
            given = replace(spelling, value=clean(_value_of(word, words, spelling)))
            if word == "-gpu":
                _add_lsf_gpu(declared, given)
            elif word != "-R":
                declared.add(LSF_RESOURCES[word], given)
            elif rest := _strip_lsf_requirement(declared, given):
                passed += ["-R", rest]
        elif word != "-rn":
            passed.append(word)
            if word == "-M":  # neighbours would have to share that limit
                declared.add("per_job", spelling)
    return passed


def _add_lsf_gpu(declared: Declared, spelling: Spelling) -> None:
    pairs = [pair.partition("=") for pair in spelling.value.split(":") if pair not in ("-", "")]
    options = {key.strip(): value.strip() for key, _, value in pairs}
    declared.add("some_gpu", spelling)
    for key, value in options.items():
        if not _add_lsf_gpu_key(declared, key, replace(spelling, value=value)):
            known = ", ".join(("num", "gmodel", "gmem", *LSF_GPU_KEYS))
            raise spelling.error(f"has the unknown -gpu key {key!r}. The keys are {known}.")


def _add_lsf_gpu_key(declared: Declared, key: str, spelling: Spelling) -> bool:
    if key in ("num", "ngpus_physical"):
        number, _, scope = spelling.value.partition("/")
        declared.add("gpus_per_task" if scope == "task" else "gpus_per_node", replace(spelling, value=number))
    elif key == "gmodel":
        declared.add("gpu_model", spelling)
    elif key == "gmem":
        declared.add("gpu_mem_mb", _converted(spelling, units.megabytes))
    elif key in (*LSF_GPU_KEYS, "nvlink"):
        declared.add("lsf_gpu_" + key.replace("nvlink", "glink"), spelling)
    else:
        return False
    return True


def _strip_lsf_requirement(declared: Declared, spelling: Spelling) -> str:
    """What remains of a -R string without the parts that the plugin writes itself."""

    def strip(section: re.Match[str]) -> str:
        kept = []
        for item in re.split("[:,]", section[2]):
            key, _, value = item.strip().partition("=")
            given = replace(spelling, value=value)
            if key == "mem":
                declared.add("lsf_mem", given)
            elif (section[1], key) == ("span", "ptile"):
                declared.add("ptile", given)
            elif (section[1], key) == ("span", "hosts"):
                declared.add("one_host", given)
            elif not _add_lsf_gpu_key(declared, key, given):
                kept.append(item.strip())
                declared.add("per_job", given)
        return f"{section[1]}[{':'.join(kept)}]" if kept else ""

    return re.sub(r"\b(rusage|span)\[([^]]*)\]", strip, spelling.value).strip()


def _words(spelling: Spelling) -> Iterator[str]:
    try:
        return iter(shlex.split(spelling.value))
    except ValueError:
        raise spelling.error("has a quote that is never closed. Close or remove it.") from None


def _value_of(option: str, words: Iterator[str], spelling: Spelling) -> str:
    value = next(words, None)
    if value is None:
        raise spelling.error(f"gives {option} no value. Add one.")
    return value


def _converted(spelling: Spelling, convert: Callable[[str], int]) -> Spelling:
    try:
        return replace(spelling, value=str(convert(spelling.value)))
    except (ValueError, OverflowError):
        raise spelling.error(f"holds {spelling.value!r}, which is no valid size or time. Fix it.") from None
