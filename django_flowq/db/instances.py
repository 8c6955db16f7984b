"""Model instances for rows that `jobs.enqueue` and `workflows.start` have just written, without a query."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from django.db.models import Model, UUIDField

from django_flowq import json_codec
from django_flowq.db import database
from django_flowq.models.fields import InstantField, JSONTextField, to_project_datetime


def build_instance[M: Model](model: type[M], stored_values: Mapping[str, Any], alias: str) -> M:
    """Return the instance that a query would load for a row inserted with `stored_values`, by column.

    JSON columns hold their text, and ids may be strings. An omitted column has its `db_default`, or NULL.
    """
    converters, values = _get_converters(model), _get_db_defaults(model) | dict(stored_values)
    for name in converters.keys() & stored_values.keys():
        if (value := values[name]) is not None:
            values[name] = converters[name](value)
    return model.from_db(alias, list(values), list(values.values()))


@cache
def _get_db_defaults(model: type[Model]) -> dict[str, Any]:
    return {
        field.attname: field.db_default if field.has_db_default() else None
        for field in model._meta.concrete_fields
    }


@cache
def _get_converters(model: type[Model]) -> dict[str, Callable[[Any], Any]]:
    converters: dict[str, Callable[[Any], Any]] = {}
    for field in model._meta.concrete_fields:
        if isinstance(field, JSONTextField):
            converters[field.attname] = json_codec.decode
        elif isinstance(field, InstantField):
            converters[field.attname] = to_project_datetime
        elif isinstance(getattr(field, "target_field", field), UUIDField):
            converters[field.attname] = database.to_uuid
    return converters
