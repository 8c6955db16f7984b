"""Finds the eligible limit keys of one task in one partition. `admission` makes a scanner for each claim."""

import math
import time
from dataclasses import dataclass
from typing import NamedTuple

from django_flowq.db import database
from django_flowq.db.partitions import Partition
from django_flowq.db.queries import limits
from django_flowq.db.queries.limits import NextJob, TaskPartition
from django_flowq.db.records import ClaimedJob
from django_flowq.limits import keys, rate_limits, timers
from django_flowq.limits.quotas import Quota, QuotaSet, RateQuota
from django_flowq.models.job import ExecutorType
from django_flowq.tasks.definition import TaskDefinition

_MIN_KEY_BATCH_SIZE = 64
_BLOCKED_KEY_BATCH_SIZE = 500
_MAX_SCAN_SECONDS = 0.05
# Throttling a key's jobs and releasing them must cost less than scanning the key in every claim.
_MIN_THROTTLE_SECONDS = 2.0
# No claim sees a throttled job, so a deploy that raises its limit may take this long to affect it.
_MAX_THROTTLE_SECONDS = 15 * 60.0
_MAX_JOBS_TO_THROTTLE = 100
_MAX_CURSORS = 10_000
# Reporting a missing task delays its concurrency key, also for workers that have the task, so reports are
# this far apart.
_MISSING_TASK_INTERVAL_SECONDS = 10.0


class _ScanCursor(NamedTuple):
    """Where this process resumes its scan of a task that has more limit keys than one claim reads."""

    after: str = ""
    # Every key up to `after` was blocked.
    all_blocked: bool = True
    # When this process, which lacks the task, last claimed a job with a concurrency key.
    reported_at: float = -math.inf


_cursors: dict[tuple[Partition, str, str | None], _ScanCursor] = {}


@dataclass(eq=False, slots=True)
class EligibleKey:
    """A limit key whose jobs may start, `batch_size` of them in each handler call."""

    scanner: LimitKeyScanner
    next_job: NextJob
    quotas: list[Quota]
    is_ordered: bool = False
    batch_size: int = 1

    def reserve_calls(self, calls: int) -> int:
        """Take up to `calls` from every quota, and return the number taken."""
        for quota in self.quotas:
            calls = min(calls, quota.remaining)
        for quota in self.quotas:
            quota.remaining -= calls
        return calls

    def admit(self, jobs: list[ClaimedJob], quota_set: QuotaSet, claimed_ns: int) -> list[ClaimedJob]:
        """Count the claimed `jobs` against the limits. Return one job for each handler call."""
        if self.batch_size > 1 and jobs:
            jobs[0].batch_members, jobs = jobs[1:], jobs[:1]
        start_delay = 0 if self.scanner.is_remote else rate_limits.MAX_START_DELAY_SECONDS
        quota_set.record_starts(self.quotas, jobs, claimed_ns, start_delay)
        self.scanner.admitted += jobs
        return jobs


class LimitKeyScanner:
    def __init__(self, task_partition: TaskPartition, tenant: str | None) -> None:
        self.task_partition = task_partition
        self.task_name = task_partition.task_name
        self.is_remote = task_partition.partition.runner == ExecutorType.REMOTE
        # A worker that lacks the task claims its jobs only to report that.
        self.definition = definition = keys.find_definition(task_partition.task_name, task_partition.traits)
        self.shared_names = definition.limits.lock_names if definition else set()
        self.next_scan_at = math.inf
        self.admitted: list[ClaimedJob] = []
        self._tenant = tenant
        self._cursor = _cursors.get(
            (task_partition.partition, task_partition.task_name, tenant), _ScanCursor()
        )
        self._rate_available_at: dict[str, float] = {}
        self._has_multiple_pages = False

    def find_eligible_keys(self, quota_set: QuotaSet, limit: int) -> list[EligibleKey]:
        """Return the eligible keys after the cursor. All scanners of a claim share `quota_set`."""
        now = quota_set.now
        if self._is_task_blocked(quota_set):
            return []
        # Without the task, its limit is unknown. Assume the strictest, which preserves the order of any key.
        ordered = not self.definition or self.definition.limits.is_ordered
        skip_stopped = not self.definition or self.definition.limits.stops_on_dead_letter
        started_at, page_size = time.monotonic(), max(limit, _MIN_KEY_BATCH_SIZE)
        while True:
            next_jobs, after = limits.get_next_jobs(
                self.task_partition, self._tenant, self._cursor.after, page_size, ordered, skip_stopped
            )
            self._has_multiple_pages |= bool(after)
            eligible_keys = self._filter_eligible(next_jobs, quota_set, ordered)
            is_scan_complete = not after and self._cursor.all_blocked
            all_blocked = not after or (self._cursor.all_blocked and not eligible_keys)
            self._cursor = self._cursor._replace(after=after, all_blocked=all_blocked)
            if eligible_keys or is_scan_complete:
                return eligible_keys
            if (elapsed := time.monotonic() - started_at) > _MAX_SCAN_SECONDS:
                # Yield the thread to other partitions.
                self._schedule_scan(now + 5 * elapsed)
                return []
            page_size = max(page_size, _BLOCKED_KEY_BATCH_SIZE)

    def save_cursor(self, now: float) -> None:
        """Save the cursor and, if the keys exceed one page, throttle those with a long rate limit wait."""
        if len(_cursors) > _MAX_CURSORS:
            _cursors.clear()
        if not (self.definition or self.is_remote) and any(
            keys.get_slot(job.gate or "") for job in self.admitted
        ):
            self._cursor = self._cursor._replace(reported_at=now)
        _cursors[self.task_partition.partition, self.task_name, self._tenant] = self._cursor
        throttle_until = {
            limit_key: min(available_at, now + _MAX_THROTTLE_SECONDS)
            for limit_key, available_at in self._rate_available_at.items()
            if available_at > now + _MIN_THROTTLE_SECONDS
        }
        if self._has_multiple_pages and throttle_until:
            backlogs = limits.get_key_backlogs(
                self.task_partition, None, throttle_until, _MAX_JOBS_TO_THROTTLE
            )
            if small_backlogs := {
                limit_key: throttle_until[limit_key]
                for limit_key, (job_count, _) in backlogs.items()
                if job_count < _MAX_JOBS_TO_THROTTLE
            }:
                with database.atomic():
                    timers.throttle_keys(self.task_partition.partition, self.task_name, small_backlogs)

    def _schedule_scan(self, timestamp: float) -> None:
        self.next_scan_at = min(self.next_scan_at, timestamp)

    def _is_task_blocked(self, quota_set: QuotaSet) -> bool:
        """Return whether a limit without a key is exhausted, in which case no key needs scanning."""
        if not self.definition:
            report_at = self._cursor.reported_at + _MISSING_TASK_INTERVAL_SECONDS
            if is_blocked := self._cursor.reported_at <= quota_set.now < report_at:
                self._schedule_scan(report_at)
            return is_blocked
        for bound in self.definition.limits.bound:
            if not bound.is_keyed:
                quota = quota_set.load_quotas(bound, [bound.keyless_digest])[bound.keyless_digest]
                if not quota.remaining:
                    self._schedule_scan(quota.available_at)
                    return True
        return False

    def _filter_eligible(
        self, next_jobs: list[NextJob], quota_set: QuotaSet, ordered: bool
    ) -> list[EligibleKey]:
        eligible_keys = [
            EligibleKey(
                self, next_job, [], is_ordered=ordered and keys.get_slot(next_job.limit_key) is not None
            )
            for next_job in next_jobs
        ]
        if not (definition := self.definition):
            for eligible_key in eligible_keys:
                if slot := keys.get_slot(eligible_key.next_job.limit_key):
                    eligible_key.quotas.append(quota_set.get_unknown_slot_quota(slot))
            return eligible_keys
        task_limits = definition.limits
        for bound in task_limits.bound:
            digests = [
                keys.get_digest(bound, eligible_key.next_job.limit_key) for eligible_key in eligible_keys
            ]
            # An ordered key has a next job only while nothing runs in its slot.
            is_slot_idle = ordered and bound is task_limits.slot
            quotas = quota_set.load_quotas(bound, list(filter(None, digests)), is_slot_idle)
            admitted_keys = []
            for eligible_key, digest in zip(eligible_keys, digests, strict=True):
                if digest:
                    if not (quota := quotas[digest]).remaining:
                        self._schedule_scan(quota.available_at)
                        if isinstance(quota, RateQuota):
                            self._rate_available_at[eligible_key.next_job.limit_key] = quota.available_at
                        continue
                    eligible_key.quotas.append(quota)
                admitted_keys.append(eligible_key)
            eligible_keys = admitted_keys
        return self._filter_ready_batches(definition, eligible_keys, quota_set.now)

    def _filter_ready_batches(
        self, definition: TaskDefinition, eligible_keys: list[EligibleKey], now: float
    ) -> list[EligibleKey]:
        for eligible_key in eligible_keys:
            # One call per claim, because the claim time identifies a batch. The limit key decides this,
            # because it outlives a change to the task.
            if keys.is_batched(eligible_key.next_job.limit_key):
                eligible_key.quotas.append(Quota(1))
        if not definition.batch or self.task_partition.partition.runner == ExecutorType.ISOLATED:
            return eligible_keys
        limit_keys = [eligible_key.next_job.limit_key for eligible_key in eligible_keys]
        backlogs, ready = (
            limits.get_key_backlogs(self.task_partition, self._tenant, limit_keys, definition.batch.size),
            [],
        )
        for eligible_key in eligible_keys:
            eligible_key.batch_size = keys.get_batch_size(definition, eligible_key.next_job.limit_key)
            count, oldest = backlogs.get(eligible_key.next_job.limit_key, (0, math.inf))
            if count >= eligible_key.batch_size or oldest + definition.batch.wait <= now:
                ready.append(eligible_key)
            else:
                self._schedule_scan(oldest + definition.batch.wait)
        return ready
