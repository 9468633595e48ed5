"""Reads Slurm's resources, as the official plugin names them, and the raw sbatch options in `slurm_extra`.

docs/slurm.md, under "Raw options", tells users what the tables here do with each option.
"""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import ClassVar

from snakemake_gpu_executor.model import units
from snakemake_gpu_executor.model.request import Request
from snakemake_gpu_executor.resources.declared import Declared, Spelling, amount, clean
from snakemake_gpu_executor.resources.dialect import ALIASES, COMMON_RESOURCES, EXTRA, Dialect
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

# Each resource that a rule may have, and the name under which it is declared.
_RESOURCES = COMMON_RESOURCES | {
    "slurm_partition": "partition",
    "slurm_account": "account",
    "qos": "qos",
    "slurm_qos": "qos",
    "constraint": "constraint",
    "reservation": "reservation",
    "slurm_extra": EXTRA,
    "clusters": "cluster",
    "cluster": "cluster",
    "slurm_cluster": "cluster",
    "disk_mb": "disk_mb",
}
# Names that workflows have made up, which are read only where their meaning is certain.
_ALIASES = ALIASES | {
    "partition": "partition",
    "account": "account",
    "time": "runtime",
    "walltime": "runtime",
    "time_min": "runtime",
}
# These options of sbatch are read as the job's request, and are declared under the name on the right.
_REQUEST_OPTIONS = {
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
# The long name of each short option that one of these tables has.
_SHORT_OPTIONS = {
    "A": "account", "a": "array", "C": "constraint", "c": "cpus-per-task", "D": "chdir", "e": "error",
    "G": "gpus", "i": "input", "J": "job-name", "k": "no-kill", "L": "licenses", "M": "clusters",
    "N": "nodes", "n": "ntasks", "o": "output", "p": "partition", "q": "qos", "t": "time", "W": "wait",
    "x": "exclude",
}  # fmt: skip
# The plugin does the work of these options itself, so they are left out, with a notice that gives the reason.
REPLACED = {
    "job-name": OWN_NAME,
    "output": OWN_LOGS,
    "error": OWN_LOGS,
    "open-mode": OWN_LOGS,
    "requeue": OWN_RERUNS,
    "chdir": OWN_SETTING,
}
# These options are an error, which gives the reason or what to use instead.
REFUSED = {
    "array": ONE_JOB,
    "wrap": ONE_JOB,
    "wait": ONE_JOB,
    "test-only": ONE_JOB,
    "no-kill": ONE_JOB,
    "input": OWN_INPUT,
    "signal": OWN_SIGNAL,
    "export": OWN_SETTING,
    "export-file": OWN_SETTING,
    "gpus-per-socket": "use gpus_per_node",
    "tres-per-task": "use gpus_per_task and cpus_per_task",
}
# Every submission has these arguments anyway, so they are left out without a notice.
_IMPLIED_ARGUMENTS = ("--parsable", "--no-requeue", "--export=all")
# Each job needs what these options ask for once, so it gets an allocation of its own.
_PER_JOB_OPTIONS = ("licenses", "tmp", "bb", "bbf")
# These options get a warning, since the mail is about the allocation and not about the job.
_MAIL_OPTIONS = ("mail-type", "mail-user")
_KNOWN_OPTIONS = (*_REQUEST_OPTIONS, *REPLACED, *REFUSED, *_PER_JOB_OPTIONS, *_MAIL_OPTIONS, "exclusive")


@dataclass(frozen=True)
class SlurmDialect(Dialect):
    spellings: ClassVar[Mapping[str, str]] = _RESOURCES
    aliases: ClassVar[Mapping[str, str]] = _ALIASES
    program: ClassVar[str] = "sbatch"

    def complete(self, request: Request, declared: Declared) -> Request:
        """Turn what sbatch has no option for into conditions on the nodes."""
        # Snakemake gives every rule a disk_mb once there are any default resources, so only the rule's own counts.
        disk_mb = declared.get("disk_mb", amount) if declared.is_set_by_rule("disk_mb") else None
        min_card_mb = declared.get("gpu_mem_mb", amount) if request.gpus else None
        options = replace(request.options, gpu_options=())
        return replace(request, disk_mb=disk_mb or None, min_card_mb=min_card_mb or None, options=options)

    def without_replaced(self, words: Iterable[str]) -> tuple[list[str], str]:
        kept = []
        replaced = {}
        remaining = list(words)
        while remaining:
            word = remaining.pop(0)
            option, value = _parse_option(word)
            lacks_value = option != "requeue" and not value and "=" not in word
            # A resource that is filled into a submit command may be empty, so the next word may be an option.
            is_value_next = lacks_value and bool(remaining) and not remaining[0].startswith("-")
            has_empty_value = re.fullmatch(r"--[\w-]+=", word)
            if option in REPLACED:
                replaced[f"--{option}"] = REPLACED[option]
                if is_value_next:
                    remaining.pop(0)
            elif option == "export" and is_value_next:
                # Join the two words, so that the next round can judge the option by its value.
                remaining[0] = f"--export={remaining[0]}"
            elif word.lower() not in _IMPLIED_ARGUMENTS and not has_empty_value:
                kept.append(word)
        return kept, notice_of(replaced)

    def add_extra(self, declared: Declared, spelling: Spelling, submitted: bool = True) -> None:
        words = self.words_to_read(declared, spelling)
        for word in words:
            option, value = _parse_option(word)
            only_adds_variables = option == "export" and value.lower().startswith("all,")
            if option in REFUSED and submitted and not only_adds_variables:
                raise spelling.error(f"cannot hold --{option}: {REFUSED[option]}. Remove that option.")
            if option not in _REQUEST_OPTIONS:
                _pass_on(declared, word, spelling)
                continue
            value = clean(value or value_of(word, words, spelling))
            if value:
                _add_resource(declared, _REQUEST_OPTIONS[option], replace(spelling, value=value))


def _parse_option(word: str) -> tuple[str, str]:
    """Return the option's long name and the value that is attached to it. Either is "" if there is none."""
    if not word.startswith("-"):
        return "", ""
    if not word.startswith("--"):
        return _SHORT_OPTIONS.get(word[1:2], ""), word[2:].removeprefix("=")
    name, _, value = word[2:].partition("=")
    # sbatch accepts any unambiguous abbreviation.
    completions = [option for option in _KNOWN_OPTIONS if option.startswith(name)]
    if len(completions) == 1:
        return completions[0], value
    return name, value


def _pass_on(declared: Declared, word: str, spelling: Spelling) -> None:
    """Keep a word for sbatch, and declare what it means for packing."""
    passed = declared.passed
    follows_option = bool(passed) and bool(re.fullmatch(r"-\w|--[\w-]+", passed[-1]))
    # sbatch would take a word that follows no option for the script to run.
    if not word.startswith("-") and not follows_option:
        raise spelling.error(f"holds {word!r}, which is not an option. Write options as --name=value.")
    option, value = _parse_option(word)
    if option in _PER_JOB_OPTIONS:
        declared.add("per_job", spelling)
    # With the value `user` or `mcs`, the option admits the user's own jobs to the node.
    if option == "exclusive" and not value:
        declared.add("exclusive", spelling)
    if option in _MAIL_OPTIONS:
        declared.add("mail", spelling)
    passed.append(word)


def _add_resource(declared: Declared, name: str, spelling: Spelling) -> None:
    """Declare an option's value as the resource `name`, in that resource's unit."""
    if name == "gres":
        add_gres(declared, spelling)
    elif name.startswith("gpus"):
        add_gpus(declared, name, spelling)
    elif name.startswith("mem"):
        megabytes = converted(spelling, units.megabytes)
        declared.add(name, megabytes)
        # --mem=0 asks for all of the node's memory.
        if name == "mem_mb" and megabytes.value == "0":
            declared.add("per_job", spelling)
            declared.passed.append("--mem=0")
    elif name == "nodes":
        # Of a range such as 2-4, the job can do with the minimum.
        min_nodes = re.sub(r"(?<=\d)-\d+$", "", spelling.value)
        declared.add(name, replace(spelling, value=min_nodes))
    elif name == "runtime" and spelling.value.lower() in ("unlimited", "infinite"):
        declared.add(name, replace(spelling, value="0"))
    elif name == "runtime":
        declared.add(name, converted(spelling, _minutes))
    else:
        declared.add(name, spelling)


def _minutes(time: str) -> int:
    return math.ceil(units.clock_seconds(time) / 60)
