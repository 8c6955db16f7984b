"""Watch tokens, and the `watched` flag that makes a job or workflow publish its status changes.

`watch_token` methods create the tokens. The API's streams read them and set the flag.
"""

import time
from datetime import timedelta
from typing import NamedTuple
from uuid import UUID

from django.core import signing
from django.db.models import Model

from django_flowq import validators
from django_flowq.db import database, querysets
from django_flowq.db.partitions import Partition
from django_flowq.events import wakeups
from django_flowq.models import Job, Workflow
from django_flowq.models.job import Stage

_SALT = "django_flowq.watch"


class WatchGrant(NamedTuple):
    """What a token lets its bearer see. `kind` is "job" or "workflow"."""

    kind: str
    id: UUID
    result: bool
    expires: float

    @property
    def has_expired(self) -> bool:
        return _get_current_time() >= self.expires


def make_token(row: Model, *, result: bool = False, expires_in: float | timedelta = 3600) -> str:
    """Return a token that grants the status and progress of `row`, and with `result` its result."""
    expires = _get_current_time() + validators.validate_positive_seconds("expires_in", expires_in)
    claims = [
        row._meta.model_name,
        row.pk.hex,
        validators.validate_boolean("result", result),
        round(expires, 3),
    ]
    return signing.Signer(salt=_SALT, sep=".").sign_object(claims)


def read_token(token: str) -> WatchGrant | None:
    """Return the grant of `token`, or None if it is forged or has expired."""
    try:
        kind, hex_id, result, expires = signing.Signer(salt=_SALT, sep=".").unsign_object(token)
    except signing.BadSignature, ValueError:
        return None
    grant = WatchGrant(kind, UUID(hex_id), result, expires)
    return None if grant.has_expired else grant


def mark_jobs(job_ids: set[UUID]) -> set[UUID]:
    """Set `watched` without waiting for a lock. Return `job_ids` without the locked ones, to be retried."""
    unmarked = database.get_queryset(Job).filter(
        querysets.InArray("id", job_ids), watched=False, finished_at=None
    )
    with database.atomic():
        lockable = unmarked.select_for_update(skip_locked=True, no_key=True)
        rows = list(lockable.values_list("id", "stage", "runner", "queue_name"))
        database.get_queryset(Job).filter(querysets.InArray("id", (row[0] for row in rows))).update(
            watched=True
        )
        # A concurrent claim skips these locked jobs, and would not retry before its next poll.
        wakeups.notify_on_commit(
            Partition(runner, queue_name, stage == Stage.LIMITED)
            for _, stage, runner, queue_name in rows
            if stage in (Stage.READY, Stage.LIMITED)
        )
    return job_ids if len(rows) == len(job_ids) else job_ids.difference(unmarked.values_list("id", flat=True))


def mark_workflows(workflow_ids: set[UUID]) -> set[UUID]:
    """Like `mark_jobs`. It takes the root's lock, under which every change to a tree is made."""
    unmarked = database.get_queryset(Workflow).filter(querysets.InArray("id", workflow_ids), watched=False)
    with database.atomic():
        roots = database.get_queryset(Workflow).filter(
            querysets.InArray("id", unmarked.values_list("root_id", flat=True))
        )
        lockable = roots.select_for_update(skip_locked=True, no_key=True).values_list("id", flat=True)
        unmarked.filter(querysets.InArray("root_id", lockable)).update(watched=True)
    return workflow_ids.difference(unmarked.values_list("id", flat=True))


def _get_current_time() -> float:
    # Not the database's clock, so that rendering a page with a token costs no query.
    return time.time()
