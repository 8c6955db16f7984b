"""Isolates each job's context variables and database connections from those of the next job.

The executors call it around each job. It also isolates the signal receivers on the worker's own threads.
"""

import contextvars
import threading
from collections.abc import Callable
from functools import cache
from typing import Any

from django.core.cache import caches
from django.core.cache.backends.memcached import BaseMemcachedCache
from django.db import connections
from django.db.backends.signals import connection_created

from django_flowq import signals
from django_flowq.db import session_reuse, sessions, tenant_schemas
from django_flowq.internals import django as django_internals

OPEN_TRANSACTION_MESSAGE = "The handler returned inside an open transaction, so its writes were rolled back."


class _ThreadState(threading.local):
    def __init__(self) -> None:
        # None on a thread that is not running the project's code.
        self.job_connections: list[Any] | None = None
        self.idle_sessions = session_reuse.IdleSessions()
        self.on_state: Callable[[], None] | None = None
        self.has_caches = False


_thread_state = _ThreadState()

connection_hooks: list[Callable[[Any], None]] = [tenant_schemas.apply_job_schema]
"""Called with each connection that is created for a job, before it connects."""


def get_job_connections() -> list[Any]:
    """Return the live list of the connections that this thread's current job has used.

    The first call marks this thread as one that runs jobs.
    """
    if _thread_state.job_connections is None:
        for connection in _remove_connections():
            connection.close()
        _thread_state.job_connections = []
    return _thread_state.job_connections


def share_sessions(idle_sessions: session_reuse.IdleSessions, on_state: Callable[[], None]) -> None:
    """Make this thread use `idle_sessions`, and call `on_state` when a job creates session state."""
    _thread_state.idle_sessions, _thread_state.on_state = idle_sessions, on_state


def enable_isolation() -> None:
    """Enable isolation in a worker process, after every other `connection_created` receiver is connected."""
    session_reuse.configure_pool_resets()
    isolate_receivers()


@cache
def isolate_receivers() -> None:
    """Give signal receivers on the worker's own threads a context and connections of their own, as jobs."""
    django_internals.observe_new_connections(_register_connection)
    connection_created.connect(_finish_setup)
    signals.emit_wrappers.insert(0, _call_receivers)


def create_base_context(is_concurrent: bool = False) -> contextvars.Context:
    """Return the context that each job copies, so that an active language or time zone ends with the job.

    Cache clients are stored in the context too. They are created here, so that jobs share their connections.
    With `is_concurrent`, Memcached's are not shared, because they are not thread-safe.
    """

    def create_caches() -> None:
        for alias in caches:
            if isinstance(caches[alias], BaseMemcachedCache) and is_concurrent:
                del caches[alias]

    context = contextvars.Context()
    context.run(create_caches)
    return context


def create_context() -> contextvars.Context:
    """Return a copy of this thread's current context, with cache clients that all such copies share."""
    if not _thread_state.has_caches:
        caches.all()
        _thread_state.has_caches = True
    return contextvars.copy_context()


def clean_up_connections(job_connections: list[Any], was_interrupted: bool = False) -> bool:
    """Release and remove the finished job's connections. Return whether a transaction was rolled back."""
    had_transaction = release_connections(was_interrupted)
    for connection in _remove_connections():
        # A connection is in a reference cycle, so with DEBUG its queries would stay until a GC pass.
        connection.queries_log.clear()
    job_connections.clear()
    return had_transaction


def release_connections(was_interrupted: bool, keep_stateful: bool = False) -> bool:
    """Disconnect this thread's connections. Return whether an open transaction was rolled back.

    With `keep_stateful`, those whose sessions hold the job's state stay connected.
    """
    had_transaction = False
    connection: Any
    for connection in connections.all(initialized_only=True):
        is_in_transaction = sessions.is_in_transaction(connection)
        # Without autocommit even a read leaves a transaction open, which is no error.
        had_transaction |= is_in_transaction and connection.settings_dict["AUTOCOMMIT"]
        # An interruption can be raised anywhere, even inside the driver.
        if is_in_transaction or was_interrupted:
            _abort_connection(connection)
        elif connection.connection is not None and not (keep_stateful and _must_stay_connected(connection)):
            _thread_state.idle_sessions.release(connection)
    return had_transaction


def _abort_connection(connection: Any) -> None:
    # An interruption can make the thread leave the driver while the server still runs the query.
    sessions.cancel_query(connection)
    sessions.discard_connection(connection)
    # A new connection object has none of the atomic blocks that were never exited.
    if connection.in_atomic_block:
        del connections[connection.alias]


def _must_stay_connected(connection: Any) -> bool:
    if session := session_reuse.get_session(connection):
        return session.has_state and (not connection.errors_occurred or connection.is_usable())
    # The statements on another vendor's connection are not observed, so it may have state.
    return True


def _remove_connections() -> list[Any]:
    removed = connections.all(initialized_only=True)
    for connection in removed:
        del connections[connection.alias]
    return list(removed)


def _register_connection(connection: Any) -> None:
    if _thread_state.job_connections is not None:
        _thread_state.job_connections.append(connection)
        for hook in connection_hooks:
            hook(connection)
        _thread_state.idle_sessions.attach(connection, _thread_state.on_state)


def _finish_setup(connection: Any, **_: Any) -> None:
    if session := session_reuse.get_session(connection):
        session.finish_setup(connection)


def _call_receivers(event: signals.Event, details: dict[str, Any], call_next: Callable[[], None]) -> None:
    if _thread_state.job_connections is not None or not sessions.has_dedicated_connections():
        call_next()
        return
    dedicated_connections = _remove_connections()
    receiver_connections: list[Any] = []
    _thread_state.job_connections = receiver_connections
    for connection in dedicated_connections:
        connection.flowq_substitutes = receiver_connections
    try:
        create_context().run(call_next)
    finally:
        try:
            clean_up_connections(receiver_connections)
        finally:
            _thread_state.job_connections = None
            for connection in dedicated_connections:
                connections[connection.alias] = connection
