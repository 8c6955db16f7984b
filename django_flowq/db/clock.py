"""The database's clock, from which all leases and due times are computed. Times are aware and in UTC.

While a test simulates time, the clock is this process's instead, so that it agrees with `timezone.now()`.
"""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from django_flowq.db import database

offset = timedelta()
"""Added to every reading. It is zero unless a test has advanced the clock."""

_MAX_READING_AGE_SECONDS = 1.0


class _Reading(NamedTuple):
    timestamp: datetime
    monotonic_time: float
    alias: str


_last_reading: _Reading | None = None


def is_simulated() -> bool:
    """Whether a test has advanced the clock, or time-machine or freezegun is active."""
    return bool(offset) or is_mocked()


def is_mocked() -> bool:
    """Whether time-machine or freezegun is active."""
    # freezegun replaces this module's `datetime` with a subclass.
    if datetime.__name__ == "FakeDatetime":
        return True
    escape_hatch = getattr(sys.modules.get("time_machine"), "escape_hatch", None)
    return escape_hatch is not None and bool(escape_hatch.is_travelling())


def now() -> datetime:
    return database.get_backend().read_clock()


def estimate_now() -> datetime:
    """Return `now()` without a round trip for each call: never ahead, and at most one round trip behind."""
    global _last_reading
    if not database.get_backend().has_server_clock or is_simulated():
        return now()
    reading, alias = _last_reading, database.get_alias()
    if (
        not reading
        or reading.alias != alias
        or time.monotonic() - reading.monotonic_time > _MAX_READING_AGE_SECONDS
    ):
        reading = _last_reading = _Reading(now(), time.monotonic(), alias)
    return reading.timestamp + timedelta(seconds=time.monotonic() - reading.monotonic_time)


def get_local_time() -> datetime:
    """Return this process's time, plus `offset`."""
    return datetime.now(UTC) + offset


def advance_to(timestamp: datetime) -> None:
    """Increase `offset` so that `now()` is at least `timestamp`."""
    global offset
    offset += max(timedelta(), timestamp - get_local_time())


@contextmanager
def restore_offset() -> Iterator[None]:
    """Undo the `advance_to` calls of the block when it ends."""
    global offset
    previous_offset = offset
    try:
        yield
    finally:
        offset = previous_offset
