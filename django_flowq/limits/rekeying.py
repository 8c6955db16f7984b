"""Recomputes the limit keys of unfinished jobs after a deploy has added or changed a limit.

A job's `traits` hold the signature of the limits under which its limit key was computed. `jobs.claim` passes
every claim to `find_rekeyed_runs`, so no job starts under an outdated key. `admission` also checks the first
job of each task, because an outdated key may block all the jobs that a claim would return.
"""

import time
from collections.abc import Collection, Mapping
from operator import attrgetter
from typing import Any
from uuid import UUID

from django.core.exceptions import ImproperlyConfigured

from django_flowq import json_codec
from django_flowq.db import database, job_state, querysets, sizes, tenant_schemas
from django_flowq.db.partitions import Partition
from django_flowq.db.queries import limits
from django_flowq.db.queries.limits import TaskPartition
from django_flowq.db.records import ClaimedJob, expand_batches
from django_flowq.events import wakeups
from django_flowq.exceptions import DecryptionError, InvalidPayload
from django_flowq.limits import keys
from django_flowq.models import Job
from django_flowq.models.job import Stage
from django_flowq.tasks import registry
from django_flowq.tasks.definition import TaskDefinition
from django_flowq.tasks.task_limits import SIGNATURE_TRAIT

_MAX_JOBS_PER_STAGE = 10_000
# The search for outdated jobs reads a whole backlog. One that takes longer than this delays the next search,
# because producers with the old code may keep adding outdated jobs.
_SLOW_SEARCH_SECONDS = 0.25
_SEARCH_DELAY_FACTOR = 20
_UNDECRYPTABLE_DELAY_SECONDS = 10.0

_get_task_name = attrgetter("task_name")
_next_search_at: dict[str, float] = {}


def find_rekeyed_runs(partition: Partition, runs: list[ClaimedJob]) -> set[ClaimedJob]:
    """Update the outdated jobs among the claimed `runs`, and their tasks' backlogs.

    Return the runs whose limit key, or that of a batch member, has changed. The caller must release them.
    """
    rekeyed_runs: set[ClaimedJob] = set()
    for task_name in set(map(_get_task_name, runs)):
        task = registry.tasks.get(task_name)
        if not (task and task.definition.is_limited):
            continue
        definition, task_runs = task.definition, [run for run in runs if run.task_name == task_name]
        if job_ids := [job.id for job in expand_batches(task_runs) if _is_outdated(definition, job.traits)]:
            limit_keys = _rekey_jobs(definition, partition, job_ids)
            _rekey_backlog(definition, partition)
            rekeyed_runs |= {
                run
                for run in task_runs
                if any(limit_keys.get(job.id, job.gate) != job.gate for job in expand_batches([run]))
            }
    return rekeyed_runs


def rekey_if_outdated(task_partition: TaskPartition, definition: TaskDefinition | None) -> None:
    """Update the backlog of `task_partition` if its first job is outdated."""
    if definition and definition.is_limited and _is_outdated(definition, task_partition.traits):
        _rekey_backlog(definition, task_partition.partition)


def _is_outdated(definition: TaskDefinition, traits: str | None) -> bool:
    return traits is None or definition.limits.signature_json not in traits


def _rekey_backlog(definition: TaskDefinition, partition: Partition) -> None:
    if (started_at := time.monotonic()) < _next_search_at.get(definition.name, 0):
        return
    job_ids = limits.find_outdated_jobs(
        TaskPartition(partition, definition.name, None),
        definition.limits.signature_json,
        _MAX_JOBS_PER_STAGE,
        # A running batch is identified by its limit key, so that must not change.
        include_running=not definition.batch,
    )
    if (elapsed := time.monotonic() - started_at) > _SLOW_SEARCH_SECONDS and len(
        job_ids
    ) < _MAX_JOBS_PER_STAGE:
        _next_search_at[definition.name] = started_at + _SEARCH_DELAY_FACTOR * elapsed
    _rekey_jobs(definition, partition, job_ids)


def _rekey_jobs(
    definition: TaskDefinition, partition: Partition, job_ids: list[UUID]
) -> dict[UUID, str | None]:
    """Compute and return the limit keys of these jobs, and store those of the jobs that are not locked."""
    limit_keys: dict[UUID, str | None] = {}
    for page in sizes.paginate_by_size(Job, job_ids, "payload", "payload_types"):
        # Outside the transaction, because a key function is the project's code and may be slow.
        try:
            page_keys = {
                job["id"]: _compute_limit_key(definition, job)
                for job in page.values("id", "payload", "payload_types", "tenant", "gate")
            }
        except DecryptionError, ImproperlyConfigured:
            # Left to a worker that has the encryption key.
            _next_search_at[definition.name] = time.monotonic() + _UNDECRYPTABLE_DELAY_SECONDS
            continue
        with database.atomic():
            _store_limit_keys(page_keys, definition.limits.signature)
            wakeups.notify_on_commit([partition._replace(limited=True)])
        limit_keys |= page_keys
    return limit_keys


def _compute_limit_key(definition: TaskDefinition, job: Mapping[str, Any]) -> str | None:
    """If a key function fails, a job that has a limit key keeps it."""
    old_key: str | None = job["gate"]
    payload = json_codec.encode(job["payload"])
    try:
        with tenant_schemas.select_schema(job["tenant"]):
            new_key = keys.build_job_keys(
                definition, payload, job["payload_types"], job["tenant"], strict=old_key is not None
            ).gate
    except InvalidPayload:
        return old_key
    if old_key and new_key and keys.is_batched(new_key) and (size := keys.get_reduced_batch_size(old_key)):
        return keys.replace_batch_size(new_key, size)
    return new_key


def _store_limit_keys(limit_keys: dict[UUID, str | None], signature: str) -> None:
    backend = database.get_backend()
    unlocked = (
        _filter_jobs(limit_keys).filter(finished_at=None).select_for_update(skip_locked=True, no_key=True)
    )
    traits_by_id = {
        job_id: json_codec.encode((traits or {}) | {SIGNATURE_TRAIT: signature})
        for job_id, traits in unlocked.values_list("id", "traits")
    }
    if traits_by_id:
        backend.update_column(Job, "gate", {job_id: limit_keys[job_id] for job_id in traits_by_id})
        backend.update_column(Job, "traits", traits_by_id)
        # A throttled job's timer refers to its old limit key.
        due_jobs = _filter_jobs(traits_by_id).filter(stage__in=(Stage.READY, Stage.THROTTLED))
        due_jobs.update(stage=job_state.DUE_STAGE)


def _filter_jobs(job_ids: Collection[UUID]) -> Any:
    return database.get_queryset(Job).filter(querysets.InArray("id", job_ids))
