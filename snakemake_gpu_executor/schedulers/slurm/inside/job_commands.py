"""The commands that show a job or act on it: `squeue`, `sacct`, `sstat`, `scontrol`, `scancel` and `sbcast`.

A query runs the real command with the real id, and then shows the job's values in place of the allocation's. An action
is carried out for the job alone, or is refused if it would reach the job's neighbours.
"""

import argparse
import json
import math
import os
import re
import sys
import time
from typing import Any, NamedTuple, NoReturn

from snakemake_gpu_executor.model import units
from snakemake_gpu_executor.schedulers import job_ids
from snakemake_gpu_executor.schedulers.slurm import text
from snakemake_gpu_executor.schedulers.slurm.inside.options import with_values, without_switch
from snakemake_gpu_executor.schedulers.wrapped import WrappedCall

# squeue is made to print this character, ASCII's unit separator, around each cell, so that cells can be replaced.
_MARK = "\x1f"
# These are squeue's own formats: without options, for --long, for --start, and for the format `%all`.
_DEFAULT_FORMAT = "%.18i %.9P %.8j %.8u %.2t %.10M %.6D %R"
_LONG_FORMAT = "%.18i %.9P %.8j %.8u %.8T %.10M %.9l %.6D %R"
_START_FORMAT = "%.18i %.9P %.8j %.8u %.2t %.19S %.6D %20Y %R"
_ALL_FORMAT = "|".join(f"%{letter}" for letter in "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ")
# For each of the job's values, the letters of squeue's --format and the names that --Format, sacct and scontrol use.
_FIELD_NAMES = {
    "id": "%i %A %F jobid jobidraw jobarrayid arrayjobid",
    "left": "%L timeleft",
    "limit": "%l timelimit",
    "limit_minutes": "timelimitraw",
    "used": "%M timeused runtime elapsed",
    "used_seconds": "elapsedraw",
    "start": "%S starttime start",
    "end": "%e endtime",
    "nodes": "%N %R nodelist reasonlist",
    "node_count": "%D numnodes nnodes allocnodes",
    "first_node": "%B batchhost",
    "cpus": "%C numcpus ncpus alloccpus",
    "tasks": "numtasks",
}
# `scontrol update` may name these fields. Any other could shorten, shrink or stop the allocation under the neighbours.
_HARMLESS_FIELDS = ("job", "jobid", "comment", "name", "jobname", "mailtype", "mailuser")


def _own_values(call: WrappedCall, allocation_seconds_left: float, pad_hours: bool) -> dict[str, str]:
    """Return what to show in place of the allocation's values, under each name in `_FIELD_NAMES`."""
    share = call.share
    layout = share.layout
    now = time.time()
    ends_at = min(share.ends_at, now + allocation_seconds_left)
    tasks = sum(part.tasks for part in layout.parts)
    values: dict[str, object] = {
        "id": call.ids.own,
        "used": _format_duration(now - share.started_at, pad_hours),
        "used_seconds": int(now - share.started_at),
        "start": _format_time(share.started_at),
        "nodes": ",".join(layout.nodes),
        "node_count": len(layout.nodes),
        "first_node": layout.nodes[0],
        "cpus": tasks * layout.cpus_per_task,
        "tasks": tasks,
    }
    if math.isfinite(ends_at):
        values["left"] = _format_duration(ends_at - now, pad_hours)
        values["limit"] = _format_duration(ends_at - share.started_at, pad_hours)
        values["limit_minutes"] = int(ends_at - share.started_at) // 60
        values["end"] = _format_time(ends_at)
    by_field_name = {}
    for key, value in values.items():
        for name in _FIELD_NAMES[key].split():
            by_field_name[name] = str(value)
    return by_field_name


def _real_arguments(call: WrappedCall) -> list[str]:
    """Return the arguments with the real id. Inside an array job, scripts add `_INDEX` to the own id, which goes."""
    return call.with_real_id(re.sub(rf"(?<={call.ids.own})_\d+", "", word) for word in call.words)


# squeue


class _SqueueField(NamedTuple):
    """One field of a format that the caller has asked for."""

    name: str  # As in `_FIELD_NAMES`.
    width: int
    is_right_aligned: bool

    def pad(self, value: str) -> str:
        return value.rjust(self.width) if self.is_right_aligned else value.ljust(self.width)


def squeue(call: WrappedCall) -> NoReturn:
    """Run squeue with a format that marks each cell, and replace the cells in the allocation's line."""
    options = _parse_squeue_options(call.words)
    lists_steps = options.steps is not False
    if call.asks_about_allocation or lists_steps:
        _run_with_own_step_ids(call, call.with_real_id(call.words))
    _answer_if_structured(call)
    fields, format_option = _marked_format(options)

    def rewrite(line: str) -> str:
        if _MARK not in line:
            return line
        # The pieces are the format's literal text and its cells in turn, beginning with text.
        job_id, time_left, *pieces = line.split(_MARK)
        if job_id == call.ids.allocation:
            own = _own_values(call, _parse_duration(time_left), pad_hours=False)
            for index, field in enumerate(fields):
                if field.name in own:
                    pieces[2 * index + 1] = field.pad(own[field.name])
        return "".join(pieces)

    # Slurm refuses --long beside a format, so that switch is dropped, and its line with the date is printed here.
    if options.long and not options.noheader:
        print(time.strftime("%a %b %d %H:%M:%S %Y"))
    arguments = without_switch(_real_arguments(call), "-l", "--long", other_letters="ahrvP")
    call.rewrite_lines([*arguments, format_option], rewrite)


def _parse_squeue_options(words: list[str]) -> argparse.Namespace:
    """Parse the options that decide the output's format.

    All short options are declared, since they may be run together, as in `-ho %L`.
    """
    parser = argparse.ArgumentParser("squeue", add_help=False)
    for names in ("-a", "-h --noheader", "-r", "-v", "-P", "-V", "-l --long", "--start"):
        parser.add_argument(*names.split(), action="store_true")
    for name in ("-A", "-i", "-j", "-L", "-M", "-n", "-p", "-q", "-R", "-S", "-t", "-u", "-w"):
        parser.add_argument(name, nargs="?")
    parser.add_argument("-s", "--steps", nargs="?", default=False)
    parser.add_argument("-o", "--format")
    parser.add_argument("-O", "--Format")
    options, _ = parser.parse_known_args(words)
    if not (options.format or options.Format or options.long):
        options.format = os.environ.get("SQUEUE_FORMAT")
        options.Format = os.environ.get("SQUEUE_FORMAT2")
    return options


def _marked_format(options: argparse.Namespace) -> tuple[list[_SqueueField], str]:
    """Return the fields that the caller wants, and an option that prints them with `_MARK` around each cell.

    The option puts two more cells at the start of each line: the job's id and its time left.
    """
    if options.format:
        return _mark_letter_format(options.format)
    if options.Format:
        return _mark_named_format(options.Format)
    if options.long:
        return _mark_letter_format(_LONG_FORMAT)
    if options.start:
        return _mark_letter_format(_START_FORMAT)
    return _mark_letter_format(_DEFAULT_FORMAT)


def _mark_letter_format(given: str) -> tuple[list[_SqueueField], str]:
    """Mark a value of --format, whose fields are written as %[.][WIDTH]LETTER."""
    if given.lower() == "%all":
        given = _ALL_FORMAT
    pattern = re.compile(r"%(\.?)(\d*)([A-Za-z])")
    fields = [
        _SqueueField(f"%{letter}", int(width or 0), is_right_aligned=bool(dot))
        for dot, width, letter in pattern.findall(given)
    ]
    marked = pattern.sub(rf"{_MARK}\g<0>{_MARK}", given)
    return fields, f"--format=%A{_MARK}%L{_MARK}{marked}"


def _mark_named_format(given: str) -> tuple[list[_SqueueField], str]:
    """Mark a value of --Format, whose fields are written as NAME[:[.][WIDTH][SUFFIX]]. The marks go in the suffix."""
    fields = []
    marked = [f"JobID:0{_MARK}", f"TimeLeft:0{_MARK}{_MARK}"]
    for entry in filter(None, given.split(",")):
        name, colon, layout = entry.partition(":")
        if not colon:
            layout = "20"  # squeue's default width.
        dot, width, suffix = re.findall(r"^(\.?)(\d*)(.*)", layout, re.DOTALL)[0]
        fields.append(_SqueueField(name.lower(), int(width or 0), is_right_aligned=bool(dot)))
        marked.append(f"{name}:{dot}{width or 0}{_MARK}{suffix}{_MARK}")
    return fields, f"--Format={','.join(marked)}"


# sacct and sstat


def sacct(call: WrappedCall) -> NoReturn:
    """Show the allocation's row with the job's values. In the rows of steps only the id changes."""
    if not call.names_job:
        call.exec_real(call.words)
    _answer_if_structured(call)
    # The header says which column is which, so it is asked for in any case.
    words = without_switch(call.words, "-n", "--noheader", other_letters="abBcDlLpPTvX")
    wants_header = words == call.words
    code, output = call.output(call.with_real_id(words))
    lines = output.splitlines()
    # A table with fixed widths has a line of dashes under the names. Parsable output has none.
    has_dashes = len(lines) > 1 and re.fullmatch("[- ]+", lines[1])
    header = lines[:2] if has_dashes else lines[:1]
    if header and wants_header:
        print("\n".join(header))
    own = _own_values(call, math.inf, pad_hours=True)
    for index, row in enumerate(lines[len(header) :]):
        print(_rewrite_sacct_row(call, header, row, own, is_first=index == 0))
    sys.exit(code)


def _rewrite_sacct_row(call: WrappedCall, header: list[str], row: str, own: dict[str, str], is_first: bool) -> str:
    has_fixed_widths = len(header) == 2
    if has_fixed_widths:
        # The dashes under the names give each column's place.
        delimiter = " "
        spans = [dashes.span() for dashes in re.finditer("-+", header[1])]
        titles = [header[0][start:end] for start, end in spans]
        cells = [row[start:end] for start, end in spans]
    else:
        # The caller may choose the delimiter, so it is taken from between the names.
        between_names = re.search(r"\W+", header[0])
        delimiter = between_names[0] if between_names else "|"
        titles = header[0].split(delimiter)
        cells = row.split(delimiter)

    # Without a column of ids, the first row is taken for the allocation's, since its steps follow it.
    shown = {title.strip().lower(): cell.strip() for title, cell in zip(titles, cells, strict=False)}
    is_allocation = shown["jobid"] == call.ids.allocation if "jobid" in shown else is_first

    for index, title in enumerate(titles[: len(cells)]):
        name = title.strip().lower()
        original = cells[index].strip()
        value = own.get(name, original) if is_allocation else original
        if name.startswith("jobid") and value.startswith(f"{call.ids.allocation}."):
            value = job_ids.pattern(call.ids.allocation).sub(call.ids.own, value, count=1)
        if value != original:
            # A cell is aligned as its title is.
            width = len(cells[index]) if has_fixed_widths else 0
            cells[index] = value.ljust(width) if title.endswith(" ") else value.rjust(width)
    rewritten = delimiter.join(cells)
    return f"{rewritten} " if has_fixed_widths else rewritten


def sstat(call: WrappedCall) -> NoReturn:
    """Show the job's steps. A job with one task is one step, which stands for its batch script too."""
    words = call.words
    if step := call.ids.step:
        job_or_batch_step = rf"(?<!\d){call.ids.own}(\.batch)?(?![\d.])"
        words = [re.sub(job_or_batch_step, step, word) for word in words]
    _run_with_own_step_ids(call, call.with_real_id(words))


def _run_with_own_step_ids(call: WrappedCall, words: list[str]) -> NoReturn:
    """Run a command that lists steps. If the caller has named the own id, the steps' ids begin with that."""
    if not call.names_job:
        call.exec_real(words)
    in_step_id = re.compile(rf"(?<![\w.:-]){call.ids.allocation}(?=\.(\d+|batch|extern|interactive)\b)")
    call.rewrite_lines(words, lambda line: in_step_id.sub(call.ids.own, line, count=1))


# scontrol


def scontrol(call: WrappedCall) -> NoReturn:
    # The values of options are blanked out, so that the first word that is no option is the verb.
    words = with_values(call.words, ("-M", "--clusters", "--cluster", "-u", "--uid"), lambda _: "-")
    positional = [word.lower() for word in words if not word.startswith("-")]
    # scontrol takes abbreviations, of the verb and of its operands.
    verb = positional[0] if positional else ""
    operands = positional[1:]
    names_allocation = any(map(job_ids.pattern(call.ids.allocation).search, operands))
    if verb.startswith("req") and (call.names_job or names_allocation):
        call.refuse("the allocation is shared, so it is not requeued. Exit, and the job is run again.")
    if "show".startswith(verb) and operands and operands[0].startswith("j"):
        _show_job(call)
    if call.names_job and not call.share.is_solo and _affects_neighbours(call, verb, operands):
        call.refuse("that would change an allocation that other jobs share. Give the rule the resource gpu_pack=0.")
    call.exec_real(call.with_real_id(call.words))


def _affects_neighbours(call: WrappedCall, verb: str, operands: list[str]) -> bool:
    if not "update".startswith(verb):
        return verb.startswith(("su", "k"))  # The verbs suspend and kill.
    job_or_step = re.compile(rf"(job(id)?=|step(id)?=)?{call.ids.own}(\.\w+)?")
    if not any(map(job_or_step.fullmatch, operands)):
        return False
    named_fields = [word.partition("=")[0] for word in operands if "=" in word]
    return any(field not in _HARMLESS_FIELDS for field in named_fields)


def _show_job(call: WrappedCall) -> NoReturn:
    """Answer `scontrol show job`, which may list other jobs too."""
    if call.asks_about_allocation:
        call.exec_real(call.words)
    _answer_if_structured(call)
    code, output = call.output(_real_arguments(call))
    for record in re.split(r"(?m)^(?=JobId=)", output):
        is_allocation = record.startswith(f"JobId={call.ids.allocation} ")
        print(_rewrite_job_record(call, record) if is_allocation else record, end="")
    sys.exit(code)


def _rewrite_job_record(call: WrappedCall, record: str) -> str:
    shown = text.fields(record)
    seconds_left = _parse_duration(shown.get("TimeLimit", ""))
    elapsed = _parse_duration(shown.get("RunTime", ""))
    if math.isfinite(elapsed):
        seconds_left -= elapsed
    own = _own_values(call, seconds_left, pad_hours=True)

    def rewrite(field: re.Match[str]) -> str:
        name, value = field.groups()
        # Each value is used only once, since free text at the end may look like a field.
        return f"{name}={own.pop(name.lower(), value)}"

    return re.sub(r"(?<!\S)(\w+)=(\S*)", rewrite, record)


# scancel and sbcast


def scancel(call: WrappedCall) -> NoReturn:
    """Have the agent end or signal this job alone. Any other job that is named goes to the real scancel."""
    options, rest = _parse_scancel_options(call.words)
    # An argument that begins with a digit is an id, or a list of ids.
    id_arguments = [word for word in rest if word[:1].isdigit()]
    targets = [target for word in id_arguments for target in word.split(",")]
    other_targets = [target for target in targets if not _is_whole_job(call, target)]

    # A job with one task has no SLURM_STEP_ID, and a task of a job with several has.
    current_step = f"{call.ids.own}.{os.environ.get('SLURM_STEP_ID', call.ids.step.partition('.')[2])}"
    steps = [target for target in other_targets if target.startswith(f"{call.ids.own}.")]
    if any(step != current_step for step in steps) and not call.share.is_solo:
        call.refuse("steps are numbered for the whole allocation. Signal the step's srun, or set gpu_pack=0.")
    if other_targets == targets:
        call.exec_real(call.with_real_id(call.words))

    code = 0
    if other_targets:
        filters = [word for word in call.words if word not in id_arguments]
        code, _ = call.output([*filters, *call.with_real_id(other_targets)])
    # This job is running, so a filter for another state leaves it alone.
    if options.state and options.state.upper() not in ("R", "RUNNING"):
        sys.exit(code)
    call.cancel_job(options.signal)


def _parse_scancel_options(words: list[str]) -> tuple[argparse.Namespace, list[str]]:
    """Return scancel's options, and the words that are left."""
    parser = argparse.ArgumentParser("scancel", add_help=False)
    for name in ("-b", "-f", "-H", "-i", "-Q", "-v"):
        parser.add_argument(name, action="store_true")
    for names in ("-s --signal", "-t --state", "-A", "-M", "-n", "-p", "-q", "-R", "-u", "-w"):
        parser.add_argument(*names.split())
    return parser.parse_known_args(words)


def _is_whole_job(call: WrappedCall, target: str) -> bool:
    """Return whether an id such as `ID`, `ID_INDEX` or `ID.STEP` means all of this job."""
    job, _, step = target.partition(".")
    if job.partition("_")[0] != call.ids.own:
        return False
    # A job with one task has no step but its worker's, which may serve neighbours too. So any step means the job.
    return not step.isdigit() or bool(call.ids.step)


def sbcast(call: WrappedCall) -> NoReturn:
    """Run sbcast with the real id in its option alone, since a path may hold the own id."""
    call.exec_real(with_values(call.words, ("-j", "--jobid"), lambda job_id: call.with_real_id([job_id])[0]))


# JSON and YAML


def _answer_if_structured(call: WrappedCall) -> None:
    """Answer and exit if the caller asks for JSON or YAML. JSON serves for both, since it is valid YAML."""
    if not any(word.startswith(("--json", "--yaml")) for word in call.words):
        return
    code, output = call.output(re.sub("^--yaml", "--json", word) for word in _real_arguments(call))
    if not code:
        answer = json.loads(output)
        for job in answer.get("jobs", ()):
            if str(job.get("job_id")) == call.ids.allocation:
                _rewrite_json_job(call, job)
        output = json.dumps(answer, indent=2) + "\n"
    print(output, end="")
    sys.exit(code)


def _rewrite_json_job(call: WrappedCall, job: dict[str, Any]) -> None:
    share = call.share
    job["job_id"] = int(call.ids.own)
    job["nodes"] = ",".join(share.layout.nodes)
    if "time" in job:
        # sacct has the times in an object of their own.
        times = job["time"]
        start_key = "start"
        limit_key = "limit"
    else:
        times = job
        start_key = "start_time"
        limit_key = "time_limit"
    ends_at = min(share.ends_at, _json_number(job.get("end_time")) or math.inf)
    _set_json_number(times, start_key, share.started_at)
    if math.isfinite(ends_at):
        _set_json_number(times, limit_key, (ends_at - share.started_at) // 60)
        _set_json_number(job, "end_time", ends_at)


def _json_number(value: Any) -> Any:
    """Return a number of Slurm's JSON. From 23.02 on, one that may be unset or infinite is an object."""
    return value.get("number") if isinstance(value, dict) else value


def _set_json_number(fields: dict[str, Any], name: str, number: float) -> None:
    """Replace a number in the notation that it has. A field that is missing stays so."""
    if isinstance(fields.get(name), dict):
        fields[name] = {"set": True, "infinite": False, "number": int(number)}
    elif name in fields:
        fields[name] = int(number)


# Times


def _parse_duration(shown: str) -> float:
    """Return the seconds of a duration. A word such as UNLIMITED or INVALID sets no bound."""
    return units.clock_seconds(shown) if re.fullmatch(r"[\d:-]+", shown) else math.inf


def _format_duration(seconds: float, pad_hours: bool) -> str:
    """Write a duration as squeue does (5:07), or with `pad_hours` as sacct and scontrol do (00:05:07)."""
    minutes, second = divmod(max(int(seconds), 0), 60)
    hours, minute = divmod(minutes, 60)
    days, hour = divmod(hours, 24)
    if days:
        return f"{days}-{hour:02}:{minute:02}:{second:02}"
    if pad_hours:
        return f"{hour:02}:{minute:02}:{second:02}"
    if hour:
        return f"{hour}:{minute:02}:{second:02}"
    return f"{minute}:{second:02}"


def _format_time(unix_time: float) -> str:
    """Write a time as Slurm does by default, or in the strftime format that SLURM_TIME_FORMAT gives."""
    time_format = os.environ.get("SLURM_TIME_FORMAT", "")
    if "%" not in time_format:
        time_format = "%Y-%m-%dT%H:%M:%S"
    return time.strftime(time_format, time.localtime(unix_time))
