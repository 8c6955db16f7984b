"""Parses the ids, names, files and filters that several `flowq` subcommands accept."""

import json
import re
import sys
from argparse import ArgumentParser
from collections.abc import Collection, Iterable
from os.path import expanduser
from pathlib import Path
from typing import Any
from uuid import UUID

from django.db.models import QuerySet

from django_flowq import options, validators
from django_flowq.exceptions import InvalidOption, suggest_name
from django_flowq.management import time_parser
from django_flowq.management.console import ExitCode
from django_flowq.management.parser import Options
from django_flowq.monitoring import stats
from django_flowq.tasks import registry

_ID_DELIMITERS = " \"'`<>()[]{}#."


FILTERS = ("queue", "task", "tenant", "since", "until")


def read_text(option: str, path: str) -> str:
    """Return the text of the file at `path`, or of standard input for "-"."""
    try:
        data = sys.stdin.buffer.read() if path == "-" else Path(expanduser(path)).read_bytes()
        return data.decode(json.detect_encoding(data))
    except OSError as error:
        raise InvalidOption(option, f"cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InvalidOption(option, f"line {line} is not UTF-8 text. Save it as UTF-8.") from None


def parse_ids(raw_ids: Iterable[str]) -> list[UUID | int]:
    """Parse UUIDs and dead letter ids, without duplicates. "-" reads them from standard input."""
    parsed_ids: list[UUID | int] = []
    for raw_id in raw_ids:
        if not raw_id.strip():
            raise InvalidOption("ID", "it is empty. If it comes from a shell variable, set that.")
        for line in read_text("ID", "-").splitlines() if raw_id == "-" else [raw_id]:
            if re.fullmatch(r"\d{1,3}(,\d{3})+", line.strip(_ID_DELIMITERS)):
                raise InvalidOption("ID", f"{line.strip()} could be one id or several. Leave out the commas.")
            for entry in re.split(r"[,;]", line):
                uuid = None if re.fullmatch(r"[\d\s]*", entry) else parse_uuid(entry)
                parsed_ids += (
                    [uuid]
                    if uuid
                    else [_parse_id(word) for word in entry.split() if word.strip(_ID_DELIMITERS)]
                )
    return list(dict.fromkeys(parsed_ids))


def parse_uuid(text: str) -> UUID | None:
    try:
        return UUID("".join(text.split()).strip(_ID_DELIMITERS).lower())
    except ValueError:
        return None


def _parse_id(word: str) -> UUID | int:
    if re.fullmatch(r"[0-9]{1,18}", digits := word.strip(_ID_DELIMITERS)):
        return int(digits)
    if (key := parse_uuid(word)) is None:
        raise InvalidOption("ID", f"{word!r:.80} is neither a whole UUID nor a dead letter's number.")
    return key


def resolve_name(kind: str, text: str, known: Collection[str], hint: str = "") -> str:
    """Return the member of `known` that matches `text`, ignoring case.

    Raise NOT_FOUND if there is none, so that a typo is not mistaken for an empty selection.
    """
    if (name := text.strip()) in known:
        return name
    matches = sorted({candidate for candidate in known if candidate.casefold() == name.casefold()})
    if len(matches) > 1:
        raise InvalidOption(kind, f"{name!r} could be {' or '.join(map(repr, matches))}.")
    if not matches:
        raise ExitCode.NOT_FOUND.error(
            f"There is no {kind} {name!r:.120}. {suggest_name(name, known)} {hint}".strip()
        )
    return matches[0]


def resolve_queue(text: str, hint: str = "") -> str:
    return resolve_name("queue", text, get_known_queues(), hint)


def resolve_queue_or_new(text: str) -> str:
    known = get_known_queues()
    is_known = text.strip().casefold() in map(str.casefold, known)
    return resolve_name("queue", text, known) if is_known else text


def get_known_queues() -> set[str]:
    declared = {task.options["queue_name"] for task in registry.tasks.values()}
    return declared | {backlog.queue_name for backlog in stats.get_backlogs()}


def parse_tenant(text: str | None) -> str | None:
    """Parse --tenant. None selects every tenant, and "" the jobs without one."""
    return None if text is None else options.validate_tenant("--tenant", text.strip())


def add_filters(parser: ArgumentParser) -> None:
    parser.add_argument("--queue", help="Only this queue's.")
    parser.add_argument("--task", help="Only this task's.")
    parser.add_argument("--tenant", help="Only this tenant's.")
    parser.add_argument(
        "--since", metavar="WHEN", help="Only those created since then: 2h, 2027-01-31 14:00."
    )
    parser.add_argument("--until", metavar="WHEN", help="Only those created before then.")


def apply_filters[Rows: QuerySet[Any]](rows: Rows, options: Options) -> Rows:
    lookups: dict[str, Any] = {}
    if options["queue"] is not None:
        lookups["queue_name"] = _resolve_stored_name("queue", options["queue"], rows, get_known_queues())
    if options["task"] is not None:
        lookups["task_name"] = _resolve_stored_name("task", options["task"], rows, set(registry.tasks))
    if options["tenant"] is not None:
        lookups["tenant"] = parse_tenant(options["tenant"])
    for option, lookup in (("since", "created_at__gte"), ("until", "created_at__lt")):
        if options[option] is not None:
            lookups[lookup] = time_parser.parse_timestamp(f"--{option}", options[option])
    if (since := lookups.get("created_at__gte")) and lookups.get("created_at__lt", since) < since:
        raise InvalidOption("--since", "it is later than --until, so nothing can match. Swap them.")
    return rows.filter(**lookups)


def _resolve_stored_name(kind: str, text: str, rows: QuerySet[Any], known: set[str]) -> str:
    """Resolve a queue or task name. Stored rows may name a task that the code no longer declares."""
    if (name := validators.validate_name(f"--{kind}", text)) in known:
        return name
    stored = rows.order_by().values_list(f"{kind}_name", flat=True).distinct()
    return resolve_name(kind, name, known.union(stored))
