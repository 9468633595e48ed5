"""Gathers what a job declares in its resources, its raw options and the submit command.

This module decides which of those places counts. Most values stay text until
`parse.py` reads them.
"""

import shlex
from collections.abc import Collection, Mapping

from snakemake_gpu_executor.resources import other_names, raw_options
from snakemake_gpu_executor.resources.declared import Declared, Spelling, clean
from snakemake_gpu_executor.resources.dialect import EXTRA, GPU_COUNTS, Dialect
from snakemake_gpu_executor.resources.submit_command import SUBMIT_COMMAND_KEY, SubmitCall

# The canonical names that give memory. A dialect declares "site_mem" for a size
# whose unit and scope depend on the site's conventions.
MEMORY = ("mem_mb", "mem_mb_per_cpu", "mem_mb_per_gpu", "site_mem")

# The canonical names that ask for GPUs. A dialect declares "some_gpu" for a GPU
# option that need not have a number, such as LSF's `-gpu mode=shared`.
_GPU_REQUESTS = (*GPU_COUNTS, "some_gpu")

# The names in each group are ways to say the same thing, so a value that overrides
# one of them overrides them all.
_ALTERNATIVES = (
    _GPU_REQUESTS,
    MEMORY,
    ("cpus_per_task", "cpus_per_gpu"),
    ("tasks", "tasks_per_node"),
)

# The values of these names add up, and never override each other.
_CUMULATIVE = ("other_gres", "exclude", "per_job", "mail")


def collect(
    resources: Mapping[str, object], dialect: Dialect, defaults: Collection[str], call: SubmitCall | None
) -> Declared:
    """Return all that a job declares, by canonical name.

    `defaults` names the resources that come from --default-resources. `call` is the
    job's submit command, if the profile has one.
    """
    spellings = _known_spellings(resources, dialect, defaults)
    declared = Declared()
    for resource, spelling in spellings.items():
        if resource in dialect.spellings:
            _add_resource(declared, resource, spelling, dialect)
    _add_aliases(declared, spellings, dialect)
    if call and call.program == dialect.program:
        _add_submit_call(declared, call, dialect)

    # A rule that asks for GPUs only in another scheduler's options still needs them.
    for resource, spelling in spellings.items():
        if resource in dialect.spellings:
            continue
        for foreign in dialect.foreign:
            if foreign.spellings.get(resource) == EXTRA:
                _add_foreign_gpus(declared, spelling, foreign)
    for foreign in dialect.foreign:
        if call and call.program == foreign.program:
            _add_foreign_gpus(declared, _spelling_of(call), foreign)
    return declared


def _known_spellings(
    resources: Mapping[str, object], dialect: Dialect, defaults: Collection[str]
) -> dict[str, Spelling]:
    """Return a spelling for each resource that is set and that any dialect knows."""
    spellings = {}
    for resource, raw_value in resources.items():
        if resource not in dialect.known:
            continue
        value = clean(raw_value)
        if value:
            source = f"{resource}={raw_value!r}"
            spellings[resource] = Spelling(value, source, default=resource in defaults)
    return spellings


def _add_resource(declared: Declared, resource: str, spelling: Spelling, dialect: Dialect) -> None:
    """Declare one of the dialect's own resources."""
    name = dialect.spellings[resource]
    if name in GPU_COUNTS:
        raw_options.add_gpus(declared, name, spelling)
    elif name == "gres":
        raw_options.add_gres(declared, spelling)
    elif name == EXTRA:
        dialect.add_extra(declared, spelling)
    else:
        dialect.add(declared, name, spelling)


def _add_aliases(declared: Declared, spellings: Mapping[str, Spelling], dialect: Dialect) -> None:
    """Declare the aliases such as `time`, except those for which the rule has the plugin's own resource."""
    aliases = [
        alias
        for alias in sorted(dialect.aliases.keys() & spellings.keys())
        if not declared.is_set_by_rule(*_alternatives_of(dialect.aliases[alias]))
    ]
    for alias in aliases:
        _add_alias(declared, alias, spellings[alias], dialect)


def _add_alias(declared: Declared, alias: str, spelling: Spelling, dialect: Dialect) -> None:
    name = dialect.aliases[alias]
    alternatives = _alternatives_of(name)
    follows_another_alias = declared.is_set_by_rule(*alternatives)
    if follows_another_alias and spelling.default:
        return
    # Of two defaults, the plugin's own resource wins too. The exception is mem_mb,
    # whose default is mostly Snakemake's guess and not the user's choice.
    has_default = any(declared.all(alternative) for alternative in alternatives)
    if has_default and spelling.default and name != "mem_mb":
        return

    own_resource = dialect.resource_for(name)
    unit = alias.rpartition("_")[2]  # "min" for time_min
    converted = other_names.as_certain(name, spelling, unit)
    if converted:
        if not follows_another_alias:  # Two of the rule's aliases both stay, and so must agree.
            declared.forget(*alternatives)
        declared.add(name, converted)
        declared.notices.append(f"Reading the resource {alias} in place of {own_resource}.")
    else:
        declared.warn(
            spelling, f"The resource {alias} is not read, as its value can mean several things. Use {own_resource}."
        )


def _add_submit_call(declared: Declared, call: SubmitCall, dialect: Dialect) -> None:
    """Declare the options of the submit command, in place of any resources for the same thing.

    The command wins because it says what the job got under cluster-generic.
    """
    from_call = Declared()
    dialect.add_extra(from_call, _spelling_of(call))

    # All removals come first, so that the command's options do not remove each other.
    for name in from_call.names():
        if name not in _CUMULATIVE:
            _remove_overridden(declared, name, from_call.all(name)[-1])
    for name in from_call.names():
        spellings = from_call.all(name)
        if name not in _CUMULATIVE:
            # The scheduler takes the last of a repeated option.
            spellings = spellings[-1:]
        for spelling in spellings:
            declared.add(name, spelling)

    declared.passed += from_call.passed
    declared.notices += from_call.notices
    # All rules have the same command, so its warnings name none.
    declared.warnings += from_call.warnings + from_call.rule_warnings


def _remove_overridden(declared: Declared, name: str, option: Spelling) -> None:
    """Remove what a submit command's option overrides, and warn if the rule said otherwise."""
    for alternative in _alternatives_of(name):
        for spelling in declared.all(alternative):
            if not spelling.default and spelling.value != option.value:
                resource = spelling.source.partition("=")[0]
                declared.warn(spelling, f"The resource {resource} is overridden by {SUBMIT_COMMAND_KEY}.")
        declared.forget(alternative)


def _add_foreign_gpus(declared: Declared, options: Spelling, foreign: Dialect) -> None:
    """Declare the GPUs in another scheduler's raw options, unless the rule has a GPU count."""
    if declared.is_set_by_rule(*GPU_COUNTS):
        return
    from_options = Declared()
    foreign.add_extra(from_options, options, submitted=False)
    declared.warnings += from_options.warnings
    if options.source.startswith(SUBMIT_COMMAND_KEY):
        declared.warnings += from_options.rule_warnings
    else:
        declared.rule_warnings += from_options.rule_warnings
    for name in _GPU_REQUESTS:
        for spelling in from_options.all(name):
            declared.add(name, spelling)


def _spelling_of(call: SubmitCall) -> Spelling:
    """Return a submit command's options in the form that a dialect's `add_extra` reads."""
    options = shlex.join(call.words)
    return Spelling(options, source=f"{SUBMIT_COMMAND_KEY} (`{call.program} {options}`)")


def _alternatives_of(name: str) -> tuple[str, ...]:
    """Return the canonical names that say the same as `name`, including itself."""
    for names in _ALTERNATIVES:
        if name in names:
            return names
    return (name,)
