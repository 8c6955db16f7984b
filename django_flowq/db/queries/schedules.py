"""The bulk update with which `schedules.dispatch` advances schedules to their next occurrences."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any
from uuid import UUID

from django_flowq.db import database
from django_flowq.models import Schedule


def advance_schedules(next_runs: Mapping[UUID, datetime], enqueued_at: datetime | None) -> None:
    """Set each schedule's `next_run_at`, clear its error, and set `last_enqueued_at` unless that is None."""
    if not next_runs:
        return
    shared_values: dict[str, Any] = {"retry_at": None, "error": ""}
    if enqueued_at:
        shared_values["last_enqueued_at"] = enqueued_at
    database.get_backend().update_column(Schedule, "next_run_at", next_runs, **shared_values)
