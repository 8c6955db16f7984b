"""OpenTelemetry middleware that links a job's runs to the span that enqueued it.

Projects list it in MIDDLEWARE.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from uuid import UUID

import msgspec
from django.db import connections

from django_flowq.db.database import get_alias
from django_flowq.exceptions import JobCancelled, Snooze, Suspended, WorkerStopping
from django_flowq.jobs import redaction
from django_flowq.jobs.context import Context
from django_flowq.tasks.task import Call

try:
    from opentelemetry import context as otel_context
    from opentelemetry import propagate, trace
except ImportError as error:
    raise ImportError("tracing needs opentelemetry-api: pip install 'django-flowq[otel]'") from error

METADATA_KEY = "otel"
_CONTROL_FLOW_EXCEPTIONS = (Snooze, Suspended, JobCancelled, WorkerStopping)


class TracingMiddleware:
    """List it first in FLOWQ["MIDDLEWARE"], in the web processes and the workers."""

    same_trace = True
    """Whether a run joins the trace that enqueued it.

    If false, it starts a new trace with a link to that one.
    """

    def __init__(self) -> None:
        self._tracer = trace.get_tracer("django_flowq")

    def enqueue(self, calls: list[Call], call_next: Callable[[list[Call]], list[UUID]]) -> list[UUID]:
        """Record one producer span for all of `calls`."""
        tasks = {call.task for call in calls}
        attributes: dict[str, Any] = _build_common_attributes("enqueue", "send")
        if len(queues := {task.options["queue_name"] for task in tasks}) == 1:
            attributes["messaging.destination.name"] = queues.pop()
        if len(calls) > 1:
            attributes["messaging.batch.message_count"] = len(calls)
        names = {task.name for task in tasks}
        name = f"enqueue {calls[0].task.name}" if len(names) == 1 else "enqueue"
        has_secrets = any(task.definition.sensitive for task in tasks)
        with self._start_span(name, has_secrets, kind=trace.SpanKind.PRODUCER, attributes=attributes) as span:
            job_ids = call_next(_inject_trace_context(calls))
            if len(job_ids) == 1:
                span.set_attribute("messaging.message.id", str(job_ids[0]))
            return job_ids

    def run(self, context: Context, call_next: Callable[[Context], Any]) -> Any:
        """Record a consumer span for the run.

        The handler's spans, including its enqueues, are its children.
        """
        producer_context = propagate.extract(_get_carrier(context), otel_context.Context())
        producer = trace.get_current_span(producer_context).get_span_context()
        # Attached, not only given as the parent, so that the handler sees the baggage.
        token = otel_context.attach(
            producer_context
            if self.same_trace
            else trace.set_span_in_context(trace.INVALID_SPAN, producer_context)
        )
        try:
            with self._start_span(
                f"run {context.task_name}",
                redaction.may_have_secrets(context._run),
                kind=trace.SpanKind.CONSUMER,
                attributes=_build_run_attributes(context),
                links=[trace.Link(producer)] if producer.is_valid else [],
            ):
                return call_next(context)
        finally:
            otel_context.detach(token)

    @contextmanager
    def _start_span(self, name: str, has_secrets: bool, **options: Any) -> Iterator[trace.Span]:
        with self._tracer.start_as_current_span(
            name, record_exception=False, set_status_on_exception=False, **options
        ) as span:
            try:
                yield span
            except BaseException as error:
                _record_exception(span, error, has_secrets)
                raise


def _build_common_attributes(operation_name: str, operation_type: str) -> dict[str, Any]:
    attributes: dict[str, Any] = {
        "messaging.system.name": "flowq",
        # Its name before the conventions renamed it. Backends that follow those versions require it.
        "messaging.system": "flowq",
        "messaging.operation.name": operation_name,
        "messaging.operation.type": operation_type,
    }
    database = connections.settings[get_alias()]
    if host := database["HOST"]:
        attributes["server.address"] = host
        if str(port := database["PORT"]).isdecimal():
            attributes["server.port"] = int(port)
    return attributes


def _build_run_attributes(context: Context) -> dict[str, Any]:
    return {
        **_build_common_attributes("run", "process"),
        "messaging.destination.name": context.queue_name,
        "messaging.message.id": str(context.job_id),
        "flowq.task": context.task_name,
        "flowq.attempt": context.attempt,
        **({"flowq.tenant": context.tenant} if context.tenant else {}),
    }


def _inject_trace_context(calls: list[Call]) -> list[Call]:
    carrier: dict[str, str] = {}
    propagate.inject(carrier)
    if not carrier:
        return calls
    # Calls that shared a Task object must still share one, to be inserted in bulk.
    call_by_task = {call.task: call for call in calls}
    traced = {task: call.with_metadata(**{METADATA_KEY: carrier}).task for task, call in call_by_task.items()}
    return [msgspec.structs.replace(call, task=traced[call.task]) for call in calls]


def _get_carrier(context: Context) -> dict[str, str]:
    """Return the stored trace headers. Metadata is untrusted, so ignore malformed values."""
    stored = context.metadata.get(METADATA_KEY)
    entries = stored.items() if isinstance(stored, dict) else ()
    return {key: value for key, value in entries if isinstance(value, str)}


def _record_exception(span: trace.Span, error: BaseException, has_secrets: bool) -> None:
    kind = type(error).__qualname__
    if isinstance(error, _CONTROL_FLOW_EXCEPTIONS):
        span.set_attribute("flowq.stopped_by", kind)
        return
    span.set_attribute("error.type", kind)
    span.set_status(trace.StatusCode.ERROR, kind)
    # The message may quote a sensitive argument.
    if not has_secrets:
        # An exception whose __str__ fails must not be replaced by that failure.
        with suppress(Exception):
            span.record_exception(error)
