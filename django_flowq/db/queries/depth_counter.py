"""The count of waiting jobs in a queue that has a capacity, for backpressure. It costs the same at any depth.

The count is the sum of the queue's DepthChange rows.
"""

import time
from collections.abc import Mapping

from django_flowq.db import database, locks, querysets
from django_flowq.internals import django as django_internals
from django_flowq.models import DepthChange
from django_flowq.models.job import ExecutorType, Stage

_COMPACTION_THRESHOLD_ROWS = 50
# A recount corrects changes that bypassed the counter, such as those of a process with other settings.
# The next is due after this multiple of its own duration, which is smaller before a job is rejected.
_RECOUNT_INTERVAL_FACTOR = 2_000
_FULL_RECOUNT_INTERVAL_FACTOR = 100
_QUEUE_CHANGES_SQL = "FROM flowq_depth_change WHERE queue_name = %(queue_name)s"


def add_depth_changes(change_by_queue: Mapping[str, int]) -> None:
    """Call it in the transaction that changes the jobs."""
    for queue_name, change in change_by_queue.items():
        if change:
            _insert_change(queue_name, change)


def get_waiting_count(queue_name: str, capacity: int) -> int:
    """Return the committed count, plus the changes of this transaction."""
    ((depth, row_count, recount_at, recount_if_full_at),) = database.fetch_all(
        "SELECT coalesce(sum(change), 0), count(*), max(recount_at), max(recount_if_full_at) "
        + _QUEUE_CHANGES_SQL,
        {"queue_name": queue_name},
    )
    if row_count > _COMPACTION_THRESHOLD_ROWS:
        database.after_commit(lambda: _compact_changes(queue_name))
    if depth < 0 or time.time() >= ((recount_if_full_at if depth > capacity else recount_at) or 0):
        return _recount_jobs(queue_name, int(depth), is_counter_valid=bool(recount_at) and depth >= 0)
    return int(depth)


def _recount_jobs(queue_name: str, counter_value: int, is_counter_valid: bool) -> int:
    runners = ", ".join(map(str, ExecutorType.values))
    counts = " + ".join(
        f"(SELECT count(*) FROM flowq_job WHERE stage = {stage:d} AND runner IN ({runners}) "
        "AND queue_name = %(queue_name)s)"
        for stage in Stage
    )
    with database.atomic():
        # Two concurrent corrections of one error would introduce another.
        has_lock = database.get_backend().try_acquire_lock(f"recount {queue_name}")
        if is_counter_valid and not has_lock:
            return counter_value
        started_at = time.time()
        # One statement, so that the jobs and the counter are read from one snapshot.
        ((depth, change_sum),) = database.fetch_all(
            f"SELECT {counts}, (SELECT coalesce(sum(change), 0) {_QUEUE_CHANGES_SQL})",
            {"queue_name": queue_name},
        )
        duration = max(time.time() - started_at, 0)
        if has_lock:
            _insert_change(
                queue_name,
                int(depth - change_sum),
                recount_at=started_at + _RECOUNT_INTERVAL_FACTOR * duration,
                recount_if_full_at=started_at + _FULL_RECOUNT_INTERVAL_FACTOR * duration,
            )
    return int(depth)


def _compact_changes(queue_name: str) -> None:
    """Replace the queue's unlocked DepthChange rows with one row that holds their sum."""
    table = database.get_queryset(DepthChange)
    with locks.atomic_read_committed():
        unlocked = table.filter(queue_name=queue_name).select_for_update(skip_locked=True)
        if rows := list(unlocked.values_list("id", "change", "recount_at", "recount_if_full_at")):
            row_ids, changes, recount_at, recount_if_full_at = zip(*rows, strict=True)
            django_internals.delete_rows(table.filter(querysets.InArray("id", row_ids)))
            _insert_change(queue_name, sum(changes), max(recount_at), max(recount_if_full_at))


def _insert_change(
    queue_name: str, change: int, recount_at: float = 0, recount_if_full_at: float = 0
) -> None:
    with database.get_connection().cursor() as cursor:
        cursor.execute(
            "INSERT INTO flowq_depth_change (queue_name, change, recount_at, recount_if_full_at) "
            "VALUES (%s, %s, %s, %s)",
            [queue_name, change, recount_at, recount_if_full_at],
        )
