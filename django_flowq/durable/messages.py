"""Sends messages, for `Job.send_message`, and takes them, for `steps`."""

from datetime import timedelta
from typing import Any

from django.db import IntegrityError

from django_flowq import json_codec, options, validators
from django_flowq.db import clock, database, locks
from django_flowq.db.queries import checkpoints
from django_flowq.db.queries.checkpoints import StepRecord
from django_flowq.db.records import Wait
from django_flowq.durable import suspensions
from django_flowq.durable.history import Blocked, History
from django_flowq.exceptions import InvalidPayload, InvalidState, PayloadTooLarge, WaitTimeout
from django_flowq.jobs import enqueue
from django_flowq.models import Job, Message
from django_flowq.models.attempt import CheckpointKind, CheckpointStatus
from django_flowq.models.job import FINAL_STATUSES
from django_flowq.tasks import results
from django_flowq.values import codec

# The delay before an expired wait looks again for a message whose transaction is still open.
_OPEN_SENDER_DELAY = timedelta(seconds=1)


def send_message(job: Job, topic: str, value: Any, idempotency_key: str | None) -> bool:
    """Store a message in the caller's transaction. Return False if `idempotency_key` was used before."""
    topic = validators.validate_name("topic", topic)
    key = validators.allow_none(options.validate_identifier)("idempotency_key", idempotency_key)
    try:
        text, types = codec.encode(value)
    except json_codec.ERRORS as error:
        error_class = PayloadTooLarge if isinstance(error, codec.TooLarge) else InvalidPayload
        raise error_class(f"The message cannot be stored: {error}.") from None
    messages = database.get_queryset(Message).filter(job_id=job.id)
    is_in_transaction = database.get_connection().in_atomic_block
    try:
        # In the caller's transaction this is a savepoint, so that an error leaves it usable.
        with locks.atomic_read_committed():
            status = checkpoints.lock_recipient(job.id)
            if key is not None and messages.filter(idempotency_key=key).exists():
                return False
            if status is None or status in FINAL_STATUSES:
                raise InvalidState(f"Job {job.id} is {status or 'deleted'}, so it takes no message.")
            messages.create(
                job=job,
                created_at=clock.estimate_now(),
                topic=topic,
                idempotency_key=key,
                value=json_codec.decode(text),
                value_types=types,
            )
            if is_in_transaction:
                suspensions.request_resumption([job.id])
            else:
                suspensions.resume_or_request(job.id)
    except IntegrityError:
        # A concurrent transaction committed the same key.
        return False
    if enqueue.observer:
        enqueue.observer([])
    return True


def take_message(history: History, name: str, topic: str, timeout: timedelta | None) -> Any:
    record = history.begin_step(name, CheckpointKind.MESSAGE)
    if record.status in (None, CheckpointStatus.WAITING):
        with locks.atomic_read_committed():
            wait = _advance_step(history, record, topic, timeout)
        if wait:
            raise Blocked(wait)
    if record.status == CheckpointStatus.TIMED_OUT:
        raise WaitTimeout(f"The step {name!r} received no message with the topic {topic!r} in time.")
    return results.PLAIN.decode(*record.get_stored_value())


def _advance_step(history: History, record: StepRecord, topic: str, timeout: timedelta | None) -> Wait | None:
    """Finish the step and return None, or return what it waits for."""
    if _move_oldest_message(history, record, topic):
        return None
    now = clock.now()
    if record.status is None and timeout is not None:
        record.due_at = now + timeout
    due_at = record.due_at
    if due_at and due_at <= now:
        # This lock conflicts with `lock_recipient`, so the timeout cannot overtake an uncommitted message.
        if (
            database.get_queryset(Job)
            .filter(id=history.run.id)
            .select_for_update(skip_locked=True)
            .values("id")
        ):
            if not _move_oldest_message(history, record, topic):
                history.save_step(record, CheckpointStatus.TIMED_OUT)
            return None
        due_at = now + _OPEN_SENDER_DELAY
    if record.status is None:
        history.save_step(record, CheckpointStatus.WAITING)
    return Wait(record.name, record.kind, due_at, topic)


def _move_oldest_message(history: History, record: StepRecord, topic: str) -> bool:
    if not (message := checkpoints.lock_oldest_message(history.run.id, topic)):
        return False
    message_id, record.text, record.types = message
    history.save_step(record, CheckpointStatus.COMPLETED)
    checkpoints.mark_message_taken(message_id, record.name)
    return True
