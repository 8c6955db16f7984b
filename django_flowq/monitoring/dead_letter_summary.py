"""Aggregates dead letters by queue, task, hour and error pattern, for the admin, the API and `flowq dlq`.

The dataclasses' names and docstrings are part of the OpenAPI document.
"""

from collections import Counter
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any
from uuid import UUID

from django.db.models import Count, Max, Min, QuerySet

from django_flowq.db import clock, database
from django_flowq.db.querysets import HourOf
from django_flowq.jobs import redaction
from django_flowq.jobs.dead_letters import mask_variable_parts
from django_flowq.models import DeadLetter
from django_flowq.models.fields import to_project_datetime
from django_flowq.validators import to_utc

_SAMPLES_PER_PATTERN = 3


@dataclass(frozen=True)
class Hour:
    start: datetime
    count: int


@dataclass(frozen=True)
class Sample:
    """One dead letter of a pattern, with its message as it was raised, less any secret."""

    id: int
    job_id: UUID
    task_name: str
    message: str
    created_at: datetime


@dataclass(frozen=True)
class Pattern:
    """Errors of one type, from one place, whose messages differ only in ids and numbers.

    `DeadLetter.objects.filter(pattern=id)` finds them.
    """

    id: int
    error_type: str
    location: str
    message: str
    count: int
    first_seen: datetime
    last_seen: datetime
    samples: list[Sample]


@dataclass(frozen=True)
class Summary:
    """Counts come largest first. `hourly` has every hour with a dead letter, oldest first."""

    total: int
    by_queue: dict[str, int]
    by_task: dict[str, int]
    by_reason: dict[str, int]
    hourly: list[Hour]
    patterns: list[Pattern]

    def last_hours(self, hours: int = 24) -> list[Hour]:
        """Return the histogram of the last `hours` hours, including the empty ones."""
        counts = {to_utc(hour.start): hour.count for hour in self.hourly}
        current_hour = clock.now().replace(minute=0, second=0, microsecond=0)
        starts = (current_hour - timedelta(hours=hours_ago) for hours_ago in reversed(range(hours)))
        return [Hour(to_project_datetime(start), counts.get(start, 0)) for start in starts]


def summarize_dead_letters(dead_letters: QuerySet[DeadLetter], max_patterns: int = 10) -> Summary:
    dead_letters = _make_groupable(dead_letters)
    by_queue, by_task, by_reason = Counter[str](), Counter[str](), Counter[str]()
    # Do not group by queue first, or SQLite would follow that index and read the table out of order.
    for task_name, queue_name, reason, count in _count_by(dead_letters, "task_name", "queue_name", "reason"):
        by_queue[queue_name] += count
        by_task[task_name] += count
        by_reason[reason] += count
    hours = _count_by(dead_letters.annotate(hour=HourOf("created_at")), "hour").order_by("hour")
    pattern_rows = (
        _count_by(dead_letters, "pattern")
        .annotate(first=Min("created_at"), last=Max("created_at"))
        .order_by("-count", "-last", "pattern")
    )
    patterns = (_build_pattern(dead_letters, *row) for row in pattern_rows[:max_patterns])
    return Summary(
        total=by_queue.total(),
        by_queue=_sort_by_count(by_queue),
        by_task=_sort_by_count(by_task),
        by_reason=_sort_by_count(by_reason),
        hourly=[Hour(*row) for row in hours],
        patterns=[pattern for pattern in patterns if pattern],
    )


def _make_groupable(dead_letters: QuerySet[DeadLetter]) -> QuerySet[DeadLetter]:
    """Return the same rows, without duplicates, in a queryset that supports GROUP BY."""
    query = dead_letters.query
    is_reshaped = (
        query.is_sliced or query.distinct or query.combinator or query.annotations or query.values_select
    )
    if is_reshaped or len(query.alias_map) > 1:
        return database.get_queryset(DeadLetter).filter(
            id__in=dead_letters.using(database.get_alias()).values("id")
        )
    return dead_letters.using(database.get_alias()).select_related(None).order_by()


def _count_by(dead_letters: QuerySet[Any], *fields: str) -> QuerySet[Any, Any]:
    groups: QuerySet[Any, Any] = dead_letters.values_list(*fields).annotate(count=Count("*"))
    return groups


def _sort_by_count(counts: Counter[str]) -> dict[str, int]:
    return dict(sorted(counts.items(), key=lambda entry: (-entry[1], entry[0])))


def _build_pattern(
    dead_letters: QuerySet[DeadLetter], pattern_id: int, count: int, first_seen: datetime, last_seen: datetime
) -> Pattern | None:
    matching = (
        dead_letters.filter(pattern=pattern_id).order_by("-created_at").defer(None).prefetch_related(None)
    )
    # The rows may have been purged since they were counted.
    if not (latest := redaction.redact_rows(matching[:_SAMPLES_PER_PATTERN])):
        return None
    samples = [Sample(row.id, row.job_id, row.task_name, row.message, row.created_at) for row in latest]
    newest = latest[0]
    return Pattern(
        pattern_id,
        newest.error_type,
        newest.location,
        mask_variable_parts(newest.message),
        count,
        first_seen,
        last_seen,
        samples,
    )
