"""Type descriptors: the type information of a value that plain JSON loses.

`codec.encode` derives one from a value. It is stored as text, called `types`, in a nullable column beside
the JSON, and is None for a plain JSON value. It holds class, field and time zone names, and no user data:
the members of a dict are described by index, not by key. It names classes that a worker imports, so never
accept one from a request.

`split`, `select`, `compose_dict` and `compose_list` decompose and compose values in their JSON
form. They import no class and run no query.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec

DICT, LIST = "builtins:dict", "builtins:list"
# The `type` of a model instance, whose `option` is the model's label. Its JSON is a key, or [label, key].
MODEL, LABELLED_MODEL = "model", "labelled model"
# The `type` of a dict key that is a number, which JSON stores as text. Its one item describes the number.
NUMBER_KEY = "number key"


class Descriptor(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    # "module:qualified name" of a class, or one of the constants of this module.
    type: str
    # A time zone's name, a model's label, or the name of a defaultdict's factory.
    option: str | None = None
    # Members by name, for records and arguments. Plain JSON members are left out.
    fields: tuple[tuple[str, Descriptor], ...] = ()
    # Members by index: the distinct descriptors and, if there are several, the index of each member's.
    items: tuple[Descriptor | None, ...] = ()
    indexes: tuple[int, ...] = ()
    # A dict's keys, described as a list.
    keys: Descriptor | None = None


# Plain JSON that an annotation would convert, such as an int for a `float` parameter, and must not.
LITERAL = Descriptor("json")

_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(Descriptor).decode


def serialize(descriptor: Descriptor | None) -> str | None:
    return None if descriptor is None else _encode(descriptor).decode()


def parse(types: str | None) -> Descriptor | None:
    return _decode(types) if types else None


def describe_items(type_name: str, members: Sequence[Descriptor | None], raw: Iterable[Any]) -> Descriptor:
    """Return a collection's descriptor. Null matches any descriptor, so it does not make `members` mixed."""
    indexes_by_descriptor: dict[Descriptor | None, int] = {}
    indexes = [
        0 if value is None else indexes_by_descriptor.setdefault(member, len(indexes_by_descriptor))
        for member, value in zip(members, raw, strict=True)
    ]
    items = tuple(indexes_by_descriptor) if any(indexes_by_descriptor) else ()
    return Descriptor(type_name, items=items, indexes=tuple(indexes) if len(items) > 1 else ())


def split(types: str | None, raw: list[Any] | dict[str, Any]) -> list[str | None]:
    """Return the types of each item of the JSON array `raw`, or each value of the JSON object, in order."""
    descriptor = parse(types) or Descriptor(LIST)
    if descriptor.fields and isinstance(raw, dict):
        fields = dict(descriptor.fields)
        return [serialize(fields.get(name)) for name in raw]
    items = [serialize(item) for item in descriptor.items]
    if len(items) == 1:
        return items * len(raw)
    # The lengths differ if `raw` was edited after it was described.
    is_current = len(descriptor.indexes) == len(raw)
    return [items[index] for index in descriptor.indexes] if is_current else [None] * len(raw)


def select(types: str | None, raw: list[Any] | dict[str, Any], key: str | int) -> str | None:
    """Return the types of `raw[key]`, which must exist. Linear in `len(raw)`: use `split` for all members."""
    if types is None:
        return None
    return split(types, raw)[list(raw).index(str(key)) if isinstance(raw, dict) else int(key)]


def compose_dict(members: Mapping[str, str | None]) -> str | None:
    """Return the types of a JSON object, such as a payload, from those of its members. Names are stored."""
    fields = tuple((name, _decode(types)) for name, types in members.items() if types)
    return serialize(Descriptor(DICT, fields=fields)) if fields else None


def compose_list(members: Sequence[str | None]) -> str | None:
    """Return the types of a JSON array from those of its items."""
    if not any(members):
        return None
    parsed = {types: parse(types) for types in set(members)}
    return serialize(describe_items(LIST, [parsed[types] for types in members], [True] * len(members)))


def has_models(types: str | None) -> bool:
    """Whether decoding the value runs a query."""
    return types is not None and any(f'"type":"{name}"' in types for name in (MODEL, LABELLED_MODEL))
