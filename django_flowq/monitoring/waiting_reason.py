"""Explains why a job has not started, for `Job.waiting_reason`."""

import math
from datetime import datetime

from django.utils import timezone

from django_flowq.db import clock, database
from django_flowq.db.encrypted_rows import UNDECRYPTABLE_MESSAGE
from django_flowq.db.partitions import Partition
from django_flowq.db.pauses import build_pause_filter
from django_flowq.db.queries import limits
from django_flowq.db.records import Wait
from django_flowq.durable import child_links, suspensions
from django_flowq.durable.history import MISMATCH
from django_flowq.jobs import leases, redaction
from django_flowq.limits import keys, stopped_keys
from django_flowq.limits.quotas import ConcurrencyQuota, Quota, QuotaSet, RateQuota
from django_flowq.models import Checkpoint, Job, Pause, Suspension
from django_flowq.models.job import WAITING_STATUSES, ExecutorType, JobStatus, Stage
from django_flowq.models.worker_process import is_queue_served
from django_flowq.tasks.definition import TaskDefinition
from django_flowq.tasks.limits import TENANT
from django_flowq.tasks.task_limits import BoundLimit
from django_flowq.validators import to_utc


def get_waiting_reason(job: Job) -> str | None:
    """Return one sentence, or None unless `job` is pending or retrying. It makes several queries."""
    if job.status not in WAITING_STATUSES:
        return None
    now, definition = clock.now(), keys.find_definition(job.task_name, job.traits)
    return (
        _explain_suspension(job)
        or _explain_pause(job)
        or _explain_missing_key(job)
        or _explain_delay(job, now)
        or (job.gate and definition and _explain_limit(job, job.gate, definition, now.timestamp()))
        or _explain_throttle(job)
        or _explain_worker(job)
    )


def _explain_suspension(job: Job) -> str | None:
    if not job.is_suspended:
        return None
    suspension = database.get_queryset(Suspension).filter(job_id=job.id).first()
    sentences = [_explain_wait(job, wait) for wait in suspensions.get_waits(suspension)] if suspension else []
    if any(process.serves_queue(job.queue_name) for process in suspensions.find_outdated_workers()):
        sentences.append(f"It cannot resume while a 0.1.2 worker serves the queue {job.queue_name!r}.")
    # A step's name or a topic may be built from a sensitive argument.
    return redaction.load_job_redactor(job.id).redact_text(" ".join(sentences)) or "It is resuming."


def _explain_wait(job: Job, wait: Wait) -> str:
    until = f" until {_format_timestamp(wait.due_at.timestamp())}" if wait.due_at else ""
    if wait.kind == Checkpoint.Kind.SLEEP:
        return f"It sleeps in the step {wait.name!r}{until}."
    if wait.kind == Checkpoint.Kind.MESSAGE:
        return f"It waits in the step {wait.name!r} for a message with the topic {wait.topic!r}{until}."
    if wait.kind == Checkpoint.Kind.CHILDREN:
        child_count = child_links.get_links(job.id, wait.name).filter(status=None).count()
        return f"It waits in the step {wait.name!r} for {child_count:,} of its children."
    if wait.kind == MISMATCH:
        return (
            f"Its history does not fit the code, so the step {wait.name!r} has not run: the stored steps "
            f"{wait.missing_steps[:10]} are gone or have another kind. Deploy code that has them, "
            "or call Job.resolve_mismatch()."
        )
    return "It is restarting with new arguments."


def _explain_pause(job: Job) -> str | None:
    pauses = database.get_queryset(Pause).filter(build_pause_filter(job.queue_name, job.tenant))
    if not (tenants := list(pauses.values_list("tenant", flat=True))):
        return None
    return f"The queue {job.queue_name!r} is paused{'' if None in tenants else ' for this tenant'}."


def _explain_missing_key(job: Job) -> str | None:
    return job.error if job.is_encrypted and (job.error or "").startswith(UNDECRYPTABLE_MESSAGE) else None


def _explain_delay(job: Job, now: datetime) -> str | None:
    if (due := to_utc(job.run_after)) <= now:
        return None
    due_text = _format_timestamp(due.timestamp())
    if job.status == JobStatus.RETRYING:
        return f"It will be retried at {due_text}."
    if not job.runs and (job.unique_key or "").startswith(limits.DEBOUNCE_PREFIX):
        return f"It is debounced until {due_text}."
    return f"It is scheduled for {due_text}."


def _explain_limit(job: Job, limit_key: str, definition: TaskDefinition, now: float) -> str | None:
    task_limits, quota_set = definition.limits, QuotaSet(now, lock=False, has_overrides=True)
    slot = keys.get_slot(limit_key)
    if slot and task_limits.stops_on_dead_letter and (letter_id := stopped_keys.find_stopping_letter(slot)):
        return f"Its concurrency key is stopped at dead letter {letter_id}, until that is replayed or purged."
    for bound in sorted(task_limits.bound, key=lambda bound: bound.option != "breaker"):
        is_ordered = task_limits.is_ordered and bound is task_limits.slot
        if slot and is_ordered and (next_job_id := limits.get_next_in_slot(slot)) not in (None, job.id):
            return (
                f"Its concurrency limit runs jobs one at a time and in order, and job {next_job_id} is ahead."
            )
        digest = keys.get_digest(bound, limit_key)
        if digest and not (quota := quota_set.load_quotas(bound, [digest])[digest]).remaining:
            return _explain_quota(bound, quota)
    if definition.batch and job.runner != ExecutorType.ISOLATED:
        size = keys.get_batch_size(definition, limit_key)
        task_partition = limits.TaskPartition(
            Partition(job.runner, job.queue_name, True), job.task_name, None
        )
        count, oldest = limits.get_key_backlogs(task_partition, None, [limit_key], size).get(
            limit_key, (size, now)
        )
        if count < size and (starts_at := oldest + definition.batch.wait) > now:
            return f"Its batch has {count:,} of {size:,} items, and starts by {_format_timestamp(starts_at)}."
    return None


def _explain_quota(bound: BoundLimit, quota: Quota) -> str:
    scope = " for its tenant" if bound.limit.key is TENANT else ""
    if isinstance(quota, ConcurrencyQuota):
        return f"Its concurrency limit of {quota.concurrency.limit:,}{scope} is in use."
    if isinstance(quota, RateQuota):
        rate, until = quota.rate, _format_timestamp(quota.available_at)
        return (
            f"Its rate limit of {rate.limit:,} per {rate.window_seconds:g} s{scope} is used up until {until}."
        )
    subject = f"The breaker {bound.name!r}{scope or ' for its key' * bound.is_keyed}"
    if quota.available_at < math.inf:
        return f"{subject} is open until {_format_timestamp(quota.available_at)}."
    return f"{subject} is half-open, and waits for its probe."


def _explain_throttle(job: Job) -> str | None:
    if job.stage != Stage.THROTTLED:
        return None
    return "It was throttled when its rate limit was reached, and has not been released yet."


def _explain_worker(job: Job) -> str:
    if job.runner == ExecutorType.REMOTE:
        return "It waits for a remote worker to lease it."
    if any(
        is_queue_served(job.queue_name, process.queues, process.exclude_queues)
        for process in leases.get_active_leases()
    ):
        return "It waits for a free worker."
    return f"No running worker serves the queue {job.queue_name!r}. Start one with `manage.py runworker`."


def _format_timestamp(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, timezone.get_current_timezone()):%Y-%m-%d %H:%M:%S %Z}"
