"""Maintains the links between parents and children: copies statuses up, and cancellations down."""

from collections.abc import Collection, Mapping
from contextvars import ContextVar
from typing import Any
from uuid import UUID

from django.db.models import Exists, OuterRef, QuerySet, Subquery, TextField, Value
from django.db.models.functions import Coalesce

from django_flowq.db import database, querysets
from django_flowq.jobs import cancel
from django_flowq.models import ChildLink, Job, Workflow

DELETED = "deleted"
"""The status of a link whose child no longer exists."""

_CANCEL_REASON = "Its parent job was cancelled."

_pending_parent_ids: ContextVar[list[UUID] | None] = ContextVar("pending_parent_ids", default=None)


def get_links(parent_id: UUID, step_name: str) -> QuerySet[ChildLink]:
    return database.get_queryset(ChildLink).filter(job_id=parent_id, step_name=step_name)


def record_finished_jobs(job_ids: Collection[UUID]) -> set[UUID]:
    """Copy the final statuses of `job_ids` to their links, and return the ids of their parents."""
    # No filter on `status`, which would let the planner scan the index of every open link.
    links = database.get_queryset(ChildLink).filter(querysets.InArray("child_job_id", job_ids))
    if parent_ids := set(links.values_list("job_id", flat=True)):
        links.update(status=_select_status(Job, "child_job_id"))
    return parent_ids


def record_finished_workflows(status_by_id: Mapping[UUID, str]) -> set[UUID]:
    """Like `record_finished_jobs`. A link keeps its status when an operator retries the workflow."""
    parent_ids: set[UUID] = set()
    for workflow_id, status in status_by_id.items():
        links = database.get_queryset(ChildLink).filter(child_workflow_id=workflow_id, status=None)
        parent_ids.update(links.values_list("job_id", flat=True))
        links.update(status=status)
    return parent_ids


def refresh_statuses(links: QuerySet[ChildLink]) -> None:
    """Set the status of the open `links` whose children finished without notifying the parent.

    Such a child is an existing job that a duplicate call returned, or was finished by a 0.1.2 process.
    """
    for model, column in ((Job, "child_job_id"), (Workflow, "child_workflow_id")):
        is_unfinished = Exists(model._base_manager.filter(id=OuterRef(column), finished_at=None))
        links.filter(~is_unfinished, status=None).exclude(**{column: None}).update(
            status=_select_status(model, column)
        )


def _select_status(model: type[Job | Workflow], column: str) -> Any:
    status = Subquery(model._base_manager.filter(id=OuterRef(column)).values("status"))
    return Coalesce(status, Value(DELETED), output_field=TextField())


def cancel_descendants(parent_ids: Collection[UUID]) -> None:
    """Cancel the unfinished children of `parent_ids`. A nested call queues its ids, to bound the stack."""
    if (pending_ids := _pending_parent_ids.get()) is not None:
        pending_ids += parent_ids
        return
    with _pending_parent_ids.set(pending_ids := list(parent_ids)):
        while pending_ids:
            links = database.get_queryset(ChildLink).filter(
                querysets.InArray("job_id", pending_ids), status=None
            )
            pending_ids.clear()
            _cancel_children(links)


def _cancel_children(links: QuerySet[ChildLink]) -> None:
    if not links.exists():
        return
    # A job without the trait existed before a duplicate call linked it, so it is not the parent's to cancel.
    jobs = database.get_queryset(Job).filter(id__in=links.values("child_job_id"), traits__has_key="is_child")
    cancel.cancel_jobs(jobs, _CANCEL_REASON)
    Workflow.objects.filter(id__in=links.values("child_workflow_id")).cancel(_CANCEL_REASON)
