"""Computes a schedule's occurrences and applies its catch-up policy, for `dispatch`, `save` and Schedule."""

from collections import deque
from collections.abc import Iterator
from datetime import datetime, timedelta
from functools import lru_cache
from itertools import count, islice, takewhile
from typing import NamedTuple

from cronsim import CronSimError

from django_flowq import validators
from django_flowq.models import Schedule
from django_flowq.models.fields import to_project_datetime
from django_flowq.models.schedule import CatchUp
from django_flowq.schedules import cron

MAX_CATCH_UP_RUNS = 1_000
# Within this delay no occurrence counts as missed, however short the interval.
ON_TIME_TOLERANCE = timedelta(seconds=2)
# With catch_up="none" an occurrence still runs within this delay, which allows for a worker restart or a
# worker started by cron.
MISFIRE_GRACE_PERIOD = timedelta(seconds=30)

# The exceptions raised by a rule that bypassed `save`, or by a zone that this host lacks.
INVALID_RULE_ERRORS = (CronSimError, LookupError, ValueError, ArithmeticError, OSError)

_UNITS = (("day", 86_400), ("hour", 3_600), ("minute", 60), ("second", 1))


class Recurrence(NamedTuple):
    cron: str
    every: float | None
    timezone: str

    @classmethod
    def from_schedule(cls, schedule: Schedule) -> Recurrence:
        return cls(schedule.cron, schedule.every, schedule.timezone)

    def iterate_after(self, timestamp: datetime, anchor: datetime) -> Iterator[datetime]:
        """Yield the occurrences after `timestamp`. An interval counts from `anchor`, so it never drifts."""
        if self.every is None:
            return cron.iterate_occurrences(self.cron, self.timezone, timestamp)
        step = timedelta(seconds=self.every)
        return (anchor + step * index for index in count(max(0, (timestamp - anchor) // step + 1)))

    def get_next_occurrence(self, timestamp: datetime, anchor: datetime) -> datetime:
        if (occurrence := next(self.iterate_after(timestamp, anchor), None)) is None:
            raise ValueError(f"No date matches {self.cron!r}")
        return occurrence


class Due(NamedTuple):
    occurrences: tuple[datetime, ...]
    next_run_at: datetime


# Schedules that are due together usually share their rule.
@lru_cache(maxsize=256)
def get_due_occurrences(recurrence: Recurrence, catch_up: str, first: datetime, now: datetime) -> Due:
    """Return the occurrences from `first` to `now` that get a job, and the next one after them."""
    next_run_at = recurrence.get_next_occurrence(first, first)
    if next_run_at > now:
        due = [first]
    else:
        includes_all = catch_up == CatchUp.ALL or now - first <= ON_TIME_TOLERANCE
        due = _get_latest_occurrences(recurrence, first, now, MAX_CATCH_UP_RUNS if includes_all else 1)
        next_run_at = recurrence.get_next_occurrence(now, first)
    if catch_up == CatchUp.NONE and now - due[-1] > MISFIRE_GRACE_PERIOD:
        due = []
    return Due(tuple(due), next_run_at)


def _get_latest_occurrences(
    recurrence: Recurrence, first: datetime, now: datetime, max_count: int
) -> list[datetime]:
    """Return the last `max_count` occurrences.

    The lookback grows, so the cost is independent of the outage.
    """
    lookback = timedelta(seconds=max_count)
    while True:
        start = max(first, now - lookback)
        occurrences = deque([first] if start == first else [], maxlen=max_count)
        occurrences.extend(
            takewhile(lambda timestamp: timestamp <= now, recurrence.iterate_after(start, first))
        )
        if start == first or len(occurrences) == max_count:
            return list(occurrences)
        lookback *= 4


def get_next_runs(schedule: Schedule, run_count: int) -> list[datetime]:
    validators.validate_integer("count", run_count, 1, 10_000)
    if schedule.paused:
        return []
    first = validators.to_utc(schedule.next_run_at)
    try:
        later = list(islice(Recurrence.from_schedule(schedule).iterate_after(first, first), run_count - 1))
    except INVALID_RULE_ERRORS:
        return []
    return [to_project_datetime(timestamp) for timestamp in (first, *later)]


def describe_schedule(schedule: Schedule) -> str:
    if schedule.every is None:
        try:
            return f"{cron.describe_cron(schedule.cron)} ({schedule.timezone})"
        except INVALID_RULE_ERRORS:
            return f"{schedule.cron} ({schedule.timezone})"
    unit, size = next(((unit, size) for unit, size in _UNITS if schedule.every % size == 0), _UNITS[-1])
    amount = schedule.every / size
    return f"Every {unit}" if amount == 1 else f"Every {amount:.12g} {unit}s"
