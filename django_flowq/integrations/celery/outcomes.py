"""The outcome hook of Celery's jobs: it commits each run's outbox, and turns `Task.retry` into a retry."""

from contextlib import nullcontext
from dataclasses import replace
from uuid import UUID

from django_flowq import validators
from django_flowq.db import clock, database, job_state
from django_flowq.db.queries import celery as queries
from django_flowq.db.records import ClaimedJob, LeaseOwner
from django_flowq.integrations.celery import chords, followups, interruptions, messages, waiting
from django_flowq.integrations.celery.outbox import Outbox
from django_flowq.jobs.rows import enqueue_internal
from django_flowq.models import Job
from django_flowq.models.attempt import Outcome


def commit_outboxes(outboxes: list[Outbox]) -> None:
    """Write `outboxes` atomically, in the open transaction if there is one."""
    results: dict[str, queries.ResultRow] = {}
    for outbox in outboxes:
        for key, row in outbox.results.items():
            if key not in results or not results[key].is_success:
                results[key] = row
    calls = [call for outbox in outboxes for call in outbox.calls]
    with nullcontext() if database.get_connection().in_atomic_block else database.atomic():
        calls += chords.record_chord_changes(outboxes)
        if results:
            queries.upsert_results(results.values())
            waiting.notify_on_commit(results)
        enqueue_internal(calls)


class CeleryOutcomeHook:
    def prepare_outcomes(self, owner: LeaseOwner, runs: list[ClaimedJob]) -> None:
        for run in runs:
            if not run.failure or run.failure.outcome not in (Outcome.FAILED, Outcome.TIMED_OUT):
                continue
            if (outbox := _get_valid_outbox(run)) and outbox.retry_call:
                _prepare_retry(owner, run, outbox)
            elif not run.task_name.startswith(followups.NAME_PREFIX):
                # A replayed job has the `max_attempts` that the retries of the original left.
                run.failure = replace(run.failure, retryable=False)

    def record_outcomes(self, runs: list[ClaimedJob]) -> None:
        outboxes, unreported_ids = [], []
        for run in runs:
            if outbox := _get_valid_outbox(run):
                outboxes.append(outbox)
            # A cancellation may overrule a retry.
            if run.failure and (not outbox or outbox.retry_call):
                unreported_ids.append(run.id)
        commit_outboxes(outboxes)
        if unreported_ids:
            self.record_terminations(unreported_ids)

    def record_terminations(self, job_ids: list[UUID]) -> None:
        enqueue_internal(interruptions.build_report_calls(job_ids))


HOOK = CeleryOutcomeHook()


def _get_valid_outbox(run: ClaimedJob) -> Outbox | None:
    """Return the run's outbox, unless the run has an outcome other than the one that Celery handled."""
    outbox: Outbox | None = run.attachment
    if not outbox or not outbox.is_complete:
        return None
    return None if run.failure and (run.interruption or not outbox.has_raised) else outbox


def _prepare_retry(owner: LeaseOwner, run: ClaimedJob, outbox: Outbox) -> None:
    """Give the job one more attempt, with the arguments and options of the message that `retry` published."""
    assert run.failure and outbox.retry_call
    options = outbox.retry_call.task.options
    eta = options.get("run_after")
    delay = max(0.0, (validators.to_utc(eta) - clock.get_local_time()).total_seconds()) if eta else 0.0
    run.failure = replace(run.failure, retryable=True, delay=delay)
    payload = outbox.retry_call.arguments
    payload["message"][messages.FAILURE_COUNT] = run.failures + 1
    database.get_queryset(Job).filter(job_state.build_ownership_filter(owner.id, run.runs), id=run.id).update(
        payload=payload,
        max_attempts=run.failures + 2,
        **{name: options[name] for name in ("queue_name", "priority", "timeout")},
    )
