"""Suspends and resumes jobs. `hooks`, `messages` and maintenance call it.

A suspended job is scheduled for SUSPENDED_RUN_AFTER, so no release promotes it. Its due time is in its
`Suspension`, and only this module makes it claimable again.

A message or a child's outcome commits with a `ResumeRequest`. The request is deleted only while its job is
locked and not running, and the job's waits are then evaluated. So a run either sees the event, or has
suspended before the evaluation.
"""

from collections.abc import Collection, Sequence
from datetime import datetime, timedelta
from functools import partial
from typing import Any
from uuid import UUID

import msgspec
from django.db.models import QuerySet

from django_flowq.db import clock, database, locks, querysets
from django_flowq.db.queries import checkpoints
from django_flowq.db.queries.checkpoints import IdleJob, StoredWaits
from django_flowq.db.records import ClaimedJob, Wait
from django_flowq.durable import child_links
from django_flowq.durable.history import MISMATCH
from django_flowq.events import wakeups
from django_flowq.jobs import leases, transitions
from django_flowq.models import Checkpoint, ChildLink, Job, ResumeRequest, Suspension, WorkerProcess
from django_flowq.models.attempt import CheckpointKind, CheckpointStatus
from django_flowq.models.job import SUSPENDED_RUN_AFTER, JobStatus
from django_flowq.validators import to_utc
from django_flowq.values import conversions

_BATCH_SIZE = 1_000
_MIN_RECHECK_DELAY = timedelta(seconds=5)
_MAX_RECHECK_DELAY = timedelta(minutes=10)


def get_waits(suspension: Suspension) -> list[Wait]:
    # The hooks, here and in `suspend_jobs`, convert freezegun's subclass of datetime.
    return msgspec.convert(suspension.waits, list[Wait], dec_hook=lambda cls, text: cls.fromisoformat(text))


def suspend_jobs(runs: Sequence[ClaimedJob]) -> None:
    now, job_ids = clock.now(), [run.id for run in runs]
    mismatched_ids = {run.id for run in runs if _has_kind(run.waits or (), MISMATCH)}
    start_times = (
        dict(_filter_suspensions(mismatched_ids).values_list("job_id", "created_at"))
        if mismatched_ids
        else {}
    )
    suspensions = []
    for run in runs:
        waits, created_at = run.waits or [], start_times.get(run.id, now)
        recheck_at = _get_recheck_time(created_at, now)
        due_times = [wait.due_at for wait in waits if wait.due_at]
        suspensions.append(
            Suspension(
                job_id=run.id,
                created_at=created_at,
                due_at=recheck_at if run.id in mismatched_ids else min(due_times, default=None),
                poll_at=recheck_at if _has_kind(waits, CheckpointKind.CHILDREN) else None,
                waits=msgspec.to_builtins(waits, enc_hook=conversions.encode_zoned),
            )
        )
    database.get_queryset(Suspension).bulk_create(
        suspensions,
        update_conflicts=True,
        unique_fields=["job"],
        update_fields=["created_at", "due_at", "poll_at", "waits"],
    )
    database.get_queryset(Job).filter(querysets.InArray("id", job_ids)).update(run_after=SUSPENDED_RUN_AFTER)


def delete_suspensions(job_ids: Collection[UUID]) -> None:
    if job_ids:
        checkpoints.delete_job_rows(Suspension, job_ids)


def request_resumption(job_ids: Collection[UUID]) -> None:
    """Have the waits of `job_ids` evaluated after the open transaction commits."""
    if job_ids:
        checkpoints.insert_resume_requests(job_ids)
        database.after_commit(partial(_process_own_requests, job_ids), job_ids)


def resume_or_request(job_id: UUID) -> None:
    """Like `request_resumption`, with one commit fewer. It locks, so the transaction must be flowq's."""
    if jobs := checkpoints.lock_idle_jobs([job_id]):
        _resume_satisfied(jobs, clock.estimate_now())
    else:
        request_resumption([job_id])


def _process_own_requests(job_ids: Collection[UUID]) -> None:
    """Resume without waiting for maintenance, which remains responsible for a running or locked job."""
    if _evaluate_jobs(job_ids, clock.estimate_now()) < len(job_ids):
        wakeups.notify_now([wakeups.MAINTENANCE_TOPIC])


def get_request_times() -> QuerySet[ResumeRequest, Any]:
    return _filter_processable(ResumeRequest.objects.all()).values_list("created_at")


def process_requests(now: datetime) -> int:
    requests = _filter_processable(database.get_queryset(ResumeRequest))
    return _evaluate_jobs(set(requests.values_list("job_id", flat=True)[:_BATCH_SIZE]), now)


def _filter_processable(requests: QuerySet[ResumeRequest]) -> QuerySet[ResumeRequest]:
    return requests.exclude(job__status=JobStatus.RUNNING).order_by("id")


def get_due_times() -> QuerySet[Suspension, Any]:
    return Suspension.objects.filter(due_at__isnull=False).order_by("due_at").values_list("due_at")


def resume_due_jobs(now: datetime) -> int:
    due = database.get_queryset(Suspension).filter(due_at__lte=now).order_by("due_at")
    return _evaluate_stored(list(due.values_list("job_id", flat=True)[:_BATCH_SIZE]), now)


def get_poll_times() -> QuerySet[Suspension, Any]:
    return Suspension.objects.filter(poll_at__isnull=False).order_by("poll_at").values_list("poll_at")


def poll_children(now: datetime) -> int:
    """Resume the parents whose children finished without notifying them."""
    due = database.get_queryset(Suspension).filter(poll_at__lte=now).order_by("poll_at")
    with locks.atomic_read_committed():
        suspensions = list(due.select_for_update(skip_locked=True)[:_BATCH_SIZE])
        job_ids = [suspension.job_id for suspension in suspensions]
        child_links.refresh_statuses(
            database.get_queryset(ChildLink).filter(querysets.InArray("job_id", job_ids))
        )
        for suspension in suspensions:
            suspension.poll_at = _get_recheck_time(suspension.created_at, now)
        database.get_queryset(Suspension).bulk_update(suspensions, ["poll_at"])
        request_resumption(job_ids)
    return len(suspensions)


def end_sleeps(job_ids: Collection[UUID]) -> int:
    now = clock.now()
    jobs = database.get_queryset(Job).filter(querysets.InArray("id", job_ids), run_after=SUSPENDED_RUN_AFTER)
    with database.atomic():
        locked_ids = list(jobs.order_by("id").select_for_update(no_key=True).values_list("id", flat=True))
        ended_ids = [
            suspension.job_id
            for suspension in _filter_suspensions(locked_ids)
            if _has_kind(get_waits(suspension), CheckpointKind.SLEEP, MISMATCH)
        ]
        database.get_queryset(Checkpoint).filter(
            querysets.InArray("job_id", ended_ids), kind=CheckpointKind.SLEEP, status=CheckpointStatus.WAITING
        ).update(due_at=now)
        _filter_suspensions(ended_ids).update(due_at=now)
        _evaluate_jobs(ended_ids, now)
    return len(ended_ids)


def find_outdated_workers() -> list[WorkerProcess]:
    """Return the live processes of releases that would run a resumed job without its durable steps."""
    if not checkpoints.has_outdated_workers():
        return []
    return [process for process in leases.get_active_leases() if not process.supports_durable]


def _evaluate_stored(job_ids: list[UUID], now: datetime) -> int:
    """Like `_evaluate_jobs`, but also delete the suspensions of jobs that a 0.1.2 process has deleted."""
    if (job_count := _evaluate_jobs(job_ids, now)) < len(job_ids):
        jobs = database.get_queryset(Job).filter(querysets.InArray("id", job_ids))
        delete_suspensions(set(job_ids).difference(jobs.values_list("id", flat=True)))
    return job_count


def _evaluate_jobs(job_ids: Collection[UUID], now: datetime) -> int:
    """Resume the `job_ids` that have a satisfied wait. Return the count of those not running or locked."""
    if not job_ids:
        return 0
    with locks.atomic_read_committed():
        if jobs := checkpoints.lock_idle_jobs(job_ids):
            checkpoints.delete_job_rows(ResumeRequest, [job.id for job in jobs])
            _resume_satisfied(jobs, now)
    return len(jobs)


def _resume_satisfied(locked_jobs: list[IdleJob], now: datetime) -> None:
    waits_by_job = checkpoints.load_waits([job.id for job in locked_jobs], now)
    satisfied_jobs = [
        job
        for job in locked_jobs
        if job.is_suspended and job.id in waits_by_job and _is_satisfied(job.id, waits_by_job[job.id])
    ]
    outdated_workers = find_outdated_workers() if satisfied_jobs else []
    partition_by_job = {
        job.id: job.partition
        for job in satisfied_jobs
        if not any(process.serves_queue(job.partition.queue_name) for process in outdated_workers)
    }
    if postponed_ids := [job.id for job in satisfied_jobs if job.id not in partition_by_job]:
        _filter_suspensions(postponed_ids).update(due_at=now + _MIN_RECHECK_DELAY)
    unsuspended_jobs = [job for job in locked_jobs if not job.is_suspended]
    ended_ids = waits_by_job.keys() & {*partition_by_job, *(job.id for job in unsuspended_jobs)}
    # The suspension of a mismatch is only disarmed, because its age sets the next delay.
    if mismatched_ids := {job_id for job_id in ended_ids if _has_kind(waits_by_job[job_id].waits, MISMATCH)}:
        _filter_suspensions(mismatched_ids).update(due_at=None, poll_at=None)
    delete_suspensions(ended_ids - mismatched_ids)
    if partition_by_job:
        checkpoints.make_claimable(partition_by_job)
    transitions.apply_follow_ups(
        transitions.describe_promotion(partition_by_job),
        # A claim may have skipped these jobs while they were locked.
        transitions.StateChange(topics={job.partition for job in unsuspended_jobs}),
    )


def _is_satisfied(job_id: UUID, stored: StoredWaits) -> bool:
    return stored.is_due or any(
        checkpoints.has_untaken_message(job_id, wait.topic)
        if wait.topic
        else wait.kind == CheckpointKind.CHILDREN and not checkpoints.has_open_links(job_id, wait.name)
        for wait in stored.waits
    )


def _filter_suspensions(job_ids: Collection[UUID]) -> QuerySet[Suspension]:
    return database.get_queryset(Suspension).filter(querysets.InArray("job_id", job_ids))


def _has_kind(waits: Collection[Wait], *kinds: str) -> bool:
    return any(wait.kind in kinds for wait in waits)


def _get_recheck_time(created_at: datetime, now: datetime) -> datetime:
    return now + min(max((now - to_utc(created_at)) / 2, _MIN_RECHECK_DELAY), _MAX_RECHECK_DELAY)
