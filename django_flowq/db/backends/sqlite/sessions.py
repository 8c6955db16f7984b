"""SQLite's implementation of `SessionBackend`, which `db.sessions` selects."""

import sqlite3
from typing import Any, override

from django_flowq.db.backends.base_sessions import ReusableSession, SessionBackend

_READ_ACTIONS = (sqlite3.SQLITE_READ, sqlite3.SQLITE_SELECT)


class SQLiteSession(ReusableSession):
    """SQLite cannot reset a session, so one that has state is closed. An authorizer detects the state."""

    DRIVER_OPTIONS = ("row_factory", "text_factory")

    def __init__(self, connection: Any, driver_connection: Any) -> None:
        super().__init__(connection, driver_connection)
        self._needs_reconnect = False
        driver_connection.set_authorizer(self._observe_action)

    @override
    def _reset_state(self, connection: Any) -> bool:
        # `in_transaction` raises if the job has closed the driver connection.
        return not (self._needs_reconnect or self.driver_connection.in_transaction)

    def _observe_action(
        self, action: int, _name: Any, _detail: Any, schema: str | None, _trigger: Any
    ) -> int:
        is_pragma = action == sqlite3.SQLITE_PRAGMA
        if is_pragma or action == sqlite3.SQLITE_ATTACH or (schema == "temp" and action not in _READ_ACTIONS):
            # The set-up can repeat its PRAGMA statements for the next job, but not an ATTACH or a CREATE.
            self._needs_reconnect |= self._is_set_up or not is_pragma
            if self._is_set_up:
                self.record_state()
        return sqlite3.SQLITE_OK


class SQLiteSessionBackend(SessionBackend):
    reusable_session_class = SQLiteSession

    @override
    def build_dedicated_options(
        self, options: dict[str, Any], timeout: float, holds_queue: bool
    ) -> dict[str, Any]:
        # Nothing can interrupt a wait for SQLite's write lock, so that wait needs a timeout of its own.
        return options | {"timeout": timeout / 4} if holds_queue else options

    @override
    def is_in_transaction(self, connection: Any) -> bool:
        try:
            return bool(connection.connection.in_transaction)
        except sqlite3.ProgrammingError:
            # The driver connection was closed directly, not through Django.
            return False

    @override
    def cancel_query(self, connection: Any) -> None:
        connection.connection.interrupt()

    @override
    def is_contention_error(self, error: BaseException) -> bool:
        error_name: str = getattr(error.__cause__, "sqlite_errorname", None) or ""
        return error_name.startswith(("SQLITE_BUSY", "SQLITE_LOCKED"))
