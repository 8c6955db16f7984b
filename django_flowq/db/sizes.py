"""The byte limit of claims, pages and buffers, for every reader of payloads and results.

Rows are measured in the database, without loading their values.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import batched
from operator import itemgetter
from typing import Any

from django.db.models import CharField, Func, IntegerField, JSONField, Model, QuerySet, TextField

from django_flowq.db import database, querysets

MAX_BYTES = 16_000_000
"""A claim, page or buffer takes no further item once it holds this many bytes, so its first always fits."""

_MAX_PAGE_ROWS = 500


def build_size_sql(*columns: str) -> str:
    """Return an expression for the total bytes of the text `columns`, in which NULL counts as 0."""
    lengths = map(database.get_backend().build_byte_length_sql, columns)
    return f"({' + '.join(f'coalesce({length}, 0)' for length in lengths)})"


def build_size_expression(*columns: str) -> Func:
    """Return `build_size_sql` as an expression for a queryset."""
    return Func(template=build_size_sql(*columns), output_field=IntegerField())


def measure_rows(rows: QuerySet[Any]) -> dict[Any, int]:
    """Return the bytes in the text and JSON columns of each of `rows`, by primary key and in their order."""
    options = rows.model._meta
    fields = (
        field for field in options.concrete_fields if isinstance(field, CharField | TextField | JSONField)
    )
    size = build_size_expression(*(f'{options.db_table}."{field.column}"' for field in fields))
    return dict(rows.values_list("pk", size))


def load_pages[M: Model](rows: QuerySet[M], limit: int | None = None) -> Iterator[list[M]]:
    """Yield the first `limit` of `rows`, in their order, in pages that are bounded in rows and in bytes."""
    row_bytes = measure_rows(rows[:limit])
    for batch in batched(row_bytes, _MAX_PAGE_ROWS, strict=False):
        for keys in split_by_size(batch, row_bytes.__getitem__):
            yield list(rows.filter(pk__in=keys))


def split_by_size[T](items: Iterable[T], get_size: Callable[[T], int]) -> Iterator[list[T]]:
    """Split `items` into consecutive chunks, each of which ends with the item that reaches MAX_BYTES."""
    chunk: list[T] = []
    byte_count = 0
    for item in items:
        chunk.append(item)
        if (byte_count := byte_count + get_size(item)) >= MAX_BYTES:
            yield chunk
            chunk, byte_count = [], 0
    if chunk:
        yield chunk


def paginate_by_size[M: Model](model: type[M], keys: Iterable[Any], *columns: str) -> Iterator[QuerySet[M]]:
    """Yield querysets for the primary `keys`, each bounded in rows and in the bytes of `columns`."""
    rows = database.get_queryset(model).order_by("pk")
    for batch in batched(keys, _MAX_PAGE_ROWS, strict=False):
        selected = rows.filter(querysets.InArray("pk", batch))
        if len(batch) == 1:
            yield selected
            continue
        for chunk in split_by_size(
            selected.values_list("pk", build_size_expression(*columns)), itemgetter(1)
        ):
            yield rows.filter(querysets.InArray("pk", map(itemgetter(0), chunk)))
