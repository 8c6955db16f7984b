from django.db import migrations, models

from django_flowq.db.migration_operations import AddIndexOnline


class Migration(migrations.Migration):
    """Two partial indexes, built while workers run. It can be repeated after an interruption."""

    atomic = False

    dependencies = [
        ("django_flowq", "0006_tenant_weights"),
    ]

    operations = [
        AddIndexOnline(
            model_name="job",
            index=models.Index(
                fields=["runner", "queue_name", "priority", "tenant", "run_after", "id"],
                condition=models.Q(stage=1) & ~models.Q(tenant=""),
                name="flowq_job_tenant_ready",
            ),
        ),
        AddIndexOnline(
            model_name="job",
            index=models.Index(
                models.F("runner"),
                models.F("queue_name"),
                models.F("tenant"),
                models.F("task_name"),
                models.F("gate"),
                models.Func(models.F("priority"), template="-%(expressions)s"),
                models.F("run_after"),
                models.F("id"),
                condition=models.Q(stage=3) & ~models.Q(tenant=""),
                name="flowq_job_tenant_limited",
            ),
        ),
    ]
