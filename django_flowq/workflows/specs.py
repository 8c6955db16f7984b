"""The stored form of a validated definition, and the conversion of tasks to and from it.

`validation` builds these, and the engine reads them, even in a process that lacks the tasks' code.

Workers of the previous release read them during a deploy. They ignore unknown fields, so add only optional
ones. Each `*_types` field holds the type descriptor of the JSON value beside it.
"""

from datetime import datetime, timedelta
from functools import lru_cache
from typing import Any

import msgspec

from django_flowq import conf, encryption, json_codec
from django_flowq.exceptions import InvalidOption
from django_flowq.options import DEFAULT_BACKOFF, Backoff
from django_flowq.tasks import registry
from django_flowq.tasks.definition import TaskDefinition
from django_flowq.tasks.limits import (
    LIMIT_VALIDATORS,
    TENANT,
    Batch,
    Breaker,
    Concurrency,
    Debounce,
    RateLimit,
)
from django_flowq.tasks.task import Task
from django_flowq.workflows.conditions import Condition
from django_flowq.workflows.definition import FanOut

_COPIED_OPTIONS = ("queue_name", "priority", "max_attempts", "timeout")
_TIME_OPTIONS = ("run_after", "start_by")
_LIMIT_CLASSES: dict[str, Any] = {
    "concurrency": Concurrency,
    "rate_limit": RateLimit,
    "breaker": Breaker,
    "debounce": Debounce,
    "batch": Batch,
}
_UNSTORED_FIELDS = {("concurrency", "stop_on_dead_letter"), ("breaker", "key")}


class Spec(msgspec.Struct, frozen=True, omit_defaults=True):
    pass


class TaskSpec(Spec, frozen=True):
    """A task and the options of its jobs."""

    name: str
    queue_name: str
    priority: int
    max_attempts: int
    timeout: float | None
    backoff: tuple[str, float, float, float] | None = None
    # A number is a delay from when the step starts.
    run_after: datetime | float | None = None
    start_by: datetime | float | None = None
    tenant: str = ""
    metadata: str | None = None
    module: str | None = None
    sensitive: tuple[str, ...] = ()
    is_async: bool = False
    remote: bool = False
    at_most_once: bool = False
    if_late: str = "dead_letter"
    # JSON text: the task's limits.
    limits: str | None = None
    backoff_delays: tuple[float, ...] = ()
    encrypted: bool = False


class RefSpec(Spec, frozen=True):
    path: str
    # JSON text.
    default: str | None = None
    default_types: str | None = None


class CallSpec(Spec, frozen=True):
    task: TaskSpec
    payload: str
    refs: dict[str, RefSpec] = {}
    item_key: str | None = None
    payload_types: str | None = None


class Source(Spec, frozen=True):
    """A resolved path: `up` ancestors away, in the result at `position` or else the initial context."""

    keys: tuple[str, ...]
    position: int | None = None
    up: int = 0


class StepSpec(Spec, frozen=True):
    name: str
    after: tuple[str, ...] = ()
    on_failure: str = "halt"
    call: CallSpec | None = None
    child: FlowSpec | None = None
    when: Condition | None = None
    fan_out: FanOut | None = None
    rollback: CallSpec | None = None
    payload: dict[str, Any] | None = None
    timeout: float | None = None
    metadata: dict[str, Any] | None = None
    sources: dict[str, Source] = {}
    payload_types: str | None = None

    @property
    def kind(self) -> str:
        return "fan_out" if self.fan_out else "task" if self.call else "child" if self.child else "wait"


class Callbacks(Spec, frozen=True):
    on_completed: TaskSpec | None = None
    on_failed: TaskSpec | None = None
    # The parameter of each callback that receives the workflow.
    parameters: dict[str, str] = {}


class FlowSpec(Spec, frozen=True):
    name: str
    steps: list[StepSpec]
    # For each step, the positions of those that depend on it.
    dependents: list[list[int]]
    context: dict[str, Any] = {}
    metadata: dict[str, Any] | None = None
    timeout: float | None = None
    callbacks: Callbacks | None = None
    context_types: str | None = None


decode_step = msgspec.json.Decoder(StepSpec).decode
decode_callbacks = msgspec.json.Decoder(Callbacks).decode


def needs_encryption(spec: FlowSpec) -> bool:
    """Whether TASK_DEFAULTS or any task in the tree of `spec` is encrypted. Values pass between its steps."""
    tasks = [call.task for step in spec.steps for call in (step.call, step.rollback) if call]
    if spec.callbacks:
        tasks += filter(None, (spec.callbacks.on_completed, spec.callbacks.on_failed))
    return (
        encryption.is_inherited.get()
        or bool(conf.get_settings().task_defaults.get("encrypted"))
        or any(task.encrypted for task in tasks)
        or any(needs_encryption(step.child) for step in spec.steps if step.child)
    )


def build_task_spec(task: Task[Any, Any]) -> TaskSpec:
    return _build_cached_task_spec(task, tuple(conf.get_settings().task_defaults.items()))


@lru_cache(maxsize=1024)
def _build_cached_task_spec(task: Task[Any, Any], defaults: object) -> TaskSpec:
    options, definition = task.options, task.definition
    if options.get("idempotency_key") is not None:
        raise InvalidOption("idempotency_key", "a step cannot share a job. Give the key to start().")
    times: dict[str, Any] = {
        name: value.total_seconds() if isinstance(value := options.get(name), timedelta) else value
        for name in _TIME_OPTIONS
    }
    return TaskSpec(
        task.name,
        **{name: options[name] for name in _COPIED_OPTIONS},
        **times,
        backoff=None if options["backoff"] == DEFAULT_BACKOFF else options["backoff"].stored_fields,
        backoff_delays=options["backoff"].delays,
        tenant=options.get("tenant") or "",
        metadata=json_codec.encode(options["metadata"]) if options.get("metadata") else None,
        module=registry.get_lookup_traits(task).get("module"),
        sensitive=definition.sensitive,
        encrypted=definition.is_encrypted,
        is_async=definition.is_async,
        remote=definition.remote,
        at_most_once=definition.at_most_once,
        if_late=definition.if_late,
        limits=_serialize_limits(definition),
    )


def _serialize_limits(definition: TaskDefinition) -> str | None:
    """Store the first limit of each option, with the fields that 0.1.2 can read.

    Jobs that are created without the task's code get their full limit keys when they are claimed.
    """

    def to_json(value: Any) -> Any:
        if callable(value) or value is TENANT:
            return None
        return value.total_seconds() if isinstance(value, timedelta) else value

    first_limits = {option: limits[0] for option, limits in definition.limits.declared.items() if limits}
    limits = {
        option: {
            name: to_json(value)
            for name, value in vars(limit).items()
            if (option, name) not in _UNSTORED_FIELDS
        }
        for option in _LIMIT_CLASSES
        if (limit := first_limits.get(option) or getattr(definition, option))
    }
    return json_codec.encode(limits) if limits else None


def restore_task(spec: TaskSpec, tenant: str) -> Task[Any, Any]:
    """Return the task with its stored options. `tenant` is the workflow's."""
    registered = registry.find_task(spec.name, {"module": spec.module})
    # A name accepted through a REMOTE_TASKS pattern must not run Python code that only this process has.
    if registered and spec.remote and not registered.definition.remote:
        registered = None
    return _build_task(spec, tenant, registered and registered.definition)


def build_stub_task(spec: TaskSpec, tenant: str) -> Task[Any, Any]:
    """Return a task that creates the same jobs without running any of the project's code."""
    return _build_task(spec, tenant, None)


@lru_cache(maxsize=1024)
def _build_task(spec: TaskSpec, tenant: str, definition: TaskDefinition | None) -> Task[Any, Any]:
    overrides = {name: getattr(spec, name) for name in _COPIED_OPTIONS}
    for name in _TIME_OPTIONS:
        if (value := getattr(spec, name)) is not None:
            overrides[name] = timedelta(seconds=value) if isinstance(value, float) else value
    overrides["backoff"] = Backoff.from_stored(spec.backoff, spec.backoff_delays)
    overrides["tenant"] = spec.tenant or tenant
    overrides["metadata"] = spec.metadata and json_codec.decode(spec.metadata)
    return Task(definition or _build_stub_definition(spec), overrides)


def _build_stub_definition(spec: TaskSpec) -> TaskDefinition:
    limits = {
        name: _LIMIT_CLASSES[name](**fields)
        for name, fields in json_codec.decode(spec.limits or "{}").items()
    }
    limits |= {option: validate(option, limits.get(option)) for option, validate in LIMIT_VALIDATORS.items()}
    handlers = (
        (_stub_batch_handler, _async_stub_batch_handler)
        if "batch" in limits
        else (_stub_handler, _async_stub_handler)
    )
    return TaskDefinition(
        handlers[spec.is_async],
        spec.name,
        spec.module or "",
        at_most_once=spec.at_most_once,
        remote=spec.remote,
        sensitive=spec.sensitive,
        encrypted=spec.encrypted,
        if_late=spec.if_late,
        **limits,
    )


# Stub handlers, which give signatures to tasks that another process will run.
def _stub_handler(**arguments: Any) -> None: ...
def _stub_batch_handler(items: list[Any]) -> None: ...
async def _async_stub_handler(**arguments: Any) -> None: ...
async def _async_stub_batch_handler(items: list[Any]) -> None: ...
