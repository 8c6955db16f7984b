"""`flowq dlq`: list, summarize, replay and purge dead letters."""

from argparse import ArgumentParser
from uuid import UUID

from django.db.models import Count, Max, QuerySet

from django_flowq import validators
from django_flowq.db import database, querysets
from django_flowq.exceptions import InvalidOption
from django_flowq.jobs.replay import (
    merge_corrections,
    purge_dead_letters,
    replay_dead_letter,
    replay_dead_letters,
)
from django_flowq.management import arguments, payloads
from django_flowq.management.console import (
    Console,
    ExitCode,
    format_cell,
    format_count,
    get_attributes,
    read_redacted_rows,
    truncate,
)
from django_flowq.management.parser import CommandGroup, Options, add_yes_option
from django_flowq.models import DeadLetter, Job
from django_flowq.monitoring import dead_letter_summary

_FILTERS = (*arguments.FILTERS, "reason", "pattern")
_LIST_FIELDS = ("id", "job_id", "created_at", "queue_name", "task_name", "tenant", "reason", "error_type")
_BAR_WIDTH = 40
_MAX_SUMMARY_ROWS = 15
_ONE_ID_MESSAGE = "it corrects one dead letter, so give one id."


def register(commands: CommandGroup) -> None:
    dlq = commands.add_group("dlq", "List, analyse, replay and purge dead letters.")
    for name, handler in {
        "list": run_list,
        "summary": run_summary,
        "replay": run_replay,
        "purge": run_purge,
    }.items():
        parser = dlq.add_command(name, handler)
        _add_filters(parser)
        if handler is run_list:
            parser.add_argument("--limit", type=int, default=50, metavar="N", help="At most this many (50).")
        if handler in (run_replay, run_purge):
            parser.add_argument("ids", nargs="*", metavar="ID", help="Dead letter or job ids. - reads stdin.")
            parser.add_argument("--all", action="store_true", help="Every one, with no filter.")
            add_yes_option(parser)
        if handler is run_replay:
            parser.add_argument("--payload", metavar="JSON", help="Corrections to one job's arguments.")
            parser.add_argument(
                "--checkpoints",
                metavar="keep|discard",
                help="For one job. --payload requires it if the job has checkpoints.",
            )
        else:
            parser.add_argument("--include-replayed", action="store_true", help="Replayed ones too.")


def _add_filters(parser: ArgumentParser) -> None:
    arguments.add_filters(parser)
    parser.add_argument("--reason", help=f"One of: {', '.join(DeadLetter.Reason.values)}.")
    parser.add_argument("--pattern", type=int, metavar="ID", help="A pattern from dlq summary.")


def run_list(console: Console, options: Options) -> None:
    """List dead letters, newest first."""
    limit = validators.validate_integer("--limit", options["limit"], 1, 100_000)
    matching = _filter_dead_letters(options).order_by("-id")
    dead_letters = read_redacted_rows(matching, limit)
    console.print_json(
        get_attributes(dead_letter, *_LIST_FIELDS, "message", "pattern", "replayed_at")
        for dead_letter in dead_letters
    )
    console.print_table(
        ["id", "failed", "queue", "task", "reason", "error"],
        (
            [
                str(dead_letter.id),
                dead_letter.created_at,
                dead_letter.queue_name,
                dead_letter.task_name,
                f"{dead_letter.reason} (replayed)" if dead_letter.replayed_at else dead_letter.reason,
                _format_error(dead_letter.error_type, dead_letter.message),
            ]
            for dead_letter in dead_letters
        ),
        empty="No dead letters.",
    )
    if matching[limit:].exists():
        console.print_line("There are more. Raise --limit, or see: manage.py flowq dlq summary")


def run_summary(console: Console, options: Options) -> None:
    """Count dead letters by queue, task and hour, and show the most frequent errors."""
    summary = dead_letter_summary.summarize_dead_letters(_filter_dead_letters(options))
    console.print_json(summary)
    console.print_line(format_count(summary.total, "dead letter"))
    if not summary.total:
        return
    for name, counts in (("queue", summary.by_queue), ("task", summary.by_task)):
        console.print_line()
        console.print_table([name, "count"], list(counts.items())[:_MAX_SUMMARY_ROWS])
        if len(counts) > _MAX_SUMMARY_ROWS:
            console.print_line(f"and {len(counts) - _MAX_SUMMARY_ROWS:,} more")
    hours = summary.hourly[-_MAX_SUMMARY_ROWS:]
    peak = max((hour.count for hour in hours), default=1)
    console.print_line()
    console.print_table(
        ["hour", "count", ""],
        ([hour.start, hour.count, "#" * max(1, _BAR_WIDTH * hour.count // peak)] for hour in hours),
    )
    for pattern in summary.patterns:
        error = truncate(format_cell(_format_error(pattern.error_type, pattern.message)), 200)
        console.print_heading(f"{pattern.count:,} x {error}")
        console.print_fields(
            {
                "raised in": pattern.location,
                "seen": f"{format_cell(pattern.first_seen)} to {format_cell(pattern.last_seen)}",
                "samples": ", ".join(str(sample.id) for sample in pattern.samples),
                "pattern": str(pattern.id),
            }
        )
    console.print_line(
        "\nSee a sample with: flowq show ID. Replay a pattern with: flowq dlq replay --pattern ID"
    )


def run_replay(console: Console, options: Options) -> None:
    """Enqueue a new job for each dead letter."""
    correction = next((f"--{name}" for name in ("payload", "checkpoints") if options[name] is not None), None)
    if correction and not options["ids"]:
        raise InvalidOption(correction, _ONE_ID_MESSAGE)
    dead_letters, total = _select_dead_letters(console, options, "replay")
    unreplayed = dead_letters.filter(replayed_at=None)
    unreplayed_count = unreplayed.count()
    new_jobs: dict[int, UUID | None] = {}
    if correction:
        if total != 1:
            raise InvalidOption(correction, _ONE_ID_MESSAGE)
        new_jobs = _replay_corrected(dead_letters.get(), options)
    elif options["ids"]:
        new_jobs = {key: job_id for page in replay_dead_letters(dead_letters) for key, job_id in page.items()}
    else:
        console.track_progress("Replayed", map(len, replay_dead_letters(dead_letters)), total)
    # Not the sum of the pages: retrying a workflow also marks its dead letters on later pages as replayed.
    changed_count = unreplayed_count - unreplayed.count()
    console.print_json(
        {"replayed": changed_count, "skipped": total - changed_count}
        | ({"jobs": new_jobs} if options["ids"] else {})
    )
    for key, job_id in new_jobs.items():
        console.print_line(
            f"{key} is now job {job_id}" if job_id else f"{key} will run when its workflow reaches it"
        )
    console.print_line(f"Replayed {format_count(changed_count, 'dead letter')}.")
    if changed_count < total:
        raise ExitCode.FAILURE.error(
            f"{total - changed_count:,} had been replayed already, "
            "or belong to workflows that cannot be retried now."
        )


def _replay_corrected(dead_letter: DeadLetter, options: Options) -> dict[int, UUID | None]:
    payload = None
    if options["payload"] is not None:
        changes = [change for _, change in payloads.parse_json_payloads("--payload", options["payload"])]
        if len(changes) != 1 or not isinstance(changes[0], dict):
            raise InvalidOption("--payload", "expected one JSON object.")
        payload = merge_corrections(database.get_queryset(Job).get(id=dead_letter.job_id), changes[0])
    try:
        job = replay_dead_letter(dead_letter, payload, options["checkpoints"])
    except InvalidOption as error:
        if error.option != "checkpoints":
            raise
        raise InvalidOption("--checkpoints", error.problem) from None
    return {dead_letter.id: job.id if job else None}


def run_purge(console: Console, options: Options) -> None:
    """Delete dead letters. Their jobs can then never be replayed."""
    dead_letters, total = _select_dead_letters(console, options, "purge")
    changed_count = console.track_progress("Purged", purge_dead_letters(dead_letters), total)
    console.print_json({"purged": changed_count})
    console.print_line(f"Purged {format_count(changed_count, 'dead letter')}.")


def _select_dead_letters(console: Console, options: Options, verb: str) -> tuple[QuerySet[DeadLetter], int]:
    """Return the dead letters that the ids or filters select, and their count.

    A filter requires confirmation.
    """
    has_filter = options["all"] or any(options[name] is not None for name in _FILTERS)
    if has_filter == bool(options["ids"]):
        raise ExitCode.BAD_INPUT.error("Give either ids, or a filter such as --task or --pattern, or --all.")
    if not has_filter:
        keys = _resolve_dead_letter_ids(arguments.parse_ids(options["ids"]))
        return database.get_queryset(DeadLetter).filter(querysets.InArray("id", keys)), len(keys)
    dead_letters = _filter_dead_letters(options)
    total, last_id = dead_letters.aggregate(total=Count("*"), last=Max("id")).values()
    if total:
        console.confirm(f"{verb} {format_count(total, 'dead letter')}", options["yes"])
    # Exclude dead letters that are created while the confirmation prompt is open.
    return dead_letters.filter(id__lte=last_id or 0), total


def _resolve_dead_letter_ids(keys: list[UUID | int]) -> set[int]:
    ids_by_key: dict[UUID | int, int] = {}
    for column, kind in (("id", int), ("job_id", UUID)):
        dead_letters = database.get_queryset(DeadLetter).filter(
            querysets.InArray(column, (key for key in keys if isinstance(key, kind)))
        )
        ids_by_key.update(dead_letters.values_list(column, "id"))
    for key in keys:
        if key not in ids_by_key:
            raise ExitCode.NOT_FOUND.error(f"There is no dead letter for {key}. Nothing was changed.")
    return set(ids_by_key.values())


def _filter_dead_letters(options: Options) -> QuerySet[DeadLetter]:
    dead_letters = arguments.apply_filters(database.get_queryset(DeadLetter), options)
    if options["reason"] is not None:
        reason = "_".join(options["reason"].replace("-", " ").split())
        dead_letters = dead_letters.filter(
            reason=validators.build_choice_validator(*DeadLetter.Reason.values)("--reason", reason)
        )
    if options["pattern"] is not None:
        dead_letters = dead_letters.filter(pattern=options["pattern"])
    return dead_letters if options.get("include_replayed") else dead_letters.filter(replayed_at=None)


def _format_error(error_type: str, message: str) -> str:
    return f"{error_type}: {message}" if error_type else message
