"""Enforces `expose=` for every job, step, rollback and schedule that the views or the admin create."""

import inspect
from collections.abc import Awaitable
from typing import Any

from asgiref.sync import async_to_sync
from django.core.exceptions import ObjectDoesNotExist
from django.http import Http404

from django_flowq import validators
from django_flowq.api import errors
from django_flowq.api.callers import Caller
from django_flowq.api.errors import ApiError
from django_flowq.exceptions import InvalidPayload, UnknownTask, suggest_name
from django_flowq.tasks import registry
from django_flowq.tasks.task import Call, Task


def get_exposed_task_names() -> list[str]:
    return sorted(name for name, task in registry.tasks.items() if _is_exposed(task))


def get_exposed_task(name: str) -> Task[Any, Any]:
    name = validators.validate_name("task_name", name)
    try:
        task = registry.get_task(name)
    except UnknownTask:
        # The registry's own suggestion could name a task that is not exposed.
        raise ApiError(
            400, f"task_name: there is no task {name!r}. {suggest_name(name, get_exposed_task_names())}"
        ) from None
    if not task.definition.expose:
        raise ApiError(403, f"task_name: {name} cannot be named over HTTP, because it lacks expose=True.")
    if not _is_exposed(task):
        raise ApiError(
            403,
            f"task_name: {name} takes model instances, "
            "so its expose= must be a function that decides who may name which.",
        )
    return task


def prepare_call(caller: Caller, task: Task[Any, Any], payload: dict[str, Any] | None) -> Call:
    try:
        call = task.prepare_json(payload or {})
    except InvalidPayload:
        with errors.prefix_errors("payload"):
            raise
    return authorize_call(caller, call)


def authorize_call(caller: Caller, call: Call) -> Call:
    """Return `call`, or raise a 403 ApiError if its task's `expose` function rejects it."""
    expose = call.task.definition.expose
    if not callable(expose):
        return call
    if call.deferred:
        raise ApiError(
            403, f"task_name: {call.task_name} checks its arguments, so they must all be in the payload."
        )
    try:
        is_allowed: Any = expose(caller, call.typed_arguments)
        # An unawaited coroutine would be truthy.
        if inspect.isawaitable(is_allowed):
            is_allowed = _await_result(is_allowed)
    except ObjectDoesNotExist, Http404:
        # Respond as for another owner's row, so that callers cannot probe for primary keys.
        is_allowed = False
    if not is_allowed:
        raise ApiError(403, f"payload: this caller may not run {call.task_name} with these arguments.")
    return call


@async_to_sync
async def _await_result(awaitable: Awaitable[Any]) -> Any:
    return await awaitable


def _is_exposed(task: Task[Any, Any]) -> bool:
    definition = task.definition
    return callable(definition.expose) or (definition.expose and not definition.arguments.has_models)
