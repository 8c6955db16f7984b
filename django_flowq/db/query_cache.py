"""Querysets compiled to SQL once, for `db.queries` statements that run too often to compile each time."""

from collections.abc import Callable
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

from django.conf import settings
from django.db import connections
from django.db.models import Expression, Func, QuerySet, TextField

from django_flowq.db import database


class Param(Expression):
    """A placeholder in a queryset, for the parameter `name` of each execution."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    def as_sql(self, compiler: Any, connection: Any) -> Any:
        return "%s", (self,)


class RowLocator(Func):
    """`Backend.row_locator` of a job.

    It may miss a job that changed after the statement began, so use it only with SKIP LOCKED.
    """

    output_field = TextField()

    def as_sql(self, compiler: Any, connection: Any, *args: Any, **extra: Any) -> Any:
        return f"flowq_job.{database.get_backend(connection.alias).row_locator}", ()


def compile_queryset(build_queryset: Callable[..., QuerySet[Any, Any]], *args: Any) -> str:
    """Return the SQL of `build_queryset(*args)`, with constants inlined and `%(name)s` for each Param."""
    return _compile_queryset(database.get_alias(), settings.USE_TZ, build_queryset, args)


@lru_cache(maxsize=512)
def _compile_queryset(
    alias: str, use_tz: bool, build_queryset: Callable[..., QuerySet[Any, Any]], args: tuple[Any, ...]
) -> str:
    connection = connections[alias]
    connection.ensure_connection()
    query = build_queryset(*args).query
    query.subquery = True
    # Django compiles FOR UPDATE only inside a transaction, but a single statement needs none.
    autocommit, connection.autocommit = connection.autocommit, False
    try:
        sql, params = query.get_compiler(alias).as_sql()
    finally:
        connection.autocommit = autocommit
    quote_value = connection.schema_editor().quote_value
    return str(sql) % tuple(
        f"%({param.name})s" if isinstance(param, Param) else quote_value(param) for param in params
    )


def update_selected(
    selection: str, limit: int, assignments: str, returning: str, params: dict[str, Any]
) -> list[Any]:
    """Update the first `limit` jobs of `selection`, an ordered, locking query for ids, in one statement."""
    if not may_match_rows(selection, params):
        return []
    return database.fetch_all(build_update_sql(selection, assignments, returning), params | {"limit": limit})


def build_update_sql(selection: str, assignments: str, returning: str, max_bytes: int | None = None) -> str:
    """Return the SQL of `update_selected`. It takes the parameter `limit`.

    With `max_bytes`, `selection` selects a RowLocator as `locator` and a byte count as `size`, and the last
    updated job is the one at which the sum of the sizes reaches `max_bytes`.
    """
    backend = database.get_backend()
    rows = backend.build_limit_sql(selection, "%(limit)s")
    if max_bytes:
        offset = "sum(size) OVER (ROWS UNBOUNDED PRECEDING) - size AS byte_offset"
        measured = f"SELECT locator, {offset} FROM ({rows}) selected"
        rows = f"SELECT locator FROM ({measured}) measured WHERE byte_offset < {max_bytes:d}"
    condition = backend.build_in_query_sql(backend.row_locator if max_bytes else "id", rows)
    return f"UPDATE flowq_job SET {assignments} WHERE {condition} RETURNING {returning}"


def may_match_rows(selection: str, params: dict[str, Any]) -> bool:
    """Return False if an update of `selection` should be skipped because it would match no row.

    Only a global write lock justifies the extra query: even an update of no rows takes that lock, which can
    fail a request's transaction.
    """
    return not database.get_backend().has_global_write_lock or bool(
        database.fetch_all(f"{selection} LIMIT 1", params)
    )


def get_next_due_times(
    queries: list[Callable[[], QuerySet[Any, Any]]],
) -> tuple[datetime, list[datetime | None]]:
    """Return the current time, and the first timestamp of each of `queries`, from one statement."""
    backend = database.get_backend()
    params: dict[str, Any] = {}
    expressions = [
        backend.build_now_sql(params),
        *(f"({compile_queryset(query)} LIMIT 1)" for query in queries),
    ]
    timestamps = ", ".join(f"{sql} AS time{index}" for index, sql in enumerate(expressions))
    columns = ", ".join(backend.build_epoch_sql(f"time{index}") for index in range(len(expressions)))
    ((now, *due_times),) = database.fetch_all(f"SELECT {columns} FROM (SELECT {timestamps}) times", params)
    return datetime.fromtimestamp(now, UTC), [
        seconds and datetime.fromtimestamp(seconds, UTC) for seconds in due_times
    ]
