"""`flowq show` and `flowq cancel`, which act on jobs and workflows."""

from textwrap import indent
from typing import Any
from uuid import UUID

from django.db.models import QuerySet

from django_flowq.db import database, querysets
from django_flowq.exceptions import InvalidOption
from django_flowq.jobs import redaction
from django_flowq.jobs.cancel import cancel_jobs_by_id
from django_flowq.management import arguments
from django_flowq.management.console import (
    Console,
    ExitCode,
    format_cell,
    format_count,
    format_duration,
    get_attributes,
    read_redacted_rows,
    truncate,
)
from django_flowq.management.parser import CommandGroup, Options, add_yes_option
from django_flowq.models import Attempt, DeadLetter, Job, Workflow
from django_flowq.validators import to_utc
from django_flowq.workflows import actions

_MAX_VALUE_LENGTH = 2_000
_MAX_ATTEMPTS = 20
_ATTEMPT_FIELDS = (
    "number",
    "outcome",
    "category",
    "worker",
    "started_at",
    "finished_at",
    "error",
    "traceback",
)

_CANCEL_BATCH_SIZE = 5_000


def register(commands: CommandGroup) -> None:
    commands.add_command("show", run_show).add_argument(
        "id", metavar="ID", help="A job, a workflow or a dead letter."
    )

    parser = commands.add_command("cancel", run_cancel)
    parser.add_argument("ids", nargs="*", metavar="ID", help="Jobs or workflows. - reads standard input.")
    arguments.add_filters(parser)
    parser.add_argument("--reason", default="Cancelled from the command line.")
    add_yes_option(parser)


def run_show(console: Console, options: Options) -> None:
    """Show a job with its attempts, or a workflow with its steps."""
    if len(keys := arguments.parse_ids([options["id"]])) != 1:
        raise InvalidOption("ID", "expected one id.")
    if not isinstance(key := keys[0], UUID):
        if not (job := database.get_queryset(Job).filter(dead_letter__id=key).first()):
            raise ExitCode.NOT_FOUND.error(f"There is no dead letter {key}.")
        show_job(console, job)
    elif job := database.get_queryset(Job).filter(id=key).first():
        show_job(console, job)
    elif workflow := database.get_queryset(Workflow).filter(id=key).first():
        _show_workflow(console, redaction.redact_row(workflow))
    else:
        raise ExitCode.NOT_FOUND.error(f"There is no job or workflow {key}. Retention may have removed it.")


def show_job(console: Console, job: Job) -> None:
    dead_letter = database.get_queryset(DeadLetter).filter(job=job).first()
    attempts = database.get_queryset(Attempt).filter(job=job).order_by("number")
    job = redaction.redact_row(job)
    fields = {
        **get_attributes(
            job, "id", "task_name", "status", "waiting_reason", "queue_name", "tenant", "priority"
        ),
        **get_attributes(
            job, "failures", "max_attempts", "created_at", "run_after", "started_at", "finished_at"
        ),
        "idempotency_key": job.idempotency_key,
        "schedule_id": job.schedule_id,
        "workflow_id": database.get_queryset(Job).values_list("step__workflow_id", flat=True).get(id=job.id),
        **get_attributes(job, "payload", "progress", "metadata", "result", "error"),
    }
    console.print_json(
        {
            **fields,
            "dead_letter": dead_letter
            and get_attributes(dead_letter, "id", "reason", "replayed_at", "replay_job_id"),
            "attempts": (
                get_attributes(attempt, *_ATTEMPT_FIELDS) for attempt in read_redacted_rows(attempts)
            ),
        }
    )
    if dead_letter:
        fields |= {
            "dead_letter": f"{dead_letter.id} ({dead_letter.reason})",
            "replayed_as": dead_letter.replay_job_id,
        }
    console.print_fields(_truncate_values(fields))
    if latest := redaction.redact_rows(attempts.reverse()[:_MAX_ATTEMPTS]):
        console.print_line()
        console.print_table(
            ["run", "outcome", "started", "took", "worker", "error"],
            map(_build_attempt_row, reversed(latest)),
        )
    if last_with_traceback := attempts.filter(traceback__gt="").last():
        console.print_heading(f"Run {last_with_traceback.number}")
        console.print_line(indent((redaction.redact_row(last_with_traceback).traceback or "").rstrip(), "  "))


def _build_attempt_row(attempt: Attempt) -> list[Any]:
    elapsed = format_duration((to_utc(attempt.finished_at) - to_utc(attempt.started_at)).total_seconds())
    return [attempt.number, attempt.outcome, attempt.started_at, elapsed, attempt.worker, attempt.error]


def _show_workflow(console: Console, workflow: Workflow) -> None:
    fields = get_attributes(workflow, "id", "name", "status", "tenant", "created_at", "finished_at", "error")
    steps = [
        get_attributes(step, "name", "status", "job_id", "child_id", "error")
        for step in redaction.redact_rows(
            workflow.steps.using(database.get_alias()).defer("spec", "result", "message")
        )
    ]
    console.print_json({**fields, "steps": steps})
    console.print_fields(_truncate_values(fields))
    console.print_line()
    console.print_table(
        ["step", "status", "job or child", "error"],
        ([step["name"], step["status"], step["child_id"] or step["job_id"], step["error"]] for step in steps),
    )


def _truncate_values(fields: dict[str, Any]) -> dict[str, Any]:
    return {
        name: truncate(format_cell(value), _MAX_VALUE_LENGTH)
        for name, value in fields.items()
        if value not in (None, "")
    }


def run_cancel(console: Console, options: Options) -> None:
    """Cancel jobs or workflows by id, or the unfinished jobs that match a filter."""
    has_filter = any(options[name] is not None for name in arguments.FILTERS)
    if has_filter == bool(options["ids"]):
        raise ExitCode.BAD_INPUT.error("Give either ids, or a filter such as --queue or --task.")
    jobs: QuerySet[Job] = database.get_queryset(Job).filter(finished_at=None)
    workflows, requested_ids = database.get_queryset(Workflow).none(), []
    if has_filter:
        jobs = arguments.apply_filters(jobs, options)
        # Exclude jobs that are enqueued while the confirmation prompt is open.
        jobs = jobs.filter(
            id__lte=database.get_queryset(Job).order_by("id").values_list("id", flat=True).last()
            or UUID(int=0)
        )
    else:
        requested_ids = _require_existing_ids(arguments.parse_ids(options["ids"]))
        jobs, workflows = (
            jobs.filter(querysets.InArray("id", requested_ids)),
            database.get_queryset(Workflow).filter(querysets.InArray("id", requested_ids)),
        )
    if total := jobs.count():
        console.confirm(f"cancel {format_count(total, 'job')}", options["yes"] or not has_filter)
    batch_counts = (
        cancel_jobs_by_id(page, options["reason"])
        for page in querysets.iterate_id_pages(jobs, _CANCEL_BATCH_SIZE)
    )
    counts = {
        "jobs": console.track_progress("Cancelled", batch_counts, total),
        "workflows": actions.cancel_workflows(workflows, options["reason"]),
    }
    console.print_json(counts)
    workflow_suffix = f" and {format_count(counts['workflows'], 'workflow')}" if counts["workflows"] else ""
    console.print_line(f"Cancelled {format_count(counts['jobs'], 'job')}{workflow_suffix}.")
    if (finished_count := len(requested_ids) - sum(counts.values())) > 0:
        raise ExitCode.FAILURE.error(f"{finished_count:,} of {len(requested_ids):,} had finished already.")


def _require_existing_ids(requested_ids: list[UUID | int]) -> list[UUID | int]:
    for row_id in requested_ids:
        if not isinstance(row_id, UUID):
            raise InvalidOption("ID", f"{row_id} is not the UUID of a job or workflow.")
    existing_ids = {
        row_id
        for rows in (database.get_queryset(Job), database.get_queryset(Workflow))
        for row_id in rows.filter(querysets.InArray("id", requested_ids)).values_list("id", flat=True)
    }
    for row_id in requested_ids:
        if row_id not in existing_ids:
            raise ExitCode.NOT_FOUND.error(f"There is no job or workflow {row_id}. Nothing was cancelled.")
    return requested_ids
