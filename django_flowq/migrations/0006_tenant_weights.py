from django.db import migrations, models


class Migration(migrations.Migration):
    """A new table, which 0.1.2 processes ignore."""

    dependencies = [
        ("django_flowq", "0005_celery_state"),
    ]

    operations = [
        migrations.CreateModel(
            name="TenantWeight",
            fields=[
                ("tenant", models.CharField(blank=True, max_length=255, primary_key=True, serialize=False)),
                ("weight", models.FloatField()),
            ],
            options={
                "db_table": "flowq_tenant_weight",
                "default_permissions": (),
                "constraints": [
                    models.CheckConstraint(
                        condition=models.Q(weight__gt=0), name="flowq_tenant_weight_positive"
                    )
                ],
            },
        ),
    ]
