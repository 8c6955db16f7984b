"""The list of time-driven work. The worker's maintenance thread and `testing.drain` run it.

Finding that nothing is due takes one statement.
"""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

from django.db.models import QuerySet

from django_flowq.db import query_cache
from django_flowq.durable import suspensions
from django_flowq.jobs import cancel, deadlines, remote_leases, scheduling
from django_flowq.limits import timers
from django_flowq.schedules import dispatch
from django_flowq.workflows import timeouts


@dataclass(frozen=True)
class MaintenanceTask:
    """Work that becomes due with time. Every worker runs it, so it must be safe to run concurrently."""

    get_due_times: Callable[[], QuerySet[Any, Any]]
    """Returns one indexed column of timestamps, earliest first, with no NULL. It is compiled only once."""

    run: Callable[[datetime], int]
    """Takes the current time, processes a bounded batch and returns its size. It is repeated while due."""


CANCEL_REQUESTS = MaintenanceTask(cancel.get_request_times, cancel.process_requests)
JOB_TASKS = (
    MaintenanceTask(scheduling.get_due_times, scheduling.promote_jobs),
    CANCEL_REQUESTS,
    MaintenanceTask(suspensions.get_request_times, suspensions.process_requests),
    MaintenanceTask(suspensions.get_due_times, suspensions.resume_due_jobs),
    MaintenanceTask(remote_leases.get_expiry_times, remote_leases.expire_leases),
    MaintenanceTask(timers.get_due_times, timers.process_due_timers),
    MaintenanceTask(deadlines.get_escalation_times, deadlines.escalate_jobs),
    # First, because a deferred outcome may complete a workflow whose deadline has passed since.
    MaintenanceTask(timeouts.get_deferred_outcome_times, timeouts.apply_deferred_outcomes),
    MaintenanceTask(timeouts.get_wait_deadlines, timeouts.time_out_waits),
    MaintenanceTask(timeouts.get_workflow_deadlines, timeouts.time_out_workflows),
)
SCHEDULE_TASKS = (
    MaintenanceTask(dispatch.get_due_times, dispatch.dispatch_due_schedules),
    MaintenanceTask(dispatch.get_retry_times, dispatch.retry_stalled_schedules),
)
# Not in JOB_TASKS, because it recurs for as long as a parent waits, and `drain(advance=True)` must end.
_POLL_CHILDREN = MaintenanceTask(suspensions.get_poll_times, suspensions.poll_children)
ALL_TASKS = (*SCHEDULE_TASKS, *JOB_TASKS, _POLL_CHILDREN)


class DueTasks(NamedTuple):
    now: datetime
    tasks: list[MaintenanceTask]
    # When the earliest of the other tasks becomes due.
    next_due_at: datetime | None


def get_due_tasks(tasks: tuple[MaintenanceTask, ...] = ALL_TASKS) -> DueTasks:
    now, due_times = query_cache.get_next_due_times([task.get_due_times for task in tasks])
    due_tasks = [task for task, due_at in zip(tasks, due_times, strict=True) if due_at and due_at <= now]
    return DueTasks(
        now, due_tasks, min((due_at for due_at in due_times if due_at and due_at > now), default=None)
    )
