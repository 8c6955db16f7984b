"""Enforces `start_by`: raises a job's priority each time its remaining time halves, then fails it.

Maintenance calls `escalate_jobs`, and `claim` fails the jobs that it claimed too late.
"""

import math
from collections.abc import Collection
from datetime import datetime
from typing import Any
from uuid import UUID

from django.db.models import QuerySet

from django_flowq import signals
from django_flowq.db import database, querysets
from django_flowq.jobs import rows, terminate
from django_flowq.jobs.deferrals import Deferrals
from django_flowq.models import Job
from django_flowq.models.dead_letter import Reason
from django_flowq.validators import MAX_INTEGER, to_utc

# What is added to the priority once a half, a quarter and an eighth of the time is left.
_PRIORITY_BOOSTS = (0, 10, 100, 1_000)
_MAX_LEVEL = len(_PRIORITY_BOOSTS) - 1
_BATCH_SIZE = 1_000


_deferrals = Deferrals[UUID]()


def get_escalation_times() -> QuerySet[Job, Any]:
    candidates = Job.objects.filter(escalate_at__isnull=False, stage__isnull=False)
    return candidates.order_by("escalate_at").values_list("escalate_at")


def escalate_jobs(now: datetime) -> int:
    """Escalate or fail a batch of jobs whose `escalate_at` has passed, and return their count."""
    candidates = (
        database.get_queryset(Job).filter(escalate_at__lte=now, stage__isnull=False).order_by("escalate_at")
    )
    candidates = candidates.exclude(querysets.InArray("id", _deferrals.get_keys_in_backoff()))
    missed_ids, priorities = [], {}
    next_escalations: dict[UUID, datetime] = {}
    with database.atomic():
        jobs = candidates.only("run_after", "start_by", "escalate_at", "priority", "runs", "traits")
        locked_jobs = list(jobs.select_for_update(skip_locked=True, no_key=True)[:_BATCH_SIZE])
        for job in locked_jobs:
            if job.runs or not (job.start_by and job.escalate_at):
                continue
            start_by = to_utc(job.start_by)
            if start_by <= now and not job.get_traits().get(rows.RUNS_IF_LATE):
                missed_ids.append(job.id)
                continue
            window = start_by - to_utc(job.run_after)
            # How often the remaining time had halved at `escalate_at`, and has halved by `now`.
            due_level = round(_count_halvings(window.total_seconds(), start_by, to_utc(job.escalate_at)))
            level = min(
                _MAX_LEVEL, max(due_level, int(_count_halvings(window.total_seconds(), start_by, now)))
            )
            boost = _PRIORITY_BOOSTS[level] - _PRIORITY_BOOSTS[max(0, due_level - 1)]
            priorities[job.id] = min(job.priority + boost, MAX_INTEGER)
            if start_by > now:
                next_escalations[job.id] = (
                    start_by - window / 2 ** (level + 1) if level < _MAX_LEVEL else start_by
                )
        for column, changes in (("priority", priorities), ("escalate_at", next_escalations)):
            if changes:
                database.get_backend().update_column(Job, column, changes)
        fully_escalated_ids = {job.id for job in locked_jobs}.difference(next_escalations, missed_ids)
        database.get_queryset(Job).filter(querysets.InArray("id", fully_escalated_ids)).update(
            escalate_at=None
        )
    # Outside the transaction, which a lock timeout would abort.
    fail_missed_deadlines(missed_ids)
    return len(locked_jobs)


def fail_missed_deadlines(job_ids: Collection[UUID]) -> None:
    def fail_jobs(group_ids: list[UUID]) -> None:
        message = "The job did not start by its start_by time."
        terminate.terminate_waiting_jobs(
            group_ids, message, signals.job_failed, Reason.DEADLINE_MISSED, skip_locked=True
        )

    _deferrals.apply(fail_jobs, job_ids)


def _count_halvings(window_seconds: float, start_by: datetime, timestamp: datetime) -> float:
    remaining_seconds = (start_by - timestamp).total_seconds()
    return (
        min(max(0.0, math.log2(window_seconds / remaining_seconds)), _MAX_LEVEL + 1)
        if remaining_seconds > 0 and window_seconds > 0
        else _MAX_LEVEL + 1
    )
