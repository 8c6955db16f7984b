"""The writes that a run defers to the transaction that records its outcome.

Celery stores a result, counts a chord's part and publishes the next task one after another. `execute` opens
an outbox when the task's body ends, the transport and the backend add to it, and `outcomes` commits it.
"""

from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from django_flowq.db.queries.celery import ChordPartRow, ResultRow
from django_flowq.db.records import ClaimedJob
from django_flowq.tasks.task import Call


@dataclass(slots=True)
class Outbox:
    """`run` is None for writes that are made outside a run, and so are committed at once."""

    run: ClaimedJob | None = None
    task_id: str | None = None
    retry_count: int = 0
    # The name of the serializer of the run's message.
    serializer: str | None = None
    # Celery's `Request`, from the start of the tracer until the task's body is called.
    pending_request: Any = None
    # Whether the transport and the backend add to this outbox. Until then they write at once.
    is_open: bool = False
    # Whether Celery handled the run to its end. Otherwise the outbox is discarded.
    is_complete: bool = False
    # Whether the handler then raised an exception, to give the job the outcome of the task.
    has_raised: bool = False
    calls: list[Call] = field(default_factory=list)
    # The message that `Task.retry` published, which updates the run's own job.
    retry_call: Call | None = None
    results: dict[str, ResultRow] = field(default_factory=dict)
    chord_sizes: dict[str, int] = field(default_factory=dict)
    # The group id of each call of `add_to_chord`.
    chord_additions: list[str] = field(default_factory=list)
    # Each with the Celery request that it is the outcome of.
    chord_parts: list[tuple[ChordPartRow, Any]] = field(default_factory=list)
    joined_chord_id: str | None = None


current_outbox: ContextVar[Outbox | None] = ContextVar("celery_outbox", default=None)


def get_open_outbox() -> Outbox | None:
    outbox = current_outbox.get()
    return outbox if outbox and outbox.is_open else None
