"""LSF's commands as a job finds them on its PATH. They take the job's own id, and answer for that job alone."""

import itertools
import json
import math
import os
import re
import sys
import time
from collections.abc import Sequence
from typing import NoReturn

from snakemake_gpu_executor.schedulers import job_ids
from snakemake_gpu_executor.schedulers.wrapped import TASK_STARTER, Call, TaskEnvironment, TaskOrder, Wrappers

_BLAUNCH_SWITCHES = ("-n", "-no-shell", "-use-login-shell")


def bsub(call: Call) -> NoReturn:
    call.become(call.words, call.plain_environment())


def bkill(call: Call) -> NoReturn:
    others = [word for word in call.words if word != call.ids.own]
    if others == call.words:
        call.become(call.words)
    values = {option: value for option, value in itertools.pairwise(others) if option in ("-s", "-C")}
    if any(word[:1].isdigit() and word not in values.values() for word in others):
        print(call.output(others)[1], end="")
    print(f"Job <{call.ids.own}> is being {'signaled' if '-s' in values else 'terminated'}", flush=True)
    call.cancel_job(values.get("-s"))


def blaunch(call: Call) -> NoReturn:
    """LSF needs the real id, so each task starts in a program of ours that gives it the job's own."""
    words, switches, hosts = list(call.words), [], []
    while words and words[0] in (*_BLAUNCH_SWITCHES, "-u", "-z"):
        if words[0] in _BLAUNCH_SWITCHES:
            switches.append(words.pop(0))
        else:
            hosts, words = words[:2], words[2:]
    if not words or words[0].startswith("-"):
        call.become(call.words)
    layout = call.share.layout
    if not hosts and words[0].partition(".")[0] in (node.partition(".")[0] for node in layout.nodes):
        hosts = [words.pop(0)]
    # With no host, LSF would start a task for each slot of the whole allocation.
    slots = [part.node for part in layout.parts for _ in range(part.tasks * layout.cpus_per_task)]
    shell = ["bash", "-lc"] if "-use-login-shell" in switches else ["sh", "-c"]
    command = words if "-no-shell" in switches else [*shell, " ".join(words)]
    options = [*(switch for switch in switches if switch == "-n"), "-no-shell", *(hosts or ["-z", " ".join(slots)])]
    call.become([*options, str(call.folder.wrappers / TASK_STARTER), *command], call.task_environment())


def start_task(order: TaskOrder, command: Sequence[str], environment_on: TaskEnvironment) -> NoReturn:
    """LSF sets no variable with the host's name, and may know the host with or without its domain."""
    host = os.uname().nodename.partition(".")[0]
    node = next((node for node in order.share.layout.nodes if node.partition(".")[0] == host), host)
    os.execvpe(command[0], list(command), environment_on(node))


def bjobs(call: Call) -> NoReturn:
    if call.asks_about_allocation:
        call.become(call.words)
    if "-o" not in call.words[:-1]:
        _print_listing(call, call.with_real_id(call.words))
    words = call.with_real_id(word for word in call.words if word not in ("-json", "-noheader"))
    at = words.index("-o") + 1
    listed, _, delimiter = words[at].partition("delimiter=")
    columns = listed.split()
    names = [column.partition(":")[0].lower() for column in columns]
    # JSON says which value is which. The job's id and the allocation's time are needed in any case.
    asked = " ".join(dict.fromkeys([*names, "jobid", "time_left"]))
    code, output = call.output([*words[:at], asked, "-json", *words[at + 1 :]])
    if "{" not in output:
        print(output, end="")
        sys.exit(code)
    answer, _ = json.JSONDecoder().raw_decode(output, output.index("{"))
    answer["RECORDS"] = [_own_record(call, record, len(dict.fromkeys(names))) for record in answer["RECORDS"]]
    if "-json" in call.words:
        print(json.dumps(answer, indent=2))
    else:
        _print_table(answer["RECORDS"], columns, delimiter.strip()[1:-1] or " ", "-noheader" not in call.words)
    sys.exit(code)


def _own_record(call: Call, record: dict[str, str], columns: int) -> dict[str, str]:
    """The record with the job's values, if it is the allocation's, and without the columns that we added."""
    if "ERROR" in record:
        return record
    if record["JOBID"] == call.ids.allocation:
        left = re.match(r"(\d+):(\d+)", record["TIME_LEFT"])
        own = _facts(call, 3600 * int(left[1]) + 60 * int(left[2]) if left else math.inf)
        record = {name: own.get(name, value) for name, value in record.items()}
    return dict(list(record.items())[:columns])


def _facts(call: Call, allocation_left: float) -> dict[str, str]:
    share, layout, now = call.share, call.share.layout, time.time()
    slots = {part.node: part.tasks * layout.cpus_per_task for part in layout.parts}
    facts = {
        "JOBID": call.ids.own,
        "RUN_TIME": f"{int(now - share.started_at)} second(s)",
        "START_TIME": time.strftime("%b %e %H:%M", time.localtime(share.started_at)),
        "FIRST_HOST": layout.nodes[0],
        "EXEC_HOST": ":".join(f"{count}*{host}" if count > 1 else host for host, count in slots.items()),
        "NEXEC_HOST": str(len(slots)),
        **dict.fromkeys(("SLOTS", "NALLOC_SLOT"), str(sum(slots.values()))),
    }
    if math.isfinite(ends_at := min(share.ends_at, now + allocation_left)):
        hours, minutes = divmod(max(int(ends_at - now), 0) // 60, 60)
        facts["TIME_LEFT"] = f"{hours}:{minutes} L"
        facts["FINISH_TIME"] = time.strftime("%b %e %H:%M L", time.localtime(ends_at))
        facts["RUNTIMELIMIT"] = f"{(ends_at - share.started_at) // 6 / 10:.1f}"
    return facts


def _print_table(records: list[dict[str, str]], columns: list[str], delimiter: str, has_header: bool) -> None:
    """Columns are written as NAME[:[-]WIDTH], where the dash is for the right side."""
    rows = [[value or "-" for value in record.values()] for record in records if "ERROR" not in record]
    header = [column.partition(":")[0].upper() for column in columns]
    widths = [int(next(iter(re.findall(r":(-?\d+)", column)), 0)) for column in columns]
    for row in [header, *rows] if has_header and rows else rows:
        pairs = zip(row, widths, strict=False)
        print(delimiter.join(cell.rjust(-width) if width < 0 else cell.ljust(width) for cell, width in pairs))
    for record in (record for record in records if "ERROR" in record):
        print(record["ERROR"], file=sys.stderr)


def _print_listing(call: Call, words: list[str]) -> NoReturn:
    """For the default table, and the text of -l. The id begins a job's part of either."""
    code, output = call.output(words)
    real, own = call.ids.allocation, _facts(call, math.inf)
    parts = re.split(r"(?m)^(?=Job <\d+>|\d+ )", output)
    for index, part in enumerate(parts):
        if part.startswith((f"Job <{real}>", f"{real} ")):
            part = job_ids.pattern(real).sub(call.ids.own, part, count=1)
            if "RUNTIMELIMIT" in own:
                part = re.sub(r"(?<=RUNLIMIT)(\s+)[\d.]+(?= min)", rf"\g<1>{own['RUNTIMELIMIT']}", part)
                if "-WL" in words:
                    part = re.sub(r"(?<= )\d+:\d+ L\b", own["TIME_LEFT"], part)
                elif "-WF" in words:
                    part = re.sub(r"(?<= )\w{3} +\d+ \d+:\d+ L\b", own["FINISH_TIME"], part)
            parts[index] = part
    print("".join(parts), end="")
    sys.exit(code)


WRAPPERS = Wrappers({"bsub": bsub, "bkill": bkill, "blaunch": blaunch, "bjobs": bjobs}, start_task)
