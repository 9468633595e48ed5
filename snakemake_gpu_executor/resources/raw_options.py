"""Helpers with which `collect` and the dialects read `gres` and a scheduler's raw options."""

import os
import re
import shlex
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from snakemake_gpu_executor.resources.declared import Declared, Spelling, clean, text

# The reasons, shown to users, for which a dialect leaves out or refuses an option.
OWN_LOGS = "each job has a log of its own (see `snakemake-gpu logs`)"
OWN_INPUT = "a job reads no input from the scheduler"
ONE_JOB = "the plugin submits and follows the allocation itself"
OWN_NAME = "allocations are named after their rules (see --gpu-job-name-prefix)"
OWN_RERUNS = "the plugin runs interrupted jobs again itself (see --gpu-max-reruns)"
OWN_SIGNAL = "use the resource gpu_signal"
OWN_SETTING = "jobs need Snakemake's directory and environment"

# Cuts shell text into pieces that are each quoted in one way.
_QUOTING_PIECE = re.compile(
    r"""
      '[^']*'            # in single quotes
    | "(?:[^"\\]|\\.)*"  # in double quotes
    | \\.                # an escaped character
    | [^'"\\]+           # unquoted
    | .                  # a quote that is never closed
    """,
    re.DOTALL | re.VERBOSE,
)

# Matches the option that a value of `gres` may have been copied with.
_GRES_OPTION = re.compile(r"^--gres(=|\s|$)")
# Matches what Slurm's own output puts before a generic resource, as in `gres:gpu:1` and `gres/gpu=1`.
_GRES_PREFIXES = re.compile(r"^(gres[/:=])+")
# Matches a generic resource other than GPUs: a name that is no number, and up to three fields.
_OTHER_GRES = re.compile(r"(?!\d+(:|$))\w[\w.+-]*(:\w[^\s:=;]*){0,3}")
_NO_GRES = 'is no list of generic resources. Write NAME[:TYPE][:COUNT] with commas between, as in "gpu:a100:2,tmp:20".'


def notice_of(replaced: Mapping[str, str]) -> str:
    """Return the notice for options that were left out, given the reason for each, or ""."""
    if not replaced:
        return ""
    options = ", ".join(replaced)
    reasons = "; ".join(dict.fromkeys(replaced.values()))
    return f"Leaving out {options}: {reasons}."


def add_gpus(declared: Declared, name: str, spelling: Spelling) -> None:
    """Declare a GPU count, and the model if it has one, as in `a100:2`."""
    model, _, number = spelling.value.rpartition(":")
    declared.add(name, replace(spelling, value=number.strip()))
    if model:
        declared.add("gpu_model", replace(spelling, value=model.strip()))


def add_gres(declared: Declared, spelling: Spelling) -> None:
    """Declare a list of Slurm's generic resources, such as `gpu:a100:2,lscratch:20`.

    Slurm counts these for each node. Entries other than GPUs become "other_gres".
    """
    entries = clean(_GRES_OPTION.sub("", spelling.value))
    for raw_entry in entries.split(","):
        entry = _plain_gres(raw_entry)
        if entry in ("", "0"):
            continue
        name, *fields = entry.split(":")
        if name == "gpu":
            # Without this check, `gpu:1 tmp:20` would be 20 GPUs of the model "1 tmp".
            if re.search(r"[\s=;]", text(replace(spelling, value=entry))):
                raise spelling.error(_NO_GRES)
            # Both `gpu` and `gpu:a100` ask for one GPU.
            is_only_model = len(fields) == 1 and not re.fullmatch(r"-?[0-9.]+", fields[0])
            if not fields or is_only_model:
                fields.append("1")
            add_gpus(declared, "gpus_per_node", replace(spelling, value=":".join(fields)))
        elif name.lower() != "none":
            declared.add("other_gres", replace(spelling, value=entry))


def _plain_gres(entry: str) -> str:
    """Return one generic resource as --gres takes it: `gpu:2` for `gres/gpu=2` or `gpu: 2`."""
    entry = _GRES_PREFIXES.sub("", clean(entry))
    entry = re.sub(r"=(?=\d\w*$)", ":", entry)
    return ":".join(field.strip() for field in entry.split(":"))


def other_gres(spelling: Spelling) -> str:
    """Read one generic resource other than GPUs."""
    entry = text(spelling)
    if not _OTHER_GRES.fullmatch(entry):
        raise spelling.error(_NO_GRES)
    return entry


def split_words(spelling: Spelling) -> Iterator[str]:
    """Split raw options into words, and expand environment variables in them.

    The official plugins pass raw options through a shell, so workflows rely on its
    quoting. Unlike a shell, this runs no command and leaves an unset variable as it is.
    """
    expanded = ""
    for piece in _QUOTING_PIECE.findall(spelling.value):
        is_literal = piece.startswith(("'", "\\"))
        expanded += piece if is_literal else os.path.expandvars(piece)
    try:
        return iter(shlex.split(expanded))
    except ValueError:
        raise spelling.error("has a quote that is never closed. Close or remove it.") from None


def value_of(option: str, words: Iterator[str], spelling: Spelling) -> str:
    """Take the option's value from `words`, and refuse to take another option for it."""
    value = next(words, None)
    if value is None or re.match(r"--?[A-Za-z]", value):
        raise spelling.error(f"gives {option} no value. Add one.")
    return value


def converted(spelling: Spelling, convert: Callable[[str], int]) -> Spelling:
    """Return the spelling with its size or time converted, as from "2G" to "2048"."""
    try:
        return replace(spelling, value=str(convert(spelling.value)))
    except (ValueError, OverflowError):
        raise spelling.error(f"holds {spelling.value!r}, which is no valid size or time. Fix it.") from None


def single_name(spelling: Spelling) -> str:
    """Read a name that goes inside a scheduler's option, such as a GPU model.

    Separators are refused, since they would begin another part of the option.
    """
    value = text(spelling)
    if value == "True":
        return "yes"
    if value == "False":
        return "no"
    # LSF's mps is the one key whose value may be a list, as in "yes,shared".
    has_stray_comma = "," in value and "mps" not in spelling.source
    if has_stray_comma or re.search(r"[:=\[\]]", value):
        raise spelling.error("must be a single name, without any of : , = [ ]. Remove them.")
    return value
