"""The user's accounts, QOS and limits, from sacctmgr. Where that may not be asked, nothing is known."""

import functools
import getpass
import math
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

from snakemake_gpu_executor.model import units
from snakemake_gpu_executor.model.limits import Amounts, Limits, each
from snakemake_gpu_executor.schedulers.slurm import text

Row = dict[str, str]
QOS_FIELDS = (
    "Name", "MaxSubmitJobsPerUser", "MaxJobsPerUser", "MaxTRESPerUser", "MaxTRESPerJob", "MaxWall", "GrpTRES", "Flags",
    "MaxTRESPerNode", "MaxTRESMins", "MaxTRESPerAccount", "MaxJobsPerAccount", "MaxSubmitJobsPerAccount",
    "MinTRESPerJob", "GrpJobs", "GrpSubmitJobs", "GrpTRESMins", "GrpTRESRunMins",
)  # fmt: skip
ASSOCIATION_FIELDS = (
    "Account", "User", "Partition", "ParentName", "QOS", "DefaultQOS", "MaxSubmitJobs", "MaxJobs", "MaxTRESPerJob",
    "MaxTRESPerNode", "MaxTRESMins", "MaxWall", "GrpTRES", "GrpJobs", "GrpSubmitJobs", "GrpTRESMins", "GrpTRESRunMins",
)  # fmt: skip
# An association's limit on jobs gives way to the QOS's of this name.
_AS_IN_A_QOS = {"MaxJobs": "MaxJobsPerUser", "MaxSubmitJobs": "MaxSubmitJobsPerUser"}


def rows(listing: str, fields: Sequence[str]) -> list[Row]:
    names = [_AS_IN_A_QOS.get(name, name) for name in fields]
    return [dict(zip(names, line.split("|"), strict=False)) for line in listing.splitlines() if "|" in line]


@dataclass(frozen=True)
class Standing:
    """Whose limits hold for a job."""

    qos: Sequence[Row] = ()  # the first that sets a limit counts
    associations: Sequence[Row] = ()  # the user's, then its account's and so on up

    def has_flag(self, flag: str) -> bool:
        return any(flag in row.get("Flags", "").split(",") for row in self.qos)

    def setting(self, read: Callable[[Row], float | None], is_for_group: bool) -> Iterator[tuple[Row, float]]:
        """A group's limit holds on every level of accounts. Any other is inherited, and listed for the user."""
        for row in self.qos:
            if (value := read(row)) is not None:
                yield row, value
                return
        for row in self.associations if is_for_group else self.associations[:1]:
            if (value := read(row)) is not None:
                yield row, value


class Accounting:
    def __init__(self, ask: Callable[..., str], cluster: str) -> None:
        self._ask, self._cluster, self._user = functools.cache(ask), cluster, getpass.getuser()

    def _show(self, what: str, fields: Sequence[str], *conditions: str) -> list[Row]:
        where = ["where", *conditions] if conditions else []
        return rows(self._ask("sacctmgr", "-nP", "show", what, *where, f"format={','.join(fields)}"), fields)

    def _associations(self, *conditions: str) -> list[Row]:
        return self._show("assoc", ASSOCIATION_FIELDS, f"cluster={self._cluster}", *conditions)

    @functools.cached_property
    def own(self) -> list[Row]:
        return [row for row in self._associations(f"user={self._user}") if row.get("User") == self._user]

    def default_account(self) -> str | None:
        if len(accounts := {row["Account"] for row in self.own}) < 2:
            return min(accounts, default=None)
        found = self._show("user", ("User", "DefaultAccount"), f"name={self._user}", f"cluster={self._cluster}")
        return next((row["DefaultAccount"] for row in found if row["DefaultAccount"] in accounts), None)

    def lineage(self, account: str | None) -> list[Row]:
        """The account's own row, its parent's and so on."""
        found: list[Row] = []
        while self.own and account and all(row["Account"] != account for row in found):
            matches = [row for row in self._associations(f"account={account}", "user=") if not row.get("User")]
            found.append(matches[0] if matches else {"Account": account})
            account = found[-1].get("ParentName")
        return found

    def association(self, account: str | None, partition: str | None) -> Row | None:
        matches = [row for row in self.own if row["Account"] == account and row["Partition"] in ("", partition)]
        return max(matches, key=lambda row: row["Partition"], default=None)

    def default_qos(self, account: str | None, partition: str | None) -> str | None:
        if not (row := self.association(account, partition)):
            return None
        return row["DefaultQOS"] or (row["QOS"] if row["QOS"] and "," not in row["QOS"] else "normal")

    def qos(self, name: str | None) -> list[Row]:
        """Limits that are percentages of the cluster are left to be inferred."""
        found = (row for row in self._show("qos", QOS_FIELDS) if row["Name"] == name) if name else ()
        return [row for row in found if "Relative" not in row.get("Flags", "")]

    def standing(self, account: str | None, qos: str | None, partition: str | None, its_qos: str | None) -> Standing:
        own, partitions = self.qos(qos), self.qos(its_qos)
        order = own + partitions if Standing(own).has_flag("OverPartQOS") else partitions + own
        association = self.association(account, partition)
        return Standing(order, [association, *self.lineage(account)] if association else ())

    def limits(self, standing: Standing, models: Collection[str], node_gpus: int) -> Limits:
        """`models` are those of the GPUs that a job may get."""

        def number(name: str, read: Callable[[str], float] = float) -> float:
            found = standing.setting(lambda row: read(row[name]) if row.get(name) else None, name.startswith("Grp"))
            return min((value for _, value in found), default=math.inf)

        def amount(name: str, resource: str) -> float:
            def read(row: Row) -> float | None:
                value = text.tres(row.get(name, "")).get(resource)
                return _count(value, resource) if value else None

            found = standing.setting(read, name.startswith("Grp"))
            is_spent = name == "GrpTRESMins"
            return min((max(n - (is_spent and self._used(row, resource)), 0) for row, n in found), default=math.inf)

        def amounts(*names: str, times: float = 1) -> Amounts:
            gpus = ["gres/gpu", *(f"gres/gpu:{model}" for model in models if len(models) == 1)]
            least = (min(amount(name, one) for name in names for one in alike) for alike in (gpus, ["cpu"], ["mem"]))
            return each(lambda value: value * times, list(least))

        at_once = ("MaxTRESPerUser", "MaxTRESPerAccount", "GrpTRES")
        on_nodes = min(amount(name, "node") for name in at_once) * (node_gpus or math.inf) or math.inf
        return Limits(
            seconds=number("MaxWall", units.clock_seconds),
            running_jobs=min(map(number, ("MaxJobsPerUser", "MaxJobsPerAccount", "GrpJobs"))),
            submitted_jobs=min(map(number, ("MaxSubmitJobsPerUser", "MaxSubmitJobsPerAccount", "GrpSubmitJobs"))),
            least=each(lambda value: 0 if math.isinf(value) else value, amounts("MinTRESPerJob")),
            job=amounts("MaxTRESPerJob", "MaxTRESPerNode"),
            user=each(min, amounts(*at_once), (on_nodes, math.inf, math.inf)),
            job_time=amounts("MaxTRESMins", times=60),
            booked_time=amounts("GrpTRESRunMins", times=60),
            budget=amounts("GrpTRESMins", times=60),
        )

    def _used(self, row: Row, resource: str) -> float:
        """Of a budget. Only the controller knows that, since use may decay."""
        if "Name" in row:
            which, mark = ["flags=qos", f"qos={row['Name']}"], f"QOS={row['Name']}("
        else:
            user = row.get("User", "")
            which = ["flags=assoc", f"accounts={row['Account']}", f"users={self._user}"]
            mark = f"Account={row['Account']} UserName={user}{'(' if user else ' '}"
        lines = (line for line in self._ask("scontrol", "-o", "show", "assoc_mgr", *which).splitlines() if mark in line)
        counter = text.tres(text.fields(next(lines, "")).get("GrpTRESMins", "")).get(resource, "")
        return float(match[1]) if (match := re.search(r"\((\d+)\)", counter)) else 0


def _count(value: str, resource: str) -> float:
    return units.megabytes(value) if resource == "mem" else units.name_and_count(f"{resource}:{value}")[1]
