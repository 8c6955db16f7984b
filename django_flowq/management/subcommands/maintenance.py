"""`flowq prune`: delete finished jobs and workflows on demand."""

from django_flowq import conf
from django_flowq.jobs import retention
from django_flowq.management import time_parser
from django_flowq.management.console import Console, ExitCode, format_count, format_duration
from django_flowq.management.parser import CommandGroup, Options, add_yes_option


def register(commands: CommandGroup) -> None:
    parser = commands.add_command("prune", run_prune)
    parser.add_argument("--older-than", metavar="DURATION", help="Such as 7d. The default is RETENTION.")
    add_yes_option(parser)


def run_prune(console: Console, options: Options) -> None:
    """Delete old finished jobs and workflows now. Workers also do this by themselves."""
    seconds = configured = conf.get_settings().retention
    if options["older_than"] is not None:
        seconds = time_parser.parse_duration("--older-than", options["older_than"], bare_seconds=False)
    if seconds is None:
        raise ExitCode.BAD_INPUT.error(
            "FLOWQ['RETENTION'] is None, which keeps everything. Give --older-than."
        )
    if configured is None or seconds < configured:
        action = f"delete work that finished over {format_duration(seconds)} ago, which RETENTION would keep"
        console.confirm(action, options["yes"])
    deleted_count = console.track_progress("Deleted", retention.prune_finished(seconds))
    console.print_json({"deleted": deleted_count})
    console.print_line(
        f"Deleted {format_count(deleted_count, 'job')} that finished over {format_duration(seconds)} ago."
    )
