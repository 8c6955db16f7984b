"""The bulk write methods of `SQLiteBackend`. They use executemany(), because there is no round trip."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec
from django.db.models import Model
from msgspec import UNSET

from django_flowq.db import database
from django_flowq.db.backends.sqlite.encoding import adapt_value
from django_flowq.db.queries.insert import Write
from django_flowq.db.queries.workflow_rows import Row, StepRow, WorkflowRow


def update_column(
    model: type[Model], column: str, value_by_key: Mapping[Any, Any], **shared_values: Any
) -> None:
    rows = [(*shared_values.values(), value, key) for key, value in value_by_key.items()]
    _update_rows(model, [*shared_values, column], rows)


def write_rows(
    new_rows: Sequence[Row], changes: Mapping[Row, dict[str, Any]], defer_write: bool
) -> list[Write]:
    for row_type in (WorkflowRow, StepRow):
        if inserts := [row for row in new_rows if type(row) is row_type]:
            _insert_rows(row_type, inserts)
        updates_by_columns: defaultdict[tuple[str, ...], list[Any]] = defaultdict(list)
        for row, change in changes.items():
            if type(row) is row_type:
                row_id, *values = change.values()
                updates_by_columns[tuple(change)[1:]].append([*values, row_id])
        for columns, updates in updates_by_columns.items():
            _update_rows(row_type.model, columns, updates)
    return []


def insert_row_if_unique(row: Row) -> bool:
    return bool(_insert_rows(type(row), [row], "ON CONFLICT DO NOTHING"))


def _insert_rows(row_type: type[Row], rows: Sequence[Row], on_conflict: str = "") -> int:
    table, columns = row_type.model._meta.db_table, row_type.__struct_fields__
    placeholders = ", ".join(["%s"] * len(columns))
    sql = f"INSERT INTO {table} ({', '.join(columns)}) VALUES ({placeholders}) {on_conflict}"
    return _execute_many(sql, map(msgspec.structs.astuple, rows))


def _update_rows(model: type[Model], columns: Iterable[str], rows: Iterable[Sequence[Any]]) -> None:
    """Each of `rows` holds the values of `columns`, followed by the primary key."""
    assignments = ", ".join(f"{column} = %s" for column in columns)
    _execute_many(f"UPDATE {model._meta.db_table} SET {assignments} WHERE {model._meta.pk.column} = %s", rows)


def _execute_many(sql: str, rows: Iterable[Sequence[Any]]) -> int:
    connection = database.get_connection()
    params = [[None if value is UNSET else adapt_value(value, connection) for value in row] for row in rows]
    with connection.cursor() as cursor:
        cursor.executemany(sql, params)
        return int(cursor.rowcount)
