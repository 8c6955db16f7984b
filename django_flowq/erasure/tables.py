"""Deletes the rows of erased jobs, workflows and tenants from each table. `erase` calls it.

tests/tenants/test_erasure.py fails if a model is neither deleted from here nor known to hold no such data.
"""

from collections.abc import Collection
from itertools import batched
from typing import Any
from uuid import UUID

from django.apps import apps
from django.db.models import Model

from django_flowq.db import database
from django_flowq.db.querysets import InArray
from django_flowq.erasure.related import RelatedRows
from django_flowq.internals import django as django_internals
from django_flowq.jobs import outcome_hooks, retention
from django_flowq.models import (
    CeleryChord,
    CeleryChordPart,
    CeleryResult,
    CeleryRevocation,
    DeadLetter,
    DeferredOutcome,
    Job,
    Step,
    Workflow,
)

# The prefix that Celery's key-value backends give the key of a task's result.
_CELERY_RESULT_PREFIX = "celery-task-meta-"
_KEY_BATCH_SIZE = 1_000


def get_tenant_models() -> list[type[Model]]:
    """Return the models whose rows `delete_tenant_rows` finds by their `tenant` column."""
    return [
        model
        for model in apps.get_app_config("django_flowq").get_models()
        if any(field.name == "tenant" for field in model._meta.fields)
        and not model._meta.proxy
        and model not in (Job, Workflow, DeadLetter)
    ]


def delete_tenant_rows(tenant: str, models: Collection[type[Model]]) -> None:
    for model in models:
        _delete_rows(model, tenant=tenant)


def delete_workflows(rows: RelatedRows) -> None:
    """Delete the workflows and detach their jobs, whose outcomes then start no rollback and no callback."""
    if rows.workflow_ids:
        jobs = database.get_queryset(Job).filter(InArray("step_id", rows.step_ids))
        jobs.filter(finished_at=None).update(step=None)
        _delete_rows(DeferredOutcome, InArray("root_id", rows.workflow_ids))
        _delete_rows(Step, InArray("id", rows.step_ids))
        _delete_rows(Workflow, InArray("id", rows.workflow_ids))


def delete_jobs(job_ids: Collection[UUID]) -> int:
    """Delete the jobs that are not locked, and what Celery stored for any of them. Return the job count."""
    jobs = database.get_queryset(Job).filter(InArray("id", job_ids), traits__has_key=outcome_hooks.TRAIT)
    task_ids = [job.payload["id"] for job in jobs.only("payload") if "id" in job.payload]
    for batch in batched(task_ids, _KEY_BATCH_SIZE, strict=False):
        _delete_celery_rows(batch)
    return retention.delete_jobs(job_ids)


def _delete_celery_rows(task_ids: Collection[str]) -> None:
    _delete_rows(CeleryResult, key__in=[f"{_CELERY_RESULT_PREFIX}{task_id}" for task_id in task_ids])
    _delete_rows(CeleryRevocation, header=None, value__in=task_ids)
    # A chord stores the request of one of its parts, and cannot be joined without all of them.
    parts = database.get_queryset(CeleryChordPart).filter(task_id__in=task_ids)
    if group_ids := set(parts.values_list("group_id", flat=True)):
        _delete_rows(CeleryChord, group_id__in=group_ids)
        _delete_rows(CeleryChordPart, group_id__in=group_ids)


def _delete_rows(model: type[Model], *conditions: Any, **filters: Any) -> None:
    django_internals.delete_rows(database.get_queryset(model).filter(*conditions, **filters))
