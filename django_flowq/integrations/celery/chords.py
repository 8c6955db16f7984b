"""Counts the parts of chords, and calls the body of a chord whose header has finished.

The transaction that records the last part enqueues one `join_chord` job. That job publishes the body with
its own outcome, so the body is published once, and errbacks never run on the worker's recorder thread.
"""

import time
from base64 import b64decode, b64encode
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from celery import _state, states
from celery.canvas import maybe_signature
from celery.exceptions import ChordError
from celery.result import allow_join_result
from celery.utils.log import get_logger
from django.db.models import F
from kombu import serialization

from django_flowq.db import database
from django_flowq.db.queries import celery as queries
from django_flowq.integrations.celery import get_app
from django_flowq.integrations.celery.followups import build_followup_call, define_followup
from django_flowq.integrations.celery.outbox import Outbox
from django_flowq.models.celery import CeleryChord, CeleryChordPart
from django_flowq.tasks.task import Call

logger = get_logger(__name__)

_ABANDONED_AFTER_SECONDS = 30 * 86_400


def record_chord_changes(outboxes: list[Outbox]) -> list[Call]:
    """Apply the outboxes in the open transaction. Return a `join_chord` call for each chord now complete."""
    sizes: dict[str, int] = {}
    additions: Counter[str] = Counter()
    parts: defaultdict[str, dict[str, queries.ChordPartRow]] = defaultdict(dict)
    last_requests: dict[str, tuple[Any, Outbox]] = {}
    for outbox in outboxes:
        if outbox.joined_chord_id:
            _delete_chords([outbox.joined_chord_id])
        sizes |= outbox.chord_sizes
        additions.update(outbox.chord_additions)
        for part, request in outbox.chord_parts:
            parts[part.group_id][part.task_id] = part
            last_requests[part.group_id] = request, outbox
    calls = []
    # In one order, so that two transactions cannot deadlock.
    for group_id in sorted({*sizes, *additions, *parts}):
        chord = _lock_chord(group_id)
        if chord.is_complete:
            continue
        chord.size = sizes.get(group_id, chord.size)
        chord.added_count += additions[group_id]
        if new_parts := parts.get(group_id):
            # A task that is replayed before the chord completes replaces its part.
            stored_parts = database.get_queryset(CeleryChordPart).filter(group_id=group_id)
            chord.finished_count += len(new_parts) - stored_parts.filter(task_id__in=new_parts).count()
            queries.upsert_chord_parts(new_parts.values())
            chord.join_options = _build_join_options(*last_requests[group_id])
        if chord.join_options and chord.size and chord.finished_count >= chord.size + chord.added_count:
            chord.is_complete = True
            queue_name, tenant = chord.join_options["queue_name"], chord.join_options["tenant"]
            calls.append(build_followup_call(join_chord, queue_name, tenant, group_id=group_id))
        chord.updated_at = time.time()
        chord.save(force_update=True, using=database.get_alias())
    return calls


def delete_abandoned_chords() -> None:
    """Delete the chords that no part has reached for a month, such as those whose messages were purged."""
    chords = database.get_queryset(CeleryChord).filter(
        updated_at__lt=time.time() - _ABANDONED_AFTER_SECONDS, is_complete=False
    )
    with database.atomic():
        _delete_chords(chords.values("group_id"))


@define_followup("join_chord")
def join_chord(outbox: Outbox, group_id: str) -> None:
    app = get_app()
    chord = database.get_queryset(CeleryChord).get(group_id=group_id)
    assert chord.join_options
    content_type, encoding, data = chord.join_options["body"]
    accept = serialization.prepare_accept_content(app.conf.accept_content)
    body = maybe_signature(serialization.loads(b64decode(data), content_type, encoding, accept), app=app)
    outbox.joined_chord_id = group_id
    with _act_as_task(app, chord.join_options["parent"]):
        _call_body(app, group_id, body)


def _call_body(app: Any, group_id: str, body: Any) -> None:
    try:
        results = _join_results(app, group_id)
        try:
            body.delay(results)
        except Exception as error:
            raise ChordError(f"Callback error: {error!r}") from error
    except ChordError as error:
        logger.exception("Chord %r raised: %r", group_id, error)
        app.backend.chord_error_from_stack(body, error)


@contextmanager
def _act_as_task(app: Any, request: dict[str, Any]) -> Iterator[None]:
    """Make `request` the current one, from which a published message takes its parent, root and priority."""
    task = app.tasks["celery.chord_unlock"]
    task.push_request(**request, called_directly=False)
    _state.push_current_task(task)
    try:
        yield
    finally:
        _state.pop_current_task()
        task.pop_request()


def _join_results(app: Any, group_id: str) -> list[Any]:
    """Return the header's results in order. Raises ChordError, with Celery's messages."""
    if (header := app.GroupResult.restore(group_id, app=app)) is not None:
        try:
            with allow_join_result():
                return list(header.join_native(timeout=app.conf.result_chord_join_timeout, propagate=True))
        except Exception as error:
            raise ChordError(f"Join error: {error!r}") from error
    parts = database.get_queryset(CeleryChordPart).filter(group_id=group_id)
    results = []
    for task_id, value in parts.order_by(F("group_index").asc(nulls_last=True)).values_list(
        "task_id", "value"
    ):
        meta = app.backend.decode_result(bytes(value))
        if meta["status"] in states.PROPAGATE_STATES:
            raise ChordError(f"Dependency {task_id} raised {meta['result']!r}") from meta["result"]
        results.append(meta["result"])
    return results


def _lock_chord(group_id: str) -> CeleryChord:
    chords = database.get_queryset(CeleryChord)
    while (chord := chords.select_for_update().filter(group_id=group_id).first()) is None:
        chords.bulk_create([CeleryChord(group_id=group_id, updated_at=time.time())], ignore_conflicts=True)
    return chord


def _build_join_options(request: Any, outbox: Outbox) -> dict[str, Any]:
    app, run = get_app(), outbox.run
    content_type, encoding, data = serialization.dumps(
        request.chord, outbox.serializer or app.conf.task_serializer
    )
    return {
        "body": [
            content_type,
            encoding,
            b64encode(data.encode() if isinstance(data, str) else data).decode(),
        ],
        "parent": {
            "id": request.id,
            "root_id": request.root_id,
            "delivery_info": request.delivery_info or {},
        },
        "queue_name": run.queue_name if run else app.conf.task_default_queue,
        "tenant": run.tenant if run else "",
    }


def _delete_chords(group_ids: Any) -> None:
    for model in (CeleryChordPart, CeleryChord):
        database.get_queryset(model).filter(group_id__in=group_ids).delete()
