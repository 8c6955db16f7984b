"""Ends jobs that are still waiting. `cancel`, `backpressure`, `deadlines` and `workflows` call it."""

from collections.abc import Collection
from uuid import UUID

from django_flowq import signals
from django_flowq.db import database, querysets
from django_flowq.db.queries import stages
from django_flowq.db.records import Failure
from django_flowq.jobs import dead_letters, transitions
from django_flowq.jobs.dead_letters import FailedJob
from django_flowq.models import Job
from django_flowq.models.attempt import Outcome
from django_flowq.models.dead_letter import Reason
from django_flowq.models.job import JobStatus
from django_flowq.signals import Event


def terminate_waiting_jobs(
    job_ids: Collection[UUID],
    message: str,
    signal: Event = signals.job_cancelled,
    dead_letter_reason: Reason | None = None,
    *,
    skip_locked: bool = False,
) -> list[UUID]:
    """Cancel the waiting jobs among `job_ids`, or with `dead_letter_reason` fail them. Return their ids.

    With `skip_locked`, or if any job is owned, locked rows are skipped and the caller must retry them.
    """
    status = JobStatus.FAILED if dead_letter_reason else JobStatus.CANCELLED
    with database.atomic():
        # The caller may hold a parent's lock, for which the transaction that locked its job may be waiting.
        skip_locked = skip_locked or any(stages.get_column_values("step_id", job_ids))
        if not (rows := stages.terminate_jobs(job_ids, status.value, message, skip_locked=skip_locked)):
            return []
        terminated_ids = [row.id for row in rows]
        if dead_letter_reason:
            failure = Failure(Outcome.FAILED, message)
            jobs = database.get_queryset(Job).filter(querysets.InArray("id", terminated_ids)).defer("payload")
            dead_letters.create_dead_letters([FailedJob(job, dead_letter_reason, failure) for job in jobs])
        transitions.apply_follow_ups(transitions.describe_termination(rows, status, signal))
    return terminated_ids
