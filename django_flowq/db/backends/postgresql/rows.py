"""The bulk write methods of `PostgreSQLBackend`: COPY, column updates, and combined writes."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache, lru_cache
from itertools import batched
from typing import Any

from django.db.models import Model

from django_flowq.db import database
from django_flowq.db.backends.postgresql import prepared
from django_flowq.db.backends.postgresql.encoding import encode_array
from django_flowq.db.notifications import WAKE_CHANNEL
from django_flowq.db.queries.insert import Write
from django_flowq.db.queries.workflow_rows import Row, StepRow, WorkflowRow

# Far below PostgreSQL's limit for one JSON value.
_MAX_JSON_LENGTH = 32_000_000
_NOTIFY_SQL = f", pg_notify('{WAKE_CHANNEL}', %s)"


def insert_with_writes(
    connection: Any, sql: str, params: list[Any], writes: Sequence[Write], wakeup: str | None
) -> list[Any]:
    if wakeup:
        sql, params = sql + _NOTIFY_SQL, [*params, wakeup]
    return prepared.execute_insert(connection, *_combine_writes(writes, sql, params))


def _combine_writes(writes: Sequence[Write], sql: str, params: list[Any]) -> tuple[str, list[Any]]:
    """Prefix `sql` with `writes` as common table expressions. None of them sees another's changes."""
    if not writes:
        return sql, params
    clauses = ", ".join(f"write{index} AS ({write_sql})" for index, (write_sql, _) in enumerate(writes))
    return f"WITH {clauses} {sql}", [*(param for _, param in writes), *params]


def copy_rows(connection: Any, target: str, rows: Iterable[tuple[Any, ...]]) -> None:
    sql = f"COPY {target} FROM STDIN"
    with connection.cursor() as cursor, connection.wrap_database_errors, cursor.copy(sql) as copy:
        for row in rows:
            copy.write_row(row)


def update_column(
    model: type[Model], column: str, value_by_key: Mapping[Any, Any], **shared_values: Any
) -> None:
    connection, key = database.get_connection(), model._meta.pk
    field: Any = model._meta.get_field(column)
    assignments = "".join(f"{name} = %s, " for name in shared_values)
    # No join, so the plan cannot depend on the table's statistics.
    with connection.cursor() as cursor:
        cursor.execute(
            f"UPDATE {model._meta.db_table} SET {assignments}"
            f"{column} = (%s::jsonb ->> {key.column}::text)::{field.cast_db_type(connection)} "
            f"WHERE {key.column} = ANY(%s::{key.cast_db_type(connection)}[])",
            [*shared_values.values(), database.encode_json(value_by_key), encode_array(list(value_by_key))],
        )


def write_rows(
    new_rows: Sequence[Row], changes: Mapping[Row, dict[str, Any]], defer_write: bool
) -> list[Write]:
    writes: list[Write] = []
    for row_type in (WorkflowRow, StepRow):
        inserts = [row for row in new_rows if type(row) is row_type]
        updates = [columns for row, columns in changes.items() if type(row) is row_type]
        writes += [(_build_insert_sql(row_type), chunk) for chunk in _encode_chunks(inserts)]
        writes += [
            (_build_update_sql(row_type, frozenset().union(*updates)), chunk)
            for chunk in _encode_chunks(updates)
        ]
    fits_one_statement = sum(len(param) for _, param in writes) <= _MAX_JSON_LENGTH
    if not writes or (fits_one_statement and defer_write):
        return writes
    for *earlier_writes, (sql, param) in [writes] if fits_one_statement else [[write] for write in writes]:
        with database.get_connection().cursor() as cursor:
            cursor.execute(*_combine_writes(earlier_writes, sql, [param]))
    return []


def insert_row_if_unique(row: Row) -> bool:
    sql = f"{_build_insert_sql(type(row))} ON CONFLICT DO NOTHING RETURNING 1"
    return bool(database.fetch_all(sql, [database.encode_json([row])]))


@cache
def _build_insert_sql(row_type: type[Row]) -> str:
    table, columns = row_type.model._meta.db_table, ", ".join(row_type.__struct_fields__)
    records = f"json_populate_recordset(NULL::{table}, %s::json)"
    return f"INSERT INTO {table} ({columns}) SELECT {columns} FROM {records}"


@lru_cache(maxsize=512)
def _build_update_sql(row_type: type[Row], columns: frozenset[str]) -> str:
    connection, options = database.get_connection(), row_type.model._meta
    sql_types = {field.attname: field.db_type(connection) for field in options.concrete_fields}
    assignments = ", ".join(
        f"{name} = CASE WHEN given ? '{name}' THEN (given ->> '{name}')::{sql_types[name]} ELSE {name} END"
        for name in sorted(columns - {"id"})
    )
    # A hash join cannot use "= ANY", so this is one index probe for each row.
    return (
        f"UPDATE {options.db_table} SET {assignments} FROM jsonb_array_elements(%s::jsonb) given "
        "WHERE id = ANY(ARRAY[(given ->> 'id')::uuid])"
    )


def _encode_chunks(rows: Sequence[Any]) -> Iterator[str]:
    """Yield `rows` as JSON arrays, each of at most _MAX_JSON_LENGTH characters or of one row."""
    if not rows:
        return
    if len(text := database.encode_json(rows)) <= _MAX_JSON_LENGTH or len(rows) == 1:
        yield text
        return
    chunk_size = max(1, len(rows) * _MAX_JSON_LENGTH // len(text) // 2)
    del text
    for chunk in batched(rows, chunk_size, strict=False):
        yield from _encode_chunks(chunk)
