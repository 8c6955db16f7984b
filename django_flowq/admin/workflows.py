"""The admin pages that list, draw, retry and cancel workflows."""

from typing import Any

from django import forms
from django.contrib import admin
from django.db.models import Case, Count, Q, QuerySet, When
from django.http import HttpRequest
from django.utils.text import Truncator

from django_flowq.admin import durable_timeline, filters, formatting, graph_layout, search
from django_flowq.admin.actions import Operation
from django_flowq.admin.base import ResourceAdmin
from django_flowq.admin.dead_letters import CHECKPOINT_CHOICES
from django_flowq.admin.filters import ChoiceFilter, IndexedTenantFilter
from django_flowq.db import database
from django_flowq.jobs import redaction
from django_flowq.models import Job, Step, Workflow
from django_flowq.models.step import StepKind
from django_flowq.models.workflow import RETRYABLE_STATUSES, WorkflowStatus
from django_flowq.templatetags.flowq_admin import (
    format_duration,
    format_label,
    render_badge,
    render_relative_time,
    render_timestamp,
)
from django_flowq.validators import to_utc

MAX_DISPLAYED_STEPS = 200
_MAX_GRAPH_EDGES = 1_000
_MAX_LABEL_LENGTH = 16
_LOW_PRIORITY_STATUSES = (
    Step.Status.PENDING,
    Step.Status.COMPLETED,
    Step.Status.SKIPPED,
    Step.Status.CANCELLED,
)


class RetryForm(forms.Form):
    checkpoints = forms.TypedChoiceField(
        choices=[("", "Fail the step"), *CHECKPOINT_CHOICES],
        required=False,
        empty_value=None,
        help_text="Applies only to a step that has checkpoints and whose payload has changed.",
    )


CANCEL = Operation(
    "cancel",
    "Cancel",
    "Cancelled {rows}.",
    lambda workflows: workflows.cancel("Cancelled in the admin."),
    condition=Q(finished_at=None, ending=None),
    condition_description="Only running workflows can be cancelled.",
    warning="Running steps are interrupted, and completed steps that have a rollback are rolled back.",
)
RETRY = Operation(
    "retry",
    "Retry",
    "Retried {rows}.",
    Workflow.retry,
    condition=Q(status__in=RETRYABLE_STATUSES),
    condition_description="Only failed and cancelled workflows can be retried.",
    warning="Steps that did not complete, or were rolled back, run again. A child retries its whole tree.",
    form=RetryForm,
    per_row=True,
)


class StatusFilter(ChoiceFilter):
    title = parameter_name = "status"
    values = WorkflowStatus.values

    def get_choice_condition(self, choice: str) -> Q:
        self.is_indexed = choice != WorkflowStatus.COMPLETED
        # SQLite uses a partial index only if the query repeats its condition.
        return (
            Q(status=choice) & ~Q(status=WorkflowStatus.COMPLETED.value)
            if self.is_indexed
            else Q(status=choice)
        )


class WorkflowAdmin(ResourceAdmin):
    operations = (RETRY, CANCEL)
    detail_template = "workflow.html"
    list_display = ("workflow", "state", "steps_finished", "created", "elapsed")
    list_filter = (StatusFilter, filters.CreatedFilter, IndexedTenantFilter)
    search_fields = ("name", "error")
    search_help_text = "A workflow id, an idempotency key, or words in the name or the error."

    def defer_large_fields(self, rows: QuerySet[Workflow]) -> QuerySet[Workflow]:
        return rows.defer("initial_context", "metadata", "callbacks")

    def get_exact_match_filter(self, rows: QuerySet[Workflow], term: str) -> Q | None:
        return search.get_id_or_key_filter(rows, term)

    def workflow(self, workflow: Workflow) -> str:
        return formatting.render_title_cell(workflow.name, formatting.shorten_id(workflow.id), workflow.error)

    @admin.display(description="status")
    def state(self, workflow: Workflow) -> str:
        return render_badge(_get_state(workflow))

    def steps_finished(self, workflow: Workflow) -> str:
        return f"{workflow.steps_total - workflow.steps_unfinished:,} of {workflow.steps_total:,}"

    def created(self, workflow: Workflow) -> str:
        return render_relative_time(workflow.created_at)

    @admin.display(description="took")
    def elapsed(self, workflow: Workflow) -> str:
        return format_duration(_get_duration(workflow.created_at, workflow.finished_at))

    def get_detail_context(self, request: HttpRequest, workflow: Workflow) -> dict[str, Any]:
        all_steps = database.get_queryset(Step).filter(workflow_id=workflow.id)
        step_summaries = all_steps.defer("spec", "result", "message")
        if is_truncated := workflow.steps_total > MAX_DISPLAYED_STEPS:
            step_summaries = step_summaries.order_by(
                Case(When(status__in=_LOW_PRIORITY_STATUSES, then=1), default=0), "id"
            )
        steps = redaction.redact_rows(step_summaries[:MAX_DISPLAYED_STEPS])
        rows = {step.name: self._build_step_row(step) for step in steps}
        counts = all_steps.values_list("status").annotate(steps=Count("*")).order_by("status")
        return {
            "title": workflow.name,
            "state": _get_state(workflow),
            "is_live": not workflow.is_finished,
            "refresh_seconds": 2,
            "error": workflow.error,
            "notice": workflow.failed_rollbacks
            and f"The rollback of {workflow.failed_rollbacks:,} step(s) failed, so their effects remain.",
            "fields": {
                "Id": workflow.id,
                "Part of": self.build_link(Workflow, workflow.parent_id),
                "Parent job": durable_timeline.render_parent_links(self, request, workflow),
                "Tenant": self.build_list_link(Workflow, workflow.tenant, tenant=workflow.tenant),
                "Steps": ", ".join(f"{count:,} {format_label(status)}" for status, count in counts),
                "Idempotency key": workflow.idempotency_key,
                "Retries": workflow.retry_count or None,
                "Created": render_timestamp(workflow.created_at),
                "Times out": None if workflow.is_finished else render_timestamp(workflow.deadline),
                "Finished": render_timestamp(workflow.finished_at),
                "Context given": Truncator(", ".join(workflow.initial_context)).chars(500),
            },
            "documents": {"Metadata": formatting.format_json(workflow.metadata)} if workflow.metadata else {},
            "steps": list(rows.values()),
            "is_truncated": is_truncated,
            "graph": None if is_truncated else _build_graph_context(steps, rows),
        }

    def _build_step_row(self, step: Step) -> dict[str, Any]:
        url = None
        if step.child_id:
            url = self.build_url(Workflow, "change", step.child_id)
        elif step.kind == StepKind.TASK and step.job_id and step.rounds == 1:
            url = self.build_url(Job, "change", step.job_id)
        elif step.rounds:
            url = self.build_url(Job, step=step.id)
        return {
            "step": step,
            "url": url,
            "label": Truncator(step.name).chars(_MAX_LABEL_LENGTH),
            "item_progress": f"{step.items_completed:,}/{step.items_total:,}" if step.items_total else "",
            "duration": _get_duration(step.started_at, step.finished_at),
        }


def _build_graph_context(steps: list[Step], rows: dict[str, dict[str, Any]]) -> dict[str, Any] | None:
    if sum(len(step.dependents) for step in steps) > _MAX_GRAPH_EDGES:
        return None
    names = {step.position: step.name for step in steps}
    dependencies: dict[str, list[str]] = {name: [] for name in rows}
    for step in steps:
        for position in step.dependents:
            dependencies[names[position]].append(step.name)
    layout = graph_layout.compute_layout(dependencies)
    nodes = [(*layout.corners[name], row) for name, row in rows.items()]
    return {
        "layout": layout,
        "nodes": nodes,
        "node_width": graph_layout.NODE_WIDTH,
        "node_height": graph_layout.NODE_HEIGHT,
    }


def _get_state(workflow: Workflow) -> str:
    return "stopping" if workflow.is_stopping else workflow.status


def _get_duration(start: Any, end: Any) -> Any:
    return start and end and to_utc(end) - to_utc(start)
