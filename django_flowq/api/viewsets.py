"""The `route` decorator and the base viewset of `api.views`.

A route is declared once, for the URL patterns, authorization, parsing and the OpenAPI document. It is served
through DRF with the project's authentication classes and none of its other DRF settings.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, wraps
from typing import Any, get_type_hints

from django.conf import settings
from django.core.signals import got_request_exception
from django.http import HttpRequest, HttpResponse, HttpResponseBase, QueryDict
from django.utils.log import log_response
from rest_framework.authentication import SessionAuthentication
from rest_framework.negotiation import DefaultContentNegotiation
from rest_framework.parsers import BaseParser
from rest_framework.request import Request
from rest_framework.settings import api_settings
from rest_framework.viewsets import ViewSet

from django_flowq import validators
from django_flowq.api import authentication, errors, parsers
from django_flowq.api.authentication import AccessLevel
from django_flowq.api.callers import Caller
from django_flowq.api.errors import ApiError
from django_flowq.api.schemas.common import EmptyInput


@dataclass(frozen=True)
class Route:
    """One API operation. The handler's annotations define its `body`, `query` and response types."""

    method: str
    path: str
    handler: Callable[..., Any]
    requirement: AccessLevel | str
    status: int = 200
    # Error statuses in addition to those that the other fields imply.
    error_statuses: tuple[int, ...] = ()
    # "job" or "workflow" for an event stream, which also accepts a watch token of that kind.
    stream_kind: str | None = None
    # For a handler that builds its own response: the media type and the schema types.
    response_content: tuple[str, Any] | None = None
    is_long_poll: bool = False
    idempotent: bool = False

    @cached_property
    def hints(self) -> dict[str, Any]:
        return get_type_hints(self.handler)


def route[Handler: Callable[..., Any]](
    request_line: str, requirement: AccessLevel | str, **details: Any
) -> Callable[[Handler], Handler]:
    """Serve a viewset's method at `request_line`, such as "GET api/v1/jobs/{id}"."""

    def decorate(handler: Handler) -> Any:
        method, path = request_line.split()
        declared_route = Route(method, path, handler, requirement, **details)

        @wraps(handler)
        def serve(view: Any, request: Request, **arguments: Any) -> HttpResponseBase:
            for part, parse in (("query", parsers.parse_query), ("body", parsers.parse_body)):
                if part in declared_route.hints:
                    arguments[part] = parse(request._request, declared_route.hints[part])
                elif method != "GET":
                    # Reject unexpected input: ignoring a misplaced filter would widen the write.
                    parse(request._request, EmptyInput)
            return build_response(handler(view, **arguments), declared_route.status)

        serve.route = declared_route  # type: ignore[attr-defined]
        return serve

    return decorate


def build_response(result: Any, status: int = 200) -> HttpResponseBase:
    if isinstance(result, HttpResponseBase):
        return result
    if result is None:
        response = HttpResponse(status=status)
        del response["Content-Type"]
        return response
    return HttpResponse(errors.encode_body(result), "application/json", status)


class _NoOpParser(BaseParser):
    """Leaves the body unread when DRF's CSRF check asks for the form. It is read after authentication."""

    media_type = "*/*"

    def parse(self, *args: Any, **kwargs: Any) -> Any:
        return QueryDict()


def build_drf_request(request: HttpRequest) -> Request:
    """Wrap `request` for DRF. Of the project's DRF settings, only the authentication classes apply."""
    # DRF's default includes Basic authentication, which would bypass a project's second factor.
    is_configured = "DEFAULT_AUTHENTICATION_CLASSES" in getattr(settings, "REST_FRAMEWORK", {})
    authentication_classes: Any = (
        api_settings.DEFAULT_AUTHENTICATION_CLASSES if is_configured else [SessionAuthentication]
    )
    return Request(
        request,
        [_NoOpParser()],
        [authenticator() for authenticator in authentication_classes],
        DefaultContentNegotiation(),
    )


class FlowqViewSet(ViewSet):
    """Leaves out the project's negotiation, versioning, permissions, throttles and exception handler."""

    caller: Caller
    # Excludes these routes from the project's own DRF schema.
    schema = None
    metadata_class = None
    renderer_classes = ()

    @classmethod
    def get_routes(cls) -> list[Route]:
        return [member.route for member in vars(cls).values() if hasattr(member, "route")]

    def get_idempotency_key(self, body_key: str | None) -> str | None:
        header = self.request.META.get("HTTP_IDEMPOTENCY_KEY", "").strip()
        if header and body_key not in (None, header):
            raise ApiError(400, "idempotency_key: it differs from the Idempotency-Key header.")
        return validators.validate_name("Idempotency-Key", header) if header else body_key

    def initialize_request(self, request: HttpRequest, *args: Any, **kwargs: Any) -> Request:
        return build_drf_request(request)

    def initial(self, request: Request, *args: Any, **kwargs: Any) -> None:
        if (action := self.action_map.get(str(request.method).lower())) is None:
            raise ApiError(405, f"This route takes {' or '.join(self.allowed_methods)}.")
        declared_route: Route = getattr(self, action).route
        if declared_route.requirement is not AccessLevel.PUBLIC:
            self.caller = authentication.authenticate(
                request, declared_route.requirement, declared_route.stream_kind
            )

    def _allowed_methods(self) -> list[str]:
        return [method.upper() for method in self.action_map]

    def finalize_response(self, request: Request, response: Any, *args: Any, **kwargs: Any) -> Any:
        # Responses depend on the caller, so shared caches must not store them.
        response.setdefault("Cache-Control", "private, no-store")
        if not response.streaming and response.content:
            response["Content-Length"] = len(response.content)
        return super().finalize_response(request, response, *args, **kwargs)

    def handle_exception(self, exc: Exception) -> Any:
        if api_error := errors.convert_client_error(exc):
            return api_error.build_response()
        # Report it as Django reports an uncaught exception, so that error trackers receive it.
        request, response = self.request._request, errors.convert_server_error(exc).build_response()
        got_request_exception.send(sender=None, request=request)
        log_response(
            "%s: %s", response.reason_phrase, request.path, response=response, request=request, exception=exc
        )
        return response
