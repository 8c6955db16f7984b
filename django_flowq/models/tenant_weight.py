"""The weights of tenants. `jobs.fairness` writes them, and claims read them."""

from django.db import models

DEFAULT_WEIGHT = 1.0


class TenantWeight(models.Model):
    """A tenant's relative share of slot time. A tenant without a row has DEFAULT_WEIGHT."""

    tenant = models.CharField(max_length=255, primary_key=True, blank=True)
    weight = models.FloatField()

    class Meta:
        db_table = "flowq_tenant_weight"
        default_permissions = ()
        constraints = [
            models.CheckConstraint(name="flowq_tenant_weight_positive", condition=models.Q(weight__gt=0))
        ]

    def __str__(self) -> str:
        return f"{self.tenant}: {self.weight:g}"
