"""Assembles a workflow's context from its initial values and step results. It is never stored whole.

Called by `Workflow.context`, by the API, and through `job_owner` for a handler's `context.results`.
"""

import asyncio
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from operator import attrgetter
from typing import Any
from uuid import UUID

from django.db import connections
from django.db.models import Model

from django_flowq import json_codec
from django_flowq.db import database, sizes
from django_flowq.db.queries import workflow_rows
from django_flowq.db.queries.workflow_rows import StepRow, WorkflowRow
from django_flowq.models import Step, ids
from django_flowq.values import codec, conversions, descriptors
from django_flowq.values.codec import Encoded
from django_flowq.workflows import sizing, specs
from django_flowq.workflows.buffers import BoundedCache, get_size
from django_flowq.workflows.definition import PARENT
from django_flowq.workflows.nodes import Node

# The limit for the result of a fan-out or child workflow. That of one job is MAX_PAYLOAD_BYTES.
MAX_RESULT_BYTES = 64 * 1024 * 1024
RESULT_TOO_LARGE = (
    f"Its results are over {MAX_RESULT_BYTES:,} bytes in all. Store them elsewhere and return keys."
)
# A handler's context is loaded eagerly up to these sizes. Beyond them, doing so for each job is quadratic.
_MAX_EAGER_STEPS = 100
_MAX_EAGER_BYTES = 64 * 1024


def get_contexts(workflow_ids: Collection[UUID]) -> dict[UUID, dict[str, Any]]:
    """Load contexts as plain JSON values, in a few statements. A child has its parent's under `_parent`.

    A context over `sizes.MAX_BYTES` is not loaded, and its workflow's id is absent from the result.
    """
    context_bytes = sizing.measure_contexts(workflow_ids)
    loadable_ids = {key.hex for key in workflow_ids if sizing.is_within_limit(context_bytes[key])}
    contexts = _load_contexts(loadable_ids, attrgetter("raw"))
    return dict(zip(ids.parse_uuids(list(contexts)), contexts.values(), strict=True))


def load_context(workflow_id: UUID) -> dict[str, Any]:
    """Load a workflow's context, with each value in the type that it was stored with."""
    return _load_contexts({workflow_id.hex}, _decode_value)[workflow_id.hex]


def _load_contexts(flow_ids: set[str], decode: Callable[[Node], Any]) -> dict[str, dict[str, Any]]:
    flows = workflow_rows.read_columns(
        WorkflowRow, ("id", "initial_context", "context_types", "parent_id"), flow_ids
    )
    contexts = {
        flow_id: {name: decode(member) for name, member in Node.parse(text, types).get_members().items()}
        for flow_id, text, types, _ in flows
    }
    columns = ("id", "workflow_id", "name", "result", "result_types")
    for _, flow_id, name, text, types in sorted(
        workflow_rows.read_columns(StepRow, columns, contexts, "workflow_id")
    ):
        if text is not None:
            contexts[flow_id][name] = decode(Node.parse(text, types))
    if parent_ids := {flow_id: parent_id for flow_id, *_, parent_id in flows if parent_id}:
        parents = _load_contexts(set(parent_ids.values()), decode)
        for flow_id, parent_id in parent_ids.items():
            contexts[flow_id][PARENT] = parents.get(parent_id, {})
    return contexts


def _decode_value(value: Node) -> Any:
    return codec.decode(value.raw, value.types, fetch=_fetch_if_exists)


def _fetch_if_exists(model: type[Model], key: Any) -> Model:
    """A deleted row must not make the rest of the context unreadable. Its instance has only a key."""
    try:
        return conversions.fetch_row(model, key)
    except ValueError:
        return conversions.make_lazy_instance(model, key)


def get_step_context(step_id: UUID | str) -> Mapping[str, Any]:
    """Return the context for the handler of `step_id`: a dict if it is small, and otherwise lazy."""
    hex_id = database.to_uuid(step_id).hex
    for (flow_id,) in workflow_rows.read_columns(StepRow, ("workflow_id",), [hex_id]):
        if _is_small(flow_id) or (database.get_connection().in_atomic_block and _has_async_handler(hex_id)):
            # A value that this process cannot decode must fail only the handlers that read it.
            with suppress(*json_codec.ERRORS):
                return load_context(UUID(flow_id))
        return _LazyContext(flow_id)
    return {}


def _is_small(flow_id: str | None) -> bool:
    size = 0
    while flow_id:
        columns = ("steps_total", sizes.build_size_sql("initial_context"), "parent_id")
        ((steps, initial_size, parent_id),) = workflow_rows.read_columns(WorkflowRow, columns, [flow_id])
        if steps > _MAX_EAGER_STEPS:
            return False
        size += (
            initial_size + workflow_rows.get_column_sizes(Step, "result", "workflow_id", [flow_id])[flow_id]
        )
        flow_id = parent_id
    return size <= _MAX_EAGER_BYTES


def _has_async_handler(step_id: str) -> bool:
    """Such a handler reads a large context from another thread, which cannot see a test's transaction."""
    spec = specs.decode_step(workflow_rows.read_columns(StepRow, ("spec",), [step_id])[0][0])
    return any(call and call.task.is_async for call in (spec.call, spec.rollback))


class _LazyContext(Mapping[str, Any]):
    """Reads and decodes each value on demand, and caches a bounded number of bytes."""

    def __init__(self, flow_id: str) -> None:
        self._flow_id = flow_id
        self._values = BoundedCache[Any]()
        self._prefetched: dict[str, Encoded] = {}
        self._is_iterated = False

    def __getitem__(self, name: str) -> Any:
        if name == PARENT and self._parent is not None:
            # A dict, so that dict(context.results) can be serialised.
            return dict(self._parent) if self._is_iterated else self._parent
        if (value := self._prefetched.get(name)) and not descriptors.has_models(value.types):
            return self._values.get_or_load(name, lambda: self._load_value(name))
        return self._values.get_or_load(name, lambda: _run_outside_event_loop(lambda: self._load_value(name)))

    def __iter__(self) -> Iterator[str]:
        self._is_iterated = True
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    @cached_property
    def _parent(self) -> _LazyContext | None:
        ((parent_id,),) = _run_outside_event_loop(
            lambda: workflow_rows.read_columns(WorkflowRow, ("parent_id",), [self._flow_id])
        )
        return _LazyContext(parent_id) if parent_id else None

    @cached_property
    def _initial_values(self) -> dict[str, Encoded]:
        ((text, types),) = workflow_rows.read_columns(
            WorkflowRow, ("initial_context", "context_types"), [self._flow_id]
        )
        return {name: member.serialize() for name, member in Node.parse(text, types).get_members().items()}

    @cached_property
    def _names(self) -> list[str]:
        return _run_outside_event_loop(self._prefetch_values) + [PARENT] * (self._parent is not None)

    def _prefetch_values(self) -> list[str]:
        """Fetch the small values together, and return the names of all values."""
        columns = ("id", "name", "result IS NOT NULL")
        steps = sorted(workflow_rows.read_columns(StepRow, columns, [self._flow_id], "workflow_id"))
        names = {step_id: name for step_id, name, has_result in steps if has_result}
        for name in self._initial_values.keys() - names.values():
            self._prefetched[name] = self._initial_values[name]
        max_size = sizes.MAX_BYTES // len(steps)
        for step_id, text, types in workflow_rows.read_if_small(StepRow, "result", names, max_size):
            if text is not None:
                self._prefetched[names[step_id]] = Encoded(text, types)
        return list(dict.fromkeys([*self._initial_values, *names.values()]))

    def _load_value(self, name: str) -> tuple[Any, int]:
        value = self._prefetched.get(name) or self._read_result(name) or self._initial_values[name]
        return _decode_value(Node.parse(*value)), get_size(value)

    def _read_result(self, name: str) -> Encoded | None:
        steps = (
            database.get_queryset(Step)
            .filter(workflow_id=UUID(self._flow_id), name=name)
            .values_list("id", flat=True)
        )
        for text, types in workflow_rows.read_columns(
            StepRow, ("result", "result_types"), [step_id.hex for step_id in steps]
        ):
            if text is not None:
                return Encoded(text, types)
        return None


def _run_outside_event_loop[T](query: Callable[[], T]) -> T:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        with ThreadPoolExecutor(1) as executor:
            future = executor.submit(query)
            executor.submit(connections.close_all)
        return future.result()
    return query()
