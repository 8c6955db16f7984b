"""Measures workflows, in stored bytes and in rows, without loading them.

The API and `context` use it to bound responses, and bulk operations to bound their batches.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from uuid import UUID

from django.db.models import Count, Expression, Sum

from django_flowq.db import database, querysets, sizes
from django_flowq.models import Step, Workflow

# A step's fixed fields in a response.
_STEP_OVERHEAD_BYTES = 500

MAX_BATCH_ROWS = 20_000


def is_within_limit(context_bytes: int) -> bool:
    """Whether a response may include a context of this size."""
    return context_bytes <= sizes.MAX_BYTES


def measure_contexts(workflow_ids: Collection[UUID]) -> Counter[UUID]:
    """Return the bytes of each workflow's context: its input, its steps' results and its parent's context."""
    if not workflow_ids:
        return Counter()
    workflows = database.get_queryset(Workflow).filter(querysets.InArray("id", workflow_ids))
    rows = list(workflows.values_list("id", "parent_id", sizes.build_size_expression("initial_context")))
    parent_bytes = measure_contexts({parent_id for _, parent_id, _ in rows if parent_id})
    input_bytes = Counter({key: byte_count + parent_bytes[parent_id] for key, parent_id, byte_count in rows})
    return input_bytes + _sum_by_workflow(workflow_ids, Sum(sizes.build_size_expression("result")))


def measure_workflows(workflow_ids: Collection[UUID]) -> Counter[UUID]:
    """Return the bytes of each workflow's context and step definitions in a response."""
    definitions = Sum(sizes.build_size_expression("spec")) + Count("id") * _STEP_OVERHEAD_BYTES
    return _measure_included_contexts(workflow_ids) + _sum_by_workflow(workflow_ids, definitions)


def measure_step_contexts(step_ids: Collection[UUID]) -> Counter[UUID]:
    """Return the bytes of the context in a remote lease of each step's job."""
    workflow_ids = dict(
        database.get_queryset(Step).filter(querysets.InArray("id", step_ids)).values_list("id", "workflow_id")
    )
    context_bytes = _measure_included_contexts(set(workflow_ids.values()))
    return Counter({step_id: context_bytes[workflow_id] for step_id, workflow_id in workflow_ids.items()})


def _measure_included_contexts(workflow_ids: Collection[UUID]) -> Counter[UUID]:
    measured = measure_contexts(workflow_ids)
    return Counter({key: byte_count for key, byte_count in measured.items() if is_within_limit(byte_count)})


def _sum_by_workflow(workflow_ids: Collection[UUID], aggregate: Expression) -> Counter[UUID]:
    steps = database.get_queryset(Step).filter(querysets.InArray("workflow_id", workflow_ids)).order_by()
    return Counter(dict(steps.values_list("workflow_id").annotate(byte_count=aggregate)))


def split_by_row_count(pages: Iterable[list[UUID]]) -> Iterator[list[UUID]]:
    """Yield the ids of `pages` in batches that end once they reach MAX_BATCH_ROWS steps and items."""
    for page in filter(None, pages):
        row_counts = _count_rows(page)
        batch, batch_rows = list[UUID](), 0
        for workflow_id in page:
            batch.append(workflow_id)
            if (batch_rows := batch_rows + row_counts[workflow_id]) >= MAX_BATCH_ROWS:
                yield batch
                batch, batch_rows = [], 0
        if batch:
            yield batch


def _count_rows(workflow_ids: list[UUID]) -> Counter[UUID]:
    """Count the steps and fan-out items of each workflow, including those of its descendants."""
    steps = (
        database.get_queryset(Step)
        .filter(querysets.InArray("workflow_id", workflow_ids))
        .order_by()
        .values_list("workflow_id")
    )
    row_counts = Counter[UUID](dict(steps.annotate(rows=Count("id") + Sum("items_total", default=0))))
    children = database.get_queryset(Workflow).filter(
        querysets.InArray("parent_id", workflow_ids), parent__isnull=False
    )
    if parent_ids := dict(children.values_list("id", "parent_id")):
        for child_id, row_count in _count_rows(list(parent_ids)).items():
            row_counts[parent_ids[child_id]] += row_count
    return row_counts
