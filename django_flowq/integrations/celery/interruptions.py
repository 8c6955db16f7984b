"""Reports to Celery a job that ended outside Celery's tracer: cancelled, timed out, crashed or undecodable.

The report runs errbacks, hooks and signal receivers, so it is a job of its own.
"""

from collections.abc import Collection
from signal import SIGTERM
from typing import Any
from uuid import UUID

from billiard.einfo import ExceptionInfo
from celery import signals
from celery.app.task import Context
from celery.exceptions import NotRegistered, WorkerLostError
from kombu.exceptions import ContentDisallowed, DecodeError

from django_flowq.db import database, querysets
from django_flowq.integrations.celery import execute, followups, get_app
from django_flowq.integrations.celery.outbox import Outbox
from django_flowq.models import Attempt, Job
from django_flowq.models.attempt import Outcome
from django_flowq.models.job import JobStatus
from django_flowq.tasks.task import Call

PURGE_REASON = "Purged through Celery."


def build_report_calls(job_ids: Collection[UUID]) -> list[Call]:
    """Return a call for each of these jobs that has finished. As in Celery, a purge is not reported."""
    jobs = (
        database.get_queryset(Job)
        .filter(querysets.InArray("id", job_ids), finished_at__isnull=False)
        .exclude(task_name__startswith=followups.NAME_PREFIX)
    )
    return [
        followups.build_followup_call(report_interruption, queue_name, tenant, job_id=str(job_id))
        for job_id, queue_name, tenant, error in jobs.values_list("id", "queue_name", "tenant", "error")
        if error != PURGE_REASON
    ]


@followups.define_followup("report_interruption")
def report_interruption(outbox: Outbox, job_id: str) -> None:
    app = get_app()
    if (job := database.get_queryset(Job).filter(id=job_id).first()) is None:
        return
    message = execute.load_job_message(job.id, job.task_name, job.payload)
    try:
        request = execute.build_request(app.tasks.get(job.task_name) or app.Task(), message)
    except (ContentDisallowed, DecodeError) as error:
        app.backend.mark_as_failure(message.headers["id"], error)
        return
    outbox.serializer = execute.get_serializer_name(message)
    attempts = database.get_queryset(Attempt).filter(job_id=job.id)
    outcome = attempts.order_by("number").values_list("outcome", flat=True).last()
    if job.status == JobStatus.CANCELLED:
        _report_revocation(request, was_running=outcome == Outcome.CANCELLED)
    elif outcome == Outcome.TIMED_OUT:
        request.on_timeout(soft=False, timeout=job.timeout)
    else:
        is_missing = outcome == Outcome.HANDLER_MISSING
        try:
            raise NotRegistered(job.task_name) if is_missing else WorkerLostError(job.error)
        except NotRegistered, WorkerLostError:
            _report_failure(request, ExceptionInfo())


def _report_revocation(request: Any, was_running: bool) -> None:
    context = Context(request.request_dict)
    request.task.backend.mark_as_revoked(
        request.id, "terminated" if was_running else "revoked", context, request.store_errors
    )
    signals.task_revoked.send(
        request.task,
        request=context,
        terminated=was_running,
        signum=SIGTERM if was_running else None,
        expired=False,
    )


def _report_failure(request: Any, info: Any) -> None:
    """Not `request.on_failure`, which stores nothing for a task that Celery would deliver again."""
    error = info.exception.exc
    request.task.backend.mark_as_failure(
        request.id, error, request=Context(request.request_dict), store_result=request.store_errors
    )
    signals.task_failure.send(
        sender=request.task,
        task_id=request.id,
        exception=error,
        args=request.args,
        kwargs=request.kwargs,
        traceback=info.traceback,
        einfo=info,
    )
