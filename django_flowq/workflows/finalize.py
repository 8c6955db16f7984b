"""Finalizes workflows: their status, callbacks and parent steps. Called by `engine` and `rollback`."""

from uuid import UUID

import msgspec

from django_flowq import json_codec, signals
from django_flowq.db import database, querysets
from django_flowq.db.queries.workflow_rows import WorkflowRow
from django_flowq.events import counters
from django_flowq.jobs import durable_hooks, rows
from django_flowq.models import Workflow, ids
from django_flowq.models.step import StepStatus
from django_flowq.models.workflow import WorkflowStatus
from django_flowq.tasks.task import Call
from django_flowq.values.codec import Encoded
from django_flowq.workflows import specs, step_jobs, transitions
from django_flowq.workflows.buffers import get_size
from django_flowq.workflows.context import MAX_RESULT_BYTES, RESULT_TOO_LARGE
from django_flowq.workflows.nodes import Node
from django_flowq.workflows.unit_of_work import UnitOfWork

_METRICS = {"partially_failed": "workflows_failed"}
_decode_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def finalize_finished_workflows(unit: UnitOfWork, finished_flows: list[WorkflowRow]) -> None:
    """Finalize workflows whose steps have all finished. A stopping one is finalized after its rollback."""
    flows = [flow for flow in finished_flows if not flow.ending and flow.status == WorkflowStatus.RUNNING]
    finalize_workflows(
        unit, [(flow, "partially_failed" if flow.steps_failed else "completed") for flow in flows]
    )


def finalize_workflows(unit: UnitOfWork, outcomes: list[tuple[WorkflowRow, str]]) -> None:
    """Finalize each (workflow, status) in `outcomes`. Children must precede their parents."""
    children = [(flow, status) for flow, status in outcomes if flow.parent_step_id]
    unit.load_steps(flow.parent_step_id for flow, _ in children if flow.parent_step_id)
    _prefetch_contexts(unit, [flow for flow, status in children if status == WorkflowStatus.COMPLETED])
    for flow, status in outcomes:
        step_jobs.flush_if_full(unit)
        unit.change(flow, status=status, ending=None, finished_at=unit.now)
        if flow.parent_step_id:
            _finish_parent_step(unit, flow, flow.parent_step_id)
        if flow.callbacks:
            _create_callback_job(unit, flow, specs.decode_callbacks(flow.callbacks))
    if status_by_child_id := {
        UUID(flow.id): status
        for flow, status in outcomes
        if (flow.idempotency_key or "").startswith(durable_hooks.CHILD_KEY_PREFIX)
    }:
        durable_hooks.get_hooks().handle_finished_workflows(status_by_child_id)
    for status in {status for _, status in outcomes}:
        labels = [(flow.tenant, "") for flow, final_status in outcomes if final_status == status]
        counters.increment(_METRICS.get(status, f"workflows_{status}"), labels)
    if outcomes and signals.workflow_finished.has_receivers:
        database.after_commit(lambda: _emit_finished(ids.parse_uuids([flow.id for flow, _ in outcomes])))


def _finish_parent_step(unit: UnitOfWork, child: WorkflowRow, step_id: str) -> None:
    step = unit.steps[step_id]
    if child.status == WorkflowStatus.CANCELLED and unit.get_flow(step).ending:
        transitions.end_step(unit, step, StepStatus.CANCELLED, error=transitions.STOPPED_ERROR)
    elif child.status != WorkflowStatus.COMPLETED:
        transitions.fail_step(
            unit, step, f"Its child workflow ended as {child.status}: {_format_error(child)}"
        )
    elif (result := _build_child_result(unit, child)) is None:
        transitions.fail_step(unit, step, RESULT_TOO_LARGE)
    else:
        transitions.complete_step(unit, step, result)


def _format_error(flow: WorkflowRow) -> str:
    # A single line, because the parent's error has its own lines for failed rollbacks.
    return (flow.error or "").replace("\n", " ")


def _prefetch_contexts(unit: UnitOfWork, children: list[WorkflowRow]) -> None:
    unit.load_all_steps(children)
    unit.prefetch(children, "initial_context")
    unit.prefetch([step for flow in children for step in unit.get_steps(flow)], "result")


def _build_child_result(unit: UnitOfWork, child: WorkflowRow) -> Encoded | None:
    """Return the child's context, as its parent step's result, or None if it exceeds MAX_RESULT_BYTES."""
    initial = unit.read_value(child, "initial_context") or Encoded("{}")
    members, size = Node(_decode_members(initial.text), initial.types).get_members(), 0
    for step in unit.get_steps(child):
        if result := unit.read_value(step, "result"):
            if (size := size + get_size(result)) > MAX_RESULT_BYTES:
                return None
            members[step.name] = Node(msgspec.Raw(result.text), result.types)
    context = Node.compose(members).serialize()
    return context if get_size(context) <= MAX_RESULT_BYTES else None


def _create_callback_job(unit: UnitOfWork, flow: WorkflowRow, callbacks: specs.Callbacks) -> None:
    name = "on_completed" if flow.status == WorkflowStatus.COMPLETED else "on_failed"
    if not (spec := getattr(callbacks, name)):
        return
    # Task.prepare_callback needs the task's code, which this process may lack.
    parameter = callbacks.parameters.get(name)
    payload = json_codec.encode({parameter: UUID(flow.id)} if parameter else {})
    links = {"traits": {"callback": Workflow._meta.label}}
    if flow.encrypted:
        links = rows.mark_encrypted(links)
    try:
        jobs = rows.build_insert_batches([Call(specs.restore_task(spec, flow.tenant), payload, None, links)])
    except Exception:
        # A key function of the task raised. The workflow must still be finalized.
        jobs = rows.build_insert_batches(
            [Call(specs.build_stub_task(spec, flow.tenant), payload, None, links)]
        )
    unit.jobs.new += jobs


def _emit_finished(workflow_ids: list[UUID]) -> None:
    for workflow in (
        database.get_queryset(Workflow).filter(querysets.InArray("id", workflow_ids)).order_by("id")
    ):
        signals.workflow_finished.emit(Workflow, workflow=workflow)
