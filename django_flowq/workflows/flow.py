"""Flow, the public builder of workflow definitions. It delegates to `validation` and `start`."""

from collections import Counter
from collections.abc import Iterable, Mapping
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Self

from asgiref.sync import sync_to_async

from django_flowq.exceptions import InvalidPayload, InvalidWorkflow
from django_flowq.tasks.task import Call, Task
from django_flowq.workflows import conditions, validation
from django_flowq.workflows.conditions import Condition, Ref
from django_flowq.workflows.definition import (
    MAX_NESTING_DEPTH,
    FanOut,
    FlowDefinition,
    StepDefinition,
    bind_item,
    build_callback_call,
)
lazy from django_flowq.workflows.start import start_workflow, start_workflows

if TYPE_CHECKING:
    from django_flowq.models import Workflow


StepWork = Call | Task[Any, Any]


class Flow:
    """Builds a workflow. Nothing is validated or stored until `start`, which may be called repeatedly."""

    def __init__(
        self,
        name: str,
        *,
        context: Mapping[str, Any] | None = None,
        metadata: Mapping[str, Any] | None = None,
        timeout: float | timedelta | None = None,
        on_completed: Task[Any, Any] | None = None,
        on_failed: Task[Any, Any] | None = None,
    ) -> None:
        self.name = name
        self._options: dict[str, Any] = {"context": context, "metadata": metadata, "timeout": timeout}
        self._callbacks = {"on_completed": on_completed, "on_failed": on_failed}
        self._steps: list[dict[str, Any]] = []

    def __repr__(self) -> str:
        return f"<Flow {self.name}>"

    @classmethod
    def chain(cls, name: str, *work: StepWork | Flow, **options: Any) -> Self:
        """Return a flow that runs `work` in sequence. Steps are named `resize`, `resize_2` and so on."""
        flow = cls(name, **options)
        name_counts: Counter[str] = Counter()
        previous: list[str] = []
        for step_work in work:
            full_name = (
                step_work.task_name if isinstance(step_work, Call) else getattr(step_work, "name", "step")
            )
            step_name = short_name = str(full_name).rpartition(".")[2]
            while name_counts[step_name]:
                name_counts[short_name] += 1
                step_name = f"{short_name}_{name_counts[short_name]}"
            name_counts[step_name] += 1
            flow.step(step_name, step_work, after=previous)
            previous = [step_name]
        return flow

    def step(
        self,
        name: str,
        work: StepWork | Flow,
        *,
        after: str | Iterable[str] = (),
        when: Condition | Ref | None = None,
        on_failure: str = "halt",
        fan_out: Ref | FanOut | None = None,
        rollback: StepWork | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> Self:
        """Add a step that runs a prepared call, a bare task or a child Flow once `after` are done.

        `on_failure` is "halt", "skip" or "continue". `rollback` undoes the step if the workflow stops.
        """
        if isinstance(fan_out, Ref):
            fan_out = FanOut(fan_out.path)
        options = {"on_failure": on_failure, "fan_out": fan_out, "rollback": rollback, "metadata": metadata}
        return self._add_step(
            name, after, when, **{"child" if isinstance(work, Flow) else "call": work}, **options
        )

    def wait_for(
        self,
        name: str,
        *,
        after: str | Iterable[str] = (),
        when: Condition | Ref | None = None,
        on_failure: str = "halt",
        timeout: float | timedelta | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> Self:
        """Add a step that completes on `workflow.send(name, message)`, and fails after `timeout`."""
        return self._add_step(
            name, after, when, wait=True, on_failure=on_failure, timeout=timeout, metadata=metadata
        )

    def definition(self) -> FlowDefinition:
        """Return the current definition, in the format that the HTTP API also builds."""
        return self._build_definition(0, {})

    def check(self) -> None:
        """Raise InvalidWorkflow as `start` would, without touching the database."""
        validation.validate_definition(self.definition())

    def start(self, *, idempotency_key: str | None = None, tenant: str | None = None) -> Workflow:
        """Store the workflow and its first jobs, in the caller's transaction if there is one."""
        return start_workflow(self.definition(), idempotency_key=idempotency_key, tenant=tenant)

    async def astart(self, *, idempotency_key: str | None = None, tenant: str | None = None) -> Workflow:
        """See `start`."""
        return await sync_to_async(self.start)(idempotency_key=idempotency_key, tenant=tenant)

    @staticmethod
    def start_many(flows: Iterable[Flow], *, tenant: str | None = None) -> list[Workflow]:
        """Start `flows` atomically, in far fewer statements than one `start` each."""
        return start_workflows([flow.definition() for flow in flows], tenant=tenant)

    @staticmethod
    async def astart_many(flows: Iterable[Flow], *, tenant: str | None = None) -> list[Workflow]:
        """See `start_many`."""
        return await sync_to_async(Flow.start_many)(flows, tenant=tenant)

    def _add_step(self, name: str, after: Any, when: Any, **fields: Any) -> Self:
        after = [after] if isinstance(after, str) else list(after) if isinstance(after, Iterable) else after
        self._steps.append({"name": name, "after": () if after is None else after, "when": when, **fields})
        return self

    def _build_definition(self, depth: int, built: dict[Flow, FlowDefinition]) -> FlowDefinition:
        if depth > MAX_NESTING_DEPTH:
            raise InvalidWorkflow(
                f"Workflow {self.name!r:.80} is nested more than {MAX_NESTING_DEPTH} levels deep, "
                "or contains itself."
            )
        if self not in built:
            steps = tuple(self._build_step_definition(dict(fields), depth, built) for fields in self._steps)
            callbacks = {
                option: self._build_callback(option, task) for option, task in self._callbacks.items()
            }
            options: dict[str, Any] = {**self._options, **callbacks}
            built[self] = FlowDefinition(self.name, steps, **options)
        return built[self]

    def _build_step_definition(
        self, fields: dict[str, Any], depth: int, built: dict[Flow, FlowDefinition]
    ) -> StepDefinition:
        if "child" in fields:
            fields["child"] = fields["child"]._build_definition(depth + 1, built)
        try:
            for option in ("call", "rollback"):
                if isinstance(fields.get(option), Task):
                    fields[option] = fields[option].prepare()
            if isinstance(fields.get("rollback"), Call) and isinstance(fields["fan_out"], FanOut):
                fields["rollback"] = bind_item(fields["rollback"], fields["fan_out"])
            if fields["when"] is not None:
                fields["when"] = conditions.to_condition(fields["when"])
        except (InvalidPayload, InvalidWorkflow) as error:
            raise InvalidWorkflow(
                f"Workflow {self.name!r:.80}, step {fields['name']!r:.80}: {error}"
            ) from None
        return StepDefinition(**fields)

    def _build_callback(self, option: str, task: Any) -> Call | None:
        if task is None:
            return None
        try:
            if not isinstance(task, Task):
                raise InvalidPayload(f"expected a function decorated with @task, got {task!r:.80}.")
            return build_callback_call(task)
        except InvalidPayload as error:
            raise InvalidWorkflow(
                f"Workflow {self.name!r:.80}, {option}: {error} A callback receives only the workflow."
            ) from None
