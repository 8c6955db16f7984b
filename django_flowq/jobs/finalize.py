"""Records outcomes: a running job becomes completed, waiting, cancelled, or failed with a dead letter.

The worker's recorder calls `finalize_jobs`, as do atomic handlers, lease recovery, remote leases and
`testing`.
"""

from collections import defaultdict
from datetime import timedelta
from uuid import UUID

from django.db.models import Min

from django_flowq import signals
from django_flowq.db import clock, database, querysets
from django_flowq.db.partitions import Partition
from django_flowq.db.queries.finalize import Transition, write_outcomes
from django_flowq.db.records import ClaimedJob, LeaseOwner
from django_flowq.events import publish, wakeups
from django_flowq.jobs import (
    batches,
    claim,
    dead_letters,
    ephemeral,
    failures,
    outcome_hooks,
    progress,
    redaction,
    retry_policy,
    transitions,
)
from django_flowq.jobs.dead_letters import FailedJob
from django_flowq.jobs.retry_policy import RetryDecision
from django_flowq.jobs.transitions import StateChange
from django_flowq.limits import breakers
from django_flowq.models import Attempt, CancelRequest, Job
from django_flowq.models.attempt import Outcome
from django_flowq.models.job import FINAL_STATUSES, JobStatus
from django_flowq.validators import to_utc

COMPLETION = Transition(JobStatus.COMPLETED.value, Outcome.COMPLETED.value)


class _Plan:
    """The writes that a list of outcomes requires."""

    def __init__(self) -> None:
        self.runs_by_transition: defaultdict[Transition, list[ClaimedJob]] = defaultdict(list)
        # By job id, the jobs that get a dead letter, and the wake-up topics of those that wait again.
        self.failed_jobs: dict[UUID, FailedJob] = {}
        self.topics: dict[UUID, wakeups.Topic] = {}

    def add_failure(self, run: ClaimedJob, job: Job, decision: RetryDecision) -> None:
        run.failure, transition = decision.failure, decision.transition
        self.runs_by_transition[transition].append(run)
        if decision.dead_letter_reason:
            self.failed_jobs[run.id] = FailedJob(job, decision.dead_letter_reason, decision.failure)
        elif transition.status not in FINAL_STATUSES:
            partition = Partition(transition.runner or job.runner, job.queue_name, job.gate is not None)
            self.topics[run.id] = wakeups.MAINTENANCE_TOPIC if decision.failure.delay else partition


def finalize_jobs(lease_owner: LeaseOwner, runs: list[ClaimedJob]) -> list[ClaimedJob]:
    """Record each run's `result` or `failure`. Return the runs whose jobs `lease_owner` no longer owns.

    Everything that follows from an outcome, such as a dead letter or a workflow's next step, commits with it.
    """
    if completed_runs := ephemeral.select_completed_runs(runs):
        deleted_runs = ephemeral.delete_running_jobs(lease_owner, completed_runs)
        transitions.apply_follow_ups(transitions.describe_outcome(COMPLETION, deleted_runs))
        if len(deleted_runs) == len(runs):
            return []
        deleted = set(deleted_runs)
        lost_runs = _record_outcomes(lease_owner, [run for run in runs if run not in deleted])
        ephemeral.delete_after_commit(set(completed_runs).difference(deleted, lost_runs))
        return lost_runs
    return _record_outcomes(lease_owner, runs)


def _record_outcomes(lease_owner: LeaseOwner, runs: list[ClaimedJob]) -> list[ClaimedJob]:
    _save_last_progress(lease_owner, runs)
    if any(
        run.failure or run.step_id or run.gate or run.attachment or (run.traits and run.is_child)
        for run in runs
    ):
        runs = _release_blocked_runs(lease_owner, runs)
        recorded = _finalize_in_transaction(lease_owner, runs)
    else:
        recorded = _finalize_plain_completions(lease_owner, runs)
    return _report_lost_claims(runs, recorded)


def _save_last_progress(lease_owner: LeaseOwner, runs: list[ClaimedJob]) -> None:
    if runs_with_progress := [run for run in runs if run.progress]:
        progress.save_progress(lease_owner, runs_with_progress)


def _release_blocked_runs(lease_owner: LeaseOwner, runs: list[ClaimedJob]) -> list[ClaimedJob]:
    """Release the runs that an open breaker kept from starting, which have no outcome. Return the others."""
    blocked_runs = [run for run in runs if run.is_blocked_by_breaker]
    claim.release_claims(lease_owner, blocked_runs)
    for run in blocked_runs:
        run.is_recorded = True
    return [run for run in runs if not run.is_blocked_by_breaker]


def _finalize_plain_completions(lease_owner: LeaseOwner, runs: list[ClaimedJob]) -> list[ClaimedJob]:
    """One statement with no transaction around it, because none of its follow-ups is transactional."""
    recorded = write_outcomes(lease_owner, COMPLETION, runs)
    transitions.apply_follow_ups(transitions.describe_outcome(COMPLETION, recorded))
    return recorded


def _finalize_in_transaction(lease_owner: LeaseOwner, runs: list[ClaimedJob]) -> list[ClaimedJob]:
    shared_failures = batches.get_shared_failures(runs)
    with database.atomic():
        for hook, hooked_runs in outcome_hooks.group_runs(runs).items():
            hook.prepare_outcomes(lease_owner, hooked_runs)
        plan = _plan_transitions(runs, shared_failures)
        recorded, changes = _write_transitions(lease_owner, plan, shared_failures)
        if failed_jobs := [plan.failed_jobs[run.id] for run in recorded if run.id in plan.failed_jobs]:
            dead_letters.create_dead_letters(failed_jobs)
        transitions.apply_follow_ups(*changes)
    breakers.mark_recorded(runs)
    return recorded


def _plan_transitions(runs: list[ClaimedJob], shared_failures: dict[ClaimedJob, int]) -> _Plan:
    """Group `runs` by transition, redacting each failure and applying the retry policy to it."""
    plan = _Plan()
    if completed_runs := [run for run in runs if not run.failure]:
        plan.runs_by_transition[COMPLETION] = completed_runs
    if not (failed_ids := [run.id for run in runs if run.failure]):
        return plan
    rows = database.get_queryset(Job).filter(querysets.InArray("id", failed_ids))
    jobs = {job.id: job for job in rows.defer("payload", "progress")}
    cancel_requests = database.get_queryset(CancelRequest).filter(querysets.InArray("job_id", failed_ids))
    cancel_reasons = dict(cancel_requests.values_list("job_id", "reason"))
    missing_durations = _load_missing_handler_durations(runs)
    redactors = dict(zip(jobs, redaction.load_redactors(list(jobs.values())), strict=True))
    for run in runs:
        if (failure := run.failure) and (job := jobs.get(run.id)):
            if redactor := redactors[run.id]:
                failure = failures.redact_failure(failure, redactor)
            decision = retry_policy.decide_retry(
                job, failure, cancel_reasons.get(run.id), missing_durations[run.id], run in shared_failures
            )
            plan.add_failure(run, job, decision)
    return plan


def _load_missing_handler_durations(runs: list[ClaimedJob]) -> defaultdict[UUID, timedelta]:
    """Return, by job id, the time since the first attempt that found no handler."""
    durations: defaultdict[UUID, timedelta] = defaultdict(timedelta)
    if job_ids := [run.id for run in runs if run.failure and run.failure.outcome == Outcome.HANDLER_MISSING]:
        now = clock.now()
        attempts = database.get_queryset(Attempt).filter(
            querysets.InArray("job_id", job_ids), outcome=Outcome.HANDLER_MISSING
        )
        for job_id, missing_since in attempts.values_list("job_id").annotate(Min("finished_at")).order_by():
            durations[job_id] = now - to_utc(missing_since)
    return durations


def _write_transitions(
    lease_owner: LeaseOwner, plan: _Plan, shared_failures: dict[ClaimedJob, int]
) -> tuple[list[ClaimedJob], list[StateChange]]:
    """Return the runs that passed the ownership check, and their state changes."""
    recorded, changes = [], []
    for transition, runs in plan.runs_by_transition.items():
        accepted = write_outcomes(lease_owner, transition, runs)
        topics: set[wakeups.Topic] = set()
        if transition.status not in FINAL_STATUSES:
            batches.split_failed_batches(shared_failures, accepted)
            topics = {plan.topics[run.id] for run in accepted}
        recorded += accepted
        changes.append(transitions.describe_outcome(transition, accepted, topics))
    return recorded, changes


def _report_lost_claims(runs: list[ClaimedJob], recorded: list[ClaimedJob]) -> list[ClaimedJob]:
    if len(recorded) == len(runs):
        return []
    lost_runs = list(set(runs).difference(recorded))
    publish.send_job_signal(signals.job_lost_claim, [run.id for run in lost_runs])
    return lost_runs
