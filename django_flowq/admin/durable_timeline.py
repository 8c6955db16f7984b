"""The template context of a job's steps, messages, parents and children, for the job admin."""

from typing import Any

from django.db.models import Case, Count, F, QuerySet, When
from django.http import HttpRequest
from django.template.defaultfilters import filesizeformat
from django.utils.html import format_html_join

from django_flowq.admin import formatting
from django_flowq.admin.base import ResourceAdmin
from django_flowq.admin.tenants import get_visible_rows
from django_flowq.db import database, sizes
from django_flowq.models import Checkpoint, ChildLink, Job, Message, Workflow
from django_flowq.models.attempt import CheckpointKind, CheckpointStatus
from django_flowq.models.job import JobStatus
from django_flowq.tasks.redaction import Redactor

MAX_DISPLAYED_STEPS = 100
MAX_DISPLAYED_CHILDREN = 10
_MAX_DISPLAYED_MESSAGES = 20
_MAX_DISPLAYED_PARENTS = 10
_MAX_VALUE_BYTES = 10_000
# Each costs four queries. Earlier steps show no children.
_MAX_STEPS_WITH_CHILDREN = 20


def get_timeline_context(
    model_admin: ResourceAdmin, request: HttpRequest, job: Job, redactor: Redactor
) -> dict[str, Any]:
    """Return the latest steps of `job`, oldest first, and the oldest messages that no step has taken."""
    all_steps = database.get_queryset(Checkpoint).filter(job_id=job.id)
    latest_first = all_steps.order_by(F("sequence").desc(nulls_last=True), "-name")
    steps = _load_with_values(latest_first, MAX_DISPLAYED_STEPS, redactor)[::-1]
    steps_with_children = [step for step in steps if step.kind == CheckpointKind.CHILDREN]
    for step in steps_with_children[-_MAX_STEPS_WITH_CHILDREN:]:
        step.children = _get_children_context(model_admin, request, job, step.name)
    for step in steps:
        step.label = redactor.redact_text(step.name)
        # Both are NULL in a checkpoint that 0.1.2 stored.
        step.kind, step.status = (
            step.kind or CheckpointKind.CHECKPOINT,
            step.status or CheckpointStatus.COMPLETED,
        )
        step.has_value = step.status == CheckpointStatus.COMPLETED and step.kind not in (
            CheckpointKind.SLEEP,
            CheckpointKind.CHILDREN,
        )
    inbox = database.get_queryset(Message).filter(job_id=job.id, step_name=None).order_by("id")
    messages = _load_with_values(inbox, _MAX_DISPLAYED_MESSAGES, redactor)
    for message in messages:
        message.label = redactor.redact_text(message.topic)
    return {
        "steps": steps,
        "earlier_step_count": _count_omitted(all_steps, steps, MAX_DISPLAYED_STEPS),
        "inbox": messages,
        "later_message_count": _count_omitted(inbox, messages, _MAX_DISPLAYED_MESSAGES),
    }


def render_parent_links(model_admin: ResourceAdmin, request: HttpRequest, child: Job | Workflow) -> str:
    """Link to the jobs that run `child`. There are several after a replay or a duplicate call."""
    column = "child_job_id" if isinstance(child, Job) else "child_workflow_id"
    parent_ids = database.get_queryset(ChildLink).filter(**{column: child.id}).values("job_id")
    parents = get_visible_rows(request, Job).filter(id__in=parent_ids).order_by("-id")
    return format_html_join(
        ", ",
        "{}",
        (
            [model_admin.build_link(Job, job_id, f"{task_name} {formatting.shorten_id(job_id)}")]
            for job_id, task_name in parents.values_list("id", "task_name")[:_MAX_DISPLAYED_PARENTS]
        ),
    )


def _load_with_values(rows: QuerySet[Any], limit: int, redactor: Redactor) -> list[Any]:
    """Return the first `limit` rows, each with its redacted `value_text`.

    A large value is omitted and not truncated, because redaction would not recognise part of a secret.
    """
    page = list(
        rows.defer("value", "value_types").annotate(size=sizes.build_size_expression("value"))[:limit]
    )
    small_keys = [row.pk for row in page if row.size <= _MAX_VALUE_BYTES]
    value_by_key = {row.pk: row.value for row in rows.filter(pk__in=small_keys).defer("value_types")}
    for row in page:
        row.value_text = (
            formatting.format_json(redactor.redact_value(value_by_key.get(row.pk)))
            if row.size <= _MAX_VALUE_BYTES
            else f"The value has {filesizeformat(row.size)}, too much to show."
        )
    return page


def _count_omitted(rows: QuerySet[Any], page: list[Any], limit: int) -> int:
    return max(rows.count() - limit, 0) if len(page) == limit else 0


def _get_children_context(
    model_admin: ResourceAdmin, request: HttpRequest, job: Job, step_name: str
) -> dict[str, Any]:
    """Return the step's count of children by status, and some of them, failed and unfinished ones first."""
    links = database.get_queryset(ChildLink).filter(job_id=job.id, step_name=step_name)
    counts = dict(links.values_list("status").annotate(count=Count("*")).order_by("status"))
    relevance = Case(When(status=JobStatus.COMPLETED, then=2), When(status=None, then=1), default=0)
    page = list(links.order_by(relevance, "item_index")[:MAX_DISPLAYED_CHILDREN])
    child_ids = [link.child_job_id or link.child_workflow_id for link in page]
    child_by_id = {
        child_id: {
            "link": model_admin.build_link(model, child_id, f"{name} {formatting.shorten_id(child_id)}"),
            "status": status,
        }
        for model, fields in ((Job, ("id", "task_name", "status")), (Workflow, ("id", "name", "status")))
        for child_id, name, status in get_visible_rows(request, model)
        .filter(pk__in=child_ids)
        .values_list(*fields)
    }
    return {
        "summary": ", ".join(f"{count:,} {status or 'unfinished'}" for status, count in counts.items()),
        "rows": [child_by_id[child_id] for child_id in child_ids if child_id in child_by_id],
        "omitted_count": sum(counts.values()) - len(page),
    }
