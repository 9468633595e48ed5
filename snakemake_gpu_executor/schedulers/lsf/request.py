"""An allocation in LSF's terms, which both clients start from.

Two hosts with 4 GPUs, 8 CPUs and 32000 MB each come to, by default:

    -n 16 -gpu num=4/host:j_exclusive=yes -R "span[ptile=8] rusage[mem=32000/host]"
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from snakemake_gpu_executor.model.cluster import UNLIMITED, Size
from snakemake_gpu_executor.model.scheduling import AllocationSpec, Refusal, SubmitFailure
from snakemake_gpu_executor.schedulers.lsf.site import Conventions
from snakemake_gpu_executor.schedulers.scheduler import Submission, SubmitError


class MemoryForm(NamedTuple):
    """One way to write the memory of a request."""

    # As mem=N/host, which overrides the site's scope. Older releases refuse it.
    names_scope: bool = True
    # With the same number in select[] and -M, which some sites demand.
    is_strict: bool = False

    def describe(self) -> str:
        """Return the form as the user is told it, which is also how it is remembered."""
        text = "rusage[mem=N/host]" if self.names_scope else "rusage[mem=N]"
        if self.is_strict:
            text += " with select[mem>N] and -M"
        return text


@dataclass(frozen=True)
class LsfRequest:
    """The values of bsub's options. binding.py reads the fields by name."""

    name: str  # -J
    slots: int  # -n
    requirement: str  # -R
    gpu: dict[str, str]  # -gpu
    minutes: int | None  # -W
    mem_limit: int | None  # -M, in the site's unit
    is_for_each_host: bool  # -hl
    log: str  # -o
    queue: str | None  # -q
    project: str | None  # -P
    reservation: str | None  # -U
    extra: tuple[str, ...]  # the rest of lsf_extra


def wrong_options(message: str) -> SubmitError:
    """Return the error for a request that cannot be written at any size."""
    return SubmitError(Refusal(SubmitFailure.WRONG_OPTIONS, message))


def build_request(
    submission: Submission,
    conventions: Conventions,
    form: MemoryForm,
    *,
    has_default_limit: bool,
) -> LsfRequest:
    """Write a submission in LSF's terms.

    `has_default_limit` says that the queue gives a job without -M less memory
    than it may have.
    """
    spec = submission.spec
    options = spec.options
    if options.gres:
        raise wrong_options(f"LSF has no gres {options.gres[0]!r}. Use lsf_extra with rusage[].")

    select: list[str] = []
    span = ["hosts=1" if spec.nodes == 1 else f"ptile={spec.size.cpus}"]
    rusage: list[str] = []

    has_memory = spec.size.mem_mb != 0 and spec.size.mem_mb < UNLIMITED
    if has_memory:
        reserved = _reserved_memory(spec, conventions, form)
        rusage.append(f"mem={reserved}/host" if form.names_scope else f"mem={reserved}")
        user_selects_memory = re.search(r"\bmem *>", " ".join(options.extra))
        if form.is_strict and not user_selects_memory:
            select.append(f"mem>{reserved}")
    select += [f"hname!='{name}'" for name in sorted(options.exclude)]

    gpu_options = dict(options.gpu_options)
    if options.gpu_model:
        gpu_options["gmodel"] = options.gpu_model
    gpu: dict[str, str] = {}
    if spec.size.gpus and conventions.syntax == "rusage":
        _add_gpus_to_sections(spec.size, gpu_options, conventions, rusage=rusage, span=span)
    elif spec.size.gpus:
        # A bare count is for each task at a site that reserves for each task.
        count = f"{spec.size.gpus}/host" if conventions.syntax == "gpu" else str(spec.size.gpus)
        gpu = {"num": count, "j_exclusive": "yes"} | gpu_options

    sections = {
        "select": " && ".join(select),
        "span": ":".join(span),
        "rusage": ":".join(rusage),
    }
    extra = _merge_requirements(options.extra, sections)

    mem_limit = None
    limit_scope = _limit_scope(conventions, form, has_default_limit=has_default_limit)
    if has_memory and limit_scope != "none" and "-M" not in extra:
        mem_limit = math.ceil(_memory_for(limit_scope, spec) / conventions.limit_unit_mb)

    return LsfRequest(
        name=submission.name,
        slots=spec.nodes * spec.size.cpus,
        requirement=" ".join(f"{name}[{body}]" for name, body in sections.items() if body),
        gpu=gpu,
        minutes=None if math.isinf(spec.walltime) else math.ceil(spec.walltime / 60),
        mem_limit=mem_limit,
        is_for_each_host=mem_limit is not None and limit_scope == "host" and conventions.has_cgroups,
        log=_log_file(submission),
        queue=options.partition.replace(",", " ") if options.partition else None,
        project=options.account,
        reservation=options.reservation,
        extra=tuple(extra),
    )


def _memory_for(scope: str, spec: AllocationSpec) -> float:
    """Return the allocation's megabytes for each host, for each slot or for the whole job."""
    by_scope = {
        "host": spec.size.mem_mb,
        "slot": spec.size.mem_mb / spec.size.cpus,
        "job": spec.size.mem_mb * spec.nodes,
    }
    return by_scope[scope]


def _reserved_memory(spec: AllocationSpec, conventions: Conventions, form: MemoryForm) -> str:
    """Return the N of rusage[mem=N], in the site's unit and scope."""
    mem_mb = _memory_for(conventions.mem_scope, spec)
    reserved = _format_amount(mem_mb / conventions.reserve_unit_mb)
    if not form.is_strict:
        return reserved
    # A strict site wants the number that -M has, which is whole, and may be the rule's own.
    own_limit = re.search(r"-M (\d+) ", " ".join(spec.options.extra) + " ")
    if own_limit and conventions.limit_unit_mb == conventions.reserve_unit_mb:
        return own_limit[1]
    return str(math.ceil(float(reserved)))


def _limit_scope(conventions: Conventions, form: MemoryForm, *, has_default_limit: bool) -> str:
    """Return the scope in which -M is given, or "none" to leave it out."""
    if conventions.mem_limit != "none" or not conventions.may_limit:
        return conventions.mem_limit
    if form.is_strict:
        return conventions.mem_scope
    if has_default_limit:
        return "job"
    return "none"


def _add_gpus_to_sections(
    size: Size,
    gpu_options: dict[str, str],
    conventions: Conventions,
    *,
    rusage: list[str],
    span: list[str],
) -> None:
    """Ask for GPUs in the requirement, for a site that does not know -gpu."""
    count = str(size.gpus)
    if conventions.reserves_per_task:
        count = _format_amount(size.gpus / size.cpus)
    rusage.append(f"ngpus_physical={count}")

    remaining = dict(gpu_options)
    for key in ("gmodel", "gmem"):
        if key in remaining:
            rusage.append(f"{key}={remaining.pop(key)}")
    if "gtile" in remaining:
        span.append(f"gtile={remaining.pop('gtile')}")
    if "glink" in remaining:
        rusage.append(f"nvlink={remaining.pop('glink')}")
    # GPUs that are asked for in this way are in shared mode anyway.
    if remaining.get("mode") == "shared":
        del remaining["mode"]
    if remaining:
        raise wrong_options(
            f"rusage[] cannot express the GPU option {min(remaining)}. Remove it, or use --gpu-lsf-syntax gpu."
        )


def _merge_requirements(extra: Sequence[str], sections: dict[str, str]) -> list[str]:
    """Move the user's -R strings into `sections`, and return the other options.

    LSF may reject a request in which a section is repeated.
    """
    others = list(extra)
    while "-R" in others:
        index = others.index("-R")
        _merge_requirement(others[index + 1], sections)
        del others[index : index + 2]
    return others


def _merge_requirement(requirement: str, sections: dict[str, str]) -> None:
    """Add a string such as "avx select[mem>100] order[ut]", in which the bare "avx" selects too."""
    rest = requirement.strip()
    while "[" in rest:
        before, _, after = rest.partition("[")
        body, _, rest = after.partition("]")
        *bare, name = before.split()
        _add_to_section(sections, "select", " ".join(bare))
        _add_to_section(sections, name, body)
    _add_to_section(sections, "select", rest.strip())


def _add_to_section(sections: dict[str, str], name: str, text: str) -> None:
    if not text:
        return
    earlier = sections.get(name)
    if not earlier:
        sections[name] = text
    elif name == "select":
        sections[name] = f"({earlier}) && ({text})"
    else:
        sections[name] = f"{earlier}:{text}"


def _log_file(submission: Submission) -> str:
    path = str(submission.folder.log.with_name("lsf.log"))
    # LSF would expand a % in the path. The agent keeps a log of its own.
    return "/dev/null" if "%" in path else path


def _format_amount(value: float) -> str:
    """Write a number with up to two decimals, rounded up, since reserving a little too much does no harm."""
    # The inner rounding keeps an error in the last bit from adding a hundredth.
    hundredths = math.ceil(round(value * 100, 6))
    return f"{hundredths / 100:.2f}".rstrip("0").rstrip(".")
