"""Slurm's resources, as the official plugin names them, and the options in `slurm_extra`."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import ClassVar

from snakemake_gpu_executor.model import units
from snakemake_gpu_executor.resources.declared import Declared, Spelling, clean
from snakemake_gpu_executor.resources.dialect import ALIASES, COMMON, EXTRA, Dialect
from snakemake_gpu_executor.resources.raw_options import (
    ONE_JOB,
    OWN_INPUT,
    OWN_LOGS,
    OWN_NAME,
    OWN_RERUNS,
    OWN_SETTING,
    OWN_SIGNAL,
    add_gpus,
    add_gres,
    converted,
    notice_of,
    value_of,
)

SPELLINGS = COMMON | {
    "slurm_partition": "partition", "slurm_account": "account", "qos": "qos", "slurm_qos": "qos",
    "constraint": "constraint", "reservation": "reservation", "slurm_extra": EXTRA,
    "clusters": "cluster", "cluster": "cluster", "slurm_cluster": "cluster",
}  # fmt: skip
RESOURCES = {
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
LETTERS = {
    "A": "account", "a": "array", "C": "constraint", "c": "cpus-per-task", "D": "chdir", "e": "error",
    "G": "gpus", "i": "input", "J": "job-name", "k": "no-kill", "L": "licenses", "M": "clusters",
    "N": "nodes", "n": "ntasks", "o": "output", "p": "partition", "q": "qos", "t": "time", "W": "wait",
    "x": "exclude",
}  # fmt: skip
REPLACED = {
    "job-name": OWN_NAME, "output": OWN_LOGS, "error": OWN_LOGS, "open-mode": OWN_LOGS, "requeue": OWN_RERUNS,
    "chdir": OWN_SETTING,
}  # fmt: skip
REFUSED = {
    "array": ONE_JOB, "wrap": ONE_JOB, "wait": ONE_JOB, "test-only": ONE_JOB, "no-kill": ONE_JOB,
    "input": OWN_INPUT, "signal": OWN_SIGNAL, "export": OWN_SETTING, "export-file": OWN_SETTING,
    "gpus-per-socket": "use gpus_per_node", "tres-per-task": "use gpus_per_task and cpus_per_task",
}  # fmt: skip
ALWAYS_SO = ("--parsable", "--no-requeue", "--export=all")
PER_JOB = ("licenses", "tmp", "bb", "bbf")
MAIL = ("mail-type", "mail-user")


@dataclass(frozen=True)
class SlurmDialect(Dialect):
    spellings: ClassVar[Mapping[str, str]] = SPELLINGS
    aliases: ClassVar[Mapping[str, str]] = ALIASES | {
        "partition": "partition", "account": "account", "time": "runtime", "walltime": "runtime", "time_min": "runtime",
    }  # fmt: skip
    program: ClassVar[str] = "sbatch"

    def without_replaced(self, words: Iterable[str]) -> tuple[list[str], str]:
        kept, replaced, rest = [], {}, list(words)
        while rest:
            word = rest.pop(0)
            option, value = _option(word)
            # A resource that is filled into a submit command may be empty.
            has_value = option != "requeue" and not value and "=" not in word and rest and rest[0][:1] != "-"
            if option in REPLACED:
                replaced[f"--{option}"] = REPLACED[option]
                rest = rest[bool(has_value) :]
            elif option == "export" and has_value:
                rest[0] = f"--export={rest[0]}"
            elif word.lower() not in ALWAYS_SO and not re.fullmatch(r"--[\w-]+=", word):
                kept.append(word)
        return kept, notice_of(replaced)

    def add_extra(self, declared: Declared, spelling: Spelling, submitted: bool = True) -> None:
        passed, words = declared.passed, self.words_to_read(declared, spelling)
        for word in words:
            option, value = _option(word)
            only_adds_variables = option == "export" and value.lower().startswith("all,")
            if option in REFUSED and submitted and not only_adds_variables:
                raise spelling.error(f"cannot hold --{option}: {REFUSED[option]}. Remove that option.")
            if option in RESOURCES:
                given = replace(spelling, value=clean(value or value_of(word, words, spelling)))
                if given.value:
                    _add_resource(declared, RESOURCES[option], given)
                continue
            # sbatch would take a word that follows no option for the script to run.
            if not word.startswith("-") and not (passed and re.fullmatch(r"-\w|--[\w-]+", passed[-1])):
                raise spelling.error(f"holds {word!r}, which is not an option. Write options as --name=value.")
            if option in PER_JOB:
                declared.add("per_job", spelling)
            if option == "exclusive" and not value:  # =user and =mcs admit the user's own jobs
                declared.add("exclusive", spelling)
            if option in MAIL:
                declared.add("mail", spelling)
            passed.append(word)


def _option(word: str) -> tuple[str, str]:
    """The long name of the option, and the value attached to it."""
    if not word.startswith("--"):
        return (LETTERS.get(word[1:2], ""), word[2:].removeprefix("=")) if word[:1] == "-" else ("", "")
    name, _, value = word[2:].partition("=")
    known = [*RESOURCES, *REPLACED, *REFUSED, *PER_JOB, *MAIL, "exclusive"]
    # sbatch accepts any unambiguous abbreviation.
    candidates = [option for option in known if option.startswith(name)]
    return (candidates[0] if name not in known and len(candidates) == 1 else name), value


def _add_resource(declared: Declared, name: str, spelling: Spelling) -> None:
    if name == "gres":
        add_gres(declared, spelling)
    elif name.startswith("gpus"):
        add_gpus(declared, name, spelling)
    elif name.startswith("mem"):
        declared.add(name, size := converted(spelling, units.megabytes))
        if (name, size.value) == ("mem_mb", "0"):  # all of the node's
            declared.add("per_job", spelling)
            declared.passed.append("--mem=0")
    elif name == "nodes":  # of a range, the job can do with the least
        declared.add(name, replace(spelling, value=re.sub(r"(?<=\d)-\d+$", "", spelling.value)))
    elif name == "runtime" and spelling.value.lower() in ("unlimited", "infinite"):
        declared.add(name, replace(spelling, value="0"))
    elif name == "runtime":
        declared.add(name, converted(spelling, lambda text: math.ceil(units.clock_seconds(text) / 60)))
    else:
        declared.add(name, spelling)
