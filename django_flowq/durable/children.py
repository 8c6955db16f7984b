"""The step that creates children, waits for all of them and reads their results. `steps` calls it."""

from collections.abc import Iterable, Iterator
from functools import cache
from itertools import count, groupby
from typing import Any
from uuid import UUID

import msgspec

from django_flowq import encryption
from django_flowq.db import database, sizes
from django_flowq.db.queries import checkpoints
from django_flowq.db.records import ClaimedJob, Wait
from django_flowq.durable import child_links, replay
from django_flowq.durable.history import Blocked, History
from django_flowq.exceptions import ChildFailed, InvalidPayload
from django_flowq.jobs import durable_hooks, enqueue
from django_flowq.jobs.rows import mark_encrypted
from django_flowq.models import ChildLink, Job, Workflow, ids
from django_flowq.models.attempt import CheckpointKind, CheckpointStatus
from django_flowq.models.job import JobStatus
from django_flowq.tasks.task import Call
from django_flowq.workflows.flow import Flow

_PAGE_SIZE = 2_000


def run_children(history: History, name: str, calls: Iterable[Any], return_exceptions: bool) -> list[Any]:
    record = history.begin_step(name, CheckpointKind.CHILDREN)
    if (status := record.status) in (None, CheckpointStatus.REPLAYING):
        with database.atomic():
            if status is None:
                _create_children(history.run, record.name, calls)
            else:
                replay.replay_failed_children(history.run.id, record.name)
            # Last, because it locks the parent's row. A lost claim rolls the children back.
            history.save_step(record, CheckpointStatus.WAITING)
    links = child_links.get_links(history.run.id, record.name)
    if record.status == CheckpointStatus.WAITING:
        replay.adopt_replays(links)
        child_links.refresh_statuses(links)
        if checkpoints.has_open_links(history.run.id, record.name):
            raise Blocked(Wait(record.name, record.kind))
        has_failures = links.exclude(status=JobStatus.COMPLETED).exists()
        history.save_step(record, CheckpointStatus.FAILED if has_failures else CheckpointStatus.COMPLETED)
    values = []
    for value in _iterate_results(history.run.id, record.name):
        if isinstance(value, ChildFailed) and not return_exceptions:
            raise value
        values.append(value)
    return values


def _create_children(parent: ClaimedJob, step_name: str, calls: Iterable[Any]) -> None:
    indexes = count()
    for chunk in sizes.split_by_size(calls, _get_chunk_share):
        rows: list[tuple[int, UUID | None, UUID | None]] = []
        for is_flow, group in groupby(chunk, lambda child: isinstance(child, Flow)):
            if is_flow:
                rows += [(next(indexes), None, _start_flow(parent, flow)) for flow in group]
            else:
                rows += [(next(indexes), job_id, None) for job_id in _enqueue_calls(parent, group)]
        checkpoints.insert_child_links(parent.id, step_name, rows)


def _get_chunk_share(child: Any) -> int:
    """Return the bytes that `child` counts for, with a minimum that limits a chunk to _PAGE_SIZE children."""
    if not isinstance(child, Call | Flow):
        raise InvalidPayload(f"A child must be a Flow or task.prepare(...), got {type(child).__name__}.")
    definition = child.task.definition if isinstance(child, Call) else None
    if definition and definition.retention == 0 and (definition.unique or definition.debounce):
        raise InvalidPayload(
            f"{definition.name} cannot be a child: with retention=0 and unique or debounce, the call could "
            "be merged into a job whose result is not stored."
        )
    return max(len(child.payload) if isinstance(child, Call) else 0, sizes.MAX_BYTES // _PAGE_SIZE)


def _start_flow(parent: ClaimedJob, flow: Flow) -> UUID:
    key = f"{durable_hooks.CHILD_KEY_PREFIX}{ids.new_id().hex}"
    with encryption.is_inherited.set(parent.is_encrypted):
        return flow.start(idempotency_key=key, tenant=parent.tenant or None).id


def _enqueue_calls(parent: ClaimedJob, calls: Iterable[Call]) -> list[UUID]:
    # Cached, because only calls that share a Task object share an insert batch.
    with_tenant = cache(lambda task: task.using(tenant=parent.tenant) if parent.tenant else task)
    links = {"traits": {"is_child": True}}
    if parent.is_encrypted:
        links = mark_encrypted(links)
    return enqueue.enqueue_many(
        msgspec.structs.replace(call, task=with_tenant(call.task), links=links) for call in calls
    )


def _iterate_results(parent_id: UUID, step_name: str) -> Iterator[Any]:
    """Yield each child's result, or a ChildFailed, in the order of the calls."""
    links = child_links.get_links(parent_id, step_name).order_by("item_index")
    for start in count(0, _PAGE_SIZE):
        page = list(links.filter(item_index__range=(start, start + _PAGE_SIZE - 1)))
        job_ids = [link.child_job_id for link in page if link.child_job_id]
        jobs = {
            job.id: job
            for jobs_page in sizes.paginate_by_size(Job, job_ids, "result", "result_types")
            for job in jobs_page.defer("payload", "payload_types", "metadata", "progress")
        }
        for link in page:
            if link.child_job_id:
                yield _get_result(link, jobs.get(link.child_job_id))
            elif link.child_workflow_id:
                yield _get_result(
                    link, database.get_queryset(Workflow).filter(id=link.child_workflow_id).first()
                )
        if len(page) < _PAGE_SIZE:
            return


def _get_result(link: ChildLink, child: Job | Workflow | None) -> Any:
    if child and link.status == JobStatus.COMPLETED:
        return child.return_value if isinstance(child, Job) else child.context
    return ChildFailed(
        link.step_name,
        link.item_index,
        link.child_job_id or link.child_workflow_id,
        str(link.status) if child else child_links.DELETED,
        (child and child.error) or "",
    )
