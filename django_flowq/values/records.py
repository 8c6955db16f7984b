"""Reads and builds dataclasses, attrs classes, named tuples and msgspec structs, for the codec."""

import dataclasses
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec


class Field(NamedTuple):
    attribute: str
    json_name: str
    # The constructor's parameter, or None if the constructor does not take the field.
    parameter: str | None


class Layout(NamedTuple):
    """A record's JSON form."""

    fields: tuple[Field, ...]
    is_array: bool = False
    # A tagged struct's tag, by its JSON name. It comes before the fields.
    tag: frozendict[str, Any] = frozendict()


@lru_cache(maxsize=1024)
def find_layout(cls: Any, by_attribute: bool = False) -> Layout | None:
    """Return the layout that msgspec reads or, with `by_attribute`, an object of the constructor's fields."""
    if by_attribute and (layout := find_layout(cls)):
        return Layout(
            tuple(field._replace(json_name=field.attribute) for field in layout.fields if field.parameter)
        )
    if dataclasses.is_dataclass(cls):
        fields = dataclasses.fields(cls)
        return Layout(
            tuple(Field(field.name, field.name, field.name if field.init else None) for field in fields)
        )
    if (attributes := getattr(cls, "__attrs_attrs__", None)) is not None:
        return Layout(
            tuple(Field(field.name, field.name, field.alias if field.init else None) for field in attributes)
        )
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return Layout(tuple(Field(name, name, name) for name in cls._fields), is_array=True)
    if issubclass(cls, msgspec.Struct):
        config, names = cls.__struct_config__, cls.__struct_fields__
        tag = frozendict({config.tag_field: config.tag} if config.tag_field else {})
        return Layout(
            tuple(map(Field, names, cls.__struct_encode_fields__, names, strict=True)), config.array_like, tag
        )
    return None


def read_fields(record: Any, layout: Layout) -> dict[str, Any]:
    """Return the values by attribute, omitting those that are unset."""
    values = {field.attribute: getattr(record, field.attribute, msgspec.UNSET) for field in layout.fields}
    return {name: value for name, value in values.items() if value is not msgspec.UNSET}


def build_record(cls: Any, layout: Layout, values: dict[str, Any]) -> Any:
    """Build an instance from `values` by attribute. A missing field takes its default."""
    present_fields = [field for field in layout.fields if field.attribute in values]
    record = cls(**{field.parameter: values[field.attribute] for field in present_fields if field.parameter})
    for field in present_fields:
        if not field.parameter:
            # As the __init__ of a frozen dataclass does.
            object.__setattr__(record, field.attribute, values[field.attribute])
    return record
