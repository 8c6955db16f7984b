"""Maintenance tasks for deferred outcomes, workflow timeouts and the timeouts of waiting steps."""

from collections.abc import Callable
from datetime import datetime
from typing import Any
from uuid import UUID

from django.db.models import QuerySet

from django_flowq.db import database, querysets
from django_flowq.jobs.deferrals import Deferrals
from django_flowq.models import DeferredOutcome, Step, Workflow
from django_flowq.models.workflow import CAN_TIME_OUT, WorkflowStatus
from django_flowq.workflows import engine, transitions
from django_flowq.workflows.sizing import split_by_row_count
from django_flowq.workflows.unit_of_work import UnitOfWork

_BATCH_SIZE = 200
_OUTCOME_BATCH_SIZE = 1_000


def get_deferred_outcome_times() -> QuerySet[DeferredOutcome, Any]:
    return DeferredOutcome.objects.order_by("created_at").values_list("created_at")


def get_workflow_deadlines() -> QuerySet[Workflow, Any]:
    return Workflow.objects.filter(CAN_TIME_OUT).order_by("deadline").values_list("deadline")


def get_wait_deadlines() -> QuerySet[Step, Any]:
    return Step.objects.filter(deadline__isnull=False).order_by("deadline").values_list("deadline")


def _apply_deferred_outcomes(unit: UnitOfWork, due: QuerySet[Any, Any]) -> None:
    if job_ids := list(due.values_list("job_id", flat=True)[:_OUTCOME_BATCH_SIZE]):
        database.get_queryset(DeferredOutcome).filter(querysets.InArray("job_id", job_ids)).delete()
        unit.events.finished_job_ids += job_ids


def _time_out_workflows(unit: UnitOfWork, due: QuerySet[Any, Any]) -> None:
    unit.load_flows(flow_ids := [key.hex for key in due.values_list("id", flat=True)[:_BATCH_SIZE]])
    for flow in (unit.flows[key] for key in flow_ids):
        reason = f"The workflow timed out after {flow.timeout:.10g}s."
        unit.events.stops.append((flow, WorkflowStatus.FAILED.value, reason))


def _time_out_waits(unit: UnitOfWork, due: QuerySet[Any, Any]) -> None:
    unit.load_steps(step_ids := [key.hex for key in due.values_list("id", flat=True)[:_BATCH_SIZE]])
    for step_id in step_ids:
        transitions.fail_step(unit, unit.steps[step_id], "It timed out waiting for its message.")


def _build_processor(
    get_due_times: Callable[[], QuerySet[Any, Any]],
    column: str,
    process_rows: Callable[[UnitOfWork, QuerySet[Any, Any]], None],
) -> Callable[[datetime], int]:
    """Return a function that calls `process_rows` for the rows that are due by `column` and not locked."""
    deferrals = Deferrals[UUID]()

    def process_due(now: datetime) -> int:
        due = get_due_times().using(database.get_alias()).filter(**{f"{column}__lte": now})

        def process_trees(root_ids: list[UUID]) -> set[UUID]:
            with engine.open_unit_of_work() as unit:
                locked_ids = set(map(UUID, unit.try_lock({key.hex for key in root_ids})))
                # Read again under the lock: a retry may have set a new deadline.
                process_rows(unit, due.filter(querysets.InArray("root_id", set(root_ids) - locked_ids)))
            return locked_ids

        candidates = due.exclude(querysets.InArray("root_id", deferrals.get_keys_in_backoff()))
        root_ids = dict.fromkeys(candidates.values_list("root_id", flat=True)[:_BATCH_SIZE])
        batch = next(split_by_row_count([list(root_ids)]), [])
        return len(batch) - len(deferrals.apply(process_trees, batch))

    return process_due


apply_deferred_outcomes = _build_processor(get_deferred_outcome_times, "created_at", _apply_deferred_outcomes)
time_out_waits = _build_processor(get_wait_deadlines, "deadline", _time_out_waits)
time_out_workflows = _build_processor(get_workflow_deadlines, "deadline", _time_out_workflows)
