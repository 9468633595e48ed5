"""`sbatch` and `salloc` in a job: the new job starts as if a plain job had submitted it.

Slurm cannot make a job wait for a job's own id. So the new job first waits for the allocation, which is right if that
is lost. When the job ends by itself, its supervisor settles the dependency by the job's outcome.
"""

import os
import re
import subprocess
import sys
import tempfile
from typing import NoReturn

from snakemake_gpu_executor.protocol import jsonl
from snakemake_gpu_executor.protocol.messages import Dependent
from snakemake_gpu_executor.schedulers.slurm.inside.options import split_at_command, with_values
from snakemake_gpu_executor.schedulers.wrapped import Call

_DEPENDENCY_OPTIONS = ("-d", "--dependency", "--depend", "--dep")
_IN_SCRIPT = re.compile(r"""^#SBATCH[ \t]+(?:-d[ \t]*|--dep\w*[= \t]+)["']?([^\s"']+)""", re.MULTILINE)
_HEADER_BYTES = 1 << 16
_ONLY_ASKING = ("-h", "--help", "--usage", "-V", "--version")
# The options that do not take the next word for their value.
_SWITCH = re.compile(
    r"-[HOQVWhksv]+|--(contiguous|exclusive|get-user-env|help|hold|ignore-pbs|nice|no-kill|no-requeue|oom-kill-step"
    r"|overcommit|oversubscribe|parsable|propagate|quiet|reboot|requeue|resv-ports|spread-job|stepmgr|test-only|usage"
    r"|use-min-nodes|verbose|version|wait)"
)


def salloc(call: Call) -> NoReturn:
    call.become(call.words, call.plain_environment())


def sbatch(call: Call) -> NoReturn:
    options, script = split_at_command(call.words, _SWITCH)
    dependencies: list[str] = []

    def on_allocation(dependency: str) -> str:
        dependencies.append(dependency)
        return call.with_real_id([dependency])[0]

    options = with_values(options, _DEPENDENCY_OPTIONS, on_allocation)
    if not dependencies:  # A script that a job writes may have the id in its header, which an option overrules.
        in_script = _IN_SCRIPT.findall(_header(options, script))[-1:]
        options += [f"--dependency={on_allocation(found)}" for found in in_script if call.ids.own in found]
    if not dependencies or call.ids.own not in re.findall(r"\d+", dependencies[-1]):
        call.become([*options, *script], call.plain_environment())
    spoken = [word for word in options if word not in ("-Q", "--quiet")]  # The new job's id is needed.
    argv = [call.program, *spoken, *script]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, env=call.plain_environment(), errors="surrogateescape") as real:
        for line in real.stdout or ():
            if submitted := re.match(r"(?:Submitted batch job )?(\d+)\b", line):
                jsonl.append(call.folder.dependents(call.share.number), Dependent(submitted[1], dependencies[-1]))
            if spoken == options:
                print(line, end="", flush=True)
    sys.exit(real.returncode)


def _header(options: list[str], script: list[str]) -> str:
    """The start of the script. One that comes as input is put back, for the real command to read."""
    if script:
        if not os.path.isfile(script[0]):  # A pipe can be read only once.
            return ""
        with open(script[0], "rb") as file:
            return file.read(_HEADER_BYTES).decode(errors="replace")
    if any(word.startswith("--wrap") or word in _ONLY_ASKING for word in options):
        return ""
    with tempfile.TemporaryFile() as copy:
        copy.write(content := sys.stdin.buffer.read())
        copy.seek(0)
        os.dup2(copy.fileno(), 0)
    return content[:_HEADER_BYTES].decode(errors="replace")


def remaining(dependency: str, own: str, has_succeeded: bool) -> str | None:
    """What a job still waits for once the job `own` has ended, or None if it can never start."""
    joiner = "?" if "?" in dependency else ","  # for any of the conditions, or for all
    kept, verdicts = [], []
    for condition in dependency.split(joiner):
        kind, *jobs = (condition if not condition[:1].isdigit() else f"afterany:{condition}").split(":")
        others = [job for job in jobs if job.partition("+")[0] != own]
        if others != jobs:
            is_met = {"afterok": has_succeeded, "aftercorr": has_succeeded, "afternotok": not has_succeeded}
            verdicts.append(is_met.get(kind.lower(), True))
        if others or not jobs:
            kept.append(":".join([kind, *others]))
    if joiner == ",":
        return ",".join(kept) if all(verdicts) else None
    return "" if any(verdicts) else "?".join(kept) or None
