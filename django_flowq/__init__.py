"""Durable jobs, workflows and schedules in the Django ORM."""

from django_flowq.exceptions import (
    ChildFailed,
    DecryptionError,
    InvalidOption,
    InvalidPayload,
    InvalidState,
    InvalidWorkflow,
    JobCancelled,
    JobNotCompleted,
    JobTimedOut,
    PermanentError,
    QueueFull,
    Retry,
    Snooze,
    Suspended,
    WaitTimeout,
)

# Lazy, because Django imports this package before models may be imported.
lazy from django_flowq.erasure.erase import aerase_tenant, erase_tenant
lazy from django_flowq.integrations.django_tasks import TaskBackend
lazy from django_flowq.jobs.context import Context
lazy from django_flowq.jobs.enqueue import aenqueue_many, enqueue_many
lazy from django_flowq.jobs.fairness import aset_tenant_weight, set_tenant_weight
lazy from django_flowq.limits.overrides import aoverride_limit, areset_limit, override_limit, reset_limit
lazy from django_flowq.limits.pause import apause_queue, aresume_queue, pause_queue, resume_queue
lazy from django_flowq.models import Attempt, DeadLetter, Job, Schedule, Step, Workflow
lazy from django_flowq.options import Backoff
lazy from django_flowq.tasks.decorators import batch_task, remote_task, task
lazy from django_flowq.tasks.limits import TENANT, Breaker, Concurrency, Debounce, RateLimit, Unique
lazy from django_flowq.tasks.task import Call, Task
lazy from django_flowq.tasks.tenant_context import get_current_tenant, tenant_scope
lazy from django_flowq.values.conversions import register_codec
lazy from django_flowq.worker.supervisor.worker import Worker
lazy from django_flowq.workflows.conditions import Ref
lazy from django_flowq.workflows.flow import Flow

__all__ = [
    "TENANT",
    "Attempt",
    "Backoff",
    "Breaker",
    "Call",
    "ChildFailed",
    "Concurrency",
    "Context",
    "DeadLetter",
    "Debounce",
    "DecryptionError",
    "Flow",
    "InvalidOption",
    "InvalidPayload",
    "InvalidState",
    "InvalidWorkflow",
    "Job",
    "JobCancelled",
    "JobNotCompleted",
    "JobTimedOut",
    "PermanentError",
    "QueueFull",
    "RateLimit",
    "Ref",
    "Retry",
    "Schedule",
    "Snooze",
    "Step",
    "Suspended",
    "Task",
    "TaskBackend",
    "Unique",
    "WaitTimeout",
    "Worker",
    "Workflow",
    "aenqueue_many",
    "aerase_tenant",
    "aoverride_limit",
    "apause_queue",
    "areset_limit",
    "aresume_queue",
    "aset_tenant_weight",
    "batch_task",
    "enqueue_many",
    "erase_tenant",
    "get_current_tenant",
    "override_limit",
    "pause_queue",
    "register_codec",
    "remote_task",
    "reset_limit",
    "resume_queue",
    "set_tenant_weight",
    "task",
    "tenant_scope",
]
