"""How this LSF site wants GPUs and memory spelled: from its configuration, unless a setting says."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from snakemake_gpu_executor.model import units


@dataclass(frozen=True)
class Conventions:
    syntax: str = "gpu"
    reserve_unit_mb: float = 1.0
    limit_unit_mb: float = 1 / 1024
    mem_scope: str = "host"
    mem_limit: str = "none"
    reserves_per_task: bool = False
    has_cgroups: bool = False  # which multiply -M by the slots on a host, unless -hl is given
    is_scope_known: bool = False
    may_limit: bool = True

    @classmethod
    def read(cls, syntax: str, unit: str | None, scope: str | None, limit: str | None) -> "Conventions":
        conf = _configuration()
        unit = unit or conf.get("LSF_UNIT_FOR_LIMITS")
        unit_mb = units.megabytes(f"1024{unit}") / 1024 if unit else None
        per_task = any(_is_on(conf.get(f"RESOURCE_RESERVE_PER_{what}")) for what in ("TASK", "SLOT"))
        # The official LSF plugin's variable, which profiles' users may have set.
        per_job = os.environ.get("SNAKEMAKE_LSF_MEMFMT", "").lower() == "perjob"
        has_cgroups = "memory" in conf.get("LSB_RESOURCE_ENFORCE", "")
        by_lsf = _is_on(conf.get("LSB_JOB_MEMLIMIT")) or _is_on(conf.get("LSB_MEMLIMIT_ENFORCE"))
        enforced = "host" if has_cgroups else "job" if by_lsf else "none"
        scope = scope or ("job" if per_job else _memory_method() or ("slot" if per_task else None))
        return cls(
            syntax=syntax,
            reserve_unit_mb=unit_mb or cls.reserve_unit_mb,
            limit_unit_mb=unit_mb or cls.limit_unit_mb,
            mem_scope=scope or "host",
            mem_limit=limit or enforced,
            reserves_per_task=per_task,
            has_cgroups=has_cgroups,
            is_scope_known=scope is not None,
            may_limit=limit != "none",
        )


def _is_on(value: str | None) -> bool:
    return (value or "").lower() in ("y", "yes")


def _text(*patterns: str) -> str:
    paths = (path for pattern in patterns for path in Path(os.environ.get("LSF_ENVDIR", "/etc")).glob(pattern))
    return "\n".join(path.read_text(errors="replace") for path in paths if os.access(path, os.R_OK))


def _configuration() -> dict[str, str]:
    text = _text("lsf.conf", "lsbatch/*/configdir/lsb.params")
    return dict(re.findall(r'^[ \t]*(\w+)[ \t]*=[ \t]*"?([^"#\n]*?)"?[ \t]*(?:#.*)?$', text, re.MULTILINE))


def _memory_method() -> str | None:
    """From the ReservationUsage section."""
    match = re.search(r"^\s*mem\s+PER_(TASK|SLOT|HOST|JOB)\b", _text("lsbatch/*/configdir/lsb.resources"), re.MULTILINE)
    return match[1].lower().replace("task", "slot") if match else None
