"""Reuses a driver connection for one job after another. `worker.connection_cleanup` calls it.

Each job has a new Django connection, whose own `connect()` runs, so the project's set-up runs for every job.
`connect()` only receives an open driver connection, whose session has been reset, instead of a new one.
"""

import math
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Any
from weakref import WeakSet

from django.db import connections

from django_flowq.db import sessions
from django_flowq.db.backends import get_session_backend
from django_flowq.db.backends.base_sessions import ReusableSession
from django_flowq.internals import django as django_internals

_all_idle_sessions: WeakSet[IdleSessions] = WeakSet()
# A session that was opened before this `time.monotonic()` value has expired.
_expiry_cutoff = 0.0


class IdleSessions:
    """Holds up to `max_size` sessions for each alias between jobs. It is thread-safe."""

    def __init__(self, max_size: int = 1) -> None:
        self._max_size = max_size
        self._sessions: defaultdict[str, deque[ReusableSession]] = defaultdict(deque)
        _all_idle_sessions.add(self)

    def attach(self, connection: Any, on_state: Callable[[], None] | None = None) -> None:
        """Make the new `connection` use an idle session when it connects, if there is one by then.

        `on_state` is called when the job creates session state.
        """
        backend = get_session_backend(connection)
        if not (session_class := backend.reusable_session_class):
            return
        django_internals.wrap_driver_connect(connection, partial(self._acquire, session_class, on_state))
        # Such a cursor is session state, and Django does not create it with the driver's cursor factory.
        django_internals.observe_chunked_cursors(connection, _record_state)
        with suppress(IndexError):
            backend.prepare_reuse(connection, self._sessions[connection.alias][-1])

    def release(self, connection: Any) -> None:
        """Disconnect `connection`, which must be in no transaction. Keep its session if it can be reset."""
        session = get_session(connection)
        try:
            is_reusable = session is not None and session.reset(connection)
        except Exception:
            sessions.discard_connection(connection)
            _check_pool(connection)
            return
        if not (session and is_reusable) or _has_expired(session):
            sessions.discard_connection(connection)
            return
        idle = self._sessions[connection.alias]
        # Django's pool is sized for one connection for each instance of this class.
        if not idle or (len(idle) < self._max_size and not getattr(connection, "pool", None)):
            connection.connection, session.idle_since = None, monotonic()
            idle.append(session)
        # Also without a driver connection, so that the backend clears what it has cached about the session.
        connection.close()

    def close_expired(self, idle_timeout: float) -> None:
        for idle in list(self._sessions.values()):
            for session in idle.copy():
                if _has_expired(session, idle_timeout):
                    # `remove` raises if a job has acquired the session since the copy.
                    with suppress(ValueError):
                        idle.remove(session)
                        session.close()

    def _acquire(
        self,
        session_class: type[ReusableSession],
        on_state: Callable[[], None] | None,
        connection: Any,
        connect: Callable[[Any], Any],
        params: Any,
    ) -> Any:
        session = self._pop_live_session(connection) or session_class(connection, connect(params))
        session.begin_setup(connection, on_state)
        connection.flowq_session = session
        return session.driver_connection

    def _pop_live_session(self, connection: Any) -> ReusableSession | None:
        while True:
            try:
                session = self._sessions[connection.alias].pop()
            except IndexError:
                return None
            if session.is_alive():
                return session
            session.close()
            if pool := getattr(connection, "pool", None):
                pool.putconn(session.driver_connection)
                _check_pool(connection)


def get_session(connection: Any) -> ReusableSession | None:
    """Return the session that `connection` is connected through, if `IdleSessions` provided it."""
    session: ReusableSession | None = getattr(connection, "flowq_session", None)
    return session if session and session.driver_connection is connection.connection else None


def expire_sessions(opened_before: float, idle_timeout: float) -> None:
    """Close every thread's idle sessions that exceed either limit.

    `opened_before` is a `time.monotonic()` value. An older session that is in use closes when its job ends.
    """
    global _expiry_cutoff
    _expiry_cutoff = opened_before
    for idle_sessions in _all_idle_sessions.copy():
        idle_sessions.close_expired(idle_timeout)


def configure_pool_resets() -> None:
    """Make Django's pools reset a session that a handler returns itself, by closing its connection."""
    for connection in connections.all():
        get_session_backend(connection).configure_pool_reset(connection)


def _has_expired(session: ReusableSession, idle_timeout: float = math.inf) -> bool:
    return session.can_expire and (
        session.opened_at < _expiry_cutoff or monotonic() - session.idle_since > idle_timeout
    )


def _check_pool(connection: Any) -> None:
    """After one dead session, check all. The pool would find them one by one, with exponential backoff."""
    if pool := getattr(connection, "pool", None):
        pool.check()


def _record_state(connection: Any) -> None:
    if session := get_session(connection):
        session.record_state()
