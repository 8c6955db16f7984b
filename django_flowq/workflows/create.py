"""Creates the rows of a root or child workflow from its FlowSpec. Called by `start` and `steps`."""

from django_flowq.db import database
from django_flowq.db.queries import workflow_rows
from django_flowq.db.queries.workflow_rows import StepRow, WorkflowRow
from django_flowq.events import wakeups
from django_flowq.models import ids
from django_flowq.workflows import specs, transitions
from django_flowq.workflows.nodes import Node
from django_flowq.workflows.specs import FlowSpec
from django_flowq.workflows.unit_of_work import UnitOfWork


def create_root(
    unit: UnitOfWork, spec: FlowSpec, tenant: str, idempotency_key: str | None
) -> WorkflowRow | None:
    """Create a root workflow. Return None if another workflow has `idempotency_key`."""
    flow = _build_flow_row(unit, spec, tenant, Node(spec.context, spec.context_types))
    flow.idempotency_key = idempotency_key
    flow.encrypted = specs.needs_encryption(spec) or None
    if idempotency_key:
        stored_flow = workflow_rows.encrypt_row(flow) if flow.encrypted else flow
        if not database.get_backend().insert_row_if_unique(stored_flow):
            return None
    _add_rows(unit, flow, spec, flow_is_stored=bool(idempotency_key))
    return flow


def create_child(unit: UnitOfWork, step: StepRow, spec: FlowSpec, payload: Node) -> WorkflowRow:
    parent = unit.get_flow(step)
    context = Node.compose(Node(spec.context, spec.context_types).get_members() | payload.get_members())
    flow = _build_flow_row(unit, spec, parent.tenant, context)
    flow.root_id, flow.parent_id, flow.parent_step_id = parent.root_id, parent.id, step.id
    flow.encrypted = parent.encrypted
    unit.change(step, child_id=flow.id)
    _add_rows(unit, flow, spec, flow_is_stored=False)
    return flow


def notify_created(flows: list[WorkflowRow]) -> None:
    """Notify workers of new deadlines, and tell `wait` that `flows` cannot finish before the commit."""
    if flows:
        topics: set[wakeups.Topic] = {wakeups.MAINTENANCE_TOPIC for flow in flows if flow.timeout}
        database.after_commit(
            lambda: wakeups.notify_now(topics), ids.parse_uuids([flow.id for flow in flows])
        )


def _build_flow_row(unit: UnitOfWork, spec: FlowSpec, tenant: str, context: Node) -> WorkflowRow:
    # The ids of its steps are the consecutive values after this one.
    (flow_id,) = ids.generate_hex_ids(1)
    return workflow_rows.build_row(
        WorkflowRow,
        id=flow_id,
        root_id=flow_id,
        parent_id=None,
        parent_step_id=None,
        name=spec.name,
        tenant=tenant,
        timeout=spec.timeout,
        callbacks=database.encode_json(spec.callbacks) if spec.callbacks else None,
        steps_total=len(spec.steps),
        steps_unfinished=len(spec.steps),
        created_at=unit.now,
        deadline=unit.get_deadline(spec.timeout),
        initial_context=database.encode_json(context.raw),
        context_types=context.types,
        metadata=None if spec.metadata is None else database.encode_json(spec.metadata),
    )


def _add_rows(unit: UnitOfWork, flow: WorkflowRow, spec: FlowSpec, *, flow_is_stored: bool) -> None:
    steps = [
        workflow_rows.build_row(
            StepRow,
            id=workflow_rows.get_step_id(flow.id, position),
            workflow_id=flow.id,
            root_id=flow.root_id,
            position=position,
            name=step.name,
            kind=step.kind,
            on_failure=step.on_failure,
            has_rollback=step.rollback is not None,
            dependents=database.encode_json(spec.dependents[position]),
            blockers=len(step.after),
            result=None,
            result_types=None,
            message=None,
            message_types=None,
            spec=database.encode_json(step),
        )
        for position, step in enumerate(spec.steps)
    ]
    unit.add(flow, list(zip(steps, spec.steps, strict=True)), flow_is_stored=flow_is_stored)
    transitions.begin_workflow(unit, flow)
