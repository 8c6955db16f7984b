"""The undocumented parts of Django that have no documented equivalent. Any layer may call this module."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime
from functools import partial
from typing import Any

from django.db import connections, transaction
from django.db.models import QuerySet
from django.utils import timezone

_timezone_now, _TIMEZONE_NOW_CODE = timezone.now, timezone.now.__code__


def delete_rows(queryset: QuerySet[Any, Any]) -> int:
    """Delete with one statement, without cascades or signals, and return the row count.

    `QuerySet.delete` loads every row first if the project has a `post_delete` receiver for all models.
    """
    return queryset._raw_delete(queryset.db)


def get_atomic_depth(connection: Any) -> int:
    """Return the number of atomic blocks that are open on `connection`."""
    return len(connection.atomic_blocks)


def is_in_non_test_atomic(connection: Any) -> bool:
    """Whether the innermost atomic block is not a test case's. `atomic(durable=True)` tests the same."""
    return bool(connection.atomic_blocks) and not connection.atomic_blocks[-1]._from_testcase


def create_test_atomic(alias: str) -> transaction.Atomic:
    """Return an atomic block that is marked as a test case's, so that durable blocks may open inside it."""
    atomic: Any = transaction.atomic(using=alias)
    atomic._from_testcase = True
    return atomic  # type: ignore[no-any-return]


def get_commit_callbacks(connection: Any) -> Iterator[Callable[[], object]]:
    """Yield the `on_commit` callbacks that are waiting for the open transaction."""
    return (callback for _, callback, _ in connection.run_on_commit)


@contextmanager
def discard_commit_callbacks(connection: Any) -> Iterator[None]:
    """On exit, remove the `on_commit` callbacks that were registered inside the block."""
    callback_count = len(connection.run_on_commit)
    try:
        yield
    finally:
        del connection.run_on_commit[callback_count:]


def observe_new_connections(observer: Callable[[Any], None]) -> None:
    """Call `observer(connection)` for each connection object that Django creates, before it connects.

    The `connection_created` signal is sent only after connecting, and so not for an unused object.
    """
    create_connection = connections.create_connection

    def create_observed_connection(alias: str) -> Any:
        connection = create_connection(alias)
        observer(connection)
        return connection

    connections.create_connection = create_observed_connection  # type: ignore[method-assign]


def wrap_driver_connect(connection: Any, wrapper: Callable[[Any, Callable[[Any], Any], Any], Any]) -> None:
    """Make `connection` obtain its driver connection from `wrapper(connection, connect, params)`.

    `connect(params)` opens a new one. The rest of Django's set-up runs unchanged.
    """
    connection.get_new_connection = partial(wrapper, connection, connection.get_new_connection)


def observe_chunked_cursors(connection: Any, observer: Callable[[Any], None]) -> None:
    """Call `observer(connection)` after `QuerySet.iterator()` opens a cursor on `connection`."""
    open_cursor = connection.chunked_cursor

    def open_observed_cursor() -> Any:
        cursor = open_cursor()
        observer(connection)
        return cursor

    connection.chunked_cursor = open_observed_cursor


def set_postgresql_version(connection: Any, version: int) -> None:
    """Cache the server's `version`, for which Django would open a temporary connection."""
    connection.pg_version = version


def replace_timezone_now(get_time: Callable[[], datetime] | None) -> None:
    """Make `timezone.now()` return `get_time()`, or restore it if `get_time` is None.

    The function's body is replaced, because patching the module's attribute would miss existing references,
    such as a field's `default=timezone.now`.
    """

    def now(*, get_time: Callable[[], datetime]) -> datetime:
        return get_time()

    _timezone_now.__kwdefaults__ = {"get_time": get_time} if get_time else None
    _timezone_now.__code__ = now.__code__ if get_time else _TIMEZONE_NOW_CODE
