"""Converts a handler's return value to and from JSON, for the worker and `Job.return_value`."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import msgspec

from django_flowq import json_codec
from django_flowq.exceptions import PermanentError
from django_flowq.values import codec, converters, type_hints
from django_flowq.values.codec import Encoded
from django_flowq.values.conversions import Mismatch


class UnstorableResult(PermanentError):
    """The return value cannot be encoded.

    Not retried, because a retry would repeat the work and fail again.
    """


class ResultCodec:
    def __init__(self, annotation: Any = Any, is_atomic: bool = False) -> None:
        # Tells the reader of the dead letter whether a replay is safe.
        self._error_prefix = "The writes were rolled back, because" if is_atomic else "The work was done, but"
        self._converter = converters.compile_annotation(annotation)

    def encode(self, value: Any) -> Encoded:
        try:
            return codec.encode(value, self._converter)
        except json_codec.ERRORS as error:
            _reject_coroutine(value)
            raise UnstorableResult(
                f"{self._error_prefix} the return value cannot be stored: {error}."
            ) from None

    def decode(self, raw: Any, types: str | None) -> Any:
        if raw is None:
            return None
        try:
            return codec.decode(raw, types, self._converter)
        except msgspec.ValidationError, Mismatch:
            # Python does not enforce the return annotation, so return the value undecoded.
            return raw


def _reject_coroutine(value: Any) -> None:
    if inspect.iscoroutine(value):
        value.close()
        raise PermanentError(
            f"A sync function returned the coroutine {value.__qualname__}, so none of its work was done. "
            "Make that function, or the decorator's wrapper, `async def`."
        ) from None


PLAIN = ResultCodec()

_codecs_by_function: WeakKeyDictionary[Callable[..., Any], dict[bool, ResultCodec]] = WeakKeyDictionary()


def get_result_codec(func: Callable[..., Any], is_atomic: bool = False) -> ResultCodec:
    """Return the codec for the return annotation of `func`.

    `is_atomic`: the result commits with its writes.
    """
    func = inspect.unwrap(func.func if isinstance(func, partial) else func)
    if not (inspect.isfunction(func) or inspect.ismethod(func)):
        return ResultCodec(Any, is_atomic)
    # Compiling an annotation takes longer than storing a checkpoint.
    codecs = _codecs_by_function.setdefault(getattr(func, "__func__", func), {})
    if is_atomic not in codecs:
        codecs[is_atomic] = _build_result_codec(func, is_atomic)
    return codecs[is_atomic]


def _build_result_codec(func: Callable[..., Any], is_atomic: bool) -> ResultCodec:
    hint = type_hints.get_signature(func).return_annotation
    is_plain = hint in (None, inspect.Signature.empty)
    return ResultCodec(Any if is_plain else type_hints.resolve_annotation(hint, func.__module__), is_atomic)
