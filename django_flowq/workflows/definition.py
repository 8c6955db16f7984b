"""The definition of a workflow before it starts. Flow and the API build one, and `validation` checks it."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

import msgspec

from django_flowq.tasks.task import Call, Deferred, Task
from django_flowq.workflows.conditions import Condition, Ref

MAX_STEPS = 10_000
MAX_DEPENDENCIES = 500_000
MAX_ITEMS = 100_000
MAX_NESTING_DEPTH = 8
MAX_DEFINITION_BYTES = 128 * 1024 * 1024
PARENT = "_parent"


class FanOut(msgspec.Struct, frozen=True):
    """Run a step's task once for each element of the list at `path`, passed as `item_key`."""

    path: str
    item_key: str = "item"
    max_items: int = MAX_ITEMS


@dataclass(frozen=True, eq=False)
class StepDefinition:
    """Exactly one of `call`, `child` and `wait` is set."""

    name: str
    call: Call | None = None
    child: FlowDefinition | None = None
    wait: bool = False
    after: Iterable[str] = ()
    when: Condition | None = None
    on_failure: str = "halt"
    fan_out: FanOut | None = None
    rollback: Call | None = None
    # Added to a child's context.
    payload: Mapping[str, Any] | None = None
    # The timeout of a step that waits for a message.
    timeout: float | timedelta | None = None
    metadata: Mapping[str, Any] | None = None


@dataclass(frozen=True, eq=False)
class FlowDefinition:
    name: str
    steps: tuple[StepDefinition, ...]
    context: Mapping[str, Any] | None = None
    metadata: Mapping[str, Any] | None = None
    timeout: float | timedelta | None = None
    on_completed: Call | None = None
    on_failed: Call | None = None

    def with_calls(self, transform: Callable[[Call], Call]) -> FlowDefinition:
        """Return a copy with `transform` applied to each call in the tree, in a deterministic order."""

        def apply(call: Call | None) -> Call | None:
            return call and transform(call)

        steps = tuple(
            replace(
                step,
                call=apply(step.call),
                rollback=apply(step.rollback),
                child=step.child and step.child.with_calls(transform),
            )
            for step in self.steps
        )
        return replace(
            self, steps=steps, on_completed=apply(self.on_completed), on_failed=apply(self.on_failed)
        )


def build_call_from_json(
    task: Task[Any, Any], payload: Any, *, refs: Mapping[str, str] | None = None, item_key: str | None = None
) -> Call:
    """Build a step's call from plain JSON arguments. `refs` maps further arguments to context paths."""
    deferred: dict[str, Deferred | None] = {name: Ref(path) for name, path in (refs or {}).items()}
    if item_key is not None:
        deferred[item_key] = None
    arguments = task.definition.arguments
    for name in deferred:
        arguments.check_known(name)
    return Call(
        task, arguments.without_parameters(frozenset(deferred)).encode_json(payload), deferred or None
    )


def accepts_item(task: Task[Any, Any], supplied_names: Collection[str], fan_out: FanOut) -> bool:
    """Whether a rollback leaves the fan-out's item parameter unfilled, and so runs once for each item."""
    return fan_out.item_key in task.definition.arguments.parameters and fan_out.item_key not in supplied_names


def bind_item(rollback: Call, fan_out: FanOut) -> Call:
    """Return `rollback` with its item parameter deferred, which `prepare` does only for a required one."""
    deferred = rollback.deferred or {}
    if not accepts_item(rollback.task, {*rollback.arguments, *deferred}, fan_out):
        return rollback
    return msgspec.structs.replace(rollback, deferred={**deferred, fan_out.item_key: None})


def build_callback_call(task: Task[Any, Any]) -> Call:
    """Build the call for `on_completed` or `on_failed`, whose first parameter receives the workflow."""
    first_parameter = next(iter(task.definition.arguments.parameters), None)
    return build_call_from_json(task, {}, item_key=first_parameter)
