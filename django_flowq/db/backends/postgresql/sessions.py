"""PostgreSQL's implementation of `SessionBackend`, which `db.sessions` selects."""

from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import partial
from time import monotonic
from typing import Any, override

from django.db import OperationalError, connections, transaction
from django.db.backends.signals import connection_created

from django_flowq.db.backends.base_sessions import ReusableSession, SessionBackend
from django_flowq.db.backends.postgresql import interception, pooler, session_state
from django_flowq.internals import django as django_internals
from django_flowq.internals import psycopg as psycopg_internals

_SOCKET_CHECK_AFTER_SECONDS = 0.001
_PING_AFTER_SECONDS = 30
_TRIGGER_CHECK_INTERVAL_SECONDS = 5
_MAX_CONNECT_TIMEOUT_SECONDS = 10
# psycopg is optional, so this is the value of its IsolationLevel.READ_COMMITTED.
_READ_COMMITTED = 2
# Connection errors, a terminated session, an idle-in-transaction timeout, and a read-only server.
_SESSION_ERROR_SQLSTATES = ("08", "57P", "25P03", "25006")
# A serialization failure, a deadlock, and a lock timeout.
_CONTENTION_SQLSTATES = ("40001", "40P01", "55P03")
# An error at connection time has no SQLSTATE. These are PostgreSQL's messages, and PgBouncer's.
_CONNECTION_LIMIT_MESSAGES = (
    "too many clients",
    "too many connections",
    "connection slots are reserved",
    "no more connections allowed",
)


class PostgreSQLSession(ReusableSession):
    """Observes each statement, and resets the session after a job that may have left state in it."""

    DRIVER_OPTIONS = (
        "cursor_factory",
        "row_factory",
        "prepare_threshold",
        "isolation_level",
        "read_only",
        "deferrable",
    )

    def __init__(self, connection: Any, driver_connection: Any) -> None:
        super().__init__(connection, driver_connection)
        self.can_expire = not connection.pool
        self._isolation_level = connection.isolation_level
        self._setup_has_state = False
        # A reset costs a round trip, so it is skipped after a job that only read and wrote rows.
        self._needs_reset = False
        self._reset_script = ""
        self._has_triggers = False
        self._next_trigger_check_at = 0.0
        self._set_role_sql = f"SET ROLE '{connection.settings_dict['OPTIONS'].get('assume_role')}'"
        # django-tenants sets search_path again on each driver connection that a connection uses.
        self._restores_search_path = hasattr(connection, "set_schema")
        interception.set_interceptor(driver_connection, "session_state", self._observe_query)

    @override
    def begin_setup(self, connection: Any, on_state: Callable[[], None] | None) -> None:
        super().begin_setup(connection, on_state)
        self._setup_has_state = False
        # Django sets this attribute only where it opens a driver connection.
        connection.isolation_level = self._isolation_level

    @override
    def finish_setup(self, connection: Any) -> None:
        super().finish_setup(connection)
        if not self._reset_script:
            application_name = self.driver_connection.info.parameter_status("application_name")
            self._reset_script = session_state.build_reset_script(connection, application_name)

    @override
    def record_state(self) -> None:
        self._needs_reset = True
        super().record_state()

    @override
    def is_alive(self) -> bool:
        if (idle_seconds := monotonic() - self.idle_since) < _SOCKET_CHECK_AFTER_SECONDS:
            return True
        try:
            # The first read consumes the server's error message, and the second finds the end of the stream.
            psycopg_internals.read_input(self.driver_connection)
            psycopg_internals.read_input(self.driver_connection)
            if idle_seconds > _PING_AFTER_SECONDS:
                self.driver_connection.execute("SELECT 1")
        except self.driver_connection.Error:
            return False
        return True

    @override
    def _reset_state(self, connection: Any) -> bool:
        if not connection.autocommit:
            connection.set_autocommit(True)
        is_check_due = monotonic() > self._next_trigger_check_at
        if not (self._needs_reset or self._has_triggers or is_check_due or connection.errors_occurred):
            return not self.driver_connection.closed
        is_reusable = self._run_reset_script(connection)
        if is_check_due:
            self._has_triggers = session_state.has_triggers(self.driver_connection)
            self._next_trigger_check_at = monotonic() + _TRIGGER_CHECK_INTERVAL_SECONDS
        self._needs_reset = False
        return is_reusable

    def _run_reset_script(self, connection: Any) -> bool:
        if not (self._setup_has_state and pooler.is_pooled(connection)):
            return session_state.reset_session(self.driver_connection, self._reset_script)
        # A pooler's other clients share the server connection, and must not find the set-up undone.
        with transaction.atomic(connection.alias):
            is_reusable = session_state.reset_session(self.driver_connection, self._reset_script)
            connection_created.send(sender=type(connection), connection=connection)
        return is_reusable

    def _observe_query(self, cursor: Any, query: Any) -> Any:
        # A server-side cursor, which has a name, and a query that is not text are assumed to create state.
        sql = query if isinstance(query, str) and not hasattr(cursor, "name") else ""
        if sql and not session_state.needs_reset(sql):
            return query
        if self._is_set_up:
            self._needs_reset = True
            if self._on_state and not self.has_state and self._creates_job_state(sql):
                self.record_state()
        # Django's own statement for assume_role is the same for every job.
        elif not sql.endswith(self._set_role_sql):
            self._setup_has_state = self._needs_reset = True
        return query

    def _creates_job_state(self, sql: str) -> bool:
        if self._restores_search_path and "SET search_path =" in sql:
            return False
        return not sql or session_state.is_stateful(sql)


class PostgreSQLSessionBackend(SessionBackend):
    reusable_session_class = PostgreSQLSession
    has_connection_limit = True

    @override
    def configure_for_worker(self, connection: Any) -> None:
        connection.close()
        connection.close_pool()
        options = connection.settings_dict["OPTIONS"]
        options.setdefault("connect_timeout", _MAX_CONNECT_TIMEOUT_SECONDS)
        # Without health checks, the pool would give a job a connection that died while it was idle.
        connection.settings_dict["CONN_HEALTH_CHECKS"] |= bool(options.get("pool"))

    @override
    def configure_pool_reset(self, connection: Any) -> None:
        if (pool_options := _get_pool_options(connection)) is not None:
            script = session_state.build_reset_script(connection)
            reset = partial(_reset_pooled_session, script, pool_options.get("reset"))
            connection.settings_dict["OPTIONS"]["pool"] = {**pool_options, "reset": reset}

    @override
    def build_dedicated_options(
        self, options: dict[str, Any], timeout: float, holds_queue: bool
    ) -> dict[str, Any]:
        # Handlers can exhaust Django's pool, which is also slow to recover after an outage.
        options = {name: value for name, value in options.items() if name != "pool"}
        options["connect_timeout"] = round(min(max(2, timeout / 2), _MAX_CONNECT_TIMEOUT_SECONDS))
        if holds_queue:
            options["isolation_level"] = _READ_COMMITTED
        return options

    @override
    def prepare_reuse(self, connection: Any, session: ReusableSession) -> None:
        with suppress(connection.Database.Error):
            django_internals.set_postgresql_version(connection, session.driver_connection.info.server_version)

    @override
    def get_pool_size(self, connection: Any) -> int | None:
        if (pool_options := _get_pool_options(connection)) is None:
            return None
        return int(pool_options.get("max_size") or pool_options.get("min_size", 4))

    @override
    def uses_snapshot_isolation(self, connection: Any) -> bool:
        # Not `connection.settings_dict`, in which `build_dedicated_options` overrides the level.
        if level := connections.settings[connection.alias]["OPTIONS"].get("isolation_level"):
            return bool(level > _READ_COMMITTED)
        with connection.cursor() as cursor:
            cursor.execute("SHOW default_transaction_isolation")
            return cursor.fetchone()[0] in ("repeatable read", "serializable")

    @override
    def has_server_started_within(self, connection: Any, duration: timedelta) -> bool:
        with connection.cursor() as cursor:
            cursor.execute("SELECT pg_postmaster_start_time() > now() - %s", [duration])
            return bool(cursor.fetchone()[0])

    @override
    def is_in_transaction(self, connection: Any) -> bool:
        return _get_transaction_status(connection) in ("INTRANS", "INERROR")

    @override
    def is_transaction_aborted(self, connection: Any) -> bool:
        return _get_transaction_status(connection) == "INERROR"

    @override
    def cancel_query(self, connection: Any) -> None:
        if _get_transaction_status(connection) == "ACTIVE":
            connection.connection.cancel_safe(timeout=2)

    @override
    def is_session_error(self, error: BaseException) -> bool:
        sqlstate: str | None = getattr(error.__cause__, "sqlstate", None)
        return (
            sqlstate.startswith(_SESSION_ERROR_SQLSTATES) if sqlstate else isinstance(error, OperationalError)
        )

    @override
    def is_contention_error(self, error: BaseException) -> bool:
        return getattr(error.__cause__, "sqlstate", None) in _CONTENTION_SQLSTATES

    @override
    def is_connection_limit_error(self, error: BaseException) -> bool:
        return any(message in str(error) for message in _CONNECTION_LIMIT_MESSAGES)


def _get_transaction_status(connection: Any) -> str:
    return str(connection.connection.info.transaction_status.name)


def _get_pool_options(connection: Any) -> dict[str, Any] | None:
    pool_options = connection.settings_dict["OPTIONS"].get("pool")
    return {} if pool_options is True else pool_options or None


def _reset_pooled_session(
    script: str, project_reset: Callable[[Any], None] | None, driver_connection: Any
) -> None:
    driver_connection.autocommit = True
    driver_connection.isolation_level = driver_connection.read_only = driver_connection.deferrable = None
    if not session_state.reset_session(driver_connection, script):
        driver_connection.close()
    elif project_reset:
        project_reset(driver_connection)
