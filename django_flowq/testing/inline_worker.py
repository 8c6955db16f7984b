"""A worker that runs on the test's thread and in its transaction. `running` drives it."""

import time
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from django.db import InternalError, connections
from django.test import TestCase

from django_flowq import maintenance, validators
from django_flowq.db import clock, database, sessions
from django_flowq.db.queries.claim import ClaimScope
from django_flowq.db.records import ClaimedJob, LeaseOwner, expand_batches
from django_flowq.durable import suspensions
from django_flowq.internals import django as django_internals
from django_flowq.jobs import claim, execute, finalize, job_tenant, leases
from django_flowq.jobs.context import Runtime
from django_flowq.jobs.fairness import FairClaimer
from django_flowq.jobs.partition_scheduler import PartitionScheduler
from django_flowq.models import Suspension, WorkerProcess
from django_flowq.models.job import ExecutorType
from django_flowq.models.worker_process import is_queue_served
from django_flowq.schedules import declared

_LOCAL_EXECUTOR_TYPES = (ExecutorType.THREAD, ExecutorType.ASYNC, ExecutorType.ISOLATED)

is_open: ContextVar[bool] = ContextVar("is_open", default=False)
"""Whether the calling code runs under an inline worker, as a handler or a signal receiver does."""


@dataclass
class InlineWorker:
    """Does a worker's maintenance, claim, execution and finalization, in sequence on the calling thread."""

    runtime: Runtime
    queues: Collection[str]
    schedules: bool
    raise_errors: bool
    next_due_at: datetime | None = None
    fair_claimer: FairClaimer = field(default_factory=lambda: FairClaimer(is_deterministic=True))

    def execute_next_job(self) -> list[ClaimedJob]:
        """Make one handler call. Return its job, or the jobs of its batch, or [] if none is due."""
        with _wrap_open_transactions(_execute_commit_callbacks):
            self._run_maintenance()
            if (run := self._claim_job()) is None:
                _poll_children()
                # A claim that finds only throttled jobs sets a timer for them, which may be due already.
                self._run_maintenance()
                run = self._claim_job()
        if run is None:
            return []
        with _wrap_open_transactions(_execute_commit_callbacks):
            run.started_ns = _read_monotonic_time()
            # A job without a tenant must not take the test's.
            with _wrap_open_transactions(_roll_back_on_error), job_tenant.activate_tenant(""):
                execute.execute_job(run, self.runtime)
            run.ended_ns = _read_monotonic_time()
            runs = expand_batches([run])
            if not run.is_recorded:
                finalize.finalize_jobs(self.runtime.lease_owner, runs)
        for failure in (member.failure for member in runs):
            if (
                failure
                and failure.exception
                and (self.raise_errors or isinstance(failure.exception, KeyboardInterrupt))
            ):
                raise failure.exception
        return runs

    def _run_maintenance(self) -> None:
        while True:
            now, due_tasks, self.next_due_at = maintenance.get_due_tasks(
                (*(maintenance.SCHEDULE_TASKS if self.schedules else ()), *maintenance.JOB_TASKS)
            )
            if not sum(task.run(now) for task in due_tasks):
                return

    def _claim_job(self) -> ClaimedJob | None:
        """Claim one job. A new scheduler for each claim makes the result independent of timing."""
        partitions = claim.get_active_partitions(_LOCAL_EXECUTOR_TYPES)
        scheduler = PartitionScheduler(ClaimScope(self.runtime.lease_owner), fair_claimer=self.fair_claimer)
        scheduler.wake_in_claim_order(
            [partition for partition in partitions if is_queue_served(partition.queue_name, self.queues, ())]
        )
        return next(iter(scheduler.claim_round(1)), None)


def _poll_children() -> None:
    """Poll for every waiting parent now. Advancing to each of its recurring poll times would never end."""
    now = clock.now()
    if database.get_queryset(Suspension).filter(poll_at__isnull=False).update(poll_at=now):
        while suspensions.poll_children(now):
            pass


def _read_monotonic_time() -> int | None:
    """Return None if the clock may be frozen, so that a run's timestamps are read from it and not derived."""
    return None if clock.is_mocked() else time.monotonic_ns()


@contextmanager
def open_inline_worker(
    queues: Collection[str], schedules: bool = False, raise_errors: bool = False
) -> Iterator[InlineWorker]:
    lease_owner = LeaseOwner(leases.generate_owner_id(), "test")
    queue_names = validators.validate_names("queues", queues)
    leases.open_lease(lease_owner, queues=queue_names, concurrency=1, async_concurrency=1)
    try:
        if schedules:
            declared.sync_schedules()
        # The run's last progress is stored with its outcome.
        with is_open.set(True):
            yield InlineWorker(Runtime(lease_owner, lambda run: None), queue_names, schedules, raise_errors)
    finally:
        if not sessions.is_transaction_aborted(database.get_connection()):
            database.get_queryset(WorkerProcess).filter(id=lease_owner.id).delete()


@contextmanager
def _wrap_open_transactions(build_context: Callable[[Any], AbstractContextManager[None]]) -> Iterator[None]:
    """Enter `build_context(connection)` for every database in a transaction, since a handler may use any."""
    with ExitStack() as stack:
        for connection in connections.all(initialized_only=True):
            if connection.in_atomic_block:
                stack.enter_context(build_context(connection))
        yield


@contextmanager
def _execute_commit_callbacks(connection: Any) -> Iterator[None]:
    """Run the block's on_commit callbacks, because a test's transaction never commits."""
    # They are discarded afterwards, or the test's own captureOnCommitCallbacks() would run them again.
    with (
        django_internals.discard_commit_callbacks(connection),
        TestCase.captureOnCommitCallbacks(using=connection.alias, execute=True),
    ):
        yield


@contextmanager
def _roll_back_on_error(connection: Any) -> Iterator[None]:
    """Run the block in a savepoint, so that a failed statement does not abort the test's transaction."""
    # Marked like TestCase's own blocks, so that checkpoints and durable blocks ignore it.
    savepoint = django_internals.create_test_atomic(connection.alias)
    # After a failed statement PostgreSQL refuses RELEASE SAVEPOINT. Django then rolls back, and raises.
    with suppress(InternalError), savepoint:
        yield
