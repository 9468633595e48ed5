"""An allocation's name, and the files in its folder: script, agent configuration and manifest."""

import math
import shlex
import sys
from collections import Counter
from collections.abc import Iterable, Mapping
from fractions import Fraction
from pathlib import Path

import msgspec

from snakemake_gpu_executor.controller.site import Site
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.scheduling import AllocationSpec, Grant
from snakemake_gpu_executor.pool.events import AllocationRequest
from snakemake_gpu_executor.protocol import jsonl, versioned
from snakemake_gpu_executor.protocol.agent_config import FIRST_ENVIRONMENT, AgentConfig
from snakemake_gpu_executor.protocol.paths import AllocationFolder, RunFolder, safe_name
from snakemake_gpu_executor.protocol.variables import digests, folder_digests, folder_digests_in
from snakemake_gpu_executor.schedulers.scheduler import Submission

# An allocation's name ends in its commonest rules, so that people can tell allocations apart in the queue.
MAX_RULES_IN_NAME = 3
MAX_RULES_LENGTH = 64

# A step gets at least these seconds to start, however short --gpu-agent-timeout is.
MIN_STEP_TIMEOUT = 60


class AllocationManifest(msgspec.Struct, frozen=True):
    """What a later session must know to adopt an allocation."""

    request: AllocationRequest
    spelling: dict[str, str]
    variables: dict[str, str]  # These are digests of the submission's environment, if the allocation may linger.
    grant: Grant | None = None  # This is set if the allocation ran before it was this run's.


def read_manifest(folder: AllocationFolder) -> AllocationManifest:
    manifest = versioned.read_private(folder.manifest, AllocationManifest, lambda _, text: Fraction(text))
    if not manifest:
        raise GpuError(f"{folder.manifest} is missing or damaged. `snakemake-gpu cancel` ends its allocation.")
    return manifest


def describe(
    number: int,
    spec: AllocationSpec,
    rules: Iterable[str],
    run: RunFolder,
    site: Site,
    environ: Mapping[str, str],
) -> Submission:
    """Name an allocation. `rules` has an entry for each job that it is requested for."""
    name = f"{safe_name(site.settings.job_name_prefix)}-{run.name}-{number}"
    commonest = "+".join(safe_name(rule) for rule, _ in Counter(rules).most_common(MAX_RULES_IN_NAME))
    if commonest:
        name += f"-{commonest[:MAX_RULES_LENGTH]}"
    return Submission(name, spec, run.allocation(number), environ, site.scheduler.spelling(spec))


def script(submission: Submission, site: Site) -> str:
    """Return the batch script. Only --gpu-setup is taken as shell code, and all else is quoted."""
    folder = submission.folder
    setup = site.settings.setup
    lines = ["#!/bin/bash", f"exec >>{shlex.quote(str(folder.log))} 2>&1 || exit"]
    if site.config.linger or setup:
        # The agent gets the environment from before the setup, to see what that added and to run the next run's.
        lines.append(f'exec {{kept}}<<<"$(env -0 | base64)"; export {FIRST_ENVIRONMENT}=$kept')
    if setup:
        lines += ["set -e", setup]
    # The name comes last, where `RunRecord` finds it if the journal has lost it.
    agent = [sys.executable, "-m", "snakemake_gpu_executor.agent", str(folder.path), submission.name]
    lines.append(f"cd {shlex.quote(str(Path.cwd()))} || exit")
    lines.append(f"exec {shlex.join(agent)}")
    return "\n".join(lines) + "\n"


def write_files(
    submission: Submission,
    request: AllocationRequest,
    run: RunFolder,
    site: Site,
    grant: Grant | None = None,
) -> None:
    """Make every file before anything can look for it, since NFS remembers a miss."""
    folder = submission.folder
    folder.path.mkdir(mode=0o700, exist_ok=True)
    for path in (folder.to_agent, folder.to_pool, folder.from_user, folder.fence, folder.log):
        jsonl.append(path)
    folder.script.write_text(script(submission, site))
    environ = site.scheduler.environment(submission.environment)
    variables = digests(environ) if site.config.linger else {}
    manifest = AllocationManifest(request, dict(submission.spelling), variables, grant)
    versioned.write_private(folder.manifest, manifest, str)
    _agent_config(submission, run, site, environ).write(folder.config)


def _agent_config(submission: Submission, run: RunFolder, site: Site, environ: Mapping[str, str]) -> AgentConfig:
    spec = submission.spec
    settings = site.settings
    return AgentConfig(
        backend=site.backend.name,
        run=run.name,
        size=site.scheduler.size_for_agent(spec),
        gpu_model=spec.options.gpu_model,
        other_gres=spec.options.gres,
        walltime=None if math.isinf(spec.walltime) else spec.walltime,
        is_single_allocation=not site.scheduler.has_queue,
        fresh_steps=settings.fresh_steps,
        mps=settings.mps,
        orphan_timeout=settings.orphan_timeout,
        overrun_grace=settings.overrun_grace,
        step_timeout=max(settings.agent_timeout, MIN_STEP_TIMEOUT),
        backend_settings={**site.backend.agent_settings(), **submission.spelling},
        folders=folder_digests(environ) + folder_digests_in(spec.options.extra),
    )
