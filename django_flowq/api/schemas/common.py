"""Field types and base structs that the other schema modules share."""

import re
from collections.abc import Iterable
from datetime import datetime
from typing import Annotated, Any, overload

import msgspec
from msgspec import Meta

from django_flowq import validators
from django_flowq.exceptions import InvalidOption

Name = Annotated[str, Meta(min_length=1, max_length=validators.MAX_NAME_LENGTH)]
Seconds = Annotated[int, Meta(ge=0, le=validators.MAX_INTEGER)]
TimeoutSeconds = Annotated[int, Meta(ge=1, le=validators.MAX_INTEGER)]
# A string, so that `parse_timestamp` can accept several formats and report its own errors.
Timestamp = Annotated[str, Meta(extra_json_schema={"format": "date-time"})]
TenantId = Annotated[str, Meta(description="For a caller who sees every tenant: the one that this is about.")]
JsonObject = dict[str, Any]

MAX_BATCH_SIZE = 1_000
# An unescaped "+" in a query string arrives as a space.
_UNESCAPED_PLUS = re.compile(r"(?<=:\d\d) (?=\d\d:?\d\d$)|(?<=\.\d{3}) (?=\d)|(?<=\.\d{6}) (?=\d)")


class Input(msgspec.Struct, forbid_unknown_fields=True, frozen=True, kw_only=True):
    """Base of all request structs.

    Unknown fields are rejected, because ignoring a typo changes the request.
    """


class EmptyInput(Input, frozen=True, kw_only=True):
    """The body or query string of a write that takes none."""


class Selection(Input, frozen=True, kw_only=True):
    queue: Name | None = None
    task_name: Name | None = None
    tenant_id: TenantId | None = None
    created_after: Annotated[Timestamp, Meta(description="Inclusive.")] | None = None
    created_before: Annotated[Timestamp, Meta(description="Exclusive.")] | None = None


class BulkSelection(Selection, frozen=True, kw_only=True):
    limit: Annotated[int, Meta(ge=1, le=MAX_BATCH_SIZE, description="Oldest first; 100 if unset.")] | None = (
        None
    )


class Page(msgspec.Struct, kw_only=True):
    limit: int
    offset: int
    has_more: bool
    next_cursor: str | None
    total: int | None


def build_enum_meta(choices: Iterable[str]) -> Meta:
    """Return enum metadata for a string that a choice validator checks, ignoring case and whitespace."""
    return Meta(extra_json_schema={"enum": list(choices)})


def parse_timestamp(field: str, text: str) -> datetime:
    try:
        timestamp = datetime.fromisoformat(_UNESCAPED_PLUS.sub("+", text.strip().upper()))
    except ValueError:
        raise InvalidOption(field, f"expected a time like 2030-01-31T09:00:00Z, got {text!r:.80}.") from None
    if timestamp.tzinfo is None:
        raise InvalidOption(field, f"{text!r:.80} has no time zone. Write it like 2030-01-31T09:00:00Z.")
    validators.validate_datetime_or_delay(field, timestamp)
    return validators.to_utc(timestamp)


@overload
def serialize_time(stored: datetime) -> datetime: ...
@overload
def serialize_time(stored: None) -> None: ...
def serialize_time(stored: datetime | None) -> datetime | None:
    return stored and validators.to_utc(stored)


def serialize_result(value: Any) -> JsonObject | None:
    """Wrap a non-object result as {"value": ...}, because clients accept only objects."""
    return value if value is None or isinstance(value, dict) else {"value": value}
