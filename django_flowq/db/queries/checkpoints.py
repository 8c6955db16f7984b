"""The statements on checkpoints and the other rows of durable functions, for `durable` and `jobs.replay`.

They are raw SQL because they run for every step or message, or copy values that may be large.
"""

from collections.abc import Collection, Iterable, Mapping
from datetime import UTC, datetime
from typing import Any, NamedTuple
from uuid import UUID

import msgspec

from django_flowq import encryption, json_codec
from django_flowq.db import database, job_state, querysets, sizes
from django_flowq.db.partitions import Partition
from django_flowq.db.records import ClaimedJob, LeaseOwner, Wait
from django_flowq.models import Checkpoint, ChildLink, ResumeRequest, Suspension
from django_flowq.models.attempt import CheckpointKind, CheckpointStatus
from django_flowq.models.job import SUSPENDED_RUN_AFTER, JobStatus, Stage

_UPDATED_COLUMNS = ("status", "sequence", "value", "value_types", "due_at", "finished_at")
_OLDEST_MESSAGE_SQL = (
    "FROM flowq_message WHERE job_id = %s AND step_name IS NULL AND topic = %s ORDER BY id LIMIT 1"
)


class StepRecord(msgspec.Struct, gc=False):
    """A `Checkpoint` row, with its value as JSON text. `status` is None until it is stored."""

    name: str
    kind: str
    status: str | None = None
    sequence: int = 0
    is_optional: bool = False
    due_at: datetime | None = None
    text: str | None = None
    types: str | None = None
    # False if `text` and `types` were omitted to keep the history within MAX_BYTES.
    is_loaded: bool = True

    def get_stored_value(self) -> tuple[Any, str | None]:
        return json_codec.decode(self.text or "null"), self.types


class IdleJob(NamedTuple):
    id: UUID
    is_suspended: bool
    partition: Partition


class StoredWaits(NamedTuple):
    waits: list[Wait]
    # The suspension's `due_at` has passed.
    is_due: bool


def load_steps(job_id: UUID, name: str | None = None) -> list[StepRecord]:
    """Return the job's steps, or the one called `name`, with the values of the first MAX_BYTES."""
    size = sizes.build_size_sql("value", "value_types")
    rows = _fetch_rows(
        f"SELECT name, coalesce(kind, '{CheckpointKind.CHECKPOINT}'), "
        f"coalesce(status, '{CheckpointStatus.COMPLETED}'), coalesce(sequence, 0), is_optional IS TRUE, "
        f"{database.get_backend().build_epoch_sql('due_at')}, "
        "CASE WHEN is_loaded THEN value END, CASE WHEN is_loaded THEN value_types END, is_loaded "
        f"FROM (SELECT name, kind, status, sequence, is_optional, due_at, value, value_types, "
        f"sum({size}) OVER (ORDER BY name) - {size} < {sizes.MAX_BYTES} AS is_loaded FROM flowq_checkpoint "
        f"WHERE job_id = %(id)s{'' if name is None else ' AND name = %(name)s'}) steps",
        {"id": database.adapt_value(job_id), "name": name},
    )
    records = [StepRecord(*row) for row in rows]
    for record, row in zip(records, rows, strict=True):
        record.text, record.types = encryption.decrypt(record.text), encryption.decrypt(record.types)
        record.due_at = None if row[5] is None else datetime.fromtimestamp(row[5], UTC)
    return records


def save_step(run: ClaimedJob, lease_owner: LeaseOwner, record: StepRecord) -> bool:
    """Insert or update `record` in one statement. Return False if `lease_owner` no longer owns `run`."""
    backend = database.get_backend()
    job_id, due_at = backend.adapt_values((run.id, record.due_at), database.get_connection())
    params: dict[str, Any] = {
        "id": job_id,
        "holder": lease_owner.id,
        "runs": run.runs,
        "name": record.name,
        "kind": str(record.kind),
        "status": str(record.status),
        "sequence": record.sequence,
        "is_optional": record.is_optional,
        "value": None if record.text == "null" else record.text,
        "types": record.types,
        "due_at": due_at,
    }
    if run.is_encrypted:
        params |= {name: encryption.encrypt(params[name]) for name in ("value", "types")}
    now = backend.build_now_sql(params)
    finished_at = "NULL" if record.status == CheckpointStatus.WAITING else now
    sql = (
        "INSERT INTO flowq_checkpoint "
        f"(job_id, name, kind, is_optional, created_at, {', '.join(_UPDATED_COLUMNS)}) "
        f"SELECT id, %(name)s, %(kind)s, %(is_optional)s, {now}, %(status)s, %(sequence)s, %(value)s, "
        f"%(types)s, %(due_at)s, {finished_at} FROM flowq_job job WHERE id = %(id)s "
        f"AND {job_state.build_ownership_sql('job', '%(runs)s')} {backend.build_row_lock_sql()} "
        "ON CONFLICT (job_id, name) DO UPDATE SET "
        f"{', '.join(f'{column} = excluded.{column}' for column in _UPDATED_COLUMNS)} RETURNING 1"
    )
    return bool(_fetch_rows(sql, params))


def _fetch_rows(sql: str, params: dict[str, Any]) -> list[Any]:
    # A prepared statement's planner settings would last until the end of the handler's transaction.
    if database.get_connection().in_atomic_block:
        return database.fetch_all(sql, params)
    return database.get_backend().fetch_prepared(sql, params)


def copy_job_rows(model: type[Checkpoint | ChildLink], target_by_source: Mapping[UUID, UUID]) -> None:
    """Give each target job a copy of its source job's rows of `model`."""
    connection, options = database.get_connection(), model._meta
    source_rows = model._base_manager.using(connection.alias).filter(
        querysets.InArray("job_id", target_by_source)
    )
    rows = [
        [database.adapt_value(job_id, connection) for job_id in (target_by_source[source_id], source_id)]
        for source_id in source_rows.values_list("job_id", flat=True).distinct()
    ]
    columns = ", ".join(str(field.column) for field in options.concrete_fields if field.name != "job")
    with connection.cursor() as cursor:
        cursor.executemany(
            f"INSERT INTO {options.db_table} (job_id, {columns}) "
            f"SELECT %s, {columns} FROM {options.db_table} WHERE job_id = %s",
            rows,
        )


def insert_child_links(
    parent_id: UUID, step_name: str, children: Iterable[tuple[int, UUID | None, UUID | None]]
) -> None:
    """Insert a link for each (index, job id, workflow id) of `children`."""
    rows = [
        (parent_id.hex, step_name, index, job_id and job_id.hex, workflow_id and workflow_id.hex)
        for index, job_id, workflow_id in children
    ]
    source = database.get_backend().build_json_rows_sql(("uuid", "text", "integer", "uuid", "uuid"))
    _execute(
        "INSERT INTO flowq_child_link (job_id, step_name, item_index, child_job_id, child_workflow_id) "
        + source,
        [database.encode_json(rows)],
    )


def lock_recipient(job_id: UUID) -> str | None:
    """Return the job's status, with a lock that blocks neither its claim, its steps nor its outcome."""
    sql = f"SELECT status FROM flowq_job WHERE id = %s {database.get_backend().key_share_lock_sql}"
    return next((status for (status,) in database.fetch_all(sql, [database.adapt_value(job_id)])), None)


def lock_idle_jobs(job_ids: Collection[UUID]) -> list[IdleJob]:
    """Lock those of `job_ids` that are neither running nor locked."""
    in_ids, params = _build_id_condition("id", job_ids)
    rows = database.fetch_all(
        f"SELECT id, (stage = {Stage.SCHEDULED:d} AND run_after = %(suspended)s) IS TRUE, runner, "
        f"queue_name, gate IS NOT NULL FROM flowq_job WHERE {in_ids} AND status <> '{JobStatus.RUNNING}' "
        f"{database.get_backend().build_row_lock_sql(skip_locked=True)}",
        params | {"suspended": database.adapt_value(SUSPENDED_RUN_AFTER)},
    )
    return [
        IdleJob(database.to_uuid(row[0]), bool(row[1]), Partition(row[2], row[3], bool(row[4])))
        for row in rows
    ]


def insert_resume_requests(job_ids: Collection[UUID]) -> None:
    in_ids, params = _build_id_condition("id", job_ids)
    now = database.get_backend().build_now_sql(params)
    _execute(
        "INSERT INTO flowq_resume_request (job_id, created_at) "
        f"SELECT id, {now} FROM flowq_job WHERE {in_ids}",
        params,
    )


def delete_job_rows(model: type[ResumeRequest | Suspension], job_ids: Collection[UUID]) -> None:
    in_ids, params = _build_id_condition("job_id", job_ids)
    _execute(f"DELETE FROM {model._meta.db_table} WHERE {in_ids}", params)


def load_waits(job_ids: Collection[UUID], now: datetime) -> dict[UUID, StoredWaits]:
    in_ids, params = _build_id_condition("job_id", job_ids)
    rows = database.fetch_all(
        f"SELECT job_id, waits, due_at <= %(due)s FROM flowq_suspension WHERE {in_ids}",
        params | {"due": database.adapt_value(now)},
    )
    return {
        database.to_uuid(job_id): StoredWaits(msgspec.json.decode(waits, type=list[Wait]), bool(is_due))
        for job_id, waits, is_due in rows
    }


def make_claimable(job_ids: Collection[UUID]) -> None:
    in_ids, params = _build_id_condition("id", job_ids)
    now = database.get_backend().build_now_sql(params)
    _execute(
        f"UPDATE flowq_job SET stage = {job_state.DUE_STAGE_SQL}, run_after = {now} WHERE {in_ids}", params
    )


def has_untaken_message(job_id: UUID, topic: str) -> bool:
    return bool(database.fetch_all(f"SELECT 1 {_OLDEST_MESSAGE_SQL}", [database.adapt_value(job_id), topic]))


def lock_oldest_message(job_id: UUID, topic: str) -> tuple[int, str | None, str | None] | None:
    """Return the id, JSON text and type descriptor of the job's oldest untaken message with `topic`."""
    sql = f"SELECT id, value, value_types {_OLDEST_MESSAGE_SQL} {database.get_backend().build_row_lock_sql()}"
    for message_id, text, types in database.fetch_all(sql, [database.adapt_value(job_id), topic]):
        return message_id, encryption.decrypt(text), encryption.decrypt(types)
    return None


def mark_message_taken(message_id: int, step_name: str) -> None:
    sql = "UPDATE flowq_message SET step_name = %s, value = NULL, value_types = NULL WHERE id = %s"
    _execute(sql, [step_name, message_id])


def has_open_links(job_id: UUID, step_name: str) -> bool:
    sql = "SELECT 1 FROM flowq_child_link WHERE job_id = %s AND step_name = %s AND status IS NULL LIMIT 1"
    return bool(database.fetch_all(sql, [database.adapt_value(job_id), step_name]))


def has_outdated_workers() -> bool:
    """Whether a process that predates durable functions has a lease, which may have expired."""
    return bool(
        database.fetch_all("SELECT 1 FROM flowq_worker_process WHERE supports_durable IS NULL LIMIT 1")
    )


def _build_id_condition(column: str, job_ids: Collection[UUID]) -> tuple[str, dict[str, Any]]:
    backend = database.get_backend()
    return backend.build_in_sql(column, "%(ids)s", "uuid"), {"ids": backend.encode_list(job_ids)}


def _execute(sql: str, params: Any) -> None:
    with database.get_connection().cursor() as cursor:
        cursor.execute(sql, params)
