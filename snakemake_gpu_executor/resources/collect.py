"""Gathers what a job declares: in its resources, in a scheduler's options, and in a submit command."""

import shlex
from collections.abc import Collection, Mapping

from snakemake_gpu_executor.resources import other_names, raw_options
from snakemake_gpu_executor.resources.declared import Declared, Spelling, clean
from snakemake_gpu_executor.resources.dialect import EXTRA, GPU_COUNTS, Dialect
from snakemake_gpu_executor.resources.submit_command import SETTING, Call

# A dialect declares `site_mem` for a size that only the site's conventions explain.
MEMORY = ("mem_mb", "mem_mb_per_cpu", "mem_mb_per_gpu", "site_mem")
_GPUS = (*GPU_COUNTS, "some_gpu")
_RIVALS = (_GPUS, MEMORY, ("cpus_per_task", "cpus_per_gpu"), ("tasks", "tasks_per_node"))  # say the same thing
_ADD_UP = ("other_gres", "exclude", "per_job", "mail")


def collect(
    resources: Mapping[str, object], dialect: Dialect, defaults: Collection[str], call: Call | None
) -> Declared:
    declared = Declared()
    spellings = {
        key: Spelling(value, f"{key}={raw!r}", key in defaults)
        for key, raw in resources.items()
        if key in dialect.known and (value := clean(raw))
    }
    foreign = []
    for key, spelling in spellings.items():
        name = dialect.spellings.get(key)
        if name in GPU_COUNTS:
            raw_options.add_gpus(declared, name, spelling)
        elif name == "gres":
            raw_options.add_gres(declared, spelling)
        elif name == EXTRA:
            dialect.add_extra(declared, spelling)
        elif name:
            dialect.add(declared, name, spelling)
        else:
            foreign += [(other, spelling) for other in dialect.foreign if other.spellings.get(key) == EXTRA]
    for key in dialect.aliases.keys() & spellings.keys():
        _add_alias(declared, key, spellings[key], dialect)
    if call:
        options = shlex.join(call.words)
        spelling = Spelling(options, f"{SETTING} (`{call.program} {options}`)")
        foreign += [(other, spelling) for other in dialect.foreign if other.program == call.program]
        if call.program == dialect.program:
            _add_call(declared, spelling, dialect)
    # A rule that asks for GPUs only in another scheduler's options still needs them here.
    for reader, spelling in foreign:
        if not any(not found.default for name in GPU_COUNTS for found in declared.all(name)):
            other = Declared()
            reader.add_extra(other, spelling, submitted=False)
            declared.warnings += other.warnings
            for name in _GPUS:
                for found in other.all(name):
                    declared.add(name, found)
    return declared


def _rivals(name: str) -> tuple[str, ...]:
    return next((names for names in _RIVALS if name in names), (name,))


def _stated(declared: Declared, name: str) -> list[Spelling]:
    return [found for rival in _rivals(name) for found in declared.all(rival)]


def _add_alias(declared: Declared, key: str, spelling: Spelling, dialect: Dialect) -> None:
    """Our own name for the resource comes first."""
    name = dialect.aliases[key]
    # The default mem_mb is mostly Snakemake's own guess.
    if any(not found.default or (spelling.default and name != "mem_mb") for found in _stated(declared, name)):
        return
    ours = dialect.resource_for(name)
    if certain := other_names.as_certain(name, spelling, key.rpartition("_")[2]):
        declared.forget(*_rivals(name))
        declared.add(name, certain)
        declared.notices.append(f"Reading the resource {key} in place of {ours}.")
    else:
        declared.warnings.append(f"The resource {key} is not read, as its value can mean several things. Use {ours}.")


def _add_call(declared: Declared, spelling: Spelling, dialect: Dialect) -> None:
    """What the submit command says is what the job used to get, so it comes before the other resources."""
    called = Declared()
    dialect.add_extra(called, spelling)
    for name in called.names():
        if name not in _ADD_UP:
            last = called.all(name)[-1]  # which is the one that the scheduler takes
            for found in _stated(declared, name):
                if not found.default and found.value != last.value:
                    declared.warnings.append(f"The resource {found.source.partition('=')[0]} gives way to {SETTING}.")
            declared.forget(*_rivals(name))
    for name in called.names():
        for found in called.all(name)[0 if name in _ADD_UP else -1 :]:
            declared.add(name, found)
    declared.passed += called.passed
    declared.notices += called.notices
    declared.warnings += called.warnings
