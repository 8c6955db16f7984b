"""Long polling for the lease route: a request waits for a job without holding a database connection."""

import asyncio
import logging
import math
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import Any, NamedTuple

from asgiref.sync import sync_to_async
from django.db import Error as DatabaseError
from django.http import HttpRequest, HttpResponseBase

from django_flowq import maintenance
from django_flowq.api.streams import connections
from django_flowq.api.streams.poller import Poller, PollResult
from django_flowq.db import notifications
from django_flowq.db.partitions import Partition
from django_flowq.events import wakeups
from django_flowq.jobs import claim
from django_flowq.models.job import ExecutorType

logger = logging.getLogger("django_flowq")

_WINDOW_POLL_INTERVAL_SECONDS = 0.01
_MAX_WINDOW_SECONDS = 1.0
_BACKLOG_WAKE_COUNT = 4


class LongPollRequest(NamedTuple):
    queue_name: str
    tenant: str | None
    seconds: float


def request_long_poll(
    empty_response: HttpResponseBase, queue_name: str, tenant: str | None, seconds: float
) -> None:
    """Make `long_poll` withhold `empty_response`, and call the view again when the queue may have a job."""
    empty_response.flowq_long_poll = LongPollRequest(queue_name, tenant, seconds)  # type: ignore[attr-defined]


def long_poll(view: Callable[..., HttpResponseBase]) -> Callable[..., Any]:
    """Wrap `view` as async, so that under ASGI a client that disconnects stops waiting and leases nothing.

    Each retry runs the whole view, so a key that was revoked in the meantime is rejected.
    """
    call_view = sync_to_async(connections.call_and_release_connection)

    @wraps(view)
    async def wait_for_jobs(request: HttpRequest, **kwargs: Any) -> HttpResponseBase:
        started_at = time.monotonic()
        response: HttpResponseBase = await call_view(view, request, **kwargs)
        if (poll_request := getattr(response, "flowq_long_poll", None)) is None:
            return response
        waiter = _Waiter(poll_request)
        _lease_poller.add_subscriber(waiter)
        try:
            while hasattr(response, "flowq_long_poll") and await waiter.wait_for_wakeup(
                started_at + poll_request.seconds
            ):
                response = await call_view(view, request, **kwargs)
            return response
        finally:
            _lease_poller.remove_subscriber(waiter)
            # More jobs may be available for the next waiter.
            _lease_poller.request_poll()

    return wait_for_jobs


def run_due_maintenance() -> float:
    """Promote retries and recover leases, so that remote workers need no Python worker beside them.

    Returns the seconds until the next maintenance task is due.
    """
    now, due, next_at = maintenance.get_due_tasks(maintenance.JOB_TASKS)
    changed_count = 0
    for maintenance_task in due:
        try:
            changed_count += maintenance_task.run(now)
        except DatabaseError:
            raise
        except Exception:
            logger.exception("A maintenance task failed. Leasing continues.")
    if changed_count:
        return 0.0
    return math.inf if next_at is None else (next_at - now).total_seconds()


class _Waiter:
    def __init__(self, poll_request: LongPollRequest) -> None:
        self.poll_request = poll_request
        self.is_new = True
        self._loop = asyncio.get_running_loop()
        self._wakeup = asyncio.Event()

    def wake(self) -> None:
        with suppress(RuntimeError):  # The request ended and its event loop is closed.
            self._loop.call_soon_threadsafe(self._wakeup.set)

    async def wait_for_wakeup(self, deadline: float) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout(deadline - time.monotonic()):
                await self._wakeup.wait()
        self._wakeup.clear()
        return time.monotonic() < deadline


class _LeasePoller(Poller[_Waiter]):
    """Wakes only the oldest waiter of each queue and tenant with jobs, to avoid a thundering herd."""

    channel = notifications.WAKE_CHANNEL

    def __init__(self) -> None:
        super().__init__()
        self._window_ends_at = self._maintenance_at = 0.0
        self._is_poll_requested = False

    def request_poll(self) -> None:
        self._is_poll_requested = True
        self.wake()

    def poll(self, subscribers: list[_Waiter], poll_result: PollResult) -> float:
        now = time.monotonic()
        was_requested, self._is_poll_requested = self._is_poll_requested, False
        for topic, window in filter(None, map(wakeups.parse_message, poll_result.messages)):
            if topic == wakeups.MAINTENANCE_TOPIC or (
                isinstance(topic, Partition) and topic.runner == ExecutorType.REMOTE
            ):
                self._window_ends_at = max(self._window_ends_at, now + min(window, _MAX_WINDOW_SECONDS))
        # Keep the window set until one poll has run after its end.
        is_triggered = was_requested or self._window_ends_at or any(waiter.is_new for waiter in subscribers)
        if now > self._window_ends_at:
            self._window_ends_at = 0.0
        if not subscribers:
            return math.inf
        if is_triggered or poll_result.is_full_poll or poll_result.has_changed or now >= self._maintenance_at:
            self._maintenance_at = now + run_due_maintenance()
            # Jobs that remain after one waiter was served indicate a backlog.
            self._wake_waiters(subscribers, _BACKLOG_WAKE_COUNT if was_requested else 1)
        return min(
            self._maintenance_at, now + _WINDOW_POLL_INTERVAL_SECONDS if self._window_ends_at else math.inf
        )

    def _wake_waiters(self, waiters: list[_Waiter], max_count: int) -> None:
        active_queues = {
            partition.queue_name for partition in claim.get_active_partitions([ExecutorType.REMOTE])
        }
        wake_counts: Counter[tuple[str, str | None]] = Counter()
        for waiter in waiters:
            waiter.is_new = False
            group = (waiter.poll_request.queue_name, waiter.poll_request.tenant)
            if waiter.poll_request.queue_name in active_queues and wake_counts[group] < max_count:
                wake_counts[group] += 1
                waiter.wake()


_lease_poller = _LeasePoller()
