"""Pauses, resumes, runs and deletes a schedule. Called by the methods of Schedule."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from django_flowq.db import clock, database, querysets
from django_flowq.events import wakeups
from django_flowq.exceptions import InvalidState
from django_flowq.jobs import enqueue
from django_flowq.models import Job, Schedule
from django_flowq.schedules import dispatch
from django_flowq.schedules.recurrence import INVALID_RULE_ERRORS, Recurrence
from django_flowq.validators import to_utc


def pause_schedule(schedule: Schedule) -> None:
    with _lock_schedule(schedule):
        _update_columns(schedule, paused=True, retry_at=None)


def resume_schedule(schedule: Schedule) -> None:
    with _lock_schedule(schedule):
        if not schedule.paused:
            return
        next_run_at, now = to_utc(schedule.next_run_at), clock.now()
        # An invalid rule stalls, with its error, when a worker dispatches it.
        with suppress(*INVALID_RULE_ERRORS):
            next_run_at = (
                next_run_at
                if next_run_at > now
                else Recurrence.from_schedule(schedule).get_next_occurrence(now, next_run_at)
            )
        _update_columns(schedule, paused=False, next_run_at=next_run_at, error="")
        wakeups.notify_on_commit([wakeups.MAINTENANCE_TOPIC])


def run_schedule_now(schedule: Schedule) -> Job:
    factory = dispatch.CallFactory()
    with _lock_schedule(schedule):
        if problem := factory.get_dispatch_error(schedule):
            raise InvalidState(f"The schedule {schedule.name!r} cannot run. {problem}")
        if dispatch.get_running_schedule_ids([schedule]):
            raise InvalidState(
                f"The schedule {schedule.name!r} has skip_if_running=True and an unfinished job. "
                "Wait for that job, or cancel it."
            )
        now = clock.now()
        job = enqueue.enqueue(
            factory.build_call(schedule).with_links(schedule_id=schedule.id, scheduled_for=now)
        )
        _update_columns(schedule, last_enqueued_at=now)
    return job


def delete_schedule(schedule: Schedule) -> tuple[int, dict[str, int]]:
    if schedule.is_declared and not dispatch.CallFactory().get_dispatch_error(schedule):
        raise InvalidState(
            f"The schedule {schedule.name!r} is declared in code, so a worker would create it again. "
            "Pause it, or remove the declaration."
        )
    with database.atomic():
        deleted = database.get_queryset(Schedule).filter(id=schedule.id).delete()
        # Waiting for a job's row could deadlock with the worker that is finalizing it.
        unlocked = (
            database.get_queryset(Job).filter(schedule_id=schedule.id).select_for_update(skip_locked=True)
        )
        database.get_queryset(Job).filter(
            querysets.InArray("id", unlocked.values_list("id", flat=True))
        ).update(schedule=None)
    return deleted


@contextmanager
def _lock_schedule(schedule: Schedule) -> Iterator[None]:
    """Reload `schedule` and lock its row.

    The savepoint keeps an error from aborting the outer transaction.
    """
    with database.atomic(savepoint=True):
        try:
            schedule.refresh_from_db(from_queryset=database.get_queryset(Schedule).select_for_update())
        except Schedule.DoesNotExist:
            raise InvalidState(f"The schedule {schedule.name!r} has been deleted.") from None
        yield


def _update_columns(schedule: Schedule, **columns: object) -> None:
    database.get_queryset(Schedule).filter(id=schedule.id).update(**columns)
    schedule.refresh_from_db(using=database.get_alias(), fields=list(columns))
