"""Polls until a job or workflow finishes, holding no lock or transaction.

`Job.wait`, `Workflow.wait` and `limits.deduplication` call it.
"""

import asyncio
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import Any
from uuid import UUID

from asgiref.sync import sync_to_async
from django.db.models import Model

from django_flowq import validators
from django_flowq.db import database, sessions
from django_flowq.exceptions import InvalidState, WaitTimeout

_MAX_POLL_DELAY_SECONDS = 0.25


def wait_until_finished[M: Model](row: M, timeout: float | timedelta | None) -> M:
    """Refresh `row` once it has a `finished_at`, and return it."""
    delays = _iterate_poll_delays(row, timeout)
    while not _has_finished(row):
        time.sleep(next(delays))
    return row


async def await_until_finished[M: Model](row: M, timeout: float | timedelta | None) -> M:
    delays = _iterate_poll_delays(row, timeout)
    while not await sync_to_async(_has_finished)(row):
        await asyncio.sleep(next(delays))
    return row


def _has_finished(row: Any) -> bool:
    if database.get_queryset(type(row)).values_list("finished_at", flat=True).get(pk=row.pk):
        row.refresh_from_db(using=database.get_alias())
        return True
    check_can_observe(row, row.pk)
    return False


def check_can_observe(subject: object, key: UUID) -> None:
    """Raise InvalidState if the open transaction created `key`, or hides outcomes from this thread."""
    has_snapshot = database.get_connection().in_atomic_block and sessions.uses_snapshot_isolation(
        database.get_connection()
    )
    if has_snapshot or database.is_uncommitted(key) or database.blocks_other_writers():
        raise InvalidState(
            f"{subject} cannot be seen to finish while this transaction is open. "
            "Wait after it commits, or in a test call django_flowq.testing.drain()."
        )


def _iterate_poll_delays(row: Model, timeout: float | timedelta | None) -> Iterator[float]:
    started_at = time.monotonic()
    timeout_seconds = float("inf") if timeout is None else validators.validate_seconds("timeout", timeout)
    while (elapsed := time.monotonic() - started_at) < timeout_seconds:
        # A fifth of the elapsed time, so that short jobs are detected early and long ones cost few queries.
        yield min(max(0.002, elapsed / 5), _MAX_POLL_DELAY_SECONDS, timeout_seconds - elapsed)
    raise WaitTimeout(f"{row} did not finish within {timeout_seconds:g} seconds. It has not been cancelled.")
