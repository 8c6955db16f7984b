"""`flowq status`, `flowq pause` and `flowq resume`."""

from typing import Any

from django_flowq import validators
from django_flowq.limits.pause import pause_queue, resume_queue
from django_flowq.management import arguments
from django_flowq.management.console import (
    Console,
    ExitCode,
    format_cell,
    format_duration,
    format_tenants,
    get_attributes,
)
from django_flowq.management.parser import CommandGroup, Options
from django_flowq.monitoring import stats


def register(commands: CommandGroup) -> None:
    commands.add_command("status", run_status).add_argument("--tenant", help="Count only this tenant's jobs.")
    for name, handler in (("pause", run_pause), ("resume", run_resume)):
        parser = commands.add_command(name, handler)
        parser.add_argument("queue", metavar="QUEUE")
        parser.add_argument("--tenant", help="Only this tenant's jobs.")
        if handler is run_pause:
            parser.add_argument("--new", action="store_true", help="The queue has not been used yet.")


def run_status(console: Console, options: Options) -> None:
    """Show each queue's backlog, and the live workers."""
    tenant = arguments.parse_tenant(options["tenant"])
    backlogs, workers = stats.get_backlogs(tenant), stats.get_live_workers()
    dead_letter_counts = stats.count_open_dead_letters(tenant)
    queues = [
        {
            **vars(backlog),
            "held": backlog.held,
            "dead_letters": dead_letter_counts.get(backlog.queue_name, 0),
            "workers": sum(worker.process.serves_queue(backlog.queue_name) for worker in workers),
        }
        for backlog in backlogs
    ]
    console.print_json({"queues": queues, "workers": [_serialize_worker(worker) for worker in workers]})
    console.print_table(
        ["queue", "due", "oldest", "running", "scheduled", "held", "dead", "workers", "paused"],
        map(_build_queue_row, queues),
        empty="No queue has had a job yet.",
    )
    if any(backlog.estimated for backlog in backlogs):
        console.print_line("~ is an estimate.")
    console.print_line()
    console.print_table(
        ["worker", "queues", "threads", "started", "running"],
        map(_build_worker_row, workers),
        empty="No worker is running. Start one with: manage.py flowq worker",
    )


def _build_queue_row(queue: dict[str, Any]) -> list[Any]:
    def format_job_count(name: str, *states: str) -> str:
        return ("~" if {name, *states}.intersection(queue["estimated"]) else "") + format_cell(queue[name])

    tenants = queue["paused_tenants"]
    return [
        queue["queue_name"],
        format_job_count("due"),
        format_duration(queue["oldest_due_seconds"]),
        format_job_count("running"),
        format_job_count("scheduled"),
        format_job_count("held", "limited", "on_pause"),
        queue["dead_letters"],
        queue["workers"],
        f"for {format_tenants(tenants)}" if tenants and not queue["paused"] else queue["paused"],
    ]


def _serialize_worker(worker: stats.LiveWorker) -> dict[str, Any]:
    fields = ("name", "queues", "exclude_queues", "concurrency", "async_concurrency", "started_at")
    return get_attributes(worker.process, *fields) | {"running": worker.activities}


def _build_worker_row(worker: stats.LiveWorker) -> list[Any]:
    process = worker.process
    queues = ", ".join(process.queues) or "all"
    if process.exclude_queues:
        queues += f" but {', '.join(process.exclude_queues)}"
    running = ", ".join(f"{activity.task_name} ({activity.count:,})" for activity in worker.activities)
    return [process.name, queues, process.concurrency, process.started_at, running]


def run_pause(console: Console, options: Options) -> None:
    """Start no more of a queue's jobs. Running ones finish."""
    tenant = arguments.parse_tenant(options["tenant"])
    if options["new"]:
        name = validators.validate_name("QUEUE", arguments.resolve_queue_or_new(options["queue"]))
    else:
        name = arguments.resolve_queue(options["queue"], "To pause it all the same, add --new.")
    changed = pause_queue(name, tenant)
    console.print_json({"queue_name": name, "tenant": tenant, "paused": True, "changed": changed})
    console.print_line(
        f"Paused {_format_pause_target(name, tenant)}."
        if changed
        else f"{_format_pause_target(name, tenant)} was paused already."
    )


def run_resume(console: Console, options: Options) -> None:
    """Resume a paused queue."""
    name, tenant = arguments.resolve_queue(options["queue"]), arguments.parse_tenant(options["tenant"])
    changed = resume_queue(name, tenant)
    backlog = next(
        (candidate for candidate in stats.get_backlogs(tenant) if candidate.queue_name == name), None
    )
    is_paused = bool(backlog and backlog.paused)
    console.print_json({"queue_name": name, "tenant": tenant, "paused": is_paused, "changed": changed})
    if is_paused:
        raise ExitCode.FAILURE.error(f"{name} is paused for everyone. Resume it without --tenant.")
    console.print_line(
        f"Resumed {_format_pause_target(name, tenant)}."
        if changed
        else f"{_format_pause_target(name, tenant)} was not paused."
    )
    if backlog and (tenants := backlog.paused_tenants):
        console.print_line(f"It stays paused for {format_tenants(tenants)}.", "WARNING")


def _format_pause_target(name: str, tenant: str | None) -> str:
    return name if tenant is None else f"{name} for {format_tenants([tenant])}"
