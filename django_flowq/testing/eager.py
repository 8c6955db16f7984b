"""`run_eagerly`, for a project's tests that expect a job to have run when `enqueue` returns."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal
from unittest import mock

from django.db import transaction
from django.db.models import Model

from django_flowq.db import database
from django_flowq.exceptions import InvalidOption
from django_flowq.jobs import enqueue
from django_flowq.testing import inline_worker
from django_flowq.testing.running import drain


@contextmanager
def run_eagerly(at: Literal["commit", "enqueue"] = "commit", *, raise_errors: bool = False) -> Iterator[None]:
    """Inside the block or decorated function, call `drain()` after each enqueue and each workflow's start.

    With `at="commit"`, an enqueue inside `atomic()` waits until the outermost block other than a TestCase's
    ends. With `at="enqueue"` it does not wait.
    """
    if at not in ("commit", "enqueue"):
        raise InvalidOption("at", f"expected 'commit' or 'enqueue', got {at!r:.80}.")
    # Each thread has its own connection. The instances are those that the calls returned.
    instances_by_connection: dict[Any, list[Model]] = {}
    exit_atomic = transaction.Atomic.__exit__

    def record_enqueue(instances: Sequence[Model]) -> None:
        # The drain that runs a handler also runs the jobs that it enqueues, after it returns.
        if not inline_worker.is_open.get():
            instances_by_connection.setdefault(database.get_connection(), []).extend(instances)
            drain_if_committed()

    def drain_if_committed() -> None:
        connection = database.get_connection()
        if connection in instances_by_connection and (
            at == "enqueue" or not database.is_in_user_transaction()
        ):
            instances = instances_by_connection.pop(connection)
            # The block has rolled back, and so must the one around it.
            if not connection.needs_rollback:
                drain(raise_errors=raise_errors)
                _refresh_existing(instances)

    def exit_atomic_and_drain(atomic: transaction.Atomic, *exception_info: Any) -> None:
        exit_atomic(atomic, *exception_info)
        drain_if_committed()

    # on_commit() would not do, because a TestCase's transaction never commits.
    with (
        mock.patch.object(transaction.Atomic, "__exit__", exit_atomic_and_drain),
        mock.patch.object(enqueue, "observer", record_enqueue),
    ):
        yield


def _refresh_existing(instances: list[Model]) -> None:
    for instance in instances:
        if database.get_queryset(type(instance)).filter(pk=instance.pk).exists():
            instance.refresh_from_db()
