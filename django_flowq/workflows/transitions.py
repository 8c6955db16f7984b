"""The status transitions of steps, their effect on dependents, and the workflow's `error` text.

Called by the engine's handlers. They change rows in the UnitOfWork and add events to it.

The `error` text is the reason that the workflow did not complete, then a line for each failed rollback.
"""

from typing import Any

from django_flowq import json_codec
from django_flowq.db.queries import workflow_rows
from django_flowq.db.queries.workflow_rows import StepRow, WorkflowRow
from django_flowq.jobs import failures
from django_flowq.models.step import OnFailure, StepStatus
from django_flowq.values.codec import Encoded
from django_flowq.workflows.unit_of_work import UnitOfWork

MAX_ERROR_LENGTH = failures.MAX_MESSAGE_LENGTH
STOPPED_ERROR = "Its workflow was stopped."
_ROLLBACK_FAILED = "Rollback failed for step "
_MAX_LISTED_ROLLBACKS = 20


def begin_workflow(unit: UnitOfWork, flow: WorkflowRow) -> None:
    """Start a workflow whose steps all have their full count of `blockers`."""
    for step in unit.get_steps(flow):
        if not step.blockers:
            _handle_unblocked_step(unit, step, skip_dependents=False)
    if not flow.steps_unfinished:
        unit.events.finished_flows.append(flow)


def complete_step(unit: UnitOfWork, step: StepRow, result: Encoded) -> None:
    unit.set_value(step, "result", result)
    end_step(unit, step, StepStatus.COMPLETED)
    assign_completion_order(unit, step)
    unit.events.resolved_steps.append((step, False))


def fail_step(unit: UnitOfWork, step: StepRow, error: str) -> None:
    """Fail or skip `step` according to its `on_failure` policy."""
    flow = unit.get_flow(step)
    skip_dependents = step.on_failure == OnFailure.SKIP
    end_step(
        unit,
        step,
        StepStatus.SKIPPED if skip_dependents else StepStatus.FAILED,
        error=failures.sanitize_text(error, MAX_ERROR_LENGTH),
    )
    unit.change(flow, steps_failed=flow.steps_failed + 1)
    if step.on_failure == OnFailure.HALT:
        halt_workflow(unit, step)
    elif not flow.ending:
        if flow.steps_failed == 1:
            set_cause(unit, flow, describe_step_failure(step))
        unit.events.resolved_steps.append((step, skip_dependents))


def halt_workflow(unit: UnitOfWork, step: StepRow) -> None:
    unit.events.stops.append((unit.get_flow(step), "failed", describe_step_failure(step)))


def end_step(unit: UnitOfWork, step: StepRow, status: StepStatus, **columns: Any) -> None:
    flow = unit.get_flow(step)
    if step.status == StepStatus.WAITING:
        columns["deadline"] = None
    unit.change(step, status=status.value, finished_at=unit.now, **columns)
    unit.change(flow, steps_unfinished=flow.steps_unfinished - 1)
    if not flow.steps_unfinished:
        unit.events.finished_flows.append(flow)


def assign_completion_order(unit: UnitOfWork, step: StepRow) -> None:
    """Assign the step's position in the order that a rollback reverses."""
    root = unit.flows[step.root_id]
    unit.change(root, completions=root.completions + 1)
    unit.change(step, completion_order=root.completions, owes_rollback=step.has_rollback)


def release_dependents(unit: UnitOfWork, resolved_steps: list[tuple[StepRow, bool]]) -> None:
    edges = [
        (workflow_rows.get_step_id(step.workflow_id, position), step, skip_dependents)
        for step, skip_dependents in resolved_steps
        if not unit.get_flow(step).ending
        for position in json_codec.decode(step.dependents)
    ]
    unit.load_steps(step_id for step_id, _, _ in edges)
    for step_id, source, skip_dependents in edges:
        if (step := unit.steps[step_id]).blockers:
            unit.change(step, blockers=0 if skip_dependents else step.blockers - 1)
            if skip_dependents and step.status == StepStatus.PENDING:
                end_step(
                    unit,
                    step,
                    StepStatus.SKIPPED,
                    error=f"It depends on {source.name!r}, which was skipped.",
                )
            if not step.blockers:
                _handle_unblocked_step(unit, step, skip_dependents=skip_dependents)


def _handle_unblocked_step(unit: UnitOfWork, step: StepRow, *, skip_dependents: bool) -> None:
    if step.status == StepStatus.PENDING:
        unit.events.ready_steps.append(step)
    else:
        # A step kept from before a retry propagates the event, so that its dependents still wait for any
        # upstream step that runs again.
        unit.events.resolved_steps.append((step, skip_dependents))


def describe_step_failure(step: StepRow) -> str:
    return f"Step {step.name!r} failed: {step.error}"


def set_cause(unit: UnitOfWork, flow: WorkflowRow, cause: str | None) -> None:
    """Replace the first part of `flow.error`, keeping the line that follows for each failed rollback."""
    notes = [line for line in _get_error_lines(flow) if line.startswith(_ROLLBACK_FAILED)]
    _set_error_lines(
        unit, flow, [failures.sanitize_text(cause, MAX_ERROR_LENGTH), *notes] if cause else notes
    )


def add_failed_rollback(unit: UnitOfWork, step: StepRow) -> None:
    for flow in unit.get_lineage(unit.get_flow(step)):
        unit.change(flow, failed_rollbacks=flow.failed_rollbacks + 1)
        if flow.failed_rollbacks <= _MAX_LISTED_ROLLBACKS:
            _set_error_lines(unit, flow, [*_get_error_lines(flow), _describe_failed_rollback(step)])


def remove_failed_rollback(unit: UnitOfWork, step: StepRow) -> None:
    unit.change(step, rollback_error=None)
    unit.jobs.resolved_step_ids.add(step.id)
    for flow in unit.get_lineage(unit.get_flow(step)):
        unit.change(flow, failed_rollbacks=flow.failed_rollbacks - 1)
        if _describe_failed_rollback(step) in (lines := _get_error_lines(flow)):
            lines.remove(_describe_failed_rollback(step))
            _set_error_lines(unit, flow, lines)


def _describe_failed_rollback(step: StepRow) -> str:
    return f"{_ROLLBACK_FAILED}{step.name!r}."


def _get_error_lines(flow: WorkflowRow) -> list[str]:
    return flow.error.split("\n") if flow.error else []


def _set_error_lines(unit: UnitOfWork, flow: WorkflowRow, lines: list[str]) -> None:
    unit.change(flow, error="\n".join(lines) or None)
