"""Deletes the completed jobs of tasks that have `retention=0`. `finalize` calls it.

Most are deleted in place of storing their outcome. A job whose completed row is read by a follow-up, or that
has rows in other tables, is recorded like any other and deleted just after the commit.
"""

from collections.abc import Collection
from contextlib import suppress
from functools import partial
from uuid import UUID

from django.db import IntegrityError

from django_flowq import signals
from django_flowq.db import database
from django_flowq.db.queries import finalize
from django_flowq.db.records import ClaimedJob, LeaseOwner
from django_flowq.jobs import references, retention
from django_flowq.models import Job


def select_completed_runs(runs: list[ClaimedJob]) -> list[ClaimedJob]:
    """Return the ephemeral jobs among `runs` whose handlers succeeded."""
    return [
        run
        for run in runs
        if run.traits and run.is_ephemeral and not (run.failure or run.is_blocked_by_breaker)
    ]


def delete_running_jobs(lease_owner: LeaseOwner, runs: list[ClaimedJob]) -> list[ClaimedJob]:
    """Delete the jobs of those successful `runs` that need no completed row, and return their runs."""
    if signals.job_completed.has_receivers:
        return []
    runs = [run for run in runs if not (run.runs or run.gate or run.attachment)]
    if referenced_ids := references.find_foreign_keys(Job, [run.id for run in runs]):
        runs = [run for run in runs if run.id not in referenced_ids]
    # The error means that a project's row began to refer to one of the jobs concurrently.
    with suppress(IntegrityError):
        return finalize.delete_first_runs(lease_owner, runs) if runs else []
    return []


def delete_after_commit(runs: Collection[ClaimedJob]) -> None:
    """Delete the completed jobs of `runs`. Call it after their follow-ups, which read the rows."""
    if runs:
        database.after_commit(partial(_delete_completed_jobs, [run.id for run in runs]))


def _delete_completed_jobs(job_ids: list[UUID]) -> None:
    unreferenced_ids = set(job_ids).difference(references.find_foreign_keys(Job, job_ids))
    with database.atomic():
        retention.delete_jobs(unreferenced_ids)
