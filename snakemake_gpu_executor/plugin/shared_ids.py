"""Finds the rules that name things after the scheduler's job id, which is the same for a whole allocation."""

import re
from dataclasses import dataclass
from typing import Any

from snakemake_gpu_executor.compat import rule_text
from snakemake_gpu_executor.schedulers.job_ids import MENTION

_IN_A_NAME = re.compile(rf"(?:/|\w[_.-]?[${{])[^\s;|&<>]*?({MENTION.pattern})|({MENTION.pattern})[\"'\])}}]*/")


@dataclass(frozen=True)
class Use:
    variable: str
    where: str
    is_certain: bool  # many programs only log the id, and those should still be packed


def use_by(rule: Any) -> Use | None:
    if found := MENTION.search(rule_text.own(rule)):
        return Use(found[0], "script" if rule.script or rule.notebook else "command", True)
    uses = [
        Use(found[0], f"script {name}", bool(_IN_A_NAME.search(text)))
        for name, text in rule_text.called(rule)
        if (found := MENTION.search(text))
    ]
    return max(uses, key=lambda use: use.is_certain, default=None)
