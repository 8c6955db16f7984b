"""Rate limits, as sliding windows: no interval of `per` seconds contains more than `limit` starts.

The claim counts a start at the latest time that a worker may start the job. After the run, finalization moves
it to the actual start time, or removes it if the job was released.
"""

import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import partial

import msgspec

from django_flowq.db import database, locks
from django_flowq.db.queries import limits
from django_flowq.db.records import ClaimedJob, Reservation
from django_flowq.tasks.limits import RateLimit

MAX_START_DELAY_SECONDS = 0.25
"""A worker releases a job that it has not started within this time after the claim."""

_SLICE_COUNT = 100
_CLEANUP_INTERVAL_SECONDS = 10.0
_decode = msgspec.json.Decoder(list[tuple[float, int]]).decode
_next_cleanup_at = 0.0


class Window:
    """One key's recent starts. All starts in a slice count at its latest time, which bounds the size."""

    __slots__ = ("_seconds", "_slices", "used")

    def __init__(self, seconds: float, stored: str | None, now: float) -> None:
        self._seconds = seconds
        self._slices: dict[int, tuple[float, int]] = {}
        self.used = 0
        for timestamp, count in _decode(stored) if stored else ():
            if timestamp + seconds > now:
                self.add(timestamp, count)

    def add(self, timestamp: float, count: int = 1) -> None:
        index = int(timestamp * _SLICE_COUNT / self._seconds)
        latest, previous_count = self._slices.get(index, (timestamp, 0))
        self._slices[index] = (max(latest, timestamp), previous_count + count)
        self.used += count

    def remove(self, timestamp: float) -> None:
        index = int(timestamp * _SLICE_COUNT / self._seconds)
        latest, count = self._slices.pop(index, (timestamp, 0))
        self.used -= count > 0
        if count > 1:
            self._slices[index] = (latest, count - 1)

    def get_available_time(self, limit: int) -> float:
        """Return the time at which a full window next has capacity."""
        remaining = self.used
        for timestamp, count in sorted(self._slices.values()):
            if (remaining := remaining - count) < limit:
                return timestamp + self._seconds
        return 0.0

    def to_row(self, bucket: str) -> tuple[str, str, float]:
        starts = list(self._slices.values())
        return bucket, database.encode_json(starts), max(starts, default=(0.0, 0))[0] + self._seconds


def load_windows(rate_by_bucket: Mapping[str, RateLimit], now: float) -> dict[str, Window]:
    stored = limits.load_rate_windows(rate_by_bucket)
    return {
        bucket: Window(rate.window_seconds, stored.get(bucket), now)
        for bucket, rate in rate_by_bucket.items()
    }


def save_windows(windows: Iterable[tuple[str, Window]], now: float) -> None:
    """Store `windows`. The caller must hold the limits' locks."""
    if rows := [window.to_row(bucket) for bucket, window in windows]:
        limits.save_rate_windows(rows)
        if time.monotonic() >= _next_cleanup_at:
            database.after_commit(lambda: _delete_expired_windows(now))


def _delete_expired_windows(now: float) -> None:
    global _next_cleanup_at
    _next_cleanup_at = time.monotonic() + (
        0 if limits.delete_expired_rate_windows(now) else _CLEANUP_INTERVAL_SECONDS
    )


def adjust_reservations(jobs: Iterable[ClaimedJob], started: bool) -> None:
    """Correct the reservations of `jobs` after the commit. If that never runs, the limit is only stricter."""
    by_limit: defaultdict[str, list[tuple[Reservation, float | None]]] = defaultdict(list)
    for job in jobs:
        for reservation in job.reservations:
            started_at = (
                reservation.claimed_at + (job.started_ns - reservation.claimed_ns) / 1e9
                if job.started_ns
                else None
            )
            # Moving a start within its slice would change nothing.
            is_close = (
                abs(reservation.counted_at - (started_at or 0))
                < reservation.rate.window_seconds / _SLICE_COUNT
            )
            if not started or (started_at and not is_close):
                by_limit[reservation.name].append((reservation, started_at if started else None))
    for name, moves in by_limit.items():
        database.after_commit(partial(_move_reservations, name, moves))


def _move_reservations(name: str, moves: list[tuple[Reservation, float | None]]) -> None:
    earliest = min(reservation.claimed_at for reservation, _ in moves)
    with locks.atomic_read_committed():
        database.get_backend().acquire_locks([f"rate {name}"], prefer_indexes=True)
        windows = load_windows({reservation.bucket: reservation.rate for reservation, _ in moves}, earliest)
        for reservation, started_at in moves:
            windows[reservation.bucket].remove(reservation.counted_at)
            if started_at:
                windows[reservation.bucket].add(started_at)
        save_windows(windows.items(), earliest)
