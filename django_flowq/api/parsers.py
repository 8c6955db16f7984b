"""Parses a request's body or query string into a validated struct, for the `route` decorator."""

import json
import re
from typing import Any

import msgspec
from django.http import HttpRequest

from django_flowq import conf
from django_flowq.api.errors import ApiError
from django_flowq.api.schemas.leases import LeaseReport
from django_flowq.exceptions import suggest_name
from django_flowq.values import lossless_json

_MAX_ENVELOPE_BYTES = 1024 * 1024
_VALIDATION_MESSAGE = re.compile(r"(?P<problem>.*?)(?: - at `\$\.?(?P<path>[^`]*)`)?", re.DOTALL)
_FIELD_MESSAGE = re.compile(r"Object (?P<how>missing required|contains unknown) field `(?P<name>.*)`", re.S)


def parse_body[S: msgspec.Struct](request: HttpRequest, schema_type: type[S]) -> S:
    """Parse the body as JSON regardless of Content-Type, because `curl -d` labels it as a form."""
    # Cached on the request, because a long poll calls its view repeatedly.
    if (data := getattr(request, "flowq_body", None)) is None:
        data = request.flowq_body = _read_body(request)  # type: ignore[attr-defined]
    try:
        text = data.decode(json.detect_encoding(data)).strip()
        text = "{}" if text in ("", "null") else text
        # Not strict, so 5.0 and "5" are 5. That leaves payloads as they are.
        # float_hook, because msgspec itself parses numbers above 1e288 very slowly.
        parsed = msgspec.json.Decoder(schema_type, strict=False, float_hook=float).decode(text)
        # Rejecting a worker's report would make its finished job run again.
        if not isinstance(parsed, LeaseReport):
            lossless_json.DECODER.decode(text)
        return parsed
    except msgspec.ValidationError as error:
        raise _convert_validation_error(error, schema_type, "body") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise ApiError(400, f"body: expected JSON in UTF-8. {error}.") from None
    except ValueError as error:
        raise ApiError(400, f"body: {error}.") from None
    except RecursionError:
        raise ApiError(400, "body: it is nested too deeply.") from None


def parse_query[S: msgspec.Struct](request: HttpRequest, schema_type: type[S]) -> S:
    """Parse the query string. Empty parameters and cache busters (names that start with "_") are ignored."""
    parameters = {}
    for name, texts in request.GET.lists():
        if len(distinct := {text.strip() for text in texts} - {""}) > 1:
            raise ApiError(400, f"{name:.80}: give it once.")
        if distinct and not name.startswith("_"):
            parameters[name] = distinct.pop()
    try:
        return msgspec.convert(parameters, schema_type, strict=False)
    except msgspec.ValidationError as error:
        raise _convert_validation_error(error, schema_type, "query") from None


def _read_body(request: HttpRequest) -> bytes:
    # From the stream, so that the limit is flowq's and not DATA_UPLOAD_MAX_MEMORY_SIZE.
    limit = conf.get_settings().max_payload_bytes + _MAX_ENVELOPE_BYTES
    header = str(request.META.get("CONTENT_LENGTH") or "")
    content_length = int(header[:20]) if header.isdecimal() else 0
    if (
        content_length > limit
        or len(data := _get_input_stream(request, content_length).read(limit + 1)) > limit
    ):
        raise ApiError(
            413, f"body: it is over {limit:,} bytes. Send fewer jobs at once, or smaller payloads."
        )
    # A lost body must not be treated as an empty one, which would select every row.
    if content_length and not data:
        raise ApiError(400, "body: it did not arrive, or was sent as a multipart form. Send JSON.")
    return bytes(data)


def _get_input_stream(request: HttpRequest, content_length: int) -> Any:
    """Return the stream to read the body from. Under WSGI, Django's is empty for a chunked body."""
    environ = request.META
    if content_length or "wsgi.input" not in environ or "HTTP_TRANSFER_ENCODING" not in environ:
        return request
    if not environ.get("wsgi.input_terminated"):
        raise ApiError(411, "Content-Length: send it, because this server cannot read a chunked body.")
    return environ["wsgi.input"]


def _convert_validation_error(
    error: msgspec.ValidationError, schema_type: type[msgspec.Struct], request_part: str
) -> ApiError:
    """Convert msgspec's error to an ApiError whose message starts with the field's path."""
    message_match: Any = _VALIDATION_MESSAGE.fullmatch(str(error))
    path, problem = message_match["path"] or "", message_match["problem"]
    if field := _FIELD_MESSAGE.fullmatch(problem):
        name = field["name"][:80]
        unknown = f"unknown field. {suggest_name(name, _get_field_names(schema_type, path))}"
        problem = unknown if "unknown" in field["how"] else "this field is required."
        return ApiError(400, f"{path}.{name}: {problem}".removeprefix("."))
    return ApiError(400, f"{path or request_part}: {problem[0].lower()}{problem[1:200]}.")


def _get_field_names(schema_type: type[msgspec.Struct], path: str) -> list[str]:
    fields = _get_struct_fields(msgspec.inspect.type_info(schema_type))
    for name in re.findall(r"[a-z_]+", path):
        fields = _get_struct_fields(fields.get(name))
    return list(fields)


def _get_struct_fields(type_info: Any) -> dict[str, Any]:
    """Return the fields of the struct that `type_info` is, contains, or includes in a union."""
    if isinstance(type_info, msgspec.inspect.StructType):
        return {field.encode_name: field.type for field in type_info.fields}
    inner = [
        getattr(type_info, "item_type", None),
        getattr(type_info, "type", None),
        *getattr(type_info, "types", ()),
    ]
    return {
        name: field_type for part in inner if part for name, field_type in _get_struct_fields(part).items()
    }
