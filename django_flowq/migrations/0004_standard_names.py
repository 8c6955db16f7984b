from django.db import migrations, models

import django_flowq.models.fields


class Migration(migrations.Migration):
    """New model names, choice labels and help texts. Tables and stored values stay, so it runs no SQL."""

    dependencies = [("django_flowq", "0003_deferred_outcomes_and_stalls")]

    operations = [
        migrations.RenameModel("Alarm", "Timer"),
        migrations.RenameModel("Circuit", "BreakerState"),
        migrations.RenameModel("Tally", "MinuteCounter"),
        migrations.RenameModel("Total", "LifetimeCounter"),
        migrations.AlterField(
            model_name="job",
            name="runner",
            field=models.SmallIntegerField(
                choices=[(1, "Thread"), (2, "Async"), (3, "Isolated"), (4, "Remote")], db_default=1
            ),
        ),
        migrations.AlterField(
            model_name="job",
            name="stage",
            field=models.SmallIntegerField(
                blank=True,
                choices=[(1, "Ready"), (2, "Scheduled"), (3, "Limited"), (4, "Paused"), (5, "Throttled")],
                default=1,
                null=True,
            ),
        ),
        migrations.AlterField(
            model_name="apikey",
            name="hint",
            field=models.CharField(editable=False, help_text="The token's prefix.", max_length=12),
        ),
        migrations.AlterField(
            model_name="apikey",
            name="tenant",
            field=models.CharField(
                blank=True,
                help_text="The only tenant that it can access, or NULL for all.",
                max_length=255,
                null=True,
            ),
        ),
        migrations.AlterField(
            model_name="breakerstate",
            name="failures",
            field=models.IntegerField(default=0, help_text="Consecutive failures."),
        ),
        migrations.AlterField(
            model_name="breakerstate",
            name="probes",
            field=django_flowq.models.fields.JSONTextField(
                blank=True, default=list, help_text="Jobs admitted while half-open."
            ),
        ),
        migrations.AlterField(
            model_name="job",
            name="failures",
            field=models.IntegerField(db_default=0, help_text="Failed attempts."),
        ),
        migrations.AlterField(
            model_name="job",
            name="runs",
            field=models.IntegerField(db_default=0, help_text="Finished runs, with any outcome."),
        ),
        migrations.AlterField(
            model_name="ratewindow",
            name="starts",
            field=models.TextField(
                help_text="JSON: [latest timestamp, count] for each interval of the window."
            ),
        ),
        migrations.AlterField(
            model_name="schedule",
            name="error",
            field=models.TextField(blank=True, default="", help_text="The last dispatch error."),
        ),
        migrations.AlterField(
            model_name="step",
            name="blockers",
            field=models.IntegerField(default=0, help_text="Unfinished dependencies."),
        ),
        migrations.AlterField(
            model_name="step",
            name="owes_rollback",
            field=models.BooleanField(default=False, help_text="A stop must roll it back."),
        ),
        migrations.AlterField(
            model_name="step",
            name="rounds",
            field=models.IntegerField(default=0, help_text="Times it has created jobs, including rollbacks."),
        ),
        migrations.AlterField(
            model_name="timer",
            name="purpose",
            field=models.CharField(
                choices=[
                    ("wake", "Wake a partition's workers"),
                    ("release", "Release a limit key's throttled jobs"),
                    ("sort", "Move a tenant's jobs to or from the paused stage"),
                ],
                max_length=7,
            ),
        ),
        migrations.AlterField(
            model_name="workflow",
            name="completions",
            field=models.IntegerField(default=0, help_text="On a root: the sequence for completion_order."),
        ),
        migrations.AlterField(
            model_name="workflow",
            name="failed_rollbacks",
            field=models.IntegerField(default=0, help_text="Failed rollbacks, including children's."),
        ),
        migrations.AlterField(
            model_name="workflow",
            name="steps_busy",
            field=models.IntegerField(default=0, help_text="While stopping: steps with unfinished jobs."),
        ),
    ]
