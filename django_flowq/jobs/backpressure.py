"""Enforces queue capacities for `enqueue`.

Jobs are inserted first and counted afterwards, so a deduplicated call never counts against a capacity.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from uuid import UUID

from django_flowq import conf, signals
from django_flowq.db import database, locks
from django_flowq.db.queries import stages
from django_flowq.db.queries.depth_counter import get_waiting_count
from django_flowq.exceptions import QueueFull
from django_flowq.jobs import terminate
from django_flowq.limits import depth_counter

_MIN_POLL_DELAY_SECONDS = 0.005
_MAX_POLL_DELAY_SECONDS = 0.2


class BatchExceedsCapacity(QueueFull):
    """One enqueue has more jobs than the queue's whole capacity, so trying it again cannot help."""

    category = "validation"


class _Overflow(Exception):
    def __init__(self, queue_name: str, job_count: int) -> None:
        self.queue_name, self.job_count = queue_name, job_count


def may_block() -> bool:
    return any(queue.capacity and queue.on_full == "block" for queue in conf.get_settings().queues.values())


class CapacityCheck:
    """The new jobs of one enqueue, in queues that have a capacity."""

    def __init__(self) -> None:
        self._new_ids_by_queue: defaultdict[str, list[UUID]] = defaultdict(list)
        self.has_dropped_new_job = False

    def add_jobs(self, queue_name: str, job_ids: Iterable[UUID]) -> None:
        queue, new_ids = conf.get_settings().queues[queue_name], self._new_ids_by_queue[queue_name]
        new_ids += job_ids
        if queue.on_full in ("error", "block") and len(new_ids) > (queue.capacity or 0):
            raise BatchExceedsCapacity(
                f"The queue {queue_name!r} has a capacity of {queue.capacity:,}, so it can never take more "
                "jobs than that at once. Nothing was enqueued. Enqueue fewer at a time."
            )

    def enforce[T](self, insert_jobs: Callable[[], T]) -> T:
        """Call `insert_jobs` in a transaction, then apply each queue's `on_full` policy.

        If a queue blocks, the transaction is rolled back, and `insert_jobs` is called again once there is
        capacity.
        """
        started_at, in_caller_transaction = time.monotonic(), database.get_connection().in_atomic_block
        while True:
            self._new_ids_by_queue.clear()
            try:
                with (
                    locks.atomic_read_committed()
                    if conf.get_settings().queues
                    else database.atomic(savepoint=True)
                ):
                    result = insert_jobs()
                    # In a caller's transaction, a lock would stop every other producer until its commit.
                    if not in_caller_transaction:
                        database.get_backend().acquire_locks(
                            f"capacity {queue_name}" for queue_name in self._new_ids_by_queue
                        )
                    for queue_name, job_ids in sorted(self._new_ids_by_queue.items()):
                        self._apply_overflow_policy(queue_name, job_ids)
                return result
            except _Overflow as overflow:
                last_overflow = overflow
            _wait_for_capacity(last_overflow.queue_name, last_overflow.job_count, started_at)

    def _apply_overflow_policy(self, queue_name: str, job_ids: list[UUID]) -> None:
        capacity, on_full = (
            depth_counter.get_capacity(queue_name) or 0,
            conf.get_settings().queues[queue_name].on_full,
        )
        if (
            not job_ids
            or (excess_count := min(get_waiting_count(queue_name, capacity) - capacity, len(job_ids))) <= 0
        ):
            return
        if on_full in ("error", "block"):
            raise _Overflow(queue_name, len(job_ids))
        ids_to_drop = (
            _lock_displaced_jobs(job_ids[-excess_count:], queue_name)
            if on_full == "drop_oldest"
            else job_ids[-excess_count:]
        )
        message = f"Dropped: the queue {queue_name!r} was at its capacity of {capacity:,} ({on_full})."
        terminate.terminate_waiting_jobs(ids_to_drop, message, signals.job_dropped)
        self.has_dropped_new_job |= not set(ids_to_drop).isdisjoint(job_ids)


def _lock_displaced_jobs(new_ids: list[UUID], queue_name: str) -> list[UUID]:
    """Lock, for each of `new_ids`, its tenant's oldest job that has not run, which may be that job itself."""
    tenants = Counter(stages.get_column_values("tenant", new_ids))
    return [
        job_id
        for tenant, job_count in tenants.items()
        for job_id in stages.lock_oldest_droppable(queue_name, tenant, job_count)
    ]


def _wait_for_capacity(queue_name: str, job_count: int, started_at: float) -> None:
    queue, delay = conf.get_settings().queues[queue_name], _MIN_POLL_DELAY_SECONDS
    capacity = queue.capacity or 0
    # On SQLite no worker could free capacity while the caller's transaction is open.
    may_wait = queue.on_full == "block" and not database.blocks_other_writers()
    while True:
        has_capacity = get_waiting_count(queue_name, capacity - job_count) + job_count <= capacity
        if not may_wait or (remaining_seconds := started_at + queue.block_timeout - time.monotonic()) <= 0:
            wait_description = f" and stayed so for {queue.block_timeout:g} s" if may_wait else ""
            raise QueueFull(
                f"The queue {queue_name!r} is at its capacity of {capacity:,}{wait_description}. "
                "Nothing was enqueued. Try again later, or add workers."
            )
        if has_capacity:
            return
        time.sleep(min(delay, remaining_seconds))
        delay = min(2 * delay, _MAX_POLL_DELAY_SECONDS)
