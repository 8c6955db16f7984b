"""Syncs stored schedules with those declared in code, while several deploys may run. A maintenance task.

A row stores the versions of its declaration in order of first appearance. A later version replaces an earlier
one immediately. A worker with an earlier version, or with none, is either left from the previous deploy or
part of a rollback, and cannot tell which, so it only sets `contested_at`. Any worker that has the stored
version clears that. If none does within CONTEST_TIMEOUT, the contesting version is applied.
"""

import hashlib
import logging
import time
from datetime import datetime, timedelta
from typing import Any

from django_flowq import json_codec
from django_flowq.db import clock, database
from django_flowq.exceptions import InvalidOption
from django_flowq.jobs import leases
from django_flowq.jobs.deferrals import Deferrals
from django_flowq.models import Schedule
from django_flowq.schedules import actions, save
from django_flowq.tasks import extensions, registry
from django_flowq.tasks.task import Task
from django_flowq.validators import to_utc

logger = logging.getLogger("django_flowq")

# Workers sync every minute, so each has two chances to clear `contested_at`.
CONTEST_TIMEOUT = timedelta(seconds=150)
UNDECLARED_MESSAGE = "The code no longer declares this schedule. It is kept because it is paused."
_MAX_VERSIONS = 20

_loaded_at = time.monotonic()
_has_synced = False
_logged_messages: set[str] = set()


def get_declaring_tasks() -> list[Task[Any, Any]]:
    return [task for task in list(registry.tasks.values()) if task.definition.schedule]


def build_declared_schedule(task: Task[Any, Any]) -> Schedule:
    """Build the schedule that `task` declares, named after it. Raises InvalidOption."""
    return save.build_schedule(task.name, task, tenant="", **(task.definition.schedule or {}))


def sync_schedules(*, override_if_only_worker: bool = True) -> bool:
    """Update the stored schedules to match this process's declarations, writing only where they differ.

    With `override_if_only_worker`, a worker that starts while no other is alive skips CONTEST_TIMEOUT. A
    short-lived worker must pass False, because it cannot see short-lived workers on other hosts. Return False
    if a schedule was skipped because another transaction has locked it.
    """
    global _has_synced
    extensions.load_extensions()
    stored = {row.name: row for row in database.get_queryset(Schedule).filter(is_declared=True)}
    for row in stored.values():
        # Import the task's module, which only some processes may import on their own.
        registry.find_task(row.task_name, row.traits)
    declared: dict[str, Schedule] = {}
    for task in get_declaring_tasks():
        try:
            declared[task.name] = build_declared_schedule(task)
        except InvalidOption as error:
            # An invalid declaration must not delete the stored schedule.
            stored.pop(task.name, None)
            _log_once(f"The schedule of {task.name} is invalid, so it is left as it was. {error}")
    is_only_worker = bool(stored) and override_if_only_worker and not _has_synced and _is_only_worker()

    def sync_batch(names: list[str]) -> None:
        for name in names:
            if name not in stored:
                _create_schedule(declared[name])
            elif _needs_sync(stored[name], declared.get(name)):
                _reconcile_schedule(stored[name], declared.get(name), is_only_worker)

    locked_names = Deferrals[str]().apply(sync_batch, sorted(declared.keys() | stored.keys()))
    _has_synced |= not locked_names
    return not locked_names


def _create_schedule(declared: Schedule) -> None:
    if existing := database.get_queryset(Schedule).filter(tenant="", name=declared.name).first():
        if not existing.is_declared:
            _log_once(
                f"{declared.name} declares a schedule, but one made at run time has its name. Delete that."
            )
        return
    version = _compute_version(declared)
    declared.is_declared, declared.declaration = True, {"current": version, "versions": [version]}
    save.insert_schedule(declared)


def _needs_sync(row: Schedule, declared: Schedule | None) -> bool:
    if declared is None:
        return not (row.paused and row.error == UNDECLARED_MESSAGE)
    # The version omits the descriptor, so that 0.1.2 workers compute the same one.
    is_changed = (
        _compute_version(row) != _compute_version(declared) or row.payload_types != declared.payload_types
    )
    return row.contested_at is not None or row.error == UNDECLARED_MESSAGE or is_changed


def _reconcile_schedule(unlocked_row: Schedule, declared: Schedule | None, is_only_worker: bool) -> None:
    with database.atomic():
        queryset = database.get_queryset(Schedule).filter(id=unlocked_row.id)
        if (row := queryset.select_for_update().first()) is None:
            return
        now = clock.now()
        may_override = (is_only_worker and _get_change_time(row) < _get_process_start_time(now)) or (
            row.contested_at is not None and now - to_utc(row.contested_at) >= CONTEST_TIMEOUT
        )
        if declared and (may_override or _is_current_or_later(row, _compute_version(declared))):
            _apply_declaration(row, declared, now)
        elif may_override and row.paused:
            # Keep the row, so that it is still paused if the declaration returns.
            queryset.update(contested_at=None, error=UNDECLARED_MESSAGE)
        elif may_override:
            actions.delete_schedule(row)
        elif row.contested_at is None:
            queryset.update(contested_at=now)


def _is_current_or_later(row: Schedule, version: str) -> bool:
    versions, current = row.declaration["versions"], row.declaration["current"]
    return version not in versions[: versions.index(current)]


def _apply_declaration(row: Schedule, declared: Schedule, now: datetime) -> None:
    version, versions = _compute_version(declared), row.declaration["versions"]
    if version != row.declaration["current"]:
        versions = versions if version in versions else [*versions, version][-_MAX_VERSIONS:]
        row.declaration = {"current": version, "versions": versions, "changed_at": now.isoformat()}
    row.contested_at = None
    save.update_schedule(row, declared)


def _compute_version(schedule: Schedule) -> str:
    rule = [getattr(schedule, field) for field in save.RULE_FIELDS]
    normalized = [float(value) if type(value) is int else value for value in rule]
    return hashlib.sha256(json_codec.encode(normalized).encode()).hexdigest()[:16]


def _get_change_time(row: Schedule) -> datetime:
    text = row.declaration.get("changed_at")
    return datetime.fromisoformat(text) if text else to_utc(row.created_at)


def _get_process_start_time(now: datetime) -> datetime:
    return now - timedelta(seconds=time.monotonic() - _loaded_at)


def _is_only_worker() -> bool:
    """Return whether no older worker process is alive.

    Newer ones belong to this worker or sync themselves.
    """
    started_at = _get_process_start_time(clock.now())
    return all(to_utc(process.started_at) >= started_at for process in leases.get_active_leases())


def _log_once(message: str) -> None:
    if message not in _logged_messages:
        _logged_messages.add(message)
        logger.error("%s", message)
