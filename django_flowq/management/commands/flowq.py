"""`manage.py flowq`: dispatches to the subcommands, and maps their errors to exit codes."""

import os
import sys
from typing import Any

from django.core.management import BaseCommand, CommandError, CommandParser
from django.core.management.base import SystemCheckError
from django.db import Error, OperationalError

from django_flowq.db import database
from django_flowq.exceptions import FlowqError, UnknownTask, WaitTimeout
from django_flowq.logs import escape_control_characters
from django_flowq.management import subcommands
from django_flowq.management.console import Console, ExitCode
from django_flowq.management.parser import CommandGroup
from django_flowq.models import Job

_EXIT_CODES_BY_ERROR = (
    (UnknownTask, ExitCode.NOT_FOUND),
    (WaitTimeout, ExitCode.TIMED_OUT),
    (ValueError, ExitCode.BAD_INPUT),
)


class Command(BaseCommand):
    help = "Inspect and operate django-flowq's jobs, queues, dead letters and schedules."

    def add_arguments(self, parser: CommandParser) -> None:
        subcommands.register(CommandGroup(parser))

    def handle(self, *args: Any, **options: Any) -> None:
        try:
            options["action"](Console(self, options.get("json", False)), options)
        finally:
            self.stdout.flush()

    def execute(self, *args: Any, **options: Any) -> None:
        """Map errors here, not in `handle`, because a system check may be the first to query the database."""
        try:
            super().execute(*args, **options)
        except BrokenPipeError:
            # The reader, such as `head`, closed the pipe. Redirect stdout, or the flush at exit raises again.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            sys.exit(ExitCode.BROKEN_PIPE)
        except SystemCheckError:
            raise
        except KeyboardInterrupt:
            raise ExitCode.INTERRUPTED.error("Interrupted.") from None
        except (CommandError, FlowqError, Error) as error:
            command_error = _convert_error(error)
            raise CommandError(
                escape_control_characters(str(command_error)), returncode=command_error.returncode
            ) from error


def _convert_error(error: Exception) -> CommandError:
    if isinstance(error, CommandError):
        return error
    if isinstance(error, FlowqError):
        return next(
            (code for error_type, code in _EXIT_CODES_BY_ERROR if isinstance(error, error_type)),
            ExitCode.FAILURE,
        ).error(str(error))
    if _are_tables_missing():
        return ExitCode.NO_DATABASE.error("django_flowq's tables do not exist yet. Run: manage.py migrate")
    outcome = "did not answer" if isinstance(error, OperationalError) else "refused"
    return ExitCode.NO_DATABASE.error(f"The database {database.get_alias()!r} {outcome}: {error}")


def _are_tables_missing() -> bool:
    connection = database.get_connection()
    try:
        return (
            bool(connection.connection) and Job._meta.db_table not in connection.introspection.table_names()
        )
    except Error:
        return False
