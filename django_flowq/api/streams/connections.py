"""Keeps waiting requests from holding database connections, for the streams and long polls.

Under ASGI, Django gives each request its own thread and connection until the response ends.
"""

import threading
from collections.abc import Callable

from django.db import connections

# Limits concurrent connections: thousands of streams reconnect at once after a server restart.
_connection_slots = threading.BoundedSemaphore(4)


def release_connections() -> None:
    """Close this thread's connections, or return them to their pool."""
    for database_connection in connections.all(initialized_only=True):
        if not database_connection.in_atomic_block:
            database_connection.close()


def call_and_release_connection[**P, R](action: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
    """Call `action` once a connection slot is free, then close this thread's connections."""
    release_connections()
    with _connection_slots:
        try:
            return action(*args, **kwargs)
        finally:
            release_connections()
