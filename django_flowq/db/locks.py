"""Lock handling that is common to all dialects, for `jobs` and `limits`. Named locks are on `Backend`."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from uuid import UUID

from django_flowq.db import database, querysets
from django_flowq.models import Job


@contextmanager
def atomic_read_committed() -> Iterator[None]:
    """Like `database.atomic`, but a statement after a lock sees the writes of the lock's previous owner.

    Inside an open transaction it creates a savepoint, and keeps that transaction's isolation level.
    """
    connection = database.get_connection()
    if connection.in_atomic_block:
        with database.atomic(savepoint=True):
            yield
    else:
        with database.get_backend(connection.alias).use_read_committed(connection), database.atomic():
            yield


def find_locked_jobs(job_ids: Collection[UUID]) -> set[UUID]:
    """Return those of `job_ids` whose row another transaction has locked."""
    if database.get_backend().has_global_write_lock:
        return set()
    jobs = database.get_queryset(Job).filter(querysets.InArray("id", job_ids)).values_list("id", flat=True)
    with database.atomic():
        unlocked_ids = set(jobs.select_for_update(skip_locked=True, no_key=True))
        return set(jobs.all()) - unlocked_ids


def is_lock_timeout(error: BaseException) -> bool:
    """Whether `error` reports that `database.lock_timeout` expired."""
    return database.get_backend().is_lock_timeout(error)
