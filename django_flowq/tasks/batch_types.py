"""Derives the item and result types of a batch task from its list annotations, for TaskDefinition."""

from functools import cached_property, reduce
from inspect import Parameter
from operator import or_
from types import UnionType
from typing import Any, Union, get_args, get_origin

from django_flowq.values import type_hints

BATCH_ITEM_NAME = "item"


def build_batch_item_parameter(items: Parameter, module: str) -> Parameter:
    class Item(Parameter):
        # Resolved on first use, like other annotations, when forward references exist.
        @cached_property
        def annotation(self) -> Any:
            return _get_element_type(type_hints.resolve_annotation(items.annotation, module), module)

    return Item(BATCH_ITEM_NAME, Parameter.POSITIONAL_OR_KEYWORD)


def get_batch_result_type(return_annotation: Any, module: str) -> Any:
    """Return the result type of one item: Receipt for `list[Receipt | Exception] | None`."""
    list_types = [
        hint
        for hint in _get_union_members(type_hints.resolve_annotation(return_annotation, module))
        if get_args(hint)
    ]
    outcomes = _get_union_members(_get_element_type(list_types[0], module)) if list_types else ()
    result_types = [
        hint for hint in outcomes if not (isinstance(hint, type) and issubclass(hint, BaseException))
    ]
    return reduce(or_, result_types) if result_types else Any


def _get_element_type(collection: Any, module: str) -> Any:
    type_args = [hint for hint in get_args(collection) if hint is not Ellipsis]
    return type_hints.resolve_annotation(type_args[-1], module) if type_args else Any


def _get_union_members(hint: Any) -> tuple[Any, ...]:
    return get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
