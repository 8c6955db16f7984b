"""Compares two stored values by value, regardless of their JSON forms. Called by `conditions`."""

import operator
from collections.abc import Callable
from datetime import date, datetime, time
from decimal import Decimal
from typing import Any

from django_flowq import json_codec, validators
from django_flowq.values import codec, descriptors
from django_flowq.values.conversions import SCALARS
from django_flowq.workflows.nodes import Node

ORDERINGS = {"gt": operator.gt, "gte": operator.ge, "lt": operator.lt, "lte": operator.le}
# For `Condition.read_as`. Each raises unless the value has that type or is a string that represents one.
_PARSERS: dict[str, Callable[[Any], Any]] = {
    "decimal": lambda value: Decimal(str(value)),
    "datetime": lambda value: datetime.fromisoformat(str(value).partition("[")[0]),
}
_SET_TYPES = ("builtins:set", "builtins:frozenset")


class _SetItems(list[Any]):
    """The items of a set, whose order in JSON is arbitrary."""


def decode_operand(node: Node) -> Any:
    """Decode the numbers, dates, times and UUIDs in `node`. An enum stays its value, and a record a dict."""
    if node.types is None:
        return node.raw
    if isinstance(node.raw, dict):
        return {name: decode_operand(member) for name, member in node.get_members().items()}
    if isinstance(node.raw, list):
        descriptor = descriptors.parse(node.types)
        is_set = descriptor is not None and descriptor.type in _SET_TYPES
        return (_SetItems if is_set else list)(map(decode_operand, node.list_items()))
    return codec.decode_scalar(node.raw, node.types)


def compare(op: str, actual: Node, expected: Node, read_as: str | None) -> bool:
    """Raises TypeError, ValueError or ArithmeticError for values that `op` cannot compare."""
    if op == "contains" and not isinstance(actual.raw, list):
        # JSON stores a numeric key as text.
        is_numeric_key = isinstance(actual.raw, dict) and is_number(expected.raw)
        return (json_codec.encode(expected.raw) if is_numeric_key else expected.raw) in actual.raw
    left, right = decode_operand(actual), decode_operand(expected)
    if op in ORDERINGS and not read_as and is_number(actual.raw) != is_number(expected.raw):
        # A Decimal that has no descriptor is text.
        read_as = "decimal"
    if read_as:
        left, right = map(_PARSERS[read_as], (left, right))
    if op in ORDERINGS:
        return bool(ORDERINGS[op](*_coerce_pair(left, right)))
    if op == "in":
        return _contains(right, left)
    if op == "contains":
        return _contains(left, right)
    return _is_equal(left, right) == (op == "eq")


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _contains(items: list[Any], value: Any) -> bool:
    return any(_is_equal(item, value) for item in items)


def _is_equal(left: Any, right: Any) -> bool:
    """Python's equality after `_coerce_pair`, except that True is not 1."""
    if isinstance(left, dict) and isinstance(right, dict):
        return left.keys() == right.keys() and all(_is_equal(item, right[key]) for key, item in left.items())
    if isinstance(left, list) and isinstance(right, list):
        if len(left) != len(right):
            return False
        if isinstance(left, _SetItems) or isinstance(right, _SetItems):
            return all(_contains(left, item) for item in right) and all(
                _contains(right, item) for item in left
            )
        return all(map(_is_equal, left, right, strict=True))
    return isinstance(left, bool) == isinstance(right, bool) and bool(operator.eq(*_coerce_pair(left, right)))


def _coerce_pair(left: Any, right: Any) -> tuple[Any, Any]:
    """Convert both values to one type. A string is parsed as the other's type, since HTTP sends only JSON."""
    try:
        pair = _coerce(left, right), _coerce(right, left)
    except json_codec.ERRORS:
        # The string is not a value of that type, so both compare as strings.
        return _format_scalar(left), _format_scalar(right)
    first, second = (validators.to_utc(value) if isinstance(value, datetime) else value for value in pair)
    return first, second


def _coerce(value: Any, other: Any) -> Any:
    if isinstance(value, str) and type(other) in SCALARS:
        return SCALARS[type(other)].decode(value)
    if isinstance(value, float) and isinstance(other, Decimal):
        return Decimal(str(value))
    if type(value) is date and isinstance(other, datetime):
        return datetime.combine(value, time(), other.tzinfo)
    return value


def _format_scalar(value: Any) -> Any:
    return SCALARS[type(value)].encode(value) if type(value) in SCALARS else value
