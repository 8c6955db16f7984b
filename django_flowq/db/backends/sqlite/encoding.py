"""Python values as SQLite parameters, for the other modules of this package."""

from datetime import datetime
from typing import Any
from uuid import UUID

from django_flowq.models import Job

_TIMESTAMP_FIELD: Any = Job._meta.get_field("created_at")


def adapt_value(value: Any, connection: Any) -> Any:
    """Convert a UUID or datetime to the text that Django stores for it."""
    if isinstance(value, UUID):
        return value.hex
    if isinstance(value, datetime):
        return _TIMESTAMP_FIELD.get_db_prep_value(value, connection, prepared=True)
    return value


def build_element_sql(index: int) -> str:
    """Return element `index` of the JSON array in a row of json_each()."""
    return f"json_extract(value, '$[{index}]')"
