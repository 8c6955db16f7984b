"""Claims the jobs of a limited partition that their limits admit now. Called by `jobs.claim`.

Nothing is reserved in advance. Under the limits' locks, concurrency is counted from the running jobs, and the
selected jobs become running in the same transaction, so a crash cannot leak a slot.
"""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Collection
from itertools import groupby
from typing import NamedTuple

from django_flowq.db import clock, database, locks
from django_flowq.db.partitions import Partition, get_claim_order_key
from django_flowq.db.queries import limits
from django_flowq.db.queries.claim import ClaimScope
from django_flowq.db.records import ClaimedJob
from django_flowq.events import wakeups
from django_flowq.limits import depth_counter, keys, rekeying, timers
from django_flowq.limits.key_scanner import EligibleKey, LimitKeyScanner
from django_flowq.limits.quotas import QuotaSet
from django_flowq.models.job import ExecutorType

_MAX_TRACKED_KEYS = 50_000
_MAX_QUEUES_TO_WAKE = 100
# When this process last served each limit key. The least recently served key goes first.
_served_at: dict[tuple[str, str], float] = {}


class _Plan(NamedTuple):
    now: float
    scanners: list[LimitKeyScanner]
    calls: Counter[EligibleKey]
    quota_set: QuotaSet


def get_limited_partitions(runners: Collection[int]) -> set[Partition]:
    """Return the limited partitions that may have a job to claim."""
    partitions = {task_partition.partition for task_partition in limits.get_task_partitions(runners)}
    # An isolated job costs a new process, so its partition counts only if one can start now.
    return {
        partition
        for partition in partitions
        if partition.runner != ExecutorType.ISOLATED or _has_eligible_key(partition, None)
    }


def claim_limited_jobs(partition: Partition, scope: ClaimScope, limit: int) -> list[ClaimedJob]:
    """Claim jobs for at most `limit` handler calls. A batch is returned as its first job."""
    if database.get_backend().has_global_write_lock and not _has_eligible_key(partition, scope.tenant):
        return []
    if not (scanners := _create_scanners(partition, scope.tenant)):
        return []
    with locks.atomic_read_committed():
        database.get_backend().acquire_locks(
            [name for scanner in scanners for name in scanner.shared_names], prefer_indexes=True
        )
        plan = _build_plan(scanners, limit, lock=True)
        jobs = _claim_planned_jobs(plan, partition, scope)
        _save_scan_state(plan, partition)
    return jobs


def wake_shared_limits(task_traits: dict[str, str | None], queue_names: Collection[str]) -> None:
    """After the commit, wake the partitions that share a limit with these tasks, whose jobs stopped running.

    It scans `queue_names` (those of the jobs) and at most _MAX_QUEUES_TO_WAKE others. Polling finds the rest.
    """
    definitions = filter(None, (keys.find_definition(*item) for item in task_traits.items()))
    if not (names := {name for definition in definitions for name in definition.limits.lock_names}):
        return

    def wake_partitions() -> None:
        task_partitions = limits.get_task_partitions(ExecutorType.values, max_queue_count=_MAX_QUEUES_TO_WAKE)
        if len({task_partition.partition for task_partition in task_partitions}) >= _MAX_QUEUES_TO_WAKE:
            task_partitions += [
                task_partition
                for name in queue_names
                for task_partition in limits.get_task_partitions(ExecutorType.values, name)
            ]
        wakeups.notify_now(
            {
                task_partition.partition
                for task_partition in task_partitions
                if names & LimitKeyScanner(task_partition, None).shared_names
            }
        )

    database.after_commit(wake_partitions)


def _has_eligible_key(partition: Partition, tenant: str | None) -> bool:
    return get_top_priority(partition, tenant) is not None


def get_top_priority(partition: Partition, tenant: str | None) -> int | None:
    """Return the priority of the job that a claim would take first, or None if no job is eligible.

    It scans without locks, and writes only to record a wake-up time that is not stored yet.
    """
    plan = _build_plan(_create_scanners(partition, tenant), 1, lock=False)
    if not plan.calls:
        _save_scan_state(plan, partition)
    return max((eligible_key.next_job.priority for eligible_key in plan.calls), default=None)


def _create_scanners(partition: Partition, tenant: str | None) -> list[LimitKeyScanner]:
    """Return a scanner for each task, after updating outdated limit keys. Call it without holding locks."""
    scanners = [
        LimitKeyScanner(task_partition, tenant)
        for task_partition in limits.get_task_partitions([partition.runner], partition.queue_name)
    ]
    for scanner in scanners:
        rekeying.rekey_if_outdated(scanner.task_partition, scanner.definition)
    return scanners


def _build_plan(scanners: list[LimitKeyScanner], limit: int, lock: bool) -> _Plan:
    now = clock.now().timestamp()
    has_overrides = any(scanner.task_partition.has_overrides for scanner in scanners)
    quota_set = QuotaSet(now, lock=lock, has_overrides=has_overrides)
    eligible_keys = [
        eligible_key for scanner in scanners for eligible_key in scanner.find_eligible_keys(quota_set, limit)
    ]

    def get_sort_key(eligible_key: EligibleKey) -> tuple[int, float, str]:
        next_job = eligible_key.next_job
        last_served_at = _served_at.get((eligible_key.scanner.task_name, next_job.limit_key), 0.0)
        return get_claim_order_key(
            next_job.priority,
            max(next_job.due_at, last_served_at if last_served_at <= now else 0.0),
            next_job.id,
        )

    calls: Counter[EligibleKey] = Counter()
    for _, same_priority in groupby(
        sorted(eligible_keys, key=get_sort_key), lambda eligible_key: eligible_key.next_job.priority
    ):
        rotation = list(same_priority)
        while rotation and limit:
            # One call per key in the first round. Later rounds use larger strides, so a single key needs few
            # rounds.
            stride = max(1, limit // (2 * len(rotation))) if rotation[0] in calls else 1
            remaining = []
            for eligible_key in rotation:
                if not limit:
                    break
                if granted := eligible_key.reserve_calls(min(stride, limit)):
                    calls[eligible_key] += granted
                    limit -= granted
                    remaining.append(eligible_key)
            rotation = remaining
    return _Plan(now, scanners, calls, quota_set)


def _claim_planned_jobs(plan: _Plan, partition: Partition, scope: ClaimScope) -> list[ClaimedJob]:
    job_ids: list[str] = []
    counts: defaultdict[LimitKeyScanner, dict[str, int]] = defaultdict(dict)
    if len(_served_at) > _MAX_TRACKED_KEYS:
        _served_at.clear()
    for eligible_key, calls in plan.calls.items():
        _served_at[eligible_key.scanner.task_name, eligible_key.next_job.limit_key] = plan.now
        if eligible_key.is_ordered:
            job_ids.append(eligible_key.next_job.id)
        else:
            counts[eligible_key.scanner][eligible_key.next_job.limit_key] = calls * eligible_key.batch_size
    for scanner, counts_by_key in counts.items():
        job_ids += limits.lock_first_jobs(scanner.task_partition, scope.tenant, counts_by_key)
    if not job_ids:
        return []
    # Read before the claim, so that a slow reply makes a start count as later than it was, never earlier.
    claimed_ns = time.monotonic_ns()
    jobs = limits.claim_listed_jobs(partition, scope, job_ids)
    depth_counter.adjust_queue_depth(-1, [partition.queue_name] * len(jobs))
    jobs_by_key: defaultdict[tuple[str, str | None], list[ClaimedJob]] = defaultdict(list)
    for job in jobs:
        jobs_by_key[job.task_name, job.gate].append(job)
    leaders: set[ClaimedJob] = set()
    for eligible_key in plan.calls:
        admitted = eligible_key.admit(
            jobs_by_key[eligible_key.scanner.task_name, eligible_key.next_job.limit_key],
            plan.quota_set,
            claimed_ns,
        )
        leaders.update(admitted)
    plan.quota_set.save_starts()
    return [job for job in jobs if job in leaders]


def _save_scan_state(plan: _Plan, partition: Partition) -> None:
    for scanner in plan.scanners:
        scanner.save_cursor(plan.now)
    if (
        next_scan_at := min((scanner.next_scan_at for scanner in plan.scanners), default=math.inf)
    ) < math.inf:
        timers.schedule_wakeup(partition, next_scan_at)
