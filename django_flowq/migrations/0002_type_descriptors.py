from typing import Any

from django.db import migrations, models


class AddFieldIfMissing(migrations.AddField):
    """Lets `migrate` resume this non-atomic migration after an interruption, such as a lock timeout."""

    def database_forwards(self, app_label: str, schema_editor: Any, from_state: Any, to_state: Any) -> None:
        connection = schema_editor.connection
        model = to_state.apps.get_model(app_label, self.model_name)
        if not schema_editor.collect_sql and self.allow_migrate_model(connection.alias, model):
            with connection.cursor() as cursor:
                columns = connection.introspection.get_table_description(cursor, model._meta.db_table)
            if any(column.name == self.name for column in columns):
                return
        super().database_forwards(app_label, schema_editor, from_state, to_state)


class Migration(migrations.Migration):
    """Nullable columns without defaults, so no table is rewritten and 0.1.2 processes can still insert."""

    # One transaction would hold each table's lock while it waits for the next, and deadlock with workers.
    atomic = False

    dependencies = [("django_flowq", "0001_initial")]

    operations = [
        AddFieldIfMissing(model_name, name, models.TextField(blank=True, editable=False, null=True))
        for model_name, name in (
            ("checkpoint", "value_types"),
            ("job", "payload_types"),
            ("job", "result_types"),
            ("schedule", "payload_types"),
            ("step", "message_types"),
            ("step", "result_types"),
            ("workflow", "context_types"),
        )
    ]
