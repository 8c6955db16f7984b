"""`run_next` and `drain`, which a project's tests call to run jobs."""

from bisect import bisect
from collections import Counter
from collections.abc import Collection
from datetime import timedelta
from operator import itemgetter
from uuid import UUID

from django_flowq import validators
from django_flowq.db import clock, database, querysets
from django_flowq.db.records import ClaimedJob
from django_flowq.models import Job
from django_flowq.models.attempt import Outcome
from django_flowq.models.ids import new_id
from django_flowq.testing import time_travel
from django_flowq.testing.inline_worker import open_inline_worker


def run_next(queues: Collection[str] = ()) -> Job | None:
    """Run one due job and return it reloaded, or None if no job is due."""
    with open_inline_worker(queues) as worker:
        runs = worker.execute_next_job()
    if not runs:
        return None
    # The success of a job with retention=0 leaves no row to reload.
    identity = {name: getattr(runs[0], name) for name in ("id", "task_name", "queue_name", "tenant")}
    return database.get_queryset(Job).filter(id=runs[0].id).first() or Job(**identity, status="completed")


def drain(
    queues: Collection[str] = (),
    *,
    advance: bool | float | timedelta = False,
    schedules: bool = False,
    raise_errors: bool = False,
    limit: int = 10_000,
    max_depth: int = 200,
) -> list[Job]:
    """Run jobs until none is due, and return those that ran, reloaded.

    A duration for `advance` moves the clock that far, stopping at each retry, delay and timeout. True moves
    it until none is left, and fails after `max_depth` runs that each caused the next. The clock stays
    advanced until the test ends. `schedules` also fires schedules. `raise_errors` raises a handler's
    exception.
    """
    if schedules and advance is True:
        raise ValueError("With schedules=True, advance must be a duration: advance=True would never end.")
    final_offset, chains = None, None
    if advance is True:
        chains = _RunChains(validators.validate_count("max_depth", max_depth))
    else:
        # An offset and not a time, so that the time that handlers take is not deducted from the advance.
        final_offset = clock.offset + timedelta(seconds=validators.validate_seconds("advance", advance or 0))
    executed_ids: dict[UUID, None] = {}
    run_counts: Counter[str] = Counter()
    with open_inline_worker(queues, schedules, raise_errors) as worker:
        for _ in range(limit + 1):
            if runs := worker.execute_next_job():
                executed_ids.update(dict.fromkeys(run.id for run in runs))
                run_counts[runs[0].task_name] += 1
                if chains:
                    chains.add_runs(runs)
            elif not (advance and time_travel.advance_clock(worker.next_due_at, final_offset)):
                return _load_jobs(executed_ids)
    raise AssertionError(
        f"Jobs were still due after limit={limit:,} iterations. A job may snooze or enqueue in a loop. "
        f"The tasks with the most runs: {dict(run_counts.most_common(3))}."
    )


def _load_jobs(job_ids: Collection[UUID]) -> list[Job]:
    jobs = {job.id: job for job in database.get_queryset(Job).filter(querysets.InArray("id", job_ids))}
    return [jobs[job_id] for job_id in job_ids if job_id in jobs]


class _RunChains:
    """Detects endless work by its depth: the number of consecutive runs that each caused the next.

    Many independent jobs have a depth of one. Retries and a workflow's steps are finite, and add no depth.
    """

    def __init__(self, max_depth: int) -> None:
        self._max_depth = max_depth
        self._depth_by_job: dict[UUID, int] = {}
        # An id generated after each handler call, and that call's depth. Ids ascend within a process, so the
        # first of these above a job's id belongs to the call that enqueued it.
        self._boundaries = [(new_id(), 0)]

    def add_runs(self, runs: list[ClaimedJob]) -> None:
        for run in runs:
            is_retry = run.failure is not None and run.failure.outcome in (Outcome.FAILED, Outcome.TIMED_OUT)
            is_first_step_run = run.step_id is not None and run.id not in self._depth_by_job
            depth = self._get_previous_depth(run.id) + (not is_retry and not is_first_step_run)
            if depth > self._max_depth:
                raise AssertionError(self._describe_loop(run))
            self._depth_by_job[run.id] = depth
        self._boundaries.append((new_id(), max(self._depth_by_job[run.id] for run in runs)))

    def _get_previous_depth(self, job_id: UUID) -> int:
        if job_id in self._depth_by_job:
            return self._depth_by_job[job_id]
        index = bisect(self._boundaries, job_id, key=itemgetter(0))
        return self._boundaries[index][1] if index < len(self._boundaries) else 0

    def _describe_loop(self, run: ClaimedJob) -> str:
        cause = (
            f"job {run.id} of {run.task_name} snoozes or suspends in a loop"
            if run.id in self._depth_by_job
            else f"jobs enqueue {run.task_name} in a loop"
        )
        job = database.get_queryset(Job).filter(id=run.id).first()
        reason = f" {job.waiting_reason}" if job and job.is_suspended else ""
        return (
            f"drain(advance=True) does not end: {cause}, and work was still due after "
            f"max_depth={self._max_depth} consecutive runs. Pass a duration, or a larger max_depth."
            f"{reason}"
        )
