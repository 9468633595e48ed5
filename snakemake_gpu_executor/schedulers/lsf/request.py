"""An allocation in LSF's terms. Both clients start from this."""

import math
import re
from dataclasses import dataclass
from typing import NamedTuple

from snakemake_gpu_executor.model.cluster import UNLIMITED
from snakemake_gpu_executor.model.scheduling import Refusal, SubmitFailure
from snakemake_gpu_executor.schedulers.lsf.conventions import Conventions
from snakemake_gpu_executor.schedulers.scheduler import Submission, SubmitError


class Form(NamedTuple):
    """How memory is written."""

    names_scope: bool = True  # as mem=N/host, which overrides whatever the site counts for; older releases refuse it
    is_strict: bool = False  # with the same number in select[] and -M, which some sites demand

    def in_words(self) -> str:
        return f"rusage[mem=N{'/host' * self.names_scope}]" + " with select[mem>N] and -M" * self.is_strict


@dataclass(frozen=True)
class LsfRequest:
    name: str
    slots: int
    requirement: str  # -R
    gpu: dict[str, str]  # -gpu
    minutes: int | None
    mem_limit: int | None  # -M, in the site's unit
    is_for_each_host: bool  # -hl
    log: str
    queue: str | None
    project: str | None
    reservation: str | None
    extra: tuple[str, ...]


def describe(submission: Submission, site: Conventions, form: Form, has_low_limit: bool) -> LsfRequest:
    """`has_low_limit`: the queue gives a job without -M less than it may have."""
    spec, options, size = submission.spec, submission.spec.options, submission.spec.size
    if options.gres:
        raise SubmitError(
            Refusal(SubmitFailure.WRONG_OPTIONS, f"LSF has no gres {options.gres[0]!r}. Use lsf_extra with rusage[].")
        )
    gpu_options = dict(options.gpu_options) | ({"gmodel": options.gpu_model} if options.gpu_model else {})
    memory = size.mem_mb if size.mem_mb < UNLIMITED else 0
    per_scope = {"host": memory, "slot": memory / size.cpus, "job": memory * spec.nodes}
    reserved = _number(per_scope[site.mem_scope] / site.reserve_unit_mb)
    if form.is_strict:
        own = re.search(r"-M (\d+) ", f"{' '.join(options.extra)} ")
        is_comparable = own and site.limit_unit_mb == site.reserve_unit_mb
        reserved = own[1] if own and is_comparable else str(math.ceil(float(reserved)))
    usage = [f"mem={reserved}{'/host' * form.names_scope}"] if memory else []
    span = ["hosts=1" if spec.nodes == 1 else f"ptile={size.cpus}"]
    gpu: dict[str, str] = {}
    if size.gpus and site.syntax == "rusage":
        count = _number(size.gpus / size.cpus) if site.reserves_per_task else size.gpus
        usage += [
            f"ngpus_physical={count}",
            *(f"{k}={gpu_options.pop(k)}" for k in ("gmodel", "gmem") if k in gpu_options),
        ]
        span += [f"gtile={gpu_options.pop('gtile')}"] if "gtile" in gpu_options else []
        usage += [f"nvlink={gpu_options.pop('glink')}"] if "glink" in gpu_options else []
        if gpu_options.get("mode") == "shared":  # as it is in this form
            del gpu_options["mode"]
        if gpu_options:
            fix = "Remove it, or use --gpu-lsf-syntax gpu."
            raise SubmitError(
                Refusal(
                    SubmitFailure.WRONG_OPTIONS, f"rusage[] cannot express the GPU option {min(gpu_options)}. {fix}"
                )
            )
    elif size.gpus:
        gpu = {"num": f"{size.gpus}{'/host' * (site.syntax == 'gpu')}", "j_exclusive": "yes"} | gpu_options

    selects_memory = memory and form.is_strict and not re.search(r"\bmem *>", " ".join(options.extra))
    selected = [f"mem>{reserved}"] * bool(selects_memory) + [f"hname!='{name}'" for name in sorted(options.exclude)]
    sections = {
        "select": " && ".join(selected),
        "span": ":".join(span),
        "rusage": ":".join(usage),
    }
    extra = _merge_requirements(list(options.extra), sections)
    requirement = " ".join(f"{name}[{body}]" for name, body in sections.items() if body)
    limited = site.mem_limit
    if limited == "none" and site.may_limit and (form.is_strict or has_low_limit):
        limited = site.mem_scope if form.is_strict else "job"
    has_limit = bool(memory) and limited != "none" and "-M" not in extra
    log = str(submission.folder.log.with_name("lsf.log"))
    return LsfRequest(
        name=submission.name,
        slots=spec.nodes * size.cpus,
        requirement=requirement,
        gpu=gpu,
        minutes=None if math.isinf(spec.walltime) else math.ceil(spec.walltime / 60),
        mem_limit=math.ceil(per_scope[limited] / site.limit_unit_mb) if has_limit else None,
        is_for_each_host=has_limit and limited == "host" and site.has_cgroups,
        log="/dev/null" if "%" in log else log,  # LSF would expand it; the agent keeps a log of its own
        queue=options.partition and options.partition.replace(",", " "),
        project=options.account,
        reservation=options.reservation,
        extra=tuple(extra),
    )


def _merge_requirements(words: list[str], sections: dict[str, str]) -> list[str]:
    """LSF may reject a repeated section, so the user's -R strings go into ours."""
    while "-R" in words:
        index = words.index("-R")
        rest = words[index + 1]
        del words[index : index + 2]
        while rest := rest.strip():
            head, bracket, tail = rest.partition("[")
            body, _, rest = tail.partition("]")
            *bare, name = head.split() if bracket else (head, "")
            for section, text in (("select", " ".join(bare)), (name, body)):
                if text and sections.get(section):
                    both = "({}) && ({})" if section == "select" else "{}:{}"
                    sections[section] = both.format(sections[section], text)
                elif text:
                    sections[section] = text
    return words


def _number(value: float) -> str:
    """Rounded up, since a reservation that is a little too large does no harm."""
    return f"{math.ceil(round(value * 100, 6)) / 100:.2f}".rstrip("0").rstrip(".")
