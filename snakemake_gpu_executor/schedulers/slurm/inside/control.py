"""`scancel`, `scontrol` and `sbcast` in a job: what it does to itself must not reach its neighbours."""

import argparse
import os
import re
import sys
from typing import NoReturn

from snakemake_gpu_executor.schedulers import job_ids
from snakemake_gpu_executor.schedulers.slurm.inside import queries
from snakemake_gpu_executor.schedulers.slurm.inside.options import with_values
from snakemake_gpu_executor.schedulers.wrapped import Call

# A change to any other field could shorten, shrink or stop the allocation under the job's neighbours.
_HARMLESS_FIELDS = ("job", "jobid", "comment", "name", "jobname", "mailtype", "mailuser")


def scancel(call: Call) -> NoReturn:
    parser = argparse.ArgumentParser("scancel", add_help=False)
    for name in ("-b", "-f", "-H", "-i", "-Q", "-v"):
        parser.add_argument(name, action="store_true")
    for names in ("-s --signal", "-t --state", "-A", "-M", "-n", "-p", "-q", "-R", "-u", "-w"):
        parser.add_argument(*names.split())
    options, rest = parser.parse_known_args(call.words)
    targets = [target for word in rest if word[:1].isdigit() for target in word.split(",")]
    whole = [target for target in targets if _is_whole_job(call, target)]
    own_step = f"{call.ids.own}.{os.environ.get('SLURM_STEP_ID')}"
    steps = [target for target in targets if target.startswith(f"{call.ids.own}.") and target not in whole]
    if set(steps) - {own_step} and not call.share.is_alone:
        call.refuse("steps are numbered for the whole allocation. Signal the step's srun, or set gpu_pack=0.")
    if not whole:
        call.become(call.with_real_id(call.words))
    code = 0
    if others := [target for target in targets if target not in whole]:
        filters = [word for word in call.words if word not in rest or not word[:1].isdigit()]
        code, _ = call.output([*filters, *call.with_real_id(others)])
    if options.state and options.state.upper() not in ("R", "RUNNING"):
        sys.exit(code)
    call.cancel_job(options.signal)


def _is_whole_job(call: Call, target: str) -> bool:
    """A job with one task has no step but its worker's, which may serve neighbours too."""
    job, _, step = target.partition(".")
    return job.partition("_")[0] == call.ids.own and (not step.isdigit() or bool(call.ids.step))


def scontrol(call: Call) -> NoReturn:
    words = with_values(call.words, ("-M", "--clusters", "--cluster", "-u", "--uid"), lambda _: "-")
    verb, *rest = [word.lower() for word in words if not word.startswith("-")] or [""]
    names_allocation = any(map(job_ids.pattern(call.ids.allocation).search, rest))
    if verb.startswith("req") and (call.names_job or names_allocation):
        call.refuse("the allocation is shared, so it is not requeued. Exit, and the job is run again.")
    if "show".startswith(verb) and rest and rest[0].startswith("j"):
        queries.show_job(call)
    if call.names_job and not call.share.is_alone and _affects_neighbours(call, verb, rest):
        call.refuse("that would change an allocation that other jobs share. Give the rule the resource gpu_pack=0.")
    call.become(call.with_real_id(call.words))


def _affects_neighbours(call: Call, verb: str, rest: list[str]) -> bool:
    if not "update".startswith(verb):
        return verb.startswith(("su", "k"))  # suspend, and kill
    is_about_job = any(re.fullmatch(rf"(job(id)?=|step(id)?=)?{call.ids.own}(\.\w+)?", word) for word in rest)
    return is_about_job and any("=" in word and word.partition("=")[0] not in _HARMLESS_FIELDS for word in rest)


def sbcast(call: Call) -> NoReturn:
    """Only the option gets the real id, since a path may hold the job's own."""
    call.become(with_values(call.words, ("-j", "--jobid"), lambda job_id: call.with_real_id([job_id])[0]))
