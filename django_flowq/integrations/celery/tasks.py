"""Registers a flowq task for each Celery task, with Celery's defaults and the task's `flowq` options."""

import inspect
import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from fractions import Fraction
from threading import RLock
from typing import Any

from celery.utils.time import rate

from django_flowq.exceptions import InvalidOption, InvalidPayload, suggest_name
from django_flowq.integrations.celery import get_app, messages
from django_flowq.jobs import outcome_hooks
from django_flowq.tasks import extensions, registry
from django_flowq.tasks.factory import define_task
from django_flowq.tasks.limits import TENANT, RateLimit
from django_flowq.tasks.task import Task
lazy from django_flowq.integrations.celery.execute import run_message

# Both dotted paths are stored in job rows.
HOOK_TRAITS = {
    "adopter": f"{__name__}.adopt_task",
    outcome_hooks.TRAIT: f"{__package__}.outcomes.HOOK",
}
_KEYED_OPTIONS = ("concurrency", "rate_limit", "breaker", "unique", "debounce")
_FLOWQ_OPTIONS = (*_KEYED_OPTIONS, "on_dead_letter", "tenant")

_lock = RLock()
_are_modules_imported = False


def register_tasks() -> dict[str, InvalidOption]:
    """Import the app's task modules and register their tasks. Return the errors by task name."""
    errors = {}
    _import_task_modules()
    for name in list(get_app().tasks):
        try:
            get_task(name)
        except InvalidOption as error:
            errors[name] = error
    return errors


def adopt_task(name: str) -> None:
    """Called by the registry for a stored job whose task is not registered yet."""
    extensions.load_extensions()


def get_task(name: str) -> Task[Any, Any]:
    """Return the flowq task for the Celery task `name`, which need not exist in this process."""
    if (task := registry.tasks.get(name)) and task.func is handle_message:
        return task
    app = get_app()
    if name not in app.tasks:
        # `send_task` needs the task's limits too.
        _import_task_modules()
    if (celery_task := app.tasks.get(name)) is None:
        return _define_task(name, {"timeout": app.conf.task_time_limit}, app.conf.task_acks_late, __name__)
    options = {"timeout": celery_task.time_limit or None} | _build_limits(celery_task)
    return registry.register_task(_define_task(name, options, celery_task.acks_late, celery_task.__module__))


def get_tenant(name: str, payload: Callable[[], messages.Payload]) -> Any:
    """Return the tenant that the `flowq` option of the task `name` derives from a payload, or None."""
    celery_task = get_app().tasks.get(name)
    key = getattr(celery_task, "flowq", {}).get("tenant")
    return None if key is None else _bind_key(celery_task, "tenant", key)(**payload())


def handle_message(
    context: Any, id: Any = None, args: Any = None, kwargs: Any = None, message: Any = None
) -> None:
    """The handler of every Celery task. Its parameters are the keys of a payload."""
    run_message(context.claimed_job, {"id": id, "args": args, "kwargs": kwargs, "message": message})


def _define_task(name: str, options: dict[str, Any], acks_late: bool, module: str) -> Task[Any, Any]:
    # The trait alone: the option `at_most_once` would also start a process for each job.
    traits = HOOK_TRAITS if acks_late else HOOK_TRAITS | {"at_most_once": True}
    options |= {"name": name, "takes_context": True, "max_attempts": 1, "priority": 0}
    task = define_task(handle_message, options, module=module, traits=traits)
    if task.definition.is_encrypted:
        raise InvalidOption(
            "encrypted",
            "Celery's results and chords are stored as plain text, so a Celery task cannot be encrypted. "
            "Remove 'encrypted' from TASK_DEFAULTS, and pass encrypted=True to each @task.",
        )
    return task


def _import_task_modules() -> None:
    global _are_modules_imported
    with _lock, ExitStack() as stack:
        if _are_modules_imported:
            return
        # Set first, because an imported module may publish a message.
        _are_modules_imported = True
        if "CELERY_SKIP_CHECKS" not in os.environ:
            # Celery would run the system checks, one of which calls this function.
            os.environ["CELERY_SKIP_CHECKS"] = "1"
            stack.callback(os.environ.pop, "CELERY_SKIP_CHECKS")
        try:
            get_app().loader.import_default_modules()
        except BaseException:
            _are_modules_imported = False
            raise


def _build_limits(celery_task: Any) -> dict[str, Any]:
    options = dict(getattr(celery_task, "flowq", {}))
    for name in options:
        if name not in _FLOWQ_OPTIONS:
            raise InvalidOption(f"flowq.{name}", f"unknown option. {suggest_name(name, _FLOWQ_OPTIONS)}")
    if (tenant := options.pop("tenant", None)) is not None:
        _bind_key(celery_task, "tenant", tenant)
    for name in _KEYED_OPTIONS:
        if isinstance(value := options.get(name), list | tuple):
            options[name] = [_bind_limit(celery_task, name, limit) for limit in value]
        elif value is not None:
            options[name] = _bind_limit(celery_task, name, value)
    if rate(celery_task.rate_limit) and not celery_task.app.conf.worker_disable_rate_limits:
        if "rate_limit" in options:
            raise InvalidOption("flowq.rate_limit", "the task also has Celery's rate_limit. Remove one.")
        options["rate_limit"] = _convert_rate(rate(celery_task.rate_limit))
    return options


def _bind_limit(celery_task: Any, option: str, limit: Any) -> Any:
    if (
        not hasattr(limit, "key")
        or limit.key is TENANT
        or not (limit.key or option in ("unique", "debounce"))
    ):
        return limit
    return replace(limit, key=_bind_key(celery_task, option, limit.key))


def _convert_rate(per_second: float) -> RateLimit:
    """Celery spaces starts evenly, so the window is one start long, or about a tenth of a second if more."""
    limit = max(1, int(Fraction(per_second) / 10))
    return RateLimit(limit, per=limit / per_second)


def _bind_key(celery_task: Any, option: str, key: str | Callable[..., Any] | None) -> Callable[..., Any]:
    """Convert `key`, which refers to the Celery task's parameters, to a function of a payload."""
    signature = inspect.signature(celery_task.run)
    key_parameters = inspect.signature(key).parameters.values() if callable(key) else ()
    takes_any_name = any(parameter.kind is parameter.VAR_KEYWORD for parameter in key_parameters)
    names = [key] if isinstance(key, str) else [p.name for p in key_parameters if p.kind is not p.VAR_KEYWORD]
    for name in names:
        if name not in signature.parameters:
            advice = suggest_name(name, signature.parameters)
            raise InvalidOption(f"flowq.{option}", f"{celery_task.name} has no argument {name!r}. {advice}")

    def read_key(**payload: Any) -> Any:
        args, kwargs, _ = messages.load_message(get_app(), payload).payload
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            raise InvalidPayload(f"{celery_task.name}: {error}.") from None
        bound.apply_defaults()
        arguments: Mapping[str, Any] = bound.arguments
        if key is None:
            return dict(arguments)
        if isinstance(key, str):
            return arguments[key]
        return key(**(arguments if takes_any_name else {name: arguments[name] for name in names}))

    return read_key
