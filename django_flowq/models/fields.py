"""The custom fields of flowq's models. Migrations import them by this path."""

from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from django.conf import settings
from django.db import models
from django.db.models.expressions import Col
from django.utils import timezone

from django_flowq import json_codec
from django_flowq.validators import to_utc

if TYPE_CHECKING:
    _DateTimeField = models.DateTimeField[Any, Any]
    _JSONField = models.JSONField[Any, Any]
else:
    _DateTimeField, _JSONField = models.DateTimeField, models.JSONField


class InstantField(_DateTimeField):
    """A DateTimeField that stays unambiguous without USE_TZ, when local clocks repeat an hour.

    It then stores UTC and returns naive local times that carry their fold.
    """

    def get_prep_value(self, value: Any) -> Any:
        value = super().get_prep_value(value)
        return value if value is None else to_utc(value)

    def get_db_prep_value(self, value: Any, connection: Any, prepared: bool = False) -> Any:
        if not prepared:
            value = self.get_prep_value(value)
        if isinstance(value, datetime) and not settings.USE_TZ and not connection.features.supports_timezones:
            value = to_utc(value).replace(tzinfo=None)
        return connection.ops.adapt_datetimefield_value(value)

    def select_format(self, compiler: Any, sql: str, params: Any) -> Any:
        if settings.USE_TZ or compiler.query.subquery or not compiler.connection.features.supports_timezones:
            return sql, params
        return f"({sql}) AT TIME ZONE 'UTC'", params

    def get_db_converters(self, connection: Any) -> list[Any]:
        return (
            []
            if settings.USE_TZ
            else [lambda value, *_: value and to_project_datetime(value.replace(tzinfo=UTC))]
        )


def to_project_datetime(timestamp: datetime) -> datetime:
    """Convert an aware `timestamp` to the form that models return: naive local time without USE_TZ."""
    return timestamp if settings.USE_TZ else timezone.make_naive(timestamp, timezone.get_default_timezone())


class _JsonbCastCol(Col):
    def as_postgresql(self, compiler: Any, connection: Any) -> Any:
        sql, params = self.as_sql(compiler, connection)
        return f"{sql}::jsonb", params

    def select_format(self, compiler: Any, sql: str, params: Any) -> Any:
        return sql.removesuffix("::jsonb"), params


class JSONTextField(_JSONField):
    """A JSONField kept as text, because jsonb reorders keys and rewrites numbers. Lookups work as usual."""

    def db_type(self, connection: Any) -> str:
        return "text"

    def db_check(self, connection: Any) -> None:
        return None

    def get_col(self, alias: str, output_field: Any = None) -> Col:
        return _JsonbCastCol(alias, self, output_field)

    def get_db_prep_save(self, value: Any, connection: Any) -> Any:
        return value if value is None or hasattr(value, "as_sql") else json_codec.encode(value)
