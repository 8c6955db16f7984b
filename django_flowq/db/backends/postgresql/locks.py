"""The transaction and lock methods of `PostgreSQLBackend`: timeouts, isolation and advisory locks."""

import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from django.db import DatabaseError, transaction

from django_flowq.db import database
from django_flowq.db.backends.postgresql.encoding import build_timeout_sql
from django_flowq.internals import django as django_internals

# The first half of every advisory lock's key, which separates flowq's locks from the project's.
_LOCK_NAMESPACE = 0x666C6F6C
_UNIQUE_VIOLATION, _LOCK_NOT_AVAILABLE = "23505", "55P03"
# With statistics that predate a backlog, the planner would sort the backlog to find its first job.
_PREFER_INDEXES_SQL = ", ".join(
    f"set_config('{setting}', 'off', true)"
    for setting in ("enable_sort", "enable_seqscan", "enable_bitmapscan", "jit")
)


@contextmanager
def begin_transaction(connection: Any) -> Iterator[None]:
    timeouts = {
        "idle_in_transaction_session_timeout": getattr(connection, "flowq_idle_limit", None),
        "lock_timeout": database.lock_timeout.get(),
    }
    with transaction.atomic(using=connection.alias, savepoint=False):
        if calls := [build_timeout_sql(name, seconds) for name, seconds in timeouts.items() if seconds]:
            database.fetch_all(f"SELECT {', '.join(calls)}")
        yield


@contextmanager
def use_read_committed(connection: Any) -> Iterator[None]:
    connection.ensure_connection()
    driver_connection = connection.connection
    configured_level = driver_connection.isolation_level
    driver_connection.isolation_level = connection.Database.IsolationLevel.READ_COMMITTED
    try:
        yield
    finally:
        if not driver_connection.closed and driver_connection.info.transaction_status.name == "IDLE":
            driver_connection.isolation_level = configured_level


@contextmanager
def skip_if_contended() -> Iterator[None]:
    try:
        with database.atomic(savepoint=True):
            ((configured_timeout,),) = database.fetch_all("SHOW lock_timeout")
            database.fetch_all(f"SELECT {build_timeout_sql('lock_timeout', 0.01)}")
            yield
            database.fetch_all("SELECT set_config('lock_timeout', %s, true)", [configured_timeout])
    except DatabaseError as error:
        if getattr(error.__cause__, "sqlstate", None) not in (_UNIQUE_VIOLATION, _LOCK_NOT_AVAILABLE):
            raise


def acquire_locks(names: Iterable[str], prefer_indexes: bool = False) -> None:
    # Sorted, so that two transactions never deadlock.
    keys = sorted(set(map(_hash_name, names)))
    calls = [f"pg_advisory_xact_lock({_LOCK_NAMESPACE}, {key})" for key in keys]
    if calls and (timeout := database.lock_timeout.get()):
        # A user's transaction never holds these locks, so `database.lock_timeout` does not apply to them.
        calls = [build_timeout_sql("lock_timeout", 0), *calls, build_timeout_sql("lock_timeout", timeout)]
    if prefer_indexes and django_internals.get_atomic_depth(database.get_connection()) == 1:
        calls.append(_PREFER_INDEXES_SQL)
    if calls:
        database.fetch_all(f"SELECT {', '.join(calls)}")


def try_acquire_lock(name: str) -> bool:
    sql = f"SELECT pg_try_advisory_xact_lock({_LOCK_NAMESPACE}, {_hash_name(name)})"
    return bool(database.fetch_all(sql)[0][0])


def is_lock_timeout(error: BaseException) -> bool:
    return getattr(error.__cause__, "sqlstate", None) == _LOCK_NOT_AVAILABLE


def _hash_name(name: str) -> int:
    return zlib.crc32(name.encode()) >> 1
