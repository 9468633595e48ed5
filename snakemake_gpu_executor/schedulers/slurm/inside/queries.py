"""`squeue`, `sacct`, `sstat` and `scontrol show job`: the real answer, with the job in place of its allocation."""

import argparse
import json
import math
import os
import re
import sys
import time
from typing import Any, NoReturn

from snakemake_gpu_executor.model import units
from snakemake_gpu_executor.schedulers import job_ids
from snakemake_gpu_executor.schedulers.slurm import text
from snakemake_gpu_executor.schedulers.slurm.inside.options import without_switch
from snakemake_gpu_executor.schedulers.wrapped import Call

SEPARATOR = "\x1f"  # which we put around each of squeue's cells
_DEFAULT_FORMAT = "%.18i %.9P %.8j %.8u %.2t %.10M %.6D %R"
_LONG_FORMAT = "%.18i %.9P %.8j %.8u %.8T %.10M %.9l %.6D %R"
_START_FORMAT = "%.18i %.9P %.8j %.8u %.2t %.19S %.6D %20Y %R"
_ALL_FIELDS = "|".join(f"%{letter}" for letter in "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ")
# Each of the job's facts, by the letters of squeue's --format and the names that --Format, sacct and scontrol use.
_NAMES = {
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


def facts(call: Call, allocation_left: float, pads_hours: bool) -> dict[str, str]:
    """What to show in place of the allocation's values, by the name of each field."""
    share, layout, now = call.share, call.share.layout, time.time()
    ends_at = min(share.ends_at, now + allocation_left)
    tasks = sum(part.tasks for part in layout.parts)
    values: dict[str, object] = {
        "id": call.ids.own,
        "used": _clock(now - share.started_at, pads_hours),
        "used_seconds": int(now - share.started_at),
        "start": _moment(share.started_at),
        "nodes": ",".join(layout.nodes),
        "node_count": len(layout.nodes),
        "first_node": layout.nodes[0],
        "cpus": tasks * layout.cpus_per_task,
        "tasks": tasks,
    }
    if math.isfinite(ends_at):
        values["left"] = _clock(ends_at - now, pads_hours)
        values["limit"] = _clock(ends_at - share.started_at, pads_hours)
        values["limit_minutes"] = int(ends_at - share.started_at) // 60
        values["end"] = _moment(ends_at)
    return {name: str(value) for fact, value in values.items() for name in _NAMES[fact].split()}


def squeue(call: Call) -> NoReturn:
    options = _squeue_options(call.words)
    if call.asks_about_allocation or options.steps is not False:
        _with_id_alone(call, call.with_real_id(call.words))
    _answer_if_structured(call)
    if options.Format and not options.format:
        fields, marked = _marked_long_format(options.Format)
    else:
        default = _LONG_FORMAT if options.long else _START_FORMAT if options.start else _DEFAULT_FORMAT
        fields, marked = _marked_format(options.format or default)

    def rewrite(line: str) -> str:
        if SEPARATOR not in line:
            return line
        job_id, left, *pieces = line.split(SEPARATOR)  # Text and cells take turns in these.
        if job_id == call.ids.allocation:
            own = facts(call, _seconds(left), pads_hours=False)
            for index, (name, width) in enumerate(fields):
                if name in own:
                    pieces[2 * index + 1] = own[name].rjust(width) if width > 0 else own[name].ljust(-width)
        return "".join(pieces)

    if options.long and not options.noheader:  # Slurm refuses that switch beside a format, so its line is printed here.
        print(time.strftime("%a %b %d %H:%M:%S %Y"))
    call.rewrite_lines([*without_switch(_with_real_jobs(call), "-l", "--long", "ahrvP"), marked], rewrite)


def sacct(call: Call) -> NoReturn:
    """The job's row is its allocation's, with the job's values. The rows of steps stay as they are."""
    if not call.names_job:
        call.become(call.words)
    _answer_if_structured(call)
    # The header says which column is which, so it is asked for in any case.
    words = without_switch(call.words, "-n", "--noheader", "abBcDlLpPTvX")
    code, output = call.output(call.with_real_id(words))
    lines = output.splitlines()
    header = lines[: 2 if lines[1:2] and re.fullmatch("[- ]+", lines[1]) else 1]
    if header and words == call.words:
        print(*header, sep="\n")
    own = facts(call, math.inf, pads_hours=True)
    for index, row in enumerate(lines[len(header) :]):
        print(_sacct_row(call, header, row, own, is_first=index == 0))
    sys.exit(code)


def sstat(call: Call) -> NoReturn:
    """A job with one task is one step, which stands for its batch script too."""
    words = call.words
    if step := call.ids.step:
        words = [re.sub(rf"(?<!\d){call.ids.own}(\.batch)?(?![\d.])", step, word) for word in words]
    _with_id_alone(call, call.with_real_id(words))


def show_job(call: Call) -> NoReturn:
    if call.asks_about_allocation:
        call.become(call.words)
    _answer_if_structured(call)
    code, output = call.output(_with_real_jobs(call))
    records = re.split(r"(?m)^(?=JobId=)", output)
    ours = f"JobId={call.ids.allocation} "
    print("".join(_own_record(call, record) if record.startswith(ours) else record for record in records), end="")
    sys.exit(code)


def _with_real_jobs(call: Call) -> list[str]:
    """The arguments with the real id. Inside an array job, scripts add the index to the job's own."""
    return call.with_real_id(re.sub(rf"(?<={call.ids.own})_\d+", "", word) for word in call.words)


def _with_id_alone(call: Call, words: list[str]) -> NoReturn:
    """For a list of steps, whose ids begin with the allocation's."""
    if not call.names_job:
        call.become(words)
    of_step = re.compile(rf"(?<![\w.:-]){call.ids.allocation}(?=\.(\d+|batch|extern|interactive)\b)")
    call.rewrite_lines(words, lambda line: of_step.sub(call.ids.own, line, count=1))


def _own_record(call: Call, record: str) -> str:
    shown = text.fields(record)
    used = _seconds(shown.get("RunTime", ""))
    own = facts(call, _seconds(shown.get("TimeLimit", "")) - (0 if math.isinf(used) else used), pads_hours=True)
    # Each is taken out once it is used, since free text at the end may look like a field.
    return re.sub(r"(?<!\S)(\w+)=(\S*)", lambda field: f"{field[1]}={own.pop(field[1].lower(), field[2])}", record)


def _squeue_options(words: list[str]) -> argparse.Namespace:
    """All short options are declared, since they may be run together, as in `-ho %L`."""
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
        options.format, options.Format = os.environ.get("SQUEUE_FORMAT"), os.environ.get("SQUEUE_FORMAT2")
    return options


def _marked_format(given: str) -> tuple[list[tuple[str, int]], str]:
    """Each field's name and width, which is negative for the left side, and the option that marks the cells."""
    given = _ALL_FIELDS if given.lower() == "%all" else given
    field = re.compile(r"%(\.?)(\d*)([A-Za-z])")
    fields = [(f"%{letter}", int(size or 0) * (1 if dot else -1)) for dot, size, letter in field.findall(given)]
    marked = field.sub(rf"{SEPARATOR}\g<0>{SEPARATOR}", given)
    return fields, f"--format=%A{SEPARATOR}%L{SEPARATOR}{marked}"


def _marked_long_format(given: str) -> tuple[list[tuple[str, int]], str]:
    """The same for --Format, whose fields are written as NAME[:[.][WIDTH][SUFFIX]]."""
    fields, marked = [], [f"JobID:0{SEPARATOR}", f"TimeLeft:0{SEPARATOR}{SEPARATOR}"]
    for entry in filter(None, given.split(",")):
        name, colon, rest = entry.partition(":")
        dot, size, suffix = re.findall(r"^(\.?)(\d*)(.*)", rest if colon else "20", re.DOTALL)[0]
        fields.append((name.lower(), int(size or 0) * (1 if dot else -1)))
        marked.append(f"{name}:{dot}{size or 0}{SEPARATOR}{suffix}{SEPARATOR}")
    return fields, f"--Format={','.join(marked)}"


def _sacct_row(call: Call, header: list[str], row: str, own: dict[str, str], is_first: bool) -> str:
    if len(header) == 2:  # Dashes under the names give each column's width.
        delimiter, spans = " ", [dashes.span() for dashes in re.finditer("-+", header[1])]
        names, cells = ([line[start:end] for start, end in spans] for line in (header[0], row))
    else:
        delimiter = next(iter(re.findall(r"\W+", header[0])), "|")
        names, cells = header[0].split(delimiter), row.split(delimiter)
    by_name = {name.strip().lower(): cell.strip() for name, cell in zip(names, cells, strict=False)}
    is_job = by_name["jobid"] == call.ids.allocation if "jobid" in by_name else is_first
    if not is_job:
        own = {}
    changed = []
    for name, cell in zip(names, cells, strict=False):
        key = name.strip().lower()
        value = own.get(key, cell.strip())
        if key.startswith("jobid") and value.startswith(f"{call.ids.allocation}."):
            value = job_ids.pattern(call.ids.allocation).sub(call.ids.own, value, count=1)
        pad = str.ljust if name.endswith(" ") else str.rjust
        changed.append(cell if value == cell.strip() else pad(value, len(cell) if len(header) == 2 else 0))
    return delimiter.join([*changed, *cells[len(names) :]]) + (" " if len(header) == 2 else "")


def _answer_if_structured(call: Call) -> None:
    """Answers and exits, if the caller asks for JSON or YAML. JSON serves for both, since it is valid YAML."""
    if not any(word.startswith(("--json", "--yaml")) for word in call.words):
        return
    code, output = call.output(re.sub("^--yaml", "--json", word) for word in _with_real_jobs(call))
    if not code:
        answer = json.loads(output)
        for job in answer.get("jobs", ()):
            if str(job.get("job_id")) == call.ids.allocation:
                _make_own(call, job)
        output = json.dumps(answer, indent=2) + "\n"
    print(output, end="")
    sys.exit(code)


def _make_own(call: Call, job: dict[str, Any]) -> None:
    share = call.share
    job.update(job_id=int(call.ids.own), nodes=",".join(share.layout.nodes))
    # sacct has the times in an object of their own.
    times = job.get("time", job)
    start, limit = ("start", "limit") if "time" in job else ("start_time", "time_limit")
    ends_at = min(share.ends_at, _number(job.get("end_time")) or math.inf)
    _set_number(times, start, share.started_at)
    if math.isfinite(ends_at):
        _set_number(times, limit, (ends_at - share.started_at) // 60)
        _set_number(job, "end_time", ends_at)


def _number(value: Any) -> Any:
    """From 23.02 on, a number that may be unset or infinite is an object."""
    return value.get("number") if isinstance(value, dict) else value


def _set_number(fields: dict[str, Any], name: str, number: float) -> None:
    if isinstance(fields.get(name), dict):
        fields[name] = {"set": True, "infinite": False, "number": int(number)}
    elif name in fields:
        fields[name] = int(number)


def _seconds(shown: str) -> float:
    """A word such as UNLIMITED or INVALID sets no bound."""
    return units.clock_seconds(shown) if re.fullmatch(r"[\d:-]+", shown) else math.inf


def _clock(seconds: float, pads_hours: bool) -> str:
    minutes, second = divmod(max(int(seconds), 0), 60)
    hours, minute = divmod(minutes, 60)
    days, hour = divmod(hours, 24)
    if days:
        return f"{days}-{hour:02}:{minute:02}:{second:02}"
    if pads_hours:
        return f"{hour:02}:{minute:02}:{second:02}"
    return f"{hour}:{minute:02}:{second:02}" if hour else f"{minute}:{second:02}"


def _moment(unix_time: float) -> str:
    chosen = os.environ.get("SLURM_TIME_FORMAT", "")
    return time.strftime(chosen if "%" in chosen else "%Y-%m-%dT%H:%M:%S", time.localtime(unix_time))
