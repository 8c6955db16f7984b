"""Node: a stored value that the engine decomposes and recomposes without decoding it.

So moving a value between steps imports none of the project's classes and fetches no model instance.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from django_flowq import json_codec
from django_flowq.db import database
from django_flowq.values import descriptors
from django_flowq.values.codec import Encoded

_LITERAL_TYPES = descriptors.serialize(descriptors.LITERAL)


class Node(NamedTuple):
    """Parsed JSON and its type descriptor."""

    raw: Any
    types: str | None = None

    @classmethod
    def parse(cls, text: str, types: str | None) -> Node:
        return cls(json_codec.decode(text), types)

    @classmethod
    def compose(cls, members: Mapping[str, Node]) -> Node:
        raw = {name: member.raw for name, member in members.items()}
        return cls(raw, descriptors.compose_dict({name: member.types for name, member in members.items()}))

    def serialize(self) -> Encoded:
        return Encoded(database.encode_json(self.raw), self.types)

    def as_argument(self) -> Node:
        """The value for another task's parameter, whose annotation decodes it if it is plain JSON."""
        return Node(self.raw) if self.types == _LITERAL_TYPES else self

    def list_items(self) -> list[Node]:
        """The items of an array, or the values of an object."""
        items = self.raw.values() if isinstance(self.raw, dict) else self.raw
        return list(map(Node, items, descriptors.split(self.types, self.raw), strict=True))

    def get_members(self) -> dict[str, Node]:
        return dict(zip(self.raw, self.list_items(), strict=True))

    def select(self, keys: Iterable[str]) -> Node | None:
        """Return the value at the path `keys`, where a number indexes an array, or None if absent."""
        raw, types = self
        for key in keys:
            index: Any = key
            if isinstance(raw, list) and (digits := key.removeprefix("-")).isascii() and digits.isdigit():
                if not -len(raw) <= (index := int(key)) < len(raw):
                    return None
            elif not (isinstance(raw, dict) and key in raw):
                return None
            raw, types = raw[index], descriptors.select(types, raw, index)
        return Node(raw, types)
