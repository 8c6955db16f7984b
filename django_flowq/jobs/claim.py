"""Moves jobs from waiting to running, and back if they never start.

The worker's claimer, remote leases and `testing` call `claim_jobs`. The next step is `execute`.
"""

import logging
from collections import Counter, defaultdict
from collections.abc import Collection
from operator import attrgetter
from typing import NamedTuple
from uuid import UUID

from django_flowq import json_codec, signals
from django_flowq.db import database, job_state, locks, querysets
from django_flowq.db.partitions import Partition
from django_flowq.db.queries import claim, finalize, stages, tenants
from django_flowq.db.queries.claim import Claim, ClaimScope, Cursor
from django_flowq.db.queries.tenants import Quotas
from django_flowq.db.records import ClaimedJob, LeaseOwner, expand_batches
from django_flowq.events import wakeups
from django_flowq.jobs import deadlines, rows, transitions
from django_flowq.limits import admission, depth_counter, pause, rekeying
from django_flowq.models import Job
from django_flowq.models.job import WAITING_STATUSES, ExecutorType, JobStatus
from django_flowq.tasks import registry

logger = logging.getLogger("django_flowq")

_is_late = attrgetter("is_late")
_get_failure = attrgetter("failure")


class PreparedClaim(NamedTuple):
    claim: Claim
    limit: int


def get_active_partitions(executor_types: Collection[int]) -> set[Partition]:
    """Return the unpaused partitions that have due jobs. A claim from one may still return nothing."""
    return pause.filter_unpaused(
        claim.get_ready_partitions(executor_types) | admission.get_limited_partitions(executor_types)
    )


def get_top_priority(partition: Partition, tenant: str | None = None) -> int | None:
    """Return the priority of the job that a claim would take first, or None if it would take none."""
    if partition.limited:
        return admission.get_top_priority(partition, tenant)
    return claim.get_top_priority(partition, tenant)


def claim_jobs(
    partition: Partition,
    scope: ClaimScope,
    limit: int,
    after: Cursor | None = None,
    quotas: Quotas | None = None,
) -> list[ClaimedJob]:
    """Claim up to `limit` runs, or fewer if they reach MAX_BYTES. Jobs before `after` may be skipped.

    `quotas` divides the claim of an unlimited partition among tenants.
    """

    def claim_ready_jobs() -> list[ClaimedJob]:
        if quotas:
            return tenants.build_quota_claim(partition, scope, limit, quotas)()
        return claim.build_ready_claim(partition, scope, limit, after)()

    if partition.limited:
        runs = admission.claim_limited_jobs(partition, scope, limit)
    elif depth_counter.get_capacity(partition.queue_name):
        runs = _claim_with_depth_counter(partition, claim_ready_jobs)
    else:
        runs = claim_ready_jobs()
    return _prepare_runs(partition, scope, runs)


def _claim_with_depth_counter(partition: Partition, execute_claim: Claim) -> list[ClaimedJob]:
    if database.get_backend().has_global_write_lock and not claim.has_ready_jobs(partition):
        return []
    with locks.atomic_read_committed():
        runs = execute_claim()
        depth_counter.adjust_queue_depth(-1, [partition.queue_name] * len(runs))
    return runs


def prepare_claim(partition: Partition, scope: ClaimScope, limit: int) -> PreparedClaim | None:
    """Build a claim for this thread to execute later, or None unless it is one statement without a clock."""
    if (
        partition.limited
        or depth_counter.get_capacity(partition.queue_name)
        or scope.lease_seconds
        or not database.get_backend().has_server_clock
    ):
        return None
    execute_claim = claim.build_ready_claim(partition, scope, limit)
    return PreparedClaim(lambda: _prepare_runs(partition, scope, execute_claim()), limit)


def _prepare_runs(partition: Partition, scope: ClaimScope, runs: list[ClaimedJob]) -> list[ClaimedJob]:
    """Do the steps between the claim's commit and `execute_job`, and return the runs that may start."""
    all_runs = expand_batches(runs)
    if any(map(_get_failure, all_runs)):
        runs = _postpone_undecryptable_runs(partition, scope.owner, runs)
        all_runs = expand_batches(runs)
    if missed_ids := _find_missed_deadlines(all_runs):
        # All are released, because a batch may have lost its leader. The others are claimed again at once.
        release_claims(scope.owner, runs)
        deadlines.fail_missed_deadlines(missed_ids)
        return []
    if partition.runner != ExecutorType.REMOTE:
        _resolve_handlers(all_runs)
    if rekeyed_runs := rekeying.find_rekeyed_runs(partition, runs):
        # They are claimed again under their new limit keys.
        release_claims(scope.owner, list(rekeyed_runs))
        runs = [run for run in runs if run not in rekeyed_runs]
        all_runs = expand_batches(runs)
    transitions.apply_follow_ups(transitions.describe_claim(all_runs))
    _load_jobs_for_receivers(all_runs)
    return runs


def _postpone_undecryptable_runs(
    partition: Partition, lease_owner: LeaseOwner, runs: list[ClaimedJob]
) -> list[ClaimedJob]:
    """Record the failures that `decrypt_input` set, and release the rest of their batches. Return the others.

    The jobs wait for another worker, and use no attempt.
    """
    blocked_runs = {run for run in runs if any(map(_get_failure, expand_batches([run])))}
    members, runs_by_transition = expand_batches(list(blocked_runs)), defaultdict(list)
    for run in members:
        run.batch_members = None
        if run.failure:
            status = job_state.get_waiting_status(run.failures)
            runs_by_transition[finalize.Transition(status, run.failure.outcome)].append(run)
    with database.atomic():
        for transition, group in runs_by_transition.items():
            recorded = finalize.write_outcomes(lease_owner, transition, group)
            # `partition` is woken because a short claim would otherwise mean that it is empty.
            topics: set[wakeups.Topic] = {wakeups.MAINTENANCE_TOPIC, partition}
            transitions.apply_follow_ups(transitions.describe_outcome(transition, recorded, topics))
        release_claims(lease_owner, [run for run in members if not run.failure])
    for (task_name, message), job_count in Counter(
        (run.task_name, run.failure.message) for run in members if run.failure
    ).items():
        logger.error("%d job(s) of %s did not start. %s", job_count, task_name, message)
    return [run for run in runs if run not in blocked_runs]


def _find_missed_deadlines(runs: list[ClaimedJob]) -> list[UUID]:
    late_runs = filter(_is_late, runs)
    return [run.id for run in late_runs if not json_codec.decode(run.traits or "{}").get(rows.RUNS_IF_LATE)]


def _resolve_handlers(runs: list[ClaimedJob]) -> None:
    """Set each run's `definition`, unless this process has no handler for its task."""
    known_tasks = registry.tasks
    for run in runs:
        task = known_tasks.get(run.task_name) or registry.find_task(
            run.task_name, json_codec.decode(run.traits or "{}")
        )
        if task and not task.definition.remote:
            run.definition = task.definition


def _load_jobs_for_receivers(runs: list[ClaimedJob]) -> None:
    """Set each run's `job` in one query, if `job_started` has receivers."""
    if runs and signals.job_started.has_receivers:
        claimed_jobs = database.get_queryset(Job).filter(querysets.InArray("id", (run.id for run in runs)))
        job_by_id = {job.id: job for job in claimed_jobs}
        for run in runs:
            run.job = job_by_id.get(run.id)


def release_claims(lease_owner: LeaseOwner, runs: list[ClaimedJob]) -> None:
    """Return jobs whose handlers never started to the queue, without recording an Attempt."""
    if not runs:
        return
    for run in runs:
        run.is_released = True
    with database.atomic():
        released = stages.reset_claims(lease_owner, expand_batches(runs))
        transitions.apply_follow_ups(transitions.describe_release(released, runs))


def find_lost_runs(lease_owner: LeaseOwner, runs: list[ClaimedJob]) -> list[ClaimedJob]:
    """Return the `runs` whose claims the database lacks, as after a failover to a lagging replica."""
    if not runs:
        return []
    jobs = database.get_queryset(Job).filter(querysets.InArray("id", (run.id for run in runs)))
    states = {
        (job_id, run_count): state
        for job_id, run_count, *state in jobs.values_list("id", "runs", "status", "holder")
    }
    lost_runs = []
    # `ended_ns` is read after the query, because an outcome that was recorded meanwhile also ends a claim.
    for run in runs:
        status, lease_owner_id = states.get((run.id, run.runs), (None, None))
        if run.ended_ns:
            # If `lease_owner` claimed the job again, this run's outcome would pass the ownership check.
            is_lost = status in WAITING_STATUSES and not run.is_blocked_by_breaker
        else:
            is_lost = (status, lease_owner_id) != (JobStatus.RUNNING, lease_owner.id)
        if is_lost:
            lost_runs.append(run)
    return lost_runs
