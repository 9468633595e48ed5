"""LSF's commands as a job finds them on its PATH.

Each takes the job's own id, and answers for that job alone. See
`schedulers.wrapped`. A wrapper imports this module for every call, so it stays light.
"""

import itertools
import json
import math
import os
import re
import sys
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple, NoReturn

from snakemake_gpu_executor.schedulers import job_ids
from snakemake_gpu_executor.schedulers.lsf import states
from snakemake_gpu_executor.schedulers.wrapped import TASK_STARTER, TaskEnvironment, TaskOrder, WrappedCall, Wrappers

# The options of blaunch that have no value.
_BLAUNCH_SWITCHES = ("-n", "-no-shell", "-use-login-shell")
# The options of blaunch that name hosts: in a file, or as a list.
_BLAUNCH_HOST_OPTIONS = ("-u", "-z")


def bsub(call: WrappedCall) -> NoReturn:
    """Submit with the environment that a plain job would pass on."""
    call.exec_real(call.words, call.plain_environment())


def bkill(call: WrappedCall) -> NoReturn:
    """End or signal this job alone, and leave any other ids to the real command."""
    if call.ids.own not in call.words:
        call.exec_real(call.words)
    others = [argument for argument in call.words if argument != call.ids.own]
    # The values of -s (a signal) and -C (a reason) may look like ids.
    values = {option: value for option, value in itertools.pairwise(others) if option in ("-s", "-C")}
    names_other_jobs = any(argument[:1].isdigit() and argument not in values.values() for argument in others)
    if names_other_jobs:
        _, output = call.output(others)
        print(output, end="")
    action = "signaled" if "-s" in values else "terminated"
    print(f"Job <{call.ids.own}> is being {action}", flush=True)
    call.cancel_job(values.get("-s"))


def blaunch(call: WrappedCall) -> NoReturn:
    """Start tasks on the job's slots.

    LSF needs the real id, so each task starts in `TASK_STARTER`, which gives it
    the job's own.
    """
    rest = list(call.words)
    switches = []
    hosts = []
    while rest:
        if rest[0] in _BLAUNCH_SWITCHES:
            switches.append(rest.pop(0))
        elif rest[0] in _BLAUNCH_HOST_OPTIONS:
            hosts = rest[:2]
            del rest[:2]
        else:
            break
    if not rest or rest[0].startswith("-"):
        # There is no command, or an option that only the real blaunch can judge.
        call.exec_real(call.words)

    if not hosts and _find_node(rest[0], call.share.layout.nodes) is not None:
        hosts = [rest.pop(0)]
    if not hosts:
        # With no host, LSF would start a task for each slot of the whole allocation.
        hosts = ["-z", " ".join(_host_of_each_slot(call))]

    # The shell that blaunch would have started must run inside the starter.
    if "-no-shell" in switches:
        command = rest
    elif "-use-login-shell" in switches:
        command = ["bash", "-lc", " ".join(rest)]
    else:
        command = ["sh", "-c", " ".join(rest)]
    options = [switch for switch in switches if switch == "-n"]
    starter = str(call.folder.wrappers / TASK_STARTER)
    call.exec_real([*options, "-no-shell", *hosts, starter, *command], call.task_environment())


def start_task(order: TaskOrder, command: Sequence[str], environment_on: TaskEnvironment) -> NoReturn:
    """Become a task that `blaunch` has started, with the job's own id and folders."""
    # LSF sets no variable with the host's name.
    host = _short_name(os.uname().nodename)
    node = _find_node(host, order.share.layout.nodes) or host
    os.execvpe(command[0], list(command), environment_on(node))


def _short_name(host: str) -> str:
    return host.partition(".")[0]


def _find_node(host: str, nodes: Sequence[str]) -> str | None:
    """Return the node that is this host, or None. LSF may know a host with or without its domain."""
    for node in nodes:
        if _short_name(node) == _short_name(host):
            return node
    return None


def _host_of_each_slot(call: WrappedCall) -> list[str]:
    layout = call.share.layout
    hosts = []
    for part in layout.parts:
        hosts += [part.node] * (part.tasks * layout.cpus_per_task)
    return hosts


class _BjobsColumn(NamedTuple):
    """One column of `bjobs -o`, which is written as NAME[:[-]WIDTH]."""

    name: str
    # Negative for a column that is aligned to the right, and 0 if none is given.
    width: int

    @classmethod
    def parse(cls, text: str) -> "_BjobsColumn":
        name, _, _ = text.partition(":")
        width = re.search(r":(-?\d+)", text)
        return cls(name.lower(), int(width[1]) if width else 0)

    def pad(self, cell: str) -> str:
        if self.width < 0:
            return cell.rjust(-self.width)
        return cell.ljust(self.width)


def bjobs(call: WrappedCall) -> NoReturn:
    """Show the allocation as if it were this job, unless the caller has named the allocation."""
    if call.asks_about_allocation:
        call.exec_real(call.words)
    if "-o" in call.words[:-1]:
        _print_chosen_columns(call)
    _print_listing(call)


def _print_chosen_columns(call: WrappedCall) -> NoReturn:
    """Answer a call such as `bjobs -o "jobid:8 stat delimiter='^'"`.

    The real command is asked for JSON, which says which value is which. The
    table is then printed here.
    """
    arguments = call.with_real_id(word for word in call.words if word not in ("-json", "-noheader"))
    format_index = arguments.index("-o") + 1
    if format_index == len(arguments):  # bjobs says itself that the format is missing.
        call.exec_real(call.with_real_id(call.words))
    listed, _, quoted_delimiter = arguments[format_index].partition("delimiter=")
    columns = [_BjobsColumn.parse(text) for text in listed.split()]
    names = [column.name for column in columns]

    # The job's id and the allocation's time are needed in any case.
    needed = " ".join(dict.fromkeys([*names, "jobid", "time_left"]))
    arguments[format_index : format_index + 1] = [needed, "-json"]
    code, output = call.output(arguments)
    if "{" not in output:
        print(output, end="")
        sys.exit(code)

    answer, _ = json.JSONDecoder().raw_decode(output, output.index("{"))
    column_count = len(set(names))
    answer["RECORDS"] = [_own_record(call, record, column_count) for record in answer["RECORDS"]]
    if "-json" in call.words:
        print(json.dumps(answer, indent=2))
    else:
        _print_table(
            answer["RECORDS"],
            columns,
            delimiter=quoted_delimiter.strip()[1:-1] or " ",
            has_header="-noheader" not in call.words,
        )
    sys.exit(code)


def _own_record(call: WrappedCall, record: dict[str, str], column_count: int) -> dict[str, str]:
    """Return the record with the job's values, if it is the allocation's, and without the columns that we added."""
    if "ERROR" in record:
        return record
    if record["JOBID"] == call.ids.allocation:
        own = _own_fields(call, allocation_left=states.seconds_left(record["TIME_LEFT"]))
        record = {name: own.get(name, value) for name, value in record.items()}
    return dict(itertools.islice(record.items(), column_count))


def _own_fields(call: WrappedCall, allocation_left: float) -> dict[str, str]:
    """Return the fields of bjobs in which the job differs from its allocation, written as LSF does."""
    share = call.share
    layout = share.layout
    now = time.time()
    slots = {part.node: part.tasks * layout.cpus_per_task for part in layout.parts}
    hosts = [f"{count}*{host}" if count > 1 else host for host, count in slots.items()]
    fields = {
        "JOBID": call.ids.own,
        "RUN_TIME": f"{int(now - share.started_at)} second(s)",
        "START_TIME": time.strftime("%b %e %H:%M", time.localtime(share.started_at)),
        "FIRST_HOST": layout.nodes[0],
        "EXEC_HOST": ":".join(hosts),
        "NEXEC_HOST": str(len(slots)),
        "SLOTS": str(sum(slots.values())),
        "NALLOC_SLOT": str(sum(slots.values())),
    }
    ends_at = min(share.ends_at, now + allocation_left)
    if math.isfinite(ends_at):
        seconds_left = max(int(ends_at - now), 0)
        hours, minutes = divmod(seconds_left // 60, 60)
        tenths_of_minutes = (ends_at - share.started_at) // 6
        # The L says that the time comes from a run limit.
        fields["TIME_LEFT"] = f"{hours}:{minutes} L"
        fields["FINISH_TIME"] = time.strftime("%b %e %H:%M L", time.localtime(ends_at))
        fields["RUNTIMELIMIT"] = f"{tenths_of_minutes / 10:.1f}"
    return fields


def _print_table(
    records: Sequence[Mapping[str, str]],
    columns: Sequence[_BjobsColumn],
    *,
    delimiter: str,
    has_header: bool,
) -> None:
    rows = []
    errors = []
    for record in records:
        if "ERROR" in record:
            errors.append(record["ERROR"])
        else:
            rows.append([value or "-" for value in record.values()])
    if has_header and rows:
        rows.insert(0, [column.name.upper() for column in columns])
    for row in rows:
        cells = [column.pad(cell) for column, cell in zip(columns, row, strict=False)]
        print(delimiter.join(cells))
    for error in errors:
        print(error, file=sys.stderr)


def _print_listing(call: WrappedCall) -> NoReturn:
    """Answer a call for the default table, or for the text of -l."""
    code, output = call.output(call.with_real_id(call.words))
    real_id = call.ids.allocation
    # In either layout, the id begins a job's entry.
    for entry in re.split(r"(?m)^(?=Job <\d+>|\d+ )", output):
        if entry.startswith((f"Job <{real_id}>", f"{real_id} ")):
            print(_own_entry(call, entry), end="")
        else:
            print(entry, end="")
    sys.exit(code)


def _own_entry(call: WrappedCall, entry: str) -> str:
    """Return the allocation's entry of a listing with the job's id and times."""
    entry = job_ids.pattern(call.ids.allocation).sub(call.ids.own, entry, count=1)
    own = _own_fields(call, allocation_left=math.inf)
    if "RUNTIMELIMIT" not in own:
        return entry
    entry = re.sub(r"(?<=RUNLIMIT)(\s+)[\d.]+(?= min)", rf"\g<1>{own['RUNTIMELIMIT']}", entry)
    # -WL adds a column with the time left, and -WF one with the time of the end.
    if "-WL" in call.words:
        return re.sub(r"(?<= )\d+:\d+ L\b", own["TIME_LEFT"], entry)
    if "-WF" in call.words:
        return re.sub(r"(?<= )\w{3} +\d+ \d+:\d+ L\b", own["FINISH_TIME"], entry)
    return entry


WRAPPERS = Wrappers(
    commands={"bsub": bsub, "bkill": bkill, "blaunch": blaunch, "bjobs": bjobs},
    start_task=start_task,
)
