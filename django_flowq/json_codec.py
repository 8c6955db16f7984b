"""Encodes and decodes JSON text that both databases can store and query, and that round-trips in Python.

Used for every JSON column. `values.codec` adds Python types and the size limit on top of it.
"""

import json
import re
from typing import Any, NoReturn

import msgspec
from django.utils.functional import Promise

from django_flowq.exceptions import DecryptionError

MAX_DEPTH = 100
TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep"
_NON_STRUCTURAL_BYTES = bytes(set(range(256)) - set(b'"[]{}'))
_BRACES_TO_BRACKETS = bytes.maketrans(b"{}", b"[]")

# The exceptions that encoding or decoding a user's value can raise.
ERRORS = (TypeError, ValueError, OverflowError, RecursionError, msgspec.MsgspecError)


class UndecryptableValue:
    """Replaces a column's value that this process cannot decrypt, so that the rest of its row still loads.

    Encoding it, or calling a method on it, raises DecryptionError.
    """

    def __init__(self, problem: str) -> None:
        self.problem = problem

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(name) if name.startswith("_") else DecryptionError(self.problem)


def _encode_string(value: Any) -> str:
    if isinstance(value, UndecryptableValue):
        raise DecryptionError(value.problem)
    if isinstance(value, str | Promise):
        return str.__str__(str(value))
    raise TypeError(f"a value of type {type(value).__name__} cannot be stored as JSON")


_encode = msgspec.json.Encoder(enc_hook=_encode_string).encode
_decode = msgspec.json.Decoder().decode
# msgspec takes 200 times as long for a number above 1e288 as for any other, unless float() parses it.
_decode_large_floats = msgspec.json.Decoder(float_hook=float).decode
_LARGE_EXPONENT = re.compile(r"e\+?(?:2[6-9]|30)\d\b")


def has_large_floats(text: str | bytes) -> bool:
    return len(text) > 1000 and isinstance(text, str) and _LARGE_EXPONENT.search(text) is not None


def decode(text: str | bytes) -> Any:
    return _decode_large_floats(text) if has_large_floats(text) else _decode(text)


def encode(value: Any) -> str:
    """Like `encode_strict`, but NaN is written as null. For callers that detect it by decoding the text."""
    data = _encode(value)
    text = data.decode()
    if "\\u0000" in text and "\\u0000" in text.replace("\\\\", ""):
        raise ValueError("it contains a NUL character, which PostgreSQL cannot read as JSON")
    if len(data) > 2 * MAX_DEPTH and _is_too_deep(data):
        raise ValueError(TOO_DEEP)
    return text


def encode_strict(value: Any) -> str:
    """Return `value` as JSON text. Raises one of ERRORS if it cannot be stored unchanged."""
    text = encode(value)
    if "null" in text and decode(text) != value:
        json.dumps(msgspec.to_builtins(value, enc_hook=_encode_string, str_keys=True), allow_nan=False)
    return text


def _is_too_deep(data: bytes) -> bool:
    if b"\\" in data:
        data = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    structure = data.translate(_BRACES_TO_BRACKETS, _NON_STRUCTURAL_BYTES).replace(b'""', b"")
    brackets = b"".join(structure.split(b'"')[::2])
    # Each pass removes the innermost level.
    return all(brackets := brackets.replace(b"[]", b"") for _ in range(MAX_DEPTH))
