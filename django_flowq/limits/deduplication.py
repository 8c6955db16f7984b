"""Deduplication: resolves calls that conflict on an idempotency, Unique or Debounce key, for `jobs.rows`."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Set
from datetime import datetime
from itertools import batched
from typing import Any, NamedTuple
from uuid import UUID

from django.db.models import Case, F, IntegerField, Value, When
from django.db.models.functions import Left
from msgspec.structs import replace

from django_flowq import conf, encryption, json_codec
from django_flowq.db import clock, database, encrypted_rows, querysets
from django_flowq.db.queries import limits
from django_flowq.db.queries.insert import InsertBatch, SharedColumns
from django_flowq.events import wait, wakeups
from django_flowq.exceptions import InvalidState, WaitTimeout
from django_flowq.limits import keys
from django_flowq.models import Job, ids
from django_flowq.models.job import Stage
from django_flowq.validators import to_utc

_IDEMPOTENCY_COLUMNS = ("idempotency_key", "task_name", "tenant")
_KEY_BATCH_SIZE = 5_000
_PAYLOAD_BATCH_SIZE = 16
# Added to CLEANUP_TIME, for a worker to detect a cancellation and record it.
_CANCELLATION_MARGIN_SECONDS = 10


class Resolution(NamedTuple):
    # The id of the existing job for each skipped id.
    existing_ids: dict[UUID, UUID]
    # Rows to insert after all, because their key is free again or they must exist without it.
    to_insert: list[InsertBatch]


def adopt_untyped_keys(groups: list[InsertBatch]) -> None:
    """Switch a group to its untyped key if an unfinished job with an equal value has it, as 0.1.2's may."""
    by_untyped_key = defaultdict(list)
    for group in groups:
        if group.untyped_key and "unique_key" in group.columns:
            by_untyped_key[group.untyped_key].append(group)
    for key_batch in batched(by_untyped_key, _KEY_BATCH_SIZE, strict=False):
        existing_ids = (
            database.get_queryset(Job)
            .filter(unique_key__in=key_batch, finished_at=None)
            .values_list("id", flat=True)
        )
        # Small batches, because each payload may be megabytes.
        for job_ids in batched(existing_ids, _PAYLOAD_BATCH_SIZE, strict=False):
            for job in database.get_queryset(Job).filter(id__in=job_ids):
                typed_key = _compute_typed_key(job)
                for group in by_untyped_key.get(job.unique_key or "", ()):
                    if group.columns["unique_key"] == typed_key:
                        group.columns = SharedColumns(group.columns, unique_key=job.unique_key)


def _compute_typed_key(job: Job) -> str | None:
    if (definition := keys.find_definition(job.task_name, job.traits)) is None:
        return None
    payload = json_codec.encode(job.payload)
    return keys.build_job_keys(definition, payload, job.payload_types, job.tenant, strict=False).unique_key


def resolve_duplicates(groups: list[InsertBatch], skipped: Set[UUID]) -> Resolution:
    call_indexes = {
        hex_id: index for index, hex_id in enumerate(hex_id for group in groups for hex_id in group.hex_ids)
    }
    rows = [
        (job_id, replace(group, hex_ids=[job_id.hex], payloads=[payload]))
        for group in groups
        for job_id, payload in zip(ids.parse_uuids(group.hex_ids), group.payloads, strict=True)
        if job_id in skipped
    ]
    by_idempotency = {
        tuple(key): job_id
        for key_batch in _batch_keys(rows, "idempotency_key")
        for job_id, *key in database.get_queryset(Job)
        .filter(idempotency_key__in=key_batch)
        .values_list("id", *_IDEMPOTENCY_COLUMNS)
    }
    existing_ids = {
        job_id: existing_id
        for job_id, row in rows
        if (existing_id := by_idempotency.get(tuple(map(row.columns.get, _IDEMPOTENCY_COLUMNS))))
    }
    rows = [(job_id, row) for job_id, row in rows if job_id not in existing_ids]
    by_unique, keys_being_cancelled = {}, set()
    for key_batch in _batch_keys(rows, "unique_key"):
        unfinished = database.get_queryset(Job).filter(unique_key__in=key_batch, finished_at=None)
        for key, job_id, created_at, cancelled_at in unfinished.values_list(
            "unique_key", "id", "created_at", "cancel_request__created_at"
        ):
            by_unique[key] = job_id, created_at
            if cancelled_at:
                keys_being_cancelled.add(key)
    to_insert, latest = [], {}
    for job_id, row in rows:
        key = row.columns.get("unique_key")
        if key not in by_unique:
            to_insert.append(row)
        elif row.must_exist:
            to_insert.append(replace(row, columns=row.columns.without_unique_key()))
        elif key in keys_being_cancelled and not row.debounce:
            _wait_for_cancellation(by_unique[key][0])
            to_insert.append(row)
        else:
            existing_ids[job_id] = existing_id = by_unique[key][0]
            # Rows are not inserted in call order, so the existing job may be from the newer call.
            if row.debounce and call_indexes[job_id.hex] > call_indexes.get(existing_id.hex, -1):
                latest[key] = job_id, row
    for key, (job_id, row) in sorted(latest.items()):
        if not _postpone(*by_unique[key], row):
            del existing_ids[job_id]
            to_insert.append(row)
    return Resolution(existing_ids, to_insert)


def _wait_for_cancellation(job_id: UUID) -> None:
    """A call merged into this job would be cancelled with it, and a second job could overlap its handler."""
    timeout = conf.get_settings().cleanup_time + _CANCELLATION_MARGIN_SECONDS
    try:
        wait.wait_until_finished(database.get_queryset(Job).only("task_name").get(id=job_id), timeout)
    except (InvalidState, WaitTimeout) as error:
        raise InvalidState(f"unique: the job that has this key is still being cancelled. {error}") from None


def _postpone(job_id: UUID, created_at: datetime, row: InsertBatch) -> bool:
    """Update a debounced job with the newer call in `row`. Return False if it has been claimed since."""
    row = encrypted_rows.encrypt_batch(row)
    now, columns = clock.now(), row.columns
    due = columns.get("run_after", now)
    if row.debounce and row.debounce.max_wait_timedelta is not None:
        due = min(due, to_utc(created_at) + row.debounce.max_wait_timedelta)
    changes: dict[str, Any] = {name: columns.get(name) for name in ("start_by", "escalate_at", "gate")}
    changes |= {"payload": Value(row.payloads[0]), "metadata": Value(columns.get("metadata"))}
    changes["payload_types"] = columns.get("payload_types")
    if encryption.has_trait(columns.get("traits")):
        # The existing job may have been enqueued before its task was encrypted.
        changes["traits"] = Value(columns["traits"])
    if due > now:
        changes |= {"run_after": due, "stage": Stage.SCHEDULED.value}
        wakeups.notify_on_commit([wakeups.MAINTENANCE_TOPIC])
    else:
        # A throttled job's timer finds it by its previous limit key.
        if_throttled = When(stage=Stage.THROTTLED.value, then=Stage.LIMITED.value)
        changes["stage"] = Case(if_throttled, default=F("stage"), output_field=IntegerField())
    existing = database.get_queryset(Job).filter(
        id=job_id, unique_key=columns["unique_key"], finished_at=None
    )
    return bool(existing.update(**changes))


def restore_debounce_keys(job_ids: Collection[UUID]) -> None:
    """Restore the keys of the debounced jobs in `job_ids` that never ran, so that later calls merge again."""
    unstarted = database.get_queryset(Job).filter(
        querysets.InArray("id", job_ids), runs=0, unique_key__startswith=limits.DEBOUNCE_PREFIX
    )
    # Later calls would be cancelled with a job that has a cancel request.
    unstarted = unstarted.filter(cancel_request=None)
    key = Left("unique_key", limits.UNIQUE_KEY_LENGTH)
    if newest := dict(unstarted.order_by("id").values_list(key, "id")):
        unfinished = database.get_queryset(Job).filter(unique_key__in=list(newest), finished_at=None)
        for taken_key in unfinished.values_list("unique_key", flat=True):
            del newest[taken_key]
        # A producer's open transaction may hold the key. Skipping costs one extra run, which is better than
        # waiting.
        with database.get_backend().skip_if_contended():
            database.get_queryset(Job).filter(querysets.InArray("id", newest.values())).update(unique_key=key)


def _batch_keys(rows: list[tuple[UUID, InsertBatch]], column: str) -> Iterator[tuple[str, ...]]:
    return batched({row.columns.get(column) or "" for _, row in rows} - {""}, _KEY_BATCH_SIZE, strict=False)
