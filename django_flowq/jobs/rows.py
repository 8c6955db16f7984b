"""Converts calls to job rows, and inserts them.

`enqueue` calls it after middleware and under backpressure. Dead-letter hooks, replays, workflows and
schedules call it directly, so nothing can reject their jobs.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Set
from datetime import datetime, timedelta
from functools import lru_cache
from itertools import groupby
from operator import attrgetter, itemgetter
from typing import Any, Final
from uuid import UUID

import msgspec
from django.db.backends.base.base import BaseDatabaseWrapper
from msgspec.structs import replace

from django_flowq import conf, json_codec
from django_flowq.db import clock, database, encrypted_rows, job_state, tenant_schemas
from django_flowq.db.partitions import Partition
from django_flowq.db.queries import insert
from django_flowq.db.queries.insert import InsertBatch, SharedColumns
from django_flowq.events import wakeups
from django_flowq.exceptions import InvalidPayload
from django_flowq.jobs import transitions
from django_flowq.limits import deduplication, depth_counter
from django_flowq.limits.keys import build_job_keys
from django_flowq.models import ids
from django_flowq.models.job import ExecutorType, Stage
from django_flowq.options import DEFAULT_BACKOFF
from django_flowq.tasks import registry
from django_flowq.tasks.definition import TaskDefinition
from django_flowq.tasks.limits import Debounce
from django_flowq.tasks.task import Call, Task
from django_flowq.tasks.task_limits import SIGNATURE_TRAIT

# The key in `traits` of a job whose task has if_late="run".
RUNS_IF_LATE: Final = "runs_if_late"

_get_untyped_key = attrgetter("untyped_key")
_get_topic_columns = itemgetter("stage", "runner", "queue_name")
_get_batch_key = attrgetter("task", "links", "deferred", "payload_types")


class RowTemplate(msgspec.Struct):
    """The columns that the jobs of one task share, and the settings that they were computed from."""

    settings: conf.Settings
    internal_columns: SharedColumns
    external_columns: SharedColumns
    is_timed: bool
    has_keys: bool


class _CachedClock:
    """Reads the database's clock only if a call has a delay, and then once for all calls."""

    _timestamp: datetime | None = None

    def __call__(self) -> datetime:
        self._timestamp = self._timestamp or clock.now()
        return self._timestamp


class InsertResult(msgspec.Struct, gc=False):
    # In the order of the rows. A row that was deduplicated has the id of the existing job.
    job_ids: list[UUID]
    duplicate_ids: set[UUID]
    # The new jobs of each queue that has a capacity.
    new_ids_by_queue: dict[str, list[UUID]]
    # The database's time, if one job was inserted by a statement that returns it.
    inserted_at: datetime | None = None


def enqueue_internal(calls: list[Call]) -> list[UUID]:
    """Insert jobs that continue accepted work, such as callbacks. Call it inside a transaction.

    Middleware and backpressure do not apply, so nothing can reject them.
    """
    return insert_internal_jobs(build_insert_batches(calls)) if calls else []


def insert_internal_jobs(batches: list[InsertBatch]) -> list[UUID]:
    """Like `insert_jobs`, but a `must_exist` job omits its unique key if an open transaction holds that."""
    if not any(batch.must_exist and "unique_key" in batch.columns for batch in batches):
        return insert_jobs(batches).job_ids
    with database.get_backend().skip_if_contended():
        return insert_jobs(batches).job_ids
    # Reached only if `skip_if_contended` rolled the insert back and suppressed its error.
    unkeyed_batches = [
        replace(batch, columns=batch.columns.without_unique_key()) if batch.must_exist else batch
        for batch in batches
    ]
    return insert_jobs(unkeyed_batches).job_ids


def insert_jobs(batches: list[InsertBatch]) -> InsertResult:
    """Insert the rows of `batches`, resolve those whose key is taken, and apply the follow-ups."""
    connection = database.get_connection()
    notified_topic = _get_inline_topic(connection, batches)
    if any(map(_get_untyped_key, batches)):
        deduplication.adopt_untyped_keys(batches)
    notification = notified_topic and wakeups.open_coalescing_window(notified_topic)
    skipped_ids, inserted_at = insert.insert_batches(
        connection, list(map(encrypted_rows.encrypt_batch, batches)), notification
    )
    job_ids = new_ids = ids.parse_uuids([hex_id for batch in batches for hex_id in batch.hex_ids])
    result = InsertResult(job_ids, set(), _group_ids_by_bounded_queue(batches, skipped_ids))
    queue_names = [name for name, queue_ids in result.new_ids_by_queue.items() for _ in queue_ids]
    if skipped_ids:
        new_ids = [job_id for job_id in job_ids if job_id not in skipped_ids]
        _resolve_duplicates(batches, skipped_ids, result)
    elif len(job_ids) == 1:
        result.inserted_at = inserted_at
    topics: set[wakeups.Topic] = set()
    if not notified_topic or wakeups.local_listeners:
        topics = {_get_topic(*_get_topic_columns(batch.columns)) for batch in batches}
    transitions.apply_follow_ups(transitions.describe_insertion(new_ids, queue_names, topics, notified_topic))
    return result


def _resolve_duplicates(batches: list[InsertBatch], skipped_ids: Set[UUID], result: InsertResult) -> None:
    """Replace each skipped id in `result` by the existing job's, or insert the row if its key is now free."""
    replacements, retry_batches = deduplication.resolve_duplicates(batches, skipped_ids)
    result.duplicate_ids.update(replacements.values())
    if retry_batches:
        retried = insert_jobs(retry_batches)
        replacements.update(
            zip((UUID(batch.hex_ids[0]) for batch in retry_batches), retried.job_ids, strict=True)
        )
        result.duplicate_ids |= retried.duplicate_ids
        for queue_name, job_ids in retried.new_ids_by_queue.items():
            result.new_ids_by_queue[queue_name] += job_ids
    result.job_ids = [replacements.get(job_id, job_id) for job_id in result.job_ids]


def _group_ids_by_bounded_queue(batches: list[InsertBatch], skipped_ids: Set[UUID]) -> dict[str, list[UUID]]:
    ids_by_queue: dict[str, list[UUID]] = {}
    for batch in batches if conf.get_settings().queues else ():
        if depth_counter.get_capacity(queue_name := batch.columns["queue_name"]):
            ids_by_queue.setdefault(queue_name, []).extend(
                job_id for job_id in ids.parse_uuids(batch.hex_ids) if job_id not in skipped_ids
            )
    return ids_by_queue


def _get_inline_topic(connection: BaseDatabaseWrapper, batches: list[InsertBatch]) -> wakeups.Topic | None:
    """Return the topic that an autocommitted insert notifies in its own statement, to save a round trip."""
    if not (connection.autocommit and insert.is_single_unkeyed_insert(connection, batches)):
        return None
    topic = _get_topic(*_get_topic_columns(batches[0].columns))
    # The statement notifies one channel, and a maintenance topic needs a second.
    return None if wakeups.is_maintenance_topic(topic) else topic


@lru_cache(maxsize=1024)
def _get_topic(stage: int, executor_type: int, queue_name: str) -> wakeups.Topic:
    if stage == Stage.SCHEDULED:
        return wakeups.MAINTENANCE_TOPIC
    return Partition(executor_type, queue_name, stage == Stage.LIMITED)


def build_insert_batches(calls: Iterable[Call], is_external: bool = False) -> list[InsertBatch]:
    """Return the rows of `calls`, in order. Adjacent calls that differ only in payload share a batch.

    `is_external` means that a producer made the calls. Only those may be rejected, debounced or dropped.
    """
    batches: list[InsertBatch] = []
    settings, now = conf.get_settings(), None
    for (task, links, deferred, types), similar in groupby(calls, _get_batch_key):
        if deferred:
            raise _build_missing_argument_error(task, deferred)
        if not (template := task.template) or template.settings is not settings:
            template = task.template = _build_template(task, settings)
        columns = (
            template.external_columns if is_external else template.internal_columns
        ).with_payload_types(types)
        debounce = task.definition.debounce if is_external else None
        if links or debounce or template.is_timed:
            now = now or _CachedClock()
            columns = SharedColumns(_add_timestamps(_add_links(columns, links or {}), now, debounce))
        payloads = [call.payload for call in similar]
        # A schedule's job may be deduplicated. A step or a callback needs a job of its own.
        must_exist = not is_external and "schedule_id" not in columns
        batch = InsertBatch(columns, ids.generate_hex_ids(len(payloads)), payloads, debounce, must_exist)
        batches += split_by_limit_keys(batch, task.definition, is_external) if template.has_keys else (batch,)
    return batches


def _build_missing_argument_error(task: Task[Any, Any], deferred: Mapping[str, Any]) -> InvalidPayload:
    name, source = next(iter(deferred.items()))
    problem = "is missing" if source is None else "is a Ref, which only a workflow's step can take"
    return InvalidPayload(f"{task.name}: argument {name!r} {problem}.")


def split_by_limit_keys(
    batch: InsertBatch, definition: TaskDefinition, strict: bool
) -> Iterator[InsertBatch]:
    """Split `batch` by the limit keys and unique keys of its payloads."""
    tenant, types, start = batch.columns["tenant"], batch.columns.get("payload_types"), 0
    # A key function may read the fields of a model argument.
    with tenant_schemas.select_schema(tenant):
        job_keys = [build_job_keys(definition, payload, types, tenant, strict) for payload in batch.payloads]
    for keys, similar in groupby(job_keys):
        end = start + len(list(similar))
        columns = SharedColumns(batch.columns, gate=keys.gate)
        if keys.unique_key and (definition.unique or batch.debounce):
            columns["unique_key"] = keys.unique_key
        if columns["stage"] != Stage.SCHEDULED:
            columns["stage"] = job_state.get_due_stage(keys.gate)
        yield replace(
            batch,
            columns=columns,
            hex_ids=batch.hex_ids[start:end],
            payloads=batch.payloads[start:end],
            untyped_key=None if keys.untyped_key == keys.unique_key else keys.untyped_key,
        )
        start = end


def _build_template(task: Task[Any, Any], settings: conf.Settings) -> RowTemplate:
    columns, definition = SharedColumns(_build_task_columns(task)), task.definition
    queue = settings.queues.get(columns["queue_name"])
    return RowTemplate(
        settings,
        internal_columns=columns,
        external_columns=SharedColumns(columns, droppable=True)
        if queue and queue.on_full == "drop_oldest"
        else columns,
        is_timed="run_after" in columns or "start_by" in columns,
        has_keys=bool(definition.is_limited or definition.unique),
    )


def _build_task_columns(task: Task[Any, Any]) -> dict[str, Any]:
    options, definition = task.options, task.definition
    traits = registry.get_lookup_traits(task)
    if options["backoff"] != DEFAULT_BACKOFF:
        traits["backoff"] = options["backoff"].stored_fields
    if options["backoff"].delays:
        traits["backoff_delays"] = options["backoff"].delays
    if definition.sensitive:
        traits["sensitive"] = definition.sensitive
    if definition.is_encrypted:
        traits["encrypted"] = True
    if definition.is_limited:
        traits[SIGNATURE_TRAIT] = definition.limits.signature
    if definition.at_most_once:
        traits["at_most_once"] = True
    if definition.retention == 0:
        traits["ephemeral"] = True
    elif definition.retention:
        traits["retention"] = None if math.isinf(definition.retention) else definition.retention
    if definition.if_late == "run":
        traits[RUNS_IF_LATE] = True
    optional = {name: options.get(name) for name in ("idempotency_key", "run_after", "start_by")}
    optional |= {
        name: json_codec.encode(value)
        for name, value in (("traits", traits), ("metadata", options.get("metadata")))
        if value
    }
    return {
        "task_name": task.name,
        "runner": _get_executor_type(definition).value,
        "stage": job_state.get_due_stage(None),
        "tenant": options.get("tenant") or "",
        **{name: options[name] for name in ("queue_name", "priority", "max_attempts", "timeout")},
        **{name: value for name, value in optional.items() if value is not None},
    }


def _get_executor_type(definition: TaskDefinition) -> ExecutorType:
    if definition.remote:
        return ExecutorType.REMOTE
    if definition.at_most_once:
        return ExecutorType.ISOLATED
    return ExecutorType.ASYNC if definition.is_async else ExecutorType.THREAD


def mark_encrypted(links: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return `links` for a job that is encrypted whatever its task is, because it can read encrypted data."""
    links = links or {}
    return {**links, "traits": {**links.get("traits", {}), "encrypted": True}}


def _add_links(columns: dict[str, Any], links: dict[str, Any]) -> dict[str, Any]:
    linked = columns | links
    if "traits" in links or "traits" in columns:
        traits = json_codec.decode(columns.get("traits", "{}")) | links.get("traits", {})
        # Its workflow or its parent job reads its result.
        if "step_id" in links or traits.get("is_child"):
            traits.pop("ephemeral", None)
        linked["traits"] = json_codec.encode(traits)
    return linked


def _add_timestamps(columns: dict[str, Any], now: _CachedClock, debounce: Debounce | None) -> dict[str, Any]:
    """Convert delays to timestamps on the database's clock. A past `run_after` is treated as now."""
    if isinstance(due_at := columns.pop("run_after", None), timedelta):
        due_at += now()
    if debounce:
        due_at = max(due_at or now(), now() + debounce.delay_timedelta)
    if isinstance(due_at, datetime) and due_at > now():
        columns |= {"run_after": due_at, "stage": Stage.SCHEDULED.value}
    if (start_by := columns.get("start_by")) is not None:
        due_at = columns.get("run_after", now())
        columns["start_by"] = start_by = due_at + start_by if isinstance(start_by, timedelta) else start_by
        # `deadlines` first raises the priority when half of the time is left.
        columns["escalate_at"] = min(due_at + (start_by - due_at) / 2, start_by)
    return columns
