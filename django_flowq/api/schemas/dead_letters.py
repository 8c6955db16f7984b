"""Request and response structs of the dead letter views, and their serializers."""

from collections.abc import Iterable
from datetime import datetime
from typing import Annotated, Any
from uuid import UUID

import msgspec
from msgspec import Meta, Struct

from django_flowq import models
from django_flowq.api.schemas import common
from django_flowq.api.schemas.common import build_enum_meta, serialize_time
from django_flowq.jobs import redaction
from django_flowq.jobs.replay import CHECKPOINT_POLICIES
from django_flowq.monitoring.dead_letter_summary import Summary

PatternId = Annotated[int, Meta(ge=0, lt=2**53, description="Equal for errors that differ only in numbers.")]


class DeadLetter(Struct, kw_only=True):
    id: int
    job_id: UUID
    task_name: str
    queue_name: str
    tenant_id: str | None
    reason: Annotated[str, build_enum_meta(models.DeadLetter.Reason.values)]
    error_message: str
    pattern: PatternId
    created_at: datetime
    replayed_at: datetime | None
    replay_job_id: UUID | None


class ListDeadLettersResponse(common.Page, kw_only=True):
    dead_letters: list[DeadLetter]


class SummaryQuery(common.Selection, frozen=True, kw_only=True):
    replayed: bool = False


class ReplayDeadLetterRequest(common.Input, frozen=True, kw_only=True):
    """With a payload, a job that has checkpoints requires `checkpoints`."""

    payload: Annotated[common.JsonObject, Meta(description="The arguments to replace, by name.")] | None = (
        None
    )
    checkpoints: Annotated[str, build_enum_meta(CHECKPOINT_POLICIES)] | None = None


class ReplayDeadLettersRequest(common.BulkSelection, frozen=True, kw_only=True):
    pattern: PatternId | None = None


class PurgeDeadLettersRequest(ReplayDeadLettersRequest, frozen=True, kw_only=True):
    replayed: bool | None = None
    all: Annotated[bool, Meta(description="Needed to purge with no filter.")] | None = None


class PurgeDeadLettersResponse(Struct):
    purged: int


class ReplayDeadLetterResponse(Struct):
    job_id: Annotated[UUID, Meta(description="For a step that must wait its turn, the job that failed.")]


class ReplayedDeadLetter(Struct):
    dead_letter_id: int
    job_id: UUID | None
    error: str | None


class ReplayDeadLettersResponse(Struct):
    replayed: int
    results: list[ReplayedDeadLetter]


def serialize_dead_letters(rows: Iterable[models.DeadLetter]) -> list[DeadLetter]:
    return [_serialize_dead_letter(row) for row in redaction.redact_rows(rows)]


def _serialize_dead_letter(row: models.DeadLetter) -> DeadLetter:
    return DeadLetter(
        id=row.id,
        job_id=row.job_id,
        task_name=row.task_name,
        queue_name=row.queue_name,
        tenant_id=row.tenant or None,
        reason=row.reason,
        error_message=f"{row.error_type}: {row.message}" if row.error_type else row.message,
        pattern=row.pattern,
        created_at=serialize_time(row.created_at),
        replayed_at=serialize_time(row.replayed_at),
        replay_job_id=row.replay_job_id,
    )


def serialize_summary(summary: Summary) -> Summary:
    """Return `summary` with its times in UTC. Without USE_TZ they are naive local times."""
    return msgspec.convert(
        _convert_times_to_utc(msgspec.to_builtins(summary, builtin_types=[datetime])), Summary
    )


def _convert_times_to_utc(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _convert_times_to_utc(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_convert_times_to_utc(item) for item in value]
    return serialize_time(value) if isinstance(value, datetime) else value
