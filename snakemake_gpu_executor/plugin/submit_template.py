"""The submit command that a cluster-generic profile still holds: filled in for each job, read, and never run."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from snakemake_gpu_executor.compat import declarations
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.resources import other_names
from snakemake_gpu_executor.resources.declared import TBD
from snakemake_gpu_executor.resources.dialect import Dialect
from snakemake_gpu_executor.resources.submit_command import SETTING, Call, find_call, settled


class SubmitTemplate:
    def __init__(self, template: str, dialect: Dialect, say_once: Callable[[str, bool], None]) -> None:
        self._template, self._dialect, self._say = template, dialect, say_once
        self._readers = {reader.program: reader for reader in (dialect, *dialect.foreign) if reader.program}
        self._unfilled = call = self._call(template.replace("{{", "{").replace("}}", "}"))
        self._named = set(re.findall(r"\{resources[.\[](\w+)", " ".join(call.words))) if call else set()
        if call:
            self._introduce(call)
        elif template:
            place = filter(None, map(dialect.resource_for, ("partition", "account", "extra")))
            self._say(
                f"{SETTING} is not used: it has no single call of {' or '.join(self._readers)} to read, and is never "
                f"run. Jobs get what these resources say: gpus, gpu_model, threads, mem_mb, runtime"
                f"{''.join(f', {name}' for name in place)} and the others in the manual.",
                True,
            )

    def _introduce(self, call: Call) -> None:
        if call.program == self._dialect.program:
            self._say(f"Reading each job's {call.program} options from {SETTING}, which is not run.", False)
        else:
            self._say(f"{SETTING} calls {call.program}, which this backend lacks. Only its GPUs are read.", True)
        for option in call.unread:
            self._say(f"`{option}` in {SETTING} needs a shell, so it is left out. Use the resource for it.", True)

    def call_for(self, job: Any, group: Any = None) -> Call | None:
        if not self._unfilled:
            return None
        try:
            resources = job.resources if group is None else declarations.resources_in_group(job, group, TBD)
            filled = job.format_wildcards(self._template, dependencies="", resources=resources)
        except Exception as error:
            cause = re.split(r", when formatting|\n", str(error).strip())[0]
            raise GpuError(f"{SETTING} cannot be filled in ({cause}). Add what it lacks to the rule.") from None
        if not (call := self._call(filled)):
            raise GpuError(f"{SETTING} has no single submit call once it is filled in: `{filled}`. Fix the resource.")
        if sum(TBD not in option for option in call.unread) > len(self._unfilled.unread):
            self._say(f"Rule {job.rule.name}: an option that it adds to {SETTING} needs a shell and is left out.", True)
        return replace(call, unread=())

    def other_resources(self, rule: Any, resources: dict[str, Any]) -> dict[str, Any]:
        """Without those whose meaning is the command's to give."""
        if not self._unfilled:
            return resources
        if self._unfilled.program != self._dialect.program:
            taken = {name for name in self._named if name not in self._dialect.spellings}
            taken |= {name for name in self._named if other_names.is_about_gpus(name, "")}
        elif "mem_mb" in declarations.defaults(rule) and "mem_mb" not in " ".join(self._unfilled.unread):
            taken = self._named | {"mem_mb"}  # Snakemake's guess, which never reached the scheduler
        else:
            taken = self._named
        return {name: value for name, value in resources.items() if name not in taken}

    def _call(self, command: str) -> Call | None:
        """Without the options for names and logs, in which like jobs differ."""
        if not (call := find_call(command, self._readers)):
            return None
        words, notices = self._readers[call.program].without_replaced(call.words)
        if notices and call.program == self._dialect.program:
            self._say(notices, False)
        return settled(replace(call, words=tuple(words)))
