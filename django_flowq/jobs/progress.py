"""Validates and stores a running job's progress, for `Context`, the recorder and remote leases."""

from typing import Any

from django_flowq.db import database, job_state, querysets
from django_flowq.db.records import ClaimedJob, LeaseOwner
from django_flowq.exceptions import InvalidOption
from django_flowq.jobs import failures, transitions
from django_flowq.models import Job
from django_flowq.models.encrypted_fields import encrypt_json

_MAX_MESSAGE_LENGTH = 1_000
_MAX_AMOUNT = 2**63


def build_progress(done: float, total: float | None, message: str) -> dict[str, Any]:
    for name, amount in (("done", done), ("total", 0 if total is None else total)):
        if not isinstance(amount, int | float) or not 0 <= amount < _MAX_AMOUNT:
            raise InvalidOption(name, f"expected a non-negative number, got {amount!r:.80}.")
    return {
        "done": done,
        "total": total,
        "message": failures.sanitize_text(str(message), _MAX_MESSAGE_LENGTH),
    }


def save_progress(lease_owner: LeaseOwner, runs: list[ClaimedJob]) -> None:
    """Store each run's `progress`. Call it outside the handler's transaction, where it would be invisible."""
    with database.atomic():
        # Skips a job that its own checkpoint or completion has locked, because progress is best-effort.
        claimed_jobs = database.get_queryset(Job).filter(
            querysets.InArray("id", (run.id for run in runs)),
            job_state.build_ownership_filter(lease_owner.id),
        )
        is_watched_by_job = dict(
            claimed_jobs.select_for_update(skip_locked=True, no_key=True).values_list("id", "watched")
        )
        for run in runs:
            if run.id in is_watched_by_job:
                stored = encrypt_json(run.progress) if run.is_encrypted else run.progress
                database.get_queryset(Job).filter(id=run.id).update(progress=stored)
        transitions.apply_follow_ups(transitions.describe_progress(is_watched_by_job))
