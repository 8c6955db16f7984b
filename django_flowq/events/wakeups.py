"""Wakes workers without sending a notification for every job.

A notification opens a window in which this process sends no other for the same topic. The message states the
window's length, and listeners poll until it closes, so no job waits for the regular poll. `jobs`, `limits`,
`workflows` and `schedules` send wake-ups; the worker and long polls parse them.
"""

import time
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Final, Literal

from django_flowq.db import database, notifications
from django_flowq.db.partitions import Partition
from django_flowq.models.job import ExecutorType

Topic = Partition | Literal["chores", "cancel"]

# These values are part of the notifications that other releases send and receive.
MAINTENANCE_TOPIC: Final = "chores"
CANCEL_TOPIC: Final = "cancel"

MIN_WINDOW_SECONDS = 0.006
_MAX_WINDOW_SECONDS = 0.2
_MAX_TOPICS = 10_000

local_listeners: list[Callable[[Topic], None]] = []
"""Called for every wake-up from this process. On SQLite, no other process is notified."""

_windows: dict[Topic, tuple[float, float]] = {}


def notify_on_commit(topics: Iterable[Topic]) -> None:
    """Wake the listeners of `topics` once the open transaction commits."""
    if unique_topics := set(topics):
        database.after_commit(lambda: notify_now(unique_topics))


def notify_now(topics: Iterable[Topic], notified_topic: Topic | None = None) -> None:
    """Wake the listeners of `topics`. The caller has already sent the notification for `notified_topic`."""
    messages = {}
    for topic in topics:
        for listener in local_listeners:
            listener(topic)
        if topic != notified_topic and (message := open_coalescing_window(topic)):
            messages[topic] = message
    if messages:
        database.get_backend().notify(notifications.WAKE_CHANNEL, messages.values())
        maintenance_messages = [message for topic, message in messages.items() if is_maintenance_topic(topic)]
        database.get_backend().notify(notifications.MAINTENANCE_CHANNEL, maintenance_messages)


def open_coalescing_window(topic: Topic) -> str | None:
    """Return the message that the caller must send now, or None if `topic` has an open window."""
    now = time.monotonic()
    closes_at, window_seconds = _windows.get(topic, (0.0, 0.0))
    if now < closes_at:
        return None
    if len(_windows) > _MAX_TOPICS:
        _windows.clear()
    # A busy producer doubles its window, because the workers are already polling.
    window_seconds = (
        min(2 * window_seconds, _MAX_WINDOW_SECONDS)
        if now < closes_at + MIN_WINDOW_SECONDS
        else MIN_WINDOW_SECONDS
    )
    _windows[topic] = (now + window_seconds, window_seconds)
    return _format_message(topic, window_seconds)


@lru_cache(maxsize=1024)
def _format_message(topic: Topic, window_seconds: float) -> str:
    name = f"{topic.runner:d} {topic.limited:d} {topic.queue_name}" if isinstance(topic, Partition) else topic
    return f"{window_seconds:.3f} {name}"


def is_maintenance_topic(topic: Topic) -> bool:
    """Supervisors receive only these topics, so they take no CPU from a job that is about to start."""
    return not isinstance(topic, Partition) or topic.runner == ExecutorType.ISOLATED


@lru_cache(maxsize=1024)
def parse_message(message: str) -> tuple[Topic, float] | None:
    """Return a notification's topic and window in seconds, or None if `message` is malformed."""
    try:
        match message.split(" ", 3):
            case [window_seconds, "chores" | "cancel" as name]:
                return name, float(window_seconds)
            case [window_seconds, executor_type, limited, queue_name]:
                return Partition(int(executor_type), queue_name, limited == "1"), float(window_seconds)
    except ValueError:
        pass
    return None
