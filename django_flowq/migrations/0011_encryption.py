from django.db import migrations, models

import django_flowq.models.fields


class Migration(migrations.Migration):
    dependencies = [
        ("django_flowq", "0010_erased_tenants"),
    ]

    operations = [
        migrations.CreateModel(
            name="DigestSecret",
            fields=[
                ("id", models.SmallIntegerField(primary_key=True, serialize=False)),
                ("value", django_flowq.models.fields.JSONTextField()),
            ],
            options={
                "db_table": "flowq_digest_secret",
                "default_permissions": (),
            },
        ),
        migrations.AddField(
            model_name="workflow",
            name="encrypted",
            field=models.BooleanField(blank=True, editable=False, null=True),
        ),
    ]
