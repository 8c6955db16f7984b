"""The statements that insert new jobs, for `jobs.enqueue` and `jobs.rows`."""

from collections.abc import Iterator, Sequence, Set
from datetime import UTC, datetime
from functools import cached_property, lru_cache
from itertools import batched, chain
from typing import Any
from uuid import UUID

import msgspec

from django_flowq.db import clock, database
from django_flowq.models import Job
from django_flowq.tasks.limits import Debounce

type Write = tuple[str, str]
"""An unexecuted statement and its one parameter. See `Backend.insert_with_writes`."""

KEY_COLUMNS = frozenset({"idempotency_key", "unique_key"})
"""The columns that have a unique index. A row that conflicts on one is skipped."""

_MIN_COPY_ROWS = 12
_INSERT_BATCH_SIZE = 500
_DB_DEFAULTS = {
    field.attname: field.db_default for field in Job._meta.concrete_fields if field.has_db_default()
}
_NO_IDS: Set[UUID] = frozenset()


class SharedColumns(dict[str, Any]):
    """The column values that several jobs share, with JSON as text. Do not mutate it: a task reuses it."""

    _last_typed_columns: SharedColumns | None = None

    def without_unique_key(self) -> SharedColumns:
        return SharedColumns({name: value for name, value in self.items() if name != "unique_key"})

    def with_payload_types(self, types: str | None) -> SharedColumns:
        """Return these columns for payloads with the descriptor `types`. The latest result is cached."""
        if types is None:
            return self
        if (columns := self._last_typed_columns) is None or columns["payload_types"] != types:
            columns = self._last_typed_columns = SharedColumns(self, payload_types=types)
        return columns

    @cached_property
    def is_keyed(self) -> bool:
        return not KEY_COLUMNS.isdisjoint(self)

    @cached_property
    def single_insert_sql(self) -> str:
        created_at = database.get_backend().build_epoch_sql("created_at")
        return f"{_build_insert_sql(tuple(self._non_default_values), 1)} RETURNING {created_at}"

    @cached_property
    def single_insert_params(self) -> list[str | None]:
        """The parameters of `single_insert_sql` that follow the id and the payload."""
        return [None if value is None else str(value) for value in self._non_default_values.values()]

    @cached_property
    def _non_default_values(self) -> dict[str, Any]:
        return {name: value for name, value in self.items() if (name, value) not in _DB_DEFAULTS.items()}


class InsertBatch(msgspec.Struct, gc=False):
    """Jobs that differ only in id and payload."""

    columns: SharedColumns
    hex_ids: list[str]
    payloads: list[str]
    debounce: Debounce | None = None
    # An existing job cannot replace it, so on a conflict it is inserted without its unique key.
    must_exist: bool = False
    # Other writes for the same statement. Allowed only if `is_single_unkeyed_insert`.
    combined_writes: Sequence[Write] = ()
    # The unique key that 0.1.2 gave these calls, if it differs. See `limits.deduplication`.
    untyped_key: str | None = None


def is_single_unkeyed_insert(connection: Any, batches: list[InsertBatch]) -> bool:
    """Whether `batches` is one job that cannot be skipped, whose statement can include other writes."""
    return _is_single_insert(connection, batches) and not batches[0].columns.is_keyed


def _is_single_insert(connection: Any, batches: list[InsertBatch]) -> bool:
    is_single = len(batches) == 1 == len(batches[0].hex_ids)
    return is_single and database.get_backend(connection.alias).supports_combined_writes


def insert_batches(
    connection: Any, batches: list[InsertBatch], wakeup: str | None
) -> tuple[Set[UUID], datetime | None]:
    """Insert the jobs. Return the ids skipped for a key conflict, and `created_at` if it is known.

    `wakeup` is a message for workers. It is allowed only if `is_single_unkeyed_insert`.
    """
    try:
        if _is_single_insert(connection, batches):
            return _insert_one(connection, batches[0], wakeup)
        return _insert_many(connection, batches)
    except Exception:
        # As the ORM does, so that a caller who catches the error cannot commit the rest.
        connection.needs_rollback |= connection.in_atomic_block
        raise


def _insert_one(connection: Any, batch: InsertBatch, wakeup: str | None) -> tuple[Set[UUID], datetime | None]:
    columns = batch.columns
    if timestamps := _get_timestamps(columns):
        columns = SharedColumns(timestamps | columns)
    params = [*batch.hex_ids, *batch.payloads, *columns.single_insert_params]
    rows = database.get_backend(connection.alias).insert_with_writes(
        connection, columns.single_insert_sql, params, batch.combined_writes, wakeup
    )
    return (_NO_IDS, datetime.fromtimestamp(rows[0][0], UTC)) if rows else ({UUID(batch.hex_ids[0])}, None)


def _get_timestamps(columns: dict[str, Any], is_required: bool = False) -> dict[str, datetime]:
    """Return the current time as `created_at` and `run_after`, unless the columns' defaults suffice."""
    if is_required or "run_after" in columns or clock.is_simulated():
        return dict.fromkeys(("created_at", "run_after"), clock.now())
    return {}


def _insert_many(connection: Any, batches: list[InsertBatch]) -> tuple[Set[UUID], datetime | None]:
    backend = database.get_backend(connection.alias)
    job_count = sum([len(batch.hex_ids) for batch in batches])
    defaults: dict[str, Any] = {name: None for batch in batches for name in batch.columns}
    key_columns = sorted(KEY_COLUMNS.intersection(defaults))
    # Producers that insert their keys in one order never deadlock. And jobs that are claimed together
    # are much cheaper to claim and complete if they are stored on the same pages.
    order = key_columns or ("queue_name", "priority")
    batches = sorted(batches, key=lambda batch: [batch.columns.get(name, "") for name in order])
    # The rows of several statements need one timestamp, so that their ids alone determine their order.
    has_many_statements = bool(key_columns) and job_count > _INSERT_BATCH_SIZE
    defaults |= _get_timestamps(defaults, is_required=has_many_statements or not backend.has_server_clock)
    columns, created_at = tuple(defaults), defaults.get("created_at")
    rows = _iterate_rows(connection, batches, defaults)
    if job_count >= _MIN_COPY_ROWS and backend.supports_copy and not key_columns:
        backend.copy_rows(connection, _build_target_sql(columns), rows)
        return _NO_IDS, created_at
    inserted_rows = []
    for chunk in batched(rows, _INSERT_BATCH_SIZE, strict=False):
        sql = f"{_build_insert_sql(columns, len(chunk))} RETURNING id"
        inserted_rows += database.fetch_all(sql, list(chain.from_iterable(chunk)))
    if len(inserted_rows) == job_count:
        return _NO_IDS, created_at
    job_ids = {UUID(hex_id) for batch in batches for hex_id in batch.hex_ids}
    return job_ids.difference(database.to_uuid(job_id) for (job_id,) in inserted_rows), created_at


def _iterate_rows(
    connection: Any, batches: list[InsertBatch], defaults: dict[str, Any]
) -> Iterator[tuple[Any, ...]]:
    """Yield each job's id, payload and values of the columns in `defaults`."""
    adapt_values = database.get_backend(connection.alias).adapt_values
    for batch in batches:
        shared_values = adapt_values((defaults | batch.columns).values(), connection)
        for id_and_payload in zip(batch.hex_ids, batch.payloads, strict=True):
            yield id_and_payload + shared_values


def _build_target_sql(columns: tuple[str, ...]) -> str:
    return f"flowq_job (id, payload, {', '.join(columns)})"


@lru_cache(maxsize=256)
def _build_insert_sql(columns: tuple[str, ...], row_count: int) -> str:
    rows = ", ".join([f"({', '.join(['%s'] * (len(columns) + 2))})"] * row_count)
    on_conflict = "" if KEY_COLUMNS.isdisjoint(columns) else " ON CONFLICT DO NOTHING"
    return f"INSERT INTO {_build_target_sql(columns)} VALUES {rows}{on_conflict}"
