from typing import Any

import django.db.models.deletion
import django.db.models.functions.datetime
from django.db import migrations, models

import django_flowq.models.fields
import django_flowq.models.ids


def tune_postgresql(apps: Any, schema_editor: Any) -> None:
    if schema_editor.connection.vendor != "postgresql":
        return
    # Every job leaves two dead rows. At the default of a fifth of the table, a long history would
    # let millions of them pile up in front of each claim.
    schema_editor.execute("ALTER TABLE flowq_job SET (autovacuum_vacuum_scale_factor = 0.05)")
    with schema_editor.connection.cursor() as cursor:
        cursor.execute(
            "SELECT 1 FROM pg_settings WHERE name = 'default_toast_compression' AND 'lz4' = ANY(enumvals)"
        )
        has_lz4 = cursor.fetchone()
    # The default compression takes longer than everything else that a large payload needs.
    for column in ("payload", "result") if has_lz4 else ():
        schema_editor.execute(f"ALTER TABLE flowq_job ALTER COLUMN {column} SET COMPRESSION lz4")


class Migration(migrations.Migration):
    initial = True

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="Job",
            fields=[
                (
                    "id",
                    models.UUIDField(
                        default=django_flowq.models.ids.new_id,
                        editable=False,
                        primary_key=True,
                        serialize=False,
                    ),
                ),
                (
                    "created_at",
                    django_flowq.models.fields.InstantField(
                        db_default=django.db.models.functions.datetime.Now()
                    ),
                ),
                (
                    "run_after",
                    django_flowq.models.fields.InstantField(
                        db_default=django.db.models.functions.datetime.Now()
                    ),
                ),
                ("started_at", django_flowq.models.fields.InstantField(blank=True, null=True)),
                ("finished_at", django_flowq.models.fields.InstantField(blank=True, null=True)),
                ("holder", models.BigIntegerField(blank=True, null=True)),
                ("timeout", models.FloatField(blank=True, null=True)),
                ("priority", models.IntegerField(db_default=0)),
                ("max_attempts", models.IntegerField(db_default=10)),
                (
                    "runs",
                    models.IntegerField(db_default=0, help_text="Runs that have ended, however they did."),
                ),
                ("failures", models.IntegerField(db_default=0, help_text="Attempts used up.")),
                ("losses", models.SmallIntegerField(db_default=0, help_text="Runs whose worker died.")),
                (
                    "stage",
                    models.SmallIntegerField(
                        blank=True,
                        choices=[(1, "Ready"), (2, "Scheduled"), (3, "Gated"), (4, "Paused"), (5, "Resting")],
                        default=1,
                        null=True,
                    ),
                ),
                (
                    "runner",
                    models.SmallIntegerField(
                        choices=[(1, "Thread"), (2, "Loop"), (3, "Alone"), (4, "Remote")], db_default=1
                    ),
                ),
                ("watched", models.BooleanField(db_default=False)),
                (
                    "status",
                    models.TextField(
                        choices=[
                            ("pending", "Pending"),
                            ("running", "Running"),
                            ("retrying", "Retrying"),
                            ("completed", "Completed"),
                            ("failed", "Failed"),
                            ("cancelled", "Cancelled"),
                        ],
                        db_default="pending",
                    ),
                ),
                ("queue_name", models.CharField(default="default", max_length=255)),
                ("task_name", models.CharField(max_length=255)),
                ("tenant", models.CharField(blank=True, db_default="", max_length=255)),
                ("payload", django_flowq.models.fields.JSONTextField(blank=True, default=dict)),
                ("result", django_flowq.models.fields.JSONTextField(blank=True, null=True)),
                ("error", models.TextField(blank=True, null=True)),
                ("progress", django_flowq.models.fields.JSONTextField(blank=True, null=True)),
                ("metadata", django_flowq.models.fields.JSONTextField(blank=True, null=True)),
                ("traits", django_flowq.models.fields.JSONTextField(blank=True, null=True)),
                ("idempotency_key", models.CharField(blank=True, max_length=255, null=True)),
                ("lease_expires_at", django_flowq.models.fields.InstantField(blank=True, null=True)),
                ("start_by", django_flowq.models.fields.InstantField(blank=True, null=True)),
                ("escalate_at", django_flowq.models.fields.InstantField(blank=True, null=True)),
                ("gate", models.TextField(blank=True, null=True)),
                ("unique_key", models.TextField(blank=True, null=True)),
                ("droppable", models.BooleanField(blank=True, null=True)),
                ("item_index", models.IntegerField(blank=True, null=True)),
                ("scheduled_for", django_flowq.models.fields.InstantField(blank=True, null=True)),
            ],
            options={
                "db_table": "flowq_job",
                "default_permissions": ("add", "change", "view"),
            },
        ),
        migrations.CreateModel(
            name="Tally",
            fields=[
                (
                    "pk",
                    models.CompositePrimaryKey(
                        "minute", "queue_name", blank=True, editable=False, primary_key=True, serialize=False
                    ),
                ),
                ("minute", django_flowq.models.fields.InstantField()),
                ("queue_name", models.CharField(max_length=255)),
                ("completed", models.BigIntegerField(db_default=0)),
                ("retrying", models.BigIntegerField(db_default=0)),
                ("failed", models.BigIntegerField(db_default=0)),
                ("cancelled", models.BigIntegerField(db_default=0)),
                ("timed_runs", models.BigIntegerField(db_default=0)),
                ("wait_seconds", models.FloatField(db_default=0)),
                ("run_seconds", models.FloatField(db_default=0)),
            ],
            options={
                "db_table": "flowq_tally",
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Total",
            fields=[
                (
                    "pk",
                    models.CompositePrimaryKey(
                        "tenant",
                        "queue_name",
                        "metric",
                        blank=True,
                        editable=False,
                        primary_key=True,
                        serialize=False,
                    ),
                ),
                ("tenant", models.CharField(max_length=255)),
                ("queue_name", models.CharField(max_length=255)),
                ("metric", models.CharField(max_length=40)),
                ("value", models.FloatField(db_default=0)),
            ],
            options={
                "db_table": "flowq_total",
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="WorkerProcess",
            fields=[
                ("id", models.BigIntegerField(primary_key=True, serialize=False)),
                ("name", models.TextField(help_text="The host and the process id.")),
                (
                    "queues",
                    django_flowq.models.fields.JSONTextField(
                        blank=True, default=list, help_text="Empty means every queue."
                    ),
                ),
                ("exclude_queues", django_flowq.models.fields.JSONTextField(blank=True, default=list)),
                ("concurrency", models.IntegerField()),
                ("async_concurrency", models.IntegerField()),
                ("started_at", django_flowq.models.fields.InstantField()),
                ("expires_at", django_flowq.models.fields.InstantField()),
            ],
            options={
                "verbose_name_plural": "worker processes",
                "db_table": "flowq_worker_process",
                "default_permissions": ("view",),
            },
        ),
        migrations.CreateModel(
            name="Alarm",
            fields=[
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                ("at", django_flowq.models.fields.InstantField()),
                (
                    "purpose",
                    models.CharField(
                        choices=[
                            ("wake", "Wake a lane's workers"),
                            ("release", "Bring back a gate's jobs that were set aside"),
                            ("sort", "Move a tenant's jobs to or from the paused stage"),
                        ],
                        max_length=7,
                    ),
                ),
                ("queue_name", models.CharField(max_length=255)),
                ("runner", models.SmallIntegerField(default=0)),
                ("task_name", models.CharField(blank=True, default="", max_length=255)),
                ("gate", models.TextField(blank=True, default="")),
                ("tenant", models.CharField(blank=True, default="", max_length=255)),
            ],
            options={
                "db_table": "flowq_alarm",
                "default_permissions": (),
                "indexes": [
                    models.Index(fields=["at"], name="flowq_alarm_due"),
                    models.Index(fields=["purpose", "queue_name", "at"], name="flowq_alarm_subject"),
                ],
                "constraints": [
                    models.CheckConstraint(
                        condition=models.Q(("purpose__in", ["wake", "release", "sort"])),
                        name="flowq_alarm_purpose",
                    )
                ],
            },
        ),
        migrations.CreateModel(
            name="ApiKey",
            fields=[
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                ("name", models.CharField(max_length=255)),
                (
                    "tenant",
                    models.CharField(
                        blank=True,
                        help_text="The key sees this tenant alone, or all if NULL.",
                        max_length=255,
                        null=True,
                    ),
                ),
                (
                    "access",
                    models.CharField(
                        choices=[
                            ("read_write", "Read Write"),
                            ("read_only", "Read Only"),
                            ("worker", "Worker"),
                        ],
                        max_length=10,
                    ),
                ),
                ("hint", models.CharField(editable=False, help_text="How the token begins.", max_length=12)),
                ("digest", models.CharField(editable=False, max_length=64, unique=True)),
                ("created_at", django_flowq.models.fields.InstantField(editable=False)),
                (
                    "revoked_at",
                    django_flowq.models.fields.InstantField(blank=True, editable=False, null=True),
                ),
            ],
            options={
                "verbose_name": "API key",
                "db_table": "flowq_api_key",
                "default_permissions": ("add", "change", "view"),
                "constraints": [
                    models.CheckConstraint(
                        condition=models.Q(("access__in", ["read_write", "read_only", "worker"])),
                        name="flowq_api_key_access",
                    )
                ],
            },
        ),
        migrations.CreateModel(
            name="CancelRequest",
            fields=[
                (
                    "job",
                    models.OneToOneField(
                        db_constraint=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        primary_key=True,
                        related_name="cancel_request",
                        serialize=False,
                        to="django_flowq.job",
                    ),
                ),
                ("reason", models.TextField()),
                ("created_at", django_flowq.models.fields.InstantField()),
            ],
            options={
                "db_table": "flowq_cancel_request",
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Attempt",
            fields=[
                (
                    "pk",
                    models.CompositePrimaryKey(
                        "job", "number", blank=True, editable=False, primary_key=True, serialize=False
                    ),
                ),
                ("started_at", django_flowq.models.fields.InstantField()),
                ("finished_at", django_flowq.models.fields.InstantField()),
                ("number", models.IntegerField()),
                ("worker", models.TextField()),
                (
                    "outcome",
                    models.CharField(
                        choices=[
                            ("completed", "Completed"),
                            ("failed", "Failed"),
                            ("timed_out", "Timed Out"),
                            ("cancelled", "Cancelled"),
                            ("snoozed", "Snoozed"),
                            ("interrupted", "Interrupted"),
                            ("lost", "Lost"),
                            ("handler_missing", "Handler Missing"),
                        ],
                        max_length=15,
                    ),
                ),
                (
                    "category",
                    models.CharField(
                        blank=True,
                        choices=[
                            ("transient", "Transient"),
                            ("rate_limit", "Rate Limit"),
                            ("unknown", "Unknown"),
                            ("validation", "Validation"),
                            ("fatal", "Fatal"),
                        ],
                        max_length=10,
                        null=True,
                    ),
                ),
                ("error", models.TextField(blank=True, null=True)),
                ("traceback", models.TextField(blank=True, null=True)),
                (
                    "job",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="attempts",
                        to="django_flowq.job",
                    ),
                ),
            ],
            options={
                "db_table": "flowq_attempt",
                "ordering": ["job_id", "number"],
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Checkpoint",
            fields=[
                (
                    "pk",
                    models.CompositePrimaryKey(
                        "job", "name", blank=True, editable=False, primary_key=True, serialize=False
                    ),
                ),
                ("name", models.CharField(max_length=255)),
                ("value", django_flowq.models.fields.JSONTextField(blank=True, null=True)),
                (
                    "job",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="checkpoints",
                        to="django_flowq.job",
                    ),
                ),
            ],
            options={
                "db_table": "flowq_checkpoint",
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Circuit",
            fields=[
                ("name", models.CharField(max_length=255, primary_key=True, serialize=False)),
                ("failures", models.IntegerField(default=0, help_text="Failures in a row.")),
                ("opened_at", django_flowq.models.fields.InstantField(blank=True, null=True)),
                (
                    "retry_at",
                    django_flowq.models.fields.InstantField(
                        blank=True, help_text="When it turns half-open.", null=True
                    ),
                ),
                (
                    "probes",
                    django_flowq.models.fields.JSONTextField(
                        blank=True, default=list, help_text="Jobs let through since then."
                    ),
                ),
            ],
            options={
                "db_table": "flowq_circuit",
                "default_permissions": (),
                "constraints": [
                    models.CheckConstraint(
                        condition=models.Q(
                            models.Q(("opened_at", None), ("retry_at", None)),
                            models.Q(("opened_at__isnull", False), ("retry_at__isnull", False)),
                            _connector="OR",
                        ),
                        name="flowq_circuit_state",
                    )
                ],
            },
        ),
        migrations.CreateModel(
            name="DepthChange",
            fields=[
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                ("queue_name", models.CharField(max_length=255)),
                ("change", models.BigIntegerField()),
                ("recount_at", models.FloatField(default=0)),
                ("recount_if_full_at", models.FloatField(default=0)),
            ],
            options={
                "db_table": "flowq_depth_change",
                "default_permissions": (),
                "indexes": [models.Index(fields=["queue_name"], name="flowq_depth_change_queue")],
            },
        ),
        migrations.CreateModel(
            name="Pause",
            fields=[
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                ("queue_name", models.CharField(max_length=255)),
                ("tenant", models.CharField(blank=True, max_length=255, null=True)),
                ("created_at", django_flowq.models.fields.InstantField()),
            ],
            options={
                "db_table": "flowq_pause",
                "permissions": [("pause_queue", "Can pause and resume queues")],
                "default_permissions": (),
                "constraints": [
                    models.UniqueConstraint(fields=("queue_name", "tenant"), name="flowq_pause_tenant"),
                    models.UniqueConstraint(
                        condition=models.Q(("tenant", None)),
                        fields=("queue_name",),
                        name="flowq_pause_everyone",
                    ),
                ],
            },
        ),
        migrations.CreateModel(
            name="Overview",
            fields=[],
            options={
                "verbose_name_plural": "overview",
                "proxy": True,
                "default_permissions": (),
                "indexes": [],
                "constraints": [],
            },
            bases=("django_flowq.pause",),
        ),
        migrations.CreateModel(
            name="RateWindow",
            fields=[
                ("bucket", models.CharField(max_length=20, primary_key=True, serialize=False)),
                (
                    "starts",
                    models.TextField(help_text="JSON: [latest time, how many] for each slice of the window."),
                ),
                ("expires", models.FloatField()),
            ],
            options={
                "db_table": "flowq_rate_window",
                "default_permissions": (),
                "indexes": [models.Index(fields=["expires"], name="flowq_rate_window_expiry")],
            },
        ),
        migrations.CreateModel(
            name="Schedule",
            fields=[
                (
                    "id",
                    models.UUIDField(
                        default=django_flowq.models.ids.new_id,
                        editable=False,
                        primary_key=True,
                        serialize=False,
                    ),
                ),
                ("name", models.CharField(max_length=255)),
                ("tenant", models.CharField(blank=True, default="", max_length=255)),
                ("task_name", models.CharField(max_length=255)),
                ("payload", django_flowq.models.fields.JSONTextField(blank=True, default=dict)),
                (
                    "options",
                    django_flowq.models.fields.JSONTextField(
                        blank=True, default=dict, help_text="Job options that override the task's own."
                    ),
                ),
                ("traits", django_flowq.models.fields.JSONTextField(blank=True, null=True)),
                ("cron", models.CharField(blank=True, default="", max_length=255)),
                ("every", models.FloatField(blank=True, help_text="Seconds between runs.", null=True)),
                ("timezone", models.CharField(max_length=255)),
                (
                    "catch_up",
                    models.CharField(
                        choices=[
                            ("one", "One run for them all"),
                            ("none", "No run"),
                            ("all", "A run for each"),
                        ],
                        default="one",
                        max_length=4,
                    ),
                ),
                ("skip_if_running", models.BooleanField(default=False)),
                (
                    "jitter",
                    models.FloatField(default=0, help_text="Each job is delayed by up to this many seconds."),
                ),
                ("paused", models.BooleanField(default=False)),
                (
                    "created_at",
                    django_flowq.models.fields.InstantField(
                        db_default=django.db.models.functions.datetime.Now()
                    ),
                ),
                ("next_run_at", django_flowq.models.fields.InstantField()),
                ("last_enqueued_at", django_flowq.models.fields.InstantField(blank=True, null=True)),
                ("retry_at", django_flowq.models.fields.InstantField(blank=True, null=True)),
                ("error", models.TextField(blank=True, default="", help_text="Why it is not firing.")),
                (
                    "is_declared",
                    models.BooleanField(
                        default=False, help_text="Code declares it, so only code changes it."
                    ),
                ),
                ("declaration", django_flowq.models.fields.JSONTextField(blank=True, null=True)),
                ("contested_at", django_flowq.models.fields.InstantField(blank=True, null=True)),
            ],
            options={
                "db_table": "flowq_schedule",
                "indexes": [
                    models.Index(
                        condition=models.Q(("paused", False), ("retry_at", None)),
                        fields=["next_run_at"],
                        name="flowq_schedule_due",
                    ),
                    models.Index(
                        condition=models.Q(("retry_at__isnull", False)),
                        fields=["retry_at"],
                        name="flowq_schedule_stalled",
                    ),
                    models.Index(
                        condition=models.Q(("is_declared", True)),
                        fields=["name"],
                        name="flowq_schedule_declared",
                    ),
                ],
                "constraints": [
                    models.UniqueConstraint(fields=("tenant", "name"), name="flowq_schedule_name"),
                    models.CheckConstraint(
                        condition=models.Q(
                            models.Q(("cron", ""), ("every__gt", 0), ("every__isnull", False)),
                            models.Q(models.Q(("cron", ""), _negated=True), ("every", None)),
                            _connector="OR",
                        ),
                        name="flowq_schedule_has_one_rule",
                    ),
                    models.CheckConstraint(
                        condition=models.Q(("paused", False), ("retry_at", None), _connector="OR"),
                        name="flowq_schedule_state",
                    ),
                ],
            },
        ),
        migrations.AddField(
            model_name="job",
            name="schedule",
            field=models.ForeignKey(
                blank=True,
                db_constraint=False,
                db_index=False,
                null=True,
                on_delete=django.db.models.deletion.DO_NOTHING,
                related_name="jobs",
                to="django_flowq.schedule",
            ),
        ),
        migrations.CreateModel(
            name="Step",
            fields=[
                ("id", models.UUIDField(editable=False, primary_key=True, serialize=False)),
                ("started_at", django_flowq.models.fields.InstantField(blank=True, null=True)),
                ("finished_at", django_flowq.models.fields.InstantField(blank=True, null=True)),
                (
                    "deadline",
                    django_flowq.models.fields.InstantField(
                        blank=True, help_text="Set while it waits for a message.", null=True
                    ),
                ),
                ("position", models.IntegerField()),
                ("blockers", models.IntegerField(default=0, help_text="Dependencies that are not done yet.")),
                ("open_jobs", models.IntegerField(default=0)),
                (
                    "rounds",
                    models.IntegerField(
                        default=0, help_text="How often it has made jobs, rollbacks included."
                    ),
                ),
                ("completion_order", models.IntegerField(blank=True, null=True)),
                ("items_total", models.IntegerField(blank=True, null=True)),
                ("items_completed", models.IntegerField(default=0)),
                ("items_failed", models.IntegerField(default=0, help_text="Failed or cancelled.")),
                ("has_rollback", models.BooleanField(default=False)),
                (
                    "owes_rollback",
                    models.BooleanField(default=False, help_text="It did work that a stop must undo."),
                ),
                (
                    "status",
                    models.CharField(
                        choices=[
                            ("pending", "Pending"),
                            ("running", "Running"),
                            ("waiting", "Waiting"),
                            ("completed", "Completed"),
                            ("failed", "Failed"),
                            ("skipped", "Skipped"),
                            ("cancelled", "Cancelled"),
                            ("rolling_back", "Rolling Back"),
                            ("rolled_back", "Rolled Back"),
                            ("rollback_failed", "Rollback Failed"),
                        ],
                        default="pending",
                        max_length=15,
                    ),
                ),
                (
                    "kind",
                    models.CharField(
                        choices=[
                            ("task", "Task"),
                            ("fan_out", "Fan Out"),
                            ("wait", "Wait"),
                            ("child", "Child"),
                        ],
                        max_length=7,
                    ),
                ),
                (
                    "on_failure",
                    models.CharField(
                        choices=[("halt", "Halt"), ("skip", "Skip"), ("continue", "Continue")],
                        default="halt",
                        max_length=8,
                    ),
                ),
                ("name", models.CharField(max_length=255)),
                ("error", models.TextField(blank=True, null=True)),
                ("rollback_error", models.TextField(blank=True, null=True)),
                (
                    "dependents",
                    django_flowq.models.fields.JSONTextField(
                        blank=True, default=list, help_text="Positions of the steps that follow it."
                    ),
                ),
                ("result", django_flowq.models.fields.JSONTextField(blank=True, null=True)),
                ("message", django_flowq.models.fields.JSONTextField(blank=True, null=True)),
                ("spec", django_flowq.models.fields.JSONTextField(editable=False)),
                (
                    "job",
                    models.ForeignKey(
                        blank=True,
                        db_constraint=False,
                        db_index=False,
                        null=True,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="+",
                        to="django_flowq.job",
                    ),
                ),
                (
                    "rolls_back_before",
                    models.ForeignKey(
                        blank=True,
                        db_constraint=False,
                        db_index=False,
                        null=True,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="+",
                        to="django_flowq.step",
                    ),
                ),
            ],
            options={
                "db_table": "flowq_step",
                "ordering": ("id",),
                "default_permissions": ("view",),
            },
        ),
        migrations.AddField(
            model_name="job",
            name="step",
            field=models.ForeignKey(
                blank=True,
                db_constraint=False,
                db_index=False,
                null=True,
                on_delete=django.db.models.deletion.CASCADE,
                related_name="jobs",
                to="django_flowq.step",
            ),
        ),
        migrations.CreateModel(
            name="Workflow",
            fields=[
                (
                    "id",
                    models.UUIDField(
                        default=django_flowq.models.ids.new_id,
                        editable=False,
                        primary_key=True,
                        serialize=False,
                    ),
                ),
                ("created_at", django_flowq.models.fields.InstantField()),
                ("finished_at", django_flowq.models.fields.InstantField(blank=True, null=True)),
                ("deadline", django_flowq.models.fields.InstantField(blank=True, null=True)),
                ("timeout", models.FloatField(blank=True, null=True)),
                ("retry_count", models.IntegerField(default=0)),
                ("steps_total", models.IntegerField(default=0)),
                ("steps_unfinished", models.IntegerField(default=0)),
                ("steps_failed", models.IntegerField(default=0)),
                (
                    "steps_busy",
                    models.IntegerField(
                        default=0, help_text="While stopping: steps whose jobs have yet to end."
                    ),
                ),
                (
                    "completions",
                    models.IntegerField(
                        default=0, help_text="On a root: numbers its tree's completed steps."
                    ),
                ),
                (
                    "failed_rollbacks",
                    models.IntegerField(default=0, help_text="Steps not undone, children included."),
                ),
                ("watched", models.BooleanField(default=False)),
                (
                    "status",
                    models.CharField(
                        choices=[
                            ("running", "Running"),
                            ("completed", "Completed"),
                            ("partially_failed", "Partially Failed"),
                            ("failed", "Failed"),
                            ("cancelled", "Cancelled"),
                        ],
                        default="running",
                        max_length=16,
                    ),
                ),
                (
                    "ending",
                    models.CharField(
                        blank=True,
                        choices=[
                            ("running", "Running"),
                            ("completed", "Completed"),
                            ("partially_failed", "Partially Failed"),
                            ("failed", "Failed"),
                            ("cancelled", "Cancelled"),
                        ],
                        help_text="The status that it takes once its jobs have stopped and its rollback has ended.",
                        max_length=16,
                        null=True,
                    ),
                ),
                ("name", models.CharField(max_length=255)),
                ("tenant", models.CharField(blank=True, default="", max_length=255)),
                ("idempotency_key", models.CharField(blank=True, max_length=255, null=True)),
                ("error", models.TextField(blank=True, null=True)),
                ("initial_context", django_flowq.models.fields.JSONTextField(blank=True, default=dict)),
                ("metadata", django_flowq.models.fields.JSONTextField(blank=True, null=True)),
                ("callbacks", django_flowq.models.fields.JSONTextField(blank=True, null=True)),
                (
                    "parent",
                    models.ForeignKey(
                        blank=True,
                        db_constraint=False,
                        db_index=False,
                        null=True,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="children",
                        to="django_flowq.workflow",
                    ),
                ),
                (
                    "parent_step",
                    models.ForeignKey(
                        blank=True,
                        db_constraint=False,
                        db_index=False,
                        null=True,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="+",
                        to="django_flowq.step",
                    ),
                ),
                (
                    "root",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="+",
                        to="django_flowq.workflow",
                    ),
                ),
                (
                    "stopped_by",
                    models.ForeignKey(
                        blank=True,
                        db_constraint=False,
                        db_index=False,
                        null=True,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="+",
                        to="django_flowq.workflow",
                    ),
                ),
            ],
            options={
                "db_table": "flowq_workflow",
                "default_permissions": ("add", "change", "view"),
            },
        ),
        migrations.AddField(
            model_name="step",
            name="child",
            field=models.ForeignKey(
                blank=True,
                db_constraint=False,
                db_index=False,
                null=True,
                on_delete=django.db.models.deletion.DO_NOTHING,
                related_name="+",
                to="django_flowq.workflow",
            ),
        ),
        migrations.AddField(
            model_name="step",
            name="root",
            field=models.ForeignKey(
                db_constraint=False,
                db_index=False,
                on_delete=django.db.models.deletion.DO_NOTHING,
                related_name="+",
                to="django_flowq.workflow",
            ),
        ),
        migrations.AddField(
            model_name="step",
            name="workflow",
            field=models.ForeignKey(
                db_constraint=False,
                db_index=False,
                on_delete=django.db.models.deletion.CASCADE,
                related_name="steps",
                to="django_flowq.workflow",
            ),
        ),
        migrations.CreateModel(
            name="DeadLetter",
            fields=[
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                ("created_at", django_flowq.models.fields.InstantField()),
                (
                    "reason",
                    models.CharField(
                        choices=[
                            ("max_attempts_exceeded", "Max Attempts Exceeded"),
                            ("non_retryable", "Non Retryable"),
                            ("handler_not_found", "Handler Not Found"),
                            ("worker_crashed", "Worker Crashed"),
                            ("deadline_missed", "Deadline Missed"),
                        ],
                        max_length=21,
                    ),
                ),
                ("queue_name", models.CharField(max_length=255)),
                ("task_name", models.CharField(max_length=255)),
                ("tenant", models.CharField(blank=True, max_length=255)),
                ("error_type", models.TextField(blank=True)),
                ("message", models.TextField()),
                ("location", models.TextField(blank=True)),
                (
                    "pattern",
                    models.BigIntegerField(help_text="Equal for errors that differ only in ids and numbers."),
                ),
                ("replayed_at", django_flowq.models.fields.InstantField(blank=True, null=True)),
                (
                    "job",
                    models.OneToOneField(
                        db_constraint=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="dead_letter",
                        to="django_flowq.job",
                    ),
                ),
                (
                    "replay_job",
                    models.OneToOneField(
                        blank=True,
                        db_constraint=False,
                        null=True,
                        on_delete=django.db.models.deletion.SET_NULL,
                        related_name="replay_of",
                        to="django_flowq.job",
                    ),
                ),
            ],
            options={
                "db_table": "flowq_dead_letter",
                "permissions": [
                    ("replay_deadletter", "Can replay dead letter"),
                    ("purge_deadletter", "Can purge dead letter"),
                ],
                "default_permissions": ("view",),
                "indexes": [
                    models.Index(
                        fields=["queue_name", "tenant", "replayed_at"], name="flowq_dead_letter_queue"
                    ),
                    models.Index(
                        fields=["pattern", "created_at", "replayed_at"], name="flowq_dead_letter_pattern"
                    ),
                ],
                "constraints": [
                    models.CheckConstraint(
                        condition=models.Q(
                            (
                                "reason__in",
                                [
                                    "max_attempts_exceeded",
                                    "non_retryable",
                                    "handler_not_found",
                                    "worker_crashed",
                                    "deadline_missed",
                                ],
                            )
                        ),
                        name="flowq_dead_letter_reason",
                    ),
                    models.CheckConstraint(
                        condition=models.Q(
                            ("replay_job", None), ("replayed_at__isnull", False), _connector="OR"
                        ),
                        name="flowq_dead_letter_replay",
                    ),
                ],
            },
        ),
        migrations.AddIndex(
            model_name="job",
            index=models.Index(
                models.F("runner"),
                models.F("queue_name"),
                models.Func(models.F("priority"), template="-%(expressions)s"),
                models.F("run_after"),
                models.F("id"),
                condition=models.Q(("stage", 1)),
                name="flowq_job_ready",
            ),
        ),
        migrations.AddIndex(
            model_name="job",
            index=models.Index(
                condition=models.Q(("stage", 2)), fields=["run_after"], name="flowq_job_scheduled"
            ),
        ),
        migrations.AddIndex(
            model_name="job",
            index=models.Index(
                condition=models.Q(("status", "running")), fields=["holder"], name="flowq_job_running"
            ),
        ),
        migrations.AddIndex(
            model_name="job",
            index=models.Index(
                condition=models.Q(("lease_expires_at__isnull", False)),
                fields=["lease_expires_at"],
                name="flowq_job_leased",
            ),
        ),
        migrations.AddIndex(
            model_name="job",
            index=models.Index(
                condition=models.Q(
                    ("status", "retrying"), ("status", "failed"), ("status", "cancelled"), _connector="OR"
                ),
                fields=["status", "id"],
                name="flowq_job_troubled",
            ),
        ),
        migrations.AddIndex(
            model_name="job",
            index=models.Index(
                condition=models.Q(("tenant", ""), _negated=True),
                fields=["tenant", "id"],
                name="flowq_job_tenant",
            ),
        ),
        migrations.AddIndex(
            model_name="job",
            index=models.Index(
                condition=models.Q(("step__isnull", False)),
                fields=["step", "item_index"],
                name="flowq_job_step",
            ),
        ),
        migrations.AddIndex(
            model_name="job",
            index=models.Index(
                condition=models.Q(("schedule__isnull", False)),
                fields=["schedule", "id"],
                name="flowq_job_schedule",
            ),
        ),
        migrations.AddIndex(
            model_name="job",
            index=models.Index(
                condition=models.Q(("finished_at", None), ("schedule__isnull", False)),
                fields=["schedule"],
                name="flowq_job_schedule_open",
            ),
        ),
        migrations.AddIndex(
            model_name="job",
            index=models.Index(
                models.F("stage"),
                models.F("runner"),
                models.F("queue_name"),
                models.F("task_name"),
                models.F("gate"),
                models.Func(models.F("priority"), template="-%(expressions)s"),
                models.F("run_after"),
                models.F("id"),
                condition=models.Q(("stage", 3), ("stage", 4), ("stage", 5), _connector="OR"),
                name="flowq_job_held",
            ),
        ),
        migrations.AddIndex(
            model_name="job",
            index=models.Index(
                models.Func(output_field=models.TextField(), template="substr(gate, 1, 20)"),
                models.Func(
                    output_field=models.IntegerField(),
                    template="(CASE WHEN stage IS NULL THEN 0 WHEN runs > 0 THEN 1 WHEN stage <> 2 THEN 2 ELSE 3 END)",
                ),
                models.Func(models.F("priority"), template="-%(expressions)s"),
                models.F("run_after"),
                models.F("id"),
                condition=models.Q(("finished_at", None), ("gate__isnull", False)),
                name="flowq_job_slot",
            ),
        ),
        migrations.AddIndex(
            model_name="job",
            index=models.Index(
                condition=models.Q(("escalate_at__isnull", False), ("stage__isnull", False)),
                fields=["escalate_at"],
                name="flowq_job_urgent",
            ),
        ),
        migrations.AddIndex(
            model_name="job",
            index=models.Index(
                condition=models.Q(("droppable__isnull", False), ("runs", 0), ("stage__isnull", False)),
                fields=["queue_name", "tenant", "id"],
                name="flowq_job_droppable",
            ),
        ),
        migrations.AddConstraint(
            model_name="job",
            constraint=models.UniqueConstraint(
                condition=models.Q(("idempotency_key__isnull", False)),
                fields=("idempotency_key", "task_name", "tenant"),
                name="flowq_job_idempotent",
            ),
        ),
        migrations.AddConstraint(
            model_name="job",
            constraint=models.UniqueConstraint(
                condition=models.Q(("finished_at", None), ("unique_key__isnull", False)),
                fields=("unique_key",),
                name="flowq_job_unique",
            ),
        ),
        migrations.AddConstraint(
            model_name="job",
            constraint=models.CheckConstraint(
                condition=models.Q(
                    models.Q(
                        ("finished_at", None),
                        ("holder", None),
                        ("stage__isnull", False),
                        ("status__in", ("pending", "retrying")),
                    ),
                    models.Q(
                        ("finished_at", None),
                        ("holder__isnull", False),
                        ("stage", None),
                        ("status", "running"),
                    ),
                    models.Q(
                        ("finished_at__isnull", False),
                        ("stage", None),
                        ("status__in", ("completed", "failed", "cancelled")),
                    ),
                    _connector="OR",
                ),
                name="flowq_job_state",
            ),
        ),
        migrations.AddConstraint(
            model_name="job",
            constraint=models.CheckConstraint(
                condition=models.Q(("max_attempts__gte", 1)), name="flowq_job_has_an_attempt"
            ),
        ),
        migrations.AddIndex(
            model_name="workflow",
            index=models.Index(
                condition=models.Q(("status", "completed"), _negated=True),
                fields=["status", "id"],
                name="flowq_workflow_status",
            ),
        ),
        migrations.AddIndex(
            model_name="workflow",
            index=models.Index(
                condition=models.Q(("tenant", ""), _negated=True),
                fields=["tenant", "id"],
                name="flowq_workflow_tenant",
            ),
        ),
        migrations.AddIndex(
            model_name="workflow",
            index=models.Index(
                condition=models.Q(("parent__isnull", False)), fields=["parent"], name="flowq_workflow_parent"
            ),
        ),
        migrations.AddIndex(
            model_name="workflow",
            index=models.Index(
                condition=models.Q(("deadline__isnull", False), ("ending", None), ("finished_at", None)),
                fields=["deadline"],
                name="flowq_workflow_deadline",
            ),
        ),
        migrations.AddConstraint(
            model_name="workflow",
            constraint=models.UniqueConstraint(
                condition=models.Q(("idempotency_key__isnull", False)),
                fields=("idempotency_key", "name", "tenant"),
                name="flowq_workflow_idempotent",
            ),
        ),
        migrations.AddConstraint(
            model_name="workflow",
            constraint=models.CheckConstraint(
                condition=models.Q(
                    models.Q(("finished_at", None), ("status", "running")),
                    models.Q(
                        ("ending", None),
                        ("finished_at__isnull", False),
                        ("status__in", ("completed", "partially_failed", "failed", "cancelled")),
                        ("steps_unfinished", 0),
                    ),
                    _connector="OR",
                ),
                name="flowq_workflow_state",
            ),
        ),
        migrations.AddConstraint(
            model_name="workflow",
            constraint=models.CheckConstraint(
                condition=models.Q(("steps_busy__gte", 0), ("steps_unfinished__gte", 0)),
                name="flowq_workflow_counts",
            ),
        ),
        migrations.AddIndex(
            model_name="step",
            index=models.Index(
                condition=models.Q(("deadline__isnull", False)),
                fields=["deadline"],
                name="flowq_step_deadline",
            ),
        ),
        migrations.AddConstraint(
            model_name="step",
            constraint=models.UniqueConstraint(fields=("workflow", "name"), name="flowq_step_name"),
        ),
        migrations.AddConstraint(
            model_name="step",
            constraint=models.CheckConstraint(
                condition=models.Q(
                    (
                        "status__in",
                        [
                            "pending",
                            "running",
                            "waiting",
                            "completed",
                            "failed",
                            "skipped",
                            "cancelled",
                            "rolling_back",
                            "rolled_back",
                            "rollback_failed",
                        ],
                    )
                ),
                name="flowq_step_status",
            ),
        ),
        migrations.AddConstraint(
            model_name="step",
            constraint=models.CheckConstraint(
                condition=models.Q(("blockers__gte", 0), ("open_jobs__gte", 0)), name="flowq_step_counts"
            ),
        ),
        migrations.AddConstraint(
            model_name="step",
            constraint=models.CheckConstraint(
                condition=models.Q(
                    ("open_jobs", 0), ("status__in", ("running", "rolling_back")), _connector="OR"
                ),
                name="flowq_step_jobs",
            ),
        ),
        migrations.AddConstraint(
            model_name="step",
            constraint=models.CheckConstraint(
                condition=models.Q(("deadline", None), ("status", "waiting"), _connector="OR"),
                name="flowq_step_waits",
            ),
        ),
        migrations.RunPython(tune_postgresql, migrations.RunPython.noop, hints={"model_name": "job"}),
    ]
