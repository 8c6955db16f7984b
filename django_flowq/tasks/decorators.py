"""The public decorators `task` and `batch_task`, and `remote_task`. Each defines a task and registers it."""

import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any, Concatenate, Literal, ParamSpec, Protocol, TypeVar, Unpack, overload

from django_flowq import validators
from django_flowq.exceptions import InvalidOption
from django_flowq.tasks import registry
from django_flowq.tasks.definition import TaskOptions
from django_flowq.tasks.factory import define_remote_task, define_task
from django_flowq.tasks.limits import MAX_BATCH_SIZE, Batch
from django_flowq.tasks.task import Task

P = ParamSpec("P")
R = TypeVar("R")
Item = TypeVar("Item")


@overload
def task[**P, R](func: Callable[P, R], /) -> Task[P, R]: ...
@overload
def task(
    *, takes_context: Literal[True], **task_options: Unpack[TaskOptions]
) -> Callable[[Callable[Concatenate[Any, P], R]], Task[P, R]]: ...
@overload
def task(
    *, takes_context: Literal[False] = False, **task_options: Unpack[TaskOptions]
) -> Callable[[Callable[P, R]], Task[P, R]]: ...
def task(func: Callable[..., Any] | None = None, /, **task_options: Any) -> Any:
    """Declare a sync or async function as a task. Use it as `@task` or `@task(**options)`."""

    def decorate(func: Callable[..., Any]) -> Task[Any, Any]:
        return registry.register_task(define_task(func, task_options).wrap_function())

    return decorate if func is None else decorate(func)


class _BatchDecorator(Protocol):
    @overload
    def __call__(self, func: Callable[[list[Item]], Any], /) -> Task[[Item], Any]: ...
    @overload
    def __call__(self, func: Callable[[Any, list[Item]], Any], /) -> Task[[Item], Any]: ...


def batch_task(
    *,
    size: int = 100,
    wait: float | timedelta = 1,
    takes_context: bool = False,
    **task_options: Unpack[TaskOptions],
) -> _BatchDecorator:
    """Declare a function that takes a list as a task. Each job is one item: `task.enqueue(item)`.

    The handler receives up to `size` items, once that many are waiting or one has waited for `wait`. It
    returns None, a list with an outcome for each item, or a dict of outcomes by index. An outcome that is an
    exception fails only that item; any other value is the item's result.
    """
    batch = Batch(
        validators.validate_integer("size", size, 1, MAX_BATCH_SIZE),
        validators.validate_seconds("wait", wait),
    )

    def decorate(func: Callable[..., Any], /) -> Task[Any, Any]:
        new_task = define_task(func, {**task_options, "takes_context": takes_context}, batch=batch)
        return registry.register_task(new_task.wrap_function())

    return decorate


def remote_task(name: str, **task_options: Unpack[TaskOptions]) -> Task[..., Any]:  # type: ignore[misc]
    """Declare a task whose handler runs in another program, which leases its jobs over HTTP."""
    for option in ("atomic", "takes_context", "fail_on", "retry_on"):
        if option in task_options:
            raise InvalidOption(option, "a remote task has no Python handler for this to apply to.")
    module = sys._getframe(1).f_globals.get("__name__", __name__)
    return registry.register_task(define_remote_task(name, task_options, module))
