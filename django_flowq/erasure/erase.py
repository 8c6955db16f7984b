"""Erases a tenant or a queryset of jobs. `erase_tenant` is public, and `JobQuerySet.erase` delegates here.

A running job is deleted only after its handler has stopped, because until then it can enqueue more jobs. Each
page is one transaction, so an erasure that is interrupted can be repeated.
"""

import time
from collections.abc import Collection, Iterator
from datetime import timedelta
from itertools import batched
from uuid import UUID

from asgiref.sync import sync_to_async
from django.db.models import Q, QuerySet

from django_flowq import options, tenancy, validators
from django_flowq.db import clock, database, leases, querysets
from django_flowq.erasure import related, tables
from django_flowq.events import counters
from django_flowq.exceptions import InvalidOption, InvalidState, WaitTimeout
from django_flowq.jobs import cancel, references
from django_flowq.models import ApiKey, DeadLetter, Job, Schedule, Step, Workflow
from django_flowq.models.job import ERASURE_TIMEOUT_SECONDS, JobStatus
from django_flowq.tasks.tenant_context import job_tenant

_JOB_PAGE_SIZE = 2_000
_WORKFLOW_PAGE_SIZE = 100
_POLL_INTERVAL_SECONDS = 0.05


def erase_tenant(tenant: str | int | UUID, *, timeout: float | timedelta = ERASURE_TIMEOUT_SECONDS) -> int:
    """Cancel the unfinished work of `tenant`, delete all its rows, and return the number of deleted jobs.

    Raises WaitTimeout if some of its jobs still exist `timeout` seconds after they were all cancelled.
    """
    return sum(erase_tenant_in_pages(tenant, timeout))


async def aerase_tenant(
    tenant: str | int | UUID, *, timeout: float | timedelta = ERASURE_TIMEOUT_SECONDS
) -> int:
    """See `erase_tenant`."""
    return await sync_to_async(erase_tenant)(tenant, timeout=timeout)


def erase_tenant_in_pages(tenant: str | int | UUID, timeout: float | timedelta) -> Iterator[int]:
    """Like `erase_tenant`, but yield each page's count of deleted jobs."""
    eraser = _Eraser(timeout)
    if not (tenant := options.validate_tenant("tenant", tenant)):
        raise InvalidOption("tenant", "it is empty. For jobs without a tenant, use Job.objects.erase().")
    if tenant == job_tenant.get():
        raise InvalidState(
            f"A job of the tenant {tenant!r} cannot erase that tenant, because it would cancel itself. "
            'Enqueue it with using(tenant="").'
        )
    shared_root_ids = related.find_shared_root_ids(tenant)
    _reject_running_workflows(shared_root_ids, tenant)
    jobs = tenancy.filter_by_tenant(database.get_queryset(Job), tenant)
    roots = tenancy.filter_by_tenant(database.get_queryset(Workflow), tenant).filter(parent=None)
    for batch in batched(shared_root_ids, _WORKFLOW_PAGE_SIZE, strict=False):
        yield eraser.erase_page(root_ids=batch)
    while True:
        # These first, because they create jobs.
        with database.atomic():
            tables.delete_tenant_rows(tenant, (ApiKey, Schedule))
        for page in querysets.iterate_id_pages(roots, _WORKFLOW_PAGE_SIZE):
            yield eraser.erase_page(root_ids=page)
        for page in querysets.iterate_id_pages(jobs, _JOB_PAGE_SIZE):
            yield eraser.erase_page(page)
        yield from eraser.erase_remaining_jobs()
        # A handler may have enqueued more before it stopped.
        if not (jobs.exists() or roots.exists()):
            break
        eraser.wait_for_next_pass(f"Jobs of the tenant {tenant!r} are still being enqueued")
    with database.atomic():
        counters.discard_buffered_amounts(tenant)
        tables.delete_tenant_rows(tenant, tables.get_tenant_models())


def erase_jobs_in_pages(jobs: QuerySet[Job], timeout: float | timedelta) -> Iterator[int]:
    """Cancel and delete `jobs` with their related rows, yielding each page's count of deleted jobs."""
    eraser = _Eraser(timeout)
    for page in querysets.iterate_id_pages(jobs, _JOB_PAGE_SIZE):
        yield eraser.erase_page(page)
    yield from eraser.erase_remaining_jobs()


def _reject_running_workflows(root_ids: set[UUID], tenant: str) -> None:
    running = database.get_queryset(Workflow).filter(querysets.InArray("id", root_ids), finished_at=None)
    if workflow := running.first():
        raise InvalidState(
            f"Workflow {workflow} has a step of the tenant {tenant!r}, but belongs to another and is still "
            "running. Erasure deletes a whole workflow, so cancel it or wait for it first."
        )


class _Eraser:
    """The state of one erasure: the jobs that it could not delete yet, and its deadline."""

    def __init__(self, timeout: float | timedelta) -> None:
        self._timeout = validators.validate_seconds("timeout", timeout)
        self._deadline: float | None = None
        self._finder = related.RelatedRowFinder()
        self._remaining_ids: set[UUID] = set()

    def erase_page(self, job_ids: Collection[UUID] = (), root_ids: Collection[UUID] = ()) -> int:
        """Cancel the jobs and their related jobs, delete those that have stopped, and return that count."""
        is_in_transaction = database.get_connection().in_atomic_block
        with database.atomic(savepoint=True):
            rows = self._finder.lock_related_rows(job_ids, root_ids)
            references.clear_references(Job, rows.job_ids)
            references.clear_references(DeadLetter, rows.letter_ids)
            references.clear_references(Workflow, rows.workflow_ids)
            references.clear_references(Step, rows.step_ids)
            tables.delete_workflows(rows)
            cancel.cancel_jobs_by_id(rows.job_ids, "Erased.")
            jobs = database.get_queryset(Job).filter(querysets.InArray("id", rows.job_ids))
            deleted_count = tables.delete_jobs(
                list(jobs.filter(_build_stopped_filter()).values_list("id", flat=True))
            )
            remaining_ids = set(jobs.values_list("id", flat=True))
            if remaining_ids and is_in_transaction:
                raise InvalidState(
                    f"Job {min(remaining_ids)} is running, and its worker cannot see a cancellation before "
                    "this transaction commits. Erase it outside the transaction."
                )
        self._remaining_ids = (self._remaining_ids - rows.job_ids) | remaining_ids
        return deleted_count

    def erase_remaining_jobs(self) -> Iterator[int]:
        while self._remaining_ids:
            self.wait_for_next_pass(f"{len(self._remaining_ids):,} cancelled jobs have not stopped")
            yield self.erase_page(self._remaining_ids)

    def wait_for_next_pass(self, problem: str) -> None:
        """Sleep, or raise WaitTimeout with `problem`. The timeout starts at the first call."""
        self._deadline = self._deadline or time.monotonic() + self._timeout
        if time.monotonic() >= self._deadline:
            raise WaitTimeout(f"{problem} after {self._timeout:g} seconds. Repeat the erasure to finish it.")
        time.sleep(_POLL_INTERVAL_SECONDS)


def _build_stopped_filter() -> Q:
    """Match finished jobs, and running ones that nothing can interrupt: remote, or of an expired lease.

    The ownership check rejects the outcome of such a run once its row is deleted.
    """
    now = clock.now()
    live_ids = [lease.id for lease in leases.get_leases() if validators.to_utc(lease.expires_at) >= now]
    return Q(finished_at__isnull=False) | (Q(status=JobStatus.RUNNING) & ~Q(holder__in=live_ids))
