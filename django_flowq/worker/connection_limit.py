"""Shares the available connections when a database server refuses more, for the worker and its supervisor.

A handler waits for a connection instead of failing, and the other handler threads close theirs between jobs.
While one of the worker's own threads is refused, handlers open none.
Timestamps are `time.monotonic_ns()` values.
"""

import random
import time
from collections.abc import Callable, Collection
from typing import Any
from weakref import WeakSet

from django_flowq.db import session_reuse
from django_flowq.db.backends import get_session_backend
from django_flowq.internals import django as django_internals
from django_flowq.logs import logger
from django_flowq.worker import shared_state

_MAX_POLL_INTERVAL_SECONDS = 0.1
_RELEASE_INTERVAL_NS = 500_000_000
# Longer than the interval at which the worker's own threads reconnect.
_SHORTAGE_DURATION_NS = 2 * 10**9
_STALL_THRESHOLD_NS = 5 * 10**9
_LOG_INTERVAL_NS = 60 * 10**9
_IDLE_TIMEOUT_SECONDS = 60.0


def share_refusals(shared_arrays: Collection[memoryview[int]], worker_refused_at: int) -> None:
    """Copy the latest refusal timestamps to each of `shared_arrays`.

    `worker_refused_at` is the last refusal of one of the caller's own threads.
    """
    for index, local_timestamp in (
        (shared_state.WORKER_REFUSED_AT, worker_refused_at),
        (shared_state.HANDLER_REFUSED_AT, 0),
    ):
        latest = max([local_timestamp, *(shared_array[index] for shared_array in shared_arrays)])
        for shared_array in shared_arrays:
            shared_array[index] = latest


class HandlerConnections:
    """The connections that the project's code opens in one worker process."""

    def __init__(self, shared_array: memoryview[int]) -> None:
        self._shared_array = shared_array
        self._driver_connections: WeakSet[Any] = WeakSet()
        self._next_log_at = self._refused_at = self._refused_since = 0

    def attach(self, connection: Any) -> None:
        """Make the new `connection` wait for a free one when the server's limit is reached."""
        if get_session_backend(connection).has_connection_limit:
            django_internals.wrap_driver_connect(connection, self._wait_for_connection)

    def expire_connections(self) -> None:
        """Close the connections opened before the last refusal: idle ones now, the others after their job."""
        # The idle timeout frees connections for other workers, whose refusals this one cannot see.
        session_reuse.expire_sessions(
            opened_before=self._get_last_refusal() / 1e9, idle_timeout=_IDLE_TIMEOUT_SECONDS
        )

    def describe_stall(self) -> str | None:
        """Return the cause if handlers have been refused for long and none has a connection."""
        now = time.monotonic_ns()
        is_refused = now - self._refused_at < _SHORTAGE_DURATION_NS
        if not is_refused or now - self._refused_since < _STALL_THRESHOLD_NS:
            return None
        has_connection = any(
            not driver_connection.closed for driver_connection in self._driver_connections.copy()
        )
        return None if has_connection else "the database is at its connection limit"

    def _get_last_refusal(self) -> int:
        return max(
            self._shared_array[shared_state.WORKER_REFUSED_AT],
            self._shared_array[shared_state.HANDLER_REFUSED_AT],
        )

    def _wait_for_connection(self, connection: Any, connect: Callable[[Any], Any], params: Any) -> Any:
        started_at = time.monotonic_ns()
        has_shortage = started_at - self._get_last_refusal() < _SHORTAGE_DURATION_NS
        while True:
            if has_shortage:
                # Also before the first attempt, or a thread would reclaim the connection that it closed.
                time.sleep(random.uniform(0, _MAX_POLL_INTERVAL_SECONDS))
            if (driver_connection := self._try_connect(connection, connect, params)) is not None:
                self._driver_connections.add(driver_connection)
                self._refused_since = time.monotonic_ns()
                return driver_connection
            has_shortage = True
            self._record_refusal(connection.alias, started_at)

    def _try_connect(self, connection: Any, connect: Callable[[Any], Any], params: Any) -> Any:
        """Return None if no connection is available for a handler."""
        if time.monotonic_ns() - self._shared_array[shared_state.WORKER_REFUSED_AT] < _SHORTAGE_DURATION_NS:
            return None
        try:
            return connect(params)
        except connection.Database.OperationalError as error:
            if not get_session_backend(connection).is_connection_limit_error(error):
                raise
            return None

    def _record_refusal(self, alias: str, waiting_since: int) -> None:
        self._refused_at = now = time.monotonic_ns()
        self._refused_since = max(self._refused_since, waiting_since)
        if (
            now - max(waiting_since, self._shared_array[shared_state.HANDLER_REFUSED_AT])
            > _RELEASE_INTERVAL_NS
        ):
            self._shared_array[shared_state.HANDLER_REFUSED_AT] = now
        if now >= self._next_log_at:
            self._next_log_at = now + _LOG_INTERVAL_NS
            logger.warning(
                "The database %r is at its connection limit, so jobs wait for a connection. "
                "Raise the limit, or lower --concurrency or --processes.",
                alias,
            )
