"""The upsert with which `events.counters` stores its counts."""

from collections.abc import Sequence
from typing import Any

from django.db.models import Model

from django_flowq.db import database


def increment_counters(model: type[Model], columns: Sequence[str], rows: list[tuple[Any, ...]]) -> None:
    """Add to the `columns` of `model`, inserting missing rows.

    Each of `rows` is a primary key, adapted for a raw statement, followed by an amount for each column.
    """
    if not rows:
        return
    connection, backend, table = database.get_connection(), database.get_backend(), model._meta.db_table
    key_types = {str(field.column): str(field.cast_db_type(connection)) for field in model._meta.pk_fields}
    sql_types = key_types | dict.fromkeys(columns, "double precision")
    assignments = ", ".join(f"{column} = {table}.{column} + excluded.{column}" for column in columns)
    # One parameter, because the driver takes longer to send thousands than the server takes to write them.
    with connection.cursor() as cursor:
        cursor.execute(
            f"INSERT INTO {table} ({', '.join(sql_types)}) {backend.build_json_rows_sql(sql_types.values())} "
            f"ON CONFLICT ({', '.join(key_types)}) DO UPDATE SET {assignments}",
            # Sorted, so that two writers never deadlock.
            [database.encode_json(sorted(rows))],
        )
