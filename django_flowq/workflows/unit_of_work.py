"""UnitOfWork: one transaction's cache of workflow rows, read once, changed in memory and written together.

`engine` creates one and passes it to every event handler.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from datetime import datetime, timedelta
from functools import cached_property
from typing import Any
from uuid import UUID

from msgspec import UNSET

from django_flowq.db import clock, database, encrypted_rows, sizes
from django_flowq.db.queries import workflow_rows
from django_flowq.db.queries.insert import InsertBatch, Write
from django_flowq.db.queries.workflow_rows import Row, StepRow, WorkflowRow
from django_flowq.events import publish
from django_flowq.values.codec import Encoded
from django_flowq.workflows import specs
from django_flowq.workflows.buffers import BoundedCache
from django_flowq.workflows.specs import StepSpec

_ALWAYS_PREFETCHED_BYTES = 1024


class PendingEvents:
    """The queues of events that the changes so far have caused. `engine` processes them in batches."""

    def __init__(self) -> None:
        self.finished_job_ids: list[UUID] = []
        self.idle_steps: list[StepRow] = []
        # Each with its final status and the reason.
        self.stops: list[tuple[WorkflowRow, str, str]] = []
        # Each with whether its dependents are to be skipped.
        self.resolved_steps: list[tuple[StepRow, bool]] = []
        self.ready_steps: list[StepRow] = []
        self.reopened_flows: list[WorkflowRow] = []
        self.finished_flows: list[WorkflowRow] = []
        # Stopping workflows with no unfinished job, each with the next step to roll back if that is known.
        self.idle_stopping_flows: list[tuple[WorkflowRow, str | None]] = []


class PendingJobWrites:
    """The changes to jobs that are applied after the rows are written."""

    def __init__(self) -> None:
        self.new: list[InsertBatch] = []
        self.successors: dict[UUID, UUID] = {}
        # The keys of `successors` whose checkpoints are not copied.
        self.discarded_checkpoints: set[UUID] = set()
        # Steps whose dead letters are to be marked as replayed.
        self.resolved_step_ids: set[str] = set()
        self.stopped_steps: list[str] = []
        self.unrunnable: defaultdict[str, list[UUID]] = defaultdict(list)


class UnitOfWork:
    def __init__(self) -> None:
        self.flows: dict[str, WorkflowRow] = {}
        self.steps: dict[str, StepRow] = {}
        self.events = PendingEvents()
        self.jobs = PendingJobWrites()
        self._steps_by_flow: dict[str, list[StepRow]] = {}
        # The size of the payloads created so far, by root id.
        self.payload_bytes: Counter[str] = Counter()
        # The size of the large columns and payloads that are not written yet.
        self.buffered_bytes = 0
        self._buffered_columns: list[tuple[Row, str]] = []
        self._prefetched_bytes = 0
        self._specs = BoundedCache[StepSpec]()
        self._new: dict[Row, None] = {}
        self._changes: dict[Row, dict[str, Any]] = {}

    @cached_property
    def now(self) -> datetime:
        return clock.estimate_now()

    def get_deadline(self, timeout: float | None) -> datetime | None:
        return None if timeout is None else self.now + timedelta(seconds=timeout)

    def lock(self, root_ids: Iterable[str], skip_locked: bool = False) -> None:
        """Lock and load the roots `root_ids`. Call it before reading any other row of their trees."""
        new_ids = set(root_ids).difference(self.flows)
        for flow in workflow_rows.load_rows(WorkflowRow, new_ids, lock=True, skip_locked=skip_locked):
            self.flows[flow.id] = flow

    def try_lock(self, root_ids: set[str]) -> set[str]:
        """`lock` without waiting. Returns the ids of the trees that another transaction has locked."""
        self.lock(root_ids, skip_locked=True)
        return {
            root_id
            for (root_id,) in workflow_rows.read_columns(
                WorkflowRow, ("id",), root_ids.difference(self.flows)
            )
        }

    def lock_trees_of_steps(self, step_ids: Collection[str]) -> None:
        self.lock(root_id for (root_id,) in workflow_rows.read_columns(StepRow, ("root_id",), step_ids))

    def load_flows(self, flow_ids: Iterable[str]) -> None:
        """Load the workflows in `flow_ids` and their ancestors."""
        missing = set(flow_ids).difference(self.flows)
        while loaded := workflow_rows.load_rows(WorkflowRow, missing):
            self.flows.update((flow.id, flow) for flow in loaded)
            missing = {flow.parent_id for flow in loaded if flow.parent_id}.difference(self.flows)

    def load_steps(self, step_ids: Iterable[str]) -> None:
        """Load the steps in `step_ids` and their workflows."""
        if loaded := workflow_rows.load_rows(StepRow, set(step_ids).difference(self.steps)):
            self.steps.update((step.id, step) for step in loaded)
            self.load_flows(step.workflow_id for step in loaded)

    def load_all_steps(self, flows: Collection[WorkflowRow]) -> None:
        missing = {flow.id for flow in flows}.difference(self._steps_by_flow)
        self._steps_by_flow.update((flow_id, []) for flow_id in missing)
        loaded = workflow_rows.load_rows(StepRow, missing, by="workflow_id")
        for step in sorted(loaded, key=lambda step: step.position):
            self._steps_by_flow[step.workflow_id].append(self.steps.setdefault(step.id, step))

    def load_subtrees(self, flows: Collection[WorkflowRow]) -> None:
        while flows:
            self.load_all_steps(flows)
            child_ids = [step.child_id for flow in flows for step in self.get_steps(flow) if step.child_id]
            self.load_flows(child_ids)
            flows = [self.flows[child_id] for child_id in child_ids]

    def prefetch(self, rows: Iterable[Row], column: str) -> None:
        """Load a large column in one statement, for as many of `rows` as fit. The others are read singly."""
        if not (unread := {row.id: row for row in rows if workflow_rows.is_unread(row, column)}):
            return
        row_type = type(next(iter(unread.values())))
        max_size = max(_ALWAYS_PREFETCHED_BYTES, (sizes.MAX_BYTES - self._prefetched_bytes) // len(unread))
        columns = workflow_rows.add_types_column(column)
        for row_id, *texts in workflow_rows.read_if_small(row_type, column, unread, max_size):
            for name, text in zip(columns, texts, strict=True):
                setattr(unread[row_id], name, text)
                self._prefetched_bytes += len(text or "")

    def read_value(self, row: Row, column: str) -> Encoded | None:
        """Return a result, message or initial context, or None if the column is NULL."""
        text, types = self._read(row, column)
        return None if text is None else Encoded(text, types)

    def set_value(self, row: Row, column: str, value: Encoded | None) -> None:
        text, types = value or (None, None)
        self.change(row, **{column: text, workflow_rows.TYPES_COLUMNS[column]: types})
        if value:
            self._track_buffered(row, column)

    def _read(self, row: Row, column: str) -> Sequence[Any]:
        """Return a large column and its descriptor. Unless prefetched, they are fetched and not cached."""
        columns = workflow_rows.add_types_column(column)
        if workflow_rows.is_unread(row, column):
            return list(workflow_rows.read_columns(type(row), columns, [row.id])[0])
        return [getattr(row, name) for name in columns]

    def get_spec(self, step: StepRow) -> StepSpec:
        def load_spec() -> tuple[StepSpec, int]:
            (text,) = self._read(step, "spec")
            return specs.decode_step(text), len(text)

        return self._specs.get_or_load(step.id, load_spec)

    def get_flow(self, step: StepRow) -> WorkflowRow:
        return self.flows[step.workflow_id]

    def is_encrypted(self, row: Row) -> bool:
        return bool(self.flows[getattr(row, "workflow_id", row.id)].encrypted)

    def get_steps(self, flow: WorkflowRow) -> list[StepRow]:
        return self._steps_by_flow[flow.id]

    def get_lineage(self, flow: WorkflowRow) -> list[WorkflowRow]:
        """Return `flow` followed by its ancestors, up to the root."""
        return [flow, *(self.get_lineage(self.flows[flow.parent_id]) if flow.parent_id else ())]

    def iterate_subtree(self, flow: WorkflowRow) -> Iterator[WorkflowRow]:
        """Yield the descendants of `flow` and then `flow`, children before their parents."""
        for step in self.get_steps(flow):
            if step.child_id:
                yield from self.iterate_subtree(self.flows[step.child_id])
        yield flow

    def get_subtree_steps(self, flow: WorkflowRow) -> list[StepRow]:
        return [step for descendant in self.iterate_subtree(flow) for step in self.get_steps(descendant)]

    def add(self, flow: WorkflowRow, steps: list[tuple[StepRow, StepSpec]], *, flow_is_stored: bool) -> None:
        self.flows[flow.id] = flow
        self._steps_by_flow[flow.id] = [step for step, _ in steps]
        if not flow_is_stored:
            self._new[flow] = None
        if flow.parent_id:
            self._track_buffered(flow, "initial_context")
        for step, spec in steps:
            self.steps[step.id], self._new[step] = step, None
            self._specs.put(step.id, spec, len(step.spec))
            self._track_buffered(step, "spec")

    def change(self, row: Row, **columns: Any) -> None:
        for name, value in columns.items():
            setattr(row, name, value)
        if row not in self._new:
            self._changes.setdefault(row, {"id": row.id}).update(columns)

    def write(self, defer_write: bool = False) -> list[Write]:
        new_rows = [workflow_rows.encrypt_row(row) if self.is_encrypted(row) else row for row in self._new]
        for row, columns in self._changes.items():
            if self.is_encrypted(row):
                columns |= encrypted_rows.encrypt_columns(row.model, columns)
        unwritten = database.get_backend().write_rows(new_rows, self._changes, defer_write)
        changed_flows = {self.flows[getattr(row, "workflow_id", row.id)] for row in self._changes}
        publish.publish_status_changes(
            "workflow", [(UUID(flow.id), flow.status) for flow in changed_flows if flow.watched]
        )
        self._new, self._changes = {}, {}
        return unwritten

    def flush(self) -> None:
        """Write the rows now, and free the large columns that were held for that."""
        self.write()
        for row, column in self._buffered_columns:
            setattr(row, column, UNSET)
        self._buffered_columns, self.buffered_bytes = [], 0

    def _track_buffered(self, row: Row, column: str) -> None:
        for name in workflow_rows.add_types_column(column):
            self._buffered_columns.append((row, name))
            self.buffered_bytes += len(getattr(row, name) or "")
