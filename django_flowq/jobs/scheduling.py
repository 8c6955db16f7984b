"""Changes when a waiting job runs.

Maintenance calls `promote_jobs` once a delay or backoff has elapsed. `Job.run_now` and the admin call the
others.
"""

from datetime import datetime
from typing import Any
from uuid import UUID

from django.db.models import Q, QuerySet

from django_flowq import validators
from django_flowq.db import clock, database, job_state, querysets
from django_flowq.db.partitions import Partition
from django_flowq.db.queries import stages
from django_flowq.jobs import durable_hooks, enqueue, transitions
from django_flowq.models import Job
from django_flowq.models.job import SUSPENDED_RUN_AFTER, Stage

_PROMOTION_BATCH_SIZE = 5_000

_UPDATE_PAGE_SIZE = 5_000
_IS_DELAYED = Q(stage=Stage.SCHEDULED.value, run_after__lt=SUSPENDED_RUN_AFTER)


def get_due_times() -> QuerySet[Job, Any]:
    return Job.objects.filter(_IS_DELAYED).order_by("run_after").values_list("run_after")


def promote_jobs(now: datetime) -> int:
    """Make a batch of the scheduled jobs that are due at `now` claimable, and return their count."""
    promoted = stages.promote_due_jobs(now, _PROMOTION_BATCH_SIZE)
    transitions.apply_follow_ups(transitions.describe_promotion(promoted))
    return len(promoted)


def run_now(jobs: QuerySet[Job]) -> int:
    """End the delay, backoff or sleep of `jobs`, and return how many had one. Limits still apply."""
    job_count = 0
    for page in querysets.iterate_id_pages(jobs, _UPDATE_PAGE_SIZE, stage=Stage.SCHEDULED.value):
        promoted = _update_waiting_jobs(page, _IS_DELAYED, run_after=clock.now(), stage=job_state.DUE_STAGE)
        transitions.apply_follow_ups(transitions.describe_promotion(promoted))
        job_count += len(promoted) + durable_hooks.get_hooks().end_sleeps(set(page).difference(promoted))
    if enqueue.observer:
        enqueue.observer([])
    return job_count


def run_job_now(job: Job) -> bool:
    was_delayed = run_now(database.get_queryset(Job).filter(id=job.id))
    job.refresh_from_db(using=database.get_alias())
    return bool(was_delayed)


def set_priority(jobs: QuerySet[Job], priority: int) -> int:
    """Set the `priority` of the waiting jobs among `jobs`, and return their count."""
    priority, job_count = validators.validate_integer("priority", priority), 0
    for page in querysets.iterate_id_pages(jobs, _UPDATE_PAGE_SIZE, stage__isnull=False):
        updated = _update_waiting_jobs(page, Q(stage__in=Stage.values), priority=priority)
        transitions.apply_follow_ups(transitions.StateChange(topics=set(updated.values())))
        job_count += len(updated)
    return job_count


def _update_waiting_jobs(job_ids: list[UUID], condition: Q, **columns: Any) -> dict[UUID, Partition]:
    """Update the jobs that still meet `condition`. A worker may have claimed the others."""
    jobs = database.get_queryset(Job)
    with database.atomic():
        waiting = jobs.filter(querysets.InArray("id", job_ids), condition).order_by("id")
        rows = waiting.select_for_update(no_key=True).values_list("id", "runner", "queue_name", "gate")
        partition_by_job = {
            job_id: Partition(executor_type, queue_name, limit_key is not None)
            for job_id, executor_type, queue_name, limit_key in rows
        }
        jobs.filter(querysets.InArray("id", partition_by_job)).update(**columns)
    return partition_by_job
