"""The one codec for arguments, results, checkpoints, workflow context, messages and limit keys.

    text, types = codec.encode({"total": Decimal("19.90")})   # '{"total":"19.90"}' and a descriptor
    codec.decode(json_codec.decode(text), types)                # {"total": Decimal("19.90")}

`text` is plain JSON, which lookups, HTTP clients and remote workers read. `types` is a type descriptor,
derived from the value, and None for plain JSON. Store both; `descriptors` selects and composes them
without decoding. A value is decoded with the type that it was encoded with, or `encode` rejects it.

An annotation decodes what has no descriptor: JSON from a request, and rows that 0.1.2 stored. It also
finds a class that a deploy moved or renamed. Where it cannot, `decode` raises `UnknownType`. A descriptor
that the JSON no longer fits, because a 0.1.2 process replaced the JSON, is ignored.

Both functions raise one of `json_codec.ERRORS`. `encode` runs no query, and `decode` one for each model
instance, unless `fetch` is `make_lazy_instance`.
"""

from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any, NamedTuple

from django_flowq import conf, json_codec
from django_flowq.values import conversions, decoding, descriptors, encoding
from django_flowq.values.conversions import Fetch, Mismatch, fetch_row
from django_flowq.values.converters import ANY, Converter, Load

_MAX_CACHED_TYPES_LENGTH = 2048
_SCALARS_BY_NAME = {encoding.get_class_name(cls) for cls in conversions.SCALARS}


class Encoded(NamedTuple):
    text: str
    types: str | None = None


class TooLarge(ValueError):
    """JSON text exceeds FLOWQ["MAX_PAYLOAD_BYTES"]."""


def check_payload_size(text: str, subject: str = "it") -> str:
    """Apply the payload size limit: return `text`, or raise TooLarge with a message about `subject`."""
    limit = conf.get_settings().max_payload_bytes
    if len(text) * 4 > limit and (size := len(text.encode())) > limit:
        raise TooLarge(f"{subject} is {size:,} bytes, larger than FLOWQ['MAX_PAYLOAD_BYTES'] ({limit:,})")
    return text


def encode(value: Any, converter: Converter = ANY) -> Encoded:
    """Encode `value`.

    `converter`, a compiled annotation, selects the JSON form; `value` need not match it.
    """
    try:
        plain, descriptor = encoding.dump(value, converter, False)
    except RecursionError:
        raise ValueError(json_codec.TOO_DEEP) from None
    return Encoded(*serialize(plain, descriptor, "it"))


def serialize(plain: Any, descriptor: descriptors.Descriptor | None, subject: str) -> tuple[str, str | None]:
    """Return the fields of Encoded as a plain tuple, which is several times faster to create."""
    text = check_payload_size(json_codec.encode_strict(plain), subject)
    if descriptor is None:
        return text, None
    return text, check_payload_size(descriptors.serialize(descriptor) or "", "the type descriptor")


def decode(raw: Any, types: str | None, converter: Converter = ANY, fetch: Fetch = fetch_row) -> Any:
    """Return the value for `raw`, which is parsed JSON."""
    if types is None:
        return converter.load(raw, fetch)
    return load_described(_compile(types, converter), converter, raw, fetch)


def decode_scalar(raw: Any, types: str | None) -> Any:
    """Decode a Decimal, UUID, date, time, timedelta or bytes; return any other `raw` as is.

    Imports nothing.
    """
    descriptor = descriptors.parse(types)
    return decode(raw, types) if descriptor and descriptor.type in _SCALARS_BY_NAME else raw


def load_described(load: Load, converter: Converter, raw: Any, fetch: Fetch) -> Any:
    try:
        return load(raw, fetch)
    except Mismatch:
        # The descriptor is stale.
        return converter.load(raw, fetch)


def cache_by_types[T](compile_types: Callable[[str, Converter], T]) -> Callable[[str, Converter], T]:
    """An LRU cache that skips long descriptors, so that its size in bytes is bounded."""
    cached = lru_cache(maxsize=1024)(compile_types)

    @wraps(compile_types)
    def compile_cached(types: str, converter: Converter) -> T:
        return (cached if len(types) <= _MAX_CACHED_TYPES_LENGTH else compile_types)(types, converter)

    return compile_cached


@cache_by_types
def _compile(types: str, converter: Converter) -> Load:
    return decoding.compile_descriptor(descriptors.parse(types), converter, False)
