"""Derives limit keys from a call's arguments, for `limits.keys` and `limits.deduplication`.

Keys are stored as digests, so they do not reveal argument values.
"""

import hashlib
import re
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from decimal import Decimal
from enum import Enum
from typing import Any

import msgspec
from django.db.models import Model

from django_flowq.exceptions import InvalidOption, suggest_name
from django_flowq.tasks.arguments import Arguments
from django_flowq.tasks.limits import Key
from django_flowq.values import conversions, records, type_hints
from django_flowq.values.encoding import get_class_name

DIGEST_LENGTH = 20
# The canonical form of a number.
_NUMBER = re.compile(r"-?(\d+(\.\d+)?(E[+-]\d+)?|Infinity|s?NaN)")

KeyReader = Callable[[Mapping[str, Any]], Any]


def build_key_reader(option: str, key: Key, arguments: Arguments) -> KeyReader:
    """Return a function from a call's arguments to its key. Raises if `key` uses an unknown argument."""
    parameters = arguments.parameters

    def get_value(values: Mapping[str, Any], name: str) -> Any:
        return values[name] if name in values or name not in parameters else parameters[name].default

    def check_name(name: str) -> None:
        if name not in parameters and not arguments.has_var_keyword:
            raise InvalidOption(
                option, f"its key needs an argument {name!r}. {suggest_name(name, parameters)}"
            )

    if isinstance(key, str):
        check_name(key)
        return lambda values: get_value(values, key)

    def get_all_values(values: Mapping[str, Any]) -> dict[str, Any]:
        return {name: get_value(values, name) for name in (*parameters, *values)}

    if key is None:
        return get_all_values
    key_parameters = type_hints.get_signature(key).parameters.values()
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in key_parameters):
        return lambda values: key(**get_all_values(values))
    names = [
        parameter.name
        for parameter in key_parameters
        if parameter.name in parameters or parameter.default is parameter.empty
    ]
    for name in names:
        check_name(name)
    return lambda values: key(**{name: get_value(values, name) for name in names})


def compute_digest(*parts: Any) -> str:
    return hashlib.blake2b(repr(parts).encode(errors="replace"), digest_size=DIGEST_LENGTH // 2).hexdigest()


def canonicalize_key(key: Any) -> Any:
    """Return one canonical form for equivalent keys, such as a model instance, its id and that id as a
    string.

    This suits limits that only delay jobs. A limit that drops jobs must use `add_types`.
    """
    if isinstance(key, Enum):
        return canonicalize_key(key.value)
    if key is None or type(key) is str:
        return key
    if type(key) is int:
        return str(key)
    if isinstance(key, Model):
        return canonicalize_key(key.pk)
    if isinstance(key, Mapping):
        return sorted(
            ((canonicalize_key(name), canonicalize_key(item)) for name, item in key.items()), key=repr
        )
    if isinstance(key, set | frozenset):
        return sorted(map(canonicalize_key, key), key=repr)
    if isinstance(key, list | tuple):
        return [canonicalize_key(item) for item in key]
    if isinstance(key, datetime) and key.tzinfo:
        return key.astimezone(UTC).isoformat()
    if isinstance(key, Decimal | float):
        return _format_decimal(Decimal(str(key)))
    if isinstance(key, str | int):
        return "".join(str(key))
    return canonicalize_key(msgspec.to_builtins(key, enc_hook=_encode_object))


def add_types(key: Any) -> Any:
    """Like `canonicalize_key`, with a class name added wherever different values would collide.

    None, numbers, non-numeric strings, and tuples and dicts of those keep their canonical form.
    """
    cls = key.__class__
    if key is None or cls in (int, float, Decimal):
        return canonicalize_key(key)
    if isinstance(key, str) and not isinstance(key, Enum):
        return {"str": canonicalize_key(key)} if _NUMBER.fullmatch(key) else canonicalize_key(key)
    if isinstance(key, Model):
        return {key._meta.concrete_model._meta.label: canonicalize_key(key)}  # type: ignore[union-attr]
    if isinstance(key, Mapping):
        return sorted(((add_types(name), add_types(item)) for name, item in key.items()), key=repr)
    if isinstance(key, set | frozenset):
        return {"set": sorted(map(add_types, key), key=repr)}
    if cls is tuple and key:
        return [add_types(item) for item in key]
    if isinstance(key, list | tuple):
        return {get_class_name(cls): [add_types(item) for item in key]}
    if (layout := records.find_layout(cls)) and not conversions.find_conversion(cls):
        return {get_class_name(cls): add_types(records.read_fields(key, layout))}
    is_converted = conversions.is_unknown_to_msgspec(cls)
    return {get_class_name(cls): add_types(_encode_object(key)) if is_converted else canonicalize_key(key)}


def _format_decimal(number: Decimal) -> str:
    if number.is_zero():
        return "0"
    # In fixed-point notation, 1E+999999999 would exhaust memory.
    if abs(number.adjusted()) > 100:
        return str(number)
    integer_part, _, fraction = f"{number:f}".partition(".")
    return f"{integer_part}.{fraction.rstrip('0')}".rstrip(".")


def _encode_object(value: Any) -> Any:
    if isinstance(value, Model):
        return value.pk
    if conversion := conversions.find_conversion(type(value)):
        return conversion.encode(value)
    raise TypeError(f"a {type(value).__name__} cannot be a key")
