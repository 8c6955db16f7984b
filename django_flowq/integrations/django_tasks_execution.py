"""Runs a `django.tasks` task as a job and sends Django's signals, for the backend in `django_tasks`.

Django's built-in receivers only log. If they are the only receivers, they get a result built without a query,
and only if a handler would emit the record. Other receivers get the stored result, and receive
`task_finished` after the outcome has committed.
"""

import logging
from typing import Any
from uuid import UUID

from asgiref.sync import sync_to_async
from django.conf import settings
from django.dispatch import Signal
from django.tasks import TaskContext, TaskResult, TaskResultStatus, task_backends
from django.tasks.signals import log_task_finished, log_task_started, task_finished, task_started
from django.utils.json import normalize_json
from django.utils.log import RequireDebugTrue

from django_flowq import signals
from django_flowq.integrations import django_tasks_results
from django_flowq.integrations.django_tasks import AnyResult, AnyTask, TaskBackend
from django_flowq.jobs.context import Context
from django_flowq.models import Job
from django_flowq.models.attempt import Category

_django_log = logging.getLogger("django.tasks")
_BUILTIN_RECEIVER_IDS = {id(log_task_started), id(log_task_finished)}
# Jobs for which this process must send `task_finished` once they complete or are cancelled.
_unreported_job_ids: set[UUID] = set()


def run_task(task: AnyTask, context: Context, args: list[Any], kwargs: dict[str, Any]) -> Any:
    context_args = _handle_start(task, context)
    try:
        value = task.func(*context_args, *args, **kwargs)
    finally:
        if context.cancelled:
            _defer_task_finished(context, signals.job_cancelled)
    return _handle_success(task, context, value)


async def arun_task(task: AnyTask, context: Context, args: list[Any], kwargs: dict[str, Any]) -> Any:
    context_args = (
        await sync_to_async(_handle_start)(task, context)
        if _needs_stored_result(task)
        else _handle_start(task, context)
    )
    try:
        value = await task.func(*context_args, *args, **kwargs)
    finally:
        if context.cancelled:
            _defer_task_finished(context, signals.job_cancelled)
    return _handle_success(task, context, value)


def send_task_finished(job: Job, exception: BaseException | None = None) -> None:
    _unreported_job_ids.discard(job.id)
    result = django_tasks_results.build_result(job)
    if exception is None:
        _send(task_finished, result)
        return
    # Receivers find the error in sys.exc_info(), as they do under Django's own backends.
    traceback = exception.__traceback__
    try:
        raise exception
    except BaseException:
        exception.__traceback__ = traceback
        _send(task_finished, result)


def _handle_start(task: AnyTask, context: Context) -> tuple[Any, ...]:
    """Send `task_started`, and return the arguments to pass before the caller's."""
    if not _needs_stored_result(task):
        _send_for_logging(task_started, task, context, TaskResultStatus.RUNNING)
        return ()
    result = django_tasks_results.load_result(context.job_id)
    _send(task_started, result)
    return (TaskContext(task_result=result),) if task.takes_context else ()


def _handle_success(task: AnyTask, context: Context, value: Any) -> Any:
    try:
        json_value = normalize_json(value)
    except (TypeError, ValueError, RecursionError) as error:
        # The function has already run, so do not retry it.
        error.category = Category.FATAL  # type: ignore[union-attr]
        raise
    if _has_custom_receivers(task_finished):
        _defer_task_finished(context, signals.job_completed)
    else:
        _send_for_logging(task_finished, task, context, TaskResultStatus.SUCCESSFUL)
    return json_value


def _defer_task_finished(context: Context, event: Signal) -> None:
    # Connect on demand, because a receiver makes the worker load every job with that outcome.
    event.connect(_send_if_unreported)
    _unreported_job_ids.add(context.job_id)


def _send_if_unreported(job: Job, **_: Any) -> None:
    if job.id in _unreported_job_ids:
        send_task_finished(job)


def _send(signal: Signal, result: AnyResult) -> None:
    sender = type(task_backends[result.task.backend])
    signal.send_robust(sender, task_result=result)


def _needs_stored_result(task: AnyTask) -> bool:
    return task.takes_context or _has_custom_receivers(task_started)


def _has_custom_receivers(signal: Signal) -> bool:
    return any(key[0] not in _BUILTIN_RECEIVER_IDS for key, *_ in signal.receivers)


def _emits_info_records(logger: logging.Logger | None) -> bool:
    """Return whether a handler emits INFO. Creating a record that is dropped costs more than a no-op job."""
    while logger:
        for handler in logger.handlers:
            if handler.level <= logging.INFO and (
                RequireDebugTrue not in map(type, handler.filters) or settings.DEBUG
            ):
                return True
        logger = logger.parent if logger.propagate else None
    return False


def _send_for_logging(signal: Signal, task: AnyTask, context: Context, status: TaskResultStatus) -> None:
    if not (_django_log.isEnabledFor(logging.INFO) and _emits_info_records(_django_log)):
        return
    result: AnyResult = TaskResult(
        task=task,
        id=str(context.job_id),
        status=status,
        backend=task.backend,
        enqueued_at=None,
        started_at=None,
        last_attempted_at=None,
        finished_at=None,
        args=[],
        kwargs={},
        errors=[],
        worker_ids=[],
    )
    signal.send_robust(TaskBackend, task_result=result)
