"""Runs queries on another thread, where Celery's blocking API is called in a context that forbids them."""

import asyncio
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import cache, partial, wraps

from django.db import close_old_connections


def allow_in_event_loop[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Decorate `function` so that async code can call it, as it can call `delay()` with another broker."""

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            pass
        else:
            return call_on_own_connection(partial(function, *args, **kwargs))
        return function(*args, **kwargs)

    return call


def call_on_own_connection[R](function: Callable[[], R]) -> R:
    """Call `function` on a thread that is outside the caller's transaction, and wait for it."""

    def call() -> R:
        close_old_connections()
        try:
            return function()
        finally:
            close_old_connections()

    return _get_executor(os.getpid()).submit(copy_context().run, call).result()


@cache
def _get_executor(pid: int) -> ThreadPoolExecutor:
    """Cached by `pid`, because a forked child inherits the executor without its thread."""
    return ThreadPoolExecutor(1, "flowq-celery")
