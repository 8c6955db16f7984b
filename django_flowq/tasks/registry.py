"""The tasks of this process, by name.

The decorators register them; the worker and interfaces look them up.
"""

import inspect
import logging
import time
from collections.abc import Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from importlib import import_module
from typing import Any

from django.apps import apps
from django.utils.module_loading import import_string

from django_flowq import conf
from django_flowq.exceptions import InvalidOption, UnknownTask, suggest_name
from django_flowq.tasks.definition import TaskDefinition
from django_flowq.tasks.factory import define_remote_task
from django_flowq.tasks.task import Task

logger = logging.getLogger("django_flowq")

tasks: dict[str, Task[Any, Any]] = {}
# An import can fail transiently, for example if the module connects to a service.
IMPORT_RETRY_SECONDS = 30.0
_import_after: dict[str, float] = {}


def register_task(task: Task[Any, Any]) -> Task[Any, Any]:
    _check_shared_rate_limit(task.definition)
    # The same function is registered again when its module is reloaded.
    if (existing := tasks.get(task.name)) and _get_origin(existing) != _get_origin(task):
        raise InvalidOption(
            "name", f"{_get_origin(existing)} is already called {task.name!r}. Choose another name."
        )
    tasks[task.name] = task
    return task


def get_task(name: str) -> Task[Any, Any]:
    """Return the task for an untrusted name, as from a request, form or command. It imports nothing."""
    name = name.strip()
    if name in tasks:
        return tasks[name]
    if any(fnmatchcase(name, pattern) for pattern in conf.get_settings().remote_tasks):
        return define_remote_task(name, {"expose": True})
    raise UnknownTask(f"There is no task {name!r:.120}. {suggest_name(name, tasks)}")


def find_task(name: str, traits: Mapping[str, Any] | None) -> Task[Any, Any] | None:
    """Return the task of a stored job, importing the module recorded in `traits` if necessary."""
    module = (traits or {}).get("module")
    if name not in tasks and module and time.monotonic() >= _import_after.get(module, 0):
        try:
            import_module(module)
        except Exception, SystemExit:
            _import_after[module] = time.monotonic() + IMPORT_RETRY_SECONDS
            logger.exception("Could not import %s to find the task %s.", module, name)
    if name not in tasks and (adopter := (traits or {}).get("adopter")):
        # Importing its module does not register another framework's task; the `adopter` function does.
        with suppress(ImportError):
            import_string(adopter)(name)
    return tasks.get(name)


def get_lookup_traits(task: Task[Any, Any]) -> dict[str, Any]:
    """Return the traits that `find_task` needs to locate `task` in another process."""
    _reject_superseded(task)
    module = task.definition.module
    app, _, module_name = module.rpartition(".")
    is_discovered = module_name == "tasks" and any(config.name == app for config in apps.get_app_configs())
    # A remote task's module is needed only for its limits.
    is_needed = not task.definition.remote or task.definition.is_limited
    return dict(task.definition.traits or {}) | ({} if is_discovered or not is_needed else {"module": module})


def _reject_superseded(task: Task[Any, Any]) -> None:
    """Closures, lambdas and bound methods can share a dotted path, and only the last stays registered."""
    func = task.func
    is_ambiguous = task.name == _get_origin(task) and ("<" in task.name or inspect.ismethod(func))
    if is_ambiguous and tasks.get(task.name, task).func != func:
        raise InvalidOption(
            "name", f"a later task is also called {task.name!r}, and would run instead. Give each a name=."
        )


def _get_origin(task: Task[Any, Any]) -> str:
    func = inspect.unwrap(task.func)
    return f"{func.__module__}.{getattr(func, '__qualname__', task.name)}"


def _check_shared_rate_limit(definition: TaskDefinition) -> None:
    """Reject a shared rate limit whose `per` differs from another task's, because they share one window."""
    if not (per_by_name := {rate.name: rate.per for rate in definition.rate_limit or () if rate.name}):
        return
    for other in tasks.values():
        for other_rate in other.definition.rate_limit or ():
            per = per_by_name.get(other_rate.name or "", other_rate.per)
            if per != other_rate.per and other.name != definition.name:
                raise InvalidOption(
                    "rate_limit",
                    f"{other.name} counts {other_rate.name!r} per {other_rate.window_seconds:g} s. "
                    "Use the same `per`.",
                )
