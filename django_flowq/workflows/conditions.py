"""Ref, a path into a workflow's context, and Condition, the test that `when=` accepts.

Flow and the API build them, `validation` checks them, and `steps` evaluates them.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import datetime
from decimal import Decimal
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec import UNSET

from django_flowq import json_codec, validators
from django_flowq.exceptions import InvalidOption, InvalidWorkflow, suggest_name
from django_flowq.tasks.task import Deferred
from django_flowq.values import codec, descriptors
from django_flowq.values.codec import Encoded
from django_flowq.workflows.comparing import ORDERINGS, compare, decode_operand, is_number
from django_flowq.workflows.nodes import Node

MAX_DEPTH = 32
MISSING: Any = UNSET

_GROUPS = ("all", "any", "not")
_validate_operator = validators.build_choice_validator("eq", "ne", *ORDERINGS, "exists", "contains", "in")


class Condition(msgspec.Struct, frozen=True, omit_defaults=True):
    """Created by comparing a Ref, and combined with `&`, `|` and `~`."""

    op: str
    path: str = ""
    value: Any = None
    members: tuple[Condition, ...] = ()
    read_as: str | None = None
    # Whether a path that is absent from an existing value is an error. Only a Ref sets it.
    is_required: bool = False
    # JSON text: the value to test if the path is absent.
    default: str | None = None
    value_types: str | None = None
    default_types: str | None = None

    def __and__(self, other: Any) -> Condition:
        return self._combine("all", other)

    def __or__(self, other: Any) -> Condition:
        return self._combine("any", other)

    def __invert__(self) -> Condition:
        return Condition("not", members=(self,))

    def __bool__(self) -> bool:
        raise InvalidWorkflow(
            "A condition has no value until its step is ready. Write &, | and ~ for and, or and not, "
            "with each comparison in brackets: (Ref('a.x') > 1) & (Ref('a.x') < 5)."
        )

    def _combine(self, op: str, other: Any) -> Condition:
        sides = (self, to_condition(other))
        members = (side.members if side.op == op and not side.path else [side] for side in sides)
        return Condition(op, members=tuple(member for group in members for member in group))


def to_condition(value: Any) -> Condition:
    """Return a Condition unchanged, or the truth test of a Ref."""
    if isinstance(value, Condition):
        return value
    if not isinstance(value, Ref):
        raise InvalidWorkflow(
            f"A condition compares a Ref, such as Ref('charge.risk') > 0.8. Got a {type(value).__name__}."
        )
    return value.is_true()


def build_comparison(path: str, op: str, value: Any) -> Condition:
    read_as = "decimal" if isinstance(value, Decimal) else "datetime" if isinstance(value, datetime) else None
    constant = Node.parse(*_encode_constant(f"The value compared with {path!r:.80}", value))
    read_as = read_as if op in ("eq", "ne", *ORDERINGS) else None
    return Condition(op, path, constant.raw, read_as=read_as, value_types=constant.types)


def _encode_constant(subject: str, value: Any) -> Encoded:
    try:
        encoded = codec.encode(value)
    except json_codec.ERRORS as error:
        raise InvalidWorkflow(f"{subject} must be a constant: {error}.") from None
    if descriptors.has_models(encoded.types):
        raise InvalidWorkflow(f"{subject} must be a constant, not a model instance. Use its primary key.")
    return encoded


def build_truth_test(path: str) -> Condition:
    """Return a group with a path, which tests that value's truth. Its members are the equivalent for JSON."""
    is_falsy = build_comparison(path, "in", [False, 0, "", [], {}])
    return Condition("all", path, members=(Condition("exists", path), ~is_falsy))


def require_path(condition: Condition, default: Any) -> Condition:
    """Return `condition` set to test `default` if its path is absent, or to fail if `default` is MISSING."""
    if default is MISSING:
        return msgspec.structs.replace(condition, is_required=True)
    text, types = _encode_constant(f"The default of Ref({condition.path!r:.80})", default)
    return msgspec.structs.replace(condition, default=text, default_types=types)


def parse_condition(source: Any, field: str = "when", depth: int = 0) -> Condition:
    """Read {"path", "op", "value"}, {"all": [...]}, {"any": [...]} or {"not": {...}}."""
    if not isinstance(source, Mapping) or depth > MAX_DEPTH:
        raise InvalidOption(field, f"expected an object, nested at most {MAX_DEPTH} levels deep.")
    known_keys = ("path", "op", "value", *_GROUPS)
    for key in source:
        if key not in known_keys:
            raise InvalidOption(field, f"unknown key {key!r:.80}. {suggest_name(key, known_keys)}")
    match [key for key in ("path", *_GROUPS) if source.get(key) is not None]:
        case ["path"]:
            has_value = source.get("value") is not None
            op = _validate_operator(f"{field}.op", source.get("op") or ("eq" if has_value else "exists"))
            return build_comparison(source["path"], op, source.get("value"))
        case ["not"]:
            return ~parse_condition(source["not"], f"{field}.not", depth + 1)
        case [group] if isinstance(source[group], list):
            members = (parse_condition(member, f"{field}.{group}", depth + 1) for member in source[group])
            return Condition(group, members=tuple(members))
    raise InvalidOption(field, "expected exactly one of path, not, or a list under all or any.")


def serialize_condition(condition: Condition) -> dict[str, Any]:
    if condition.op == "not":
        return {"not": serialize_condition(condition.members[0])}
    if condition.op in _GROUPS:
        return {condition.op: [serialize_condition(member) for member in condition.members]}
    leaf = {"path": condition.path, "op": condition.op}
    return leaf if condition.op == "exists" else leaf | {"value": condition.value}


def iterate_comparisons(condition: Condition, depth: int = 0) -> Iterator[Condition]:
    """Yield the comparisons in `condition`. Raises InvalidOption for one that could never be evaluated."""
    op, value = condition.op, condition.value
    if depth > MAX_DEPTH:
        raise InvalidOption("when", f"expected a condition nested at most {MAX_DEPTH} levels deep.")
    if op in _GROUPS and condition.path:
        yield condition
        return
    if op in _GROUPS:
        if not condition.members:
            raise InvalidOption("when", f"{op} needs at least one condition.")
        for member in condition.members:
            yield from iterate_comparisons(member, depth + 1)
        return
    if _validate_operator("when", op) in ORDERINGS and not (is_number(value) or isinstance(value, str)):
        raise InvalidOption(
            "when", f"{op} needs a number or text to compare with, got {_describe_type(value)}."
        )
    if op == "in" and not isinstance(value, list):
        raise InvalidOption("when", f"in needs a list, got {_describe_type(value)}.")
    yield condition


def evaluate_condition(condition: Condition, read: Callable[[str, bool], Node | None]) -> bool:
    """`read(path, is_required)` returns None if absent. Raises ValueError for incomparable values."""
    optional_paths = {leaf.path for leaf in iterate_comparisons(condition) if leaf.op == "exists"}

    def evaluate(part: Condition) -> bool:
        if not part.path:
            outcomes = map(evaluate, part.members)
            return any(outcomes) if part.op == "any" else all(outcomes) == (part.op == "all")
        actual = read(part.path, part.is_required and part.path not in optional_paths)
        if actual is None and part.default is not None:
            actual = Node.parse(part.default, part.default_types)
        return _evaluate_leaf(part, actual)

    return evaluate(condition)


def _evaluate_leaf(condition: Condition, actual: Node | None) -> bool:
    op, expected = condition.op, condition.value
    if actual is None or actual.raw is None:
        is_equal = actual is not None and (expected is None or (op == "in" and None in expected))
        return not is_equal if op == "ne" else is_equal and op in ("eq", "in")
    if condition.members:
        return bool(decode_operand(actual))
    try:
        return op == "exists" or compare(op, actual, Node(expected, condition.value_types), condition.read_as)
    except TypeError, ValueError, ArithmeticError:
        actual_type, expected_type = _describe_type(codec.decode_scalar(*actual)), _describe_type(expected)
        raise ValueError(
            f"its condition cannot test {actual_type} at {condition.path!r} with {op} and {expected_type}"
        ) from None


def _describe_type(value: Any) -> str:
    return "None" if value is None else f"a value of type {type(value).__name__}"


if TYPE_CHECKING:
    # Type checkers accept an instance of a subclass of Any for any parameter.
    _AnyArgument = Any
else:
    _AnyArgument = object


class Ref(Deferred, _AnyArgument):  # type: ignore[misc]
    """A dotted path into the workflow's context, read when its step is ready.

    It stands for a whole argument or for a fan-out's list, and comparing it makes a condition.
    If the path is absent, `default` is used; without one the step fails.
    """

    def __init__(self, path: str, *, default: Any = MISSING) -> None:
        self.path = path
        self.default = default

    def __repr__(self) -> str:
        return f"Ref({self.path!r})"

    def exists(self) -> Condition:
        """True if the path leads to a value other than None."""
        return Condition("exists", self.path)

    def is_true(self) -> Condition:
        """True if the value is truthy. A bare Ref as a condition means this."""
        return require_path(build_truth_test(self.path), self.default)

    def is_in(self, choices: Iterable[Any]) -> Condition:
        """True if the value equals one of `choices`."""
        return self._compare("in", choices if isinstance(choices, str) else list(choices))

    def contains(self, part: Any) -> Condition:
        """True if the list has this element, the text this substring, or the dict this key."""
        return self._compare("contains", part)

    def __eq__(self, value: Any) -> Condition:  # type: ignore[override]
        return self._compare("eq", value)

    def __ne__(self, value: Any) -> Condition:  # type: ignore[override]
        return self._compare("ne", value)

    def __gt__(self, value: Any) -> Condition:
        return self._compare("gt", value)

    def __ge__(self, value: Any) -> Condition:
        return self._compare("gte", value)

    def __lt__(self, value: Any) -> Condition:
        return self._compare("lt", value)

    def __le__(self, value: Any) -> Condition:
        return self._compare("lte", value)

    def __and__(self, other: Any) -> Condition:
        return self.is_true() & to_condition(other)

    def __or__(self, other: Any) -> Condition:
        return self.is_true() | to_condition(other)

    def __invert__(self) -> Condition:
        return ~self.is_true()

    def __bool__(self) -> bool:
        return bool(self.exists())

    __hash__ = object.__hash__

    def _compare(self, op: str, value: Any) -> Condition:
        return require_path(build_comparison(self.path, op, value), self.default)
