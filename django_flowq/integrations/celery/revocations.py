"""Revokes Celery's messages for `control`, and loads the revocations into Celery's state for `execute`.

A waiting job is cancelled. The stored revocation covers a message that is prefetched or not published yet.
"""

import time
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import batched
from typing import Any
from uuid import UUID

from celery import states
from celery.utils.functional import maybe_list
from celery.worker import state as worker_state
from django.db.models import Q, QuerySet, TextField
from django.db.models.fields.json import KT
from django.db.models.functions import Cast

from django_flowq.db import database, querysets
from django_flowq.integrations.celery import get_app, messages
from django_flowq.jobs import cancel, outcome_hooks, terminate
from django_flowq.models import Job
from django_flowq.models.celery import CeleryRevocation
from django_flowq.models.job import JobStatus, Stage
lazy from django_flowq.integrations.celery.worker import is_worker_process

_REASON = "Revoked through Celery."
_REFRESH_INTERVAL_SECONDS = 0.05
# A revocation whose transaction commits late has a lower id than those already read.
_RELOAD_INTERVAL_SECONDS = 5.0
_BATCH_SIZE = 5_000
_UNSTARTED_STATES = (states.PENDING, states.RECEIVED, states.RETRY, states.REJECTED)


@dataclass
class _Cursor:
    last_id: int = 0
    refresh_at: float = 0.0
    reload_at: float = 0.0


_cursor = _Cursor()


def get_unfinished_jobs() -> QuerySet[Job]:
    """Written as alternatives that each match a partial index, so that finished jobs are not read."""
    condition = Q(status=JobStatus.RUNNING)
    for stage in Stage:
        condition |= Q(stage=stage)
    return database.get_queryset(Job).filter(condition)


def find_jobs(task_ids: Collection[str]) -> dict[UUID, str]:
    """Return the task id of each unfinished job that has one of `task_ids`, by job id."""
    jobs = get_unfinished_jobs().filter(traits__has_key=outcome_hooks.TRAIT)
    jobs = jobs.annotate(task_id=Cast(KT("payload__id"), TextField()))
    found: dict[UUID, str] = {}
    for batch in batched(task_ids, _BATCH_SIZE, strict=False):
        found.update(jobs.filter(task_id__in=batch).values_list("id", "task_id"))
    return found


def revoke_tasks(task_ids: Collection[str], should_terminate: bool) -> list[str]:
    """Revoke `task_ids`, and return those whose running jobs were asked to stop."""
    backend, jobs = get_app().backend, find_jobs(task_ids)
    with database.atomic():
        _store_revocations([(None, task_id) for task_id in task_ids])
        for job_id in terminate.terminate_waiting_jobs(list(jobs), _REASON):
            del jobs[job_id]
        if should_terminate:
            cancel.cancel_jobs_by_id(list(jobs), _REASON)
        if get_app().conf.result_backend:
            for task_id in sorted(set(task_ids).difference(jobs.values())):
                if backend.get_state(task_id) in _UNSTARTED_STATES:
                    backend.mark_as_revoked(task_id, "revoked")
    return list(jobs.values()) if should_terminate else []


def revoke_stamps(headers: Mapping[str, Any], should_terminate: bool) -> bool:
    """Revoke the messages with any of these stamps. Return whether a running job was asked to stop."""
    stamps = [(header, value) for header, values in headers.items() for value in maybe_list(values) or ()]
    _store_revocations(stamps)
    if not should_terminate:
        return False
    job_ids = []
    running = database.get_queryset(Job).filter(status=JobStatus.RUNNING, traits__has_key=outcome_hooks.TRAIT)
    for job_id, payload in running.values_list("id", "payload"):
        job_stamps = messages.load_message(get_app(), payload).headers.get("stamps") or {}
        if any(value in (maybe_list(job_stamps.get(header)) or ()) for header, value in stamps):
            job_ids.append(job_id)
    return bool(cancel.cancel_jobs(running.filter(querysets.InArray("id", job_ids)), _REASON))


def list_revoked_ids() -> list[str]:
    return list(_get_unexpired().filter(header=None).values_list("value", flat=True))


def refresh_revocations(is_urgent: bool) -> None:
    """Copy the stored revocations to where `Request.revoked` reads them. A busy worker rarely queries."""
    now, is_throttled = time.monotonic(), is_worker_process()
    if is_throttled and not is_urgent and now < _cursor.refresh_at:
        return
    if now >= _cursor.reload_at or not is_throttled:
        _cursor.last_id, _cursor.reload_at = 0, now + _RELOAD_INTERVAL_SECONDS
    is_reload = not _cursor.last_id
    rows = list(_get_unexpired().filter(id__gt=_cursor.last_id).values_list("id", "header", "value"))
    stamps: defaultdict[str, list[Any]] = defaultdict(list)
    for row_id, header, value in rows:
        _cursor.last_id = max(_cursor.last_id, row_id)
        if header is not None:
            stamps[header].append(value)
        elif value not in worker_state.revoked:
            worker_state.revoked.add(value)
    for header in {*stamps, *worker_state.revoked_stamps}:
        earlier_values = [] if is_reload else worker_state.revoked_stamps.get(header, [])
        worker_state.revoked_stamps[header] = earlier_values + stamps[header]
    _cursor.refresh_at = time.monotonic() + _REFRESH_INTERVAL_SECONDS


def delete_expired_revocations() -> None:
    database.get_queryset(CeleryRevocation).filter(expires_at__lt=time.time()).delete()


def _get_unexpired() -> QuerySet[CeleryRevocation]:
    return database.get_queryset(CeleryRevocation).filter(expires_at__gte=time.time())


def _store_revocations(pairs: Collection[tuple[str | None, Any]]) -> None:
    expires_at = time.time() + worker_state.REVOKE_EXPIRES
    database.get_queryset(CeleryRevocation).bulk_create(
        CeleryRevocation(header=header, value=value, expires_at=expires_at) for header, value in pairs
    )
