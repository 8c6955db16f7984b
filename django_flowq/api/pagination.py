"""Filtering and keyset pagination for the list views. Ids increase with time, so they give the order."""

from collections.abc import Callable, Collection, Mapping
from typing import Annotated, Any
from uuid import UUID

from django.db.models import Model, QuerySet
from django.utils.http import urlsafe_base64_decode, urlsafe_base64_encode
from msgspec import Meta

from django_flowq import validators
from django_flowq.api.callers import Caller, parse_primary_key
from django_flowq.api.errors import ApiError
from django_flowq.api.schemas.common import Selection, build_enum_meta, parse_timestamp
from django_flowq.db import database, querysets, sizes
from django_flowq.tenancy import filter_by_tenant

_ORDERS = ("created_at DESC", "created_at ASC")
_MAX_OFFSET = 1_000_000
_COLUMNS = {"queue": "queue_name", "task_name": "task_name"}


class ListQuery(Selection, frozen=True, kw_only=True):
    """The parameters of every list. A filter that does not apply to a list gets 400."""

    status: Annotated[str, Meta(description="Jobs and workflows.")] | None = None
    replayed: Annotated[bool, Meta(description="Dead letters.")] | None = None
    limit: Annotated[int, Meta(ge=1, le=100)] = 50
    offset: Annotated[int, Meta(ge=0, le=_MAX_OFFSET, description="Ignored beside a cursor.")] = 0
    cursor: Annotated[str, Meta(description="The next_cursor of the page before.")] | None = None
    order_by: Annotated[str, build_enum_meta(_ORDERS)] | None = None
    include_total: bool = False


def reject_filters(query: ListQuery, *names: str) -> None:
    """Refuse the request if it has any of the filters `names`, which its list does not support."""
    for name in names:
        if getattr(query, name) is not None:
            raise ApiError(400, f"{name}: this filter does not apply to this list.")


def filter_rows[M: Model](
    caller: Caller, model: type[M], selection: Selection, name_filters: Collection[str] = tuple(_COLUMNS)
) -> QuerySet[M]:
    """Return the caller's rows that match `selection`.

    `name_filters` is those of `queue` and `task_name` that `model` has.
    """
    lookups: dict[str, Any] = {
        _COLUMNS[name]: validators.validate_name(name, text)
        for name in name_filters
        if (text := getattr(selection, name))
    }
    for name, lookup in (("created_after", "created_at__gte"), ("created_before", "created_at__lt")):
        if (text := getattr(selection, name)) is not None:
            lookups[lookup] = parse_timestamp(name, text)
    return filter_by_tenant(database.get_queryset(model), caller.resolve_tenant(selection.tenant_id)).filter(
        **lookups
    )


def paginate[M: Model](
    rows: QuerySet[M],
    query: ListQuery,
    measure_related: Callable[[list[Any]], Mapping[Any, int]] | None = None,
) -> tuple[list[M], dict[str, Any]]:
    """Return one page, bounded by `query.limit` and MAX_BYTES, and its pagination fields.

    `measure_related` returns the bytes that the response adds to each row from other tables, by key.
    """
    order, offset, remaining_rows = _parse_order(query.order_by), query.offset, rows
    if query.cursor is not None:
        cursor_order, last_id = _decode_cursor(query.cursor, rows.model)
        if order not in (None, cursor_order):
            raise ApiError(400, "cursor: it comes from a list in the other order.")
        order, offset = cursor_order, 0
        remaining_rows = rows.filter(pk__gt=last_id) if order == "asc" else rows.filter(pk__lt=last_id)
    ordered = remaining_rows.order_by("pk" if order == "asc" else "-pk")
    row_bytes = sizes.measure_rows(ordered[offset : offset + query.limit + 1])
    candidates = list(row_bytes)[: query.limit]
    related_bytes = measure_related(candidates) if measure_related else {}
    keys = next(sizes.split_by_size(candidates, lambda key: row_bytes[key] + related_bytes.get(key, 0)), [])
    has_more = len(row_bytes) > len(keys)
    return list(ordered.filter(querysets.InArray("pk", keys))), {
        # The limit that was applied, so that `offset + limit` is always the next page's offset.
        "limit": len(keys) if has_more else query.limit,
        "offset": offset,
        "has_more": has_more,
        "next_cursor": _encode_cursor(order or "desc", rows.model, keys[-1]) if has_more else None,
        "total": rows.count() if query.include_total else None,
    }


def _parse_order(text: str | None) -> str | None:
    if text is None:
        return None
    return str(
        validators.build_choice_validator(*map(str.lower, _ORDERS))(
            "order_by", " ".join(text.split())
        ).split()[1]
    )


def _encode_cursor(order: str, model: type[Model], last_key: UUID | int) -> str:
    return urlsafe_base64_encode(f"{model._meta.model_name} {order} {last_key}".encode())


def _decode_cursor(cursor: str, model: type[Model]) -> tuple[str, UUID | int]:
    try:
        name, order, last_id = urlsafe_base64_decode(cursor).decode().split()
        if name == model._meta.model_name and order in ("asc", "desc"):
            return order, parse_primary_key(model, last_id)
    except ValueError:
        pass
    raise ApiError(400, "cursor: expected the next_cursor of an earlier page of this list.")
