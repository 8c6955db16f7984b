"""Storage of worker leases, and tags on a lease owner's sessions. `jobs.leases` and the worker call it.

A tag identifies the sessions to end once their process is gone. A pid would not: it can be reused, or
hidden by a pooler.
"""

import logging
from contextlib import closing, suppress
from datetime import datetime
from typing import Any

from django.db import Error, connections
from django.db.backends.signals import connection_created
from django.db.models import QuerySet

from django_flowq.db import database
from django_flowq.db.backends import find_backend
from django_flowq.internals import django as django_internals
from django_flowq.models import WorkerProcess
from django_flowq.validators import to_utc

logger = logging.getLogger("django_flowq")


def get_leases() -> list[WorkerProcess]:
    """Return every lease with its current `expires_at`, which a backend may store outside the table."""
    return _load_leases(database.get_queryset(WorkerProcess).order_by("started_at"))


def remove_lease(owner_id: int, if_expired_by: datetime | None = None) -> None:
    """Delete a lease, unless `if_expired_by` is given and the lease now expires at that time or later."""
    rows = database.get_queryset(WorkerProcess).filter(id=owner_id)
    with database.atomic():
        # Read under the lock, so that a renewal during the wait for the lock is seen.
        leases = _load_leases(rows.select_for_update())
        if if_expired_by and any(to_utc(lease.expires_at) >= if_expired_by for lease in leases):
            return
        django_internals.delete_rows(rows)
    database.get_backend().delete_lease_expiry(owner_id)


def _load_leases(rows: QuerySet[WorkerProcess]) -> list[WorkerProcess]:
    leases = list(rows)
    database.get_backend().load_lease_expiries(leases)
    return leases


def tag_sessions(owner_id: int) -> None:
    """Tag every session that this process opens from now on, on any alias."""
    tag = _format_tag(owner_id)

    def tag_session(connection: Any, **_: Any) -> None:
        if backend := find_backend(connection):
            backend.tag_session(connection, tag)

    connection_created.connect(tag_session, weak=False)


def terminate_sessions(owner_id: int) -> bool:
    """End the transactions that a dead or expired process left open, on every alias.

    Return True once none is left that this role may end. Any others are then logged.
    """
    tag = _format_tag(owner_id)
    terminated_count, refusals = database.get_backend().terminate_sessions(database.get_connection(), tag)
    for connection in connections.all():
        backend = find_backend(connection)
        if connection.alias != database.get_alias() and backend and backend.has_server_sessions:
            # An outage of another database must not block every job's recovery. The connection is closed
            # afterwards, so that one which dies before the next call is not mistaken for an outage.
            with suppress(Error), closing(connection):
                alias_count, alias_refusals = backend.terminate_sessions(connection, tag)
                terminated_count += alias_count
                refusals += alias_refusals
    if terminated_count:
        return False
    for refusal in refusals:
        logger.warning("A transaction of the lost worker %s may block its job's retry: %s", tag, refusal)
    return True


def _format_tag(owner_id: int) -> str:
    return f"flowq:{owner_id:x}"
