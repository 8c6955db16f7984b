"""`flowq schedules`: list, pause, resume and run schedules."""

from typing import Any

from django.db.models import QuerySet

from django_flowq.db import database
from django_flowq.exceptions import InvalidOption
from django_flowq.jobs import redaction
from django_flowq.management import arguments
from django_flowq.management.console import Console, ExitCode, format_cell, get_attributes, read_redacted_rows
from django_flowq.management.parser import CommandGroup, Options
from django_flowq.models import Schedule

_FIELDS = ("id", "name", "tenant", "task_name", "cron", "every", "timezone", "description", "paused")


def register(commands: CommandGroup) -> None:
    parser = commands.add_command("schedules", run_schedules)
    verbs = ["list", "pause", "resume", "run"]
    parser.add_argument(
        "verb", nargs="?", default="list", choices=verbs, type=lambda text: text.strip().lower()
    )
    parser.add_argument("name", nargs="?", metavar="NAME", help="A schedule's name or id.")
    parser.add_argument("--tenant", help="Only this tenant's.")


def run_schedules(console: Console, options: Options) -> None:
    """List the schedules, or pause, resume or run one."""
    rows = database.get_queryset(Schedule).order_by("tenant", "name")
    if (tenant := arguments.parse_tenant(options["tenant"])) is not None:
        rows = rows.filter(tenant=tenant)
    verb, name = options["verb"], options["name"]
    if verb == "list":
        _print_schedules(console, rows if name is None else rows.filter(id=_resolve_schedule(rows, name).id))
        return
    if name is None:
        raise InvalidOption("NAME", f"say which schedule to {verb}.")
    schedule = _resolve_schedule(rows, name)
    if verb == "run":
        job = schedule.run_now()
        console.print_json({"id": job.id})
        console.print_line(str(job.id))
        return
    schedule.pause() if verb == "pause" else schedule.resume()
    console.print_json(_serialize_schedule(redaction.redact_row(schedule)))
    console.print_line(
        f"Paused {schedule.name}."
        if schedule.paused
        else f"Resumed {schedule.name}. Its next run is at {format_cell(schedule.next_run_at)}."
    )


def _print_schedules(console: Console, rows: QuerySet[Schedule]) -> None:
    console.print_json(map(_serialize_schedule, read_redacted_rows(rows)))
    redacted_schedules = redaction.redact_rows(rows.defer("payload", "options", "declaration"))
    console.print_table(
        ["schedule", "tenant", "task", "next", "last", "when"],
        (
            [
                schedule.name,
                schedule.tenant,
                schedule.task_name,
                "paused" if schedule.paused else "stalled" if schedule.error else schedule.next_run_at,
                schedule.last_enqueued_at,
                schedule.description,
            ]
            for schedule in redacted_schedules
        ),
        empty="No schedules. Those declared in code appear once a worker has started.",
    )
    for schedule in redacted_schedules:
        if schedule.error:
            console.print_line(f"{schedule.name}: {format_cell(schedule.error)}", "ERROR")


def _serialize_schedule(schedule: Schedule) -> dict[str, Any]:
    return {
        **get_attributes(schedule, *_FIELDS, "is_declared", "last_enqueued_at", "error"),
        "next_run_at": None if schedule.paused else schedule.next_run_at,
        "payload": schedule.payload,
    }


def _resolve_schedule(rows: QuerySet[Schedule], text: str) -> Schedule:
    if (key := arguments.parse_uuid(text)) and (by_id := rows.filter(id=key).first()):
        return by_id
    name = arguments.resolve_name("schedule", text, set(rows.values_list("name", flat=True)))
    first, *others = rows.filter(name=name)[:2]
    if others:
        raise ExitCode.BAD_INPUT.error(
            f"Several tenants have a schedule {name!r}. Add --tenant, or give its id."
        )
    return first
