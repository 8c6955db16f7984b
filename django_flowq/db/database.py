"""The alias, backend and transactions of flowq's database, for every module that queries it.

All statements use the write alias, never a replica.
"""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import TYPE_CHECKING, Any
from uuid import UUID

import msgspec
from django.core.exceptions import ImproperlyConfigured
from django.db import connections, router, transaction
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import Model, QuerySet

from django_flowq.db.backends import find_backend
from django_flowq.internals import django as django_internals
from django_flowq.models import Job

if TYPE_CHECKING:
    from django_flowq.db.backends.base import Backend

logger = logging.getLogger("django_flowq")

lock_timeout: ContextVar[float | None] = ContextVar("lock_timeout", default=None)
"""The seconds that a transaction begun by `atomic` may wait for each row or table lock. None is unlimited."""


def get_alias() -> str:
    return router.db_for_write(Job)


def get_connection() -> BaseDatabaseWrapper:
    return connections[get_alias()]


def get_backend(alias: str | None = None) -> Backend:
    """Return the backend of flowq's database. A caller that has its `alias` saves the router lookup."""
    return _get_backend(alias or get_alias())


@cache
def _get_backend(alias: str) -> Backend:
    connection = connections[alias]
    if backend := find_backend(connection):
        return backend
    raise ImproperlyConfigured(
        f"django_flowq needs PostgreSQL or SQLite, and {alias!r} is {connection.display_name}."
    )


def get_queryset[M: Model](model: type[M]) -> QuerySet[M]:
    return model._default_manager.using(get_alias())


@contextmanager
def atomic(savepoint: bool = False) -> Iterator[None]:
    """Open a transaction that may read and then write, or join the transaction that is already open."""
    connection = get_connection()
    with (
        transaction.atomic(using=connection.alias, savepoint=savepoint)
        if connection.in_atomic_block
        else get_backend(connection.alias).begin_transaction(connection)
    ):
        yield


def limit_idle_transactions(seconds: float) -> None:
    """Make the server end this thread's `atomic` blocks after `seconds` idle, which releases their locks."""
    get_connection().flowq_idle_limit = min(max(seconds, 1), 86_400)  # type: ignore[attr-defined]


class AfterCommit:
    """A commit hook. Its failure is logged, not raised, because the transaction has already committed."""

    def __init__(self, action: Callable[[], object], created_ids: Iterable[UUID] = ()) -> None:
        self.action = action
        self.created_ids = created_ids

    def __call__(self) -> None:
        try:
            # It may run the project's signal receivers, which nothing would retry after a lock timeout.
            with lock_timeout.set(None):
                self.action()
        except Exception:
            logger.exception("A follow-up to a committed change failed.")


def after_commit(
    action: Callable[[], object],
    created_ids: Iterable[UUID] = (),
    connection: BaseDatabaseWrapper | None = None,
) -> None:
    """Run `action` when the open transaction commits, or immediately if there is none."""
    connection = connection or get_connection()
    if connection.in_atomic_block:
        connection.on_commit(AfterCommit(action, created_ids))
    else:
        AfterCommit(action)()


def is_uncommitted(row_id: UUID) -> bool:
    """Whether this thread's open transaction passed `row_id` to `after_commit` in `created_ids`."""
    hooks = django_internals.get_commit_callbacks(get_connection())
    return any(isinstance(hook, AfterCommit) and row_id in hook.created_ids for hook in hooks)


def is_in_user_transaction() -> bool:
    """Whether this thread is in an atomic block other than a TestCase's, as `durable=True` tests it."""
    return django_internals.is_in_non_test_atomic(get_connection())


def is_any_user_transaction_open() -> bool:
    """Like `is_in_user_transaction`, for every database."""
    return any(map(django_internals.is_in_non_test_atomic, connections.all(initialized_only=True)))


def blocks_other_writers() -> bool:
    """Whether this thread's open transaction prevents workers from writing, or hides their writes."""
    return get_connection().in_atomic_block and get_backend().has_global_write_lock


def fetch_all(sql: str, params: Any = None) -> list[tuple[Any, ...]]:
    with get_connection().cursor() as cursor:
        cursor.execute(sql, params)
        rows: list[tuple[Any, ...]] = cursor.fetchall()
    return rows


def adapt_value(value: Any, connection: BaseDatabaseWrapper | None = None) -> Any:
    """Convert a Python value to a parameter of a raw statement."""
    connection = connection or get_connection()
    return get_backend(connection.alias).adapt_values([value], connection)[0]


def to_uuid(value: UUID | str) -> UUID:
    """Convert an id from a raw statement, which a dialect may return as text."""
    return value if isinstance(value, UUID) else UUID(value)


def encode_json(value: Any) -> str:
    return msgspec.json.encode(value).decode()
