import django.db.models.deletion
from django.db import migrations, models

import django_flowq.models.fields


class Migration(migrations.Migration):
    """New tables and nullable columns, which 0.1.2 processes ignore."""

    dependencies = [
        ("django_flowq", "0007_tenant_indexes"),
    ]

    operations = [
        migrations.AddField(
            model_name="checkpoint",
            name="created_at",
            field=django_flowq.models.fields.InstantField(blank=True, null=True),
        ),
        migrations.AddField(
            model_name="checkpoint",
            name="due_at",
            field=django_flowq.models.fields.InstantField(
                blank=True, help_text="The end of a sleep, or a wait's timeout.", null=True
            ),
        ),
        migrations.AddField(
            model_name="checkpoint",
            name="finished_at",
            field=django_flowq.models.fields.InstantField(blank=True, null=True),
        ),
        migrations.AddField(
            model_name="checkpoint",
            name="is_optional",
            field=models.BooleanField(blank=True, null=True),
        ),
        migrations.AddField(
            model_name="checkpoint",
            name="kind",
            field=models.TextField(
                blank=True,
                choices=[
                    ("checkpoint", "Checkpoint"),
                    ("sleep", "Sleep"),
                    ("message", "Message"),
                    ("children", "Children"),
                    ("patch", "Patch"),
                ],
                null=True,
            ),
        ),
        migrations.AddField(
            model_name="checkpoint",
            name="sequence",
            field=models.IntegerField(blank=True, help_text="The order of the job's steps.", null=True),
        ),
        migrations.AddField(
            model_name="checkpoint",
            name="status",
            field=models.TextField(
                blank=True,
                choices=[
                    ("waiting", "Waiting"),
                    ("completed", "Completed"),
                    ("timed_out", "Timed Out"),
                    ("failed", "Failed"),
                    ("replaying", "Replaying"),
                ],
                null=True,
            ),
        ),
        migrations.AddField(
            model_name="workerprocess",
            name="supports_durable",
            field=models.BooleanField(blank=True, null=True),
        ),
        migrations.AlterField(
            model_name="attempt",
            name="outcome",
            field=models.CharField(
                choices=[
                    ("completed", "Completed"),
                    ("failed", "Failed"),
                    ("timed_out", "Timed Out"),
                    ("cancelled", "Cancelled"),
                    ("snoozed", "Snoozed"),
                    ("suspended", "Suspended"),
                    ("interrupted", "Interrupted"),
                    ("lost", "Lost"),
                    ("handler_missing", "Handler Missing"),
                ],
                max_length=15,
            ),
        ),
        migrations.CreateModel(
            name="ResumeRequest",
            fields=[
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                ("created_at", django_flowq.models.fields.InstantField()),
                (
                    "job",
                    models.ForeignKey(
                        db_constraint=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="+",
                        to="django_flowq.job",
                    ),
                ),
            ],
            options={
                "db_table": "flowq_resume_request",
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Suspension",
            fields=[
                (
                    "job",
                    models.OneToOneField(
                        db_constraint=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        primary_key=True,
                        related_name="suspension",
                        serialize=False,
                        to="django_flowq.job",
                    ),
                ),
                ("created_at", django_flowq.models.fields.InstantField()),
                ("due_at", django_flowq.models.fields.InstantField(blank=True, null=True)),
                ("poll_at", django_flowq.models.fields.InstantField(blank=True, null=True)),
                ("waits", django_flowq.models.fields.JSONTextField(blank=True, default=list)),
            ],
            options={
                "db_table": "flowq_suspension",
                "default_permissions": (),
                "indexes": [
                    models.Index(
                        condition=models.Q(("due_at__isnull", False)),
                        fields=["due_at"],
                        name="flowq_suspension_due",
                    ),
                    models.Index(
                        condition=models.Q(("poll_at__isnull", False)),
                        fields=["poll_at"],
                        name="flowq_suspension_poll",
                    ),
                ],
            },
        ),
        migrations.CreateModel(
            name="ChildLink",
            fields=[
                (
                    "pk",
                    models.CompositePrimaryKey(
                        "job",
                        "step_name",
                        "item_index",
                        blank=True,
                        editable=False,
                        primary_key=True,
                        serialize=False,
                    ),
                ),
                ("step_name", models.CharField(max_length=255)),
                ("item_index", models.IntegerField()),
                (
                    "status",
                    models.CharField(
                        blank=True, help_text="The child's final status.", max_length=16, null=True
                    ),
                ),
                (
                    "child_job",
                    models.ForeignKey(
                        blank=True,
                        db_constraint=False,
                        db_index=False,
                        null=True,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="parent_links",
                        to="django_flowq.job",
                    ),
                ),
                (
                    "child_workflow",
                    models.ForeignKey(
                        blank=True,
                        db_constraint=False,
                        db_index=False,
                        null=True,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="parent_links",
                        to="django_flowq.workflow",
                    ),
                ),
                (
                    "job",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="child_links",
                        to="django_flowq.job",
                    ),
                ),
            ],
            options={
                "db_table": "flowq_child_link",
                "default_permissions": (),
                "indexes": [
                    models.Index(
                        condition=models.Q(("status", None)),
                        fields=["job", "step_name"],
                        name="flowq_child_link_open",
                    ),
                    models.Index(fields=["child_job"], name="flowq_child_link_job"),
                    models.Index(
                        condition=models.Q(("child_workflow__isnull", False)),
                        fields=["child_workflow"],
                        name="flowq_child_link_workflow",
                    ),
                ],
            },
        ),
        migrations.CreateModel(
            name="Message",
            fields=[
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                ("created_at", django_flowq.models.fields.InstantField()),
                ("topic", models.CharField(max_length=255)),
                ("idempotency_key", models.CharField(blank=True, max_length=255, null=True)),
                (
                    "step_name",
                    models.CharField(
                        blank=True, help_text="The step that took it.", max_length=255, null=True
                    ),
                ),
                ("value", django_flowq.models.fields.JSONTextField(blank=True, null=True)),
                ("value_types", models.TextField(blank=True, editable=False, null=True)),
                (
                    "job",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="messages",
                        to="django_flowq.job",
                    ),
                ),
            ],
            options={
                "db_table": "flowq_message",
                "default_permissions": (),
                "indexes": [
                    models.Index(fields=["job", "step_name", "topic", "id"], name="flowq_message_inbox")
                ],
                "constraints": [
                    models.UniqueConstraint(
                        condition=models.Q(("idempotency_key__isnull", False)),
                        fields=("job", "idempotency_key"),
                        name="flowq_message_idempotent",
                    )
                ],
            },
        ),
    ]
