"""Resolves annotations for the codec and task definitions. One that cannot be resolved becomes Any."""

import inspect
import sys
import types
import typing
from annotationlib import Format
from datetime import date, datetime
from functools import partial
from typing import (
    Annotated,
    Any,
    Final,
    NotRequired,
    ReadOnly,
    Required,
    TypeVar,
    TypeVarTuple,
    get_args,
    get_origin,
)

import msgspec

from django_flowq.values import records

# Annotations are evaluated when read, which raises NameError for a name that is not defined yet.
get_signature = partial(inspect.signature, annotation_format=Format.FORWARDREF)
_get_annotations = partial(inspect.get_annotations, format=Format.FORWARDREF)

_QUALIFIERS = (Annotated, Final, NotRequired, ReadOnly, Required)

_DATE_TYPES = (date, datetime)


def resolve_annotation(annotation: Any, module: str, default: Any = Any) -> Any:
    """Return `annotation` with its forward references evaluated, or `default` if that fails."""
    namespace = types.SimpleNamespace(__annotations__={"value": annotation})
    try:
        return typing.get_type_hints(namespace, vars(sys.modules[module]), include_extras=True)["value"]
    except Exception:
        # A name may be undefined, and a lazy import runs a module, which can raise anything.
        return default


def _is_alias(annotation: Any) -> bool:
    """Whether a `type` statement made it. By name, because typing_extensions has a class of its own."""
    return type(get_origin(annotation) or annotation).__name__ == "TypeAliasType"


def get_underlying_type(annotation: Any) -> Any:
    """Return the type behind an alias, a NewType or a qualifier such as Annotated; otherwise None."""
    origin, members = get_origin(annotation), get_args(annotation)
    if origin in _QUALIFIERS:
        return members[0]
    if not _is_alias(annotation):
        return getattr(annotation, "__supertype__", None)
    try:
        return _substitute((origin or annotation).__value__, annotation)
    except Exception:
        return Any


def _substitute(hint: Any, generic: Any) -> Any:
    """Return `hint` with its type parameters replaced by the arguments of the alias or class `generic`."""
    origin, arguments = get_origin(generic) or generic, list(get_args(generic))
    parameters = getattr(origin, "__type_params__", ()) or getattr(origin, "__parameters__", ())
    bound: dict[Any, list[Any]] = {}
    for index, parameter in enumerate(parameters):
        count = len(arguments) - len(parameters[index + 1 :]) if isinstance(parameter, TypeVarTuple) else 1
        bound[parameter], arguments = arguments[:count], arguments[count:]
        if not bound[parameter] and isinstance(parameter, TypeVar):
            bound[parameter] = [parameter.__default__ if parameter.has_default() else Any]
    if isinstance(hint, TypeVar):
        return bound.get(hint, [hint])[0]
    used = getattr(hint, "__parameters__", ()) if bound and get_origin(hint) else ()
    return (
        hint[tuple(argument for parameter in used for argument in bound.get(parameter, [parameter]))]
        if used
        else hint
    )


def get_field_annotations(annotation: Any) -> dict[str, Any]:
    """Return the annotations of a record's constructor fields, including inherited ones. Empty otherwise."""
    cls = get_origin(annotation) or annotation
    if layout := records.find_layout(cls):
        names = [field.attribute for field in layout.fields if field.parameter]
    else:
        names = list(_get_annotations(cls)) if typing.is_typeddict(cls) else []
    annotations = dict.fromkeys(names, Any)
    for base in reversed(cls.__mro__) if names else ():
        for name, hint in _get_annotations(base).items():
            if name in annotations:
                annotations[name] = _substitute(resolve_annotation(hint, base.__module__), annotation)
    return annotations


def get_msgspec_type(annotation: Any) -> Any:
    """Return `annotation` if msgspec supports it, else Any (plain JSON)."""
    try:
        msgspec.json.Decoder(annotation)
        is_custom = isinstance(msgspec.inspect.type_info(annotation), msgspec.inspect.CustomType)
    except Exception:
        return Any
    # While freezegun is active, `type_info` does not recognise the real date classes.
    return Any if is_custom and annotation not in _DATE_TYPES else annotation
