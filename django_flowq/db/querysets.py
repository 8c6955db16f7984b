"""Expressions and helpers for querysets on flowq's tables, used by every layer above `db`."""

from collections.abc import Iterable, Iterator
from itertools import batched
from typing import Any

from django.db.models import F, Func, Lookup, QuerySet

from django_flowq.db import database
from django_flowq.models.fields import InstantField


class InArray(Lookup):
    """`field IN keys` with one parameter for any number of keys, for UUID and integer columns."""

    # A Lookup, because on SQLite Django 6.1 appends "= 1" to any other condition, and then no index is used.
    prepare_rhs = False

    def __init__(self, field: str, keys: Iterable[Any]) -> None:
        super().__init__(F(field), list(keys))

    def as_sql(self, compiler: Any, connection: Any, *args: Any, **extra: Any) -> Any:
        (source,) = self.get_source_expressions()
        column, params = compiler.compile(source)
        backend = database.get_backend(connection.alias)
        sql_type = str(source.output_field.cast_db_type(connection))
        return backend.build_in_sql(column, "%s", sql_type), (*params, backend.encode_list(self.rhs))


class HourOf(Func):
    """A timestamp truncated to the hour. Django's TruncHour would call Python for each row on SQLite."""

    output_field = InstantField()

    def as_sql(self, compiler: Any, connection: Any, *args: Any, **extra: Any) -> Any:
        template = database.get_backend(connection.alias).build_hour_sql("%(expressions)s")
        return super().as_sql(compiler, connection, template=template)


def iterate_id_pages(rows: QuerySet[Any], page_size: int, **filters: Any) -> Iterator[list[Any]]:
    """Yield the primary keys of the `rows` that match `filters`, in ascending pages of up to `page_size`.

    It is for work that is too large for one transaction. Rows inserted during the iteration are excluded,
    so it terminates even if the work inserts more.
    """
    rows = rows.using(database.get_alias())
    table, query = database.get_queryset(rows.model), rows.query
    if query.is_sliced or query.combinator or query.distinct_fields:
        # Django would reject another filter or ordering, or it would change which rows are selected.
        all_keys = sorted(set(rows.values_list("pk", flat=True)))
        for batch in batched(all_keys, page_size, strict=False):
            yield from iterate_id_pages(table.filter(InArray("pk", batch)), page_size, **filters)
        return
    keys = rows.filter(**filters).order_by("pk").values_list("pk", flat=True).distinct()
    page = list(keys[:page_size])
    if len(page) == page_size:
        keys = keys.filter(pk__lte=table.order_by("-pk").values_list("pk", flat=True).first() or page[-1])
    while page:
        yield page
        page = list(keys.filter(pk__gt=page[-1])[:page_size]) if len(page) == page_size else []
