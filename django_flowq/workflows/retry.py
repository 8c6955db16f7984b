"""Retries workflows by resetting incomplete and rolled-back steps. Called by `actions` and `engine`."""

from collections import Counter

from django_flowq import json_codec
from django_flowq.db.queries.workflow_rows import StepRow, WorkflowRow
from django_flowq.events import counters
from django_flowq.models.step import CONDITION_NOT_MET, StepKind, StepStatus
from django_flowq.models.workflow import RETRYABLE_STATUSES, WorkflowStatus
from django_flowq.workflows import checkpoint_policy, create, transitions
from django_flowq.workflows.unit_of_work import UnitOfWork


def retry_trees(
    unit: UnitOfWork, roots: list[WorkflowRow], checkpoints: str | None = None
) -> list[WorkflowRow]:
    """Retry the `roots` that can be retried, and return them. A child reopens when its step starts."""
    roots = [root for root in roots if root.status in RETRYABLE_STATUSES]
    unit.load_subtrees(roots)
    # A rollback that was replayed from its dead letter may still be running.
    roots = [root for root in roots if not any(step.open_jobs for step in unit.get_subtree_steps(root))]
    for root in roots:
        unit.jobs.resolved_step_ids.update(
            step.id for step in unit.get_subtree_steps(root) if not step.rollback_error
        )
    step_ids = [step.id for root in roots for step in unit.get_subtree_steps(root) if step.rounds]
    checkpoint_policy.store_policy(step_ids, checkpoints)
    unit.events.reopened_flows += roots
    return roots


def reopen_workflows(unit: UnitOfWork, flows: list[WorkflowRow]) -> None:
    unit.load_all_steps(flows)
    unit.prefetch(
        [step for flow in flows for step in unit.get_steps(flow) if _was_skipped_by_condition(step)], "spec"
    )
    for flow in flows:
        steps = unit.get_steps(flow)
        incomplete = {step.position for step in steps if step.status != StepStatus.COMPLETED}
        blockers = Counter(position for step in steps for position in json_codec.decode(step.dependents))
        for step in steps:
            unit.change(step, blockers=blockers[step.position])
            _reset_step(unit, step, incomplete)
        transitions.set_cause(unit, flow, None)
        unit.change(
            flow,
            status=WorkflowStatus.RUNNING.value,
            finished_at=None,
            deadline=unit.get_deadline(flow.timeout),
            retry_count=flow.retry_count + 1,
            steps_failed=0,
            steps_unfinished=sum(step.status == StepStatus.PENDING for step in steps),
        )
        transitions.begin_workflow(unit, flow)
    counters.increment("workflows_retried", [(flow.tenant, "") for flow in flows])
    create.notify_created(flows)


def _reset_step(unit: UnitOfWork, step: StepRow, incomplete: set[int]) -> None:
    if step.rollback_error:
        # Its work was not undone, so it must not be done twice. A later stop tries the rollback again.
        transitions.remove_failed_rollback(unit, step)
        unit.change(step, owes_rollback=True)
        if step.kind == StepKind.TASK:
            unit.change(step, status=StepStatus.COMPLETED.value)
    if step.status == StepStatus.COMPLETED or (
        _was_skipped_by_condition(step) and not _may_condition_change(unit, step, incomplete)
    ):
        return
    unit.change(step, status=StepStatus.PENDING.value, error=None, started_at=None, finished_at=None)
    if not step.owes_rollback:
        unit.set_value(step, "result", None)


def _was_skipped_by_condition(step: StepRow) -> bool:
    return step.status == StepStatus.SKIPPED and step.error == CONDITION_NOT_MET


def _may_condition_change(unit: UnitOfWork, step: StepRow, incomplete: set[int]) -> bool:
    """Whether its condition may read a result that the retry replaces or supplies."""
    return any(source.up or source.position in incomplete for source in unit.get_spec(step).sources.values())
