"""Moving waiting jobs between stages, and terminating them, for `jobs` and `limits`."""

from collections.abc import Collection
from datetime import datetime
from typing import Any, Literal, NamedTuple
from uuid import UUID

from django.db.models import QuerySet

from django_flowq import encryption
from django_flowq.db import database, job_state, query_cache, querysets
from django_flowq.db.partitions import CLAIM_ORDER_SQL, Partition
from django_flowq.db.query_cache import Param
from django_flowq.db.records import ClaimedJob, LeaseOwner
from django_flowq.models import Job
from django_flowq.models.job import ExecutorType, Stage

_QUEUE_HEAD_JOB_COUNT = 100
_NEWEST_JOB_COUNT = 1_000
_PARTITION_COLUMNS = "runner, queue_name, gate IS NOT NULL"


def promote_due_jobs(now: datetime, limit: int) -> dict[UUID, Partition]:
    """Move up to `limit` scheduled jobs that are due at `now` to their due stage. Return their partitions."""
    rows = query_cache.update_selected(
        query_cache.compile_queryset(_select_due_jobs),
        limit,
        f"stage = {job_state.DUE_STAGE_SQL}",
        f"id, {_PARTITION_COLUMNS}",
        {"due": database.adapt_value(now)},
    )
    return {database.to_uuid(row[0]): Partition(row[1], row[2], bool(row[3])) for row in rows}


def _select_due_jobs() -> QuerySet[Job, Any]:
    jobs = Job.objects.filter(stage=Stage.SCHEDULED.value, run_after__lte=Param("due"))
    return jobs.order_by("run_after").select_for_update(skip_locked=True, no_key=True).values("id")


def reset_claims(owner: LeaseOwner, jobs: Collection[ClaimedJob]) -> list[tuple[UUID, str, bool, Partition]]:
    """Undo the claims of the unstarted `jobs` that `owner` owns. Return (id, status, watched, partition)."""
    in_ids, params = _build_id_condition([job.id for job in jobs])
    rows = database.fetch_all(
        f"UPDATE flowq_job SET status = {job_state.WAITING_STATUS_SQL}, stage = {job_state.DUE_STAGE_SQL}, "
        "holder = NULL, lease_expires_at = NULL, started_at = CASE WHEN runs > 0 THEN started_at END "
        f"WHERE {in_ids} AND {job_state.build_ownership_sql('flowq_job')} "
        f"RETURNING id, status, watched, {_PARTITION_COLUMNS}",
        params | {"holder": owner.id},
    )
    return [
        (database.to_uuid(row[0]), row[1], row[2], Partition(row[3], row[4], bool(row[5]))) for row in rows
    ]


def get_jobs_at_stage(stage: Stage, queue_name: str) -> QuerySet[Job]:
    # Listing every runner lets the stage's index seek to the queue.
    return database.get_queryset(Job).filter(
        stage=stage.value, runner__in=ExecutorType.values, queue_name=queue_name
    )


def move_to_stage(jobs: QuerySet[Job], stage: Stage | None, limit: int) -> int:
    """Move up to `limit` unlocked `jobs` to `stage`, or if it is None to the due stage. Return the count."""
    unlocked_ids: Any = jobs.select_for_update(skip_locked=True, no_key=True).values_list("id", flat=True)
    if not (job_ids := list(unlocked_ids[:limit])):
        return 0
    locked_jobs = database.get_queryset(Job).filter(querysets.InArray("id", job_ids))
    return locked_jobs.update(stage=stage.value if stage else job_state.DUE_STAGE)


def has_jobs_at_queue_head(partitions: list[Partition], tenant: str) -> bool:
    """Whether `tenant` has jobs at the head of `partitions`, of one queue, or has just enqueued many."""
    for partition in partitions:
        stage, order = (Stage.LIMITED, "task_name, gate, ") if partition.limited else (Stage.READY, "")
        head = (
            f"SELECT tenant FROM flowq_job WHERE stage = {stage:d} AND runner = {partition.runner:d} "
            f"AND queue_name = %s ORDER BY {order}{CLAIM_ORDER_SQL} LIMIT {_QUEUE_HEAD_JOB_COUNT}"
        )
        sql = f"SELECT 1 FROM ({head}) head WHERE tenant = %s LIMIT 1"
        if database.fetch_all(sql, [partition.queue_name, tenant]):
            return True
    jobs = database.get_queryset(Job)
    if tenant:
        jobs = jobs.filter(tenant=tenant).exclude(tenant="")
    newest = list(jobs.order_by("-id").values_list("tenant", "queue_name", "stage")[:_NEWEST_JOB_COUNT])
    queue_name = partitions[0].queue_name
    due_count = sum(newest.count((tenant, queue_name, stage)) for stage in (Stage.READY, Stage.LIMITED))
    return due_count > _QUEUE_HEAD_JOB_COUNT


# The statements below are raw SQL because a full queue runs them for every enqueue.


class TerminatedJob(NamedTuple):
    id: UUID
    tenant: str
    queue_name: str
    task_name: str
    watched: bool
    is_step: bool
    is_limited: bool
    # False only if the job can be neither a durable function's child nor a parent.
    may_be_durable: bool


def get_column_values(column: Literal["step_id", "tenant"], job_ids: Collection[UUID]) -> list[Any]:
    in_ids, params = _build_id_condition(job_ids)
    return [
        value for (value,) in database.fetch_all(f"SELECT {column} FROM flowq_job WHERE {in_ids}", params)
    ]


def lock_oldest_droppable(queue_name: str, tenant: str, count: int) -> list[UUID]:
    """Lock the `count` oldest droppable jobs of `tenant`, skipping locked jobs. Return their ids."""
    lock = database.get_backend().build_row_lock_sql(skip_locked=True)
    rows = database.fetch_all(
        "SELECT id FROM flowq_job WHERE queue_name = %s AND tenant = %s AND droppable IS NOT NULL "
        f"AND stage IS NOT NULL AND runs = 0 ORDER BY id LIMIT %s {lock}",
        [queue_name, tenant, count],
    )
    return [database.to_uuid(job_id) for (job_id,) in rows]


def terminate_jobs(
    job_ids: Collection[UUID], status: str, reason: str, *, skip_locked: bool
) -> list[TerminatedJob]:
    """Give the waiting among `job_ids` the final `status`. Return them in order of id."""
    backend = database.get_backend()
    in_ids, params = _build_id_condition(job_ids)
    params |= {"status": status, "reason": reason, "encrypted_reason": encryption.encrypt_message(reason)}
    params["trait_pattern"] = f"%{encryption.TRAIT_JSON}%"
    error = "CASE WHEN traits LIKE %(trait_pattern)s THEN %(encrypted_reason)s ELSE %(reason)s END"
    lock, now = backend.build_row_lock_sql(skip_locked), backend.build_now_sql(params)
    rows = query_cache.update_selected(
        f"SELECT id FROM flowq_job WHERE {in_ids} AND stage IS NOT NULL ORDER BY id {lock}",
        len(job_ids),
        f"status = %(status)s, stage = NULL, error = {error}, finished_at = {now}",
        "id, tenant, queue_name, task_name, watched, step_id IS NOT NULL, gate IS NOT NULL, "
        "runs > 0 OR traits IS NOT NULL",
        params,
    )
    return sorted(TerminatedJob(database.to_uuid(job_id), *columns) for job_id, *columns in rows)


def _build_id_condition(job_ids: Collection[UUID]) -> tuple[str, dict[str, Any]]:
    backend = database.get_backend()
    return backend.build_in_sql("id", "%(ids)s", "uuid"), {"ids": backend.encode_list(job_ids)}
