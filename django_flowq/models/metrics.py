"""Counters that `events.counters` maintains, so that charts and metrics never count the job table."""

from django.db import models

from django_flowq.models.fields import InstantField
from django_flowq.models.limits import Pause


class MinuteCounter(models.Model):
    """The outcomes of one queue in one minute."""

    pk = models.CompositePrimaryKey("minute", "queue_name")
    minute = InstantField()
    queue_name = models.CharField(max_length=255)
    completed = models.BigIntegerField(db_default=0)
    retrying = models.BigIntegerField(db_default=0)
    failed = models.BigIntegerField(db_default=0)
    cancelled = models.BigIntegerField(db_default=0)
    timed_runs = models.BigIntegerField(db_default=0)
    wait_seconds = models.FloatField(db_default=0)
    run_seconds = models.FloatField(db_default=0)

    class Meta:
        db_table = "flowq_tally"
        default_permissions = ()

    def __str__(self) -> str:
        return f"{self.queue_name} at {self.minute}"


class LifetimeCounter(models.Model):
    """A monotonic counter. Retention never deletes it."""

    ALL_TENANTS = " all"
    """The `tenant` of the sums over all tenants. A real tenant cannot begin with a space."""

    pk = models.CompositePrimaryKey("tenant", "queue_name", "metric")
    tenant = models.CharField(max_length=255)
    queue_name = models.CharField(max_length=255)
    metric = models.CharField(max_length=40)
    value = models.FloatField(db_default=0)

    class Meta:
        db_table = "flowq_total"
        default_permissions = ()

    def __str__(self) -> str:
        return f"{self.metric} of {self.queue_name}"


class Overview(Pause):
    """A proxy model that puts the overview page in the admin's menu, which lists only models."""

    class Meta:
        proxy = True
        verbose_name_plural = "overview"
        default_permissions = ()
