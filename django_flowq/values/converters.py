"""Compiles annotations to Converters, for `codec` and for task arguments and results.

A Converter states which classes an annotation allows, and decodes JSON that has no type descriptor, such as a
payload from a request. msgspec does that decoding unless `Converter.is_custom` is set.
"""

import types
import typing
from collections import abc
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from datetime import date
from functools import partial
from itertools import repeat
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import msgspec
from django.db.models import Model

from django_flowq.values import conversions, records, type_hints
from django_flowq.values.conversions import Fetch, Mismatch, require_type

Load = Callable[[Any, Fetch], Any]

JSON_SCALARS: frozenset[type] = frozenset({str, int, float, bool, types.NoneType})
_MAX_ANNOTATION_DEPTH = 50
# The class that each annotation decodes a JSON array to.
_SEQUENCES: dict[Any, type] = {
    **{cls: cls for cls in (list, set, frozenset, tuple)},
    **dict.fromkeys((abc.Sequence, abc.MutableSequence, abc.Collection, abc.Iterable), list),
    **dict.fromkeys((abc.Set, abc.MutableSet), set),
}
_MAPPINGS: dict[Any, type] = {dict: dict, abc.Mapping: dict, abc.MutableMapping: dict, frozendict: frozendict}


def keep_raw(raw: Any, fetch: Fetch) -> Any:
    return raw


@dataclass(eq=False)
class Converter:
    load: Load = keep_raw
    cls: type = object
    # Values of exactly these types are their own JSON, and `load` returns them unchanged.
    plain_types: frozenset[type] = frozenset()
    # The converters of members: by name or index, of all other members, and of a mapping's keys.
    members: dict[Any, Converter] = field(default_factory=dict)
    item: Converter | None = None
    key: Converter | None = None
    # A union's members.
    alternatives: tuple[Converter, ...] = ()
    # It is or contains what msgspec cannot decode: a model, a zone's name, or a class with a conversion.
    is_custom: bool = False
    has_models: bool = False
    # A model whose JSON is [label, key].
    is_labelled: bool = False
    # `load` checks more than the class, as for a Literal, a TypedDict or msgspec.Meta.
    is_constrained: bool = False
    # It allows only plain JSON values, or anything, so `load` returns plain JSON values.
    is_json: bool = False

    def get_member(self, name: Any) -> Converter:
        return self.members.get(name) or self.item or ANY

    def list_alternatives(self) -> list[Converter]:
        return [leaf for alternative in self.alternatives for leaf in alternative.list_alternatives()] or [
            self
        ]

    def match_class(self, cls: type) -> list[Converter]:
        """Return the alternatives that allow an instance of `cls`, exact matches first."""
        if not self.alternatives:
            return [self] if issubclass(cls, self.cls) else []
        matches = [
            converter for alternative in self.alternatives for converter in alternative.match_class(cls)
        ]
        return sorted(matches, key=lambda converter: converter.cls is not cls)


ANY = Converter(plain_types=JSON_SCALARS, is_json=True)


def compile_annotation(annotation: Any, parents: tuple[tuple[Any, Converter], ...] = ()) -> Converter:
    """`parents` are the annotations that contain this one, each with its still incomplete converter."""
    if annotation in (Any, object) or len(parents) > _MAX_ANNOTATION_DEPTH:
        return ANY
    for parent, converter in parents:
        if parent == annotation:
            return converter
    # A recursive record is decoded here, and a recursive alias by msgspec.
    converter = Converter(is_custom=isinstance(annotation, type))
    vars(converter).update(
        vars(_compile(annotation, partial(compile_annotation, parents=(*parents, (annotation, converter)))))
    )
    return converter


def _compile(annotation: Any, compile_member: Callable[[Any], Converter]) -> Converter:
    origin, arguments = get_origin(annotation) or annotation, get_args(annotation)
    if (inner := type_hints.get_underlying_type(annotation)) is not None:
        converter = compile_member(inner)
        if (
            origin is Annotated
            and not converter.is_custom
            and any(isinstance(argument, msgspec.Meta) for argument in arguments)
        ):
            return replace(
                converter, load=_build_msgspec_load(annotation), plain_types=frozenset(), is_constrained=True
            )
        # msgspec misreads generic aliases: reordered parameters, defaults, and one inside another.
        return replace(
            converter, is_custom=converter.is_custom or bool(getattr(origin, "__type_params__", ()))
        )
    if origin is Union:
        return _compile_union(annotation, [compile_member(argument) for argument in arguments])
    if origin is Literal:
        return Converter(_build_msgspec_load(annotation), is_constrained=True)
    if annotation is None:
        return compile_member(types.NoneType)
    if not isinstance(origin, type):
        return replace(ANY, load=_build_msgspec_load(annotation), plain_types=frozenset(), is_json=False)
    if base := conversions.find_freezegun_base(origin):
        return replace(compile_member(base), is_custom=True)
    if origin in conversions.ZONED_TYPES:
        return Converter(lambda raw, _: conversions.decode_zoned(origin, raw), origin, is_custom=True)
    if issubclass(origin, Model):
        return _compile_model(origin, origin is Model or origin._meta.abstract)
    if conversions.is_unknown_to_msgspec(origin) and (conversion := conversions.find_conversion(origin)):
        return Converter(lambda raw, _: conversion.decode(raw), origin, is_custom=True)
    if typing.is_protocol(origin):
        return ANY
    converter = _compile_container(annotation, compile_member)
    parts = [*converter.members.values(), converter.item or ANY]
    converter.has_models = any(part.has_models for part in parts)
    converter.is_custom = any(part.is_custom for part in parts)
    is_json_class = converter.cls in (*JSON_SCALARS, list, dict) and converter.key in (None, ANY)
    converter.is_json = is_json_class and all(part.is_json for part in parts)
    if not converter.is_custom:
        converter.load = _build_msgspec_load(annotation)
    return converter


def _build_msgspec_load(annotation: Any) -> Load:
    if (msgspec_type := type_hints.get_msgspec_type(annotation)) is Any:
        return keep_raw
    # msgspec analyses a struct's fields once, and any other annotation on every call.
    wrapper_struct = msgspec.defstruct("Wrapper", [("value", msgspec_type)], array_like=True)

    def load(raw: Any, _: Fetch) -> Any:
        try:
            return msgspec.convert((raw,), wrapper_struct, str_keys=True).value  # type: ignore[attr-defined]
        except msgspec.ValidationError:
            # Repeat the conversion, for an error message whose path omits the wrapper.
            return msgspec.convert(raw, msgspec_type, str_keys=True)

    return load


def _compile_model(model: type[Model], is_labelled: bool) -> Converter:
    load = partial(conversions.decode_instance, model, is_labelled)
    return Converter(load, model, is_custom=True, has_models=True, is_labelled=is_labelled)


def _compile_container(annotation: Any, compile_member: Callable[[Any], Converter]) -> Converter:
    cls, arguments = get_origin(annotation) or annotation, get_args(annotation)
    if cls is tuple and arguments and ... not in arguments:
        members = [compile_member(argument) for argument in arguments]
        loads = [_defer_load(member) for member in members]
        return Converter(partial(load_sequence, tuple, loads), tuple, members=dict(enumerate(members)))
    if cls in _SEQUENCES:
        item = compile_member(arguments[0]) if arguments else ANY
        return Converter(partial(load_sequence, _SEQUENCES[cls], _defer_load(item)), cls, item=item)
    if cls in _MAPPINGS:
        key_type, item = (arguments[0], compile_member(arguments[-1])) if arguments else (Any, ANY)
        key = _compile_key(key_type)
        return Converter(
            partial(load_mapping, _MAPPINGS[cls], key.load, _defer_load(item)), cls, item=item, key=key
        )
    fields = {
        name: compile_member(hint) for name, hint in type_hints.get_field_annotations(annotation).items()
    }
    load = partial(_load_record, cls, fields)
    if typing.is_typeddict(cls):
        return Converter(load, dict, members=fields, is_constrained=True)
    return Converter(load, cls, members=fields, plain_types=JSON_SCALARS & {cls})


def _compile_key(annotation: Any) -> Converter:
    msgspec_type = type_hints.get_msgspec_type(annotation)
    if msgspec_type in (str, Any):
        return ANY

    def load(raw: Any, _: Fetch) -> Any:
        (key,) = msgspec.convert({raw: None}, dict[msgspec_type, None], str_keys=True)  # type: ignore[valid-type]
        return key

    return Converter(load)


def _defer_load(converter: Converter) -> Load:
    """Return a late-bound `converter.load`, because a recursive converter is incomplete until compiled."""
    return lambda raw, fetch: converter.load(raw, fetch)


def _compile_union(annotation: Any, members: list[Converter]) -> Converter:
    if sum(member.cls is not types.NoneType for member in members) > 1:
        # An unlabelled key would also match another model, or a number.
        members = [
            _compile_model(member.cls, True) if issubclass(member.cls, Model) else member
            for member in members
        ]
    # A date's text would be read as a datetime too, and any text as a Path, but never the reverse.
    members.sort(key=lambda member: (member.cls is not date) + conversions.is_unknown_to_msgspec(member.cls))
    is_custom = any(member.is_custom for member in members)
    plain_types = frozenset[type]().union(*(member.plain_types for member in members))
    if not all(member.cls in JSON_SCALARS for member in members):
        plain_types &= {types.NoneType}
    return Converter(
        partial(_load_union, members) if is_custom else _build_msgspec_load(annotation),
        plain_types=plain_types,
        alternatives=tuple(members),
        is_custom=is_custom,
        has_models=any(member.has_models for member in members),
        is_json=all(member.is_json for member in members),
    )


def make_nullable(converter: Converter) -> Converter:
    """Return a converter that also accepts null, for a parameter whose default is None."""
    return Converter(
        lambda raw, fetch: None if raw is None else converter.load(raw, fetch),
        plain_types=converter.plain_types | {types.NoneType},
        alternatives=(converter,),
        is_custom=converter.is_custom,
        has_models=converter.has_models,
        is_json=converter.is_json,
    )


def _load_union(members: list[Converter], raw: Any, fetch: Fetch) -> Any:
    errors = []
    for converter in members:
        try:
            value = converter.load(raw, conversions.make_lazy_instance)
        except (TypeError, ValueError, msgspec.ValidationError) as error:
            errors.append(error)
        else:
            return converter.load(raw, fetch) if converter.has_models else value
    raise errors[0]


def _load_record(cls: Any, fields: dict[str, Converter], raw: Any, fetch: Fetch) -> Any:
    for name in require_type(raw, dict, "an object").keys() - fields.keys():
        raise TypeError(f"{cls.__name__} has no field {name!r:.80}")
    values = {name: fields[name].load(item, fetch) for name, item in raw.items()}
    return records.build_record(cls, layout, values) if (layout := records.find_layout(cls)) else values


def _pair_loads(loads: Load | list[Load], raw: abc.Collection[Any]) -> Iterable[tuple[Load, Any]]:
    if isinstance(loads, list) and len(loads) != len(raw):
        raise Mismatch(f"expected {len(loads)} items, got {len(raw)}")
    return zip(loads if isinstance(loads, list) else repeat(loads), raw, strict=False)


def load_sequence(build: Callable[[Any], Any], loads: Load | list[Load], raw: Any, fetch: Fetch) -> Any:
    """`loads` is one function for every item, or a list with one for item."""
    return build([load(item, fetch) for load, item in _pair_loads(loads, require_type(raw, list, "a list"))])


def load_mapping(
    build: Callable[[Any], Any],
    key_loads: Load | list[Load],
    loads: Load | list[Load],
    raw: Any,
    fetch: Fetch,
) -> Any:
    keys = load_sequence(list, key_loads, list(require_type(raw, dict, "an object")), fetch)
    return build(dict(zip(keys, load_sequence(list, loads, list(raw.values()), fetch), strict=True)))
