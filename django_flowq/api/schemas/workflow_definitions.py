"""Structs of a workflow definition, which `workflow_parser` reads and the workflow views return."""

from typing import Annotated, Any

from msgspec import Meta

from django_flowq.api.schemas.common import Input, JsonObject, Name, TimeoutSeconds, build_enum_meta
from django_flowq.api.schemas.job_config import JobConfig, round_up_seconds, serialize_job_options
from django_flowq.models import step
from django_flowq.options import Backoff
from django_flowq.workflows import definition

Refs = Annotated[dict[str, str], Meta(description="Further arguments, each a dotted path in the context.")]
StepCondition = Annotated[
    JsonObject, Meta(description='{"path", "op", "value"}, {"all": [...]}, {"any": [...]} or {"not": {...}}.')
]


class FanOut(Input, frozen=True, kw_only=True):
    path: str
    item_key: Name | None = None
    max_items: Annotated[int, Meta(ge=1, le=definition.MAX_ITEMS)] | None = None


class Work(Input, frozen=True, kw_only=True):
    """A task to call: a step's own, or its rollback."""

    task_name: str | None = None
    payload: JsonObject | None = None
    refs: Refs | None = None
    queue: Name | None = None
    config: JobConfig | None = None


class Rollback(Work, frozen=True, kw_only=True):
    per_item: (
        Annotated[bool, Meta(description="Undo a fan-out with a job for each completed item.")] | None
    ) = None


class Wait(Input, frozen=True, kw_only=True):
    """Makes a step that completes when it is sent a message."""

    timeout_secs: TimeoutSeconds | None = None


class WorkflowStep(Work, frozen=True, kw_only=True):
    """Has exactly one of task_name, workflow and wait."""

    name: Name
    depends_on: list[str] | None = None
    when: StepCondition | None = None
    on_failure: Annotated[str, build_enum_meta(step.OnFailure.values)] | None = None
    on_success: Annotated[str, build_enum_meta(["continue"])] | None = None
    fan_out: FanOut | None = None
    rollback: Rollback | None = None
    workflow: WorkflowDefinition | None = None
    wait: Wait | None = None
    metadata: JsonObject | None = None


class WorkflowDefinition(Input, frozen=True, kw_only=True):
    name: Name
    steps: Annotated[list[WorkflowStep], Meta(min_length=1, max_length=definition.MAX_STEPS)]
    context: JsonObject | None = None
    metadata: JsonObject | None = None
    timeout_secs: TimeoutSeconds | None = None


def serialize_step(description: dict[str, Any]) -> WorkflowStep:
    call, child, rollback = description["call"], description["child"], description["rollback"]
    return WorkflowStep(
        **(_serialize_call(call) if call else {"payload": description["payload"]}),
        name=description["name"],
        depends_on=description["after"],
        when=description["when"],
        on_failure=description["on_failure"],
        on_success="continue",
        fan_out=description["fan_out"] and FanOut(**description["fan_out"]),
        rollback=rollback
        and Rollback(**_serialize_call(rollback), per_item=rollback["item_key"] is not None),
        workflow=child and _serialize_definition(child),
        wait=None if call or child else Wait(timeout_secs=serialize_timeout(description["timeout"])),
        metadata=description["metadata"],
    )


def _serialize_definition(description: dict[str, Any]) -> WorkflowDefinition:
    return WorkflowDefinition(
        name=description["name"],
        steps=[serialize_step(child_step) for child_step in description["steps"]],
        context=description["context"],
        metadata=description["metadata"],
        timeout_secs=serialize_timeout(description["timeout"]),
    )


def _serialize_call(call: dict[str, Any]) -> dict[str, Any]:
    return {
        **{name: call[name] for name in ("task_name", "payload", "refs")},
        "queue": call["queue_name"],
        "config": serialize_job_options(call | {"backoff": Backoff(**call["backoff"])}),
    }


def serialize_timeout(seconds: float | None) -> int | None:
    return None if seconds is None else round_up_seconds(seconds)
