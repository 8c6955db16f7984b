"""Request and response structs of the job views, and their serializers."""

from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Annotated, Any, NamedTuple
from uuid import UUID

from msgspec import Meta, Struct

from django_flowq import models
from django_flowq.api.schemas import common
from django_flowq.api.schemas.common import (
    Input,
    JsonObject,
    Name,
    TenantId,
    Timestamp,
    build_enum_meta,
    serialize_time,
)
from django_flowq.api.schemas.job_config import JobConfig, JobConfigRequest, serialize_job_options
from django_flowq.db import database, querysets
from django_flowq.jobs import redaction
from django_flowq.models import job
from django_flowq.models.attempt import Outcome
from django_flowq.models.job import WAITING_STATUSES

UNFINISHED_STATUSES = (*WAITING_STATUSES, job.JobStatus.RUNNING.value)
JobStatus = Annotated[str, build_enum_meta(job.JobStatus.values)]


class CreateJobRequest(Input, frozen=True, kw_only=True):
    task_name: Name
    payload: Annotated[JsonObject, Meta(description="The task's arguments by name.")] | None = None
    config: JobConfigRequest | None = None
    run_at: Timestamp | None = None
    metadata: JsonObject | None = None
    idempotency_key: Annotated[Name, Meta(description="As the header, which a batch cannot use.")] | None = (
        None
    )
    tenant_id: TenantId | None = None


class CreateJobResponse(Struct):
    job_id: UUID


class CreateBatchJobsRequest(Input, frozen=True, kw_only=True):
    jobs: Annotated[list[CreateJobRequest], Meta(min_length=1, max_length=common.MAX_BATCH_SIZE)]


class CreateBatchJobsResponse(Struct):
    job_ids: list[UUID]
    count: int


class SendMessageRequest(Input, frozen=True, kw_only=True):
    topic: Name
    message: Any = None
    idempotency_key: Name | None = None


class SendMessageResponse(Struct):
    delivered: Annotated[bool, Meta(description="False if the job has had this idempotency key before.")]


class CancelJobsRequest(common.BulkSelection, frozen=True, kw_only=True):
    status: Annotated[str, build_enum_meta(UNFINISHED_STATUSES)] | None = None


class CancelJobsResponse(Struct):
    cancelled: int


class Progress(Input, frozen=True, kw_only=True):
    done: Annotated[int, Meta(ge=0)] | Annotated[float, Meta(ge=0)]
    total: Annotated[int, Meta(ge=0)] | Annotated[float, Meta(ge=0)] | None = None
    message: str | None = None


class Job(Struct, kw_only=True):
    id: UUID
    task_name: str
    queue_name: str
    tenant_id: str | None
    status: JobStatus
    payload: JsonObject
    result: Annotated[JsonObject, Meta(description='Any other return value is {"value": ...}.')] | None
    error_message: str | None
    progress: Progress | None
    config: JobConfig
    metadata: JsonObject
    idempotency_key: str | None
    retry_count: int
    delivery_count: int
    created_at: datetime
    scheduled_at: datetime
    next_retry_at: datetime | None
    started_at: datetime | None
    completed_at: datetime | None
    workflow_id: UUID | None
    workflow_step_id: str | None


class WatchedJob(Struct, kw_only=True):
    """What a watch token shows. `result` is null unless the token was made to show it."""

    id: UUID
    status: JobStatus
    progress: Progress | None
    result: JsonObject | None


class ListJobsResponse(common.Page, kw_only=True):
    jobs: list[Job]


class Attempt(Struct, kw_only=True):
    number: int
    worker: str
    outcome: Annotated[str, build_enum_meta(Outcome.values)]
    category: str | None
    error: str | None
    traceback: str | None
    started_at: datetime
    finished_at: datetime


class AttemptsQuery(Input, frozen=True, kw_only=True):
    before: Annotated[int, Meta(ge=1, lt=2**31, description="Only attempts with a lower number.")] | None = (
        None
    )


class AttemptsResponse(Struct):
    attempts: list[Attempt]
    has_more: Annotated[bool, Meta(description="Whether earlier attempts exist. Read them with `before`.")]


class _StepSummary(NamedTuple):
    workflow_id: UUID | None = None
    name: str | None = None
    items_total: int | None = None


def serialize_jobs(rows: Sequence[models.Job]) -> list[Job]:
    """Serialize `rows` with sensitive values redacted."""
    return serialize_unredacted_jobs(redaction.redact_rows(rows))


def serialize_unredacted_jobs(rows: Sequence[models.Job]) -> list[Job]:
    """Serialize `rows` as they are. Only a remote worker may receive unredacted rows."""
    steps: dict[Any, _StepSummary] = {}
    if step_ids := {row.step_id for row in rows if row.step_id}:
        step_rows = database.get_queryset(models.Step).filter(querysets.InArray("id", step_ids))
        steps = {
            key: _StepSummary(*fields) for key, *fields in step_rows.values_list("id", *_StepSummary._fields)
        }
    return [_serialize_job(row, steps.get(row.step_id, _StepSummary())) for row in rows]


def serialize_attempts(rows: Iterable[models.Attempt]) -> list[Attempt]:
    return [_serialize_attempt(row) for row in redaction.redact_rows(rows)]


def _serialize_attempt(row: models.Attempt) -> Attempt:
    return Attempt(
        number=row.number,
        worker=row.worker,
        outcome=row.outcome,
        category=row.category,
        error=row.error,
        traceback=row.traceback,
        started_at=serialize_time(row.started_at),
        finished_at=serialize_time(row.finished_at),
    )


def _serialize_job(row: models.Job, step: _StepSummary) -> Job:
    options = {name: getattr(row, name) for name in ("priority", "max_attempts", "timeout", "backoff")}
    metadata = dict(row.metadata or {})
    if row.step_id and row.item_index is not None:
        metadata |= {"fan_out_index": row.item_index, "fan_out_total": step.items_total}
    return Job(
        id=row.id,
        task_name=row.task_name,
        queue_name=row.queue_name,
        tenant_id=row.tenant or None,
        status=row.status,
        payload=row.payload,
        result=common.serialize_result(row.result),
        error_message=row.error,
        progress=Progress(**row.progress) if row.progress else None,
        config=serialize_job_options(options),
        metadata=metadata,
        idempotency_key=row.idempotency_key,
        # A failed job's last failure caused no retry.
        retry_count=max(0, row.failures - (row.status == job.JobStatus.FAILED)),
        delivery_count=row.runs + (row.status == job.JobStatus.RUNNING),
        created_at=serialize_time(row.created_at),
        scheduled_at=serialize_time(row.run_after),
        next_retry_at=serialize_time(row.run_after) if row.status == job.JobStatus.RETRYING else None,
        started_at=serialize_time(row.started_at),
        completed_at=serialize_time(row.finished_at),
        workflow_id=step.workflow_id,
        workflow_step_id=step.name,
    )
