"""Migration operations that are safe on large tables. The app's migrations use them."""

from typing import Any, override

from django.db import migrations

from django_flowq.db import database


class AddIndexOnline(migrations.AddIndex):
    """Adds an index without blocking writes, if the dialect can. Its migration must set `atomic = False`."""

    @override
    def database_forwards(self, app_label: str, schema_editor: Any, from_state: Any, to_state: Any) -> None:
        model, alias = to_state.apps.get_model(app_label, self.model_name), schema_editor.connection.alias
        if self.allow_migrate_model(alias, model):
            database.get_backend(alias).add_index(schema_editor, model, self.index)
