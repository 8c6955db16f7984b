"""Finds flowq's rows that a project's models or a parent job refer to.

Retention must keep them, and erasure must clear the references.
"""

from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import batched
from typing import Any

from django.apps import apps
from django.core.exceptions import ValidationError
from django.db import connections, router
from django.db.models import PROTECT, RESTRICT, ForeignObjectRel, Model, QuerySet
lazy from django.contrib.contenttypes.fields import GenericForeignKey

from django_flowq.db import tenant_schemas
from django_flowq.exceptions import InvalidState
from django_flowq.models import ChildLink

_CHILD_FIELDS = (ChildLink.child_job.field, ChildLink.child_workflow.field)
_KEY_BATCH_SIZE = 5_000


def find_referenced_keys(model: type[Model], keys: Collection[Any]) -> set[Any]:
    """The `keys` that another app's foreign key, many-to-many field or generic foreign key refers to."""
    if not keys:
        return set()
    referenced_keys = {*find_foreign_keys(model, keys), *_find_generic_foreign_keys(model, keys)}
    for field in _CHILD_FIELDS:
        if field.related_model is model:
            referenced_keys.update(_select_values(_get_rows(ChildLink), field.attname, keys))
    return referenced_keys


def find_foreign_keys(model: type[Model], keys: Collection[Any]) -> set[Any]:
    """Return the `keys` that another app's foreign key or many-to-many field refers to."""
    found_keys: set[Any] = set()
    for field, schema_name in _iterate_foreign_keys(model) if keys else ():
        with tenant_schemas.select_schema(schema_name):
            found_keys.update(_select_values(_get_rows(field.model), field.attname, keys))
    return found_keys


def clear_references(model: type[Model], keys: Collection[Any]) -> None:
    """Set the project's foreign keys to `keys` to NULL, and delete its many-to-many links to them.

    Raise InvalidState for a key that is required or protected. A project's own row is never deleted.
    """
    for field, schema_name in _iterate_foreign_keys(model) if keys else ():
        for batch in batched(keys, _KEY_BATCH_SIZE, strict=False):
            rows = _get_rows(field.model).filter(**{f"{field.attname}__in": batch})
            with tenant_schemas.select_schema(schema_name):
                if field.model._meta.auto_created:
                    rows.delete()
                elif field.null and field.remote_field.on_delete not in (PROTECT, RESTRICT):
                    rows.update(**{field.attname: None})
                elif key := rows.values_list(field.attname, flat=True).first():
                    raise InvalidState(
                        f"{model.__name__} {key} cannot be erased: {field} refers to it, and is required or "
                        "protected. Delete or change that row first."
                    )


def _iterate_foreign_keys(model: type[Model]) -> Iterator[tuple[Any, str]]:
    """Yield each foreign key from another app to `model`, with each schema that has its table."""
    for relation in model._meta.get_fields(include_hidden=True):
        if isinstance(relation, ForeignObjectRel) and not relation.many_to_many:
            field = relation.field
            if field.model._meta.app_label != model._meta.app_label:
                yield from ((field, name) for name in tenant_schemas.get_schema_names(field.model))


def _find_generic_foreign_keys(model: type[Model], keys: Collection[Any]) -> Iterator[Any]:
    for field in _get_generic_foreign_keys():
        rows, options = _get_rows(field.model), field.model._meta
        # Such a model need not concern flowq, and its table may be unmigrated or in a tenant's schema.
        if options.db_table not in connections[rows.db].introspection.table_names(include_views=True):
            continue
        content_types = options.get_field(field.ct_field).related_model._base_manager.using(rows.db)
        content_type_ids = [
            content_type.pk
            for content_type in content_types.all()
            if (target := content_type.model_class()) and issubclass(target, model)
        ]
        key_by_object_id = _map_object_ids(options.get_field(field.fk_field), keys)
        rows = rows.filter(**{f"{field.ct_field}__in": content_type_ids})
        for object_id in _select_values(rows, field.fk_field, key_by_object_id):
            yield key_by_object_id[object_id]


def _get_generic_foreign_keys() -> Iterator[Any]:
    if apps.is_installed("django.contrib.contenttypes"):
        for model in apps.get_models():
            yield from (field for field in model._meta.private_fields if isinstance(field, GenericForeignKey))


def _map_object_ids(object_id_field: Any, keys: Collection[Any]) -> dict[Any, Any]:
    """Each key by its value in `object_id_field`. An integer field, for example, cannot store a UUID."""
    key_by_object_id = {}
    for key in keys:
        with suppress(ValidationError):
            key_by_object_id[object_id_field.to_python(str(key))] = key
    return key_by_object_id


def _get_rows(model: type[Model]) -> QuerySet[Any]:
    return model._base_manager.using(router.db_for_write(model))


def _select_values(rows: QuerySet[Any], column: str, values: Collection[Any]) -> QuerySet[Any, Any]:
    return rows.filter(**{f"{column}__in": values}).order_by().values_list(column, flat=True).distinct()
