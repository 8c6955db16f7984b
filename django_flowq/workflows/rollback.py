"""Stops a workflow after a halt, timeout or cancellation, then rolls it back. Called by `engine`.

No further step starts, and running jobs are cancelled. Once they have finished, steps are rolled back one at
a time, in reverse completion order. The outermost stopping workflow is the coordinator.
"""

from collections.abc import Iterator
from itertools import pairwise
from uuid import UUID

from django_flowq.db.queries.workflow_rows import StepRow, WorkflowRow
from django_flowq.models.step import StepKind, StepStatus
from django_flowq.models.workflow import WorkflowStatus
from django_flowq.values.codec import Encoded
from django_flowq.workflows import finalize, history, specs, step_jobs, transitions
from django_flowq.workflows.context import RESULT_TOO_LARGE
from django_flowq.workflows.history import Histories, History
from django_flowq.workflows.nodes import Node
from django_flowq.workflows.ref_resolver import RefResolver
from django_flowq.workflows.specs import CallSpec
from django_flowq.workflows.step_jobs import JobRequest
from django_flowq.workflows.unit_of_work import UnitOfWork

_ROLLBACK_FINAL_STATUSES = (StepStatus.ROLLED_BACK, StepStatus.ROLLBACK_FAILED)


def can_stop(flow: WorkflowRow) -> bool:
    return flow.status == WorkflowStatus.RUNNING and not flow.ending


def stop_workflows(unit: UnitOfWork, stops: list[tuple[WorkflowRow, str, str]]) -> None:
    unit.load_subtrees({flow for flow, _, _ in stops if can_stop(flow)})
    # Children first, so that each keeps its own reason, and the outermost then takes over the rollback.
    for flow, ending, reason in sorted(stops, key=lambda stop: -len(unit.get_lineage(stop[0]))):
        if can_stop(flow):
            unit.change(flow, ending=ending)
            transitions.set_cause(unit, flow, reason)
            _stop_subtree(unit, flow)


def _stop_subtree(unit: UnitOfWork, coordinator: WorkflowRow) -> None:
    for flow in unit.iterate_subtree(coordinator):
        if can_stop(flow):
            unit.change(flow, ending=WorkflowStatus.CANCELLED.value)
            transitions.set_cause(unit, flow, "Its parent workflow was stopped.")
        unit.change(flow, stopped_by_id=coordinator.id, steps_busy=0)
    steps = unit.get_subtree_steps(coordinator)
    for step in steps:
        if step.status in (StepStatus.PENDING, StepStatus.WAITING):
            transitions.end_step(unit, step, StepStatus.CANCELLED, error=transitions.STOPPED_ERROR)
        elif step.status == StepStatus.RUNNING and step.open_jobs:
            unit.jobs.stopped_steps.append(step.id)
        if step.rolls_back_before_id:
            unit.change(step, rolls_back_before_id=None)
    unit.change(coordinator, steps_busy=sum(bool(step.open_jobs) for step in steps))
    if not coordinator.steps_busy:
        unit.events.idle_stopping_flows.append((coordinator, None))


def mark_step_idle(unit: UnitOfWork, coordinator: WorkflowRow, step: StepRow) -> None:
    unit.change(coordinator, steps_busy=coordinator.steps_busy - 1)
    if not coordinator.steps_busy:
        unit.events.idle_stopping_flows.append((coordinator, step.rolls_back_before_id))
    if step.rolls_back_before_id:
        unit.change(step, rolls_back_before_id=None)


def advance_rollback(unit: UnitOfWork, idle_stopping_flows: list[tuple[WorkflowRow, str | None]]) -> None:
    """Roll back the next step of each workflow, or finalize the workflow if none is left."""
    # An outer workflow may have taken over since.
    next_step_ids = {flow: step_id for flow, step_id in idle_stopping_flows if flow.stopped_by_id == flow.id}
    unplanned = [flow for flow, step_id in next_step_ids.items() if step_id is None]
    unit.load_subtrees(unplanned)
    next_step_ids.update((flow, _plan_rollback(unit, flow)) for flow in unplanned)
    step_ids = [step_id for step_id in next_step_ids.values() if step_id]
    unit.load_steps(step_ids)
    start_rollbacks(unit, [unit.steps[step_id] for step_id in step_ids])
    outcomes = []
    for coordinator in [flow for flow, step_id in next_step_ids.items() if step_id is None]:
        _propagate_rollback_status(unit, coordinator)
        for flow in unit.iterate_subtree(coordinator):
            unit.change(flow, stopped_by_id=None)
            if flow.ending:
                outcomes.append((flow, flow.ending))
    finalize.finalize_workflows(unit, outcomes)


def _plan_rollback(unit: UnitOfWork, coordinator: WorkflowRow) -> str | None:
    """Link the steps to roll back, so that each finds the next without a search. Return the first's id."""
    pending = [step for step in unit.get_subtree_steps(coordinator) if step.owes_rollback]
    pending.sort(key=lambda step: step.completion_order or 0, reverse=True)
    for step, next_step in pairwise(pending):
        unit.change(step, rolls_back_before_id=next_step.id)
    return pending[0].id if pending else None


def start_rollbacks(unit: UnitOfWork, steps: list[StepRow]) -> None:
    unit.prefetch(steps, "spec")
    histories, resolver = Histories(steps), RefResolver(unit, steps)
    for step in steps:
        step_jobs.flush_if_full(unit)
        flow, call = unit.get_flow(step), unit.get_spec(step).rollback
        assert call
        try:
            task = specs.restore_task(call.task, flow.tenant)
            step_jobs.create_step_jobs(
                unit,
                step,
                task,
                _build_job_requests(resolver, step, call, histories.get(step)),
                is_rollback=True,
            )
        except Exception as error:
            # A rollback that cannot start must be visible, so it gets a job, and with it a dead letter.
            task = specs.build_stub_task(call.task, flow.tenant)
            payload = Encoded(call.payload, call.payload_types)
            requests = [(None, payload, histories.get(step).incomplete_jobs.get((True, None)))]
            (job_id,) = step_jobs.create_step_jobs(
                unit, step, task, requests, is_rollback=True, is_runnable=False
            )
            unit.jobs.unrunnable[step_jobs.describe_start_error(error)].append(UUID(job_id))
        unit.change(step, status=StepStatus.ROLLING_BACK.value, owes_rollback=False)
        if flow.stopped_by_id:
            coordinator = unit.flows[flow.stopped_by_id]
            unit.change(coordinator, steps_busy=coordinator.steps_busy + 1)
        if not step.open_jobs:
            unit.events.idle_steps.append(step)


def _build_job_requests(
    resolver: RefResolver, step: StepRow, call: CallSpec, step_history: History
) -> Iterator[JobRequest]:
    own_result = None
    if call.item_key:
        rows = history.read_columns(
            step_history.completed_jobs.values(), "payload", "payload_types", "result", "result_types"
        )
        for job, payload, payload_types, result, result_types in rows:
            arguments = resolver.resolve_arguments(step, call, Node.parse(result or "null", result_types))
            arguments[call.item_key] = history.get_item(payload, payload_types, call.item_key)
            yield (
                job.item_index,
                step_jobs.build_payload(arguments),
                step_history.incomplete_jobs.get((True, job.item_index)),
            )
        return
    if step.kind == StepKind.FAN_OUT and resolver.reads_own_result(step, call):
        if (results := step_history.gather_results(step.items_total or 0)) is None:
            raise ValueError(RESULT_TOO_LARGE)
        own_result = Node.parse(*results)
    yield (
        None,
        step_jobs.build_payload(resolver.resolve_arguments(step, call, own_result)),
        step_history.incomplete_jobs.get((True, None)),
    )


def close_rollback(unit: UnitOfWork, step: StepRow) -> None:
    """Set the status of a step whose rollback jobs have all finished."""
    unit.change(
        step, status=(StepStatus.ROLLBACK_FAILED if step.rollback_error else StepStatus.ROLLED_BACK).value
    )
    if step.rollback_error:
        transitions.add_failed_rollback(unit, step)
    flow = unit.get_flow(step)
    if not flow.stopped_by_id and (flow.parent_id or step.child_id):
        # It was replayed from its dead letter, after the workflow had ended.
        root = unit.flows[step.root_id]
        unit.load_subtrees([root])
        _propagate_rollback_status(unit, root)


def _propagate_rollback_status(unit: UnitOfWork, coordinator: WorkflowRow) -> None:
    """Update the status of each child workflow that was rolled back, and of its parent step."""
    for step in unit.get_subtree_steps(coordinator):
        if not step.child_id or step.status not in (StepStatus.COMPLETED, *_ROLLBACK_FINAL_STATUSES):
            continue
        child = unit.flows[step.child_id]
        if step.has_rollback and step.status == StepStatus.ROLLED_BACK:
            # The step's own rollback undid the child as a whole.
            for child_step in unit.get_subtree_steps(child):
                if child_step.status == StepStatus.COMPLETED:
                    unit.change(child_step, status=StepStatus.ROLLED_BACK.value)
        if not any(child_step.status in _ROLLBACK_FINAL_STATUSES for child_step in unit.get_steps(child)):
            continue
        if not step.has_rollback:
            status = StepStatus.ROLLBACK_FAILED if child.failed_rollbacks else StepStatus.ROLLED_BACK
            unit.change(step, status=status.value)
        for flow in unit.iterate_subtree(child):
            if flow.status == WorkflowStatus.COMPLETED and any(
                child_step.status in _ROLLBACK_FINAL_STATUSES for child_step in unit.get_steps(flow)
            ):
                unit.change(flow, status=WorkflowStatus.CANCELLED.value)
                transitions.set_cause(unit, flow, "It completed, and was rolled back with its parent.")
