"""The state of pauses, timers, breakers, rate limits, overrides and queue depth, maintained by `limits`."""

from django.db import models
from django.db.models import Q

from django_flowq.models.fields import InstantField, JSONTextField


class Pause(models.Model):
    """Pauses a queue while the row exists: for `tenant`, or for all tenants if that is NULL."""

    id = models.BigAutoField(primary_key=True)
    queue_name = models.CharField(max_length=255)
    tenant = models.CharField(max_length=255, null=True, blank=True)
    created_at = InstantField()

    class Meta:
        db_table = "flowq_pause"
        default_permissions = ()
        permissions = [("pause_queue", "Can pause and resume queues")]
        constraints = [
            models.UniqueConstraint(fields=["queue_name", "tenant"], name="flowq_pause_tenant"),
            models.UniqueConstraint(
                fields=["queue_name"], name="flowq_pause_everyone", condition=Q(tenant=None)
            ),
        ]

    def __str__(self) -> str:
        return self.queue_name if self.tenant is None else f"{self.queue_name} for {self.tenant}"


class Timer(models.Model):
    """A time at which held jobs must be rechecked.

    Rows are never updated, so nothing waits for their locks.
    """

    class Purpose(models.TextChoices):
        WAKE = "wake", "Wake a partition's workers"
        RELEASE = "release", "Release a limit key's throttled jobs"
        SORT = "sort", "Move a tenant's jobs to or from the paused stage"

    id = models.BigAutoField(primary_key=True)
    at = InstantField()
    purpose = models.CharField(max_length=7, choices=Purpose)
    queue_name = models.CharField(max_length=255)
    runner = models.SmallIntegerField(default=0)
    task_name = models.CharField(max_length=255, default="", blank=True)
    gate = models.TextField(default="", blank=True)
    tenant = models.CharField(max_length=255, default="", blank=True)

    class Meta:
        db_table = "flowq_alarm"
        default_permissions = ()
        indexes = [
            models.Index(fields=["at"], name="flowq_alarm_due"),
            models.Index(fields=["purpose", "queue_name", "at"], name="flowq_alarm_subject"),
        ]
        constraints = [
            models.CheckConstraint(
                name="flowq_alarm_purpose", condition=Q(purpose__in=["wake", "release", "sort"])
            )
        ]

    def __str__(self) -> str:
        return f"{self.purpose} {self.queue_name}"


class BreakerState(models.Model):
    """The state of a breaker that has recorded a failure. It is closed while `opened_at` is NULL."""

    name = models.CharField(max_length=255, primary_key=True)
    failures = models.IntegerField(default=0, help_text="Consecutive failures.")
    opened_at = InstantField(null=True, blank=True)
    retry_at = InstantField(null=True, blank=True, help_text="When it turns half-open.")
    probes = JSONTextField(default=list, blank=True, help_text="Jobs admitted while half-open.")

    class Meta:
        db_table = "flowq_circuit"
        default_permissions = ()
        constraints = [
            models.CheckConstraint(
                name="flowq_circuit_state",
                condition=Q(opened_at=None, retry_at=None)
                | Q(opened_at__isnull=False, retry_at__isnull=False),
            )
        ]

    def __str__(self) -> str:
        return self.name


class RateWindow(models.Model):
    """The recent job starts under one key of a rate limit. Times are Unix timestamps."""

    bucket = models.CharField(max_length=20, primary_key=True)
    starts = models.TextField(help_text="JSON: [latest timestamp, count] for each interval of the window.")
    expires = models.FloatField()

    class Meta:
        db_table = "flowq_rate_window"
        default_permissions = ()
        indexes = [models.Index(fields=["expires"], name="flowq_rate_window_expiry")]

    def __str__(self) -> str:
        return self.bucket


class DepthChange(models.Model):
    """A change in the depth of a queue that has a capacity. A queue's rows sum to its waiting job count.

    Each change is a new row, because a single counter would stay locked until a producer commits.
    """

    id = models.BigAutoField(primary_key=True)
    queue_name = models.CharField(max_length=255)
    change = models.BigIntegerField()
    # Set by a recount of the jobs: the Unix time at which the next recount is due.
    recount_at = models.FloatField(default=0)
    recount_if_full_at = models.FloatField(default=0)

    class Meta:
        db_table = "flowq_depth_change"
        default_permissions = ()
        indexes = [models.Index(fields=["queue_name"], name="flowq_depth_change_queue")]

    def __str__(self) -> str:
        return f"{self.queue_name} {self.change:+}"


class LimitOverride(models.Model):
    """Numbers that replace those that the code declares for a named limit, for one key or for all."""

    id = models.BigAutoField(primary_key=True)
    kind = models.CharField(max_length=11, help_text="The task option that declares the limit.")
    name = models.CharField(max_length=255)
    key = models.CharField(max_length=255, null=True, blank=True, help_text="NULL for all keys.")
    # The digest of `key` in `Job.gate`. Empty for all keys.
    digest = models.CharField(max_length=20, blank=True)
    # Equal to `key` if the limit's key is the job's tenant.
    tenant = models.CharField(max_length=255, default="", blank=True)
    numbers = JSONTextField()

    class Meta:
        db_table = "flowq_limit_override"
        default_permissions = ("change", "view")
        constraints = [
            models.UniqueConstraint(fields=["name", "digest", "kind"], name="flowq_limit_override_key")
        ]

    def __str__(self) -> str:
        return f"{self.kind} {self.name}" + ("" if self.key is None else f" for {self.key}")


class StoppedKey(models.Model):
    """Stops the ordered concurrency key `slot` while `dead_letter` exists and has not been replayed."""

    dead_letter = models.OneToOneField(
        "DeadLetter", models.DO_NOTHING, primary_key=True, related_name="+", db_constraint=False
    )
    slot = models.TextField()

    class Meta:
        db_table = "flowq_stopped_key"
        default_permissions = ()
        indexes = [models.Index(fields=["slot"], name="flowq_stopped_key_slot")]

    def __str__(self) -> str:
        return self.slot
