"""Maps exceptions to the API's error response, {"error": ..., "timestamp": ...}, for views and sockets."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any

import msgspec
from django.core.exceptions import ObjectDoesNotExist, PermissionDenied, SuspiciousOperation, ValidationError
from django.db import InterfaceError, OperationalError
from django.http import Http404, HttpResponse, UnreadablePostError
from rest_framework.exceptions import APIException

from django_flowq import exceptions
from django_flowq.jobs import failures
from django_flowq.jobs.backpressure import BatchExceedsCapacity
from django_flowq.values import conversions

# The hook encodes freezegun's subclass of datetime, which a project's tests put in every response.
encode_body = msgspec.json.Encoder(enc_hook=conversions.encode_zoned).encode


class ErrorBody(msgspec.Struct):
    error: str
    timestamp: datetime


class ApiError(Exception):
    """An HTTP error. The message names the invalid field and the remedy."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    def build_response(self) -> HttpResponse:
        body = ErrorBody(failures.sanitize_text(str(self), failures.MAX_MESSAGE_LENGTH), datetime.now(UTC))
        headers = _HEADERS_BY_STATUS.get(self.status)
        return HttpResponse(encode_body(body), "application/json", self.status, headers=headers)


_HEADERS_BY_STATUS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}
_STATUS_BY_TYPE: tuple[tuple[type[Exception], int], ...] = (
    (exceptions.PayloadTooLarge, 413),
    (exceptions.InvalidPayload, 400),
    (exceptions.InvalidOption, 400),
    (exceptions.InvalidWorkflow, 400),
    (exceptions.UnknownTask, 400),
    (exceptions.InvalidState, 409),
    # Not 429, which a client would retry for ever.
    (BatchExceedsCapacity, 413),
    (exceptions.QueueFull, 429),
    # A project's middleware or `expose` function also raises these to reject a call.
    (exceptions.PermanentError, 400),
    (SuspiciousOperation, 400),
    (PermissionDenied, 403),
    (Http404, 404),
    (UnreadablePostError, 400),
)


def convert_client_error(error: Exception) -> ApiError | None:
    """Convert a client error to an ApiError. Return None for a server error."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, APIException):
        return ApiError(error.status_code, _flatten_detail(error.detail))
    if isinstance(error, ValidationError):
        return ApiError(400, " ".join(error.messages))
    if isinstance(error, ObjectDoesNotExist):
        return ApiError(404, "The object was deleted during this request.")
    for error_type, status in _STATUS_BY_TYPE:
        if isinstance(error, error_type):
            return ApiError(status, str(error) or "This is not allowed.")
    return None


def _flatten_detail(detail: Any) -> str:
    """Flatten a DRF error detail, which is nested like the serializer's fields, to one string."""
    if isinstance(detail, dict):
        if "detail" in detail:
            return _flatten_detail(detail["detail"])
        return " ".join(f"{field}: {_flatten_detail(field_detail)}" for field, field_detail in detail.items())
    return " ".join(map(_flatten_detail, detail)) if isinstance(detail, list) else str(detail)


def convert_server_error(error: Exception) -> ApiError:
    """Return the generic ApiError for a server error. The cause is logged, never sent."""
    if isinstance(error, OperationalError | InterfaceError):
        return ApiError(503, "The database is not answering. Try again.")
    return ApiError(500, "The server failed. Its log has the cause.")


@contextmanager
def prefix_errors(location: str | Callable[[], str]) -> Iterator[None]:
    """Prefix any client error raised in the block with `location`, its path in the request."""
    try:
        yield
    except Exception as error:
        if (api_error := convert_client_error(error)) is None:
            raise
        raise ApiError(
            api_error.status, f"{location() if callable(location) else location}: {api_error}"
        ) from error
