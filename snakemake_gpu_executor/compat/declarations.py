"""Reads a rule's resources as the user declared them, before Snakemake has rounded, capped or filled them in.

From 9.16 on, Snakemake wraps each resource in an object. Earlier releases keep the bare value.
"""

import contextlib
import math
import re
from collections.abc import Collection, Iterator
from typing import Any

# The resources that count a job's GPUs, and that may also give a part of one.
GPU_RESOURCES = ("gpus", "gpu", "nvidia_gpu")

# Snakemake derives these from each other, so a rule that sets one has set all three.
_MEMORY_RESOURCES = {"mem", "mem_mb", "mem_mib"}

_MB_PER_MIB = 1.048576

# An expression that calls a function, or that uses what differs from job to job.
_COMPUTATION = re.compile(r"\w\(|\b(?:input|wildcards|threads)\b")

# A number that is not whole, such as 0.5, or a fraction such as 1/2.
_FRACTIONAL = re.compile(r"\d*\.\d*[1-9]\d*|\d+ ?/ ?\d+")


def caps(workflow: Any) -> dict[str, int]:
    """Return the numbers given with --resources. Snakemake keeps --cores and --jobs there too, under private names."""
    found = {}
    for name, resource in workflow.global_resources.items():
        value = getattr(resource, "value", resource)
        if type(value) is int and not name.startswith("_"):
            found[name] = value
    return found


def as_written(rule: Any) -> dict[str, Any]:
    """Return the rule's resources unevaluated, so that a function is still a function."""
    return {name: getattr(resource, "raw", resource) for name, resource in rule.resources.items()}


def defaults(rule: Any) -> frozenset[str]:
    """Return the names of the rule's resources that come only from --default-resources."""
    own = _own_names(rule)
    if own & _MEMORY_RESOURCES:
        own |= _MEMORY_RESOURCES
    names = set(as_written(rule)) | _MEMORY_RESOURCES
    return frozenset(names - own)


def names_threads(rule: Any) -> bool:
    """Return whether the rule has `threads:`, or is given them with --set-threads."""
    if rule.name in rule.workflow.resource_settings.overwrite_threads:
        return True
    return bool(rule.ruleinfo) and rule.ruleinfo.threads is not None


def lowered_threads(job: Any) -> int | None:
    """Return the threads that the rule states if --cores has lowered them, and otherwise None."""
    stated = as_written(job.rule).get("_cores")
    is_at_cap = job.threads == job.rule.workflow.resource_settings.cores
    if isinstance(stated, int) and stated > job.threads and is_at_cap:
        return stated
    return None


@contextlib.contextmanager
def as_if_ready(job: Any) -> Iterator[None]:
    """Let a job that is not ready evaluate its resources and params, and forget them afterwards.

    Before 9.16 a job calls no resource function until it is reset. A reset works only once, and Snakemake needs it when
    the job is ready, so it is undone.
    """
    old_resources = job._resources
    old_params = job._params
    was_reset = job._params_and_resources_resetted
    job.reset_params_and_resources()
    try:
        yield
    finally:
        job._resources = old_resources
        job._params = old_params
        job._params_and_resources_resetted = was_reset


def computed_resources(rule: Any) -> set[str]:
    """Return the rule's resources whose values may change until a job is ready, since they may read any file.

    "_cores" stands for the threads.
    """
    own = _set_by_rule(rule)
    by_flag = _set_by_flag(rule)
    computed = set()
    for name, given in as_written(rule).items():
        if name in own and name not in by_flag:
            is_computed = callable(own[name])
        elif name in _MEMORY_RESOURCES and name not in by_flag and _own_names(rule) & _MEMORY_RESOURCES:
            is_computed = False  # Snakemake derives it from the one that the rule has.
        else:
            is_computed = _is_computed_expression(given)
        if is_computed:
            computed.add(name)
    return computed | _MEMORY_RESOURCES if computed & _MEMORY_RESOURCES else computed


def _is_computed_expression(given: Any) -> bool:
    """Return whether a value from the command line or a profile is more than a number or a name."""
    if callable(given):
        # Before 9.16 every such value is a function, which holds the text that it evaluates.
        texts = [cell.cell_contents for cell in given.__closure__ or () if isinstance(cell.cell_contents, str)]
        if not texts or not given.__module__.startswith("snakemake."):
            return True
        return any(map(_COMPUTATION.search, texts))
    if given is None:  # From 9.16 on, Snakemake keeps no text for a function or for a value that it derives.
        return True
    return bool(_COMPUTATION.search(str(given)))


@contextlib.contextmanager
def without_resources(job: Any, names: Collection[str]) -> Iterator[None]:
    """Within `as_if_ready`, give a single job 0 for these amounts, which means undeclared, or one thread."""
    evaluated = job.resources
    values = {name: 0 if name in names else value for name, value in evaluated.items()}
    values["_cores"] = values["_cores"] or 1
    job._resources = type(evaluated)(fromdict=values)
    try:
        yield
    finally:
        job._resources = evaluated


@contextlib.contextmanager
def without_group_totals(job: Any) -> Iterator[None]:
    """Have a group add up its members' resources anew, and forget that sum afterwards."""
    if not job.is_group():
        yield
        return
    old_resources = job._resources
    job._resources = None
    try:
        yield
    finally:
        job._resources = old_resources


@contextlib.contextmanager
def at_first_attempt(job: Any) -> Iterator[None]:
    """Let a job or group evaluate its resources as it did for its first attempt. Setting the attempt resets them."""
    attempt = job.attempt
    job.attempt = 1
    try:
        yield
    finally:
        job.attempt = attempt


def resources(job: Any) -> dict[str, Any]:
    """Return the job's evaluated resources, with `mem_mb` following `mem_mib` on every release."""
    values = dict(job.resources.items())
    # Before 9.16, mem_mib is a resource like any other, and leaves the default mem_mb standing.
    has_mib = "mem_mib" in as_written(job.rule) and isinstance(values.get("mem_mib"), int)
    if has_mib and _own_names(job.rule).isdisjoint({"mem", "mem_mb"}):
        values["mem_mb"] = math.ceil(values["mem_mib"] * _MB_PER_MIB)
    return values


def resources_in_group(job: Any, group: Any, missing_amount: str) -> Any:
    """Return a member's resources, filled up with those that only the rest of its group has.

    A string such as a partition holds for the whole group. A number is other members' amount, and `missing_amount`
    stands in its place.
    """
    values = {}
    for name, value in group.resources.items():
        values[name] = value if isinstance(value, str) else missing_amount
    values.update(job.resources.items())
    return type(job.resources)(fromdict=values)


def unrounded_gpus(job: Any) -> dict[str, str]:
    """Return the GPU counts that Snakemake has rounded, as the user gave them. `gpus=0.5` reaches an executor as 0."""
    rule = job.rule
    declared_names = rule.resources.keys()
    found = {}
    for name in GPU_RESOURCES:
        if name not in declared_names:
            continue
        given = as_written(rule)[name]
        if name not in _set_by_flag(rule):
            given = _set_by_rule(rule).get(name, given)
        rounded = job.resources.get(name)
        if callable(given) and rounded == 0:
            given = _call_resource_function(given, job)
        if isinstance(rounded, int) and _FRACTIONAL.fullmatch(str(given)):
            found[name] = str(given)
    return found


def _call_resource_function(function: Any, job: Any) -> Any:
    """Call a rule's resource function as Snakemake does, but without rounding its result."""
    value, _ = job.rule.apply_input_function(
        function,
        job.wildcards_dict,
        input=job.input,
        attempt=job.attempt,
        threads=job.threads,
        rulename=job.rule.name,
        incomplete_checkpoint_func=lambda error: 0,
    )
    return value


def _own_names(rule: Any) -> set[str]:
    """Return the names of the resources that are set for this rule in particular."""
    return set(_set_by_rule(rule)) | _set_by_flag(rule)


def _set_by_rule(rule: Any) -> dict[str, Any]:
    """Return what stands under the rule's `resources:`."""
    if not rule.ruleinfo or not rule.ruleinfo.resources:
        return {}
    # Snakemake keeps a directive as its positional and its keyword arguments.
    return dict(rule.ruleinfo.resources[1])


def _set_by_flag(rule: Any) -> set[str]:
    """Return the names of the resources that --set-resources gives the rule."""
    return set(rule.workflow.resource_settings.overwrite_resources.get(rule.name, {}).keys())
