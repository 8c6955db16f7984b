"""Builds an unregistered Task from a function and its options.

Called by the decorators, by the registry for REMOTE_TASKS patterns, and by the integrations.
"""

from collections.abc import Callable, Mapping
from inspect import Parameter
from typing import Any

from django_flowq import options, validators
from django_flowq.exceptions import InvalidOption
from django_flowq.tasks.definition import DEFINITION_VALIDATORS, SCHEDULE_OPTIONS, TaskDefinition
from django_flowq.tasks.task import Task
from django_flowq.values import type_hints

_VALIDATORS: Mapping[str, validators.Validator] = {
    **options.DEFAULT_OPTION_VALIDATORS,
    "start_by": validators.allow_none(
        lambda option, value: validators.validate_datetime_or_delay(
            option, validators.validate_seconds(option, value)
        )
    ),
    **DEFINITION_VALIDATORS,
    **dict.fromkeys(SCHEDULE_OPTIONS, lambda _, value: value),
}


def define_remote_task(name: str, task_options: Mapping[str, Any], module: str = __name__) -> Task[..., Any]:
    def remote_handler(**payload: Any) -> Any:
        raise TypeError(f"{name} runs on remote workers. Enqueue it instead of calling it.")

    return define_task(remote_handler, {**task_options, "name": name}, remote=True, module=module)


def define_task(
    func: Callable[..., Any], task_options: Mapping[str, Any], **definition_fields: Any
) -> Task[Any, Any]:
    """Create a task without registering it. `definition_fields` are set on its TaskDefinition unvalidated."""
    if not callable(func):
        raise InvalidOption("func", f"@task takes its options by name, as in @task(name={func!r}).")
    validated = validators.validate_options(task_options, _VALIDATORS)
    schedule = {option: validated.pop(option) for option in SCHEDULE_OPTIONS if option in validated}
    fields = {option: validated.pop(option) for option in DEFINITION_VALIDATORS if option in validated}
    _reject_method(func)
    if "name" not in fields:
        fields["name"] = _get_dotted_path(func)
    definition = TaskDefinition(
        func, **{"module": func.__module__, "schedule": schedule or None, **fields, **definition_fields}
    )
    if definition.at_most_once:
        validated.setdefault("max_attempts", 1)
    return Task(definition, {}).using(**validated)


def _reject_method(func: Callable[..., Any]) -> None:
    scope = getattr(func, "__qualname__", "").rpartition(".")[0]
    first_parameter = next(iter(type_hints.get_signature(func).parameters), None)
    if first_parameter in ("self", "cls") and scope and not scope.endswith("<locals>"):
        raise InvalidOption(
            "func",
            f"{func.__qualname__} is a method, and a worker would have no {first_parameter!r} to call it on. "
            "Make the task a function or a static method, and pass its inputs as arguments.",
        )


def _get_dotted_path(func: Callable[..., Any]) -> str:
    if not (path := getattr(func, "__qualname__", None)):
        raise InvalidOption("name", f"a {type(func).__name__} has no name of its own, so pass name=.")
    kinds = [parameter.kind for parameter in type_hints.get_signature(func).parameters.values()]
    forwards_arguments = kinds[-2:] == [Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD]
    if forwards_arguments and "<locals>" in path and getattr(func, "__closure__", None):
        raise InvalidOption(
            "name",
            f"every function under this decorator would be named {path}. "
            "Use functools.wraps in the decorator, or pass name=.",
        )
    return validators.validate_name("name", f"{func.__module__}.{path}")
