"""The user's accounts, QOS and limits, from sacctmgr. Where sacctmgr may not be asked, all answers are empty.

Slurm looks for each limit in this order, and the first record that sets it counts:

1. The partition's QOS.
2. The job's QOS. With the flag OverPartQOS it comes before the partition's.
3. The user's association. A group limit (`Grp...`) also holds for each account above it, all at the same time.
"""

import functools
import getpass
import math
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from snakemake_gpu_executor.model import units
from snakemake_gpu_executor.model.limits import Amounts, Limits, Scope, ScopedLimits, each
from snakemake_gpu_executor.schedulers.slurm import text

# A QOS or an association, by the names of sacctmgr's fields. A limit that is not set is "".
SacctmgrRow = dict[str, str]

_QOS_FIELDS = (
    "Name", "MaxSubmitJobsPerUser", "MaxJobsPerUser", "MaxTRESPerUser", "MaxTRESPerJob", "MaxWall", "GrpTRES", "Flags",
    "MaxTRESPerNode", "MaxTRESMins", "MaxTRESPerAccount", "MaxJobsPerAccount", "MaxSubmitJobsPerAccount",
    "MinTRESPerJob", "GrpJobs", "GrpSubmitJobs", "GrpTRESMins", "GrpTRESRunMins", "UsageFactor", "LimitFactor",
    "Preempt", "PreemptMode",
)  # fmt: skip
_ASSOCIATION_FIELDS = (
    "Account", "User", "Partition", "ParentName", "QOS", "DefaultQOS", "MaxSubmitJobs", "MaxJobs", "MaxTRESPerJob",
    "MaxTRESPerNode", "MaxTRESMins", "MaxWall", "GrpTRES", "GrpJobs", "GrpSubmitJobs", "GrpTRESMins", "GrpTRESRunMins",
)  # fmt: skip
# An association's limits on jobs are overridden by the QOS limits of these names, so they are stored under them.
_NAMES_IN_QOS = {
    "MaxJobs": "MaxJobsPerUser",
    "MaxSubmitJobs": "MaxSubmitJobsPerUser",
}
# Slurm compares the names in these fields in any case, so they are kept in lower case. It does not so for partitions.
_CASELESS_FIELDS = ("Name", "Account", "User", "ParentName", "QOS", "DefaultQOS", "DefaultAccount", "Preempt")
# A QOS's LimitFactor multiplies these limits of an association.
_SCALED_FIELDS = ("GrpTRES", "MaxTRESPerJob")
# The names of the fields that hold limits begin with these.
_LIMIT_PREFIXES = ("Max", "Min", "Grp")
# These fields limit what all running jobs hold together.
_AT_ONCE_FIELDS = ("MaxTRESPerUser", "MaxTRESPerAccount", "GrpTRES")


def has_flag(qos_rows: Sequence[SacctmgrRow], flag: str) -> bool:
    """Return whether any of these QOS has the flag."""
    return any(flag in row.get("Flags", "").split(",") for row in qos_rows)


def _is_qos(row: SacctmgrRow) -> bool:
    return "Name" in row


def _with_lower_case_names(row: SacctmgrRow) -> SacctmgrRow:
    return {field: value.lower() if field in _CASELESS_FIELDS else value for field, value in row.items()}


class _Allowance(NamedTuple):
    """One of the counters that Slurm compares with limits. Jobs that are counted by it get the same scope and name."""

    scope: Scope
    name: str


@dataclass(frozen=True)
class SlurmLimitRecords:
    """The database's records whose limits hold for a job."""

    account: str | None = None
    qos: Sequence[SacctmgrRow] = ()  # In order of precedence.
    associations: Sequence[SacctmgrRow] = ()  # The user's, then its account's, and so on up.
    job_qos: Sequence[SacctmgrRow] = ()  # The job's own among `qos`, if it is known.

    @property
    def limit_factor(self) -> float:
        """The multiple of an association's limits that holds. The first QOS that has one counts."""
        factors = [float(row["LimitFactor"]) for row in self.qos if row.get("LimitFactor")]
        return factors[0] if factors and factors[0] > 0 else 1

    @property
    def usage_factor(self) -> float:
        """The minutes that are charged for each minute that the job runs."""
        return next((float(row["UsageFactor"]) for row in self.job_qos if row.get("UsageFactor")), 1)

    @property
    def start_factor(self) -> float:
        """The minutes that must be left for each minute that the job asks for, or it does not start."""
        return self.usage_factor if has_flag(self.job_qos, "UsageFactorSafe") else 1

    def values_in_force(self, field: str, resource: str | None = None) -> list[tuple[SacctmgrRow, str]]:
        """Return the values of a limit that hold after Slurm's precedence, each with its record.

        In a field that lists TRES, each `resource` is a limit of its own.
        """

        def values_in(rows: Sequence[SacctmgrRow]) -> list[tuple[SacctmgrRow, str]]:
            found = []
            for row in rows:
                value = row.get(field)
                if value and resource:
                    value = text.tres(value).get(resource)
                if value:
                    found.append((row, value))
            return found

        if in_qos := values_in(self.qos):
            return in_qos[:1]
        return values_in(self._associations_for(field))

    def _associations_for(self, field: str) -> Sequence[SacctmgrRow]:
        """Return the associations in which to look for that limit.

        A group limit holds on every level of accounts. Any other is inherited, and sacctmgr lists it for the user.
        """
        return self.associations if field.startswith("Grp") else self.associations[:1]

    def allowance(self, row: SacctmgrRow, field: str) -> _Allowance:
        """Return the allowance that this limit of this record belongs to."""
        if _is_qos(row):
            if field.endswith("PerAccount"):
                return _Allowance(Scope.ACCOUNT, f"{self.account or 'the default account'} under QOS {row['Name']}")
            # A QOS has the same counters whether it is the job's or the partition's.
            return _Allowance(Scope.QOS, row["Name"])
        if not row.get("User"):
            return _Allowance(Scope.ACCOUNT, row["Account"])
        # A user has an association in each account, and may have a separate one for a partition.
        name = f"{row['User']} in account {row['Account']}"
        if row["Partition"]:
            name += f" in partition {row['Partition']}"
        return _Allowance(Scope.USER, name)

    def allowances(self) -> list[_Allowance]:
        """Return the allowances that the job draws on and that have limits.

        One whose limits are all overridden is included: the job still uses up what is left for other partitions.
        """
        found = []
        for row in (*self.qos, *self.associations):
            for field, value in row.items():
                is_limit = bool(value) and field.startswith(_LIMIT_PREFIXES)
                if is_limit and (_is_qos(row) or row in self._associations_for(field)):
                    found.append(self.allowance(row, field))
        return list(dict.fromkeys(found))


class SlurmAccounting:
    """One cluster's accounting database, as far as it concerns this user."""

    def __init__(self, query: Callable[..., str], cluster: str) -> None:
        """`query(*argv)` returns a command's output, or "" if the command fails. Each command is run only once."""
        self._query = functools.cache(query)
        self._cluster = cluster
        self._user = getpass.getuser().lower()

    def _show(self, entity: str, fields: Sequence[str], *conditions: str) -> list[SacctmgrRow]:
        argv = ["sacctmgr", "-nP", "show", entity]
        if conditions:
            argv += ["where", *conditions]
        argv.append(f"format={','.join(fields)}")
        names = [_NAMES_IN_QOS.get(name, name) for name in fields]
        lines = self._query(*argv).splitlines()
        rows = (dict(zip(names, line.split("|"), strict=False)) for line in lines if "|" in line)
        return list(map(_with_lower_case_names, rows))

    def _associations(self, *conditions: str) -> list[SacctmgrRow]:
        return self._show("assoc", _ASSOCIATION_FIELDS, f"cluster={self._cluster}", *conditions)

    @functools.cached_property
    def user_associations(self) -> list[SacctmgrRow]:
        """The user's own associations. The list is empty if there is no database, or if it may not be asked."""
        return [row for row in self._associations(f"user={self._user}") if row.get("User") == self._user]

    def user_accounts(self) -> set[str]:
        return {row["Account"] for row in self.user_associations}

    def default_account(self) -> str | None:
        """Return the account of a job that names none, if it is known."""
        accounts = self.user_accounts()
        if len(accounts) < 2:
            return min(accounts, default=None)
        for row in self._show("user", ("User", "DefaultAccount"), f"name={self._user}", f"cluster={self._cluster}"):
            if row["DefaultAccount"] in accounts:
                return row["DefaultAccount"]
        return None

    def account_and_parents(self, account: str | None) -> list[SacctmgrRow]:
        """Return the account's own association, its parent's, and so on up."""
        if not self.user_associations:
            return []
        found: list[SacctmgrRow] = []
        while account and all(row["Account"] != account for row in found):
            matches = [row for row in self._associations(f"account={account}", "user=") if not row.get("User")]
            found.append(matches[0] if matches else {"Account": account})
            account = found[-1].get("ParentName")
        return found

    def association(self, account: str | None, partition: str | None) -> SacctmgrRow | None:
        """Return the user's association for a job. One for that partition comes before one for all partitions."""
        matches = [
            row for row in self.user_associations if row["Account"] == account and row["Partition"] in ("", partition)
        ]
        return max(matches, key=lambda row: row["Partition"], default=None)

    def default_qos(self, account: str | None, partition: str | None) -> str | None:
        """Return the QOS of a job that names none, if it is known."""
        association = self.association(account, partition)
        if not association:
            return None
        if association["DefaultQOS"]:
            return association["DefaultQOS"]
        allowed = association["QOS"]
        if allowed and "," not in allowed:
            return allowed
        return "normal"

    def qos(self, name: str | None) -> list[SacctmgrRow]:
        """Return the record of that QOS, in a list that is empty if the QOS cannot be read.

        A QOS with the flag Relative gives its limits as percentages of the cluster. They are left to be inferred.
        """
        if not name:
            return []
        rows = self._show("qos", _QOS_FIELDS)
        return [row for row in rows if row["Name"] == name.lower() and "Relative" not in row.get("Flags", "")]

    def allowed_qos(self, account: str | None, partition: str | None) -> list[str]:
        """Return the QOS that the user may name."""
        association = self.association(account, partition)
        return list(text.names(association["QOS"])) if association else []

    def is_preempted(self, name: str | None) -> bool | None:
        """Return whether any QOS may preempt the jobs of this one, or None if that cannot be read."""
        rows = self._show("qos", _QOS_FIELDS)
        if not rows or not name:
            return None
        may_preempt_itself = any("within" in row.get("PreemptMode", "").lower() for row in self.qos(name))
        return may_preempt_itself or any(name in text.names(row.get("Preempt")) for row in rows)

    def limit_records(
        self,
        account: str | None,
        job_qos: str | None,
        partition: str | None,
        partition_qos: str | None,
    ) -> SlurmLimitRecords:
        """Return the records whose limits hold for a job with that account and QOS in that partition."""
        of_job = self.qos(job_qos)
        of_partition = self.qos(partition_qos)
        qos = of_job + of_partition if has_flag(of_job, "OverPartQOS") else of_partition + of_job
        associations = []
        if association := self.association(account, partition):
            associations = [association, *self.account_and_parents(account)]
        return SlurmLimitRecords(account, qos, associations, of_job)

    def limits(self, records: SlurmLimitRecords, models: Collection[str], node_gpus: int) -> Limits:
        """Return the tightest limits in the records, with the part that each allowance contributes as `sources`.

        `models` are those of the GPUs that a job may get, and `node_gpus` is the most that one node has.
        """
        reader = _SlurmLimitReader(self, records, models, node_gpus)
        sources = []
        for allowance in records.allowances():
            own_limits = replace(reader, only=allowance).read()
            sources.append(ScopedLimits(allowance.scope, allowance.name, own_limits))
        return replace(reader.read(), sources=tuple(sources))

    def used_minutes(self, row: SacctmgrRow, resource: str) -> float:
        """Return how much of a record's budget (GrpTRESMins) is used. Only slurmctld knows, since use may decay."""
        if _is_qos(row):
            selection = ["flags=qos", f"qos={row['Name']}"]
            marker = f"QOS={row['Name']}("
        else:
            selection = ["flags=assoc", f"accounts={row['Account']}", f"users={self._user}"]
            # A user's name is followed by the uid in parentheses. An account's own line has an empty name.
            user = f"{row['User']}(" if row.get("User") else " "
            marker = f"Account={row['Account']} UserName={user}"
        lines = self._query("scontrol", "-o", "show", "assoc_mgr", *selection).splitlines()
        line = next((line for line in lines if marker.lower() in line.lower()), "")
        # Each counter is the limit, followed by the use in parentheses, as in gres/gpu=900(12).
        counters = text.tres(text.fields(line).get("GrpTRESMins", ""))
        used = re.search(r"\((\d+)\)", counters.get(resource, ""))
        return float(used[1]) if used else 0


@dataclass(frozen=True)
class _SlurmLimitReader:
    """Turns the fields of a job's records into `Limits`."""

    accounting: SlurmAccounting
    records: SlurmLimitRecords
    models: Collection[str]
    node_gpus: int
    only: _Allowance | None = None  # If this is set, the limits of all other allowances are left out.

    def read(self) -> Limits:
        return Limits(
            seconds=min(map(units.clock_seconds, self._values("MaxWall")), default=math.inf),
            running_jobs=self._job_count("MaxJobsPerUser", "MaxJobsPerAccount", "GrpJobs"),
            submitted_jobs=self._job_count("MaxSubmitJobsPerUser", "MaxSubmitJobsPerAccount", "GrpSubmitJobs"),
            least=each(lambda amount: 0 if math.isinf(amount) else amount, self._amounts("MinTRESPerJob")),
            job=self._amounts("MaxTRESPerJob", "MaxTRESPerNode"),
            user=self._amounts_at_once(),
            job_time=self._job_time(),
            booked_time=self._shared_time("GrpTRESRunMins"),
            budget=self._shared_time("GrpTRESMins"),
        )

    def _job_time(self) -> Amounts:
        fields = ["MaxTRESMins"]
        if not self.records.usage_factor:
            # Under a free QOS Slurm counts no use, and compares each job by itself with the whole of each limit.
            fields += ["GrpTRESRunMins", "GrpTRESMins"]
        return self._amount_seconds(fields, self.records.start_factor)

    def _shared_time(self, field: str) -> Amounts:
        """Return the time that jobs may have together. They are charged by one factor, and started by another."""
        records = self.records
        factor = max(records.usage_factor, records.start_factor) if records.usage_factor else 0
        return self._amount_seconds([field], factor)

    def _in_force(self, field: str, resource: str | None = None) -> list[tuple[SacctmgrRow, str]]:
        found = self.records.values_in_force(field, resource)
        if self.only is None:
            return found
        return [(row, value) for row, value in found if self.records.allowance(row, field) == self.only]

    def _values(self, field: str) -> list[str]:
        return [value for _, value in self._in_force(field)]

    def _job_count(self, *fields: str) -> float:
        return min((float(value) for field in fields for value in self._values(field)), default=math.inf)

    def _amount(self, fields: Sequence[str], resource: str) -> float:
        """Return the tightest limit on one TRES in any of the fields. Of a budget, return what is left."""
        tightest = math.inf
        for field in fields:
            for row, value in self._in_force(field, resource):
                amount = _parse_amount(value, resource)
                if field in _SCALED_FIELDS and not _is_qos(row):
                    amount = int(amount * self.records.limit_factor)
                if field == "GrpTRESMins" and self.records.usage_factor:
                    amount = max(amount - self.accounting.used_minutes(row, resource), 0)
                tightest = min(tightest, amount)
        return tightest

    def _amounts(self, *fields: str) -> Amounts:
        gpus = self._amount(fields, "gres/gpu")
        # A limit on one model counts only if the job can get no other.
        if len(self.models) == 1:
            (model,) = self.models
            gpus = min(gpus, self._amount(fields, f"gres/gpu:{model}"))
        return gpus, self._amount(fields, "cpu"), self._amount(fields, "mem")

    def _amounts_at_once(self) -> Amounts:
        """Return what running jobs may hold together. A limit on nodes counts as one on their GPUs."""
        gpus, cpus, mem_mb = self._amounts(*_AT_ONCE_FIELDS)
        nodes = self._amount(_AT_ONCE_FIELDS, "node")
        if nodes == 0:
            return 0, 0, 0
        if self.node_gpus:
            gpus = min(gpus, nodes * self.node_gpus)
        return gpus, cpus, mem_mb

    def _amount_seconds(self, fields: Sequence[str], factor: float) -> Amounts:
        """Return the TRES-seconds within limits on TRES-minutes, of which each minute takes `factor`."""
        return each(lambda minutes: minutes * 60 / factor if factor else math.inf, self._amounts(*fields))


def _parse_amount(value: str, resource: str) -> float:
    """Parse one value of a TRES list, which may have a suffix such as K or G. Memory is returned in megabytes."""
    if resource == "mem":
        return units.megabytes(value)
    _, count = units.name_and_count(f"{resource}:{value}")
    return count
