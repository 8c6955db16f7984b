"""Formats stored JSON, attempts and list cells for the model admins."""

import json
from collections.abc import Mapping
from typing import Any

from django.utils.html import format_html
from django.utils.text import Truncator

from django_flowq.db import database
from django_flowq.jobs import failures, redaction
from django_flowq.models import Attempt, Job
from django_flowq.validators import to_utc

MAX_DISPLAY_LENGTH = 50_000
_MAX_NOTE_LENGTH = 140
_MAX_ATTEMPTS = 50


def indent_json(value: Any) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False)


def format_json(value: Any) -> str:
    """Return `value` as indented JSON. Indenting is slow, so a large value is only truncated."""
    text = json.dumps(value, ensure_ascii=False)
    return failures.sanitize_text(
        text if len(text) > MAX_DISPLAY_LENGTH else indent_json(value), MAX_DISPLAY_LENGTH
    )


def format_job_documents(job: Job) -> Mapping[str, str]:
    """Return the formatted JSON fields of the redacted `job`, by heading."""
    documents = {"Payload": format_json(job.payload)}
    extras = {"Result": job.result, "Metadata": job.metadata or None}
    return documents | {heading: format_json(value) for heading, value in extras.items() if value is not None}


def get_attempts_context(job: Job) -> dict[str, Any]:
    """Return the template context of the attempt timeline, newest first."""
    latest: list[Any] = redaction.redact_rows(
        database.get_queryset(Attempt).filter(job_id=job.id).order_by("-number")[:_MAX_ATTEMPTS]
    )
    for attempt in latest:
        attempt.duration = to_utc(attempt.finished_at) - to_utc(attempt.started_at)
    return {"attempts": latest, "earlier_attempts": latest[-1].number - 1 if latest else 0}


def render_title_cell(name: str, label: str, note: str | None) -> str:
    """Render the first cell of a list row. `note` goes on a second line, as a column would be too narrow."""
    line = Truncator((note or "").strip().partition("\n")[0][: 2 * _MAX_NOTE_LENGTH]).chars(_MAX_NOTE_LENGTH)
    note_html = line and format_html('<span class="flowq-note">{}</span>', line)
    return format_html('{}<span class="flowq-id">{}</span>{}', name, label, note_html)


def shorten_id(key: Any) -> str:
    """Return the last eight characters of an id, which differ between consecutive ids."""
    return str(key)[-8:]
