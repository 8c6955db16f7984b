"""Configuring, inspecting and aborting the connections of any alias, for the worker and for leases.

What differs between vendors is in the implementations of `SessionBackend`.
"""

import os
import socket
import threading
from contextlib import suppress
from datetime import timedelta
from typing import Any

from django.db import connections

from django_flowq.db import database
from django_flowq.db.backends import get_session_backend, load_backends

_thread_state = threading.local()


def reset_connections() -> None:
    """Close what apps opened as they loaded, and make new connections time out rather than hang."""
    for connection in connections.all():
        get_session_backend(connection).configure_for_worker(connection)


def use_dedicated_connections(timeout: float) -> None:
    """Give one of the worker's own threads connections that behave alike under any project's OPTIONS.

    `timeout` is the number of seconds that the thread allows for a database operation.
    """
    for alias in connections:
        connection = connections.create_connection(alias)
        options = get_session_backend(connection).build_dedicated_options(
            dict(connection.settings_dict["OPTIONS"]), timeout, holds_queue=alias == database.get_alias()
        )
        connection.settings_dict = {**connection.settings_dict, "OPTIONS": options}
        connections[alias] = connection
    _thread_state.has_dedicated_connections = True


def has_dedicated_connections() -> bool:
    """Whether this thread has called `use_dedicated_connections`."""
    return hasattr(_thread_state, "has_dedicated_connections")


def uses_snapshot_isolation(connection: Any) -> bool:
    """Whether the project's transactions on `connection` run above READ COMMITTED."""
    return get_session_backend(connection).uses_snapshot_isolation(connection)


def get_pool_size(connection: Any) -> int | None:
    """Return the maximum size of Django's pool for `connection`'s alias, or None without a pool."""
    return get_session_backend(connection).get_pool_size(connection)


def has_server_started_within(duration: timedelta) -> bool:
    """Whether the server that holds the queue has been running for less than `duration`."""
    connection = database.get_connection()
    return get_session_backend(connection).has_server_started_within(connection, duration)


def is_in_transaction(connection: Any) -> bool:
    """Whether `connection` is in an atomic block, or in a transaction that Django did not begin."""
    return connection.in_atomic_block or (
        connection.connection is not None and get_session_backend(connection).is_in_transaction(connection)
    )


def is_transaction_aborted(connection: Any) -> bool:
    """Whether an error has left the open transaction rejecting every statement."""
    return connection.needs_rollback or get_session_backend(connection).is_transaction_aborted(connection)


def is_contention_error(error: BaseException) -> bool:
    """Whether a statement only lost a race for a lock, so that a retry can succeed."""
    return any(backend.sessions.is_contention_error(error) for backend in load_backends().values())


def is_connection_limit_error(error: BaseException) -> bool:
    """Whether a server refused a connection because it has too many."""
    return any(backend.sessions.is_connection_limit_error(error) for backend in load_backends().values())


def needs_new_connection(connection: Any, error: BaseException) -> bool:
    """Whether after `error` the connection is broken, or leads to a server that a failover made read-only."""
    # `is_usable` is not enough, because Django reconnects as it leaves an atomic block on a dead connection.
    return (
        connection.connection is None
        or get_session_backend(connection).is_session_error(error)
        or not connection.is_usable()
    )


def cancel_query(connection: Any) -> None:
    """Interrupt the statement that another thread is executing on `connection`, if any. It never raises."""
    with suppress(Exception):
        get_session_backend(connection).cancel_query(connection)


def shutdown_socket(connection: Any) -> None:
    """Fail the call that another thread is blocked in, on a connection that has stopped responding."""
    # While that thread runs signal receivers, it uses the substitutes instead of `connection`.
    for target in (connection, *getattr(connection, "flowq_substitutes", ())):
        with suppress(Exception), socket.socket(fileno=os.dup(target.connection.fileno())) as duplicate:
            duplicate.shutdown(socket.SHUT_RDWR)


def discard_connection(connection: Any) -> None:
    """Close `connection` and its driver connection, so that Django's pool does not reuse the session."""
    with suppress(Exception):
        connection.connection.close()
    with suppress(Exception):
        connection.close()
