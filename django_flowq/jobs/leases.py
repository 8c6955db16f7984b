"""The leases of worker processes, and lease recovery, which reclaims a dead process's jobs.

The supervisor opens, renews and releases its processes' leases, and recovers those of other workers.
"""

import secrets
from collections.abc import Callable, Collection
from datetime import timedelta
from typing import Any

from django_flowq import conf, signals
from django_flowq.db import clock, database, leases, sessions
from django_flowq.db.leases import get_leases
from django_flowq.db.queries import claim
from django_flowq.db.records import ClaimedJob, Failure, LeaseOwner
from django_flowq.jobs import finalize
from django_flowq.jobs.claim import release_claims
from django_flowq.jobs.deferrals import RunDeferrals
from django_flowq.models import Job, WorkerProcess
from django_flowq.models.attempt import Outcome
from django_flowq.models.job import JobStatus
from django_flowq.validators import to_utc

LOST = Failure(Outcome.LOST, "The worker stopped answering while it held this job.")

_deferrals = RunDeferrals()


def generate_owner_id() -> int:
    return secrets.randbits(62) + 1


def open_lease(lease_owner: LeaseOwner, **description: Any) -> None:
    now = clock.now()
    lease = WorkerProcess(
        id=lease_owner.id,
        name=lease_owner.name,
        started_at=now,
        expires_at=now + _get_lease_duration(),
        supports_durable=True,
        **description,
    )
    with database.atomic():
        database.get_queryset(WorkerProcess).bulk_create([lease], ignore_conflicts=True)


def renew_leases(lease_owner_ids: Collection[int]) -> set[int]:
    """Extend the leases of `lease_owner_ids`, and return the ids of those that no longer exist."""
    database.get_backend().extend_leases(lease_owner_ids, clock.now() + _get_lease_duration())
    return set(lease_owner_ids).difference(
        database.get_queryset(WorkerProcess).filter(id__in=lease_owner_ids).values_list("id", flat=True)
    )


def get_active_leases() -> list[WorkerProcess]:
    now = clock.now()
    return [lease for lease in leases.get_leases() if to_utc(lease.expires_at) >= now]


def _mark_all_lost(runs: list[ClaimedJob]) -> None:
    for run in runs:
        run.failure = LOST


def release_lease(
    lease_owner: LeaseOwner, assign_crash_failures: Callable[[list[ClaimedJob]], None] = _mark_all_lost
) -> bool:
    """Close the lease of a dead process. `assign_crash_failures` sets the failure of each started run.

    Return False if the call must be repeated, because the process's queries are still ending or one of its
    jobs is locked.
    """
    if not leases.terminate_sessions(lease_owner.id):
        return False
    runs = claim.get_running_jobs(database.get_queryset(Job).filter(holder=lease_owner.id))
    assign_crash_failures(runs)
    rejected_runs: set[ClaimedJob] = set()

    def recover_runs(group: list[ClaimedJob]) -> None:
        release_claims(lease_owner, [run for run in group if run.failure is None])
        if started_runs := [run for run in group if run.failure]:
            rejected_runs.update(finalize.finalize_jobs(lease_owner, started_runs))

    if not (deferred := set(_deferrals.apply_to_runs(recover_runs, runs))):
        # Last, or another worker would find jobs with no lease, and record a timeout among them as a loss.
        leases.remove_lease(lease_owner.id)
    if recovered_ids := [run.id for run in runs if run not in rejected_runs and run not in deferred]:
        database.after_commit(
            lambda: signals.jobs_recovered.emit(Job, job_ids=recovered_ids, worker=lease_owner.name)
        )
    return not deferred


def get_expired_owners() -> list[LeaseOwner]:
    """Return each lease owner whose lease has expired, or that has running jobs and no lease."""
    running = database.get_queryset(Job).filter(status=JobStatus.RUNNING, lease_expires_at=None)
    # In this order, because a lease is opened before anything is claimed under it.
    lease_owner_ids = set(running.values_list("holder", flat=True).distinct())
    now, leases = clock.now(), get_leases()
    ids_without_lease = lease_owner_ids.difference(lease.id for lease in leases)
    expired = [LeaseOwner(lease.id, lease.name) for lease in leases if to_utc(lease.expires_at) < now]
    return expired + [
        LeaseOwner(lease_owner_id, "unknown") for lease_owner_id in ids_without_lease if lease_owner_id
    ]


def recover_lease(lease_owner: LeaseOwner) -> bool:
    """Release an expired lease's jobs, unless its owner may still renew it. False means retry later."""
    if sessions.has_server_started_within(_get_lease_duration()):
        return False
    leases.remove_lease(lease_owner.id, if_expired_by=clock.now())
    return database.get_queryset(WorkerProcess).filter(id=lease_owner.id).exists() or release_lease(
        lease_owner
    )


def _get_lease_duration() -> timedelta:
    return timedelta(seconds=conf.get_settings().lease)
