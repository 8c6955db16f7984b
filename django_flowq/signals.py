"""The public signals, emitted by the services and the worker.

A state signal is sent after its change commits, and an exception in a receiver affects no job.
"""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from django.dispatch import Signal

logger = logging.getLogger("django_flowq")

any_event = Signal()
"""Sent for every event below, with the event's name as `event`."""

type EmitWrapper = Callable[[Event, dict[str, Any], Callable[[], None]], None]

# Each is called as `wrapper(event, details, call_next)` around an event's receivers, outermost first.
emit_wrappers: list[EmitWrapper] = []


class Event(Signal):
    """A named signal that is also sent on `any_event`."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    @property
    def has_receivers(self) -> bool:
        """Whether any receiver is connected. If not, senders skip loading the signal's arguments."""
        return bool(self.receivers or any_event.receivers)

    def emit(self, sender: type, **details: Any) -> None:
        if not self.has_receivers:
            return
        call_next: Callable[[], None] = partial(self._call_receivers, sender, details)
        for wrapper in reversed(emit_wrappers):
            call_next = partial(wrapper, self, details, call_next)
        call_next()

    def _call_receivers(self, sender: type, details: dict[str, Any]) -> None:
        try:
            self.send_robust(sender, **details)
            any_event.send_robust(sender, event=self.name, **details)
        except SystemExit:
            logger.exception("A receiver of %s tried to exit the process.", self.name)


job_enqueued = Event("job_enqueued")
job_started = Event("job_started")
job_progressed = Event("job_progressed")
job_completed = Event("job_completed")
job_retrying = Event("job_retrying")
job_failed = Event("job_failed")
job_cancelled = Event("job_cancelled")
job_dropped = Event("job_dropped")
job_lost_claim = Event("job_lost_claim")
jobs_promoted = Event("jobs_promoted")
jobs_recovered = Event("jobs_recovered")
workflow_finished = Event("workflow_finished")
worker_started = Event("worker_started")
worker_stopped = Event("worker_stopped")
worker_error = Event("worker_error")
database_connected = Event("database_connected")
database_disconnected = Event("database_disconnected")
