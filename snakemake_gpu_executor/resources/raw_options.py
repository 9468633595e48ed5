"""For reading requests out of `gres` and out of a scheduler's own options."""

import os
import re
import shlex
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from snakemake_gpu_executor.resources.declared import Declared, Spelling, clean, text

# Why an option cannot be passed on.
OWN_LOGS = "each job has a log of its own (see `snakemake-gpu logs`)"
OWN_INPUT = "a job reads no input from the scheduler"
ONE_JOB = "the plugin submits and follows the allocation itself"
OWN_NAME = "allocations are named after their rules (see --gpu-job-name-prefix)"
OWN_RERUNS = "the plugin runs interrupted jobs again itself (see --gpu-max-reruns)"
OWN_SIGNAL = "use the resource gpu_signal"
OWN_SETTING = "jobs need Snakemake's directory and environment"


def notice_of(replaced: Mapping[str, str]) -> str:
    """From each option that was left out, and why."""
    if not replaced:
        return ""
    return f"Leaving out {', '.join(replaced)}: {'; '.join(dict.fromkeys(replaced.values()))}."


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


def split_words(spelling: Spelling) -> Iterator[str]:
    """As the shell of the official plugins would, except that no command is run and an unset variable stays."""
    pieces = re.findall(r"""'[^']*'|"(?:[^"\\]|\\.)*"|\\.|[^'"\\]+|.""", spelling.value, re.DOTALL)
    try:
        return iter(shlex.split("".join(p if p[0] in "'\\" else os.path.expandvars(p) for p in pieces)))
    except ValueError:
        raise spelling.error("has a quote that is never closed. Close or remove it.") from None


def value_of(option: str, words: Iterator[str], spelling: Spelling) -> str:
    value = next(words, None)
    if value is None or re.match(r"--?[A-Za-z]", value):
        raise spelling.error(f"gives {option} no value. Add one.")
    return value


def converted(spelling: Spelling, convert: Callable[[str], int]) -> Spelling:
    try:
        return replace(spelling, value=str(convert(spelling.value)))
    except (ValueError, OverflowError):
        raise spelling.error(f"holds {spelling.value!r}, which is no valid size or time. Fix it.") from None


def single_name(spelling: Spelling) -> str:
    """A value that goes inside a scheduler's option, where some characters would start another."""
    value = {"True": "yes", "False": "no"}.get(spelling.value, text(spelling))
    if re.search(r"[:=\[\]]", value) or ("," in value and "mps" not in spelling.source):
        raise spelling.error("must be a single name, without any of : , = [ ]. Remove them.")
    return value
