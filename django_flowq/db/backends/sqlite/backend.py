"""`Backend` for SQLite: its SQL fragments, and the functions of the sibling modules as its methods."""

import sqlite3
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from typing import Any
from uuid import UUID

from django.db import transaction

from django_flowq.db import clock, database
from django_flowq.db.backends.base import Backend
from django_flowq.db.backends.sqlite import encoding, leases, memory_databases, outcomes, rows
from django_flowq.db.backends.sqlite.diagnostics import SQLiteDiagnostics
from django_flowq.db.backends.sqlite.sessions import SQLiteSessionBackend

# A DEFERRED transaction that reads and then writes fails without waiting if a worker wrote in between.
_DEFAULT_OPTIONS = {"transaction_mode": "IMMEDIATE", "timeout": 20}
_SAMPLE_ROW_COUNT = 2_000


class SQLiteBackend(Backend):
    has_global_write_lock = True
    has_server_clock = False
    sessions = SQLiteSessionBackend()
    diagnostics = SQLiteDiagnostics()

    def apply_default_options(self, connection: Any) -> None:
        settings = connection.settings_dict
        # A third-party engine may not accept these options.
        if settings["ENGINE"].endswith((".sqlite3", ".spatialite")):
            settings["OPTIONS"] = _DEFAULT_OPTIONS | settings["OPTIONS"]

    def is_in_memory(self, connection: Any) -> bool:
        return bool(connection.is_in_memory_db())

    def adapt_values(self, values: Iterable[Any], connection: Any) -> tuple[Any, ...]:
        return tuple([encoding.adapt_value(value, connection) for value in values])

    def encode_list(self, values: Iterable[Any]) -> str:
        return database.encode_json([value.hex if isinstance(value, UUID) else value for value in values])

    def build_in_sql(self, column: str, placeholder: str, sql_type: str) -> str:
        return f"{column} IN (SELECT value FROM json_each({placeholder}))"

    def build_list_sql(self, placeholder: str) -> str:
        return f"json_each({placeholder}) given"

    def build_json_rows_sql(self, sql_types: Iterable[str]) -> str:
        columns = ", ".join(encoding.build_element_sql(index) for index, _ in enumerate(sql_types))
        # Without a WHERE, SQLite would parse the ON of a following ON CONFLICT as part of a join.
        return f"SELECT {columns} FROM json_each(%s) WHERE TRUE"

    def build_now_sql(self, params: dict[str, Any]) -> str:
        params["now"] = encoding.adapt_value(clock.get_local_time(), database.get_connection())
        return "%(now)s"

    def build_epoch_sql(self, timestamp: str) -> str:
        utc_offset = datetime.now(database.get_connection().timezone or UTC).utcoffset() or timedelta()
        # julianday() keeps only milliseconds, so the fraction is read from the text.
        seconds, fraction = (
            f"strftime('%%s', substr({timestamp}, 1, 19))",
            f"('0' || substr({timestamp}, 20))",
        )
        return f"({seconds} + {fraction} - {utc_offset.total_seconds()})"

    def build_hour_sql(self, timestamp: str) -> str:
        return f"substr({timestamp}, 1, 13) || ':00:00'"

    def build_byte_length_sql(self, text: str) -> str:
        if sqlite3.sqlite_version_info < (3, 43):
            return f"length(CAST({text} AS BLOB))"
        return super().build_byte_length_sql(text)

    def build_hex_sql(self, uuid: str) -> str:
        return uuid

    def build_row_lock_sql(self, skip_locked: bool = False) -> str:
        return ""

    def build_limit_sql(self, ordered_query: str, limit: int | str) -> str:
        return f"{ordered_query} LIMIT {limit}"

    def build_in_query_sql(self, column: str, query: str) -> str:
        return f"{column} IN ({query})"

    def build_lateral_lock_sql(self, source: str, id_query: str) -> str:
        return f"SELECT job.id FROM {source} CROSS JOIN flowq_job job WHERE job.id IN ({id_query})"

    def build_quota_selection_sql(self, placeholder: str, job_queries: Iterable[str], size_sql: str) -> str:
        quotas = (
            "SELECT key AS position, json_extract(value, '$[0]') AS tenant, "
            f"json_extract(value, '$[1]') AS job_count FROM json_each({placeholder})"
        )
        # LIMIT cannot refer to the outer row, so each tenant's jobs are read up to the largest count.
        max_count = f"(SELECT max(json_extract(value, '$[1]')) FROM json_each({placeholder}))"
        jobs = " UNION ALL ".join(
            f"SELECT id FROM (SELECT id {query} LIMIT {max_count})" for query in job_queries
        )
        numbered = (
            "SELECT position, job_count, job.id AS locator, "
            "row_number() OVER (PARTITION BY position ORDER BY job.run_after, job.id) AS number "
            f"FROM ({quotas}) quota CROSS JOIN flowq_job job WHERE job.id IN ({jobs})"
        )
        return (
            f"SELECT locator, {size_sql} AS size FROM ({numbered}) CROSS JOIN flowq_job ON id = locator "
            "WHERE number <= job_count ORDER BY position, number"
        )

    def build_job_sample_sql(self) -> tuple[str, float]:
        ((first_rowid, last_rowid),) = database.fetch_all(
            "SELECT coalesce((SELECT min(rowid) FROM flowq_job), 0), "
            "coalesce((SELECT max(rowid) FROM flowq_job), 0)"
        )
        stride = (last_rowid - first_rowid) // _SAMPLE_ROW_COUNT + 1
        # One row from each stride, at a pseudorandom offset. A fixed one would bias interleaved queues.
        rowids = (
            f"WITH RECURSIVE strides(start, seed) AS (SELECT {first_rowid:d}, 1 UNION ALL "
            f"SELECT start + {stride:d}, seed * 48271 %% 2147483647 FROM strides "
            f"WHERE start < {last_rowid:d}) SELECT start + seed %% {stride:d} FROM strides"
        )
        return f"(SELECT * FROM flowq_job WHERE rowid IN ({rowids}))", stride

    def read_clock(self) -> datetime:
        return clock.get_local_time()

    @contextmanager
    def begin_transaction(self, connection: Any) -> Iterator[None]:
        # IMMEDIATE whatever the project's OPTIONS, for the reason given at _DEFAULT_OPTIONS.
        connection.ensure_connection()
        configured_mode, connection.transaction_mode = connection.transaction_mode, "IMMEDIATE"
        try:
            with transaction.atomic(using=connection.alias):
                connection.transaction_mode = configured_mode
                yield
        finally:
            connection.transaction_mode = configured_mode

    def extend_leases(self, owner_ids: Collection[int], expires_at: datetime) -> None:
        if directory := leases.get_lease_directory():
            leases.write_lease_files(directory, owner_ids, expires_at)
        else:
            super().extend_leases(owner_ids, expires_at)

    def get_data_version(self) -> int:
        return int(database.fetch_all("PRAGMA data_version")[0][0])

    share_test_databases = staticmethod(memory_databases.move_to_files)
    update_column = staticmethod(rows.update_column)
    write_rows = staticmethod(rows.write_rows)
    insert_row_if_unique = staticmethod(rows.insert_row_if_unique)
    write_outcomes = staticmethod(outcomes.write_outcomes)
    load_lease_expiries = staticmethod(leases.load_lease_expiries)
    delete_lease_expiry = staticmethod(leases.delete_lease_expiry)


backend = SQLiteBackend()
