"""Converts a job to a `django.tasks` TaskResult, for the backend and its signals."""

import builtins
from contextlib import suppress
from datetime import datetime
from uuid import UUID

from django.tasks import TaskResult, TaskResultStatus
from django.tasks.base import TaskError
from django.tasks.exceptions import InvalidTask, InvalidTaskBackend, TaskResultDoesNotExist

from django_flowq import exceptions
from django_flowq.db import database
from django_flowq.integrations.django_tasks import AnyResult, AnyTask, django_tasks_by_name
from django_flowq.models import Attempt, Job, WorkerProcess
from django_flowq.models.attempt import Outcome
from django_flowq.models.job import JobStatus

_STATUSES = {
    JobStatus.PENDING.value: TaskResultStatus.READY,
    JobStatus.RETRYING.value: TaskResultStatus.READY,
    JobStatus.RUNNING.value: TaskResultStatus.RUNNING,
    JobStatus.COMPLETED.value: TaskResultStatus.SUCCESSFUL,
    JobStatus.FAILED.value: TaskResultStatus.FAILED,
    JobStatus.CANCELLED.value: TaskResultStatus.FAILED,
}
_ERROR_OUTCOMES = (Outcome.FAILED, Outcome.TIMED_OUT)


def load_result(result_id: object) -> AnyResult:
    try:
        job = database.get_queryset(Job).get(id=UUID(str(result_id).strip()))
    except ValueError, Job.DoesNotExist:
        raise TaskResultDoesNotExist(result_id) from None
    # Reading `job.task` imports its module, and so declares it.
    if job.task is None or job.task_name not in django_tasks_by_name:
        raise TaskResultDoesNotExist(
            f"{result_id} is a job of {job.task_name}, which is no Django task here."
        )
    return build_result(job)


def build_result(job: Job, task: AnyTask | None = None) -> AnyResult:
    attempts = _load_attempts(job)
    start_times = [attempt.started_at for attempt in attempts]
    workers = [attempt.worker for attempt in attempts]
    if job.status == JobStatus.RUNNING:
        start_times.append(job.started_at)
        owner = database.get_queryset(WorkerProcess).filter(id=job.holder or 0)
        workers.append(owner.values_list("name", flat=True).first() or str(job.holder))
    task = task or _rebuild_task(job)
    result: AnyResult = TaskResult(
        task=task,
        id=str(job.id),
        status=_STATUSES[job.status],
        enqueued_at=job.created_at,
        started_at=start_times[0] if start_times else None,
        last_attempted_at=start_times[-1] if start_times else None,
        finished_at=job.finished_at,
        args=job.payload["args"],
        kwargs=job.payload["kwargs"],
        backend=job.get_traits().get("backend") or task.backend,
        errors=_build_errors(job, attempts),
        worker_ids=workers,
    )
    # TaskResult is frozen, and gives a backend no other way to set this.
    object.__setattr__(result, "_return_value", job.result)
    return result


def _load_attempts(job: Job) -> list[Attempt]:
    """Return the attempts that called the function and had ended when `job` was read."""
    if not job.runs:
        return []
    ended = database.get_queryset(Attempt).filter(job_id=job.id, number__lte=job.runs)
    return list(ended.exclude(outcome=Outcome.HANDLER_MISSING))


def _rebuild_task(job: Job) -> AnyTask:
    task, run_after = django_tasks_by_name[job.task_name], job.get_traits().get("run_after")
    # The settings may have dropped its queue or backend since. The result can still be read.
    with suppress(InvalidTask, InvalidTaskBackend):
        return task.using(
            priority=job.priority,
            queue_name=job.queue_name,
            run_after=datetime.fromisoformat(run_after) if run_after else None,
            backend=job.get_traits().get("backend"),
        )
    return task


def _build_errors(job: Job, attempts: list[Attempt]) -> list[TaskError]:
    errors = [
        TaskError(
            exception_class_path=_get_exception_class_path(attempt.error or ""),
            traceback=attempt.traceback or attempt.error or "",
        )
        for attempt in attempts
        if attempt.outcome in _ERROR_OUTCOMES
    ]
    ended_by_error = job.status == JobStatus.FAILED and attempts and attempts[-1].outcome in _ERROR_OUTCOMES
    if _STATUSES[job.status] == TaskResultStatus.FAILED and not ended_by_error:
        # Callers read errors[-1] of any failed result, so add one for a cancellation or a crash.
        error_type = (
            exceptions.JobCancelled if job.status == JobStatus.CANCELLED else exceptions.JobNotCompleted
        )
        path = f"{error_type.__module__}.{error_type.__name__}"
        errors.append(TaskError(exception_class_path=path, traceback=job.error or ""))
    return errors


def _get_exception_class_path(summary: str) -> str:
    """Return the class path in an attempt's error, which omits the module if it is builtins or flowq's."""
    error_type = summary.partition(":")[0]
    if hasattr(builtins, error_type):
        return f"builtins.{error_type}"
    if hasattr(exceptions, error_type):
        return f"{exceptions.__name__}.{error_type}"
    return error_type if "." in error_type and " " not in error_type else "builtins.Exception"
