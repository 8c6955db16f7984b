"""Runs a job's message through Celery's own tracer, and converts the tracer's result to the job's outcome."""

import logging
import os
import time
from contextlib import suppress
from functools import wraps
from typing import Any
from uuid import UUID

from celery import signals, states
from celery.app import trace
from celery.exceptions import Reject
from celery.utils.imports import symbol_by_name
from celery.utils.log import get_logger
from celery.utils.saferepr import saferepr
from celery.worker.request import Request
from kombu import serialization

from django_flowq import json_codec
from django_flowq.db.records import ClaimedJob
from django_flowq.exceptions import JobCancelled, Snooze
from django_flowq.integrations.celery import get_app, messages, revocations, time_limits, worker
from django_flowq.integrations.celery.outbox import Outbox, current_outbox
from django_flowq.tasks.arguments import OutdatedHandler

# The logger on which Celery's worker announces a message.
logger = get_logger("celery.worker.strategy")

_MAX_DISPLAYED_RESULT_LENGTH = 65_536


def run_message(run: ClaimedJob, payload: messages.Payload) -> None:
    """Raise whatever gives the job the outcome that corresponds to the task's state."""
    if (task := get_app().tasks.get(run.task_name)) is None:
        raise OutdatedHandler(f"This worker has no Celery task named {run.task_name!r}.")
    worker.check_pool()
    message = load_job_message(run.id, run.task_name, payload)
    message.delivery_info["redelivered"] = run.runs > run.failures
    # Counted from the job's failures, so that a replay, which has none, gets all its retries again.
    counted_failures = (payload["message"] or {}).get(messages.FAILURE_COUNT, 0)
    retry_count = message.headers["retries"] = (
        (message.headers.get("retries") or 0) - counted_failures + run.failures
    )
    request = build_request(task, message)
    outbox = run.attachment = Outbox(run, request.id, retry_count, get_serializer_name(message))
    with current_outbox.set(outbox):
        if _is_revoked(request, outbox):
            error: BaseException | None = JobCancelled()
        else:
            _announce_request(request)
            error = _trace_request(request, outbox)
    outbox.has_raised, outbox.is_complete = error is not None, True
    if error:
        raise error


def load_job_message(job_id: UUID, task_name: str, payload: messages.Payload) -> Any:
    """Return the job's message. A job that was enqueued through flowq has no headers of its own."""
    message = messages.load_message(get_app(), payload)
    message.headers = {"id": payload.get("id") or str(job_id), "task": task_name} | message.headers
    return message


def build_request(task: Any, message: Any) -> Any:
    """Return Celery's `Request`, or the task's subclass of it. Raises ContentDisallowed and DecodeError."""
    request = symbol_by_name(task.Request)(message, app=task.app, task=task, hostname=worker.get_node_name())
    request.request_dict.update(message.payload[2] or {}, is_eager=False)
    return request


def get_serializer_name(message: Any) -> str | None:
    name: str | None = serialization.registry.type_to_name.get(message.content_type)
    return name


def _is_revoked(request: Any, outbox: Outbox) -> bool:
    revocations.refresh_revocations(is_urgent=bool(request.stamped_headers))
    outbox.is_open = True
    is_revoked = outbox.is_open = bool(request.revoked())
    return is_revoked


def _announce_request(request: Any) -> None:
    if logger.isEnabledFor(logging.INFO):
        details = {"id": request.id, "name": request.name, "eta": request.eta}
        details |= {"args": request.argsrepr, "kwargs": request.kwargsrepr}
        logger.info(trace.LOG_RECEIVED, details, extra={"data": details})
    if signals.task_received.receivers:
        signals.task_received.send(sender=worker.get_controller(), request=request)


def _trace_request(request: Any, outbox: Outbox) -> BaseException | None:
    """Run the task, and return the exception that the handler must raise, if any."""
    task = request.task
    # The base class's callbacks only serve Celery's worker.
    has_callbacks = type(request) is not Request
    if has_callbacks:
        request.on_accepted(os.getpid(), time.monotonic())
    outbox.pending_request = request
    value, info, runtime, text = _get_tracer(task)(
        request.id, request.args, request.kwargs, request.request_dict
    )
    state = info.state if info else states.SUCCESS
    if state != states.RETRY and outbox.retry_call:
        # The task called `retry(throw=False)`, or caught `Retry`.
        outbox.calls.append(outbox.retry_call)
        outbox.retry_call = None
    if has_callbacks or state == states.REJECTED:
        request.on_success((bool(info), value if info else text, runtime))
    if state == states.SUCCESS and not request.ignore_result:
        assert outbox.run
        outbox.run.result = _format_result(value)
    if state in (states.SUCCESS, states.IGNORED):
        return None
    error: BaseException = info.retval
    if isinstance(error, Reject) and error.requeue and task.acks_late:
        return Snooze(0)
    return (state == states.RETRY and info.retval.exc) or error


def _format_result(value: Any) -> str | None:
    """Return JSON for the job's `result`, which is for display. The result backend has the value itself."""
    if value is None:
        return None
    with suppress(*json_codec.ERRORS):
        if len(text := json_codec.encode_strict(value)) <= _MAX_DISPLAYED_RESULT_LENGTH:
            return text
    return json_codec.encode(ascii(saferepr(value, maxlen=1024))[1:-1])


def _get_tracer(task: Any) -> Any:
    if (tracer := vars(task).get("flowq_tracer")) is None:
        trace.setup_worker_optimizations(task.app, worker.get_node_name())
        _wrap_body(type(task))
        # Through the module, because Sentry and other tools replace the function there.
        tracer = trace.build_tracer(task.name, task, hostname=worker.get_node_name(), app=task.app)
        task.flowq_tracer = tracer
    return tracer


def _wrap_body(task_class: Any) -> None:
    """Have the outbox open when the task's body ends or replaces itself. Celery has no hook at that point."""
    if "flowq_is_wrapped" in vars(task_class):
        return
    task_class.flowq_is_wrapped = True
    call, on_replace = task_class.__call__, task_class.on_replace

    @wraps(call)
    def call_body(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        outbox = current_outbox.get()
        if not (outbox and (request := outbox.pending_request) and request.task is self):
            return call(self, *args, **kwargs)
        outbox.pending_request = None
        try:
            if soft_time_limit := request.time_limits[1] or self.soft_time_limit:
                with time_limits.enforce_soft_limit(request, soft_time_limit):
                    return call(self, *args, **kwargs)
            return call(self, *args, **kwargs)
        finally:
            outbox.is_open = True

    @wraps(on_replace)
    def publish_replacement(self: Any, sig: Any) -> Any:
        if (outbox := current_outbox.get()) and self.request.id == outbox.task_id:
            outbox.is_open = True
        return on_replace(self, sig)

    task_class.__call__, task_class.on_replace = call_body, publish_replacement
