"""Tombstones of erased tenants, which `events.counters` writes and reads and `jobs.retention` deletes."""

from django.db import models

from django_flowq.models.fields import InstantField


class ErasedTenant(models.Model):
    """Until it expires, it keeps counts that a worker had buffered from recreating the tenant's counters."""

    digest = models.CharField(max_length=20, primary_key=True, help_text="The digest of the tenant's name.")
    expires_at = InstantField()

    class Meta:
        db_table = "flowq_erased_tenant"
        default_permissions = ()

    def __str__(self) -> str:
        return self.digest
