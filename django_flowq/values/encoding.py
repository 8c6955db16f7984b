"""Converts a value to plain JSON values and a type descriptor. Called through `codec`."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from datetime import datetime, time
from functools import lru_cache
from pkgutil import resolve_name
from typing import Any

import msgspec
from django.db.models import Model
from django.utils.functional import Promise
from django.utils.safestring import SafeString

from django_flowq import json_codec
from django_flowq.values import conversions, descriptors, records
from django_flowq.values.conversions import SCALARS, Conversion, make_lazy_instance
from django_flowq.values.converters import ANY, JSON_SCALARS, Converter
from django_flowq.values.descriptors import LITERAL, Descriptor

Dumped = tuple[Any, Descriptor | None]
Fields = tuple[tuple[str, Descriptor], ...]

SEQUENCES = (list, tuple, set, frozenset)
MAPPINGS = (dict, frozendict)
# The classes in `serializer.data` and `serializer.errors`. By name, because importing them needs settings.
_REST_FRAMEWORK_BASES: dict[str, Callable[[Any], Any]] = {
    "rest_framework.utils.serializer_helpers:ReturnDict": dict,
    "rest_framework.utils.serializer_helpers:ReturnList": list,
    "rest_framework.exceptions:ErrorDetail": str.__str__,
}


class Unencodable(ValueError):
    """A value cannot be stored with its type. `path` leads to it from the outermost value."""

    def __init__(self, problem: str) -> None:
        super().__init__(problem)
        self.problem = problem
        self.path: list[Any] = []

    def __str__(self) -> str:
        path = "".join(f"[{part!r:.80}]" for part in self.path)
        return f"at {path}: {self.problem}" if path else self.problem


@lru_cache(maxsize=1024)
def get_class_name(cls: Any) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


SCALAR_DESCRIPTORS = {cls: Descriptor(get_class_name(cls)) for cls in SCALARS}


@lru_cache(maxsize=1024)
def _is_importable(cls: Any) -> bool:
    with suppress(ImportError, AttributeError, ValueError):
        return cls.__module__ != "__main__" and resolve_name(get_class_name(cls)) is cls
    return False


def dump(value: Any, converter: Converter, is_strict: bool) -> Dumped:
    """Encode `value`. `converter` selects the JSON form and, if `is_strict`, rejects values it disallows."""
    if (cls := type(value)) in converter.plain_types:
        return value, None
    if cls in SCALARS:
        if (cls is converter.cls or converter is ANY) and not converter.is_constrained:
            return _dump_scalar(value, cls, converter)
    elif converter.is_json and _is_plain(value) and (converter is ANY or _is_preserved(value, converter)):
        return value, None
    else:
        value, cls = _unwrap(value)
    # Several alternatives can match, as in `list[int] | list[Decimal]`.
    *others, last = (matches := converter.match_class(cls)) or [ANY]
    if is_strict and not matches and cls not in (*JSON_SCALARS, list, dict):
        raise Unencodable(_describe_mismatch(value, converter))
    for match in others:
        with suppress(Unencodable):
            return _check_round_trip(value, _dump_as(value, cls, match, True), converter, match, True)
    return _check_round_trip(
        value, _dump_as(value, cls, last, is_strict), converter, last if matches else None, is_strict
    )


def _is_plain(value: Any) -> bool:
    """Whether `value` is a list or dict that is its own JSON."""
    if type(value) is dict:
        for key, item in value.items():
            if type(key) is not str or (type(item) not in JSON_SCALARS and not _is_plain(item)):
                return False
        return True
    if type(value) is not list:
        return False
    return JSON_SCALARS.issuperset(map(type, value)) or all(
        type(item) in JSON_SCALARS or _is_plain(item) for item in value
    )


def _is_preserved(plain: Any, converter: Converter) -> bool:
    """Whether the annotation decodes `plain` unchanged. The texts are compared, because 1 equals 1.0."""
    try:
        decoded = converter.load(plain, make_lazy_instance)
        return decoded is plain or msgspec.json.encode(decoded) == msgspec.json.encode(plain)
    except json_codec.ERRORS:
        return False


def _unwrap(value: Any) -> tuple[Any, Any]:
    """Return the value and its class, without Django's or DRF's wrappers around plain JSON values."""
    if isinstance(value, SafeString | Promise):
        value = str.__str__(str(value))
    elif to_base := _REST_FRAMEWORK_BASES.get(get_class_name(value.__class__)):
        value = to_base(value)
    elif base := conversions.find_freezegun_base(type(value)):
        value = (
            base.combine(value, value.timetz()) if hasattr(value, "time") else base(*value.timetuple()[:3])
        )
    # Not type(): `request.user` is a lazy object.
    return value, value.__class__


def _check_round_trip(
    value: Any, dumped: Dumped, converter: Converter, match: Converter | None, is_strict: bool
) -> Dumped:
    """Check that the annotation, which decodes whatever has no descriptor, does not change the value."""
    plain, descriptor = dumped
    # Each member of a container has been checked already. A str matches Sequence, but has no members.
    is_container = type(plain) in (list, dict) and bool(converter.item or converter.members)
    has_members = match is converter and (is_container or converter is ANY)
    if match and (descriptor or has_members) and not match.is_constrained:
        return dumped
    try:
        decoded = (match if descriptor and match else converter).load(plain, make_lazy_instance)
    except json_codec.ERRORS as error:
        if is_strict:
            raise Unencodable(str(error)) from None
        return plain, descriptor or LITERAL
    if (descriptor and (match or not is_strict)) or (decoded is plain and not descriptor):
        return dumped
    if not descriptor and decoded == plain:
        # Equal values can differ in type, as 1 and 1.0 do.
        is_identical = has_members or (type(decoded) is type(plain) and repr(decoded) == repr(plain))
        return plain, None if is_identical else LITERAL
    if is_strict and not match:
        if type(plain) is dict and conversions.is_pydantic_model(type(decoded)):
            return dump(decoded, converter, is_strict)
        raise Unencodable(_describe_mismatch(value, converter))
    return plain, LITERAL


def _describe_mismatch(value: Any, converter: Converter) -> str:
    expected = " or ".join(item.cls.__name__ for item in converter.list_alternatives())
    return f"expected an instance of {expected}, got {value.__class__.__name__}"


def _dump_as(value: Any, cls: Any, converter: Converter, is_strict: bool) -> Dumped:
    if cls in JSON_SCALARS:
        return value, None
    if cls in SCALARS:
        return _dump_scalar(value, cls, converter)
    try:
        if cls in SEQUENCES:
            return _dump_sequence(value, cls, converter, is_strict)
        if cls in MAPPINGS:
            return _dump_mapping(value, cls, converter, is_strict)
        if issubclass(cls, Model):
            kind = descriptors.LABELLED_MODEL if converter.is_labelled else descriptors.MODEL
            return conversions.encode_instance(value, converter.is_labelled), Descriptor(
                kind, cls._meta.label
            )
        dumped = _dump_object(value, cls, converter, is_strict)
    except Unencodable, RecursionError:
        raise
    except Exception as error:
        # A user's constructor or conversion can raise anything.
        is_expected = type(error) is ValueError
        raise Unencodable(
            str(error) if is_expected else f"this {cls.__name__} cannot be stored: {error!r}"
        ) from None
    if cls is not converter.cls and not _is_importable(cls):
        raise Unencodable(
            f"a worker could not import {get_class_name(cls)}. "
            "Define the class at the top level of a module, or name it in the annotation"
        )
    return dumped


def _dump_object(value: Any, cls: Any, converter: Converter, is_strict: bool) -> Dumped:
    if conversion := conversions.find_conversion(cls):
        return _dump_converted(value, cls, conversion, converter)
    if layout := records.find_layout(
        cls, converter.is_custom and bool(converter.members) and converter.cls is not tuple
    ):
        return _dump_record(value, cls, layout, converter, is_strict)
    if issubclass(cls, defaultdict):
        plain, descriptor = _dump_mapping(value, cls, converter, is_strict)
        if descriptor and isinstance(factory := value.default_factory, type) and _is_importable(factory):
            descriptor = msgspec.structs.replace(descriptor, option=get_class_name(factory))
        return plain, descriptor
    if issubclass(cls, SEQUENCES + MAPPINGS):
        is_mapping = issubclass(cls, MAPPINGS)
        copy = cls(dict(value.items()) if is_mapping else list(value))
        _require_equal(
            cls, (copy, getattr(copy, "__dict__", None)), (value, getattr(value, "__dict__", None))
        )
        return (_dump_mapping if is_mapping else _dump_sequence)(value, cls, converter, is_strict)
    raise Unencodable(f"a value of type {cls.__name__} cannot be stored as JSON. See register_codec")


def _require_equal(cls: type, decoded: Any, original: Any) -> None:
    if decoded != original:
        raise Unencodable(f"this {cls.__name__} would not arrive equal to what was sent. See register_codec")


def _dump_scalar(value: Any, cls: Any, converter: Converter) -> Dumped:
    if cls in conversions.ZONED_TYPES:
        return _dump_zoned(value, SCALAR_DESCRIPTORS[cls], converter)
    return SCALARS[cls].encode(value), SCALAR_DESCRIPTORS[cls]


def _dump_zoned(value: datetime | time, descriptor: Descriptor, converter: Converter) -> Dumped:
    zone = getattr(value.tzinfo, "key", None)
    if converter.cls in conversions.ZONED_TYPES:
        # The form that the annotation decodes without a descriptor.
        plain = f"{value.isoformat()}[{zone}]" if zone else value.isoformat()
    else:
        plain = conversions.encode_zoned(value)
    return plain, Descriptor(descriptor.type, zone) if zone else descriptor


def _dump_converted(value: Any, cls: Any, conversion: Conversion, converter: Converter) -> Dumped:
    plain, descriptor = dump(conversion.encode(value), ANY, False)
    if descriptor:
        raise Unencodable(f"the encode function of {cls.__name__} must return plain JSON values")
    if plain is None:
        raise Unencodable(f"this {cls.__name__} is stored as null, so it would arrive as None")
    decoded = conversion.decode(json_codec.decode(json_codec.encode(plain)))
    _require_equal(cls, type(decoded), cls)
    if cls.__eq__ is object.__eq__:
        _require_equal(cls, conversion.encode(decoded), plain)
    else:
        _require_equal(cls, decoded, value)
    fields = _describe_pydantic_fields(value, plain) if conversions.is_pydantic_model(cls) else ()
    descriptor = Descriptor(get_class_name(cls), fields=fields)
    is_zoned = conversion.encode is conversions.encode_zoned
    return _dump_zoned(value, descriptor, converter) if is_zoned else (plain, descriptor)


def _describe_pydantic_fields(model: Any, plain: Any) -> Fields:
    """Describe the fields that Pydantic encodes as this codec does, for `descriptors.select`."""
    fields = []
    for name, item in model.model_dump(by_alias=True).items() if isinstance(plain, dict) else ():
        with suppress(Unencodable):
            member, descriptor = dump(item, ANY, False)
            if descriptor and member == plain.get(name):
                fields.append((name, descriptor))
    return tuple(fields)


def _dump_member(name: Any, value: Any, converter: Converter, is_strict: bool) -> Dumped:
    try:
        return dump(value, converter, is_strict)
    except Unencodable as error:
        error.path.insert(0, name)
        raise


def dump_fields(
    values: Mapping[str, Any], converter: Converter, is_strict: bool
) -> tuple[dict[str, Any], Fields]:
    """Return the plain values by name, and `Descriptor.fields` for them."""
    plain = {**values}
    fields: Fields = ()
    for name, value in plain.items():
        member = converter.members.get(name, ANY)
        if type(value) not in member.plain_types:
            plain[name], descriptor = _dump_member(name, value, member, is_strict)
            if descriptor is not None:
                fields += ((name, descriptor),)
    return plain, fields


def _dump_record(
    value: Any, cls: Any, layout: records.Layout, converter: Converter, is_strict: bool
) -> Dumped:
    values = records.read_fields(value, layout)
    copy = records.build_record(cls, layout, values)
    complete = records.find_layout(cls) or layout
    _require_equal(cls, records.read_fields(copy, complete), records.read_fields(value, complete))
    by_attribute, fields = dump_fields(values, converter, is_strict)
    json_names = {field.attribute: field.json_name for field in layout.fields}
    plain = {**layout.tag, **{json_names[name]: item for name, item in by_attribute.items()}}
    described = {json_names[name]: descriptor for name, descriptor in fields}
    if layout.is_array:
        members = [described.get(name) for name in plain]
        return [*plain.values()], descriptors.describe_items(get_class_name(cls), members, plain.values())
    return plain, Descriptor(get_class_name(cls), fields=tuple(described.items()))


def _dump_items(
    cls: Any, names: Iterable[Any], values: Collection[Any], converter: Converter, is_strict: bool
) -> tuple[list[Any], Descriptor | None]:
    """The descriptor is None for a list or dict of plain JSON values."""
    members: list[Descriptor | None] = []
    if not converter.members and (converter.item or ANY).plain_types.issuperset(map(type, values)):
        plain = list(values)
    else:
        named = zip(names, values, strict=True)
        dumped = [_dump_member(name, item, converter.get_member(name), is_strict) for name, item in named]
        plain, members = [item for item, _ in dumped], [descriptor for _, descriptor in dumped]
    if any(members):
        return plain, descriptors.describe_items(get_class_name(cls), members, plain)
    return plain, None if cls in (list, dict) else Descriptor(get_class_name(cls))


def _dump_sequence(value: Any, cls: Any, converter: Converter, is_strict: bool) -> Dumped:
    if is_strict and converter.members and len(value) != len(converter.members):
        raise Unencodable(f"expected {len(converter.members)} items, got {len(value)}")
    return _dump_items(cls, range(len(value)), value, converter, is_strict)


def _dump_mapping(value: Any, cls: Any, converter: Converter, is_strict: bool) -> Dumped:
    if converter.members and cls is dict and value.keys() <= converter.members.keys():
        # A TypedDict, whose keys are field names.
        plain, fields = dump_fields(value, converter, is_strict)
        return plain, Descriptor(descriptors.DICT, fields=fields) if fields else None
    values, descriptor = _dump_items(cls, value, value.values(), converter, is_strict)
    keys, key_converter = value, converter.key or ANY
    if key_converter is not ANY or not {str}.issuperset(map(type, value)):
        dumped = [_dump_key(key, key_converter, is_strict) for key in value]
        keys, members = [key for key, _ in dumped], [member for _, member in dumped]
        if len(set(keys)) < len(keys):
            raise Unencodable("two of its keys have the same JSON text")
        if any(members):
            described = descriptors.describe_items(descriptors.LIST, members, keys)
            descriptor = msgspec.structs.replace(descriptor or Descriptor(descriptors.DICT), keys=described)
    return dict(zip(keys, values, strict=True)), descriptor


def _dump_key(key: Any, converter: Converter, is_strict: bool) -> Dumped:
    plain, descriptor = _dump_member(key, key, converter if isinstance(key, str) else ANY, is_strict)
    if type(plain) is str:
        return plain, descriptor
    if type(plain) not in (int, float) or (text := json_codec.encode(plain)) == "null":
        raise Unencodable(f"a dict key of type {type(key).__name__} cannot be stored as JSON")
    return text, Descriptor(descriptors.NUMBER_KEY, items=(descriptor,))
