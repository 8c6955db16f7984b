"""Shares slot time among the tenants of one queue and priority. `set_tenant_weight` is public.

`PartitionScheduler` calls a `FairClaimer` when more jobs wait than it can claim. Each process divides its own
slot time by the weights, so their sum is divided in the same way, and no claim writes any shared state.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

from asgiref.sync import sync_to_async

from django_flowq import options
from django_flowq.db import database, querysets, sizes
from django_flowq.db.partitions import Partition
from django_flowq.db.queries import tenants
from django_flowq.db.queries.claim import ClaimScope
from django_flowq.db.queries.tenants import Position, Quotas, WaitingTenant
from django_flowq.db.records import ClaimedJob, get_input_size
from django_flowq.exceptions import InvalidOption
from django_flowq.jobs import claim
from django_flowq.jobs.tenant_ledger import TenantHeap, TenantLedger
from django_flowq.models import Attempt, Job, TenantWeight
from django_flowq.models.job import ExecutorType, JobStatus
from django_flowq.models.tenant_weight import DEFAULT_WEIGHT

_MIN_WEIGHT, _MAX_WEIGHT = 0.001, 1000

# About what a claim and an outcome cost, so that jobs which do nothing are not free.
_MIN_RUN_SECONDS = 50e-6
_MIN_DETERMINISTIC_RUN_SECONDS = 1.0
_TENANT_CHECK_INTERVAL_SECONDS = 0.05
_TENANT_PAGE_SIZE = 64
_MIN_SPARE_TENANTS = 16
# A limited claim is one transaction for each tenant.
_MAX_LIMITED_TENANTS = 4
_MAX_LIMITED_ATTEMPTS = 16
# A query that took longer than this is not repeated for _BACKOFF_FACTOR times its duration.
_SLOW_QUERY_SECONDS = 0.004
_BACKOFF_FACTOR = 20
_EVICTION_INTERVAL_SECONDS = 1.0
_MAX_IDLE_SECONDS = 60.0


def set_tenant_weight(tenant: Any, weight: float) -> None:
    """Set the share of slot time that `tenant` gets in every queue, relative to the default of 1.

    It also applies to jobs that are already waiting. A `tenant` of None stands for the jobs without one.
    """
    name = options.validate_tenant("tenant", tenant)
    if (
        isinstance(weight, bool)
        or not isinstance(weight, int | float)
        or not _MIN_WEIGHT <= weight <= _MAX_WEIGHT
    ):
        raise InvalidOption(
            "weight", f"expected a number from {_MIN_WEIGHT} to {_MAX_WEIGHT:,}, got {weight!r:.80}."
        )
    weights = database.get_queryset(TenantWeight)
    if weight == DEFAULT_WEIGHT:
        weights.filter(tenant=name).delete()
    else:
        weights.bulk_create(
            [TenantWeight(name, weight)],
            update_conflicts=True,
            update_fields=["weight"],
            unique_fields=["tenant"],
        )


async def aset_tenant_weight(tenant: Any, weight: float) -> None:
    """See `set_tenant_weight`."""
    await sync_to_async(set_tenant_weight)(tenant, weight)


@dataclass(slots=True)
class _TenantScan:
    """A repeating scan of the tenants of one partition, which advances by one page for each claim."""

    heap: TenantHeap
    # The last tenant of the previous page, or "" if that page was the last.
    after: str = ""
    found_tenants: set[str] = field(default_factory=set)
    is_single_page: bool = True
    # The tenants that ran out of jobs in the last claim. The next one prepares for twice as many.
    exhausted_count: int = 0
    # Unlimited partitions: until `restart_at`, the search for jobs without a tenant resumes at `start`.
    start: Position = field(default_factory=Position)
    restart_at: float = 0.0
    # Limited partitions: when to try a tenant again whose claim was empty.
    retry_times: dict[str, float] = field(default_factory=dict)


class _PriorityLevel:
    """The state for one executor type, queue and priority. `scans` is indexed by `Partition.limited`."""

    def __init__(self, priority: int, min_run_seconds: float) -> None:
        self.priority = priority
        self.ledger = TenantLedger(min_run_seconds)
        self.scans = [_TenantScan(heap) for heap in self.ledger.heaps]
        self.claimed_at = self.observe_at = 0.0


class FairClaimer:
    """Claims by tenant, and remembers the slot time that each tenant used. It is not thread-safe.

    `is_deterministic` is for a caller that finishes each run before its next claim. No query is skipped to
    save time and every run costs at least a second, so the order of shorter jobs does not depend on timing.
    """

    def __init__(self, is_deterministic: bool = False) -> None:
        self._is_deterministic = is_deterministic
        self._levels: dict[tuple[int, str, int], _PriorityLevel] = {}
        # Whether each partition has jobs with a tenant, and when that answer expires.
        self._tenant_checks: dict[Partition, tuple[bool, float]] = {}
        self._evict_at = 0.0

    def has_tenant_jobs(self, partition: Partition) -> bool:
        """Whether `partition` has jobs with a tenant. The answer may be 50 ms old."""
        now = time.monotonic()
        has_jobs, expires_at = self._tenant_checks.get(partition, (False, 0.0))
        if now >= expires_at or self._is_deterministic:
            has_jobs = tenants.has_tenant_jobs(partition)
            self._tenant_checks[partition] = has_jobs, now + _TENANT_CHECK_INTERVAL_SECONDS
        return has_jobs

    def claim_jobs(
        self, partitions: Sequence[Partition], priority: int, scope: ClaimScope, limit: int
    ) -> list[ClaimedJob]:
        """Claim up to `limit` jobs for the tenants that go next, in the order in which to start them.

        `partitions` are the one or two of a queue whose highest claimable priority is `priority`. They may
        have claimable jobs even if the result is empty.
        """
        level = self._get_level(partitions[0], priority)
        scope = replace(scope, min_priority=priority)
        for is_limited, scan in enumerate(level.scans):
            if all(partition.limited != is_limited for partition in partitions):
                scan.heap.retain_tenants(())
        if partitions[0].runner == ExecutorType.REMOTE and level.claimed_at >= level.observe_at:
            _observe_remote_runs(level.ledger.get_unfinished_runs())
            level.observe_at = self._get_repeat_time(level.claimed_at)
        if self._is_deterministic:
            # Under a mocked clock, the earlier runs ended without a timestamp.
            for run in level.ledger.get_unfinished_runs():
                run.ended_ns = run.ended_ns or 1
        level.ledger.settle_charges(time.monotonic_ns())
        for partition in partitions:
            self._scan_tenants(level, partition, scope)
        runs = self._claim_in_turn(level, partitions, scope, limit)
        if partitions[0].runner == ExecutorType.REMOTE:
            for run in runs:
                run.started_ns = time.monotonic_ns()
        return runs

    def evict_idle_state(self, now: float) -> None:
        """Drop the runs that have ended, with their payloads, and the state of idle queues."""
        if now < self._evict_at:
            return
        self._evict_at = now + _EVICTION_INTERVAL_SECONDS
        self._tenant_checks.clear()
        for key, level in list(self._levels.items()):
            # Only a query could tell whether a remote run has ended.
            is_remote = key[0] == ExecutorType.REMOTE
            if is_remote and now - level.claimed_at > _MAX_IDLE_SECONDS:
                _observe_remote_runs(level.ledger.get_unfinished_runs())
            elif is_remote:
                continue
            level.ledger.settle_charges(time.monotonic_ns())
            if level.ledger.get_unfinished_runs():
                level.claimed_at = now
            elif now - level.claimed_at > _MAX_IDLE_SECONDS:
                del self._levels[key]

    def _get_level(self, partition: Partition, priority: int) -> _PriorityLevel:
        key = partition.runner, partition.queue_name, priority
        if not (level := self._levels.get(key)):
            min_run_seconds = _MIN_DETERMINISTIC_RUN_SECONDS if self._is_deterministic else _MIN_RUN_SECONDS
            level = self._levels[key] = _PriorityLevel(priority, min_run_seconds)
        level.claimed_at = time.monotonic()
        return level

    def _get_repeat_time(self, started_at: float, min_seconds: float = _SLOW_QUERY_SECONDS) -> float:
        """Return when to repeat a query that began at `started_at`: 0 if it took under `min_seconds`."""
        seconds = time.monotonic() - started_at
        return (
            0.0 if self._is_deterministic or seconds < min_seconds else started_at + _BACKOFF_FACTOR * seconds
        )

    def _scan_tenants(self, level: _PriorityLevel, partition: Partition, scope: ClaimScope) -> None:
        """Add the next page of tenants to the partition's heap. After the last, remove those not found."""
        scan = level.scans[partition.limited]
        page_size = _TENANT_PAGE_SIZE + max(0, 2 * scan.exhausted_count - len(scan.heap))
        page = tenants.get_waiting_tenants(partition, level.priority, scan.after, page_size)
        is_last_page = len(page) < page_size
        scan.is_single_page = is_last_page and not scan.after
        scan.after = "" if is_last_page else page[-1].name
        if partition.limited:
            # Finding out whether jobs without a tenant wait would cost as much as trying to claim them.
            page.append(WaitingTenant("", tenants.get_weight(""), ""))
            now = time.monotonic()
            scan.retry_times = {
                name: retry_at for name, retry_at in scan.retry_times.items() if retry_at > now
            }
            page = [tenant for tenant in page if tenant.name not in scan.retry_times]
        elif tenant := self._find_jobs_without_tenant(scan, partition, level.priority):
            page.append(tenant)
        else:
            scan.heap.remove_tenant("")
        scan.found_tenants.update([tenant.name for tenant in page])
        if is_last_page:
            scan.heap.retain_tenants(scan.found_tenants)
            scan.found_tenants = set()
        if partition.runner == ExecutorType.ISOLATED and not self._is_deterministic:
            # An isolated process has no history, so ties decide. The random owner id spreads them evenly.
            page = [tenant._replace(first_job_id=str(hash((scope.owner.id, tenant.name)))) for tenant in page]
        level.ledger.add_tenants(scan.heap, page)

    def _find_jobs_without_tenant(
        self, scan: _TenantScan, partition: Partition, priority: int
    ) -> WaitingTenant | None:
        started_at = time.monotonic()
        is_from_head = started_at >= scan.restart_at
        tenant, scan.start = tenants.find_job_without_tenant(
            partition, priority, Position() if is_from_head else scan.start
        )
        if is_from_head:
            scan.restart_at = self._get_repeat_time(started_at)
        return tenant

    def _claim_in_turn(
        self, level: _PriorityLevel, partitions: Sequence[Partition], scope: ClaimScope, limit: int
    ) -> list[ClaimedJob]:
        """Claim for one limited tenant at a time, until it is the unlimited partition's turn."""
        runs: list[ClaimedJob] = []
        tenant_count = max(1, min(len(level.scans[True].heap), _MAX_LIMITED_TENANTS))
        turn_size = -(-limit // tenant_count)
        served_count = 0
        for attempt_number in range(_MAX_LIMITED_ATTEMPTS + 1):
            entries = [
                (entry, partition)
                for partition in partitions
                if (entry := level.scans[partition.limited].heap.get_first_entry())
            ]
            if not entries or len(runs) >= limit or get_input_size(runs) >= sizes.MAX_BYTES:
                break
            (_, _, tenant), partition = min(entries)
            level.ledger.advance_virtual_time()
            if not partition.limited:
                return runs + _claim_quotas(level, partition, scope, limit - len(runs))
            if attempt_number == _MAX_LIMITED_ATTEMPTS or served_count == _MAX_LIMITED_TENANTS:
                # These tenants have few claimable jobs each, so one claim over all limit keys is faster.
                other_runs = claim.claim_jobs(partition, scope, limit - len(runs))
                level.ledger.charge_runs(other_runs)
                return runs + other_runs
            scan, started_at, job_count = (
                level.scans[True],
                time.monotonic(),
                min(turn_size, limit - len(runs)),
            )
            tenant_runs = claim.claim_jobs(partition, replace(scope, tenant=tenant), job_count)
            if runs and not tenant_runs:
                # The earlier runs may have filled a limit that this tenant shares, so it keeps its turn.
                break
            level.ledger.charge_runs(tenant_runs)
            if len(tenant_runs) < job_count:
                scan.heap.remove_tenant(tenant)
            if not tenant_runs:
                scan.retry_times[tenant] = self._get_repeat_time(started_at, min_seconds=0)
            served_count += bool(tenant_runs)
            runs += tenant_runs
        return runs


def _claim_quotas(
    level: _PriorityLevel, partition: Partition, scope: ClaimScope, limit: int
) -> list[ClaimedJob]:
    """Claim the next turns of an unlimited partition in one statement, and return the runs in turn order."""
    scan = level.scans[False]
    # Unless this claim's scan saw every tenant, other processes may have taken the jobs of some.
    tenant_count = _MIN_SPARE_TENANTS + min(2 * scan.exhausted_count, limit)
    turns = scan.heap.plan_turns(limit, 0 if scan.is_single_page else tenant_count)
    quotas: dict[str, int] = {}
    for tenant, job_count in turns:
        quotas[tenant] = quotas.get(tenant, 0) + job_count
    runs = claim.claim_jobs(partition, scope, limit, quotas=Quotas(level.priority, quotas, scan.start))
    runs_by_tenant = level.ledger.charge_runs(runs)
    visited_tenants = list(quotas)
    if len(runs) == limit or get_input_size(runs) >= sizes.MAX_BYTES:
        # The claim stopped within the quota of the last tenant that it served.
        while visited_tenants.pop() not in runs_by_tenant:
            pass
    exhausted = [name for name in visited_tenants if len(runs_by_tenant.get(name, ())) < quotas[name]]
    for tenant in exhausted:
        scan.heap.remove_tenant(tenant)
    scan.exhausted_count = min(len(exhausted), limit)
    iterators = {tenant: iter(tenant_runs) for tenant, tenant_runs in runs_by_tenant.items()}
    return [run for tenant, count in turns if tenant in iterators for run in islice(iterators[tenant], count)]


def _observe_remote_runs(runs: list[ClaimedJob]) -> None:
    """Set `ended_ns` on those of `runs` that have ended, since any process may have recorded the outcome."""
    if not runs:
        return
    jobs = database.get_queryset(Job).filter(querysets.InArray("id", (run.id for run in runs)))
    running = set(jobs.filter(status=JobStatus.RUNNING).values_list("id", "runs"))
    if not (ended_runs := [run for run in runs if (run.id, run.runs) not in running]):
        return
    attempts = database.get_queryset(Attempt).filter(
        querysets.InArray("job_id", (run.id for run in ended_runs))
    )
    durations = {
        (job_id, number): (finished_at - started_at).total_seconds()
        for job_id, number, started_at, finished_at in attempts.values_list(
            "job_id", "number", "started_at", "finished_at"
        )
    }
    for run in ended_runs:
        run.ended_ns = (run.started_ns or 1) + int(durations.get((run.id, run.runs + 1), 0) * 1e9)


_idle_claimers: list[FairClaimer] = []


@contextmanager
def borrow_claimer() -> Iterator[FairClaimer]:
    """Lend this thread a claimer that keeps its history between requests, for a remote lease.

    Concurrent requests get different claimers, each fair by itself, so none waits for another's queries.
    """
    try:
        claimer = _idle_claimers.pop()
    except IndexError:
        claimer = FairClaimer()
    try:
        claimer.evict_idle_state(time.monotonic())
        yield claimer
    finally:
        _idle_claimers.append(claimer)
