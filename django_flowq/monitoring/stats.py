"""Statistics for the admin, the API, the commands and the metrics. No query counts a large table.

Wherever `tenant` is taken, None means every tenant and "" means the jobs that have none.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from django.db.models import Count, Min, QuerySet, Sum

from django_flowq import conf
from django_flowq.db import clock, database, querysets
from django_flowq.events import counters
from django_flowq.jobs import leases
from django_flowq.models import (
    DeadLetter,
    Job,
    LifetimeCounter,
    MinuteCounter,
    Pause,
    WorkerProcess,
    Workflow,
)
from django_flowq.models.fields import to_project_datetime
from django_flowq.models.job import JobStatus
from django_flowq.monitoring import queue_depth
from django_flowq.validators import to_utc

STATES = ("due", "scheduled", "limited", "on_pause", "running")


@dataclass(frozen=True)
class Backlog:
    """One queue's unfinished jobs. `estimated` names the counts that are estimates."""

    queue_name: str
    due: int
    scheduled: int
    # Due, but each must pass its task's flow control first.
    limited: int
    on_pause: int
    running: int
    oldest_due_seconds: float | None
    # Paused globally, or for the requested tenant.
    paused: bool
    paused_tenants: tuple[str, ...]
    estimated: tuple[str, ...]

    @property
    def held(self) -> int:
        return self.limited + self.on_pause

    @property
    def unfinished(self) -> int:
        return self.due + self.scheduled + self.held + self.running


@dataclass(frozen=True)
class Stats:
    """Counts since installation. Retention does not lower them."""

    jobs_created: int
    jobs_completed: int
    jobs_failed: int
    jobs_cancelled: int
    jobs_retried: int
    jobs_dead_lettered: int
    workflows_created: int
    workflows_completed: int
    workflows_failed: int


@dataclass(frozen=True)
class Point:
    """Outcomes in the period that begins `at`. The means are None if no timed run ended in it."""

    at: datetime
    completed: int
    retrying: int
    failed: int
    cancelled: int
    mean_wait_seconds: float | None
    mean_run_seconds: float | None


@dataclass(frozen=True)
class Activity:
    """The jobs of one task that a worker process is running, and the earliest of their start times."""

    task_name: str
    count: int
    since: datetime


@dataclass(frozen=True)
class LiveWorker:
    process: WorkerProcess
    activities: list[Activity]

    @property
    def running(self) -> int:
        return sum(activity.count for activity in self.activities)


def get_backlogs(tenant: str | None = None) -> list[Backlog]:
    """Return, by name, the backlog of each queue that has or had jobs, is paused, or is in the settings."""
    now = clock.now()
    depth = queue_depth.measure_depth(now, tenant)
    counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
    oldest: dict[str, float] = {}
    for _, name, state, jobs, due_at in depth.groups:
        counts[name][state] += jobs
        if state == "due":
            oldest[name] = min(due_at, oldest.get(name, due_at))
    pauses: defaultdict[str, set[str | None]] = defaultdict(set)
    for name, paused_tenant in database.get_queryset(Pause).values_list("queue_name", "tenant"):
        if tenant is None or paused_tenant in (None, tenant):
            pauses[name].add(paused_tenant)
    names = {*counts, *_get_lifetime_counters(tenant).values_list("queue_name", flat=True).distinct()}
    # Do not reveal to a tenant the names of queues that it has never used.
    names.update(
        name for name, paused_tenants in pauses.items() if tenant is None or tenant in paused_tenants
    )
    names.update(conf.get_settings().queues if tenant is None else ())
    return [
        Backlog(
            queue_name=name,
            **{state: counts[name][state] for state in STATES},
            oldest_due_seconds=max(0.0, now.timestamp() - oldest[name]) if name in oldest else None,
            paused=not pauses[name].isdisjoint((None, tenant)),
            paused_tenants=tuple(
                sorted(paused_tenant for paused_tenant in pauses[name] if paused_tenant is not None)
            ),
            estimated=_get_estimated_states(depth.get_estimated_states(name), pauses[name], tenant),
        )
        for name in sorted(names - {""})
    ]


def _get_estimated_states(states: set[str], pauses: set[str | None], tenant: str | None) -> tuple[str, ...]:
    """Return `states` in display order, without those that the queue's pauses rule out."""
    if not pauses:
        states = states - {"on_pause"}
    elif not pauses.isdisjoint((None, tenant)):
        states = states - {"due", "limited"}
    return tuple(state for state in STATES if state in states)


def get_totals(tenant: str | None = None) -> dict[str, Counter[str]]:
    """Return each queue's lifetime counters by metric name. Workflow counters are under the queue ""."""
    by_queue: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for name, metric, value in _get_lifetime_counters(tenant).values_list("queue_name", "metric", "value"):
        by_queue[name][metric] = value  # type: ignore[assignment]
    return dict(by_queue)


def get_stats(tenant: str | None = None) -> Stats:
    """Return lifetime totals. `jobs_created` includes unfinished jobs, so it is an estimate if they are."""
    sums = _get_lifetime_counters(tenant).values_list("metric").annotate(Sum("value")).order_by()
    total = Counter({metric: int(value) for metric, value in sums})
    unfinished = sum(group.job_count for group in queue_depth.measure_depth(clock.now(), tenant).groups)
    workflows_ended = sum(total[f"workflows_{status}"] for status in ("completed", "failed", "cancelled"))
    return Stats(
        jobs_created=total["completed"] + total["failed"] + total["cancelled"] + unfinished,
        jobs_completed=total["completed"],
        jobs_failed=total["failed"],
        jobs_cancelled=total["cancelled"],
        jobs_retried=total["retrying"],
        jobs_dead_lettered=total["failed"],
        workflows_created=max(0, workflows_ended - total["workflows_retried"])
        + count_running_workflows(tenant),
        workflows_completed=total["workflows_completed"],
        workflows_failed=total["workflows_failed"],
    )


def count_running_workflows(tenant: str | None = None) -> int:
    # The exclusion repeats the index's condition, or SQLite would not use it.
    running = database.get_queryset(Workflow).exclude(status="completed").filter(status="running")
    return (running if tenant is None else running.filter(tenant=tenant)).count()


def count_open_dead_letters(tenant: str | None = None) -> dict[str, int]:
    """Return the number of unreplayed dead letters for each queue that has any."""
    dead_letters = database.get_queryset(DeadLetter).filter(replayed_at=None)
    if tenant is not None:
        dead_letters = dead_letters.filter(tenant=tenant)
    return dict(dead_letters.values_list("queue_name").annotate(letters=Count("*")).order_by("queue_name"))


def get_time_series(
    point_count: int = 60, minutes_per_point: int = 1, queue_name: str | None = None
) -> list[Point]:
    """Return the latest `point_count` periods, oldest first, without gaps. The last one is incomplete."""
    now, step = clock.now(), timedelta(minutes=minutes_per_point)
    into_period = timedelta(minutes=now.timestamp() // 60 % minutes_per_point)
    start = now.replace(second=0, microsecond=0) - into_period - (point_count - 1) * step
    rows = database.get_queryset(MinuteCounter).filter(minute__range=(start, now))
    if queue_name is not None:
        rows = rows.filter(queue_name=queue_name)
    periods: list[Counter[str]] = [Counter() for _ in range(point_count)]
    columns: list[Any] = [Sum(name) for name in counters.MINUTE_METRICS]
    for minute, *sums in rows.values_list("minute").annotate(*columns).order_by():
        periods[(to_utc(minute) - start) // step].update(
            dict(zip(counters.MINUTE_METRICS, sums, strict=True))
        )
    return [_build_point(start + index * step, sums) for index, sums in enumerate(periods)]


def _build_point(at: datetime, sums: Counter[str]) -> Point:
    runs = sums["timed_runs"]
    return Point(
        at=to_project_datetime(at),
        completed=sums["completed"],
        retrying=sums["retrying"],
        failed=sums["failed"],
        cancelled=sums["cancelled"],
        mean_wait_seconds=sums["wait_seconds"] / runs if runs else None,
        mean_run_seconds=sums["run_seconds"] / runs if runs else None,
    )


def get_live_workers() -> list[LiveWorker]:
    """Return the processes with an active lease, by name, each with its longest-running task first."""
    processes = sorted(leases.get_active_leases(), key=lambda process: process.name)
    running = database.get_queryset(Job).filter(
        querysets.InArray("holder", (process.id for process in processes)), status=JobStatus.RUNNING
    )
    groups = running.values_list("holder", "task_name").annotate(jobs=Count("*"), since=Min("started_at"))
    activities: defaultdict[int | None, list[Activity]] = defaultdict(list)
    for owner_id, task_name, jobs, since in groups.order_by("since"):
        activities[owner_id].append(Activity(task_name, jobs, since))
    return [LiveWorker(process, activities[process.id]) for process in processes]


def _get_lifetime_counters(tenant: str | None) -> QuerySet[LifetimeCounter]:
    return database.get_queryset(LifetimeCounter).filter(
        tenant=LifetimeCounter.ALL_TENANTS if tenant is None else tenant
    )
