"""Loads the classes in FLOWQ["MIDDLEWARE"] and calls their hooks, for `enqueue` and `execute`."""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, NamedTuple

from django.core.exceptions import ImproperlyConfigured
from django.db import connections
from django.utils.module_loading import import_string

from django_flowq import conf

# Threads start only as needed, and the worker's async slots bound how many that is.
_thread_pool = ThreadPoolExecutor(max_workers=10_000, thread_name_prefix="flowq-middleware")


class Hooks(NamedTuple):
    enqueue: tuple[Callable[..., Any], ...]
    run: tuple[Callable[..., Any], ...]


def get_hooks() -> Hooks:
    return _load(conf.get_settings().middleware)


@cache
def _load(paths: tuple[str, ...]) -> Hooks:
    layers = []
    for path in paths:
        try:
            layer = import_string(path)()
        except ImportError as error:
            raise ImproperlyConfigured(f"FLOWQ.MIDDLEWARE: cannot import {path}: {error}") from error
        if not any(hasattr(layer, name) for name in Hooks._fields):
            raise ImproperlyConfigured(f"FLOWQ.MIDDLEWARE: {path} needs an enqueue or a run method.")
        layers.append(layer)
    return Hooks(
        *(tuple(getattr(layer, name) for layer in layers if hasattr(layer, name)) for name in Hooks._fields)
    )


def call_layers[T, R](layers: tuple[Callable[..., Any], ...], argument: T, innermost: Callable[[T], R]) -> R:
    """Call `innermost(argument)` through `layers`, outermost first. A layer may replace `argument`."""
    if not layers:
        return innermost(argument)
    result: R = layers[0](
        argument, lambda next_argument=argument: call_layers(layers[1:], next_argument, innermost)
    )
    return result


async def acall_layers[T](
    layers: tuple[Callable[..., Any], ...], argument: T, innermost: Callable[[T], Awaitable[Any]]
) -> Any:
    """Middleware is sync. It gets a thread, from which `call_next` waits for `innermost` on this loop.

    Errors cross between them as values, because futures treat cancellation and SystemExit specially.
    """
    loop = asyncio.get_running_loop()
    inner_tasks: list[asyncio.Task[Any] | None] = []

    async def call_on_loop(next_argument: T) -> tuple[Any, BaseException | None]:
        inner_tasks.append(asyncio.current_task())
        try:
            return await innermost(next_argument), None
        except BaseException as error:
            return None, error

    def wait_for_loop(next_argument: T) -> Any:
        return _return_or_raise(*asyncio.run_coroutine_threadsafe(call_on_loop(next_argument), loop).result())

    def call_on_thread() -> tuple[Any, BaseException | None]:
        try:
            return call_layers(layers, argument, wait_for_loop), None
        except BaseException as error:
            return None, error
        finally:
            # Deleted too, so that the next job on this thread finds no attribute of theirs.
            for connection in connections.all(initialized_only=True):
                del connections[connection.alias]
                connection.close()

    outcome = loop.run_in_executor(_thread_pool, contextvars.copy_context().run, call_on_thread)
    while not outcome.done():
        try:
            await asyncio.shield(outcome)
        except asyncio.CancelledError:
            for task in filter(None, inner_tasks):
                task.cancel()
    return _return_or_raise(*outcome.result())


def _return_or_raise(value: Any, error: BaseException | None) -> Any:
    if error is not None:
        raise error
    return value
