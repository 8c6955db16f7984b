"""The event loop that applies a change and all of its consequences in one transaction.

Every change to a workflow opens a unit of work here: `start`, `actions`, `timeouts` and `job_owner`.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from uuid import UUID

from django_flowq.db import database
from django_flowq.workflows import finalize, retry, rollback, step_jobs, steps, transitions
from django_flowq.workflows.unit_of_work import UnitOfWork

# In priority order: the first queue with events is processed next. So no step starts, and no workflow
# completes, while a reason to stop it is unprocessed.
_EVENT_HANDLERS: tuple[tuple[str, Callable[[UnitOfWork, Any], None]], ...] = (
    ("finished_job_ids", steps.count_finished_jobs),
    ("idle_steps", steps.close_steps),
    ("stops", rollback.stop_workflows),
    ("reopened_flows", retry.reopen_workflows),
    ("resolved_steps", transitions.release_dependents),
    ("ready_steps", steps.start_steps),
    ("finished_flows", finalize.finalize_finished_workflows),
    ("idle_stopping_flows", rollback.advance_rollback),
)


class _ActiveUnit(threading.local):
    unit: UnitOfWork | None = None


_active = _ActiveUnit()


@contextmanager
def open_unit_of_work(savepoint: bool = False) -> Iterator[UnitOfWork]:
    """Open a transaction with a UnitOfWork, whose events are processed when the block exits."""
    with database.atomic(savepoint):
        unit = UnitOfWork()
        yield unit
        outer, _active.unit = _active.unit, unit
        try:
            _process_events(unit)
        finally:
            _active.unit = outer


def advance_workflows(job_ids: list[UUID]) -> None:
    if _active.unit:
        # The engine finished these jobs itself. Its loop processes them without recursion.
        _active.unit.events.finished_job_ids += job_ids
        return
    with open_unit_of_work() as unit:
        unit.events.finished_job_ids += job_ids


def _process_events(unit: UnitOfWork) -> None:
    while True:
        for name, handle_events in _EVENT_HANDLERS:
            if batch := getattr(unit.events, name):
                setattr(unit.events, name, [])
                handle_events(unit, batch)
                break
        else:
            step_jobs.write_changes(unit)
            if not unit.events.finished_job_ids:
                return
