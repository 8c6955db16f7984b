"""The retry policy: whether a run that did not complete is retried, cancelled or failed, for `finalize`."""

from dataclasses import replace
from datetime import timedelta
from typing import NamedTuple

from django_flowq.db import job_state
from django_flowq.db.queries.finalize import Transition
from django_flowq.db.records import Failure
from django_flowq.limits import keys
from django_flowq.models import Job
from django_flowq.models.attempt import Outcome
from django_flowq.models.dead_letter import Reason
from django_flowq.models.job import ExecutorType, JobStatus

LOSSES_BEFORE_ISOLATION = 2
MAX_LOSSES = 5
MISSING_HANDLER_TIMEOUT = timedelta(hours=1)


class RetryDecision(NamedTuple):
    transition: Transition
    failure: Failure
    dead_letter_reason: Reason | None = None


def decide_retry(
    job: Job,
    failure: Failure,
    cancel_reason: str | None,
    missing_handler_duration: timedelta,
    is_shared: bool,
) -> RetryDecision:
    """Return the transition of `job` after `failure`, with the failure to store.

    `cancel_reason` is None unless cancellation was requested. `is_shared` means that a whole batch failed,
    possibly because of another item.
    """
    if failure.outcome == Outcome.CANCELLED and cancel_reason is None and keys.is_batched(job.gate):
        failure = Failure(Outcome.INTERRUPTED, "Another job of its batch was cancelled.")
    outcome = failure.outcome
    if cancel_reason is not None or outcome == Outcome.CANCELLED:
        if outcome == Outcome.CANCELLED or outcome not in (Outcome.FAILED, Outcome.TIMED_OUT):
            failure = replace(failure, message=cancel_reason or failure.message, error_type="")
        return RetryDecision(Transition(JobStatus.CANCELLED, outcome), failure)
    if outcome in (Outcome.FAILED, Outcome.TIMED_OUT):
        return _decide_after_error(job, failure, is_shared)
    if outcome in (Outcome.LOST, Outcome.INTERRUPTED):
        return _decide_after_loss(job, failure)
    if outcome == Outcome.SUSPENDED:
        return RetryDecision(Transition(JobStatus.PENDING, outcome), failure)
    if outcome == Outcome.HANDLER_MISSING:
        if missing_handler_duration >= MISSING_HANDLER_TIMEOUT:
            return RetryDecision(Transition(JobStatus.FAILED, outcome), failure, Reason.HANDLER_NOT_FOUND)
        failure = replace(failure, delay=min(max(1.0, missing_handler_duration.total_seconds() / 2), 120.0))
    return RetryDecision(Transition(job_state.get_waiting_status(job.failures), outcome), failure)


def _decide_after_error(job: Job, failure: Failure, is_shared: bool) -> RetryDecision:
    if failure.retryable and job.failures + 1 < job.max_attempts:
        delay = job.backoff.delay(job.failures + 1) if failure.delay is None else failure.delay
        executor_type = _get_isolated_executor(job) if failure.isolate else None
        return RetryDecision(
            Transition(JobStatus.RETRYING, failure.outcome, True, runner=executor_type),
            replace(failure, delay=delay),
        )
    if is_shared:
        # An item fails permanently only in a batch of one.
        return RetryDecision(
            Transition(job_state.get_waiting_status(job.failures), failure.outcome),
            replace(failure, retryable=False, delay=None),
        )
    reason = Reason.MAX_ATTEMPTS_EXCEEDED if failure.retryable else Reason.NON_RETRYABLE
    return RetryDecision(Transition(JobStatus.FAILED, failure.outcome, uses_attempt=True), failure, reason)


def _decide_after_loss(job: Job, failure: Failure) -> RetryDecision:
    """A loss uses no attempt. Repeated losses isolate the job first, so that it fails only for its own."""
    is_loss = failure.outcome == Outcome.LOST
    loss_count = job.losses + is_loss
    if job.get_traits().get("at_most_once") or loss_count >= MAX_LOSSES:
        return RetryDecision(
            Transition(JobStatus.FAILED, failure.outcome, is_loss=is_loss), failure, Reason.WORKER_CRASHED
        )
    executor_type = (
        _get_isolated_executor(job) if failure.isolate or loss_count >= LOSSES_BEFORE_ISOLATION else None
    )
    return RetryDecision(
        Transition(
            job_state.get_waiting_status(job.failures), failure.outcome, is_loss=is_loss, runner=executor_type
        ),
        failure,
    )


def _get_isolated_executor(job: Job) -> ExecutorType | None:
    return None if job.runner == ExecutorType.REMOTE else ExecutorType.ISOLATED
