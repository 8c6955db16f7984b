"""The thread that calls signal receivers for the worker's own threads, so that a receiver delays no job.

The supervisor and each worker process have one.
"""

import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextvars import Context
from functools import cache
from traceback import walk_tb
from typing import Any

from django.db.models import Model

from django_flowq import conf, signals
from django_flowq.db import database, sessions, sizes
from django_flowq.logs import logger
from django_flowq.worker import connection_cleanup, shared_state

MAX_SIGNAL_COUNT = 10_000
MIN_FLUSH_TIMEOUT_SECONDS = 1.0
_STALL_TIMEOUT_SECONDS = 60.0


class SignalDispatcher:
    """A bounded FIFO queue of signals. Its thread starts with the first signal and ends at `close`."""

    def __init__(self) -> None:
        self._condition = threading.Condition()
        self._queue: deque[tuple[Callable[[], None], int]] = deque()
        self._byte_count = 0
        self._thread: threading.Thread | None = None
        self._connection: Any = None
        self._is_closing = self._is_delivering = False
        self._delivery_started_at = self._log_at = 0.0
        self.blocked_thread_ids: set[int] = set()
        # For a burst, because a receiver may enqueue a job. On time.monotonic_ns().
        self.busy_until = 0
        self.shared_array: memoryview[int] | None = None

    @property
    def pending_count(self) -> int:
        return len(self._queue) + self._is_delivering

    def dispatch_signal(
        self, event: signals.Event, details: dict[str, Any], call_next: Callable[[], None]
    ) -> None:
        if sessions.has_dedicated_connections() and threading.current_thread() is not self._thread:
            self.submit_delivery(call_next, details)
        else:
            call_next()

    def submit_delivery(self, deliver: Callable[[], None], details: dict[str, Any]) -> None:
        """Queue `deliver`, which refers to `details`. It blocks while the queue is full."""
        byte_count = _estimate_bytes(details)
        # The heartbeat sends only signals about the worker, and must renew leases during backpressure.
        limit_factor = 2 if details.keys().isdisjoint(("job", "job_ids", "workflow")) else 1
        with self._condition:
            while (
                max(len(self._queue) / MAX_SIGNAL_COUNT, self._byte_count / sizes.MAX_BYTES) >= limit_factor
            ):
                self._wait_for_capacity()
            self._queue.append((deliver, byte_count))
            self._byte_count += byte_count
            self._set_busy_until(shared_state.NEVER)
            if self._thread is None:
                self._is_closing = False
                self._thread = threading.Thread(
                    target=self._run, name="flowq-dispatcher", daemon=True, context=Context()
                )
                self._thread.start()
            self._condition.notify_all()

    def close(self, get_deadline: Callable[[], float]) -> None:
        """Wait for queued signals until `get_deadline()`, and at least for MIN_FLUSH_TIMEOUT_SECONDS."""
        earliest_deadline = time.monotonic() + MIN_FLUSH_TIMEOUT_SECONDS
        with self._condition:
            thread, self._is_closing = self._thread, True
            self._condition.notify_all()
        while thread and thread.is_alive():
            if time.monotonic() > max(earliest_deadline, get_deadline()):
                logger.error("The grace period ended with %d signals undelivered.", self.pending_count)
                return
            thread.join(0.1)

    def shutdown_connection(self) -> None:
        """Fail the query that a receiver is blocked in."""
        sessions.shutdown_socket(self._connection)

    def _set_busy_until(self, busy_until: int) -> None:
        self.busy_until = busy_until
        if self.shared_array is not None:
            self.shared_array[shared_state.SIGNALS_BUSY_UNTIL] = busy_until

    def _wait_for_capacity(self) -> None:
        now = time.monotonic()
        if now >= self._log_at:
            self._log_at = now + _STALL_TIMEOUT_SECONDS
            logger.warning(
                "The signal queue is full (%d signals, %d bytes), so the worker is waiting for receivers.",
                len(self._queue),
                self._byte_count,
            )
            if self._is_delivering and now - self._delivery_started_at > _STALL_TIMEOUT_SECONDS:
                self.shutdown_connection()
        self.blocked_thread_ids.add(threading.get_ident())
        self._condition.wait(_STALL_TIMEOUT_SECONDS)
        self.blocked_thread_ids.discard(threading.get_ident())

    def _run(self) -> None:
        # On such a thread, `connection_cleanup` gives each signal its own context and connections.
        sessions.use_dedicated_connections(conf.get_settings().lease)
        self._connection = database.get_connection()
        while self._deliver_next():
            pass

    def _deliver_next(self) -> bool:
        with self._condition:
            self._is_delivering = False
            self._set_busy_until(shared_state.NEVER if self._queue else time.monotonic_ns())
            self._condition.wait_for(lambda: self._queue or self._is_closing)
            if not self._queue:
                self._thread = None
                return False
            deliver, byte_count = self._queue.popleft()
            self._byte_count -= byte_count
            self._is_delivering, self._delivery_started_at = True, time.monotonic()
            self._condition.notify_all()
        try:
            deliver()
        except BaseException:
            logger.exception("The delivery of a signal failed.")
        return True


@cache
def get_dispatcher() -> SignalDispatcher:
    """Return the dispatcher of this process. The first call routes signals through it."""
    connection_cleanup.isolate_receivers()
    dispatcher = SignalDispatcher()
    signals.emit_wrappers.insert(0, dispatcher.dispatch_signal)
    return dispatcher


def _estimate_bytes(details: dict[str, Any]) -> int:
    """Estimate the memory that `details` retains. A traceback's locals count without their contents."""
    byte_count, seen_ids = 0, set()
    pending: list[Any] = [details]
    while pending and byte_count < sizes.MAX_BYTES:
        if id(value := pending.pop()) in seen_ids:
            continue
        seen_ids.add(id(value))
        byte_count += sys.getsizeof(value, 0)
        if isinstance(value, dict):
            pending += [*value, *value.values()]
        elif isinstance(value, list | tuple):
            pending += value
        elif isinstance(value, Model):
            pending += vars(value).values()
        elif isinstance(value, BaseException):
            pending += [value.args, value.__cause__, value.__context__]
            for frame, _ in walk_tb(value.__traceback__):
                byte_count += sum(sys.getsizeof(local, 0) for local in list(frame.f_locals.values()))
    return min(byte_count, sizes.MAX_BYTES)
