"""Detects a connection pooler such as PgBouncer, for the features that need a session of their own."""

from contextlib import nullcontext
from typing import Any
from weakref import WeakKeyDictionary

_is_pooled_by_session: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()


def is_pooled(connection: Any) -> bool:
    """Whether the open `connection` leads to a pooler. The result is cached for its driver connection."""
    if (driver_connection := connection.connection) not in _is_pooled_by_session:
        with connection.wrap_database_errors:
            _is_pooled_by_session[driver_connection] = detect_pooler(driver_connection)
    return _is_pooled_by_session[driver_connection]


def detect_pooler(driver_connection: Any) -> bool:
    """Compare the server's process id with the one announced on connecting, which a pooler generates."""
    with nullcontext() if driver_connection.autocommit else driver_connection.transaction():
        (pid,) = driver_connection.execute("SELECT pg_backend_pid()").fetchone()
    return bool(pid != driver_connection.info.backend_pid)
