"""Validates a definition and its dependency graph, and returns its stored form or raises InvalidWorkflow.

Called by `start` and `Flow.check`. It runs no query.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from typing import Any

import msgspec

from django_flowq import json_codec, options, validators
from django_flowq.exceptions import InvalidOption, InvalidPayload, InvalidWorkflow, suggest_name
from django_flowq.tasks.task import Call
from django_flowq.values import codec
from django_flowq.values.codec import Encoded
from django_flowq.workflows import conditions, specs
from django_flowq.workflows.buffers import MAX_TOTAL_PAYLOAD_BYTES, PAYLOADS_TOO_LARGE
from django_flowq.workflows.conditions import MISSING, Condition, Ref
from django_flowq.workflows.definition import (
    MAX_DEFINITION_BYTES,
    MAX_DEPENDENCIES,
    MAX_ITEMS,
    MAX_NESTING_DEPTH,
    MAX_STEPS,
    PARENT,
    FanOut,
    FlowDefinition,
    StepDefinition,
)
from django_flowq.workflows.nodes import Node
from django_flowq.workflows.specs import Callbacks, CallSpec, FlowSpec, RefSpec, Source, StepSpec

_validate_on_failure = validators.build_choice_validator("halt", "skip", "continue")
_validate_timeout = validators.allow_none(validators.validate_positive_seconds)
_validate_metadata = validators.allow_none(options.validate_metadata)

_MAX_PATH_LENGTH = 1_000
_MAX_CYCLE_NAMES = 20


def validate_definition(definition: FlowDefinition) -> FlowSpec:
    spec = _TreeValidator().validate_flow(definition, None, {}, 0)
    _check_first_payloads(spec)
    return spec


def encode_value(option: str, value: Any) -> Encoded:
    """Encode a value for the context, within the limits of a payload."""
    try:
        return codec.encode(value)
    except json_codec.ERRORS as error:
        raise InvalidOption(option, f"cannot be stored: {error}.") from None


class _TreeValidator:
    """Counts a tree's steps while it validates them, so that it rejects an oversized tree early."""

    def __init__(self) -> None:
        self.steps = self.dependencies = self.stored_bytes = 0

    def validate_flow(
        self, definition: FlowDefinition, parent: StepScope | None, payload: Mapping[str, Any], depth: int
    ) -> FlowSpec:
        name = None
        try:
            self.steps += len(definition.steps)
            if not definition.steps or self.steps > MAX_STEPS:
                raise InvalidOption("steps", f"expected 1 to {MAX_STEPS:,} steps, children's included.")
            if depth > MAX_NESTING_DEPTH:
                raise InvalidOption("workflow", f"it is nested more than {MAX_NESTING_DEPTH} levels deep.")
            context, context_types = _validate_context("context", definition.context)
            graph, context_names = self._build_graph(definition.steps), {*context, *payload}
            steps = []
            for position, name in enumerate(graph.names):  # noqa: B007  Named in the error.
                steps.append(
                    self._validate_step(
                        definition.steps[position], StepScope(graph, position, context_names, parent), depth
                    )
                )
                self._count_bytes(steps[-1])
            name = None
            return FlowSpec(
                validators.validate_name("name", definition.name),
                steps,
                graph.dependents,
                context,
                _validate_metadata("metadata", definition.metadata),
                _validate_timeout("timeout", definition.timeout),
                _build_callbacks(definition),
                context_types,
            )
        except (InvalidOption, InvalidPayload) as error:
            step = f", step {name!r}" if name else ""
            raise InvalidWorkflow(f"Workflow {definition.name!r:.80}{step}: {error}") from None

    def _count_bytes(self, step: StepSpec) -> None:
        """A child's steps are stored, and so counted, once for each level that contains them."""
        self.stored_bytes += len(msgspec.json.encode(step))
        if self.stored_bytes > MAX_DEFINITION_BYTES:
            raise InvalidOption(
                "steps",
                f"their definitions are over {MAX_DEFINITION_BYTES:,} bytes in all. "
                "Store large values elsewhere and pass their keys.",
            )

    def _build_graph(self, steps: tuple[StepDefinition, ...]) -> Graph:
        names = [validators.validate_name("a step's name", step.name) for step in steps]
        if PARENT in names:
            raise InvalidOption("steps", f"the name {PARENT!r} is reserved for a parent's context.")
        after = []
        for name, step in zip(names, steps, strict=True):
            after.append(dict.fromkeys(validators.validate_names(f"after, of step {name!r}", step.after)))
            self.dependencies += len(after[-1])
            if self.dependencies > MAX_DEPENDENCIES:
                raise InvalidOption("after", f"expected at most {MAX_DEPENDENCIES:,} dependencies in all.")
        return Graph(names, after)

    def _validate_step(self, definition: StepDefinition, scope: StepScope, depth: int) -> StepSpec:
        _check_step_options(definition)
        graph, sources = scope.graph, dict[str, Source]()
        if definition.when is not None:
            for leaf in conditions.iterate_comparisons(definition.when):
                is_optional = leaf.op == "exists" or leaf.default is not None
                sources[leaf.path] = scope.locate("when", leaf.path, optional=is_optional)
        if fan_out := definition.fan_out:
            sources[fan_out.path] = scope.locate("fan_out", fan_out.path)
            fan_out = FanOut(
                fan_out.path,
                validators.validate_name("fan_out.item_key", fan_out.item_key),
                validators.validate_integer("fan_out.max_items", fan_out.max_items, 0, MAX_ITEMS),
            )
        payload, payload_types = _validate_context("payload", definition.payload)
        return StepSpec(
            graph.names[scope.position],
            tuple(graph.names[dependency] for dependency in graph.dependencies[scope.position]),
            _validate_on_failure("on_failure", definition.on_failure),
            _validate_call(definition.call, scope, sources, fan_out, is_rollback=False)
            if definition.call
            else None,
            self.validate_flow(definition.child, scope, payload, depth + 1) if definition.child else None,
            definition.when,
            fan_out,
            _validate_call(definition.rollback, scope, sources, fan_out, is_rollback=True)
            if definition.rollback
            else None,
            payload or None,
            _validate_timeout("timeout", definition.timeout),
            _validate_metadata("metadata", definition.metadata),
            sources,
            payload_types,
        )


_OPTION_TYPES = (
    ("call", Call, "task.prepare(...), a function decorated with @task, or a Flow"),
    ("rollback", Call, "task.prepare(...) or a function decorated with @task"),
    ("fan_out", FanOut, "a Ref to a list, such as Ref('fetch.images')"),
    ("when", Condition, "a comparison of a Ref"),
)


def _check_step_options(definition: StepDefinition) -> None:
    for option, expected_type, description in _OPTION_TYPES:
        if (value := getattr(definition, option)) is not None and not isinstance(value, expected_type):
            raise InvalidOption(option, f"expected {description}, got a {type(value).__name__}.")
    if (definition.call is not None) + (definition.child is not None) + definition.wait != 1:
        raise InvalidOption("step", "expected exactly one of a task, a child workflow and a wait.")
    if definition.fan_out and not definition.call:
        raise InvalidOption("fan_out", "only a task can fan out.")
    if definition.payload and not definition.child:
        raise InvalidOption("payload", "only a child workflow takes one apart from its call.")
    if definition.timeout is not None and not definition.wait:
        raise InvalidOption("timeout", "only a wait takes one. Set it on the task or on the child workflow.")
    if definition.rollback and definition.wait:
        raise InvalidOption("rollback", "a wait does nothing that could be undone.")


def _validate_call(
    call: Call, scope: StepScope, sources: dict[str, Source], fan_out: FanOut | None, *, is_rollback: bool
) -> CallSpec:
    refs, item_key = {}, fan_out.item_key if fan_out and not is_rollback else None
    for name, deferred in (call.deferred or {}).items():
        option = f"{'rollback ' * is_rollback}argument {name!r}"
        if isinstance(deferred, Ref):
            default, types = (
                (None, None) if deferred.default is MISSING else encode_value(option, deferred.default)
            )
            source = scope.locate(
                option, deferred.path, allow_own_result=is_rollback, optional=default is not None
            )
            refs[name], sources[deferred.path] = RefSpec(deferred.path, default, types), source
        elif fan_out and name == fan_out.item_key:
            item_key = name
        else:
            raise InvalidOption(option, f"{call.task_name} needs it. Pass it, or give the step a fan_out.")
    if item_key:
        call.task.definition.arguments.check_known(item_key)
        if item_key in refs or item_key in call.arguments:
            raise InvalidOption("fan_out", f"it fills the argument {item_key!r}, so the call must not.")
    return CallSpec(specs.build_task_spec(call.task), call.payload, refs, item_key, call.payload_types)


def _build_callbacks(definition: FlowDefinition) -> Callbacks | None:
    calls = {name: call for name in ("on_completed", "on_failed") if (call := getattr(definition, name))}
    if not calls:
        return None
    parameters = {name: parameter for name, call in calls.items() for parameter in call.deferred or ()}
    tasks = {name: specs.build_task_spec(call.task) for name, call in calls.items()}
    return Callbacks(**tasks, parameters=parameters)


def _validate_context(option: str, value: Any) -> Node:
    if value is None:
        return Node({})
    if not isinstance(value, Mapping):
        raise InvalidOption(option, f"expected a dict, got {type(value).__name__}.")
    if PARENT in value:
        raise InvalidOption(option, f"the key {PARENT!r} is reserved for a parent's context.")
    for key in value:
        if not isinstance(key, str):
            raise InvalidOption(option, f"expected keys of type str, got {key!r:.80}.")
    return Node.parse(*encode_value(option, dict(value)))


def _check_first_payloads(spec: FlowSpec) -> None:
    """Reject a workflow whose first steps would exceed MAX_TOTAL_PAYLOAD_BYTES with their Refs resolved."""
    reference_counts = Counter(
        step.sources[ref.path].keys
        for step in spec.steps
        if step.call and not step.after and step.when is None
        for ref in step.call.refs.values()
    )
    total_bytes = 0
    for keys, count in reference_counts.items():
        if value := Node(spec.context).select(keys):
            total_bytes += count * len(msgspec.json.encode(value.raw))
        if total_bytes > MAX_TOTAL_PAYLOAD_BYTES:
            raise InvalidWorkflow(f"Workflow {spec.name!r:.80}: {PAYLOADS_TOO_LARGE}.")


class Graph:
    """The dependencies of one workflow's steps.

    Raises InvalidOption for a duplicate name, an unknown dependency or a cycle.
    """

    def __init__(self, names: Sequence[str], after: Sequence[Collection[str]]) -> None:
        self.names = names
        self.positions: dict[str, int] = {}
        for position, name in enumerate(names):
            if self.positions.setdefault(name, position) != position:
                raise InvalidOption("steps", f"duplicate step name {name!r}.")
        self.dependencies = [
            [self._get_position(dependency, name) for dependency in dependencies]
            for name, dependencies in zip(names, after, strict=True)
        ]
        self.dependents: list[list[int]] = [[] for _ in names]
        for position, dependencies in enumerate(self.dependencies):
            for dependency in dependencies:
                self.dependents[dependency].append(position)
        self._order = self._sort_topologically()

    def is_upstream(self, earlier: int, later: int) -> bool:
        return bool(self._ancestors[later] >> earlier & 1)

    @cached_property
    def _ancestors(self) -> list[int]:
        """For each step, the positions of its ancestors as a bitmask."""
        ancestors = [0] * len(self.names)
        for position in self._order:
            for dependency in self.dependencies[position]:
                ancestors[position] |= ancestors[dependency] | 1 << dependency
        return ancestors

    def _get_position(self, dependency: str, name: str) -> int:
        if dependency not in self.positions:
            suggestion = suggest_name(dependency, self.names)
            raise InvalidOption("after", f"{name!r} depends on the unknown step {dependency!r}. {suggestion}")
        return self.positions[dependency]

    def _sort_topologically(self) -> list[int]:
        # Each position is added before any edge, so a cycle is reported from its first declared step.
        sorter = TopologicalSorter[int](dict.fromkeys(range(len(self.names)), ()))
        for position, dependencies in enumerate(self.dependencies):
            sorter.add(position, *dependencies)
        try:
            return list(sorter.static_order())
        except CycleError as error:
            names = [self.names[position] for position in error.args[1]]
        if len(names) > _MAX_CYCLE_NAMES:
            names[_MAX_CYCLE_NAMES - 1 : -1] = ["..."]
        raise InvalidOption("after", f"the steps form a cycle: {' -> '.join(names)}.")


@dataclass
class StepScope:
    """The names in the context that one step may read."""

    graph: Graph
    position: int
    context: Collection[str]
    parent: StepScope | None

    def locate(
        self, option: str, path: object, *, allow_own_result: bool = False, optional: bool = False
    ) -> Source:
        """Resolve `path`. `allow_own_result` admits the step's own result, and `optional` an absent name."""
        if not isinstance(path, str) or len(path) > _MAX_PATH_LENGTH:
            raise InvalidOption(option, f"expected a dotted path such as 'charge.id', got {path!r:.80}.")
        keys = [validators.validate_name(f"{option}: a part of {path!r:.80}", key) for key in path.split(".")]
        scope, up = self, 0
        while keys[0] == PARENT and scope.parent and len(keys) > 1:
            scope, up, keys = scope.parent, up + 1, keys[1:]
        # A step's name may contain dots. The longest match wins.
        for length in range(len(keys), 0, -1):
            if (position := scope.graph.positions.get(name := ".".join(keys[:length]))) is None:
                continue
            is_own = allow_own_result and not up and position == scope.position
            if not (is_own or scope.graph.is_upstream(position, scope.position)):
                step_name = scope.graph.names[scope.position]
                raise InvalidOption(
                    option,
                    f"{path!r} reads {name!r}, which is not upstream of {step_name!r}. Add it to after.",
                )
            return Source(tuple(keys[length:]), position, up)
        if keys[0] not in scope.context and not optional:
            suggestion = suggest_name(keys[0], [*scope.graph.names, *scope.context])
            raise InvalidOption(option, f"{path!r} names no step and no key of the context. {suggestion}")
        return Source(tuple(keys), None, up)
