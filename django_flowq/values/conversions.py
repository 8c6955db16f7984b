"""Conversions for values without members: scalars, model instances and registered classes.

Called by `encoding`, `decoding` and `converters`. `register_codec` is public.
"""

import sys
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import partial
from pathlib import PurePath
from typing import Any, NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo

import msgspec
from django.apps import apps
from django.core.exceptions import ValidationError
from django.db import router
from django.db.models import CompositePrimaryKey, Model
from django.db.models.base import ModelState
from django.utils.dateparse import parse_datetime

from django_flowq import json_codec
from django_flowq.exceptions import InvalidOption

Fetch = Callable[[type[Model], Any], Model]


class Mismatch(TypeError):
    """JSON does not have the form that a descriptor or an annotation states."""


def require_type(value: Any, cls: Any, expected: str) -> Any:
    if not isinstance(value, cls):
        raise Mismatch(f"expected {expected}, got {value.__class__.__name__}")
    return value


class Conversion(NamedTuple):
    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]


def _decode_text(cls: type, raw: Any) -> Any:
    try:
        return msgspec.convert(require_type(raw, str, f"a {cls.__name__} as text"), cls)
    except msgspec.ValidationError as error:
        raise Mismatch(str(error)) from None


def encode_zoned(value: datetime | time) -> str:
    return value.isoformat().replace("+00:00", "Z") if not value.utcoffset() else value.isoformat()


def decode_zoned(cls: type, raw: Any, zone_name: str | None = None) -> Any:
    """Parse a datetime or time from ISO 8601. A bracketed zone name after it overrides `zone_name`."""
    text, _, suffix = require_type(raw, str, f"a {cls.__name__} as text").strip().partition("[")
    try:
        zone = ZoneInfo(name) if (name := suffix.removesuffix("]") or zone_name) else None
    except KeyError, OSError:
        raise ValueError("the time zone in brackets is unknown") from None
    if cls is time:
        value = _decode_text(time, text.upper())
        return value.replace(tzinfo=zone) if zone else value
    if (parsed := parse_datetime(text.upper())) is None:
        raise Mismatch("expected a date and time such as 2030-01-31T09:00:00Z")
    if not zone:
        return parsed
    local = parsed.replace(tzinfo=zone)
    # The offset selects the fold of an ambiguous local time.
    for candidate in (local, local.replace(fold=1)):
        if parsed.utcoffset() in (None, candidate.utcoffset()):
            return candidate
    return parsed.astimezone(zone) if suffix else parsed


# While freezegun is active, the global names `datetime` and `date` refer to its subclasses. These do not.
ZONED_TYPES = (datetime, time)
_FREEZEGUN_BASES: dict[str, type] = {"FakeDatetime": datetime, "FakeDate": date}

SCALARS: dict[type, Conversion] = {
    **{cls: Conversion(encode_zoned, partial(decode_zoned, cls)) for cls in ZONED_TYPES},
    **{cls: Conversion(str, partial(_decode_text, cls)) for cls in (Decimal, UUID)},
    **{
        cls: Conversion(msgspec.to_builtins, partial(_decode_text, cls))
        for cls in (date, timedelta, bytes, bytearray)
    },
}
_registered: dict[type, Conversion] = {}


def register_codec[T](cls: type[T], *, encode: Callable[[T], Any], decode: Callable[[Any], T]) -> None:
    """Let instances of `cls` be arguments, results, checkpoints, workflow context and messages.

    `encode` returns plain JSON values, and `decode` makes an equal instance from them. Neither may run a
    query. Call this in every process before the first use, for example in `AppConfig.ready`.
    """
    if not isinstance(cls, type):
        raise InvalidOption("cls", f"expected a class, got {cls!r:.80}.")
    if (
        (cls.__module__ == "builtins" and cls not in (complex, range))
        or cls in SCALARS
        or issubclass(cls, Model)
    ):
        raise InvalidOption("cls", f"{cls.__name__} has a fixed JSON form, which stored jobs depend on.")
    for option, func in (("encode", encode), ("decode", decode)):
        if not callable(func):
            raise InvalidOption(option, f"expected a function, got {func!r:.80}.")
    _registered[cls] = Conversion(encode, partial(_decode_registered, cls, decode))


def _decode_registered(cls: type, decode: Callable[[Any], Any], raw: Any) -> Any:
    try:
        return decode(raw)
    except Exception as error:
        # The JSON may come from a request, and a KeyError must not become a server error.
        raise ValueError(f"the decode function of {cls.__name__} raised {error!r}") from error


def find_freezegun_base(cls: Any) -> Any:
    """Return `datetime` or `date` if `cls` is freezegun's replacement for it, and otherwise None."""
    return _FREEZEGUN_BASES.get(cls.__name__) if getattr(cls, "__module__", "") == "freezegun.api" else None


def is_pydantic_model(cls: type) -> bool:
    pydantic = sys.modules.get("pydantic")
    return pydantic is not None and issubclass(cls, pydantic.BaseModel)


def is_unknown_to_msgspec(cls: type) -> bool:
    """Whether an annotation of `cls` must be decoded by its conversion."""
    return issubclass(cls, (PurePath, *_registered)) or is_pydantic_model(cls)


def find_conversion(cls: Any) -> Conversion | None:
    """Return the conversion for `cls`, or None for collections, records, models and unsupported classes."""
    for base in cls.__mro__:
        if base in _registered:
            return _registered[base]
    if issubclass(cls, Enum):
        return Conversion(_encode_member, partial(_decode_member, cls))
    if issubclass(cls, PurePath):
        return Conversion(str, lambda raw: cls(require_type(raw, str, "a path as text")))
    if is_pydantic_model(cls):
        return Conversion(
            lambda value: value.model_dump(mode="json", by_alias=True, round_trip=True),
            lambda raw: cls.model_validate_json(json_codec.encode(raw), by_name=True),
        )
    return SCALARS.get(cls) or _find_subclass_conversion(cls)


def _find_subclass_conversion(cls: Any) -> Conversion | None:
    if issubclass(cls, datetime):
        return Conversion(encode_zoned, lambda raw: as_subclass(cls, decode_zoned(datetime, raw)))
    if issubclass(cls, date):
        return Conversion(date.isoformat, cls.fromisoformat)
    for base, encode in ((str, str.__str__), (int, int), (float, float), (Decimal, str), (UUID, str)):
        if issubclass(cls, base):
            return Conversion(encode, cls)
    return None


def as_subclass(cls: Any, value: Any) -> Any:
    """Return the datetime or time `value` as an instance of `cls`."""
    return value if type(value) is cls else cls.combine(value.date(), value.timetz())


def _encode_member(member: Enum) -> Any:
    return json_codec.decode(json_codec.encode(member.value))


def _decode_member(cls: type[Enum], raw: Any) -> Enum:
    try:
        return cls(raw)
    except ValueError:
        # The member's value is not plain JSON, as with a Decimal or a tuple.
        for member in cls:
            if _encode_member(member) == raw:
                return member
        raise


def _get_row(model: type[Model], key: Any) -> Model:
    """Reads from the write alias, because a replica may not have the row yet."""
    return model._base_manager.using(router.db_for_write(model)).get(pk=key)


def fetch_row(model: type[Model], key: Any) -> Model:
    try:
        return _get_row(model, key)
    except model.DoesNotExist:  # type: ignore[attr-defined]
        raise ValueError(f"{model._meta.label} with key {key!r} does not exist") from None


def make_lazy_instance(model: type[Model], key: Any) -> Model:
    """Return an instance that equals the stored one. Its row is fetched only if a non-key field is read."""
    # Bypass __init__, in which many models read their fields in order to track changes.
    instance = model.__new__(model)
    fields = vars(instance)
    fields.update(_state=ModelState(), refresh_from_db=lambda **_: fields.update(vars(_get_row(model, key))))
    instance._state.adding, instance.pk = False, key
    return instance


def encode_instance(instance: Model, is_labelled: bool) -> Any:
    """Return the primary key as plain JSON, or `[label, key]` if `is_labelled`."""
    model, label = instance._meta.model, instance._meta.label
    if instance._state.adding or instance.pk is None:
        raise ValueError(f"the {label} is not saved")
    if model._meta.apps is not apps:
        raise ValueError(f"the {label} is of a migration's historical model, which a worker cannot fetch")
    if router.db_for_write(model, instance=instance) != router.db_for_write(model):
        raise ValueError(f"the {label} would be fetched from another database than it came from")
    key = instance.pk if type(instance.pk) is int else json_codec.decode(json_codec.encode(instance.pk))
    return [label, key] if is_labelled else key


def decode_instance(cls: type[Model], is_labelled: bool, raw: Any, fetch: Fetch) -> Model:
    model = cls
    try:
        if is_labelled:
            label, raw = require_type(raw, list, "a model's label and key")
            model = apps.get_model(require_type(label, str, "a model's label"))
        key = _decode_key(
            model._meta.pk, require_type(raw, int | str | list, f"the key of a {model.__name__}")
        )
    except ValidationError, LookupError, ValueError:
        raise Mismatch(f"expected the key of a {cls.__name__}") from None
    if not issubclass(model, cls):
        raise Mismatch(f"expected a {cls.__name__}, got {model.__name__}")
    return fetch(model, key)


def _decode_key(field: Any, raw: Any) -> Any:
    if not isinstance(field, CompositePrimaryKey):
        return field.to_python(raw)
    parts = zip(field.fields, require_type(raw, list, "a composite key"), strict=True)
    return tuple(_decode_key(part, item) for part, item in parts)
