"""Declares a schedule for each entry of Celery's `beat_schedule`.

The schedule's job publishes the entry's message through Celery, so routes, options and signals apply.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

from celery import schedules
from celery.beat import BeatLazyFunc

from django_flowq.exceptions import InvalidOption
from django_flowq.integrations.celery import followups, get_app, periodic_tasks
from django_flowq.integrations.celery.outbox import Outbox
from django_flowq.schedules import declared
from django_flowq.tasks import registry

CLEANUP_TASK = "celery.backend_cleanup"


def get_entries() -> dict[str, Mapping[str, Any]]:
    """Return `beat_schedule`, with the daily cleanup that beat adds for a backend that needs it."""
    app, entries = get_app(), {}
    if app.conf.result_backend and not app.backend.supports_autoexpire:
        entries[CLEANUP_TASK] = {"task": CLEANUP_TASK, "schedule": schedules.crontab("0", "4")}
    return entries | dict(app.conf.beat_schedule)


def declare_schedules() -> dict[str, Exception]:
    """Register a task with a schedule for each entry. Return the errors by entry name."""
    errors: dict[str, Exception] = {}
    for name, entry in get_entries().items():
        task_name = f"beat.{name}"
        try:
            options = {"queue_name": _get_queue_name(entry), **_convert_schedule(entry)}
            task = followups.define_followup(task_name, **options)(partial(_publish_entry, name))
            declared.build_declared_schedule(task)
        except (KeyError, TypeError, ValueError) as error:
            registry.tasks.pop(followups.NAME_PREFIX + task_name, None)
            errors[name] = error
    return errors


def publish_scheduled_task(task_name: str, args: Any, kwargs: Any, options: Mapping[str, Any]) -> None:
    """Publish a message as Celery's beat does."""
    app = get_app()
    args = [_evaluate_argument(value) for value in args or ()]
    kwargs = {name: _evaluate_argument(value) for name, value in (kwargs or {}).items()}
    options = {**options, "headers": {**(options.get("headers") or {}), "celery_beat_task": True}}
    publish = (
        app.tasks[task_name].apply_async if task_name in app.tasks else partial(app.send_task, task_name)
    )
    publish(args, kwargs, **options)


def _evaluate_argument(value: Any) -> Any:
    return value() if isinstance(value, BeatLazyFunc) else value


def _publish_entry(name: str, outbox: Outbox) -> None:
    if not periodic_tasks.is_disabled(name):
        entry = get_entries()[name]
        publish_scheduled_task(
            entry["task"], entry.get("args"), entry.get("kwargs"), entry.get("options", {})
        )


def _get_queue_name(entry: Mapping[str, Any]) -> str:
    """Return the queue of the entry's message, which some worker must serve anyway."""
    app = get_app()
    task = app.tasks.get(entry["task"])
    options = {"queue": getattr(task, "queue", None), **entry.get("options", {})}
    route = app.amqp.router.route(options, entry["task"], entry.get("args", ()), entry.get("kwargs"), task)
    return str(route["queue"].name if route.get("queue") else app.conf.task_default_queue)


def _convert_schedule(entry: Mapping[str, Any]) -> dict[str, Any]:
    app = get_app()
    schedule = schedules.maybe_schedule(entry["schedule"], entry.get("relative", False), app=app)
    if type(schedule) is schedules.crontab:
        zone = getattr(schedule.nowfun(), "tzinfo", None) if schedule.nowfun else app.timezone
        return {"cron": _format_crontab(schedule), "timezone": str(zone or app.timezone)}
    if type(schedule) is not schedules.schedule:
        raise InvalidOption("schedule", f"expected a crontab or an interval, got {schedule!r}.")
    if schedule.relative:
        raise InvalidOption("relative", "an interval cannot be rounded to the clock. Use a crontab.")
    return {"every": schedule.run_every}


def _format_crontab(crontab: Any) -> str:
    minute, hour, day, month, weekday = (
        _format_field(values, minimum, maximum)
        for values, minimum, maximum in (
            (crontab.minute, 0, 59),
            (crontab.hour, 0, 23),
            (crontab.day_of_month, 1, 31),
            (crontab.month_of_year, 1, 12),
            (crontab.day_of_week, 0, 6),
        )
    )
    # Celery requires both the day of the month and the day of the week to match, and cron either.
    return f"{minute} {hour} {day} {month} {'&' if '*' not in (day, weekday) else ''}{weekday}"


def _format_field(values: set[int], minimum: int, maximum: int) -> str:
    if len(values) == maximum - minimum + 1:
        return "*"
    starts = sorted(value for value in values if value - 1 not in values)
    ends = sorted(value for value in values if value + 1 not in values)
    return ",".join(
        str(start) if start == end else f"{start}-{end}" for start, end in zip(starts, ends, strict=True)
    )
