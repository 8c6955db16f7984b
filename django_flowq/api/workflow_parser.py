"""Converts a request body to a FlowDefinition, for the workflow views. The workflows package validates it."""

from msgspec.structs import asdict

from django_flowq import validators
from django_flowq.api import errors, permissions
from django_flowq.api.callers import Caller
from django_flowq.api.errors import ApiError
from django_flowq.api.schemas import job_config, workflow_definitions
from django_flowq.tasks.task import Call
from django_flowq.workflows import conditions, definition
from django_flowq.workflows.definition import FanOut, FlowDefinition, StepDefinition


def parse_workflow(
    caller: Caller, body: workflow_definitions.WorkflowDefinition, depth: int = 0
) -> FlowDefinition:
    if depth > definition.MAX_NESTING_DEPTH:
        raise ApiError(400, f"workflow: it is nested more than {definition.MAX_NESTING_DEPTH} levels deep.")
    steps = []
    for index, step in enumerate(body.steps):
        with errors.prefix_errors(f"steps[{index}]"):
            steps.append(_parse_step(caller, step, depth))
    return FlowDefinition(body.name, tuple(steps), body.context, body.metadata, body.timeout_secs)


def _parse_step(caller: Caller, body: workflow_definitions.WorkflowStep, depth: int) -> StepDefinition:
    if sum(map(bool, (body.task_name, body.workflow, body.wait))) != 1:
        raise ApiError(400, "task_name: give exactly one of task_name, workflow and wait.")
    for name in ("refs", "queue", "config"):
        if getattr(body, name) and not body.task_name:
            raise ApiError(400, f"{name}: only a step with a task_name can have it.")
    validators.build_choice_validator("continue")("on_success", body.on_success or "continue")
    fan_out = None
    if body.fan_out:
        fan_out = FanOut(**{name: value for name, value in asdict(body.fan_out).items() if value is not None})
    rollback = None
    if body.rollback:
        with errors.prefix_errors("rollback"):
            rollback = _parse_rollback(caller, body.rollback, fan_out)
    return StepDefinition(
        body.name,
        call=_parse_call(caller, body, fan_out) if body.task_name else None,
        child=parse_workflow(caller, body.workflow, depth + 1) if body.workflow else None,
        wait=body.wait is not None,
        after=body.depends_on or (),
        when=None if body.when is None else conditions.parse_condition(body.when),
        on_failure=body.on_failure or "halt",
        fan_out=fan_out,
        rollback=rollback,
        payload=None if body.task_name else body.payload or None,
        timeout=body.wait.timeout_secs if body.wait else None,
        metadata=body.metadata,
    )


def _parse_rollback(caller: Caller, body: workflow_definitions.Rollback, fan_out: FanOut | None) -> Call:
    per_item = body.per_item
    if per_item and not fan_out:
        raise ApiError(400, "per_item: only a step with a fan_out has items.")
    if per_item is None and fan_out:
        supplied_names = {*(body.payload or ()), *(body.refs or ())}
        per_item = definition.accepts_item(
            permissions.get_exposed_task(body.task_name or ""), supplied_names, fan_out
        )
    return _parse_call(caller, body, fan_out if per_item else None)


def _parse_call(caller: Caller, body: workflow_definitions.Work, fan_out: FanOut | None) -> Call:
    task = permissions.get_exposed_task(body.task_name or "")
    task = task.using(**job_config.parse_job_options(body.config, task, body.queue))
    with errors.prefix_errors("payload"):
        call = definition.build_call_from_json(
            task, body.payload or {}, refs=body.refs, item_key=fan_out.item_key if fan_out else None
        )
    return permissions.authorize_call(caller, call)
