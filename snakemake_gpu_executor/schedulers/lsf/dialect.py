"""LSF's resources, as the official plugin names them, and the options of bsub in `lsf_extra`.

An option in `lsf_extra` goes one of four ways:

- It is read as part of the job's request: `RESOURCES`, -gpu, and the GPUs,
  memory and span in -R. The plugin writes these anew for each allocation.
- It is left out, with a notice: `REPLACED`.
- It is an error: `REFUSED`.
- Otherwise it is passed on to bsub.

What is read goes into a `Declared`, under the names that `resources.parse`
knows. Two names are this module's own, and `translate` resolves them:
"site_mem" for rusage[mem=], and "ptile".
"""

import math
import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import ClassVar

from snakemake_gpu_executor.model import units
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.request import Request
from snakemake_gpu_executor.resources.declared import Declared, Spelling, clean, count_or_off, text
from snakemake_gpu_executor.resources.dialect import ALIASES, COMMON_RESOURCES, EXTRA, Dialect
from snakemake_gpu_executor.resources.other_names import is_about_gpus
from snakemake_gpu_executor.resources.raw_options import (
    ONE_JOB,
    OWN_INPUT,
    OWN_LOGS,
    OWN_NAME,
    OWN_RERUNS,
    OWN_SETTING,
    OWN_SIGNAL,
    converted,
    notice_of,
    single_name,
    value_of,
)

# The options that say the same as a resource.
RESOURCES = {
    "-q": "partition",
    "-P": "account",
    "-W": "runtime",
    "-n": "cpus_per_task",
}
# The options whose work the plugin does itself, with what the user is told.
REPLACED = {
    "-J": OWN_NAME,
    "-Jd": OWN_NAME,
    "-o": OWN_LOGS,
    "-oo": OWN_LOGS,
    "-e": OWN_LOGS,
    "-eo": OWN_LOGS,
    "-r": OWN_RERUNS,
    "-Q": OWN_RERUNS,
    "-cwd": OWN_SETTING,
}
# The options that an allocation cannot have, with the reason.
REFUSED = {
    "-I": ONE_JOB,
    "-Is": ONE_JOB,
    "-Ip": ONE_JOB,
    "-K": ONE_JOB,
    "-i": OWN_INPUT,
    "-wa": OWN_SIGNAL,
    "-wt": OWN_SIGNAL,
    "-env": OWN_SETTING,
}
# The options that are passed on, but bear on packing or deserve a warning.
MEANINGS = {
    # The jobs in one allocation would have to share the limit that -M sets.
    "-M": "per_job",
    "-x": "exclusive",
    "-B": "mail",
    "-N": "mail",
    "-Ne": "mail",
    "-u": "mail",
}
# Matches an option with its value attached, as in -qgpu. Other options begin
# alike, so some values must look like one.
_ATTACHED = re.compile(
    r"""
    (-(?:
        [qPMR]
        | u(?=.*@)                      # a mail address
        | gpu
        | [Wn](?=\d)                    # not -We or -nnodes
        | J(?!d$)                       # not -Jd
        | (?:oo|eo|[oei])(?=.*[./%])    # a path, and not -outdir or -env
    ))
    (.+)
    """,
    re.DOTALL | re.VERBOSE,
)
# The keys of -gpu that are passed on as they are. Each is also a resource, as lsf_gpu_KEY.
GPU_KEYS = ("mode", "mps", "j_exclusive", "gvendor", "glink", "gtile", "aff", "block", "gpack", "mig")
# The older names in rusage[] for a count of GPUs, with the mode that each stands for.
LEGACY_MODES = {
    "ngpus_shared": "shared",
    "ngpus_excl_p": "exclusive_process",
    "ngpus_excl_t": "exclusive_process",
}
# Each resource that a rule may have, and the name under which it is declared.
SPELLINGS = {
    **COMMON_RESOURCES,
    "lsf_queue": "partition",
    "lsf_project": "account",
    "lsf_extra": EXTRA,
    "gpu_manufacturer": "vendor",
    "time": "runtime",
    "walltime": "runtime",
    "time_min": "runtime",
    "ptile": "ptile",
    "span": "span",
    **{f"lsf_gpu_{key}": f"lsf_gpu_{key}" for key in GPU_KEYS},
}


@dataclass(frozen=True)
class LsfDialect(Dialect):
    spellings: ClassVar[Mapping[str, str]] = SPELLINGS
    aliases: ClassVar[Mapping[str, str]] = ALIASES | {"queue": "partition", "project": "account"}
    program: ClassVar[str] = "bsub"

    # What a bare rusage[mem=N] means at this site: its unit, and whether it is for each slot.
    unit_mb: float = 1.0
    mem_per_slot: bool = False

    def add(self, declared: Declared, name: str, spelling: Spelling) -> None:
        if name == "span":
            as_option = replace(spelling, value=f"-R 'span[{text(spelling)}]'")
            self.add_extra(declared, as_option)
        else:
            declared.add(name, spelling)

    def without_replaced(self, words: Iterable[str]) -> tuple[list[str], str]:
        rest: deque[str] = deque()
        for word in words:
            rest.extend(_detach_value(word))
        kept = []
        replaced = {}
        while rest:
            word = rest.popleft()
            # -r takes no value. Any other option may lack its value, since a
            # resource that is filled into a submit command may be empty.
            has_value = word != "-r" and bool(rest) and not rest[0].startswith("-")
            if word in REPLACED:
                replaced[word] = REPLACED[word]
                if has_value:
                    rest.popleft()
            # "-env all" and -rn ask for what every allocation has anyway.
            elif word == "-env" and has_value and rest[0].lower() == "all":
                rest.popleft()
            elif word != "-rn":
                kept.append(word)
        return kept, notice_of(replaced)

    def add_extra(self, declared: Declared, spelling: Spelling, submitted: bool = True) -> None:
        words = self.words_to_read(declared, spelling)
        for word in words:
            if word in REFUSED and submitted:
                _refuse_unless_harmless(declared, word, words, spelling)
            elif word in RESOURCES or word in ("-gpu", "-R"):
                value = clean(value_of(word, words, spelling))
                _read_option(declared, word, replace(spelling, value=value))
            else:
                declared.passed.append(word)
                if word in MEANINGS:
                    declared.add(MEANINGS[word], spelling)

    def translate(self, declared: Declared, cpus: int) -> int | None:
        slots_are_tasks = _translate_ptile(declared, slots=cpus)
        for spelling in declared.all("site_mem"):
            self._translate_memory(declared, spelling)
        return 1 if slots_are_tasks else None

    def _translate_memory(self, declared: Declared, spelling: Spelling) -> None:
        """Declare the value of a rusage[mem=], such as 4000, 4GB or 4000/task, in megabytes."""
        size, _, scope = spelling.value.partition("/")
        is_bare = size[-1:].isdigit()
        try:
            megabytes = math.ceil(float(size) * self.unit_mb) if is_bare else units.megabytes(size)
        except ValueError:
            raise spelling.error("holds no valid memory size. Use the resource mem_mb.") from None
        is_per_slot = (scope == "task") if scope else self.mem_per_slot
        name = "mem_mb_per_cpu" if is_per_slot else "mem_mb"
        declared.add(name, replace(spelling, value=str(megabytes)))

    def gpu_options(self, declared: Declared) -> dict[str, str | None]:
        options = {key: declared.get(f"lsf_gpu_{key}", single_name) for key in GPU_KEYS}
        if not options["gvendor"]:
            options["gvendor"] = declared.get("vendor", lambda given: single_name(given).lower())
        return options

    def complete(self, request: Request, declared: Declared) -> Request:
        """Make sure that a GPU which jobs may share admits several processes: in shared mode, or under MPS."""
        gpu_options = dict(request.options.gpu_options)
        has_mps = gpu_options.get("mps", "no") != "no"
        if not request.may_share or has_mps or gpu_options.get("mode") == "shared":
            return request
        if "mode" in gpu_options:
            raise GpuError(
                f"{declared.sources('gpus')} shares a GPU, but {declared.sources('lsf_gpu_mode')} admits one "
                'process on it. Use mode "shared", or add lsf_gpu_mps="yes".'
            )
        # LSF would take the queue's mode, which may admit one process.
        with_mode = (("mode", "shared"), *request.options.gpu_options)
        return replace(request, options=replace(request.options, gpu_options=with_mode))


def _detach_value(word: str) -> list[str]:
    """Split a word such as -qgpu into its option and its value."""
    match = _ATTACHED.fullmatch(word)
    return [match[1], match[2]] if match else [word]


def _refuse_unless_harmless(declared: Declared, option: str, words: Iterator[str], spelling: Spelling) -> None:
    """Refuse an option of `REFUSED`, except for an -env that begins with "all," and so keeps the environment."""
    if option == "-env":
        variables = next(words, "")
        if re.match(r"all *,", variables, re.IGNORECASE):
            declared.passed += [option, variables]
            return
    raise spelling.error(f"cannot hold {option}: {REFUSED[option]}. Remove that option.")


def _read_option(declared: Declared, option: str, given: Spelling) -> None:
    """Declare what an option requests. `given` holds the option's value."""
    if option == "-gpu":
        _read_gpu_option(declared, given)
    elif not given.value:
        return
    elif option == "-R":
        remainder = _read_requirement(declared, given)
        if remainder:
            declared.passed += ["-R", remainder]
    elif option == "-n":
        # Of a range such as 4,8, the job can do with the minimum.
        minimum, _, _ = given.value.partition(",")
        declared.add(RESOURCES[option], replace(given, value=minimum.strip()))
    else:
        declared.add(RESOURCES[option], given)


def _translate_ptile(declared: Declared, slots: int) -> bool:
    """Declare ptile as the tasks on each node, for a job that has tasks or uses MPI.

    ptile spreads slots, which are CPUs unless there are tasks. Returns whether
    the slots turn out to be the tasks, as for an MPI job that names no number.
    """
    has_tasks = (declared.get("tasks", count_or_off) or 1) > 1
    if not declared.all("ptile"):
        return False
    if not has_tasks and not declared.all("mpi"):
        return False
    for spelling in declared.all("ptile"):
        declared.add("tasks_per_node", spelling)
    if has_tasks:
        return False
    declared.add("tasks", Spelling(str(slots), f"{slots} slots"))
    return True


def _read_gpu_option(declared: Declared, spelling: Spelling) -> None:
    """Read the value of -gpu, as in "num=2:mode=shared". A lone "-" asks for GPUs with no key."""
    options = {}
    for item in spelling.value.split(":"):
        if item not in ("-", ""):
            key, _, value = item.partition("=")
            options[key.strip()] = value.strip()
    declared.add("some_gpu", spelling)
    for key, value in options.items():
        is_known = _read_gpu_key(declared, key, replace(spelling, value=value))
        if not is_known:
            known = ", ".join(("num", "gmodel", "gmem", *GPU_KEYS))
            raise spelling.error(f"has the unknown -gpu key {key!r}. The keys are {known}.")


def _read_gpu_key(declared: Declared, key: str, spelling: Spelling) -> bool:
    """Declare one key of -gpu, or of a section of -R. Returns False if the key is not about GPUs."""
    if key in ("num", "ngpus_physical"):
        number, _, scope = spelling.value.partition("/")
        name = "gpus_per_task" if scope == "task" else "gpus_per_node"
        declared.add(name, replace(spelling, value=number))
    elif key in LEGACY_MODES:
        declared.add("gpus_per_node", spelling)
        declared.add("lsf_gpu_mode", replace(spelling, value=LEGACY_MODES[key]))
    elif key == "gmodel":
        declared.add("gpu_model", spelling)
    elif key == "gmem":
        declared.add("gpu_mem_mb", converted(spelling, units.megabytes))
    elif key == "nvlink":
        # This is the older name of glink.
        declared.add("lsf_gpu_glink", spelling)
    elif key in GPU_KEYS:
        declared.add(f"lsf_gpu_{key}", spelling)
    else:
        return False
    return True


def _read_requirement(declared: Declared, spelling: Spelling) -> str:
    """Declare the parts of a -R string that the plugin writes itself, and return what remains."""

    def without_read_items(section: re.Match[str]) -> str:
        name, body = section.groups()
        kept = []
        for item in re.split("[:,]", body):
            key, _, value = item.strip().partition("=")
            given = replace(spelling, value=value)
            if _read_requirement_item(declared, name, key, given):
                continue
            kept.append(item.strip())
            # The jobs in one allocation would have to share whatever this reserves, such as a licence.
            declared.add("per_job", given)
            if is_about_gpus(key, "") and value.strip() != "0":
                declared.warn(given, f"{name}[{key}] gives a job no GPU here. For GPUs, use gpus.")
        return f"{name}[{':'.join(kept)}]" if kept else ""

    remainder = re.sub(r"\b(rusage|span)\[([^][]*)\]", without_read_items, spelling.value)
    return remainder.strip()


def _read_requirement_item(declared: Declared, section: str, key: str, given: Spelling) -> bool:
    """Declare one item of rusage[] or span[]. Returns False if the plugin does not know it."""
    if key == "mem":
        declared.add("site_mem", given)
    elif section == "span" and key == "ptile":
        declared.add("ptile", given)
    elif section == "span" and key == "hosts":
        # hosts=-1 only lifts the queue's own span.
        if given.value.strip() != "-1":
            declared.add("one_host", given)
    else:
        return _read_gpu_key(declared, key, given)
    return True
