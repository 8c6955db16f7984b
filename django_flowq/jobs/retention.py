"""Deletes finished jobs after the retention period. The maintenance thread and `flowq prune` call it."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from datetime import datetime, timedelta
from uuid import UUID

from django.db.models import Q, QuerySet

from django_flowq import conf
from django_flowq.db import clock, database, querysets
from django_flowq.internals import django as django_internals
from django_flowq.jobs import owners
from django_flowq.jobs.references import find_referenced_keys
from django_flowq.models import DeadLetter, ErasedTenant, Job, MinuteCounter
from django_flowq.models.job import get_dependent_models
from django_flowq.tasks import registry
from django_flowq.validators import to_utc

_SCAN_BATCH_SIZE = 5_000
_COUNTER_RETENTION = timedelta(days=8)


def prune_finished(older_than: float | None = None) -> Iterator[int]:
    """Delete work that finished over `older_than` seconds ago, yielding each batch's count of jobs.

    A task's own `retention` takes precedence over `older_than`, whose default is the RETENTION setting.
    """
    now = clock.now()
    for expired_rows in (
        database.get_queryset(MinuteCounter).filter(minute__lt=now - _COUNTER_RETENTION),
        database.get_queryset(ErasedTenant).filter(expires_at__lt=now),
    ):
        if expired_rows.exists():
            django_internals.delete_rows(expired_rows)
    seconds = conf.get_settings().retention if older_than is None else older_than
    periods = {task.definition.retention for task in list(registry.tasks.values())} - {0, math.inf} | {
        seconds
    }
    if (shortest := min((period for period in periods if period is not None), default=None)) is not None:
        yield from _prune_jobs(now, seconds, now - timedelta(seconds=shortest))
    if seconds is not None:
        yield from owners.prune_finished(now - timedelta(seconds=seconds))


def _prune_jobs(now: datetime, default_seconds: float | None, scan_until: datetime) -> Iterator[int]:
    # Ids sort by age, so the primary key finds old jobs and no index on finished_at slows every completion.
    jobs = database.get_queryset(Job).order_by("id")
    while first_id := jobs.values_list("id", flat=True).first():
        last_row = jobs.values_list("id", "created_at")[_SCAN_BATCH_SIZE - 1 : _SCAN_BATCH_SIZE].first()
        window = jobs.filter(id__range=(first_id, last_row[0])) if last_row else jobs
        if ids_to_delete := _find_expired_ids(window, now, default_seconds):
            with database.atomic():
                deleted_count = delete_jobs(ids_to_delete)
            yield deleted_count
        if not last_row or to_utc(last_row[1]) >= scan_until:
            return
        if not ids_to_delete:
            # So that the maintenance thread does its other work during a long scan.
            yield 0
        jobs = database.get_queryset(Job).order_by("id").filter(id__gt=last_row[0])


def _find_expired_ids(jobs: QuerySet[Job], now: datetime, default_seconds: float | None) -> set[UUID]:
    may_have_expired = Q(traits__has_key="retention", finished_at__isnull=False)
    if default_seconds is not None:
        may_have_expired |= Q(finished_at__lt=now - timedelta(seconds=default_seconds))
    ids_by_cutoff: defaultdict[datetime, list[UUID]] = defaultdict(list)
    candidates = jobs.filter(may_have_expired, step=None)
    for job_id, finished_at, traits in candidates.values_list("id", "finished_at", "traits"):
        seconds = (traits or {}).get("retention", default_seconds)
        if (
            finished_at
            and seconds is not None
            and to_utc(finished_at) < (cutoff := now - timedelta(seconds=seconds))
        ):
            ids_by_cutoff[cutoff].append(job_id)
    # A replay restarts the retention period, because the job still holds the work's idempotency key.
    return {
        job_id
        for cutoff, job_ids in ids_by_cutoff.items()
        for job_id in set(job_ids).difference(get_retained_ids(job_ids, cutoff))
    }


def get_retained_ids(job_ids: Collection[UUID], replayed_before: datetime | None = None) -> set[UUID]:
    """Return the `job_ids` that must not be deleted.

    A job is retained if its dead letter was not replayed before `replayed_before`, or if a project's row
    refers to the job or its dead letter, or if its parent job exists.
    """
    letters = list(
        database.get_queryset(DeadLetter)
        .filter(querysets.InArray("job_id", job_ids))
        .values_list("id", "job_id", "replayed_at")
    )
    referenced_letter_ids = find_referenced_keys(DeadLetter, [letter_id for letter_id, *_ in letters])
    return find_referenced_keys(Job, job_ids) | {
        job_id
        for letter_id, job_id, replayed_at in letters
        if letter_id in referenced_letter_ids
        or not replayed_at
        or (replayed_before and to_utc(replayed_at) >= replayed_before)
    }


def delete_jobs(job_ids: Collection[UUID]) -> int:
    """Delete finished jobs and flowq's rows that refer to them. Call it inside a transaction.

    It bypasses Django's collector, which would cascade into a project's row that was inserted concurrently.
    """
    alias = database.get_alias()
    unlocked = (
        database.get_queryset(Job)
        .filter(querysets.InArray("id", job_ids))
        .select_for_update(skip_locked=True)
    )
    job_ids = list(unlocked.values_list("id", flat=True))
    database.get_queryset(DeadLetter).filter(querysets.InArray("replay_job_id", job_ids)).update(
        replay_job=None
    )
    for model in get_dependent_models():
        django_internals.delete_rows(
            model._base_manager.using(alias).filter(querysets.InArray("job_id", job_ids))
        )
    return django_internals.delete_rows(database.get_queryset(Job).filter(querysets.InArray("id", job_ids)))
