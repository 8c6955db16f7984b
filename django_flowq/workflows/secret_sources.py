"""Finds the values in a workflow tree that are, or will be, passed to a sensitive parameter.

`jobs.redaction` calls it through `job_owner`.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple
from uuid import UUID

import msgspec
from django.db.models import Func, TextField

from django_flowq import encryption, json_codec
from django_flowq.db import database, querysets
from django_flowq.models import Job, Step, Workflow
from django_flowq.tasks import redaction
from django_flowq.tasks.redaction import Redactor
from django_flowq.workflows.nodes import Node
from django_flowq.workflows.specs import CallSpec, StepSpec

type Keys = tuple[str, ...]

# The column's text. F("spec") would make PostgreSQL parse each row as jsonb.
_SPEC_TEXT = Func(template="spec", output_field=TextField())


class TreeSecrets(NamedTuple):
    redactor: Redactor
    result_paths: dict[UUID, set[Keys]]
    """By step id, the paths into each of its jobs' results that a sensitive parameter reads."""

    def find_in_result(self, step_id: UUID, result: Any) -> list[Any]:
        return [value for keys in self.result_paths.get(step_id, ()) for value in _follow_path(result, keys)]


def load_secrets(model: type[Workflow | Step], row_ids: Collection[UUID]) -> dict[UUID, TreeSecrets]:
    """By id, the secrets of each row's tree. Rows of trees with no sensitive parameter are omitted.

    Call it after reading the values to redact, so that the secrets are at least as recent as they are.
    """
    if not row_ids:
        return {}
    rows = database.get_queryset(model).filter(querysets.InArray("id", row_ids)).order_by()
    trees = list(rows.values_list("id", "root_id", "root__completions", "root__retry_count"))
    marked = redaction.get_marked_tasks()
    sensitive_roots = _find_sensitive_roots(frozenset(root_id for _, root_id, *_ in trees), marked)
    secrets = {
        root_id: _load_tree(root_id, version, marked)
        for root_id, version in {root_id: tuple(version) for _, root_id, *version in trees}.items()
        if root_id in sensitive_roots
    }
    return {row_id: secrets[root_id] for row_id, root_id, *_ in trees if root_id in secrets}


@lru_cache(maxsize=128)
def _find_sensitive_roots(root_ids: frozenset[UUID], marked: redaction.MarkedTasks) -> frozenset[UUID]:
    """A root's specs never change and include its children's. A false match costs only a `_load_tree`."""
    pattern = "|".join(re.escape(json_codec.encode(word)) for word in ("sensitive", *dict(marked)))
    # The database cannot search an encrypted spec.
    pattern += f"|^{re.escape(encryption.PREFIX)}"
    steps = (
        database.get_queryset(Step).filter(querysets.InArray("workflow_id", root_ids)).alias(text=_SPEC_TEXT)
    )
    return frozenset(steps.filter(text__regex=pattern).order_by().values_list("workflow_id", flat=True))


@lru_cache(maxsize=4)
def _load_tree(root_id: UUID, version: tuple[int, ...], marked: redaction.MarkedTasks) -> TreeSecrets:
    """Cached, or each job of a fan-out would load all its items. `version` changes with the context."""
    stored_specs = database.get_queryset(Step).filter(workflow_id=root_id).values_list("spec", flat=True)
    context = (
        database.get_queryset(Workflow).filter(id=root_id).values_list("initial_context", flat=True).first()
    )
    collector = _Collector()
    collector.visit(
        [_Scope.load(root_id, context or {}, msgspec.convert(list(stored_specs), list[StepSpec]))]
    )
    paths = TreeSecrets(Redactor(), dict(collector.result_paths))
    # The jobs' results and not the steps', which a retry replaces.
    results = (
        database.get_queryset(Job)
        .filter(querysets.InArray("step_id", paths.result_paths))
        .values_list("step_id", "result")
    )
    waits = database.get_queryset(Step).filter(
        querysets.InArray("id", paths.result_paths), kind=Step.Kind.WAIT
    )
    for step_id, result in (*results, *waits.values_list("id", "result")):
        collector.values += paths.find_in_result(step_id, result)
    return paths._replace(redactor=Redactor(collector.values))


@dataclass(frozen=True)
class _Scope:
    """One workflow of the tree. `step_ids` is empty for a child that has not started."""

    context: dict[str, Any]
    specs: list[StepSpec]
    step_ids: dict[int, UUID]
    children: dict[int, _Scope]

    @classmethod
    def load(cls, workflow_id: UUID | None, context: dict[str, Any], specs: list[StepSpec]) -> _Scope:
        steps = database.get_queryset(Step).values_list("position", "id", "child_id")
        rows = list(steps.filter(workflow_id=workflow_id)) if workflow_id else []
        child_ids = {position: child_id for position, _, child_id in rows}
        children = {
            position: cls.load(
                child_ids.get(position), spec.child.context | (spec.payload or {}), spec.child.steps
            )
            for position, spec in enumerate(specs)
            if spec.child
        }
        return cls(context, specs, {position: step_id for position, step_id, _ in rows}, children)


class _Collector:
    def __init__(self) -> None:
        self.values: list[Any] = []
        self.result_paths: defaultdict[UUID, set[Keys]] = defaultdict(set)

    def visit(self, lineage: list[_Scope]) -> None:
        """`lineage` is a workflow followed by its ancestors."""
        for spec in lineage[0].specs:
            for call in filter(None, (spec.call, spec.rollback)):
                for path in self._visit_call(spec, call):
                    source = spec.sources[path]
                    self._add_source(lineage[source.up], source.position, source.keys)
        for child in lineage[0].children.values():
            self.visit([child, *lineage])

    def _visit_call(self, spec: StepSpec, call: CallSpec) -> Iterator[str]:
        """Collect the call's literal secrets, and yield the context paths of the others."""
        for name in redaction.get_sensitive_names(call.task.name, call.task.sensitive):
            if ref := call.refs.get(name):
                self.values.append(json_codec.decode(ref.default or "null"))
                yield ref.path
            elif spec.fan_out and name == call.item_key:
                yield spec.fan_out.path
            else:
                self.values.append(json_codec.decode(call.payload).get(name))

    def _add_source(self, scope: _Scope, position: int | None, keys: Keys) -> None:
        if position is None:
            self.values += _follow_path(scope.context, keys)
        elif child := scope.children.get(position):
            # A child's result is its context, which can be read before the child completes.
            self._add_source(child, None, keys)
            for index, spec in enumerate(child.specs):
                if keys[:1] in ((), (spec.name,)):
                    self._add_source(child, index, keys[1:])
        elif step_id := scope.step_ids.get(position):
            # A path into a fan-out starts with "results" and an index.
            self.result_paths[step_id].add(keys[2:] if scope.specs[position].fan_out else keys)


def _follow_path(value: Any, keys: Keys) -> Iterable[Any]:
    """The value at `keys`, or nothing."""
    node = Node(value).select(keys)
    return () if node is None else (node.raw,)
