"""Builds the URL patterns of `django_flowq.urls` from the viewsets' routes."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache, partial, wraps
from typing import Any

from django.db import connections as databases
from django.db import transaction
from django.http import HttpRequest, HttpResponseBase
from django.urls import URLPattern, path, re_path
from django.views.decorators.csrf import csrf_exempt
from django.views.decorators.http import require_safe

from django_flowq.api import openapi, swagger
from django_flowq.api.errors import ApiError
from django_flowq.api.streams import connections, long_polls
from django_flowq.api.views.dead_letters import DeadLetters
from django_flowq.api.views.jobs import Jobs
from django_flowq.api.views.schedules import Schedules
from django_flowq.api.views.system import Probes, System
from django_flowq.api.views.workers import Workers
from django_flowq.api.views.workflows import Workflows
from django_flowq.api.viewsets import Route, build_response

View = Callable[..., Any]

VIEWSETS = (Jobs, Workers, Workflows, Schedules, DeadLetters, System, Probes)


def build_urlpatterns() -> list[URLPattern]:
    views: list[tuple[str, View, str]] = [
        *_iterate_routes(),
        ("openapi.json", require_safe(_serve_openapi_document), "openapi"),
        ("docs", require_safe(swagger.serve_page), "docs"),
        ("docs/<str:name>", require_safe(swagger.serve_asset), "docs_asset"),
    ]
    return [
        *(path(pattern, _exempt_from_middleware(view), name=name) for pattern, view, name in views),
        re_path(r"^api/v1/(?P<rest>[\s\S]*)", _exempt_from_middleware(_serve_not_found), name="no_route"),
    ]


def _iterate_routes() -> Iterator[tuple[str, View, str]]:
    """Yield (pattern, view, name) in declaration order, so declare "jobs/cancel" before "jobs/{id}"."""
    for viewset in VIEWSETS:
        by_path: defaultdict[str, list[Route]] = defaultdict(list)
        for route in viewset.get_routes():
            by_path[route.path].append(route)
        for template, routes in by_path.items():
            view: View = viewset.as_view({route.method.lower(): route.handler.__name__ for route in routes})
            if routes[0].is_long_poll:
                view = long_polls.long_poll(view)
            elif routes[0].stream_kind:
                view = wraps(view)(partial(connections.call_and_release_connection, view))
            pattern = template.replace("{id}", "<str:id>").replace("{queue}", "<path:queue>")
            yield pattern, view, routes[0].handler.__name__


def _exempt_from_middleware(view: View) -> View:
    """Exempt `view` from CSRF and login middleware, and from ATOMIC_REQUESTS.

    Each operation has its own transaction, and none may stay open while a request waits.
    """
    view = csrf_exempt(view)
    view.login_required = False  # type: ignore[attr-defined]
    for alias in databases:
        view = transaction.non_atomic_requests(alias)(view)
    return view


@cache
def _get_openapi_document() -> dict[str, Any]:
    return openapi.build_document(VIEWSETS)


def _serve_openapi_document(request: HttpRequest) -> HttpResponseBase:
    # Under ASGI, `request.path` lacks a FORCE_SCRIPT_NAME.
    mount = request.META.get("SCRIPT_NAME", "").rstrip("/") + request.path_info.removesuffix("/openapi.json")
    return build_response({**_get_openapi_document(), "servers": [{"url": mount or "/"}]})


def _serve_not_found(request: HttpRequest, rest: str) -> HttpResponseBase:
    hint = "Routes have no trailing slash." if rest.endswith("/") else "openapi.json lists them."
    return ApiError(404, f"There is no route api/v1/{rest:.200}. {hint}").build_response()
