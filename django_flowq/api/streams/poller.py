"""A thread that polls the database for all waiting requests in the process.

Base of the hub and long polls.
"""

import logging
import math
import threading
import time
from typing import NamedTuple

from django.db import Error as DatabaseError

from django_flowq import conf
from django_flowq.api.streams.connections import release_connections
from django_flowq.db import database, notifications
from django_flowq.worker.ipc import WakeupSocket

logger = logging.getLogger("django_flowq")


_IDLE_TIMEOUT_SECONDS = 1.0
_LISTENER_TIMEOUT_SECONDS = 30.0
_SQLITE_CHECK_INTERVAL_SECONDS = 0.015
_ERROR_DELAY_SECONDS = 0.25


class PollResult(NamedTuple):
    messages: list[str]
    is_listening: bool
    # The poll interval has passed, or notifications may have been missed.
    is_full_poll: bool
    # The SQLite database changed. SQLite does not report which rows.
    has_changed: bool


class Poller[Subscriber]:
    """Runs a thread while it has subscribers, with one LISTEN connection and one for queries."""

    channel: str

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._subscribers: dict[Subscriber, None] = {}
        self._wakeup_socket: WakeupSocket | None = None

    def poll(self, subscribers: list[Subscriber], poll_result: PollResult) -> float:
        """Update `subscribers`. Return the time.monotonic() deadline of the next call."""
        raise NotImplementedError

    def add_subscriber(self, subscriber: Subscriber) -> None:
        with self._lock:
            self._subscribers[subscriber] = None
            if self._wakeup_socket is None:
                self._wakeup_socket = WakeupSocket()
                name = f"flowq-{type(self).__name__.lower()}"
                threading.Thread(target=self._run, args=[self._wakeup_socket], name=name, daemon=True).start()
            self._wakeup_socket.wake()

    def remove_subscriber(self, subscriber: Subscriber) -> None:
        with self._lock:
            self._subscribers.pop(subscriber, None)

    def wake(self) -> None:
        with self._lock:
            if self._wakeup_socket:
                self._wakeup_socket.wake()

    def _run(self, wakeup_socket: WakeupSocket) -> None:
        listener = database.get_backend().create_listener(self.channel, _LISTENER_TIMEOUT_SECONDS)
        poll_loop = _PollLoop(self, listener)
        last_used_at = time.monotonic()
        try:
            while True:
                with self._lock:
                    if subscribers := list(self._subscribers):
                        last_used_at = time.monotonic()
                    elif time.monotonic() > last_used_at + _IDLE_TIMEOUT_SECONDS:
                        self._wakeup_socket = None
                        return
                next_at = min(poll_loop.run_once(subscribers), time.monotonic() + _IDLE_TIMEOUT_SECONDS)
                wakeup_socket.wait(next_at - time.monotonic(), listener.fileno())
        finally:
            with self._lock:
                # Even after an error, the next member to join starts a new thread.
                if self._wakeup_socket is wakeup_socket:
                    self._wakeup_socket = None
            listener.close()
            wakeup_socket.close()
            release_connections()


class _PollLoop[Subscriber]:
    """Builds the PollResult for each poll. Periodic polling covers lost notifications."""

    def __init__(self, poller: Poller[Subscriber], listener: notifications.Listener) -> None:
        self._poller = poller
        self._listener = listener
        self._connects = 0
        self._version: int | None = None
        self._poll_at = self._version_check_at = 0.0
        self._is_failing = False

    def run_once(self, subscribers: list[Subscriber]) -> float:
        messages = self._listener.read_messages()
        try:
            next_at = self._poll(subscribers, messages)
        except Exception as error:
            if not self._is_failing:
                is_outage = isinstance(error, DatabaseError)
                logger.warning("Streams are waiting for the database: %s", error, exc_info=not is_outage)
            release_connections()
            self._poll_at, self._is_failing = 0.0, True
            time.sleep(_ERROR_DELAY_SECONDS)
            return 0.0
        self._is_failing = False
        return next_at

    def _poll(self, subscribers: list[Subscriber], messages: list[str]) -> float:
        started_at = time.monotonic()
        if is_full_poll := started_at >= self._poll_at or self._connects != self._listener.connect_count:
            self._poll_at, self._connects = (
                started_at + conf.get_settings().poll_interval,
                self._listener.connect_count,
            )
        previous_version = self._version
        if checks_version := started_at >= self._version_check_at:
            self._version = database.get_backend().get_data_version()
        poll_result = PollResult(
            messages, self._listener.fileno() is not None, is_full_poll, self._version != previous_version
        )
        next_at = self._poller.poll(subscribers, poll_result)
        if checks_version:
            # However often SQLite changes, polling takes at most a fifth of this thread's time.
            interval = max(_SQLITE_CHECK_INTERVAL_SECONDS, 5 * (time.monotonic() - started_at))
            self._version_check_at = math.inf if self._version is None else started_at + interval
        return min(next_at, self._poll_at, self._version_check_at)
