"""Pauses and resumes a queue, for all tenants or for one. `pause_queue` and `resume_queue` are public.

The Pause row is enough to stop claims. A timer then moves the tenant's jobs to Stage.PAUSED, so that claims
for other tenants need not skip them.
"""

from collections.abc import Collection
from typing import Any

from asgiref.sync import sync_to_async

from django_flowq import options, validators
from django_flowq.db import clock, database
from django_flowq.db.partitions import Partition
from django_flowq.db.queries import stages
from django_flowq.events import wakeups
from django_flowq.models import Pause, Timer
from django_flowq.models.job import ExecutorType, Stage

_MOVE_BATCH_SIZE = 20_000


def pause_queue(name: str, tenant: Any = None) -> bool:
    """Stop claiming the queue's jobs, or only those of `tenant`. Return False if it was already paused.

    Running jobs finish, and enqueueing continues.
    """
    name, tenant = _validate_arguments(name, tenant)
    with database.atomic():
        pauses = database.get_queryset(Pause)
        _, created = pauses.get_or_create(
            queue_name=name, tenant=tenant, defaults={"created_at": clock.now()}
        )
        if created and tenant is not None:
            _schedule_move(name, tenant)
    return created


def resume_queue(name: str, tenant: Any = None) -> bool:
    """Undo `pause_queue` with the same arguments. Return False if there was no such pause."""
    name, tenant = _validate_arguments(name, tenant)
    with database.atomic():
        deleted, _ = database.get_queryset(Pause).filter(queue_name=name, tenant=tenant).delete()
        if deleted:
            wakeups.notify_on_commit(_list_partitions(name))
            if tenant is not None:
                _schedule_move(name, tenant)
    return bool(deleted)


async def apause_queue(name: str, tenant: Any = None) -> bool:
    """See `pause_queue`."""
    return await sync_to_async(pause_queue)(name, tenant)


async def aresume_queue(name: str, tenant: Any = None) -> bool:
    """See `resume_queue`."""
    return await sync_to_async(resume_queue)(name, tenant)


def filter_unpaused(partitions: Collection[Partition]) -> set[Partition]:
    """Return the `partitions` whose queue is not paused for all tenants.

    It also schedules a move for a paused tenant whose jobs are at the head of a queue.
    """
    pauses = database.fetch_all("SELECT queue_name, tenant FROM flowq_pause") if partitions else []
    paused_queues = {name for name, tenant in pauses if tenant is None}
    unpaused = {partition for partition in partitions if partition.queue_name not in paused_queues}
    for name, tenant in pauses:
        queue_partitions = [partition for partition in unpaused if partition.queue_name == name]
        pending = database.get_queryset(Timer).filter(
            purpose=Timer.Purpose.SORT, queue_name=name, tenant=tenant
        )
        if (
            queue_partitions
            and stages.has_jobs_at_queue_head(queue_partitions, tenant)
            and not pending.exists()
        ):
            _schedule_move(name, tenant)
    return unpaused


def move_tenant_jobs(name: str, tenant: str) -> tuple[int, bool]:
    """Move a batch of the tenant's jobs to or from Stage.PAUSED, according to whether it is paused.

    Return the number moved, and whether none remain. Call it inside a transaction.
    """
    pause = database.get_queryset(Pause).filter(queue_name=name, tenant=tenant)
    # The lock makes a resume wait, so that it finds every job that this moves.
    if pause.select_for_update(skip_locked=True).values_list("id"):
        job_querysets = [
            stages.get_jobs_at_stage(stage, name).filter(tenant=tenant)
            for stage in (Stage.READY, Stage.LIMITED)
        ]
        moved = sum(stages.move_to_stage(jobs, Stage.PAUSED, _MOVE_BATCH_SIZE) for jobs in job_querysets)
        return moved, moved < _MOVE_BATCH_SIZE
    if pause.exists():
        return 0, False
    paused_jobs = stages.get_jobs_at_stage(Stage.PAUSED, name).filter(tenant=tenant)
    moved = stages.move_to_stage(paused_jobs, None, _MOVE_BATCH_SIZE)
    wakeups.notify_on_commit(_list_partitions(name))
    return moved, moved < _MOVE_BATCH_SIZE and not paused_jobs.exists()


def _schedule_move(name: str, tenant: str) -> None:
    database.get_queryset(Timer).create(
        at=clock.now(), purpose=Timer.Purpose.SORT, queue_name=name, tenant=tenant
    )
    wakeups.notify_on_commit([wakeups.MAINTENANCE_TOPIC])


def _list_partitions(name: str) -> list[Partition]:
    return [Partition(runner, name, limited) for runner in ExecutorType.values for limited in (False, True)]


def _validate_arguments(name: str, tenant: Any) -> tuple[str, str | None]:
    name = validators.validate_name("name", name)
    return name, None if tenant is None else options.validate_tenant("tenant", tenant)
