"""Enqueues jobs. `Task.enqueue` and the public `enqueue_many` call it.

The stages are middleware, `rows.build_insert_batches`, backpressure and `rows.insert_jobs`. The next step is
`claim`.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime
from functools import lru_cache, partial
from itertools import chain
from operator import attrgetter
from typing import Any
from uuid import UUID

from asgiref.sync import sync_to_async
from django.db.models import Model
from msgspec.structs import replace

from django_flowq import conf
from django_flowq.db import clock, database, instances
from django_flowq.db.queries.insert import InsertBatch
from django_flowq.exceptions import FlowqError, InvalidPayload
from django_flowq.jobs import backpressure, middleware, rows
from django_flowq.limits import depth_counter
from django_flowq.models import Job
from django_flowq.tasks.task import Call, Task
from django_flowq.tasks.tenant_context import get_current_tenant

_CALLS_PER_CHUNK = 10_000
_CHARACTERS_PER_CHUNK = 8_000_000
# Producers cannot deadlock over keys that are in one chunk, because each inserts them in sorted order.
_KEYED_CALLS_PER_CHUNK = 200_000
_KEYED_CHARACTERS_PER_CHUNK = 64_000_000

_get_prepared_tenant = attrgetter("prepared_tenant")

observer: Callable[[Sequence[Model]], None] | None = None
"""Set by `testing.run_eagerly`. A public call that adds work ends by passing it the instances it returns."""


def enqueue(call: Call) -> Job:
    """Insert one job, in the caller's transaction if there is one."""
    enqueuer = _Enqueuer()
    (job_id,) = enqueuer.enqueue_calls([call])
    job = enqueuer.get_job(job_id)
    if observer:
        observer([job])
    return job


def enqueue_many(calls: Iterable[Call]) -> list[UUID]:
    """Insert a job for each prepared call, atomically, and return their ids in order.

    `calls` is consumed in chunks, so it can be a generator of any length.
    """
    chunks = _split_into_chunks(calls)
    # Read before the transaction opens, so that an invalid call in it runs no SQL.
    if (first_chunk := next(chunks, None)) is None:
        return []
    enqueuer = _Enqueuer()
    buffered_chunks = [first_chunk]
    if (keyed_task_names := _get_keyed_task_names(first_chunk)) and (second_chunk := next(chunks, None)):
        buffered_chunks.append(second_chunk)
    # A blocked enqueue restarts, so the chunks are retained only if a queue may block.
    retains_chunks = backpressure.may_block()

    def enqueue_chunks() -> list[UUID]:
        if keyed_task_names and len(buffered_chunks) > 1:
            # Keys of several chunks are not in one order, so such producers run one at a time.
            database.get_backend().acquire_locks(f"enqueue_many {name}" for name in keyed_task_names)
        job_ids = list(chain.from_iterable(map(enqueuer.enqueue_calls, buffered_chunks)))
        for chunk in chunks:
            if retains_chunks:
                buffered_chunks.append(chunk)
            job_ids += enqueuer.enqueue_calls(chunk)
        return job_ids

    job_ids = enqueuer.enforce_capacity(enqueue_chunks)
    if observer:
        observer([])
    return job_ids


async def aenqueue_many(calls: Iterable[Call]) -> list[UUID]:
    """See `enqueue_many`."""
    return await sync_to_async(enqueue_many)(calls)


class _Enqueuer:
    """The stages of one call of `enqueue` or `enqueue_many`, and the state that they share."""

    # Set while `enforce_capacity` runs.
    _capacity_check: backpressure.CapacityCheck | None = None
    # The latest insert, from which `get_job` can build its result without a query.
    _last_insert: tuple[InsertBatch, rows.InsertResult] | None = None

    _last_batch: InsertBatch | None = None

    def __init__(self) -> None:
        self._duplicate_ids: set[UUID] = set()

    def enqueue_calls(self, calls: list[Call]) -> list[UUID]:
        """Pass `calls` through the middleware to `_insert_calls`."""
        calls = _assign_tenants(calls)
        if not conf.get_settings().middleware:
            return self._insert_calls(calls)
        job_ids = middleware.call_layers(middleware.get_hooks().enqueue, calls, self._insert_calls)
        if not isinstance(job_ids, list) or len(job_ids) != len(calls):
            raise FlowqError(
                "A middleware's enqueue must return call_next's id for each call. To reject one, raise."
            )
        return job_ids

    def _insert_calls(self, calls: list[Call]) -> list[UUID]:
        batches = rows.build_insert_batches(calls, is_external=True)
        if conf.get_settings().queues and not self._capacity_check and _has_bounded_queue(batches):
            return self.enforce_capacity(partial(self._insert_batches, batches))
        return self._insert_batches(batches)

    def enforce_capacity(self, insert_jobs: Callable[[], list[UUID]]) -> list[UUID]:
        """Call `insert_jobs` in a transaction that ends by applying the queues' overflow policies."""
        capacity_check = self._capacity_check = backpressure.CapacityCheck()
        try:
            return capacity_check.enforce(insert_jobs)
        finally:
            self._capacity_check = None
            if capacity_check.has_dropped_new_job:
                self._last_insert = None

    def _insert_batches(self, batches: list[InsertBatch]) -> list[UUID]:
        result = rows.insert_jobs(batches)
        self._duplicate_ids |= result.duplicate_ids
        self._last_batch = batches[0] if batches else None
        if result.inserted_at:
            self._last_insert = batches[0], result
        if self._capacity_check:
            for queue_name, job_ids in result.new_ids_by_queue.items():
                self._capacity_check.add_jobs(queue_name, job_ids)
        # A copy, because middleware may modify it while follow-ups are pending.
        return list(result.job_ids)

    def get_job(self, job_id: UUID) -> Job:
        if self._last_insert:
            batch, result = self._last_insert
            if result.inserted_at and result.job_ids[0] is job_id:
                return _build_job(job_id, batch, result.inserted_at, database.get_alias())
        try:
            job = database.get_queryset(Job).get(id=job_id)
        except Job.DoesNotExist:
            if not (self._last_batch and "ephemeral" in self._last_batch.columns.get("traits", "")):
                raise
            # A worker has already completed and deleted it.
            job = _build_job(job_id, self._last_batch, clock.now(), database.get_alias())
        job.is_duplicate = job_id in self._duplicate_ids
        return job


def _assign_tenants(calls: list[Call]) -> list[Call]:
    """Give each call that names no tenant the one that it was prepared under, or else the current one."""
    if not (current_tenant := get_current_tenant()) and not any(map(_get_prepared_tenant, calls)):
        return calls
    return [
        replace(call, task=_get_task_for_tenant(call.task, tenant))
        if call.task.option_overrides.get("tenant") is None
        and (tenant := call.prepared_tenant or current_tenant)
        else call
        for call in calls
    ]


@lru_cache(maxsize=1024)
def _get_task_for_tenant(task: Task[Any, Any], tenant: str) -> Task[Any, Any]:
    """Cached, so that the calls of one task and tenant share an insert batch and a row template."""
    return task.using(tenant=tenant)


def _build_job(job_id: UUID, batch: InsertBatch, inserted_at: datetime, alias: str) -> Job:
    """Return the Job that a query would load for the only row of `batch`, without that query."""
    row = {"id": job_id, "payload": batch.payloads[0], **batch.columns, "created_at": inserted_at}
    row["run_after"] = row.get("run_after") or inserted_at
    return instances.build_instance(Job, row, alias)


def _has_bounded_queue(batches: list[InsertBatch]) -> bool:
    return any(depth_counter.get_capacity(batch.columns["queue_name"]) for batch in batches)


def _split_into_chunks(calls: Iterable[Call]) -> Iterator[list[Call]]:
    chunk: list[Call] = []
    size, max_calls, max_size = 0, _CALLS_PER_CHUNK, _CHARACTERS_PER_CHUNK
    for call in calls:
        if not isinstance(call, Call):
            raise InvalidPayload(
                f"enqueue_many takes calls made by task.prepare(), not a {type(call).__name__}."
            )
        chunk.append(call)
        size += len(call.payload)
        if len(chunk) >= max_calls or size > max_size:
            if max_calls == _CALLS_PER_CHUNK and _get_keyed_task_names(chunk):
                max_calls, max_size = _KEYED_CALLS_PER_CHUNK, _KEYED_CHARACTERS_PER_CHUNK
                continue
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _get_keyed_task_names(calls: list[Call]) -> set[str]:
    """Return the names of the tasks whose jobs have a column under a unique index."""
    return {
        task.name
        for task in {call.task for call in calls}
        if task.definition.unique or task.definition.debounce or task.option_overrides.get("idempotency_key")
    }
