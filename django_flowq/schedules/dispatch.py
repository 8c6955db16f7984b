"""Turns due schedules into jobs. `maintenance` calls it.

A schedule's row is locked while its jobs are inserted and `next_run_at` is advanced, in one transaction. So
each occurrence gets exactly one job, however many workers try and wherever one of them crashes.
"""

import logging
import random
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Any, NamedTuple
from uuid import UUID

from django.db import InterfaceError, OperationalError
from django.db.models import QuerySet

from django_flowq import encryption, json_codec
from django_flowq.db import database, locks, querysets
from django_flowq.db.queries import schedules
from django_flowq.events import wakeups
from django_flowq.exceptions import DecryptionError, UnknownTask
from django_flowq.jobs import failures
from django_flowq.jobs.rows import enqueue_internal, mark_encrypted
from django_flowq.models import Job, Schedule
from django_flowq.models.schedule import IS_ACTIVE
from django_flowq.schedules import recurrence
from django_flowq.tasks import redaction, registry
from django_flowq.tasks.factory import define_remote_task
from django_flowq.tasks.task import Call, Task
from django_flowq.validators import to_utc

logger = logging.getLogger("django_flowq")

RETRY_INTERVAL = timedelta(seconds=15)
# How long a worker that lacks a stalled schedule's task defers to workers that may have it.
LEFT_TO_OTHERS = timedelta(seconds=5)
_SCHEDULE_BATCH_SIZE = 1_000
_JOB_BATCH_SIZE = 10_000


class CallFactory:
    """Builds the calls for one batch of schedules, resolving each task and set of options once."""

    def __init__(self) -> None:
        self._tasks: dict[tuple[str, bool], Task[Any, Any] | None] = {}
        self._configured: dict[tuple[Task[Any, Any], str, str], Task[Any, Any]] = {}

    def get_dispatch_error(self, schedule: Schedule) -> str | None:
        """Return why this process's code cannot dispatch `schedule`, or None.

        Another deploy's may be able to.
        """
        task = self._get_task(schedule)
        if task is None:
            return f"The running code has no task named {schedule.task_name!r}."
        if schedule.is_declared and not task.definition.schedule:
            return "The running code no longer declares this schedule."
        return None

    def build_call(self, schedule: Schedule) -> Call:
        """Build the call without revalidating its payload.

        An invalid one becomes a dead letter, for replay.
        """
        problem = self.get_dispatch_error(schedule)
        if problem or (task := self._get_task(schedule)) is None:
            raise UnknownTask(problem)
        key = (task, schedule.tenant, json_codec.encode(schedule.options))
        if key not in self._configured:
            self._configured[key] = task.using(tenant=schedule.tenant, **schedule.job_options)
        links = mark_encrypted(None) if schedule.is_encrypted else None
        return Call(
            self._configured[key], json_codec.encode(schedule.payload), None, links, schedule.payload_types
        )

    def _get_task(self, schedule: Schedule) -> Task[Any, Any] | None:
        name, by_pattern = key = schedule.task_name, "by_pattern" in (schedule.traits or {})
        if key not in self._tasks:
            task = _find_task(schedule)
            # A name accepted through a REMOTE_TASKS pattern must not run Python code that only this process
            # has.
            if task and by_pattern and not task.definition.remote:
                task = define_remote_task(name, {})
            self._tasks[key] = task
        return self._tasks[key]


def get_running_schedule_ids(schedules: Collection[Schedule]) -> set[UUID]:
    """Return the ids of the `schedules` that have skip_if_running=True and an unfinished job."""
    if not (schedule_ids := [schedule.id for schedule in schedules if schedule.skip_if_running]):
        return set()
    unfinished = database.get_queryset(Job).filter(
        querysets.InArray("schedule_id", schedule_ids), schedule__isnull=False, finished_at=None
    )
    return set(unfinished.values_list("schedule_id", flat=True))


def _find_task(schedule: Schedule) -> Task[Any, Any] | None:
    if task := registry.find_task(schedule.task_name, schedule.traits):
        return task
    with suppress(UnknownTask):
        # A remote task that is named only by a REMOTE_TASKS pattern.
        return registry.get_task(schedule.task_name)
    return None


class Dispatch(NamedTuple):
    schedule: Schedule
    calls: list[Call]
    next_run_at: datetime


def get_due_times() -> QuerySet[Schedule, Any]:
    return Schedule.objects.filter(IS_ACTIVE).order_by("next_run_at").values_list("next_run_at")


def get_retry_times() -> QuerySet[Schedule, Any]:
    return Schedule.objects.filter(retry_at__isnull=False).order_by("retry_at").values_list("retry_at")


def dispatch_due_schedules(now: datetime) -> int:
    return _dispatch_batch(
        database.get_queryset(Schedule).filter(IS_ACTIVE, next_run_at__lte=now).order_by("next_run_at"), now
    )


def retry_stalled_schedules(now: datetime) -> int:
    stalled = database.get_queryset(Schedule).filter(retry_at__lte=now).order_by("retry_at")
    factory = CallFactory()
    schedule_ids = [
        schedule.id
        for schedule in stalled.only("task_name", "traits", "is_declared", "retry_at")[:_SCHEDULE_BATCH_SIZE]
        if not factory.get_dispatch_error(schedule) or now - to_utc(schedule.retry_at) >= LEFT_TO_OTHERS
    ]
    return _dispatch_batch(stalled.filter(querysets.InArray("id", schedule_ids)), now) if schedule_ids else 0


def _dispatch_batch(due: QuerySet[Schedule], now: datetime) -> int:
    factory = CallFactory()
    dispatches: list[Dispatch] = []
    problems: defaultdict[str, list[Schedule]] = defaultdict(list)
    with database.atomic():
        batch = list(due.select_for_update(skip_locked=True)[:_SCHEDULE_BATCH_SIZE])
        running_ids = get_running_schedule_ids(batch)
        job_count = 0
        for schedule in batch:
            try:
                if problem := factory.get_dispatch_error(schedule):
                    problems[problem].append(schedule)
                    continue
                dispatches.append(
                    _plan_dispatch(schedule, factory.build_call(schedule), schedule.id in running_ids, now)
                )
            except Exception as error:
                problems[_describe_error(error, schedule)].append(schedule)
            else:
                if (job_count := job_count + len(dispatches[-1].calls)) >= _JOB_BATCH_SIZE:
                    break
        dispatches = _enqueue_dispatches(dispatches, problems)
        schedules.advance_schedules(
            {dispatch.schedule.id: dispatch.next_run_at for dispatch in dispatches if dispatch.calls}, now
        )
        schedules.advance_schedules(
            {dispatch.schedule.id: dispatch.next_run_at for dispatch in dispatches if not dispatch.calls},
            None,
        )
        for problem, stalled in problems.items():
            _mark_stalled(stalled, problem, now)
    return len(dispatches) + sum(map(len, problems.values()))


def _plan_dispatch(schedule: Schedule, call: Call, is_running: bool, now: datetime) -> Dispatch:
    occurrences, next_run_at = recurrence.get_due_occurrences(
        recurrence.Recurrence.from_schedule(schedule), schedule.catch_up, to_utc(schedule.next_run_at), now
    )
    if schedule.skip_if_running:
        occurrences = () if is_running else occurrences[-1:]
    if is_running:
        logger.info("The schedule %r skips a run, because its last job is unfinished.", schedule.name)
    calls = [
        call.with_links(
            schedule_id=schedule.id, scheduled_for=occurrence, **_build_jitter_columns(schedule, call, now)
        )
        for occurrence in occurrences
    ]
    return Dispatch(schedule, calls, next_run_at)


def _build_jitter_columns(schedule: Schedule, call: Call, now: datetime) -> dict[str, datetime]:
    if not schedule.jitter:
        return {}
    start = now + timedelta(seconds=random.uniform(0, schedule.jitter))
    # Jitter must not shorten the job's `start_by` window.
    start_by = call.task.option_overrides.get("start_by")
    return {"run_after": start} | ({"start_by": start + start_by} if isinstance(start_by, timedelta) else {})


def _enqueue_dispatches(
    dispatches: list[Dispatch], problems: defaultdict[str, list[Schedule]]
) -> list[Dispatch]:
    """Enqueue the jobs and return the stored `dispatches`. On error, bisect to isolate failing schedules."""
    if not (batch := [call for dispatch in dispatches for call in dispatch.calls]):
        return dispatches
    try:
        with database.atomic(savepoint=True):
            enqueue_internal(batch)
    except Exception as error:
        if isinstance(error, OperationalError | InterfaceError) and not locks.is_lock_timeout(error):
            raise
        if middle := len(dispatches) // 2:
            return _enqueue_dispatches(dispatches[:middle], problems) + _enqueue_dispatches(
                dispatches[middle:], problems
            )
        problems[_describe_error(error, dispatches[0].schedule)].append(dispatches[0].schedule)
        return []
    return dispatches


def _mark_stalled(stalled: list[Schedule], problem: str, now: datetime) -> None:
    """Set `retry_at` and keep the occurrence. Other workers, which may have newer code, retry immediately."""
    if newly_stalled_ids := [schedule.id for schedule in stalled if schedule.retry_at is None]:
        database.get_queryset(Schedule).filter(querysets.InArray("id", newly_stalled_ids)).update(
            retry_at=now
        )
        wakeups.notify_on_commit([wakeups.MAINTENANCE_TOPIC])
    if retried := [schedule for schedule in stalled if schedule.retry_at is not None]:
        is_encrypted = any(schedule.is_encrypted for schedule in retried)
        error = encryption.encrypt_message(problem) if is_encrypted else problem
        database.get_queryset(Schedule).filter(
            querysets.InArray("id", [schedule.id for schedule in retried])
        ).update(retry_at=now + RETRY_INTERVAL, error=error)
    for schedule in retried:
        if schedule.error != problem:
            logger.error("The schedule %r cannot fire. %s", schedule.name, problem)


def _describe_error(error: Exception, schedule: Schedule) -> str:
    if isinstance(error, DecryptionError):
        return str(error)
    if locks.is_lock_timeout(error):
        return "An open transaction holds the key of its job, or has locked the job that has the key."
    return redaction.redact_arguments(
        failures.build_failure(error, None).summary, schedule.payload, schedule.sensitive
    )
