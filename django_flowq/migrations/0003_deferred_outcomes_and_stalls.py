from django.db import migrations, models

import django_flowq.models.fields


class Migration(migrations.Migration):
    """A new table and a nullable column, which 0.1.2 processes ignore."""

    dependencies = [
        ("django_flowq", "0002_type_descriptors"),
    ]

    operations = [
        migrations.AddField(
            model_name="workerprocess",
            name="stall",
            field=models.SmallIntegerField(
                blank=True,
                choices=[
                    (1, "open a database connection for a handler"),
                    (2, "claim jobs"),
                    (3, "record outcomes"),
                ],
                null=True,
            ),
        ),
        migrations.CreateModel(
            name="DeferredOutcome",
            fields=[
                ("job_id", models.UUIDField(primary_key=True, serialize=False)),
                ("root_id", models.UUIDField()),
                ("created_at", django_flowq.models.fields.InstantField()),
            ],
            options={
                "db_table": "flowq_deferred_outcome",
                "default_permissions": (),
                "indexes": [
                    models.Index(fields=["root_id"], name="flowq_deferred_outcome_root"),
                    models.Index(fields=["created_at"], name="flowq_deferred_outcome_due"),
                ],
            },
        ),
    ]
