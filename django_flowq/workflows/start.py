"""Validates and stores new workflows, through the enqueue middleware. Called by Flow and the API."""

from collections.abc import Sequence
from uuid import UUID

import msgspec
from msgspec import UNSET

from django_flowq import options, validators
from django_flowq.db import database, instances
from django_flowq.db.queries.workflow_rows import WorkflowRow
from django_flowq.exceptions import FlowqError
from django_flowq.jobs import enqueue, middleware
from django_flowq.models import Workflow, ids
from django_flowq.tasks.task import Call
from django_flowq.tasks.tenant_context import resolve_tenant
from django_flowq.workflows import create, engine, validation
from django_flowq.workflows.definition import FlowDefinition
from django_flowq.workflows.specs import FlowSpec
from django_flowq.workflows.unit_of_work import UnitOfWork


def start_workflow(
    definition: FlowDefinition, *, idempotency_key: str | None = None, tenant: str | None = None
) -> Workflow:
    """Validate and store a workflow with its first jobs. `idempotency_key` is scoped to tenant and name."""
    key = validators.allow_none(options.validate_identifier)("idempotency_key", idempotency_key)
    return _start_and_notify([definition], key, resolve_tenant(tenant))[0]


def start_workflows(definitions: Sequence[FlowDefinition], *, tenant: str | None = None) -> list[Workflow]:
    return _start_and_notify(definitions, None, resolve_tenant(tenant))


def _start_and_notify(definitions: Sequence[FlowDefinition], key: str | None, tenant: str) -> list[Workflow]:
    workflows = _start_with_middleware(definitions, key, tenant)
    if enqueue.observer:
        enqueue.observer(workflows)
    return workflows


def _start_with_middleware(
    definitions: Sequence[FlowDefinition], key: str | None, tenant: str
) -> list[Workflow]:
    specs = [validation.validate_definition(definition) for definition in definitions]
    if not (layers := middleware.get_hooks().enqueue):
        return _store_workflows(specs, key, tenant)
    calls: list[Call] = []
    started: list[Workflow] = []

    def collect(call: Call) -> Call:
        calls.append(call.using(tenant=tenant) if tenant and not call.task.options.get("tenant") else call)
        return call

    def store(final_calls: list[Call]) -> list[UUID]:
        if len(final_calls) != len(calls):
            raise FlowqError(
                "A middleware cannot add calls to a workflow or drop them. To reject one, raise."
            )
        remaining = iter(final_calls)
        changed = [
            validation.validate_definition(definition.with_calls(lambda _: next(remaining)))
            for definition in definitions
        ]
        started.extend(_store_workflows(changed, key, tenant))
        # Most of the jobs do not exist yet, so these ids are placeholders.
        return ids.parse_uuids(ids.generate_hex_ids(len(final_calls)))

    for definition in definitions:
        definition.with_calls(collect)
    middleware.call_layers(layers, calls, store)
    if len(started) != len(definitions):
        raise FlowqError("A middleware's enqueue must call call_next once. To reject a workflow, raise.")
    return started


def _store_workflows(specs: list[FlowSpec], key: str | None, tenant: str) -> list[Workflow]:
    with engine.open_unit_of_work() as unit:
        flows = [_create_or_get(unit, spec, key, tenant or _infer_tenant(spec)) for spec in specs]
        create.notify_created([flow for flow in flows if isinstance(flow, WorkflowRow)])
    return [_to_model(flow) if isinstance(flow, WorkflowRow) else flow for flow in flows]


def _create_or_get(unit: UnitOfWork, spec: FlowSpec, key: str | None, tenant: str) -> WorkflowRow | Workflow:
    # This repeats only if retention deletes the existing workflow between the two statements.
    while not (flow := create.create_root(unit, spec, tenant, key)):
        if (
            existing := database.get_queryset(Workflow)
            .filter(idempotency_key=key, name=spec.name, tenant=tenant)
            .first()
        ):
            existing.is_duplicate = True
            return existing
    return flow


def _infer_tenant(spec: FlowSpec) -> str:
    """Return the tenant that all its calls share, as when middleware sets it, or ""."""
    tenants = {step.call.task.tenant for step in spec.steps if step.call}
    tenants.update(_infer_tenant(step.child) for step in spec.steps if step.child)
    return tenants.pop() if len(tenants) == 1 else ""


def _to_model(flow: WorkflowRow) -> Workflow:
    values = {name: value for name, value in msgspec.structs.asdict(flow).items() if value is not UNSET}
    return instances.build_instance(Workflow, values, database.get_alias())
