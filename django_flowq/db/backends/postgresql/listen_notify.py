"""The notification methods of `PostgreSQLBackend`, on LISTEN and NOTIFY."""

import logging
import math
import threading
import time
from collections.abc import Iterable
from typing import Any

from django_flowq.db import database, sessions
from django_flowq.db.backends.postgresql import pooler
from django_flowq.db.notifications import Listener
from django_flowq.internals import psycopg as psycopg_internals

logger = logging.getLogger("django_flowq")

_MAX_PAYLOAD_BYTES = 7900
_RECONNECT_DELAY_SECONDS = 1.0
_CONNECT_WAIT_SECONDS = 0.5
_CONNECT_POLL_INTERVAL_SECONDS = 0.1


def notify(channel: str, messages: Iterable[str]) -> None:
    """Pack `messages` into few notifications. NOTIFY takes a global lock, so call it after the commit."""
    payloads, payload_bytes = [""], 0
    for message in messages:
        message_bytes = len(message.encode()) + 1
        if (payload_bytes := payload_bytes + message_bytes) > _MAX_PAYLOAD_BYTES:
            payloads.append("")
            payload_bytes = message_bytes
        payloads[-1] += message + "\n"
    for payload in filter(None, payloads):
        database.fetch_all("SELECT pg_notify(%s, %s)", [channel, payload])


class _ConnectThread(threading.Thread):
    """Connects and subscribes. It is a thread because the server can stop responding at any step."""

    def __init__(self, channel: str) -> None:
        super().__init__(name="flowq-listen", daemon=True)
        # The driver connects directly, so that the listener uses no slot of the project's pool.
        connection: Any = database.get_connection()
        self._driver, self._channel = connection.Database, channel
        self._params = {"connect_timeout": 5, **connection.get_connection_params(), "autocommit": True}
        self.started_at = time.monotonic()
        self.connection: Any = None
        self.error: Exception | None = None
        self.is_pooled = False

    def run(self) -> None:
        try:
            self.connection = self._driver.connect(**self._params)
            self.is_pooled = pooler.detect_pooler(self.connection)
            if not self.is_pooled:
                self.connection.execute(f"LISTEN {self._channel}")
        except Exception as error:
            self.error = error


class PostgreSQLListener(Listener):
    """Listens on a dedicated connection, which it reopens after an error or `timeout` without a response."""

    def __init__(self, channel: str, timeout: float) -> None:
        self._channel = channel
        self._timeout = timeout
        self._connection: Any = None
        self._connect_thread: _ConnectThread | None = None
        self._reconnect_at = 0.0
        self._last_activity_at = 0.0
        self._is_ping_pending = False

    def fileno(self) -> int | None:
        return None if self._connection is None else int(self._connection.fileno())

    def get_read_deadline(self) -> float:
        if self._connect_thread:
            return time.monotonic() + _CONNECT_POLL_INTERVAL_SECONDS
        return self._reconnect_at if self._connection is None else self._last_activity_at + self._timeout / 2

    def read_messages(self) -> list[str]:
        try:
            if self._connection is None and time.monotonic() >= self._reconnect_at:
                self._connect()
            return [] if self._connection is None else self._receive_messages()
        except Exception as error:
            logger.debug("The connection that listens for %s failed: %s", self._channel, error)
            self.close()
            self._reconnect_at = time.monotonic() + _RECONNECT_DELAY_SECONDS
            return []

    def close(self) -> None:
        if self._connect_thread:
            sessions.shutdown_socket(self._connect_thread)
            self._connect_thread = None
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    def _connect(self) -> None:
        if not (thread := self._connect_thread):
            thread = self._connect_thread = _ConnectThread(self._channel)
            thread.start()
            thread.join(_CONNECT_WAIT_SECONDS)
        if thread.is_alive():
            if time.monotonic() - thread.started_at > self._timeout:
                sessions.shutdown_socket(thread)
            return
        self._connection, self._connect_thread = thread.connection, None
        if thread.error:
            raise thread.error
        if thread.is_pooled:
            self.close()
            self._reconnect_at = math.inf
            return
        self._last_activity_at, self._is_ping_pending = time.monotonic(), False
        self.connect_count += 1

    def _receive_messages(self) -> list[str]:
        """Use only libpq's non-blocking calls, so that an unresponsive server does not block the caller."""
        now = time.monotonic()
        psycopg_internals.read_input(self._connection)
        if self._is_ping_pending and psycopg_internals.pop_ping_reply(self._connection):
            self._last_activity_at, self._is_ping_pending = now, False
        payloads = psycopg_internals.pop_notifications(self._connection)
        if now - self._last_activity_at >= self._timeout / 2:
            if self._is_ping_pending:
                raise TimeoutError(f"no response to a ping within {self._timeout / 2:g} seconds")
            psycopg_internals.send_ping(self._connection)
            self._last_activity_at, self._is_ping_pending = now, True
        return [message for payload in payloads for message in payload.strip("\n").split("\n")]
