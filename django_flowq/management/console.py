"""Output, prompts and exit codes of the `flowq` subcommands.

Output is tables, or JSON with --json. Control characters in stored text are escaped.
"""

import json
import re
import shutil
import sys
import time
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import is_dataclass
from datetime import datetime
from enum import IntEnum
from typing import Any
from uuid import UUID

from django.core.management import BaseCommand, CommandError
from django.db.models import Model, QuerySet
from django.utils import timezone

from django_flowq.db import sizes
from django_flowq.jobs import redaction
from django_flowq.logs import escape_control_characters
from django_flowq.validators import to_utc

_MAX_LAST_CELL_LENGTH = 100
_BAR_WIDTH = 30
_REDRAW_INTERVAL_SECONDS = 0.1
_NUMBER = re.compile(r"~?[\d,]+|-")
_UNITS = (("d", 86_400), ("h", 3_600), ("m", 60), ("s", 1))


class ExitCode(IntEnum):
    FAILURE = 1
    BAD_INPUT = 2
    NOT_FOUND = 3
    TIMED_OUT = 4
    NO_DATABASE = 5
    INTERRUPTED = 130
    BROKEN_PIPE = 141

    def error(self, message: str) -> CommandError:
        return CommandError(message, returncode=self.value)


class Console:
    """With --json only `print_json` writes to stdout. Without it, only the other methods do."""

    def __init__(self, command: BaseCommand, as_json: bool) -> None:
        self.command = command
        self.as_json = as_json

    def print_json(self, value: Any) -> None:
        """Print `value`. An iterator, as `value` or one of its values, is streamed as an array."""
        if self.as_json:
            for text in _encode_json(value):
                self.command.stdout.write(text, ending="")
            self.command.stdout.write()

    def print_line(self, text: str = "", style: str = "") -> None:
        """Print `text`. `style` is the name of a Django color style, such as "WARNING"."""
        if not self.as_json:
            encoding = getattr(self.command.stdout, "encoding", None) or "utf-8"
            text = escape_control_characters(text).encode(encoding, "backslashreplace").decode(encoding)
            self.command.stdout.write(getattr(self.command.style, style)(text) if style else text)

    def print_heading(self, text: str) -> None:
        self.print_line()
        self.print_line(text, "MIGRATE_HEADING")

    def print_table(
        self, headers: Sequence[str], rows: Iterable[Sequence[Any]], empty: str = "None."
    ) -> None:
        if self.as_json:
            return
        if not (
            cells := [
                [*map(format_cell, row[:-1]), truncate(format_cell(row[-1]), _MAX_LAST_CELL_LENGTH)]
                for row in rows
            ]
        ):
            self.print_line(empty)
            return
        columns = list(zip(headers, *cells, strict=True))
        widths = [max(map(_get_display_width, column)) for column in columns]
        numeric = [all(map(_NUMBER.fullmatch, column[1:])) for column in columns]
        for row in [[header.upper() for header in headers], *cells]:
            self.print_line("  ".join(map(_pad_cell, row, widths, numeric, strict=False)).rstrip())

    def print_fields(self, values: Mapping[str, Any]) -> None:
        """Print one line for each non-empty field."""
        non_empty = {name: value for name, value in values.items() if value not in (None, "")}
        width = max(map(len, non_empty))
        for name, value in non_empty.items():
            self.print_line(f"{name.replace('_', ' '):<{width}}  {format_cell(value)}")

    def track_progress(self, verb: str, batch_counts: Iterable[int], total: int | None = None) -> int:
        """Consume and sum `batch_counts`, with a progress bar on standard error if it is a terminal."""
        completed_count, drawn_at = 0, float("-inf")
        try:
            for batch_count in batch_counts:
                completed_count += batch_count
                if time.monotonic() - drawn_at > _REDRAW_INTERVAL_SECONDS:
                    drawn_at = time.monotonic()
                    self._redraw(f"{verb} {_format_progress_bar(completed_count, total)}")
        except BaseException:
            self._redraw("")
            self._write_stderr(
                f"{verb} {completed_count:,} before stopping. Run the command again for the rest.\n"
            )
            raise
        self._redraw("")
        return completed_count

    def confirm(self, action: str, is_confirmed: bool) -> None:
        """Prompt before `action` unless `is_confirmed`.

        Raise if the user declines or stdin is no terminal.
        """
        if is_confirmed:
            return
        if not sys.stdin.isatty():
            raise ExitCode.BAD_INPUT.error(f"This would {action}. Add --yes to go ahead.")
        self._write_stderr(f"This will {action}. Go ahead? [y/N] ")
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            raise ExitCode.FAILURE.error("Nothing was changed.")

    def _redraw(self, line: str) -> None:
        if self.command.stderr.isatty():
            self._write_stderr(f"\r{line[: shutil.get_terminal_size().columns - 1]}\x1b[K")

    def _write_stderr(self, text: str) -> None:
        self.command.stderr.write(text, style_func=str, ending="")
        self.command.stderr.flush()


def format_cell(value: Any) -> str:
    """Format any value as one line of text."""
    match value:
        case None | "":
            return "-"
        case bool():
            return "yes" if value else "no"
        case int():
            return f"{value:,}"
        case datetime():
            return f"{to_utc(value).astimezone(timezone.get_default_timezone()):%Y-%m-%d %H:%M:%S %Z}"
        case dict() | list():
            value = json.dumps(value, ensure_ascii=False, default=_to_json_value)
    return escape_control_characters(str(value)).replace("\n", "\\n").replace("\t", "\\t")


def truncate(text: str, max_length: int) -> str:
    return text if len(text) <= max_length else f"{text[: max_length - 3]}..."


def format_duration(seconds: float | None) -> str | None:
    """Format a duration with its two largest units, in a form that `parse_duration` accepts."""
    if seconds is None:
        return None
    if seconds < 1:
        return f"{seconds * 1000:.0f}ms"
    parts: list[str] = []
    remaining_seconds = int(seconds)
    for unit, size in _UNITS:
        number, remaining_seconds = divmod(remaining_seconds, size)
        if number or parts:
            parts.append(f"{number}{unit}" if number else "")
    return "".join(parts[:2])


def format_count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def format_tenants(tenants: Iterable[str]) -> str:
    return ", ".join(tenant or "jobs with no tenant" for tenant in tenants)


def get_attributes(source: object, *names: str) -> dict[str, Any]:
    return {name: getattr(source, name) for name in names}


def read_redacted_rows[M: Model](rows: QuerySet[M], limit: int | None = None) -> Iterator[M]:
    """Yield the first `limit` of `rows` redacted, loading them in pages of bounded size."""
    for page in sizes.load_pages(rows, limit):
        yield from redaction.redact_rows(page)


def _encode_json(value: Any, newline: str = "\n") -> Iterator[str]:
    """Yield `json.dumps(value, indent=2)` in chunks. `newline` includes the current indentation."""
    members: Iterable[tuple[str, Any]]
    if isinstance(value, Iterator):
        opening, closing, members = "[", "]", (("", item) for item in value)
    elif isinstance(value, dict) and any(isinstance(item, Iterator) for item in value.values()):
        opening, closing, members = "{", "}", ((f"{json.dumps(key)}: ", item) for key, item in value.items())
    else:
        yield json.dumps(value, indent=2, default=_to_json_value).replace("\n", newline)
        return
    yield opening
    separator = ""
    for label, item in members:
        yield f"{separator}{newline}  {label}"
        yield from _encode_json(item, f"{newline}  ")
        separator = ","
    yield f"{newline if separator else ''}{closing}"


def _to_json_value(value: Any) -> Any:
    if isinstance(value, datetime):
        return to_utc(value).isoformat()
    if isinstance(value, UUID):
        return str(value)
    if is_dataclass(value):
        return vars(value)
    raise TypeError(f"A {type(value).__name__} has no JSON form.")


def _get_display_width(text: str) -> int:
    return sum(
        0 if unicodedata.combining(character) else 1 + (unicodedata.east_asian_width(character) in "WF")
        for character in text
    )


def _pad_cell(text: str, width: int, align_right: bool) -> str:
    padding = " " * (width - _get_display_width(text))
    return padding + text if align_right else text + padding


def _format_progress_bar(completed_count: int, total: int | None) -> str:
    if not total:
        return f"{completed_count:,}"
    bar = "#" * (_BAR_WIDTH * min(completed_count, total) // total)
    return f"[{bar:.<{_BAR_WIDTH}}] {completed_count:,} of {total:,}"
