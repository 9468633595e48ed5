"""`sbatch` and `salloc` in a job: the new job starts as if a plain job had submitted it.

Slurm cannot make a job wait for a packed job's own id. So the new job first waits for the allocation, which is right if
the allocation is lost. When the packed job ends by itself, its supervisor settles the dependency by the job's outcome.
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
from snakemake_gpu_executor.schedulers.wrapped import WrappedCall

_DEPENDENCY_OPTIONS = ("-d", "--dependency", "--depend", "--dep")
# Matches the value of such an option in a script's #SBATCH lines.
_DEPENDENCY_IN_SCRIPT = re.compile(r"""^#SBATCH[ \t]+(?:-d[ \t]*|--dep\w*[= \t]+)["']?([^\s"']+)""", re.MULTILINE)
# Only this much of a script is searched for #SBATCH lines, since they stand at its top.
_MAX_HEADER_BYTES = 64 * 1024
# With these options sbatch prints something and reads no script.
_INFO_OPTIONS = ("-h", "--help", "--usage", "-V", "--version")
# Matches the options that do not take the next word for their value.
_SWITCHES = re.compile(
    r"-[HOQVWhksv]+|--(contiguous|exclusive|get-user-env|help|hold|ignore-pbs|nice|no-kill|no-requeue|oom-kill-step"
    r"|overcommit|oversubscribe|parsable|propagate|quiet|reboot|requeue|resv-ports|spread-job|stepmgr|test-only|usage"
    r"|use-min-nodes|verbose|version|wait)"
)


def salloc(call: WrappedCall) -> NoReturn:
    call.exec_real(call.words, call.plain_environment())


def sbatch(call: WrappedCall) -> NoReturn:
    """Submit the new job. A dependency on the caller's own id becomes one on the allocation, and is recorded."""
    options, script = split_at_command(call.words, _SWITCHES)
    dependencies: list[str] = []  # As the caller wrote them. The last one counts.

    def note_and_translate(dependency: str) -> str:
        dependencies.append(dependency)
        return call.with_real_id([dependency])[0]

    options = with_values(options, _DEPENDENCY_OPTIONS, note_and_translate)
    if not dependencies:
        # A script that a job writes may have the own id in its header, which an option overrides.
        in_header = _DEPENDENCY_IN_SCRIPT.findall(_read_header(options, script))
        if in_header and call.ids.own in in_header[-1]:
            options.append(f"--dependency={note_and_translate(in_header[-1])}")
    if dependencies and call.ids.own in re.findall(r"\d+", dependencies[-1]):
        _submit_dependent(call, options, script, dependencies[-1])
    call.exec_real([*options, *script], call.plain_environment())


def _submit_dependent(call: WrappedCall, options: list[str], script: list[str], dependency: str) -> NoReturn:
    """Run the real sbatch, and record the new job for the supervisor as soon as its id is printed."""
    # The new job's id is needed, so --quiet is carried out here and not by sbatch.
    without_quiet = [word for word in options if word not in ("-Q", "--quiet")]
    is_quiet = without_quiet != options
    argv = [call.program, *without_quiet, *script]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, env=call.plain_environment(), errors="surrogateescape") as real:
        for line in real.stdout or ():
            if submitted := re.match(r"(?:Submitted batch job )?(\d+)\b", line):
                jsonl.append(call.folder.dependents(call.share.number), Dependent(submitted[1], dependency))
            if not is_quiet:
                print(line, end="", flush=True)
    sys.exit(real.returncode)


def _read_header(options: list[str], script: list[str]) -> str:
    """Return the start of the script, or "" if there is none that can be read."""
    if script:
        # A pipe can be read only once, and that is left to sbatch.
        if not os.path.isfile(script[0]):
            return ""
        with open(script[0], "rb") as file:
            return file.read(_MAX_HEADER_BYTES).decode(errors="replace")
    if any(word.startswith("--wrap") or word in _INFO_OPTIONS for word in options):
        return ""
    # The script comes on standard input. A copy is put in its place, for the real command to read.
    content = sys.stdin.buffer.read()
    with tempfile.TemporaryFile() as copy:
        copy.write(content)
        copy.seek(0)
        os.dup2(copy.fileno(), 0)
    return content[:_MAX_HEADER_BYTES].decode(errors="replace")


def remaining(dependency: str, own: str, has_succeeded: bool) -> str | None:
    """Return what a job still waits for once the job `own` has ended: "" for nothing, None if it can never start.

    For example, once job 7 has succeeded, `afterok:7:8,singleton` becomes `afterok:8,singleton`.
    """
    # Conditions are joined by "?" if any one is enough, and by "," if all are needed.
    needs_all = "?" not in dependency
    separator = "," if needs_all else "?"
    open_conditions = []
    outcomes = []  # For each condition on `own`, whether it is met.
    for condition in dependency.split(separator):
        if condition[:1].isdigit():
            condition = f"afterany:{condition}"
        kind, *jobs = condition.split(":")
        # An id may be followed by a delay, as in 7+10.
        other_jobs = [job for job in jobs if job.partition("+")[0] != own]
        if other_jobs != jobs:
            outcomes.append(_is_met(kind, has_succeeded))
        if other_jobs or not jobs:
            open_conditions.append(":".join([kind, *other_jobs]))
    still_open = separator.join(open_conditions)
    if needs_all:
        return still_open if all(outcomes) else None
    if any(outcomes):
        return ""
    return still_open or None


def _is_met(kind: str, has_succeeded: bool) -> bool:
    """Return whether a job that has ended meets a condition of that kind."""
    if kind.lower() in ("afterok", "aftercorr"):
        return has_succeeded
    if kind.lower() == "afternotok":
        return not has_succeeded
    return True
