"""Request and response structs of the task, queue and health views."""

from datetime import datetime
from typing import Annotated

from msgspec import Meta, Struct

from django_flowq.api.schemas.common import Input, TenantId, build_enum_meta
from django_flowq.monitoring import stats


class TenantQuery(Input, frozen=True, kw_only=True):
    tenant_id: TenantId | None = None


class TasksResponse(Struct):
    tasks: list[str]
    remote_patterns: Annotated[list[str], Meta(description="Any name that matches one is a remote task.")]


class WhoAmIResponse(Struct):
    tenant: Annotated[str, Meta(description='"*" for a caller who sees every tenant.')]
    all_tenants: bool
    access: Annotated[str, build_enum_meta(["read_write", "read_only"])]
    name: Annotated[str, Meta(description="The key's or the user's.")]


class QueueStats(Struct, kw_only=True):
    queue: str
    pending: Annotated[int, Meta(description="Due, whether or not a pause or a limit holds them.")] = 0
    scheduled: int = 0
    running: int = 0
    oldest_pending_age_secs: int | None = None
    paused: bool = False
    estimated: Annotated[bool, Meta(description="A count is too large to be exact.")] = False


class QueuesResponse(Struct):
    queues: list[QueueStats]


class HealthStatus(Struct):
    status: str
    timestamp: datetime
    version: str


class ReadyStatus(Struct):
    status: str


def get_queue_stats(tenant: str | None) -> dict[str, QueueStats]:
    return {
        backlog.queue_name: QueueStats(
            queue=backlog.queue_name,
            pending=backlog.due + backlog.held,
            scheduled=backlog.scheduled,
            running=backlog.running,
            oldest_pending_age_secs=None if (age := backlog.oldest_due_seconds) is None else max(0, int(age)),
            paused=backlog.paused,
            estimated=bool(backlog.estimated),
        )
        for backlog in stats.get_backlogs(tenant)
    }
