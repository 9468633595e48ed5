"""An allocation's folder, name and script."""

import math
import shlex
import sys
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path

from snakemake_gpu_executor.controller import booking
from snakemake_gpu_executor.controller.site import Site
from snakemake_gpu_executor.model.scheduling import AllocationSpec, Grant
from snakemake_gpu_executor.pool.events import Booked
from snakemake_gpu_executor.protocol import jsonl
from snakemake_gpu_executor.protocol.agent_config import FIRST_ENVIRONMENT, AgentConfig
from snakemake_gpu_executor.protocol.paths import RunFolder, safe_name
from snakemake_gpu_executor.protocol.variables import digests, folder_digests, folder_digests_in
from snakemake_gpu_executor.schedulers.scheduler import Submission

RULES_IN_NAME = 3


def describe(
    number: int, spec: AllocationSpec, rules: Iterable[str], run: RunFolder, site: Site, environ: Mapping[str, str]
) -> Submission:
    """`rules` has an entry for each job that the allocation is requested for."""
    commonest = "+".join(safe_name(rule) for rule, _ in Counter(rules).most_common(RULES_IN_NAME))[:64]
    name = f"{safe_name(site.settings.job_name_prefix)}-{run.name}-{number}" + f"-{commonest}" * bool(commonest)
    return Submission(name, spec, run.allocation(number), environ, site.scheduler.spelling(spec))


def script(submission: Submission, site: Site) -> str:
    """The one place where shell text is made. Only --gpu-setup is shell; the rest is quoted."""
    folder, setup = submission.folder, site.settings.setup
    agent = [sys.executable, "-m", "snakemake_gpu_executor.agent", str(folder.path), submission.name]
    lines = [
        "#!/bin/bash",
        f"exec >>{shlex.quote(str(folder.log))} 2>&1 || exit",
        *[f'exec {{kept}}<<<"$(env -0 | base64)"; export {FIRST_ENVIRONMENT}=$kept']
        * bool(site.config.linger or setup),
        *(["set -e", setup] if setup else []),
        f"cd {shlex.quote(str(Path.cwd()))} || exit",
        f"exec {shlex.join(agent)}",
    ]
    return "\n".join(lines) + "\n"


def prepare(submission: Submission, booked: Booked, run: RunFolder, site: Site, grant: Grant | None = None) -> None:
    """Every file exists before anything can look for it, since NFS remembers a miss."""
    folder, spec, settings = submission.folder, submission.spec, site.settings
    folder.path.mkdir(mode=0o700, exist_ok=True)
    for path in (folder.to_agent, folder.to_pool, folder.from_user, folder.fence, folder.log):
        jsonl.append(path)
    folder.script.write_text(script(submission, site))
    environ = site.scheduler.environment(submission.environment)
    variables = digests(environ) if site.config.linger else {}
    booking.Booking(booked, dict(submission.spelling), variables, grant).write(folder)
    config = AgentConfig(
        backend=site.backend.name,
        run=run.name,
        size=site.scheduler.size_for_agent(spec),
        gpu_model=spec.options.gpu_model,
        other_gres=spec.options.gres,
        walltime=None if math.isinf(spec.walltime) else spec.walltime,
        is_only_one=site.config.is_single_allocation,
        fresh_steps=settings.fresh_steps,
        mps=settings.mps,
        orphan_timeout=settings.orphan_timeout,
        overrun_grace=settings.overrun_grace,
        step_timeout=max(settings.agent_timeout, 60),
        backend_settings={**site.backend.agent_settings(), **submission.spelling},
        folders=folder_digests(environ) + folder_digests_in(spec.options.extra),
    )
    config.write(folder.config)
