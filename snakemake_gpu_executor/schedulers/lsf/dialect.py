"""LSF's resources, as the official plugin names them, and the options in `lsf_extra`."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import ClassVar

from snakemake_gpu_executor.model import units
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.request import Request
from snakemake_gpu_executor.resources.declared import Declared, Spelling, clean, count_or_off
from snakemake_gpu_executor.resources.dialect import ALIASES, COMMON, EXTRA, Dialect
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

RESOURCES = {"-q": "partition", "-P": "account", "-W": "runtime", "-n": "cpus_per_task"}
REPLACED = {
    "-J": OWN_NAME, "-Jd": OWN_NAME, "-o": OWN_LOGS, "-oo": OWN_LOGS, "-e": OWN_LOGS, "-eo": OWN_LOGS,
    "-r": OWN_RERUNS, "-Q": OWN_RERUNS, "-cwd": OWN_SETTING,
}  # fmt: skip
REFUSED = {
    "-I": ONE_JOB, "-Is": ONE_JOB, "-Ip": ONE_JOB, "-K": ONE_JOB, "-i": OWN_INPUT,
    "-wa": OWN_SIGNAL, "-wt": OWN_SIGNAL, "-env": OWN_SETTING,
}  # fmt: skip
# Of options that are passed on. Neighbours would have to share the limit that -M sets.
MEANINGS = {"-M": "per_job", "-x": "exclusive", "-B": "mail", "-N": "mail", "-Ne": "mail", "-u": "mail"}
# As in -qgpu. Other options begin alike (-We, -nnodes, -Jd, -outdir, -env), so some values must look like one.
_ATTACHED = re.compile(r"(-(?:[qPMR]|u(?=.*@)|gpu|[Wn](?=\d)|J(?!d$)|(?:oo|eo|[oei])(?=.*[./%])))(.+)", re.DOTALL)
GPU_KEYS = ("mode", "mps", "j_exclusive", "gvendor", "glink", "gtile", "aff", "block", "gpack", "mig")
LEGACY_MODES = {"ngpus_shared": "shared", "ngpus_excl_p": "exclusive_process", "ngpus_excl_t": "exclusive_process"}
SPELLINGS = COMMON | {
    "lsf_queue": "partition", "lsf_project": "account", "lsf_extra": EXTRA, "gpu_manufacturer": "vendor",
    "time": "runtime", "walltime": "runtime", "time_min": "runtime", "ptile": "ptile", "span": "span",
} | {f"lsf_gpu_{key}": f"lsf_gpu_{key}" for key in GPU_KEYS}  # fmt: skip


@dataclass(frozen=True)
class LsfDialect(Dialect):
    spellings: ClassVar[Mapping[str, str]] = SPELLINGS
    aliases: ClassVar[Mapping[str, str]] = ALIASES | {"queue": "partition", "project": "account"}
    program: ClassVar[str] = "bsub"

    unit_mb: float = 1.0
    mem_per_slot: bool = False  # what a bare rusage[mem=] means at this site

    def add(self, declared: Declared, name: str, spelling: Spelling) -> None:
        if name == "span":
            self.add_extra(declared, replace(spelling, value=f"-R 'span[{spelling.value}]'"))
        else:
            declared.add(name, spelling)

    def without_replaced(self, words: Iterable[str]) -> tuple[list[str], str]:
        kept, replaced, rest = [], {}, [part for word in words for part in _detached(word)]
        while rest:
            word = rest.pop(0)
            # A resource that is filled into a submit command may be empty.
            value = rest[0] if word != "-r" and rest and rest[0][:1] != "-" else None
            if word in REPLACED:
                replaced[word] = REPLACED[word]
                rest = rest[value is not None :]
            elif word == "-env" and value and value.lower() == "all":
                del rest[0]
            elif word != "-rn":
                kept.append(word)
        return kept, notice_of(replaced)

    def add_extra(self, declared: Declared, spelling: Spelling, submitted: bool = True) -> None:
        passed, words = declared.passed, self.words_to_read(declared, spelling)
        for word in words:
            if word in REFUSED and submitted:
                variables = next(words, "") if word == "-env" else ""
                if not re.match(r"all *,", variables, re.IGNORECASE):
                    raise spelling.error(f"cannot hold {word}: {REFUSED[word]}. Remove that option.")
                passed += [word, variables]
                continue
            if word in (*RESOURCES, "-gpu", "-R"):
                given = replace(spelling, value=clean(value_of(word, words, spelling)))
                if word == "-gpu":
                    _add_gpu(declared, given)
                elif not given.value:
                    continue
                elif word == "-n":  # of a range, the job can do with the least
                    declared.add(RESOURCES[word], replace(given, value=given.value.partition(",")[0].strip()))
                elif word != "-R":
                    declared.add(RESOURCES[word], given)
                elif rest := _strip_requirement(declared, given):
                    passed += ["-R", rest]
            else:
                passed.append(word)
                if word in MEANINGS:
                    declared.add(MEANINGS[word], spelling)

    def translate(self, declared: Declared, cpus: int) -> int | None:
        slots_are_tasks = _read_slots(declared, cpus)
        for spelling in declared.all("site_mem"):
            size, _, scope = spelling.value.partition("/")
            try:
                megabytes = math.ceil(float(size) * self.unit_mb) if size[-1:].isdigit() else units.megabytes(size)
            except ValueError:
                raise spelling.error("holds no valid memory size. Use the resource mem_mb.") from None
            per_slot = scope == "task" if scope else self.mem_per_slot
            declared.add("mem_mb_per_cpu" if per_slot else "mem_mb", replace(spelling, value=str(megabytes)))
        return 1 if slots_are_tasks else None

    def gpu_options(self, declared: Declared) -> dict[str, str | None]:
        options = {key: declared.get(f"lsf_gpu_{key}", single_name) for key in GPU_KEYS}
        options["gvendor"] = options["gvendor"] or declared.get("vendor", lambda given: single_name(given).lower())
        return options

    def complete(self, request: Request, declared: Declared) -> Request:
        options = request.options
        given = dict(options.gpu_options)
        if not request.may_share or given.get("mps", "no") != "no" or given.get("mode") == "shared":
            return request
        if "mode" in given:
            raise GpuError(
                f"{declared.sources('gpus')} shares a GPU, but {declared.sources('lsf_gpu_mode')} admits one "
                'process on it. Use mode "shared", or add lsf_gpu_mps="yes".'
            )
        # LSF would take the queue's mode, which may admit one process.
        return replace(request, options=replace(options, gpu_options=(("mode", "shared"), *options.gpu_options)))


def _detached(word: str) -> tuple[str, ...]:
    match = _ATTACHED.fullmatch(word)
    return (match[1], match[2]) if match else (word,)


def _read_slots(declared: Declared, slots: int) -> bool:
    """ptile spreads slots, which are CPUs unless there are tasks. True if the slots turn out to be the tasks."""
    has_tasks = (declared.get("tasks", count_or_off) or 1) > 1
    if not declared.all("ptile") or not (has_tasks or declared.all("mpi")):
        return False
    for spelling in declared.all("ptile"):
        declared.add("tasks_per_node", spelling)
    if not has_tasks:
        declared.add("tasks", Spelling(str(slots), f"{slots} slots"))
    return not has_tasks


def _add_gpu(declared: Declared, spelling: Spelling) -> None:
    pairs = [pair.partition("=") for pair in spelling.value.split(":") if pair not in ("-", "")]
    options = {key.strip(): value.strip() for key, _, value in pairs}
    declared.add("some_gpu", spelling)
    for key, value in options.items():
        if not _add_gpu_key(declared, key, replace(spelling, value=value)):
            known = ", ".join(("num", "gmodel", "gmem", *GPU_KEYS))
            raise spelling.error(f"has the unknown -gpu key {key!r}. The keys are {known}.")


def _add_gpu_key(declared: Declared, key: str, spelling: Spelling) -> bool:
    if key in ("num", "ngpus_physical"):
        number, _, scope = spelling.value.partition("/")
        declared.add("gpus_per_task" if scope == "task" else "gpus_per_node", replace(spelling, value=number))
    elif key in LEGACY_MODES:
        declared.add("gpus_per_node", spelling)
        declared.add("lsf_gpu_mode", replace(spelling, value=LEGACY_MODES[key]))
    elif key == "gmodel":
        declared.add("gpu_model", spelling)
    elif key == "gmem":
        declared.add("gpu_mem_mb", converted(spelling, units.megabytes))
    elif key in (*GPU_KEYS, "nvlink"):
        declared.add("lsf_gpu_" + key.replace("nvlink", "glink"), spelling)
    else:
        return False
    return True


def _strip_requirement(declared: Declared, spelling: Spelling) -> str:
    """What remains of a -R string without the parts that the plugin writes itself."""

    def strip(section: re.Match[str]) -> str:
        kept = []
        for item in re.split("[:,]", section[2]):
            key, _, value = item.strip().partition("=")
            given = replace(spelling, value=value)
            if key == "mem":
                declared.add("site_mem", given)
            elif (section[1], key) == ("span", "ptile"):
                declared.add("ptile", given)
            elif (section[1], key) == ("span", "hosts"):
                if value.strip() != "-1":  # which only lifts the queue's own span
                    declared.add("one_host", given)
            elif not _add_gpu_key(declared, key, given):
                kept.append(item.strip())
                declared.add("per_job", given)
                if is_about_gpus(key, "") and value.strip() != "0":
                    declared.warnings.append(f"{section[1]}[{key}] gives a job no GPU here. For GPUs, use gpus.")
        return f"{section[1]}[{':'.join(kept)}]" if kept else ""

    return re.sub(r"\b(rusage|span)\[([^][]*)\]", strip, spelling.value).strip()
