"""Wakes the threads of this process that wait for results, when any process stores them.

One thread listens for all of them, and ends after `_IDLE_TIMEOUT_SECONDS` without a subscription.
"""

import selectors
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial

from django_flowq import conf
from django_flowq.db import database

_CHANNEL = "flowq_celery_result"
# Short, because an open connection keeps a test runner from dropping its database.
_IDLE_TIMEOUT_SECONDS = 2.0
_MAX_SELECT_SECONDS = 1.0
# A notification has a size limit, and a task id has none.
_MAX_KEY_LENGTH = 200


class Subscription:
    def __init__(self, keys: Collection[str]) -> None:
        self.keys = {_abbreviate_key(key): key for key in keys}
        self._changed_keys: set[str] = set()
        self._condition = threading.Condition()

    def wake(self, short_keys: Collection[str]) -> None:
        if keys := [self.keys[key] for key in short_keys if key in self.keys]:
            with self._condition:
                self._changed_keys.update(keys)
                self._condition.notify()

    def wait(self, timeout: float) -> set[str]:
        """Return the keys that changed since the last call, or none after `timeout` seconds."""
        with self._condition:
            self._condition.wait_for(lambda: self._changed_keys, timeout)
            keys, self._changed_keys = self._changed_keys, set()
        return keys


class _ListenerThread(threading.Thread):
    def __init__(self) -> None:
        super().__init__(name="flowq-celery-results", daemon=True)
        self.subscriptions: set[Subscription] = set()
        self.is_connected = self.is_closed = False
        self.used_at = time.monotonic()

    def run(self) -> None:
        listener = database.get_backend().create_listener(_CHANNEL, conf.get_settings().lease)
        while not self._close_if_idle():
            short_keys = listener.read_messages()
            descriptor, was_connected = listener.fileno(), self.is_connected
            self.is_connected = descriptor is not None
            for subscription in list(self.subscriptions):
                # Notifications that were sent before the connection existed are lost.
                subscription.wake(subscription.keys if self.is_connected > was_connected else short_keys)
            with (
                selectors.SelectSelector() if descriptor is None else selectors.DefaultSelector() as selector
            ):
                if descriptor is not None:
                    selector.register(descriptor, selectors.EVENT_READ)
                selector.select(min(_MAX_SELECT_SECONDS, listener.get_read_deadline() - time.monotonic()))
        listener.close()

    def _close_if_idle(self) -> bool:
        with _lock:
            idle_seconds = time.monotonic() - self.used_at
            self.is_closed = not self.subscriptions and idle_seconds > _IDLE_TIMEOUT_SECONDS
        return self.is_closed


_lock = threading.Lock()
_thread: _ListenerThread | None = None


def is_listening() -> bool:
    """Whether subscriptions are woken. On SQLite and behind a pooler they are not, so the caller polls."""
    return bool(_thread and _thread.is_connected)


@contextmanager
def subscribe(keys: Collection[str]) -> Iterator[Subscription]:
    global _thread
    subscription = Subscription(keys)
    if not database.get_backend().has_notifications:
        yield subscription
        return
    with _lock:
        if _thread is None or _thread.is_closed or not _thread.is_alive():
            _thread = _ListenerThread()
            _thread.start()
        thread = _thread
        thread.subscriptions.add(subscription)
    try:
        yield subscription
    finally:
        thread.used_at = time.monotonic()
        thread.subscriptions.discard(subscription)


def notify_on_commit(keys: Collection[str]) -> None:
    database.after_commit(partial(database.get_backend().notify, _CHANNEL, list(map(_abbreviate_key, keys))))


def _abbreviate_key(key: str) -> str:
    return key[:_MAX_KEY_LENGTH].replace("\n", " ")
