"""`Backend` for PostgreSQL: its SQL fragments, and the functions of the sibling modules as its methods."""

from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any

from django.core import checks
from django.db.models import Index, Model

from django_flowq.db import database
from django_flowq.db.backends.base import Backend
from django_flowq.db.backends.postgresql import (
    encoding,
    listen_notify,
    locks,
    outcomes,
    prepared,
    rows,
    session_tags,
)
from django_flowq.db.backends.postgresql.diagnostics import PostgreSQLDiagnostics
from django_flowq.db.backends.postgresql.sessions import PostgreSQLSessionBackend
from django_flowq.db.notifications import Listener

_SAMPLE_FRACTION = 0.02
_MIN_SAMPLE_PAGES = 500
_MAX_SAMPLE_PAGES = 3_000


class PostgreSQLBackend(Backend):
    has_global_write_lock = False
    has_server_clock = True
    has_server_sessions = True
    has_notifications = True
    has_dead_index_entries = True
    supports_combined_writes = True
    supports_copy = True
    sessions = PostgreSQLSessionBackend()
    diagnostics = PostgreSQLDiagnostics()
    row_locator = "ctid"
    key_share_lock_sql = "FOR KEY SHARE"

    def check_driver(self, connection: Any) -> list[checks.CheckMessage]:
        if connection.Database.__name__ == "psycopg":
            return []
        return [
            checks.Error(
                "django_flowq needs psycopg 3, and this project uses psycopg2.",
                hint="Run: pip install 'psycopg[binary]'. Django then uses it for the whole project.",
                id="flowq.E003",
            )
        ]

    def encode_list(self, values: Iterable[Any]) -> str:
        return encoding.encode_array(list(values))

    def add_index(self, schema_editor: Any, model: type[Model], index: Index) -> None:
        # A migration runs in a transaction only if its caller opened one, and CONCURRENTLY fails there.
        concurrently = not schema_editor.connection.in_atomic_block
        schema_editor.remove_index(model, index, concurrently=concurrently)
        schema_editor.add_index(model, index, concurrently=concurrently)

    def build_in_sql(self, column: str, placeholder: str, sql_type: str) -> str:
        return f"{column} = ANY({placeholder}::{sql_type}[])"

    def build_list_sql(self, placeholder: str) -> str:
        return f"unnest({placeholder}::text[]) given(value)"

    def build_json_rows_sql(self, sql_types: Iterable[str]) -> str:
        columns = ", ".join(f"(value ->> {index})::{sql_type}" for index, sql_type in enumerate(sql_types))
        return f"SELECT {columns} FROM jsonb_array_elements(%s::jsonb)"

    def build_now_sql(self, params: dict[str, Any]) -> str:
        return encoding.build_now_sql()

    def build_epoch_sql(self, timestamp: str) -> str:
        return f"date_part('epoch', {timestamp})"

    def build_hour_sql(self, timestamp: str) -> str:
        return f"date_trunc('hour', {timestamp}, 'UTC')"

    def build_hex_sql(self, uuid: str) -> str:
        return f"encode(uuid_send({uuid}), 'hex')"

    def build_row_lock_sql(self, skip_locked: bool = False) -> str:
        return "FOR NO KEY UPDATE SKIP LOCKED" if skip_locked else "FOR NO KEY UPDATE"

    def build_limit_sql(self, ordered_query: str, limit: int | str) -> str:
        # The inner limit is hidden from the planner, which then prefers the index's order whatever its
        # statistics say. The outer one keeps the estimated cost below the threshold of JIT compilation.
        return f"SELECT * FROM ({ordered_query} LIMIT (SELECT CAST({limit} AS bigint))) ordered LIMIT {limit}"

    def build_in_query_sql(self, column: str, query: str) -> str:
        # ARRAY() runs the query exactly once, which IN () does not guarantee.
        return f"{column} = ANY(ARRAY({query}))"

    def build_lateral_lock_sql(self, source: str, id_query: str) -> str:
        lock = self.build_row_lock_sql(skip_locked=True)
        return f"SELECT job.id::text FROM {source}, LATERAL ({id_query} {lock}) job"

    def build_quota_selection_sql(self, placeholder: str, job_queries: Iterable[str], size_sql: str) -> str:
        quotas = (
            "SELECT value ->> 0 AS tenant, (value ->> 1)::bigint AS job_count "
            f"FROM jsonb_array_elements({placeholder}::jsonb)"
        )
        lock = self.build_row_lock_sql(skip_locked=True)
        select = f"SELECT {self.row_locator} AS locator, {size_sql} AS size"
        jobs = " UNION ALL ".join(
            f"SELECT * FROM ({select} {query} LIMIT quota.job_count {lock}) locked" for query in job_queries
        )
        # OFFSET 0 makes each quota's JSON be parsed once, and not for each job.
        return f"SELECT job.* FROM ({quotas} OFFSET 0) quota, LATERAL ({jobs}) job"

    def build_job_sample_sql(self) -> tuple[str, float]:
        ((page_count,),) = database.fetch_all(
            "SELECT pg_relation_size('flowq_job') / current_setting('block_size')::int"
        )
        sample_pages = min(max(page_count * _SAMPLE_FRACTION, _MIN_SAMPLE_PAGES), _MAX_SAMPLE_PAGES)
        fraction = sample_pages / max(page_count, sample_pages)
        return f"flowq_job TABLESAMPLE SYSTEM ({100 * fraction:f}) REPEATABLE (0)", 1 / fraction

    def read_clock(self) -> datetime:
        timestamp: datetime = database.fetch_all(f"SELECT {encoding.build_now_sql()} AT TIME ZONE 'UTC'")[0][
            0
        ]
        return timestamp.replace(tzinfo=UTC)

    def create_listener(self, channel: str, timeout: float) -> Listener:
        return listen_notify.PostgreSQLListener(channel, timeout)

    def enable_prepared_statements(self) -> None:
        prepared.in_worker = True

    is_statement_missing = staticmethod(prepared.is_statement_missing)
    fetch_prepared = staticmethod(prepared.fetch_all)
    insert_with_writes = staticmethod(rows.insert_with_writes)
    copy_rows = staticmethod(rows.copy_rows)
    update_column = staticmethod(rows.update_column)
    write_rows = staticmethod(rows.write_rows)
    insert_row_if_unique = staticmethod(rows.insert_row_if_unique)
    write_outcomes = staticmethod(outcomes.write_outcomes)

    begin_transaction = staticmethod(locks.begin_transaction)
    use_read_committed = staticmethod(locks.use_read_committed)
    skip_if_contended = staticmethod(locks.skip_if_contended)
    acquire_locks = staticmethod(locks.acquire_locks)
    try_acquire_lock = staticmethod(locks.try_acquire_lock)
    is_lock_timeout = staticmethod(locks.is_lock_timeout)

    tag_session = staticmethod(session_tags.tag_session)
    terminate_sessions = staticmethod(session_tags.terminate_sessions)
    notify = staticmethod(listen_notify.notify)


backend = PostgreSQLBackend()
