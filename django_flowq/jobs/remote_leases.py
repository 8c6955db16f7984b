"""Leases for remote workers. The HTTP API calls it, and maintenance expires the leases.

Remote runs use the same `claim` and `finalize` as local ones.
"""

from collections import defaultdict
from datetime import datetime, timedelta
from typing import Any, NamedTuple
from uuid import UUID

from django.core import signing
from django.db.models import QuerySet

from django_flowq import conf, signals
from django_flowq.db import clock, database, job_state, querysets, sessions, sizes
from django_flowq.db.partitions import Partition
from django_flowq.db.queries.claim import ClaimScope, get_running_jobs
from django_flowq.db.records import ClaimedJob, Failure, LeaseOwner, get_input_size
from django_flowq.exceptions import InvalidOption, InvalidState, JobTimedOut
from django_flowq.jobs import claim, failures, fairness, finalize, leases, owners, progress
from django_flowq.jobs.deferrals import Deferrals
from django_flowq.jobs.partition_scheduler import PartitionScheduler
from django_flowq.limits import pause
from django_flowq.models import CancelRequest, Job
from django_flowq.models.attempt import Category, Outcome
from django_flowq.models.job import FINAL_STATUSES, ExecutorType, JobStatus
from django_flowq.tasks import results
from django_flowq.validators import to_utc

_EXPIRY_BATCH_SIZE = 500

_deferrals = Deferrals[UUID]()


class Lease(NamedTuple):
    """A running job, and the token that is required to report on this run."""

    job: Job
    token: str


class StaleLease(InvalidState):
    """The token is not that of the job's current run."""

    def __init__(self, job_id: UUID) -> None:
        super().__init__(
            f"lease_token: it no longer holds job {job_id}, which ended or was leased again. Stop work on it."
        )


def lease_jobs(
    queue_name: str, *, worker: str, tenant: str | None = None, limit: int = 1, seconds: float = 30
) -> list[Lease]:
    """Take up to `limit` remote jobs of one tenant, or with None of any. It does not wait.

    It takes fewer if their payloads and workflow contexts reach MAX_BYTES.
    """
    scope = ClaimScope(LeaseOwner(leases.generate_owner_id(), worker), lease_seconds=seconds, tenant=tenant)
    partitions = pause.filter_unpaused(
        [Partition(ExecutorType.REMOTE, queue_name, limited) for limited in (False, True)]
    )
    with fairness.borrow_claimer() as fair_claimer:
        scheduler = PartitionScheduler(scope, fair_claimer=fair_claimer)
        scheduler.wake_in_random_order(partitions)
        runs = scheduler.claim_round(limit)
    if not runs:
        return []
    runs = _release_excess(scope.owner, runs)
    jobs = {
        job.id: job
        for job in database.get_queryset(Job).filter(querysets.InArray("id", (run.id for run in runs)))
    }
    for run in runs:
        if run.timeout is not None and run.timeout <= seconds:
            _extend_lease(jobs[run.id], scope.owner, seconds)
        if signals.job_started.has_receivers:
            signals.job_started.emit(Job, job=jobs[run.id])
    return [Lease(jobs[run.id], _get_signer(run.id).sign(f"{scope.owner.id:x}")) for run in runs]


def _release_excess(lease_owner: LeaseOwner, runs: list[ClaimedJob]) -> list[ClaimedJob]:
    """Return the `runs` that fit in MAX_BYTES with their owners' results, and release the others."""
    if not any(run.step_id for run in runs):
        return runs
    result_bytes = owners.measure_results(runs)
    kept = next(sizes.split_by_size(runs, lambda run: get_input_size([run]) + result_bytes[run.id]))
    claim.release_claims(lease_owner, runs[len(kept) :])
    return kept


def renew_lease(
    job_id: UUID, token: str, *, worker: str, seconds: float = 30, report: dict[str, Any] | None = None
) -> str:
    """Extend the lease and return the job's status. The worker must stop unless that is "running".

    `report` comes from `progress.build_progress`.
    """
    lease_owner, leased_job = _resolve_token(job_id, token, worker)
    job = leased_job.only("status", "started_at", "timeout").first()
    if job is None:
        raise StaleLease(job_id)
    if job.status in FINAL_STATUSES:
        return job.status
    if database.get_queryset(CancelRequest).filter(job_id=job_id).exists():
        _finalize_run(lease_owner, leased_job, failure=Failure(Outcome.CANCELLED, "Cancelled."))
    elif _has_timed_out(job, clock.now()):
        _finalize_run(lease_owner, leased_job, failure=_build_timeout_failure())
    elif _extend_lease(job, lease_owner, seconds):
        if report and (runs := get_running_jobs(leased_job)):
            runs[0].progress = report
            progress.save_progress(lease_owner, runs)
        return JobStatus.RUNNING.value
    status = database.get_queryset(Job).values_list("status", flat=True).get(id=job_id)
    if status == JobStatus.RUNNING:
        raise StaleLease(job_id)
    return status


def complete_job(job_id: UUID, token: str, result: Any = None, *, worker: str) -> None:
    """Record the result. Repeating it changes nothing, so a worker may resend after a lost reply."""
    lease_owner, leased_job = _resolve_token(job_id, token, worker)
    try:
        text = None if result is None else results.PLAIN.encode(result).text
    except results.UnstorableResult as error:
        raise InvalidOption("result", str(error)) from None
    if (
        not _finalize_run(lease_owner, leased_job, result=text)
        and not leased_job.filter(status=JobStatus.COMPLETED).exists()
    ):
        raise StaleLease(job_id)


def fail_job(
    job_id: UUID,
    token: str,
    error: str,
    *,
    worker: str,
    retryable: bool = True,
    retry_after: float | None = None,
    traceback: str = "",
) -> None:
    """Use an attempt. The job then retries by its backoff or `retry_after`, or becomes a dead letter."""
    failure = Failure(
        Outcome.FAILED,
        failures.sanitize_text(error, failures.MAX_MESSAGE_LENGTH) or "The worker gave no reason.",
        category=Category.UNKNOWN if retryable else Category.FATAL,
        traceback=failures.sanitize_text(traceback, failures.MAX_TRACEBACK_LENGTH),
        retryable=retryable,
        delay=retry_after,
    )
    if not _finalize_run(*_resolve_token(job_id, token, worker), failure=failure):
        raise StaleLease(job_id)


def get_expiry_times() -> QuerySet[Job, Any]:
    leased = Job.objects.filter(lease_expires_at__isnull=False)
    return leased.order_by("lease_expires_at").values_list("lease_expires_at")


def expire_leases(now: datetime) -> int:
    """Finalize the runs whose lease has expired: as timed out if the job's timeout passed, or as lost."""
    # Workers could send no heartbeat while the database was down.
    if sessions.has_server_started_within(timedelta(seconds=conf.get_settings().lease)):
        return 0
    expired_jobs = database.get_queryset(Job).filter(lease_expires_at__lte=now)
    due_jobs = expired_jobs.exclude(querysets.InArray("id", _deferrals.get_keys_in_backoff()))
    lease_owner_ids = dict(due_jobs.values_list("id", "holder")[:_EXPIRY_BATCH_SIZE])

    def expire_jobs(job_ids: list[UUID]) -> set[UUID]:
        ids_by_lease_owner: defaultdict[int, list[UUID]] = defaultdict(list)
        for job_id in job_ids:
            ids_by_lease_owner[lease_owner_ids[job_id] or 0].append(job_id)
        for lease_owner_id, group in ids_by_lease_owner.items():
            _expire_jobs(
                LeaseOwner(lease_owner_id, "remote"),
                expired_jobs.filter(querysets.InArray("id", group), holder=lease_owner_id),
            )
        return set(expired_jobs.filter(querysets.InArray("id", job_ids)).values_list("id", flat=True))

    return len(lease_owner_ids) - len(_deferrals.apply(expire_jobs, lease_owner_ids))


def _expire_jobs(lease_owner: LeaseOwner, expired_jobs: QuerySet[Job]) -> None:
    with database.atomic():
        # Locked, so that a late heartbeat either renews the lease first or finds it ended.
        locked = expired_jobs.select_for_update(skip_locked=True, no_key=True)
        jobs = {job.id: job for job in locked.only("started_at", "timeout", "lease_expires_at")}
        if not jobs:
            return
        runs = get_running_jobs(database.get_queryset(Job).filter(querysets.InArray("id", jobs)))
        for run in runs:
            job = jobs[run.id]
            run.failure = (
                _build_timeout_failure() if _has_timed_out(job, to_utc(job.lease_expires_at)) else leases.LOST
            )
        finalize.finalize_jobs(lease_owner, runs)
        if lost_ids := [run.id for run in runs if run.failure and run.failure.outcome == Outcome.LOST]:
            database.after_commit(
                lambda: signals.jobs_recovered.emit(Job, job_ids=lost_ids, worker=lease_owner.name)
            )


def _get_signer(job_id: UUID) -> signing.Signer:
    return signing.Signer(salt=f"django_flowq.lease.{job_id.hex}", sep=".")


def _resolve_token(job_id: UUID, token: str, worker: str) -> tuple[LeaseOwner, QuerySet[Job]]:
    """Return the lease owner of `token`, and a queryset of its job that is empty once it is reassigned.

    A finished job keeps its lease owner.
    """
    try:
        lease_owner_id = int(_get_signer(job_id).unsign(token), 16)
    except signing.BadSignature:
        raise StaleLease(job_id) from None
    return LeaseOwner(lease_owner_id, worker), database.get_queryset(Job).filter(
        id=job_id, holder=lease_owner_id
    )


def _finalize_run(
    lease_owner: LeaseOwner,
    leased_job: QuerySet[Job],
    result: str | None = None,
    failure: Failure | None = None,
) -> bool:
    # The payload is needed to remove its sensitive values from the failure.
    runs = get_running_jobs(leased_job, with_input=failure is not None)
    for run in runs:
        run.result, run.failure = result, failure
    return bool(runs) and not finalize.finalize_jobs(lease_owner, runs)


def _extend_lease(job: Job, lease_owner: LeaseOwner, seconds: float) -> bool:
    """Extend the lease, but never past the job's timeout, so that one index finds both expiries."""
    expires_at = min(filter(None, (clock.now() + timedelta(seconds=seconds), _get_timeout_deadline(job))))
    running = database.get_queryset(Job).filter(job_state.build_ownership_filter(lease_owner.id), id=job.id)
    return bool(running.update(lease_expires_at=expires_at))


def _get_timeout_deadline(job: Job) -> datetime | None:
    return None if job.timeout is None else to_utc(job.started_at) + timedelta(seconds=job.timeout)


def _has_timed_out(job: Job, timestamp: datetime) -> bool:
    return (deadline := _get_timeout_deadline(job)) is not None and deadline <= timestamp


def _build_timeout_failure() -> Failure:
    return failures.build_failure(JobTimedOut(), None)
