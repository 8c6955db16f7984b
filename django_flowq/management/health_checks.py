"""The read-only health checks that `flowq doctor` runs."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from shlex import quote
from typing import Literal

from django.db.models import Q

from django_flowq import conf
from django_flowq.db import clock, database
from django_flowq.db.diagnostics import DialectCheck
from django_flowq.jobs import claim, leases, redaction
from django_flowq.limits import breakers
from django_flowq.management.console import format_cell, format_count, format_duration, format_tenants
from django_flowq.models import Schedule
from django_flowq.models.job import ExecutorType
from django_flowq.models.worker_process import Stall
from django_flowq.monitoring import stats

Level = Literal["ok", "warning", "problem"]
Issue = tuple[Level, str, str]

_MAX_SCHEDULES = 20
_MIN_DEAD_ROWS = 100_000
_MIN_UNUSED_BYTES = 100 * 2**20
_MAX_WAL_BYTES = 200 * 2**20


@dataclass(frozen=True)
class Finding:
    check: str
    level: Level
    message: str
    advice: str = ""


def run_checks(max_age: float) -> list[Finding]:
    """Run every check. `max_age` is how many seconds a due job, a late schedule or a snapshot may be old."""
    backlogs = stats.get_backlogs()
    backend = database.get_backend()
    polling_message = f"on {database.get_connection().display_name}, workers poll."
    checks = (
        ("workers", _check_workers(backlogs, max_age), "every queue with due jobs has a worker."),
        (
            "backlog",
            _check_backlog(backlogs, max_age),
            f"nothing is paused, or due for over {format_duration(max_age)}.",
        ),
        ("schedules", _check_schedules(max_age), "none is stalled or late."),
        ("breakers", _check_breakers(), "all are closed."),
        ("dead letters", _check_dead_letters(), "none is open."),
        ("snapshots", _check_snapshots(max_age), "no old snapshot blocks vacuum."),
        ("bloat", _check_bloat(), "no table wastes much space."),
        ("wake-ups", _check_wakeups(), "they arrive." if backend.has_notifications else polling_message),
        *(
            (check.name, _to_issues(check), check.success_message)
            for check in backend.diagnostics.run_dialect_checks()
        ),
    )
    findings = []
    for check, issues, ok_message in checks:
        findings += [Finding(check, *issue) for issue in issues] or [Finding(check, "ok", ok_message)]
    return findings


def _check_workers(backlogs: list[stats.Backlog], max_age: float) -> Iterator[Issue]:
    processes, partitions = leases.get_active_leases(), claim.get_active_partitions(ExecutorType.values)
    local = {partition.queue_name for partition in partitions if partition.runner != ExecutorType.REMOTE}
    remote = {partition.queue_name for partition in partitions if partition.runner == ExecutorType.REMOTE}
    if not processes:
        yield (
            "warning",
            "no worker is running, so no job runs, no schedule fires and nothing is recovered.",
            "Start one: manage.py flowq worker",
        )
    for process in processes:
        if process.stall:
            yield (
                "problem",
                f"{process.name} cannot {Stall(process.stall).label}.",
                "Its log names the cause.",
            )
    for backlog in backlogs:
        name, due_count = backlog.queue_name, backlog.due + backlog.limited
        if name in remote - local:
            if not backlog.running and (backlog.oldest_due_seconds or 0) > max_age:
                yield (
                    "problem",
                    f"no remote worker is leasing from {name}, "
                    f"which has {format_count(due_count, 'due job')}.",
                    "Start one, and check that its key is a worker key for these jobs' tenant.",
                )
        elif due_count and not any(process.serves_queue(name) for process in processes):
            yield (
                "problem",
                f"no worker serves {name}, which has {format_count(due_count, 'due job')}.",
                f"Start one: manage.py flowq worker --queues {quote(name)}",
            )
    if expired_names := [owner.name for owner in leases.get_expired_owners()]:
        yield (
            "warning",
            f"stopped renewing their leases: {', '.join(expired_names)}.",
            "A live worker recovers their jobs. If this recurs, look for killed or frozen processes.",
        )


def _check_backlog(backlogs: list[stats.Backlog], max_age: float) -> Iterator[Issue]:
    for backlog in backlogs:
        name, resume = backlog.queue_name, f"manage.py flowq resume {quote(backlog.queue_name)}"
        paused_jobs = f"holding {format_count(backlog.on_pause, 'job')}"
        if backlog.paused:
            yield "warning", f"{name} is paused, {paused_jobs}.", f"Lift it: {resume}"
        elif tenants := backlog.paused_tenants:
            message = f"{name} is paused for {format_tenants(tenants)}, {paused_jobs}."
            yield "warning", message, f"Lift it: {resume} --tenant {quote(tenants[0])}"
        if (backlog.oldest_due_seconds or 0) > max_age:
            yield (
                "warning",
                f"a job in {name} has been due for {format_duration(backlog.oldest_due_seconds)}.",
                "Add workers or --concurrency, or see what fills them: manage.py flowq status",
            )


def _check_schedules(max_age: float) -> Iterator[Issue]:
    is_late = Q(next_run_at__lt=clock.now() - timedelta(seconds=max_age))
    late_or_stalled = (
        database.get_queryset(Schedule).filter(is_late | ~Q(error=""), paused=False).order_by("next_run_at")
    )
    for schedule in redaction.redact_rows(late_or_stalled[:_MAX_SCHEDULES]):
        if schedule.error:
            yield "problem", f"{schedule.name} cannot fire: {schedule.error}", "Fix that, or pause it."
        else:
            message = f"{schedule.name} should have fired at {format_cell(schedule.next_run_at)}."
            yield "problem", message, "Any worker fires schedules. See that one runs, and read its log."


def _check_breakers() -> Iterator[Issue]:
    for breaker in breakers.tripped():
        yield (
            "warning",
            f"{breaker.name} has held its jobs since {format_cell(breaker.opened_at)}.",
            "It closes by itself once a trial job succeeds. Look at the service that they call.",
        )


def _check_dead_letters() -> Iterator[Issue]:
    if count := sum(stats.count_open_dead_letters().values()):
        yield (
            "warning",
            f"{format_count(count, 'job')} failed permanently.",
            "See why: manage.py flowq dlq summary",
        )


def _check_snapshots(max_age: float) -> Iterator[Issue]:
    diagnostics = database.get_backend().diagnostics
    if diagnostics.is_activity_hidden():
        yield (
            "warning",
            "not checked, because this role may not read pg_stat_activity.",
            "Grant it SELECT on that view and EXECUTE on pg_stat_get_activity.",
        )
        return
    for snapshot in diagnostics.get_old_snapshots(max_age):
        age = format_duration(snapshot.age_seconds) or format_count(snapshot.age_transactions, "transaction")
        yield (
            "problem",
            f"{snapshot.owner} has held a snapshot for {age}, so dead rows pile up and claims slow down.",
            f"Let it finish, or end it: {snapshot.remedy}",
        )
    if (size := diagnostics.get_log_size()) > _MAX_WAL_BYTES:
        yield (
            "warning",
            f"the write-ahead log has grown to {_format_megabytes(size)}, "
            "as it does while a reader stays open.",
            "End that reader, then run: PRAGMA wal_checkpoint(TRUNCATE)",
        )


def _check_bloat() -> Iterator[Issue]:
    for table in database.get_backend().diagnostics.get_table_statistics():
        if not table.has_autovacuum:
            yield "problem", f"autovacuum is off for {table.name}.", "Turn it on: every job leaves dead rows."
        if table.dead_rows > max(_MIN_DEAD_ROWS, table.live_rows / 4):
            yield (
                "warning",
                f"{table.name} has {table.dead_rows:,} dead rows beside {table.live_rows:,} live ones.",
                f"Run: VACUUM (ANALYZE) {table.name}. If it recurs, make autovacuum start sooner.",
            )
        elif table.unused_bytes > max(_MIN_UNUSED_BYTES, table.total_bytes * 0.75):
            yield (
                "warning",
                f"{table.name} takes {_format_megabytes(table.total_bytes)}, and most of that is empty.",
                f"New rows will reuse it. To shrink it, stop the workers and run: {table.shrink_sql}",
            )


def _check_wakeups() -> Iterator[Issue]:
    if cause := database.get_backend().diagnostics.probe_notifications():
        yield (
            "warning",
            f"they do not arrive, because {cause}.",
            "Jobs still run, "
            f"up to POLL_INTERVAL ({format_duration(conf.get_settings().poll_interval)}) late. "
            "Connect the workers straight to PostgreSQL, or lower that setting.",
        )


def _to_issues(check: DialectCheck) -> Iterator[Issue]:
    for message, advice in check.warnings:
        yield "warning", message, advice


def _format_megabytes(size: int) -> str:
    return f"{size / 2**20:,.0f} MB"
