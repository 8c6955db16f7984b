"""Adds the tombstones of erased tenants."""

from django.db import migrations, models

import django_flowq.models.fields


class Migration(migrations.Migration):
    dependencies = [
        ("django_flowq", "0009_limit_overrides"),
    ]

    operations = [
        migrations.CreateModel(
            name="ErasedTenant",
            fields=[
                (
                    "digest",
                    models.CharField(
                        help_text="The digest of the tenant's name.",
                        max_length=20,
                        primary_key=True,
                        serialize=False,
                    ),
                ),
                ("expires_at", django_flowq.models.fields.InstantField()),
            ],
            options={
                "db_table": "flowq_erased_tenant",
                "default_permissions": (),
            },
        ),
    ]
