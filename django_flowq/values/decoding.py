"""Compiles a type descriptor and a Converter to a function that decodes JSON. Called through `codec`."""

from collections import defaultdict
from datetime import datetime, time
from functools import partial
from pkgutil import resolve_name
from typing import Any

from django.apps import apps
from django.db.models import Model

from django_flowq import json_codec
from django_flowq.exceptions import InvalidPayload
from django_flowq.values import conversions, converters, descriptors, records
from django_flowq.values.conversions import Fetch, Mismatch, require_type
from django_flowq.values.converters import ANY, Converter, Load
from django_flowq.values.descriptors import LITERAL, Descriptor
from django_flowq.values.encoding import MAPPINGS, SEQUENCES


class UnknownType(InvalidPayload):
    """This process lacks a described class, or its codec. Another deploy's code may have it."""


def compile_descriptor(descriptor: Descriptor | None, converter: Converter, applies_annotation: bool) -> Load:
    """If `applies_annotation`, `converter` decodes each member that is plain JSON or of an excluded class.

    Otherwise `converter` is only used to find a class that was moved or renamed.
    """
    if descriptor is None:
        return converter.load if applies_annotation else converters.keep_raw
    if descriptor == LITERAL:
        return converters.keep_raw
    if descriptor.type == descriptors.NUMBER_KEY:
        load_number = compile_descriptor(descriptor.items[0], ANY, applies_annotation)
        return lambda raw, fetch: load_number(_parse_number(raw), fetch)
    cls = _find_class(descriptor, converter)
    cls = conversions.find_freezegun_base(cls) or cls
    matches = converter.match_class(cls)
    if applies_annotation and not matches:
        return partial(_convert, converter, descriptor)
    load = _compile_class(descriptor, cls, matches[0] if len(matches) == 1 else ANY, applies_annotation)
    return lambda raw, fetch: None if raw is None else load(raw, fetch)


def _convert(converter: Converter, descriptor: Descriptor, raw: Any, fetch: Fetch) -> Any:
    """Decode a value whose class the annotation excludes: a Ref's, or one sent before a deploy changed it."""
    if descriptor.type == descriptors.MODEL and converter.has_models:
        # The key would select an unrelated row of the annotated model, unless that is a proxy or a child.
        described = _find_class(descriptor, converter)._meta.concrete_model
        if not any(issubclass(alternative.cls, described) for alternative in converter.list_alternatives()):
            raise ValueError(f"its annotation does not allow the {descriptor.option} that was sent")
    return converter.load(raw, fetch)


def _parse_number(text: str) -> Any:
    try:
        return json_codec.decode(text)
    except json_codec.ERRORS:
        raise Mismatch("expected a number as the key") from None


def _find_class(descriptor: Descriptor, converter: Converter) -> Any:
    is_model = descriptor.type in (descriptors.MODEL, descriptors.LABELLED_MODEL)
    name = (descriptor.option or "") if is_model else descriptor.type
    try:
        return apps.get_model(name) if is_model else require_type(resolve_name(name), type, "a class")
    except Exception as error:
        # Importing a module can raise anything.
        cause = error
    annotated: list[Any] = [
        alternative.cls
        for alternative in converter.list_alternatives()
        if alternative.cls.__module__ not in ("builtins", "collections.abc")
        and issubclass(alternative.cls, Model) == is_model
    ]
    candidates = annotated + [subclass for cls in annotated for subclass in cls.__subclasses__()]
    moved = [cls for cls in candidates if cls.__name__ == name.replace(":", ".").rpartition(".")[2]]
    if moved and (len(moved) == 1 or moved[0] in annotated):
        return moved[0]
    if len(candidates) == 1:
        return candidates[0]
    raise UnknownType(f"this process cannot import the class {name} ({type(cause).__name__}: {cause})")


def _compile_class(descriptor: Descriptor, cls: Any, converter: Converter, applies_annotation: bool) -> Load:
    if issubclass(cls, Model):
        is_labelled = descriptor.type == descriptors.LABELLED_MODEL
        # The label in the JSON decides, because a 0.1.2 process may have replaced the payload.
        return partial(conversions.decode_instance, Model if is_labelled else cls, is_labelled)
    if descriptor.option and issubclass(cls, datetime | time):
        base = time if cls is time else datetime
        return lambda raw, _: conversions.as_subclass(
            cls, conversions.decode_zoned(base, raw, descriptor.option)
        )
    if conversion := conversions.find_conversion(cls):
        return lambda raw, _: conversion.decode(raw)
    if layout := records.find_layout(cls):
        return _compile_record(descriptor, cls, layout, converter, applies_annotation)
    if descriptor.fields and cls is dict:
        return partial(
            _load_fields,
            compile_fields(descriptor, converter, applies_annotation),
            converter if applies_annotation else ANY,
        )
    loads = _compile_items(descriptor, converter, applies_annotation)
    if issubclass(cls, SEQUENCES):
        return partial(converters.load_sequence, cls, loads)
    if not issubclass(cls, MAPPINGS):
        raise UnknownType(f"this process has not called register_codec for {descriptor.type}")
    keys = _compile_items(
        descriptor.keys or Descriptor(descriptors.LIST), Converter(item=converter.key), applies_annotation
    )
    if issubclass(cls, defaultdict):
        cls = partial(cls, descriptor.option and _find_class(Descriptor(descriptor.option), ANY))
    return partial(converters.load_mapping, cls, keys, loads)


def _compile_items(
    descriptor: Descriptor, converter: Converter, applies_annotation: bool
) -> Load | list[Load]:
    items = descriptor.items or (None,)
    if converter.cls is tuple and converter.members and (applies_annotation or descriptor.indexes):
        indexes = descriptor.indexes or (0,) * len(converter.members)
        return [
            compile_descriptor(items[index], converter.get_member(position), applies_annotation)
            for position, index in enumerate(indexes)
        ]
    loads = [compile_descriptor(item, converter.get_member(0), applies_annotation) for item in items]
    return [loads[index] for index in descriptor.indexes] or loads[0]


def compile_fields(descriptor: Descriptor, converter: Converter, applies_annotation: bool) -> dict[str, Load]:
    return {
        name: compile_descriptor(field_descriptor, converter.get_member(name), applies_annotation)
        for name, field_descriptor in descriptor.fields
    }


def _load_fields(loads: dict[str, Load], converter: Converter, raw: Any, fetch: Fetch) -> dict[Any, Any]:
    load_key = (converter.key or ANY).load
    return {
        load_key(name, fetch): (loads.get(name) or converter.get_member(name).load)(value, fetch)
        for name, value in require_type(raw, dict, "an object").items()
    }


def _compile_record(
    descriptor: Descriptor, cls: Any, layout: records.Layout, converter: Converter, applies_annotation: bool
) -> Load:
    positions = [*layout.tag, *(field.json_name for field in layout.fields)]
    described: dict[str, Descriptor | None] = dict(descriptor.fields)
    if descriptor.items:
        indexes = descriptor.indexes or (0,) * len(positions)
        described = {name: descriptor.items[index] for name, index in zip(positions, indexes, strict=False)}
    fields = {
        name: (
            field.attribute,
            compile_descriptor(
                described.get(name), converter.members.get(field.attribute, ANY), applies_annotation
            ),
        )
        for field in layout.fields
        for name in (field.attribute, field.json_name)
    }

    def load(raw: Any, fetch: Fetch) -> Any:
        if layout.is_array and isinstance(raw, list):
            raw = dict(zip(positions, raw, strict=False))
        # A field that a deploy removed is ignored.
        known = [
            (fields[name], value)
            for name, value in require_type(raw, dict, "an object").items()
            if name in fields
        ]
        return records.build_record(cls, layout, {name: load(value, fetch) for (name, load), value in known})

    return load
