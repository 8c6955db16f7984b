"""Weighted fair queueing of tenants by slot time. It runs no query; `jobs.fairness` calls it.

A tenant's virtual time is its slot seconds divided by its weight, and the least virtual time goes next. A run
is charged an estimate when it is claimed, which is corrected while it runs and when it ends.
"""

import heapq
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from django_flowq.db.queries.tenants import WaitingTenant
from django_flowq.db.records import ClaimedJob
from django_flowq.models.tenant_weight import DEFAULT_WEIGHT

# A turn is as many of a tenant's jobs as are expected to take this long, and at least one.
_TURN_SECONDS = 0.005
_MAX_INACTIVE_ACCOUNTS = 10_000

type _Entry = tuple[float, str, str]
"""A tenant's virtual time, the id of its first job as a tie-breaker, and its name."""


@dataclass(slots=True)
class _Account:
    tenant: str
    virtual_time: float
    # The estimated slot seconds of one run.
    run_seconds: float
    weight: float = DEFAULT_WEIGHT
    is_measured: bool = False
    # The part of its charges that is an estimate of slot time still to come.
    reserved_seconds: float = 0.0


@dataclass(slots=True)
class _Charge:
    """One tenant's unfinished runs from one claim, and the seconds charged for them, used and to come."""

    account: _Account
    runs: list[ClaimedJob]
    reserved_seconds: float
    used_seconds: float = 0.0


class TenantHeap:
    """The tenants that are known to have jobs in one partition, ordered by virtual time."""

    def __init__(self) -> None:
        self._members: dict[str, tuple[_Account, str]] = {}
        # An entry is obsolete unless it has the current virtual time of a member.
        self._entries: list[_Entry] = []

    def __len__(self) -> int:
        return len(self._members)

    def __contains__(self, tenant: str) -> bool:
        return tenant in self._members

    def get_accounts(self) -> dict[str, _Account]:
        return {tenant: account for tenant, (account, _) in self._members.items()}

    def add_account(self, account: _Account, first_job_id: str) -> None:
        self._members[account.tenant] = account, first_job_id
        self.update_position(account.tenant)

    def remove_tenant(self, tenant: str) -> None:
        self._members.pop(tenant, None)

    def retain_tenants(self, tenants: Collection[str]) -> None:
        self._members = {tenant: member for tenant, member in self._members.items() if tenant in tenants}

    def update_position(self, tenant: str) -> None:
        """Reorder `tenant`, if it is a member, after its virtual time changed."""
        if member := self._members.get(tenant):
            heapq.heappush(self._entries, (member[0].virtual_time, member[1], tenant))
            if len(self._entries) > 4 * len(self._members) + 100:
                self._entries = sorted(
                    (account.virtual_time, job_id, name) for name, (account, job_id) in self._members.items()
                )

    def get_first_entry(self, excluded: Collection[str] = ()) -> _Entry | None:
        """Return the entry of the tenant that goes next. The entries of `excluded` tenants are discarded."""
        while self._entries:
            virtual_time, _, tenant = entry = self._entries[0]
            member = self._members.get(tenant)
            if member and member[0].virtual_time == virtual_time and tenant not in excluded:
                return entry
            heapq.heappop(self._entries)
        return None

    def plan_turns(self, job_count: int, min_tenant_count: int) -> list[tuple[str, int]]:
        """Return the next turns, as (tenant, job count), for `job_count` jobs. Nothing is charged.

        In case those tenants have fewer jobs, spare turns of others follow, up to `min_tenant_count` tenants.
        """
        turns: list[tuple[str, int]] = []
        planned_tenants: set[str] = set()
        # The planned tenants, at the virtual time that they would have after their turns.
        projected: list[_Entry] = []
        remaining_count = job_count
        while remaining_count > 0 or len(planned_tenants) < min_tenant_count:
            entry = self.get_first_entry(planned_tenants)
            if remaining_count > 0 and projected and (not entry or projected[0] < entry):
                entry = heapq.heappop(projected)
            if not entry:
                break
            virtual_time, job_id, tenant = entry
            account = self._members[tenant][0]
            turn_size = min(max(1, int(_TURN_SECONDS / account.run_seconds)), job_count)
            turns.append((tenant, min(turn_size, remaining_count) if remaining_count > 0 else turn_size))
            planned_tenants.add(tenant)
            remaining_count -= turn_size
            virtual_time += turn_size * account.run_seconds / account.weight
            heapq.heappush(projected, (virtual_time, job_id, tenant))
        for tenant in planned_tenants:
            self.update_position(tenant)
        return turns


class TenantLedger:
    """The virtual times of the tenants of one executor type, queue and priority.

    A run costs at least `min_run_seconds`. `heaps` has the plain and the limited partition, by
    `Partition.limited`.
    """

    def __init__(self, min_run_seconds: float) -> None:
        self.heaps = TenantHeap(), TenantHeap()
        self._min_run_seconds = min_run_seconds
        self._accounts: dict[str, _Account] = {}
        self._charges: list[_Charge] = []
        # The least virtual time of the waiting tenants. It never decreases.
        self._virtual_time = 0.0

    def get_unfinished_runs(self) -> list[ClaimedJob]:
        return [run for charge in self._charges for run in charge.runs]

    def add_tenants(self, heap: TenantHeap, tenants: Iterable[WaitingTenant]) -> None:
        """Record that `tenants` have jobs in the partition of `heap`, and apply their weights."""
        self.advance_virtual_time()
        for name, weight, first_job_id in tenants:
            account = self._get_account(name)
            if weight != account.weight:
                # Otherwise the time used under a low weight would delay the effect of a higher one.
                lead = max(0.0, account.virtual_time - self._virtual_time)
                self._add_seconds(account, lead * (account.weight / weight - 1) * account.weight)
                account.weight = weight
            if name not in heap:
                # Idle time earns no credit, beyond going before the tenants that were already waiting.
                if (credit := self._virtual_time - _TURN_SECONDS - account.virtual_time) > 0:
                    self._add_seconds(account, credit * weight)
                heap.add_account(account, first_job_id)

    def charge_runs(self, runs: Iterable[ClaimedJob]) -> dict[str, list[ClaimedJob]]:
        """Charge each of the claimed `runs` its tenant's estimate. Return them by tenant."""
        runs_by_tenant: defaultdict[str, list[ClaimedJob]] = defaultdict(list)
        for run in runs:
            runs_by_tenant[run.tenant].append(run)
        for tenant, tenant_runs in runs_by_tenant.items():
            account = self._get_account(tenant)
            seconds = len(tenant_runs) * account.run_seconds
            self._charges.append(_Charge(account, tenant_runs, seconds))
            account.reserved_seconds += seconds
            self._add_seconds(account, seconds)
        return runs_by_tenant

    def settle_charges(self, now_ns: int) -> None:
        """Replace the estimates with the slot time used until `now_ns`, and refund released runs."""
        for charge in self._charges:
            self._settle_charge(charge, now_ns)
        self._charges = [charge for charge in self._charges if charge.runs]
        if len(self._accounts) > 2 * sum(map(len, self.heaps)) + _MAX_INACTIVE_ACCOUNTS:
            self._accounts = self.heaps[0].get_accounts() | self.heaps[1].get_accounts()

    def _settle_charge(self, charge: _Charge, now_ns: int) -> None:
        account, unfinished_runs = charge.account, []
        ended_count = ended_ns = 0
        for run in charge.runs:
            if run.ended_ns:
                ended_count += 1
                ended_ns += run.ended_ns - (run.started_ns or run.ended_ns)
            elif not run.is_released:
                unfinished_runs.append(run)
        ended_seconds = max(ended_ns / 1e9, ended_count * self._min_run_seconds)
        if ended_count:
            mean = ended_seconds / ended_count
            account.run_seconds = (mean + account.run_seconds) / 2 if account.is_measured else mean
            account.is_measured = True
        estimate = account.run_seconds
        elapsed_times = [(now_ns - run.started_ns) / 1e9 for run in unfinished_runs if run.started_ns]
        used_seconds = sum(elapsed_times)
        # A run that has exceeded the estimate is expected to take as long again.
        reserved_seconds = estimate * (len(unfinished_runs) - len(elapsed_times)) + sum(
            [estimate - elapsed if elapsed <= estimate else elapsed for elapsed in elapsed_times]
        )
        reserved_change = reserved_seconds - charge.reserved_seconds
        account.reserved_seconds += reserved_change
        self._add_seconds(account, ended_seconds + used_seconds - charge.used_seconds + reserved_change)
        charge.runs, charge.used_seconds, charge.reserved_seconds = (
            unfinished_runs,
            used_seconds,
            reserved_seconds,
        )

    def _get_account(self, tenant: str) -> _Account:
        if not (account := self._accounts.get(tenant)):
            account = self._accounts[tenant] = _Account(
                tenant, self._virtual_time - _TURN_SECONDS, max(_TURN_SECONDS, self._min_run_seconds)
            )
        return account

    def _add_seconds(self, account: _Account, seconds: float) -> None:
        if seconds:
            account.virtual_time += seconds / account.weight
            for heap in self.heaps:
                heap.update_position(account.tenant)

    def advance_virtual_time(self) -> None:
        """Move the virtual time at which idle tenants resume up to that of the tenant that goes next."""
        if entries := [entry for heap in self.heaps if (entry := heap.get_first_entry())]:
            account = self._accounts[min(entries)[2]]
            # Without estimates, or a refund would leave this tenant with credit against later arrivals.
            used_time = account.virtual_time - account.reserved_seconds / account.weight
            self._virtual_time = max(self._virtual_time, used_time)
