"""Publishes the due rows of django-celery-beat, in the supervisor's maintenance rounds.

That package decides when a row is due. The row is locked while its message is stored and its last run is
updated, so an occurrence is published once however many workers run.
"""

import logging
import time
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from django.apps import apps
from django.db import InterfaceError, OperationalError, router, transaction
from django.utils.module_loading import import_string

from django_flowq.db import database
from django_flowq.integrations.celery import get_app
lazy from django_flowq.integrations.celery.beat import get_entries, publish_scheduled_task

logger = logging.getLogger("django_flowq")

APP_NAME = "django_celery_beat"
# Bounds the delay of an edit that bypasses the package's change marker, such as `QuerySet.update`.
_MAX_SCAN_INTERVAL_SECONDS = 60.0


@dataclass
class _ScanState:
    changed_at: datetime | None = None
    scan_at: float = 0.0


_state = _ScanState()


def is_disabled(name: str) -> bool:
    """Whether the row that the package copied from the `beat_schedule` entry `name` has been disabled."""
    return apps.is_installed(APP_NAME) and _get_rows().filter(name=name, enabled=False).exists()


def publish_due_rows() -> bool:
    """Return whether a message was published. Between edits and due times it costs one query."""
    if not apps.is_installed(APP_NAME):
        return False
    changed_at = apps.get_model(APP_NAME, "PeriodicTasks").last_change()
    if changed_at == _state.changed_at and time.monotonic() < _state.scan_at:
        return False
    scan_at, has_published = time.monotonic() + _MAX_SCAN_INTERVAL_SECONDS, False
    # A row that is named after an entry of `beat_schedule` is the package's copy of that entry.
    rows = _get_rows().filter(enabled=True).exclude(name__in=get_entries())
    for row in rows.select_related("interval", "crontab", "solar", "clocked"):
        try:
            is_due, seconds_until_due = _build_entry(row).is_due()
            if is_due:
                has_published |= _publish_row(rows.filter(pk=row.pk))
            scan_at = min(scan_at, time.monotonic() + (0 if is_due else seconds_until_due))
        except OperationalError, InterfaceError:
            raise
        except Exception:
            logger.exception("The periodic task %r cannot be published.", row.name)
    _state.changed_at, _state.scan_at = changed_at, scan_at
    return has_published


def _publish_row(rows: Any) -> bool:
    with database.atomic(), transaction.atomic(using=rows.db):
        if (row := rows.select_for_update(skip_locked=True).first()) is None:
            return False
        # Another worker may have published it since the scan.
        if not (entry := _build_entry(row)).is_due().is_due:
            return False
        publish_scheduled_task(entry.task, entry.args, entry.kwargs, entry.options)
        row = next(entry).model
        rows.update(last_run_at=row.last_run_at, total_run_count=row.total_run_count)
    return True


def _get_rows() -> Any:
    model = apps.get_model(APP_NAME, "PeriodicTask")
    return model._default_manager.using(router.db_for_write(model))


def _build_entry(row: Any) -> Any:
    return import_string(f"{APP_NAME}.schedulers.ModelEntry")(row, app=get_app())
