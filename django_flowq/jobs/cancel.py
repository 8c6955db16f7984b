"""Cancels jobs: a waiting job immediately, and a running job by a request to its lease owner.

`Job.cancel`, the API, the admin and workflows cancel jobs. The supervisor reads the requests, and maintenance
resolves those that remain.
"""

from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from datetime import datetime
from typing import Any
from uuid import UUID

from django.db.models import Exists, OuterRef, QuerySet

from django_flowq.db import clock, database, querysets
from django_flowq.db.queries import claim
from django_flowq.db.records import Failure, LeaseOwner
from django_flowq.events import wakeups
from django_flowq.jobs import batches, failures, finalize, terminate
from django_flowq.jobs.deferrals import Deferrals
from django_flowq.models import CancelRequest, Job
from django_flowq.models.attempt import Outcome
from django_flowq.models.job import ExecutorType, JobStatus

_BATCH_SIZE = 5_000

_deferrals = Deferrals[UUID]()


def cancel_jobs(jobs: QuerySet[Job], reason: str) -> int:
    return sum(
        cancel_jobs_by_id(page, reason)
        for page in querysets.iterate_id_pages(jobs, _BATCH_SIZE, finished_at=None)
    )


def cancel_job(job: Job, reason: str) -> bool:
    was_unfinished = cancel_jobs_by_id([job.id], reason)
    # The success of a job with retention=0 deletes its row.
    with suppress(Job.DoesNotExist):
        job.refresh_from_db(using=database.get_alias())
    return bool(was_unfinished)


def cancel_jobs_by_id(job_ids: Collection[UUID], reason: str) -> int:
    """Cancel, or request the cancellation of, the unfinished jobs among `job_ids`. Return their count."""
    reason = failures.sanitize_text(str(reason), failures.MAX_MESSAGE_LENGTH)
    with database.atomic():
        terminated_ids = terminate.terminate_waiting_jobs(job_ids, reason)
        # Unfinished, not just running: a run may have ended in a retry since the statement above.
        unfinished_jobs = database.get_queryset(Job).filter(
            querysets.InArray("id", set(job_ids).difference(terminated_ids)), finished_at=None
        )
        if not (running_jobs := list(unfinished_jobs.only("traits"))):
            return len(terminated_ids)
        now, running_ids = clock.now(), [job.id for job in running_jobs]
        requests = [CancelRequest(job=job, reason=reason, created_at=now) for job in running_jobs]
        database.get_queryset(CancelRequest).bulk_create(requests, ignore_conflicts=True)
        # A remote handler cannot be interrupted. Its reply is awaited only for a limit's slot or a rollback.
        _finalize_remote_runs(
            unfinished_jobs.filter(runner=ExecutorType.REMOTE, step=None, gate=None), reason
        )
        # With the ids, so that waiting for these jobs inside this transaction raises at once.
        database.after_commit(lambda: wakeups.notify_now(["cancel"]), running_ids)
    return len(terminated_ids) + len(running_ids)


def _finalize_remote_runs(jobs: QuerySet[Job], reason: str) -> None:
    for lease_owner_id in set(jobs.filter(status=JobStatus.RUNNING).values_list("holder", flat=True)):
        runs = claim.get_running_jobs(jobs.filter(holder=lease_owner_id))
        for run in runs:
            run.failure = Failure(Outcome.CANCELLED, reason)
        finalize.finalize_jobs(LeaseOwner(lease_owner_id or 0, "remote"), runs)


def get_jobs_to_cancel(lease_owner_ids: Collection[int]) -> list[tuple[Any, UUID]]:
    """Return (lease owner id, job id) for each running job that `lease_owner_ids` must interrupt."""
    requested = database.get_queryset(Job).filter(
        status=JobStatus.RUNNING, holder__in=lease_owner_ids, cancel_request__isnull=False
    )
    return batches.include_batch_members(requested)


def get_request_times() -> QuerySet[CancelRequest, Any]:
    return CancelRequest.objects.order_by("created_at").values_list("created_at")


def process_requests(now: datetime) -> int:
    """Cancel the jobs that returned to waiting with an open request, and delete finished jobs' requests."""
    # Subqueries and not joins, because a job with retention=0 may be deleted as its request is inserted.
    unfinished_jobs = Job.objects.filter(id=OuterRef("job_id"), finished_at=None)
    is_running = Exists(unfinished_jobs.filter(status=JobStatus.RUNNING))
    requests = database.get_queryset(CancelRequest).exclude(is_running)
    due_requests = requests.exclude(querysets.InArray("job_id", _deferrals.get_keys_in_backoff()))
    reasons = dict(due_requests.values_list("job_id", "reason")[:_BATCH_SIZE])

    def apply_requests(job_ids: list[UUID]) -> set[UUID]:
        by_reason: defaultdict[str, list[UUID]] = defaultdict(list)
        for job_id in job_ids:
            by_reason[reasons[job_id]].append(job_id)
        for reason, group in by_reason.items():
            terminate.terminate_waiting_jobs(group, reason, skip_locked=True)
        batch_requests = requests.filter(querysets.InArray("job_id", job_ids))
        with database.atomic():
            batch_requests.exclude(Exists(unfinished_jobs)).delete()
        return set(batch_requests.values_list("job_id", flat=True))

    return len(reasons) - len(_deferrals.apply(apply_requests, reasons))
