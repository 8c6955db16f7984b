"""Error handling, timeouts and backoff for the database calls of the worker's own threads.

The claimer, recorder, heartbeat and maintenance threads each have one guard.
"""

import threading
import time
from contextvars import Token
from types import TracebackType
from typing import Any

from django.db import Error

from django_flowq import signals
from django_flowq.db import database, sessions
from django_flowq.worker.signal_dispatcher import get_dispatcher
from django_flowq.worker.stalls import StallDetector

_MAX_RETRY_DELAY_SECONDS = 1.0
# Longer than other workers normally hold a row lock. The project's transactions can hold one indefinitely.
_LOCK_TIMEOUT_SECONDS = 0.05


class ConnectionGuard:
    """Guards one thread's statements. `with guard:` reports an exception and suppresses it.

    Afterwards `error` is that exception or None, and `retry_delay` is the seconds to wait before a retry. In
    the block, a long lock wait raises: see `jobs.deferrals`. `timeout` limits the duration of a block.
    """

    def __init__(self, timeout: float, sends_signals: bool = False) -> None:
        self._dispatcher = get_dispatcher()
        self._thread_id = 0
        self._base_timeout = self._timeout = timeout
        self._sends_signals = sends_signals
        self._connection: Any = None
        self._busy_since: float | None = None
        self._is_connected: bool | None = None
        self.error: BaseException | None = None
        self.retry_delay = 0.0
        self.stall_detector = StallDetector()
        # On time.monotonic_ns(): when the connection limit last refused this thread.
        self.refused_at = 0
        self._timeout_tokens: list[Token[float | None]] = []

    @property
    def is_down(self) -> bool:
        """Whether the last block failed because there was no connection."""
        return self.error is not None and self._is_connected is False

    @property
    def had_conflict(self) -> bool:
        """Whether the last block failed on a lock timeout or another conflict between transactions."""
        return self.error is not None and sessions.is_contention_error(self.error)

    def __enter__(self) -> None:
        if self._connection is None:
            sessions.use_dedicated_connections(self._timeout)
            self._connection, self._thread_id = database.get_connection(), threading.get_ident()
            database.limit_idle_transactions(self._timeout)
        self._busy_since = time.monotonic()
        self.stall_detector.record_start()
        self._timeout_tokens.append(database.lock_timeout.set(_LOCK_TIMEOUT_SECONDS))

    def __exit__(self, error_type: Any, error: BaseException | None, traceback: TracebackType | None) -> bool:
        database.lock_timeout.reset(self._timeout_tokens.pop())
        self.error = error
        # With DEBUG on, Django would keep thousands of our statements.
        self._connection.queries_log.clear()
        if error is not None:
            self.stall_detector.record_failure(error)
            self._handle_failure(error)
        else:
            self.stall_detector.record_success()
            # With no connection, the block ran no statement, which says nothing about the database.
            if self._connection.connection is not None:
                self._handle_success()
        self._busy_since = None
        return True

    def disconnect_if_stalled(self) -> None:
        """Shut the socket down if the block has exceeded its timeout. Another thread must call this."""
        busy_since = self._busy_since
        if busy_since is not None and self._thread_id in self._dispatcher.blocked_thread_ids:
            # Backpressure from the signal queue is not a fault of the connection.
            self._busy_since = time.monotonic()
        elif busy_since is not None and time.monotonic() - busy_since > self._timeout:
            self._busy_since = time.monotonic()
            # Doubled, in case the statement was only slow.
            self._timeout *= 2
            sessions.shutdown_socket(self._connection)
            self._dispatcher.shutdown_connection()

    def _handle_success(self) -> None:
        self.retry_delay = 0.0
        if self._timeout != self._base_timeout:
            self._timeout = self._base_timeout
            database.limit_idle_transactions(self._timeout)
        self._mark_connected()

    def _mark_connected(self) -> None:
        if not self._is_connected and self._sends_signals:
            signals.database_connected.emit(ConnectionGuard, reconnected=self._is_connected is False)
        self._is_connected = True

    def _handle_failure(self, error: BaseException) -> None:
        self.retry_delay = min(max(0.02, 2 * self.retry_delay), _MAX_RETRY_DELAY_SECONDS)
        database.limit_idle_transactions(self._timeout)
        if isinstance(error, Error) and sessions.needs_new_connection(self._connection, error):
            sessions.discard_connection(self._connection)
            if sessions.is_connection_limit_error(error):
                self.refused_at = time.monotonic_ns()
            if self._is_connected is not False and self._sends_signals:
                signals.database_disconnected.emit(ConnectionGuard, exception=error)
            self._is_connected = False
            return
        if self._connection.connection is not None:
            self._mark_connected()
        if not self.had_conflict:
            signals.worker_error.emit(ConnectionGuard, exception=error)
