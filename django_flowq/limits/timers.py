"""Timers that wake a partition, release throttled jobs or move a paused tenant's jobs.

The claim and `pause` create them, and a maintenance task calls `process_due_timers`.
"""

from collections.abc import Collection, Mapping
from datetime import UTC, datetime
from typing import Any

from django.db.models import QuerySet

from django_flowq.db import clock, database, querysets
from django_flowq.db.partitions import Partition
from django_flowq.db.queries import limits, stages
from django_flowq.events import wakeups
from django_flowq.internals import django as django_internals
from django_flowq.limits import pause
from django_flowq.models import Timer
from django_flowq.models.job import ExecutorType, Stage

_TIMER_BATCH_SIZE = 500
_JOB_BATCH_SIZE = 20_000
# Timestamps are stored to the microsecond, and a timer must not fire before its condition holds.
_MARGIN_SECONDS = 2e-6


def schedule_wakeup(partition: Partition, timestamp: float) -> None:
    """Wake `partition` at the Unix time `timestamp`, unless an earlier timer exists."""
    columns = {"purpose": Timer.Purpose.WAKE, "queue_name": partition.queue_name, "runner": partition.runner}
    if (
        not database.get_queryset(Timer)
        .filter(**columns, at__lte=_to_datetime(timestamp + _MARGIN_SECONDS))
        .exists()
    ):
        database.get_queryset(Timer).create(**columns, at=_to_datetime(timestamp))
        wakeups.notify_on_commit([wakeups.MAINTENANCE_TOPIC])


def throttle_keys(partition: Partition, task_name: str, release_times: Mapping[str, float]) -> None:
    """Throttle the jobs of each limit key in `release_times` until its time. Call it inside a transaction."""
    jobs = stages.get_jobs_at_stage(Stage.LIMITED, partition.queue_name).filter(
        runner=partition.runner, task_name=task_name
    )
    stages.move_to_stage(jobs.filter(gate__in=release_times), Stage.THROTTLED, _JOB_BATCH_SIZE)
    columns = {"queue_name": partition.queue_name, "runner": partition.runner, "task_name": task_name}
    database.get_queryset(Timer).bulk_create(
        Timer(purpose=Timer.Purpose.RELEASE, gate=limit_key, at=_to_datetime(until), **columns)
        for limit_key, until in release_times.items()
    )
    wakeups.notify_on_commit([wakeups.MAINTENANCE_TOPIC])


def release_throttled_keys(task_names: Collection[str]) -> None:
    """Release the throttled jobs of these tasks now, instead of at their timers."""
    timers = database.get_queryset(Timer)
    releases = timers.filter(purpose=Timer.Purpose.RELEASE, task_name__in=task_names)
    now, columns = clock.now(), releases.values("purpose", "queue_name", "runner", "task_name", "gate")
    if timers.bulk_create((Timer(at=now, **row) for row in columns.distinct()), _TIMER_BATCH_SIZE):
        wakeups.notify_on_commit([wakeups.MAINTENANCE_TOPIC])


def wake_limited_partitions() -> None:
    """After the commit, wake every partition that has limited jobs."""
    wakeups.notify_on_commit(
        {task_partition.partition for task_partition in limits.get_task_partitions(ExecutorType.values)}
    )


def get_due_times() -> QuerySet[Timer, Any]:
    return Timer.objects.order_by("at").values_list("at")


def process_due_timers(now: datetime) -> int:
    with database.atomic():
        due = (
            database.get_queryset(Timer)
            .filter(at__lte=now)
            .order_by("at")
            .select_for_update(skip_locked=True)
        )
        moved, finished_ids = 0, []
        releases: dict[tuple[Partition, str], list[Timer]] = {}
        for timer in due[:_TIMER_BATCH_SIZE]:
            partition = Partition(timer.runner, timer.queue_name, limited=True)
            if timer.purpose == Timer.Purpose.WAKE:
                wakeups.notify_on_commit([partition])
                finished_ids.append(timer.id)
            elif timer.purpose == Timer.Purpose.RELEASE:
                releases.setdefault((partition, timer.task_name), []).append(timer)
            elif moved < _JOB_BATCH_SIZE:
                count, is_finished = pause.move_tenant_jobs(timer.queue_name, timer.tenant)
                moved += count
                finished_ids += [timer.id] * is_finished
        for (partition, task_name), timers in releases.items():
            jobs = stages.get_jobs_at_stage(Stage.THROTTLED, partition.queue_name).filter(
                runner=partition.runner, task_name=task_name, gate__in=[timer.gate for timer in timers]
            )
            moved += stages.move_to_stage(jobs, None, _JOB_BATCH_SIZE)
            remaining_keys = set(jobs.values_list("gate", flat=True).distinct())
            finished_ids += [timer.id for timer in timers if timer.gate not in remaining_keys]
            wakeups.notify_on_commit([partition])
        django_internals.delete_rows(
            database.get_queryset(Timer).filter(querysets.InArray("id", finished_ids))
        )
    return moved + len(finished_ids)


def _to_datetime(timestamp: float) -> datetime:
    return datetime.fromtimestamp(timestamp + _MARGIN_SECONDS, UTC)
