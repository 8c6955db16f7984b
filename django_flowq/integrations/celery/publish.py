"""Stores a task message as a job. The transport calls it for each queue that the message is routed to."""

import threading
from datetime import datetime
from functools import lru_cache
from typing import Any
from uuid import uuid4

from celery.utils.time import maybe_make_aware
from msgspec.structs import replace

from django_flowq.db import database
from django_flowq.exceptions import InvalidOption
from django_flowq.integrations.celery import get_app, messages, tasks
from django_flowq.integrations.celery.blocking import allow_in_event_loop
from django_flowq.integrations.celery.outbox import current_outbox
from django_flowq.jobs.enqueue import enqueue, enqueue_many
from django_flowq.models import Job
from django_flowq.tasks.task import Call, Task
from django_flowq.tasks.tenant_context import get_current_tenant

PUBLISH_MARKER = uuid4()
"""`database.is_uncommitted` is true of it while the open transaction has published a message."""

# Only kombu's Redis transport reads these, and on Redis a lower priority runs first.
_REDIS_PRIORITY_OPTIONS = frozenset({"priority_steps", "queue_order_strategy"})


_HEADER_BATCH_SIZE = 200
# A header whose publication raised is never ended, so the oldest are discarded.
_MAX_OPEN_HEADERS = 32


class _ThreadState(threading.local):
    def __init__(self) -> None:
        # By group id, the unstored calls of each chord header that this thread is publishing.
        self.header_calls: dict[str, list[Call]] = {}


_thread = _ThreadState()


def begin_header(group_id: str) -> None:
    """Store the messages of `group_id` in batches until `end_header`, rather than with a commit for each."""
    if len(_thread.header_calls) >= _MAX_OPEN_HEADERS:
        del _thread.header_calls[next(iter(_thread.header_calls))]
    _thread.header_calls[group_id] = []


def end_header(group_id: str) -> None:
    if calls := _thread.header_calls.pop(group_id, None):
        _enqueue_calls(calls)


def publish_message(queue_name: str, raw: messages.RawMessage) -> None:
    headers = raw["headers"]
    if "task" not in headers or "id" not in headers:
        raise InvalidOption(
            "task_protocol", f"flowq:// carries only Celery tasks in protocol 2. Queue: {queue_name!r}."
        )
    call = _build_call(queue_name, raw)
    outbox, is_unique = current_outbox.get(), call.task.definition.unique is not None
    if outbox and (headers["id"], headers.get("retries")) == (outbox.task_id, outbox.retry_count + 1):
        outbox.retry_call = call
    elif outbox and outbox.is_open:
        outbox.calls.append(call)
    elif (calls := _thread.header_calls.get(headers.get("group"))) is not None and not is_unique:
        calls.append(call)
        if len(calls) >= _HEADER_BATCH_SIZE:
            _enqueue_calls(calls)
            calls.clear()
    elif _enqueue_call(call).is_duplicate and is_unique:
        get_app().backend.mark_as_revoked(headers["id"], "duplicate")


@allow_in_event_loop
def _enqueue_call(call: Call) -> Job:
    _mark_transaction()
    return enqueue(call)


@allow_in_event_loop
def _enqueue_calls(calls: list[Call]) -> None:
    _mark_transaction()
    enqueue_many(calls)


def _mark_transaction() -> None:
    if database.get_connection().in_atomic_block:
        database.after_commit(lambda: None, [PUBLISH_MARKER])


def _build_call(queue_name: str, raw: messages.RawMessage) -> Call:
    app, headers, properties = get_app(), raw["headers"], raw["properties"]
    task = tasks.get_task(headers["task"])
    call = messages.build_call(task, raw)
    priority = int(properties.get("priority") or 0)
    if priority and not _REDIS_PRIORITY_OPTIONS.isdisjoint(app.conf.broker_transport_options):
        priority = -priority
    time_limit, _ = headers.get("timelimit") or (None, None)
    tenant = properties.get("tenant") or tasks.get_tenant(task.name, lambda: call.arguments)
    if tenant is None:
        # Resolved now, because the worker inserts an outbox's calls after the handler has returned.
        tenant = get_current_tenant() or None
    if tenant is None and (outbox := current_outbox.get()) and outbox.run:
        tenant = outbox.run.tenant
    task = _configure_task(task, queue_name, priority, time_limit or task.option_overrides["timeout"], tenant)
    if eta := headers.get("eta"):
        task = task.using(run_after=maybe_make_aware(datetime.fromisoformat(eta), app.timezone))
    return replace(call, task=task)


@lru_cache(maxsize=1024)
def _configure_task(
    task: Task[Any, Any], queue_name: str, priority: int, timeout: float | None, tenant: Any
) -> Task[Any, Any]:
    """Cached, because a task keeps the columns that its jobs share."""
    return task.using(queue_name=queue_name, priority=priority, timeout=timeout, tenant=tenant)
