"""Request and response structs of the workflow views and streams, and their serializers."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime
from typing import Annotated, Any, Literal
from uuid import UUID

from msgspec import Meta, Struct

from django_flowq import models
from django_flowq.api.schemas import common
from django_flowq.api.schemas.common import Input, JsonObject, Name, TenantId, build_enum_meta, serialize_time
from django_flowq.api.schemas.workflow_definitions import (
    WorkflowDefinition,
    WorkflowStep,
    serialize_step,
    serialize_timeout,
)
from django_flowq.db import database, querysets
from django_flowq.jobs import redaction
from django_flowq.models import workflow
from django_flowq.workflows import context, display

# Clients know only some of the step statuses. The field `detail` has the exact one.
_CLIENT_STEP_STATUSES: dict[str, str] = {
    models.Step.Status.WAITING: "running",
    models.Step.Status.ROLLING_BACK: "running",
    models.Step.Status.ROLLED_BACK: "cancelled",
    models.Step.Status.ROLLBACK_FAILED: "failed",
}
WorkflowStatus = Annotated[str, build_enum_meta(workflow.WorkflowStatus.values)]
StepStatus = Annotated[
    str,
    build_enum_meta(status for status in models.Step.Status.values if status not in _CLIENT_STEP_STATUSES),
]


class CreateWorkflowRequest(WorkflowDefinition, frozen=True, kw_only=True):
    tenant_id: TenantId | None = None


class CreateWorkflowResponse(Struct):
    workflow_id: UUID


class RetryWorkflowRequest(Input, frozen=True, kw_only=True):
    """A step that has checkpoints and whose payload has changed fails unless `checkpoints` is given."""

    checkpoints: Literal["keep", "discard"] | None = None


class SendRequest(Input, frozen=True, kw_only=True):
    name: Annotated[Name, Meta(description="The wait step.")]
    message: Any = None


class SendResponse(Struct):
    delivered: Annotated[bool, Meta(description="False if the step had its message already.")]


class Workflow(Struct, kw_only=True):
    id: UUID
    name: str
    tenant_id: str | None
    status: WorkflowStatus
    error_message: str | None
    steps: list[WorkflowStep]
    context: JsonObject
    context_omitted: Annotated[bool, Meta(description="True if `context` is empty because it is over 16 MB.")]
    metadata: JsonObject
    retry_count: int
    timeout_secs: int | None
    deadline_at: datetime | None
    created_at: datetime
    started_at: datetime
    completed_at: datetime | None
    parent_workflow_id: UUID | None
    parent_step_name: str | None


class ListWorkflowsResponse(common.Page, kw_only=True):
    workflows: list[Workflow]


class FanOutProgress(Struct):
    total: int
    completed: int
    failed: int


class WatchedStep(Struct, kw_only=True):
    name: str
    status: StepStatus
    detail: Annotated[str, build_enum_meta(models.Step.Status.values)]
    rolled_back: bool
    fan_out: FanOutProgress | None


class WorkflowStepState(WatchedStep, kw_only=True):
    job_id: UUID | None
    child_workflow_id: UUID | None
    error: str | None
    rollback_error: str | None
    started_at: datetime | None
    completed_at: datetime | None


class WorkflowStepStatesResponse(Struct):
    steps: list[WorkflowStepState]


class WorkflowEvent(Struct, kw_only=True):
    workflow_id: UUID
    status: WorkflowStatus
    error_message: str | None
    steps: list[WorkflowStepState]


class WatchedWorkflow(Struct, kw_only=True):
    """What a watch token shows. If it was made to, `result` has the steps' results once all is final."""

    workflow_id: UUID
    status: WorkflowStatus
    steps: list[WatchedStep]
    result: JsonObject | None
    result_omitted: Annotated[
        bool, Meta(description="True if `result` is null because the context is over 16 MB.")
    ]


class WorkflowDiagramResponse(Struct):
    diagram: str
    format: str


def serialize_workflows(rows: Sequence[models.Workflow]) -> list[Workflow]:
    workflow_ids = [row.id for row in rows]
    contexts, steps_by_workflow = (
        context.get_contexts(workflow_ids),
        _load_steps(workflow_ids, "result", "message"),
    )
    parents = database.get_queryset(models.Step).filter(
        querysets.InArray("id", filter(None, (row.parent_step_id for row in rows)))
    )
    parent_names = dict(parents.values_list("id", "name")) if any(row.parent_id for row in rows) else {}
    redactors = redaction.load_redactors(rows)
    return [
        Workflow(
            id=row.id,
            name=row.name,
            tenant_id=row.tenant or None,
            status=row.status,
            error_message=row.error,
            steps=[
                serialize_step(display.describe_step(step.spec, redactor))
                for step in steps_by_workflow[row.id]
            ],
            context=redactor.redact_mapping(contexts.get(row.id, {})),
            context_omitted=row.id not in contexts,
            metadata=row.metadata or {},
            retry_count=row.retry_count,
            timeout_secs=serialize_timeout(row.timeout),
            deadline_at=serialize_time(row.deadline),
            created_at=serialize_time(row.created_at),
            started_at=serialize_time(row.created_at),
            completed_at=serialize_time(row.finished_at),
            parent_workflow_id=row.parent_id,
            parent_step_name=parent_names.get(row.parent_step_id) if row.parent_step_id else None,
        )
        for row, redactor in zip(redaction.redact_rows(rows), redactors, strict=True)
    ]


def serialize_events(rows: Sequence[models.Workflow]) -> list[WorkflowEvent]:
    steps_by_workflow = _load_steps([row.id for row in rows], "result", "message", "spec", "dependents")
    return [
        WorkflowEvent(
            workflow_id=row.id,
            status=row.status,
            error_message=row.error,
            steps=[_serialize_step_state(step) for step in steps_by_workflow[row.id]],
        )
        for row in redaction.redact_rows(rows)
    ]


def _load_steps(workflow_ids: list[UUID], *deferred_fields: str) -> defaultdict[UUID, list[models.Step]]:
    steps_by_workflow = defaultdict(list)
    rows = (
        database.get_queryset(models.Step)
        .filter(querysets.InArray("workflow_id", workflow_ids))
        .defer(*deferred_fields)
    )
    for step in redaction.redact_rows(rows):
        steps_by_workflow[step.workflow_id].append(step)
    return steps_by_workflow


def _serialize_step_state(step: models.Step) -> WorkflowStepState:
    total = step.items_total
    return WorkflowStepState(
        name=step.name,
        status=_CLIENT_STEP_STATUSES.get(step.status, step.status),
        detail=step.status,
        rolled_back=step.status == models.Step.Status.ROLLED_BACK,
        fan_out=None if total is None else FanOutProgress(total, step.items_completed, step.items_failed),
        job_id=step.job_id,
        child_workflow_id=step.child_id,
        error=step.error,
        rollback_error=step.rollback_error,
        started_at=serialize_time(step.started_at),
        completed_at=serialize_time(step.finished_at),
    )
