"""Cancels and retries workflows, delivers messages, and replays the dead letters of steps.

Called by the methods of Workflow, by `job_owner` and by the `flowq` command.
"""

from collections.abc import Collection
from typing import Any
from uuid import UUID

from django.db.models import QuerySet

from django_flowq import validators
from django_flowq.db import database, querysets
from django_flowq.db.queries import workflow_rows
from django_flowq.db.queries.workflow_rows import StepRow, WorkflowRow
from django_flowq.exceptions import InvalidOption, InvalidState, suggest_name
from django_flowq.jobs import replay
from django_flowq.models import DeadLetter, Step, Workflow, ids
from django_flowq.models.step import StepKind, StepStatus
from django_flowq.models.workflow import RETRYABLE_STATUSES, WorkflowStatus
from django_flowq.workflows import engine, retry, rollback, transitions, validation
from django_flowq.workflows.sizing import split_by_row_count
from django_flowq.workflows.unit_of_work import UnitOfWork

_PAGE_SIZE = 200


def lock_workflows(unit: UnitOfWork, workflow_ids: Collection[UUID]) -> list[WorkflowRow]:
    """Lock the trees of `workflow_ids`, and return the workflows that exist."""
    hex_ids = [workflow_id.hex for workflow_id in workflow_ids]
    unit.lock(root_id for (root_id,) in workflow_rows.read_columns(WorkflowRow, ("root_id",), hex_ids))
    unit.load_flows(hex_ids)
    _mark_uncommitted(unit)
    return [unit.flows[workflow_id] for workflow_id in hex_ids if workflow_id in unit.flows]


def lock_steps(unit: UnitOfWork, step_ids: Collection[UUID]) -> list[StepRow]:
    """Lock the trees of `step_ids`, and return the steps that exist."""
    hex_ids = [step_id.hex for step_id in step_ids]
    unit.lock_trees_of_steps(hex_ids)
    unit.load_steps(hex_ids)
    _mark_uncommitted(unit)
    return [unit.steps[step_id] for step_id in hex_ids if step_id in unit.steps]


def _mark_uncommitted(unit: UnitOfWork) -> None:
    """Tell `wait` that no worker can advance the loaded workflows before the open transaction ends."""
    database.after_commit(lambda: None, ids.parse_uuids(list(unit.flows)))


def cancel_workflows(workflows: QuerySet[Workflow], reason: str) -> int:
    batches = split_by_row_count(
        querysets.iterate_id_pages(workflows, _PAGE_SIZE, status=WorkflowStatus.RUNNING)
    )
    return sum(_cancel_batch(batch, reason) for batch in batches)


def cancel_workflow(workflow: Workflow, reason: str) -> bool:
    was_unfinished = _cancel_batch([workflow.id], reason)
    workflow.refresh_from_db(using=database.get_alias())
    return bool(was_unfinished)


def _cancel_batch(workflow_ids: list[UUID], reason: str) -> int:
    with engine.open_unit_of_work() as unit:
        running = [
            flow for flow in lock_workflows(unit, workflow_ids) if flow.status == WorkflowStatus.RUNNING
        ]
        unit.events.stops += [(flow, WorkflowStatus.CANCELLED.value, str(reason)) for flow in running]
    return len(running)


def retry_workflows(workflows: QuerySet[Workflow], checkpoints: str | None = None) -> int:
    checkpoints = replay.check_checkpoint_policy(checkpoints)
    batches = split_by_row_count(
        querysets.iterate_id_pages(workflows, _PAGE_SIZE, status__in=RETRYABLE_STATUSES)
    )
    return sum(_retry_batch(batch, checkpoints) for batch in batches)


def retry_workflow(workflow: Workflow, checkpoints: str | None = None) -> Workflow:
    was_retried = _retry_batch([workflow.id], replay.check_checkpoint_policy(checkpoints))
    workflow.refresh_from_db(using=database.get_alias())
    if was_retried:
        return workflow
    if workflow.status not in RETRYABLE_STATUSES:
        reason = f"it is {'still stopping' if workflow.is_stopping else workflow.status}"
    else:
        reason = "its parent or a replayed rollback is still running"
    raise InvalidState(
        f"Workflow {workflow} cannot be retried: {reason}. It must have ended as one of "
        f"{', '.join(RETRYABLE_STATUSES)}."
    )


def _retry_batch(workflow_ids: list[UUID], checkpoints: str | None) -> int:
    with engine.open_unit_of_work() as unit:
        flows = [flow for flow in lock_workflows(unit, workflow_ids) if flow.status in RETRYABLE_STATUSES]
        return len(
            retry.retry_trees(unit, list({unit.flows[flow.root_id]: None for flow in flows}), checkpoints)
        )


def send_message(workflow: Workflow, name: str, message: Any) -> bool:
    name, encoded = validators.validate_name("name", name), validation.encode_value("message", message)
    wait_steps = database.get_queryset(Step).filter(workflow_id=workflow.id, kind=StepKind.WAIT)
    if not (step_id := wait_steps.filter(name=name).values_list("id", flat=True).first()):
        suggestion = suggest_name(name, wait_steps.values_list("name", flat=True))
        raise InvalidOption("name", f"workflow {workflow} has no step that waits for {name!r}. {suggestion}")
    # A savepoint, so that an error leaves the caller's transaction usable.
    with engine.open_unit_of_work(savepoint=True) as unit:
        steps = lock_steps(unit, [step_id])
        undelivered = [step for step in steps if unit.read_value(step, "message") is None]
        for step in undelivered:
            if step.status not in (StepStatus.PENDING, StepStatus.WAITING):
                raise InvalidState(f"Step {name!r} of {workflow} is {step.status}, so it takes no message.")
            unit.set_value(step, "message", encoded)
            if step.status == StepStatus.WAITING:
                transitions.complete_step(unit, step, encoded)
    workflow.refresh_from_db(using=database.get_alias())
    return bool(undelivered)


def replay_steps(letter_ids: list[int]) -> dict[int, UUID | None]:
    """Retry the workflows, or rollbacks, of these dead letters. Return the new job's id by dead letter id."""
    letters = database.get_queryset(DeadLetter).filter(querysets.InArray("id", letter_ids))
    with engine.open_unit_of_work() as unit:
        lock_steps(unit, set(letters.values_list("job__step_id", flat=True)))
        unreplayed = list(letters.filter(replayed_at=None).values_list("id", "job__step_id", "job__traits"))
        failed_roots, failed_rollbacks = dict[WorkflowRow, None](), dict[StepRow, None]()
        for _, step_id, traits in unreplayed:
            if step := unit.steps.get(step_id.hex):
                if "rollback" in (traits or {}):
                    failed_rollbacks[step] = None
                else:
                    failed_roots[unit.flows[step.root_id]] = None
        retried = {root.id for root in retry.retry_trees(unit, list(failed_roots))}
        rollback_steps = [
            step
            for step in failed_rollbacks
            if step.root_id not in retried and _can_replay_rollback(unit, step)
        ]
        for step in rollback_steps:
            transitions.remove_failed_rollback(unit, step)
        rollback.start_rollbacks(unit, rollback_steps)
    closed = database.get_queryset(DeadLetter).filter(querysets.InArray("id", [row[0] for row in unreplayed]))
    return dict(closed.exclude(replayed_at=None).values_list("id", "replay_job_id"))


def _can_replay_rollback(unit: UnitOfWork, step: StepRow) -> bool:
    """Return False while the tree is running, when a retry may be about to rely on the step's work."""
    is_stopped = unit.flows[step.root_id].status in RETRYABLE_STATUSES or unit.get_flow(step).stopped_by_id
    return bool(is_stopped and step.status == StepStatus.ROLLBACK_FAILED)
