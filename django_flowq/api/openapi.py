"""Generates the OpenAPI 3.1 document, which `api.urls` serves, from the routes and their structs."""

import inspect
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from http import HTTPStatus
from importlib import metadata
from typing import Any

import msgspec

from django_flowq.api.authentication import AccessLevel
from django_flowq.api.errors import ErrorBody
from django_flowq.api.viewsets import FlowqViewSet, Route

_JSON_MEDIA_TYPE = "application/json"
_STRING_SCHEMA = {"type": "string"}
_SECURITY = {
    "key": {"type": "http", "scheme": "bearer", "description": "From `manage.py flowq createkey`."},
    "watch_token": {"type": "apiKey", "in": "query", "name": "token", "description": "From `watch_token()`."},
}


@cache
def get_version() -> str:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version("django-flowq")
    return "unknown"


def build_document(viewsets: Iterable[type[FlowqViewSet]]) -> dict[str, Any]:
    """Build the document without `servers`, which depends on where the project mounts the routes."""
    tagged = [(viewset.__name__, route) for viewset in viewsets for route in viewset.get_routes()]
    schema_types = list(
        {schema_type: None for _, route in tagged for schema_type in _get_schema_types(route)}
        | {ErrorBody: None}
    )
    schemas, components = msgspec.json.schema_components(
        schema_types, ref_template="#/components/schemas/{name}"
    )
    schemas_by_type = dict(zip(schema_types, schemas, strict=True))
    paths: dict[str, Any] = {}
    for tag, route in tagged:
        operation = {"tags": [tag], **_build_operation(route, schemas_by_type)}
        paths.setdefault(f"/{route.path}", {})[route.method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "django-flowq", "version": get_version()},
        "paths": paths,
        "components": {"schemas": components, "securitySchemes": _SECURITY},
    }


def _get_response_content(route: Route) -> tuple[str, tuple[Any, ...]]:
    return route.response_content or (
        _JSON_MEDIA_TYPE,
        () if route.hints["return"] is type(None) else (route.hints["return"],),
    )


def _get_schema_types(route: Route) -> list[Any]:
    return [*_get_response_content(route)[1], *([route.hints["body"]] if "body" in route.hints else [])]


def _build_operation(route: Route, schemas_by_type: dict[Any, Any]) -> dict[str, Any]:
    operation: dict[str, Any] = {
        "operationId": route.handler.__name__,
        "summary": inspect.getdoc(route.handler),
        "parameters": _build_parameters(route),
        "responses": _build_responses(route, schemas_by_type),
    }
    if route.requirement is not AccessLevel.PUBLIC:
        operation["security"] = [{"key": []}, *([{"watch_token": []}] if route.stream_kind else [])]
        requirement = route.requirement
        operation["description"] = (
            f"Takes {requirement.value}."
            if isinstance(requirement, AccessLevel)
            else f"A user needs `django_flowq.{requirement}`."
        )
    if body := route.hints.get("body"):
        is_required = any(field.required for field in msgspec.structs.fields(body))
        operation["requestBody"] = {
            "required": is_required,
            "content": {_JSON_MEDIA_TYPE: {"schema": schemas_by_type[body]}},
        }
    return operation


def _build_parameters(route: Route) -> list[dict[str, Any]]:
    parameters: list[dict[str, Any]] = []
    for name in re.findall(r"{(\w+)}", route.path):
        id_schema = {"type": "integer"} if "/dlq/" in route.path else {**_STRING_SCHEMA, "format": "uuid"}
        parameters.append(
            {
                "name": name,
                "in": "path",
                "required": True,
                "schema": id_schema if name == "id" else _STRING_SCHEMA,
            }
        )
    if query := route.hints.get("query"):
        for name, schema in msgspec.json.schema(query)["$defs"][query.__name__]["properties"].items():
            # A query string has no null.
            parameters.append({"name": name, "in": "query", "schema": schema.get("anyOf", [schema])[0]})
    if route.idempotent:
        parameters.append(
            {"name": "Idempotency-Key", "in": "header", "schema": {**_STRING_SCHEMA, "maxLength": 255}}
        )
    return parameters


def _build_responses(route: Route, schemas_by_type: dict[Any, Any]) -> dict[str, Any]:
    media_type, schema_types = _get_response_content(route)
    success: dict[str, Any] = {"description": HTTPStatus(route.status).phrase}
    if route.stream_kind:
        success["description"] = "The schema is that of each event. A watch token gets the smaller data."
        event_data_schema = {"anyOf": [schemas_by_type[schema_type] for schema_type in schema_types]}
        data = {**_STRING_SCHEMA, "contentMediaType": _JSON_MEDIA_TYPE, "contentSchema": event_data_schema}
        event = {"type": "object", "properties": {"event": {"const": "status"}, "data": data}}
        success["content"] = {media_type: {"schema": event}}
    elif schema_types:
        success["content"] = {media_type: {"schema": schemas_by_type[schema_types[0]]}}
    error_statuses = {*route.error_statuses, 503}
    for applies, statuses in (
        (route.requirement is not AccessLevel.PUBLIC, (401, 403)),
        ("{" in route.path, (404,)),
        ("query" in route.hints, (400,)),
        (route.method != "GET", (400, 411, 413)),
    ):
        error_statuses.update(statuses if applies else ())
    error = {"content": {_JSON_MEDIA_TYPE: {"schema": schemas_by_type[ErrorBody]}}}
    return {
        str(route.status): success,
        **{
            str(status): {"description": HTTPStatus(status).phrase, **error}
            for status in sorted(error_statuses)
        },
    }
