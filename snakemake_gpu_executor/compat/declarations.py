"""A rule's resources as they were declared. From 9.16 on, Snakemake wraps each in an object."""

import contextlib
import math
import re
from collections.abc import Iterator
from typing import Any

GPU_RESOURCES = ("gpus", "gpu", "nvidia_gpu")
_MEMORY = {"mem", "mem_mb", "mem_mib"}  # which Snakemake derives from each other


def as_written(rule: Any) -> dict[str, Any]:
    return {name: getattr(resource, "raw", resource) for name, resource in rule.resources.items()}


def caps(workflow: Any) -> dict[str, int]:
    """The numbers given with --resources."""
    given = {name: getattr(resource, "value", resource) for name, resource in workflow.global_resources.items()}
    return {name: cap for name, cap in given.items() if type(cap) is int and not name.startswith("_")}


def _set_by_rule(rule: Any) -> dict[str, Any]:
    return dict(rule.ruleinfo.resources[1]) if rule.ruleinfo and rule.ruleinfo.resources else {}


def _set_by_flag(rule: Any) -> set[str]:
    return set(rule.workflow.resource_settings.overwrite_resources.get(rule.name, {}).keys())


def _own(rule: Any) -> set[str]:
    return {*_set_by_rule(rule), *_set_by_flag(rule)}


def defaults(rule: Any) -> frozenset[str]:
    """The names of the rule's resources that come only from --default-resources."""
    own, names = _own(rule), {*as_written(rule), *_MEMORY}
    return frozenset(names - own - (_MEMORY if own & _MEMORY else set()))


def names_threads(rule: Any) -> bool:
    is_set_by_flag = rule.name in rule.workflow.resource_settings.overwrite_threads
    return is_set_by_flag or bool(rule.ruleinfo and rule.ruleinfo.threads is not None)


def lowered_threads(job: Any) -> int | None:
    """Those that the rule states, if --cores has lowered them."""
    stated = as_written(job.rule).get("_cores")
    is_lowered = isinstance(stated, int) and stated > job.threads == job.rule.workflow.resource_settings.cores
    return stated if is_lowered else None


@contextlib.contextmanager
def as_if_ready(job: Any) -> Iterator[None]:
    """Before 9.16 a job calls no resource function until it is reset. That works only once, so it is undone."""
    before = job._resources, job._params, job._params_and_resources_resetted
    job.reset_params_and_resources()
    try:
        yield
    finally:
        job._resources, job._params, job._params_and_resources_resetted = before


def resources(job: Any) -> dict[str, Any]:
    values, written = dict(job.resources.items()), as_written(job.rule)
    # Before 9.16, mem_mib is a resource like any other, and leaves the default mem_mb standing.
    if "mem_mib" in written and isinstance(values.get("mem_mib"), int) and not _own(job.rule) & {"mem", "mem_mb"}:
        values["mem_mb"] = math.ceil(values["mem_mib"] * 1.048576)
    return values


def resources_in_group(job: Any, group: Any, missing_amount: str) -> Any:
    """The job's own, and for those that it lacks the group's names. The group's amounts are other members'."""
    others = {name: value if isinstance(value, str) else missing_amount for name, value in group.resources.items()}
    return type(job.resources)(fromdict=others | dict(job.resources.items()))


def unrounded_gpus(job: Any) -> dict[str, str]:
    """GPU counts that Snakemake rounded to whole numbers, as the user gave them."""
    rule, found = job.rule, {}
    for name in (name for name in GPU_RESOURCES if name in rule.resources.keys()):  # noqa: SIM118
        given = as_written(rule)[name]
        if name not in _set_by_flag(rule):
            given = _set_by_rule(rule).get(name, given)
        if callable(given) and job.resources.get(name) == 0:
            given, _ = rule.apply_input_function(
                given,
                job.wildcards_dict,
                input=job.input,
                attempt=job.attempt,
                threads=job.threads,
                rulename=rule.name,
                incomplete_checkpoint_func=lambda error: 0,
            )
        is_number = isinstance(job.resources.get(name), int)
        if is_number and re.fullmatch(r"\d*\.\d*[1-9]\d*|\d+ ?/ ?\d+", str(given)):
            found[name] = str(given)
    return found
