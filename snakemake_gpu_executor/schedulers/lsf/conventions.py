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

    @classmethod
    def read(cls, syntax: str, unit: str | None, scope: str | None, limit: str | None) -> "Conventions":
        conf = _configuration()
        unit = unit or conf.get("LSF_UNIT_FOR_LIMITS")
        unit_mb = units.megabytes(f"1024{unit}") / 1024 if unit else None
        per_task = any(_is_on(conf.get(f"RESOURCE_RESERVE_PER_{what}")) for what in ("TASK", "SLOT"))
        # The official LSF plugin's variable, which profiles' users may have set.
        per_job = os.environ.get("SNAKEMAKE_LSF_MEMFMT", "").lower() == "perjob"
        if "memory" in conf.get("LSB_RESOURCE_ENFORCE", ""):
            enforced = "host"
        else:
            enforced = "job" if _is_on(conf.get("LSB_JOB_MEMLIMIT")) else "none"
        return cls(
            syntax=syntax,
            reserve_unit_mb=unit_mb or cls.reserve_unit_mb,
            limit_unit_mb=unit_mb or cls.limit_unit_mb,
            mem_scope=scope or ("job" if per_job else "slot" if per_task else "host"),
            mem_limit=limit or enforced,
            reserves_per_task=per_task,
        )


def _is_on(value: str | None) -> bool:
    return (value or "").lower() in ("y", "yes")


def _configuration() -> dict[str, str]:
    folder = Path(os.environ.get("LSF_ENVDIR", "/etc"))
    values: dict[str, str] = {}
    for path in [folder / "lsf.conf", *folder.glob("lsbatch/*/configdir/lsb.params")]:
        if os.access(path, os.R_OK):
            text = path.read_text(errors="replace")
            values |= dict(re.findall(r'^[ \t]*(\w+)[ \t]*=[ \t]*"?([^"#\n]*?)"?[ \t]*(?:#.*)?$', text, re.MULTILINE))
    return values
