"""Request and response structs of the schedule views, and their serializer."""

from datetime import datetime
from typing import Annotated
from uuid import UUID

from msgspec import Meta, Struct

from django_flowq import models
from django_flowq.api.schemas import common
from django_flowq.api.schemas.common import (
    Input,
    JsonObject,
    Name,
    Seconds,
    TenantId,
    TimeoutSeconds,
    build_enum_meta,
    serialize_time,
)
from django_flowq.api.schemas.job_config import JobConfig, serialize_job_options
from django_flowq.jobs import redaction
from django_flowq.models.schedule import CatchUp

CatchUpPolicy = Annotated[str, build_enum_meta(CatchUp.values)]


class CreateCronRequest(Input, frozen=True, kw_only=True):
    """Has either cron_expr or every_secs."""

    name: Annotated[Name, Meta(description="Unique within its tenant.")]
    task_name: Name
    cron_expr: Annotated[str, Meta(examples=["0 9 * * mon-fri"])] | None = None
    every_secs: TimeoutSeconds | None = None
    timezone: Annotated[str, Meta(description="UTC if unset.", examples=["Europe/Berlin"])] | None = None
    payload: JsonObject | None = None
    queue: Name | None = None
    config: JobConfig | None = None
    catch_up: CatchUpPolicy | None = None
    skip_if_running: bool | None = None
    jitter_secs: Seconds | None = None
    tenant_id: TenantId | None = None


class CreateCronResponse(Struct):
    cron_id: UUID


class CronSchedule(Struct, kw_only=True):
    id: UUID
    name: str
    tenant_id: str | None
    task_name: str
    payload: JsonObject
    queue_name: str | None
    config: JobConfig
    cron_expr: Annotated[str, Meta(description="Empty for an interval.")]
    every_secs: float | None
    timezone: str
    catch_up: CatchUpPolicy
    skip_if_running: bool
    jitter_secs: float
    enabled: bool
    declared_in_code: bool
    error_message: Annotated[str, Meta(description="Why it is not firing.")] | None
    created_at: datetime
    next_run_at: datetime
    last_enqueued_at: datetime | None


class ListCronsResponse(common.Page, kw_only=True):
    crons: list[CronSchedule]


def serialize_schedule(row: models.Schedule) -> CronSchedule:
    row = redaction.redact_row(row)
    options = row.job_options
    return CronSchedule(
        id=row.id,
        name=row.name,
        tenant_id=row.tenant or None,
        task_name=row.task_name,
        payload=row.payload,
        queue_name=options.get("queue_name"),
        config=serialize_job_options(options),
        cron_expr=row.cron,
        every_secs=row.every,
        timezone=row.timezone,
        catch_up=row.catch_up,
        skip_if_running=row.skip_if_running,
        jitter_secs=row.jitter,
        enabled=not row.paused,
        declared_in_code=row.is_declared,
        error_message=row.error or None,
        created_at=serialize_time(row.created_at),
        next_run_at=serialize_time(row.next_run_at),
        last_enqueued_at=serialize_time(row.last_enqueued_at),
    )
