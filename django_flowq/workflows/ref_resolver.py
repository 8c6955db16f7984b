"""Resolves Refs against the context, reading only the results that they name, for `steps` and `rollback`."""

from collections.abc import Iterable

from django_flowq.db.queries import workflow_rows
from django_flowq.db.queries.workflow_rows import StepRow, WorkflowRow
from django_flowq.models.step import StepStatus
from django_flowq.workflows.buffers import BoundedCache, get_size
from django_flowq.workflows.nodes import Node
from django_flowq.workflows.specs import CallSpec, Source
from django_flowq.workflows.unit_of_work import UnitOfWork


class RefResolver:
    """Resolves the Refs of one batch of steps."""

    def __init__(self, unit: UnitOfWork, steps: Iterable[StepRow]) -> None:
        self._unit = unit
        self._values = BoundedCache[Node | None]()
        reads = [(step, source) for step in steps for source in unit.get_spec(step).sources.values()]
        step_ids = {
            self._get_source_id(step, source) for step, source in reads if source.position is not None
        }
        unit.load_steps(step_ids)
        unit.prefetch([unit.steps[step_id] for step_id in step_ids], "result")
        flows = [self._get_source_flow(step, source) for step, source in reads if source.position is None]
        unit.prefetch(flows, "initial_context")

    def read(self, step: StepRow, path: str, own_result: Node | None = None) -> Node | None:
        """Return the value at `path`, or None if it is absent. `own_result` replaces the step's result."""
        source = self._unit.get_spec(step).sources[path]
        source_id = self._get_source_id(step, source)
        value = own_result if source_id == step.id and own_result else self._load_node(source_id)
        return value.select(source.keys) if value else None

    def read_operand(self, step: StepRow, path: str, is_required: bool) -> Node | None:
        """`read` for a condition. A step that did not complete has no value for `is_required` to apply to."""
        if (value := self.read(step, path)) is None and is_required:
            source_step = self._unit.steps.get(
                self._get_source_id(step, self._unit.get_spec(step).sources[path])
            )
            if source_step is None or source_step.status == StepStatus.COMPLETED:
                raise ValueError(
                    f"its condition reads Ref({path!r}), and the context has nothing there. "
                    "If that can happen, give the Ref a default or test it with exists()"
                )
        return value

    def resolve_arguments(
        self, step: StepRow, call: CallSpec, own_result: Node | None = None
    ) -> dict[str, Node]:
        """Return the call's arguments with its Refs resolved. Raises ValueError for an absent path."""
        arguments = Node.parse(call.payload, call.payload_types).get_members()
        for name, ref in call.refs.items():
            if (value := self.read(step, ref.path, own_result)) is None:
                if ref.default is None:
                    raise ValueError(
                        f"argument {name!r} is Ref({ref.path!r}), and the context has nothing there. "
                        "If that can happen, give the Ref a default"
                    )
                value = Node.parse(ref.default, ref.default_types)
            arguments[name] = value.as_argument()
        return arguments

    def reads_own_result(self, step: StepRow, call: CallSpec) -> bool:
        sources = self._unit.get_spec(step).sources
        return any(self._get_source_id(step, sources[ref.path]) == step.id for ref in call.refs.values())

    def _get_source_flow(self, step: StepRow, source: Source) -> WorkflowRow:
        return self._unit.get_lineage(self._unit.get_flow(step))[source.up]

    def _get_source_id(self, step: StepRow, source: Source) -> str:
        """Return the id of the step or workflow whose row has the value."""
        flow_id = self._get_source_flow(step, source).id
        return flow_id if source.position is None else workflow_rows.get_step_id(flow_id, source.position)

    def _load_node(self, source_id: str) -> Node | None:
        def load_value() -> tuple[Node | None, int]:
            if step := self._unit.steps.get(source_id):
                value = self._unit.read_value(step, "result")
            else:
                value = self._unit.read_value(self._unit.flows[source_id], "initial_context")
            return (Node.parse(*value), get_size(value)) if value else (None, 0)

        return self._values.get_or_load(source_id, load_value)
