"""`PostgreSQLBackend.diagnostics`: old snapshots, table bloat and the delivery of notifications."""

import secrets
import selectors
import time
from contextlib import closing

from django.apps import apps
from django.db import connections

from django_flowq.db import database
from django_flowq.db.backends.postgresql import pooler
from django_flowq.db.backends.postgresql.listen_notify import PostgreSQLListener
from django_flowq.db.diagnostics import Diagnostics, Snapshot, TableStatistics

# If its start time is unknown or hidden from this role, a snapshot's age is counted in transactions.
_MAX_SNAPSHOT_AGE_TRANSACTIONS = 100_000
_MAX_REPORTED_SNAPSHOTS = 20
_PROBE_TIMEOUT_SECONDS = 3.0
_ROW_OVERHEAD_BYTES = 36

# A transaction that has written delays the removal of dead rows in every database on the server.
_SNAPSHOTS_SQL = """
    SELECT * FROM (
        SELECT format('backend %%s (%%s)', pid,
                      concat_ws(', ', usename, nullif(application_name, ''), client_addr, state)),
               date_part('epoch', clock_timestamp() - xact_start) AS seconds,
               greatest(age(backend_xmin), age(backend_xid)) AS transactions,
               format('SELECT pg_terminate_backend(%%s)', pid)
        FROM pg_stat_activity
        WHERE pid <> pg_backend_pid() AND backend_type IS DISTINCT FROM 'autovacuum worker'
          AND (backend_xid IS NOT NULL OR coalesce(datname = current_database(), true))
      UNION ALL
        SELECT format('the prepared transaction %%L', gid), date_part('epoch', now() - prepared),
               age(transaction), format('COMMIT or ROLLBACK PREPARED %%L', gid)
        FROM pg_prepared_xacts
      UNION ALL
        SELECT format('the replication slot %%L', slot_name), NULL, age(xmin),
               format('if its replica is gone, SELECT pg_drop_replication_slot(%%L)', slot_name)
        FROM pg_replication_slots
    ) snapshots
    WHERE transactions IS NOT NULL AND coalesce(seconds > %s, transactions > %s)
    ORDER BY transactions DESC LIMIT %s
"""
_TABLES_SQL = """
    SELECT relname, n_live_tup, n_dead_tup, pg_relation_size(relid), greatest(n_live_tup, rows),
           (SELECT sum(avg_width * (1 - null_frac)) FROM pg_stats
            WHERE schemaname = counts.schemaname AND tablename = relname),
           current_setting('autovacuum')::bool AND NOT EXISTS (
               SELECT FROM pg_options_to_table(reloptions)
               WHERE CASE WHEN option_name = 'autovacuum_enabled' THEN NOT option_value::bool END)
    FROM pg_stat_user_tables counts
    JOIN (SELECT oid, reloptions, reltuples AS rows FROM pg_class) class ON class.oid = relid
    WHERE relname = ANY(%s) AND pg_table_is_visible(relid) ORDER BY relname
"""


class PostgreSQLDiagnostics(Diagnostics):
    def get_table_statistics(self) -> list[TableStatistics]:
        names = [model._meta.db_table for model in apps.get_app_config("django_flowq").get_models()]
        rows = database.fetch_all(_TABLES_SQL, [names])
        return [
            TableStatistics(
                name,
                live_rows,
                dead_rows,
                size,
                0
                if row_width is None
                else max(0, round(size - row_count * (row_width + _ROW_OVERHEAD_BYTES))),
                has_autovacuum,
                f"VACUUM FULL {name}",
            )
            for name, live_rows, dead_rows, size, row_count, row_width, has_autovacuum in rows
        ]

    def is_activity_hidden(self) -> bool:
        (privileges,) = database.fetch_all(
            "SELECT has_table_privilege('pg_stat_activity', 'SELECT'), "
            "has_function_privilege('pg_stat_get_activity(integer)', 'EXECUTE')"
        )
        return not all(privileges)

    def get_old_snapshots(self, max_age_seconds: float) -> list[Snapshot]:
        params = [max_age_seconds, _MAX_SNAPSHOT_AGE_TRANSACTIONS, _MAX_REPORTED_SNAPSHOTS]
        return [Snapshot(*row) for row in database.fetch_all(_SNAPSHOTS_SQL, params)]

    def probe_notifications(self) -> str | None:
        if pooler.is_pooled(database.get_connection()):
            return "the connection goes through a pooler such as PgBouncer"
        channel = f"flowq_probe_{secrets.token_hex(8)}"
        with closing(PostgreSQLListener(channel, 10 * _PROBE_TIMEOUT_SECONDS)) as listener:
            listener.read_messages()
            if (descriptor := listener.fileno()) is None:
                return "a second connection, to listen on, could not be opened"
            # A separate connection, because a caller's open transaction would delay the notification.
            with (
                closing(connections.create_connection(database.get_alias())) as sender,
                sender.cursor() as cursor,
            ):
                cursor.execute("SELECT pg_notify(%s, %s)", [channel, "probe\n"])
            deadline = time.monotonic() + _PROBE_TIMEOUT_SECONDS
            with selectors.DefaultSelector() as selector:
                selector.register(descriptor, selectors.EVENT_READ)
                while not listener.read_messages():
                    if (remaining_seconds := deadline - time.monotonic()) <= 0:
                        return f"a test notification was not delivered in {_PROBE_TIMEOUT_SECONDS:g} seconds"
                    selector.select(remaining_seconds)
        return None
