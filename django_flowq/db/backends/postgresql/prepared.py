"""Server-side prepared statements for claims, outcomes and single inserts, which call this module.

For one job, planning these statements takes longer than executing them. Preparing is only an optimisation:
behind a connection pooler, or after a session has lost a statement, they run unprepared.

They use SQL's PREPARE and EXECUTE. psycopg's `prepare=True` requires a `prepare_threshold`, which would
also prepare the project's queries, and psycopg deallocates every statement after each rollback.
"""

import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple

from django.db import DatabaseError

from django_flowq.db import database
from django_flowq.db.backends.postgresql import pooler

in_worker = False
"""Set by a worker process, whose sessions are long-lived and not shared with a web request."""

# A cached plan outlives the statistics that it was built from, perhaps those of an empty table. These
# planner settings make it use the indexes regardless. They last until the transaction ends.
BY_KEY = "SET LOCAL enable_seqscan = off; SET LOCAL plan_cache_mode = force_generic_plan; "
IN_INDEX_ORDER = f"{BY_KEY}SET LOCAL enable_bitmapscan = off; SET LOCAL jit = off; "

# A connection that lasts for one request stays below this count, and so never pays for a PREPARE.
_INSERT_PREPARE_THRESHOLD = 5
_MISSING_STATEMENT_SQLSTATE = "26000"
# The statement is missing, already exists, or has parameter or result types that a migration has changed.
_INVALID_STATEMENT_SQLSTATES = (_MISSING_STATEMENT_SQLSTATE, "42P05", "0A000", "42804", "42883")
_PLACEHOLDER = re.compile(r"%(?:\((\w+)\))?s")


class StatelessSQL(str):
    """SQL of this package that leaves no state for the next job, so its session needs no reset."""

    __slots__ = ()


class _Statement(NamedTuple):
    name: str
    prepare_sql: StatelessSQL
    execute_sql: StatelessSQL


class _SessionStatements:
    """The statements that one driver connection has prepared."""

    def __init__(self, connection: Any) -> None:
        self.names: set[str] = set()
        self.insert_count = 0
        self.insert_cursor = connection.Database.ClientCursor(connection.connection)
        # Django's pool may reset a session, and with a `prepare_threshold` psycopg runs DEALLOCATE ALL.
        self.is_enabled = not connection.pool and connection.connection.prepare_threshold is None


def fetch_all(sql: str, params: dict[str, Any], planner_settings: str = IN_INDEX_ORDER) -> list[Any]:
    """Return the rows of `sql`, which in a worker is prepared and runs under `planner_settings`.

    PostgreSQL must be able to infer each parameter's type from its position in `sql`.
    """
    connection: Any = database.get_connection()
    if not in_worker:
        return database.fetch_all(sql, params)
    # EXECUTE accepts no server-side parameters.
    if not connection.features.uses_server_side_binding:
        with _recover_from_invalid_statement(connection, statements := _get_statements(connection)):
            if statement := _prepare_statement(connection, statements, sql, planner_settings):
                return _fetch_last_result(connection, statement.execute_sql, params)
    return _fetch_last_result(connection, StatelessSQL(sql), params)


def execute_insert(connection: Any, sql: str, params: list[Any]) -> list[Any]:
    """Return the rows of an INSERT, which is prepared in any process once its connection has run several.

    It is not prepared in a transaction, which a missing statement would abort.
    """
    statements = _get_statements(connection)
    statements.insert_count += 1
    if (
        statements.insert_count > _INSERT_PREPARE_THRESHOLD
        and not _has_cursor_hooks(connection)
        and _can_retry(connection)
    ):
        with _recover_from_invalid_statement(connection, statements), connection.wrap_database_errors:
            if statement := _prepare_statement(connection, statements, sql):
                # A reused cursor keeps its adapters, which saves about a tenth of an enqueue's time.
                return list(statements.insert_cursor.execute(statement.execute_sql, params).fetchall())
    return _fetch_last_result(connection, StatelessSQL(sql), params)


def reconcile_statements(driver_connection: Any, server_names: set[str]) -> set[str]:
    """Forget the statements that are not in `server_names`. Return the names that other code prepared."""
    if statements := getattr(driver_connection, "flowq_statements", None):
        statements.names &= server_names
        return server_names.difference(statements.names)
    return server_names


def is_statement_missing(error: DatabaseError) -> bool:
    """Whether `error` is for a prepared statement that was deallocated."""
    return getattr(error.__cause__, "sqlstate", None) == _MISSING_STATEMENT_SQLSTATE


def _get_statements(connection: Any) -> _SessionStatements:
    connection.close_if_health_check_failed()
    if connection.connection is None:
        connection.ensure_connection()
    # Stored on the driver connection, which in a worker outlives each job's Django connection.
    statements: _SessionStatements | None = getattr(connection.connection, "flowq_statements", None)
    if statements is None:
        statements = connection.connection.flowq_statements = _SessionStatements(connection)
    return statements


def _prepare_statement(
    connection: Any, statements: _SessionStatements, sql: str, planner_settings: str = ""
) -> _Statement | None:
    """Prepare `sql` unless the session already has. Return None if the session cannot keep statements."""
    if not statements.is_enabled:
        return None
    if (statement := _build_statement(sql, planner_settings)).name not in statements.names:
        if pooler.is_pooled(connection):
            statements.is_enabled = False
            return None
        with connection.cursor() as cursor:
            cursor.execute(statement.prepare_sql)
        statements.names.add(statement.name)
    return statement


@contextmanager
def _recover_from_invalid_statement(connection: Any, statements: _SessionStatements) -> Iterator[None]:
    """On an invalid statement, stop preparing. Suppress the error if the caller can retry unprepared."""
    try:
        yield
    except DatabaseError as error:
        if getattr(error.__cause__, "sqlstate", None) not in _INVALID_STATEMENT_SQLSTATES:
            raise
        statements.is_enabled = False
        statements.names.clear()
        if not _can_retry(connection):
            raise


def _has_cursor_hooks(connection: Any) -> bool:
    """Whether an execute wrapper, the query log or a third-party backend must see each statement."""
    # Such a backend may run SQL for each cursor, for example to select a tenant's schema.
    is_builtin_backend = connection.settings_dict["ENGINE"].startswith("django.")
    return bool(connection.execute_wrappers or connection.queries_logged or not is_builtin_backend)


def _can_retry(connection: Any) -> bool:
    """Whether a failed statement aborts nothing else: `connection` is in no transaction and no pipeline."""
    info = connection.connection.info
    return bool(connection.autocommit and not info.transaction_status and not info.pipeline_status)


def _fetch_last_result(connection: Any, sql: str, params: Any) -> list[Any]:
    with connection.cursor() as cursor:
        cursor.execute(sql, params)
        with connection.wrap_database_errors:
            while cursor.cursor.nextset():
                pass
            rows: list[Any] = cursor.cursor.fetchall()
    return rows


@lru_cache(maxsize=256)
def _build_statement(sql: str, planner_settings: str) -> _Statement:
    name = f"flowq_{hashlib.blake2b(sql.encode(), digest_size=8).hexdigest()}"
    placeholders: list[str] = []

    def number_placeholder(match: re.Match[str]) -> str:
        if match[1] and match[0] in placeholders:
            return f"${placeholders.index(match[0]) + 1}"
        placeholders.append(match[0])
        return f"${len(placeholders)}"

    prepare_sql = f"PREPARE {name} AS {_PLACEHOLDER.sub(number_placeholder, sql) % ()}"
    execute_sql = f"{planner_settings}EXECUTE {name}({', '.join(placeholders)})"
    return _Statement(name, StatelessSQL(prepare_sql), StatelessSQL(execute_sql))
