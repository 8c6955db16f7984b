"""Schedules. The `schedules` package saves and dispatches them."""

from collections.abc import Mapping
from datetime import datetime
from typing import TYPE_CHECKING, Any

from asgiref.sync import sync_to_async
from django.db import models
from django.db.models import Q
from django.db.models.functions import Now

from django_flowq.models.base import PartialSaveModel, alters_data
from django_flowq.models.encrypted_fields import EncryptableJSONField, EncryptableTextField
from django_flowq.models.fields import InstantField, JSONTextField
from django_flowq.models.ids import new_id
from django_flowq.options import Backoff
from django_flowq.tasks import redaction
lazy from django_flowq.jobs.redaction import load_redactor
lazy from django_flowq.schedules.actions import (
    delete_schedule,
    pause_schedule,
    resume_schedule,
    run_schedule_now,
)
lazy from django_flowq.schedules.recurrence import describe_schedule, get_next_runs

if TYPE_CHECKING:
    from django_flowq.models.job import Job


class CatchUp(models.TextChoices):
    """The policy for occurrences that were missed while no worker ran."""

    ONE = "one", "One run for them all"
    NONE = "none", "No run"
    ALL = "all", "A run for each"


IS_ACTIVE = Q(paused=False, retry_at=None)


class Schedule(PartialSaveModel):
    """A rule that enqueues a task periodically. Create or update one with `task.schedule()`."""

    CatchUp = CatchUp

    id = models.UUIDField(primary_key=True, default=new_id, editable=False)
    name = models.CharField(max_length=255)
    tenant = models.CharField(max_length=255, blank=True, default="")
    task_name = models.CharField(max_length=255)
    payload = EncryptableJSONField(default=dict, blank=True)
    # The type descriptor of `payload`. See values.descriptors.
    payload_types = EncryptableTextField(null=True, blank=True, editable=False)
    options = EncryptableJSONField(
        default=dict, blank=True, help_text="Job options that override the task's own."
    )
    # As on Job: the task's module and its sensitive arguments.
    traits = JSONTextField(null=True, blank=True)
    cron = models.CharField(max_length=255, blank=True, default="")
    every = models.FloatField(null=True, blank=True, help_text="Seconds between runs.")
    timezone = models.CharField(max_length=255)
    catch_up = models.CharField(max_length=4, choices=CatchUp, default=CatchUp.ONE.value)
    skip_if_running = models.BooleanField(default=False)
    jitter = models.FloatField(default=0, help_text="Each job is delayed by up to this many seconds.")
    paused = models.BooleanField(default=False)
    created_at = InstantField(db_default=Now())
    next_run_at = InstantField()
    last_enqueued_at = InstantField(null=True, blank=True)
    # Set if dispatch failed. The schedule keeps its occurrence, and is retried without blocking others.
    retry_at = InstantField(null=True, blank=True)
    error = EncryptableTextField(blank=True, default="", help_text="The last dispatch error.")
    is_declared = models.BooleanField(default=False, help_text="Code declares it, so only code changes it.")
    # Only on a schedule declared in code. See schedules.declared.
    declaration = JSONTextField(null=True, blank=True)
    contested_at = InstantField(null=True, blank=True)

    class Meta:
        db_table = "flowq_schedule"
        indexes = [
            models.Index(fields=["next_run_at"], name="flowq_schedule_due", condition=IS_ACTIVE),
            models.Index(
                fields=["retry_at"], name="flowq_schedule_stalled", condition=Q(retry_at__isnull=False)
            ),
            models.Index(fields=["name"], name="flowq_schedule_declared", condition=Q(is_declared=True)),
        ]
        constraints = [
            models.UniqueConstraint(fields=["tenant", "name"], name="flowq_schedule_name"),
            models.CheckConstraint(
                name="flowq_schedule_has_one_rule",
                condition=Q(cron="", every__isnull=False, every__gt=0) | (~Q(cron="") & Q(every=None)),
            ),
            models.CheckConstraint(name="flowq_schedule_state", condition=Q(paused=False) | Q(retry_at=None)),
        ]

    def __str__(self) -> str:
        return self.name

    @property
    def is_encrypted(self) -> bool:
        """Whether the data of the schedule and its jobs is stored encrypted."""
        return bool((self.traits or {}).get("encrypted"))

    @property
    def job_options(self) -> dict[str, Any]:
        """`options` in the form that `using()` accepts."""
        stored = dict(self.options)
        if "backoff" in stored:
            stored["backoff"] = Backoff.from_stored(
                stored["backoff"], (self.traits or {}).get("backoff_delays")
            )
        return stored

    @property
    def sensitive(self) -> frozenset[str]:
        """The names of the arguments that were marked sensitive when it was saved, or are now."""
        return redaction.get_sensitive_names(self.task_name, (self.traits or {}).get("sensitive"))

    @property
    def visible_payload(self) -> Mapping[str, Any]:
        """The payload with its sensitive arguments hidden."""
        return load_redactor(self).redact_payload(self.payload, self.sensitive)

    @property
    def description(self) -> str:
        """The rule in words, such as "At 02:00 every day (Europe/Berlin)"."""
        return describe_schedule(self)

    def next_runs(self, count: int = 5) -> list[datetime]:
        """Return the next `count` occurrences, starting with `next_run_at`. A paused schedule has none."""
        return get_next_runs(self, count)

    @alters_data
    def pause(self) -> None:
        """Enqueue nothing until `resume()`. Jobs already enqueued still run."""
        pause_schedule(self)

    async def apause(self) -> None:
        """See `pause`."""
        await sync_to_async(self.pause)()

    @alters_data
    def resume(self) -> None:
        """Resume from the next occurrence. Occurrences missed during the pause are skipped."""
        resume_schedule(self)

    async def aresume(self) -> None:
        """See `resume`."""
        await sync_to_async(self.resume)()

    @alters_data
    def run_now(self) -> Job:
        """Enqueue one extra job, even while paused. `next_run_at` is unchanged."""
        return run_schedule_now(self)

    async def arun_now(self) -> Job:
        """See `run_now`."""
        return await sync_to_async(self.run_now)()

    def delete(self, using: Any = None, keep_parents: bool = False) -> tuple[int, dict[str, int]]:
        """Delete the schedule and keep its jobs. Raises InvalidState while code declares it."""
        return delete_schedule(self)
