"""Batch handlers: the items of one handler call, their outcomes, and splitting a failed batch.

`execute`, `finalize` and `cancel` call it. A `call` is the list of runs that one handler call serves.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any
from uuid import UUID

from django.db.models import QuerySet

from django_flowq.db import database, querysets
from django_flowq.db.records import ClaimedJob
from django_flowq.exceptions import InvalidPayload, PermanentError
from django_flowq.jobs import failures
from django_flowq.limits import keys
from django_flowq.models import Job
from django_flowq.models.attempt import Category, Outcome
from django_flowq.models.job import JobStatus
from django_flowq.tasks.definition import TaskDefinition

# A failed batch of 500 is retried as batches of 63, then 8, then 1.
_SPLIT_FACTOR = 8
_OUTAGE_CATEGORIES = (Category.TRANSIENT, Category.RATE_LIMIT)


def decode_items(
    call: list[ClaimedJob], definition: TaskDefinition, decode: Callable[[ClaimedJob], dict[str, Any]]
) -> list[Any]:
    """Return the handler's argument. An item that cannot be decoded fails individually, and is omitted."""
    items: list[Any] = []
    for run in call:
        try:
            items += decode(run).values()
        except InvalidPayload as error:
            _fail_item(run, definition, error)
    return items


def assign_item_results(call: list[ClaimedJob], definition: TaskDefinition, returned: Any) -> None:
    """Set the result or failure of each item that was passed to the handler."""
    passed_runs = [run for run in call if not run.failure]
    if returned is None:
        return
    if isinstance(returned, list | tuple) and len(returned) == len(passed_runs):
        returned = dict(enumerate(returned))
    if not isinstance(returned, Mapping) or not all(index in range(len(passed_runs)) for index in returned):
        result_error = PermanentError(
            "The work was done, but a batch's handler must return None, a list with an outcome for each "
            f"item, or a dict of outcomes by position. For {len(passed_runs)} items it returned another "
            f"{type(returned).__name__}."
        )
        returned = dict.fromkeys(range(len(passed_runs)), result_error)
    for index, outcome in returned.items():
        try:
            if isinstance(outcome, BaseException):
                _fail_item(passed_runs[index], definition, outcome)
            elif outcome is not None:
                passed_runs[index].result, passed_runs[index].result_types = definition.results.encode(
                    outcome
                )
        except PermanentError as error:
            _fail_item(passed_runs[index], definition, error)


def _fail_item(run: ClaimedJob, definition: TaskDefinition, error: BaseException) -> None:
    run.failure = failures.build_failure(error, definition)
    run.has_item_failure = True


def group_by_call(runs: list[ClaimedJob]) -> list[list[ClaimedJob]]:
    """Group `runs` by the handler call that served them."""
    calls: defaultdict[Any, list[ClaimedJob]] = defaultdict(list)
    for run in runs:
        batch_key = (run.task_name, run.gate, run.claimed_at)
        calls[batch_key if keys.is_batched(run.gate) else run].append(run)
    return list(calls.values())


def include_batch_members(running: QuerySet[Job]) -> list[tuple[Any, UUID]]:
    """Return (lease owner id, job id) for the `running` jobs and the other members of their batches."""
    columns = ("id", "holder", "gate", "task_name", "started_at")
    jobs = set(running.values_list(*columns))
    if calls := {job[1:] for job in jobs if keys.is_batched(job[2])}:
        owner_jobs = database.get_queryset(Job).filter(
            status=JobStatus.RUNNING, holder__in={call[0] for call in calls}
        )
        jobs.update(job for job in owner_jobs.values_list(*columns) if job[1:] in calls)
    return [(lease_owner_id, job_id) for job_id, lease_owner_id, *_ in jobs]


def get_shared_failures(runs: list[ClaimedJob]) -> dict[ClaimedJob, int]:
    """Return the runs that failed together, where any item may be the cause, each with their count."""
    counts: dict[ClaimedJob, int] = {}
    for call in group_by_call([run for run in runs if run.failure and keys.is_batched(run.gate)]):
        shared_runs = [run for run in call if not run.has_item_failure]
        outcomes = {run.failure.outcome for run in shared_runs if run.failure}
        if len(shared_runs) > 1 and outcomes & {Outcome.FAILED, Outcome.TIMED_OUT}:
            counts |= dict.fromkeys(shared_runs, len(shared_runs))
    return counts


def split_failed_batches(shared_failures: Mapping[ClaimedJob, int], runs: list[ClaimedJob]) -> None:
    """Reduce the batch size of the `runs` in `shared_failures`, until the failing item is isolated."""
    ids_by_limit_key = defaultdict(list)
    for run in runs if shared_failures else ():
        if run in shared_failures and run.gate and run.failure:
            is_outage = run.failure.outcome == Outcome.FAILED and run.failure.category in _OUTAGE_CATEGORIES
            if not (is_outage and run.failure.retryable):
                ids_by_limit_key[
                    keys.replace_batch_size(run.gate, math.ceil(shared_failures[run] / _SPLIT_FACTOR))
                ].append(run.id)
    for limit_key, job_ids in ids_by_limit_key.items():
        database.get_queryset(Job).filter(querysets.InArray("id", job_ids)).update(gate=limit_key)
