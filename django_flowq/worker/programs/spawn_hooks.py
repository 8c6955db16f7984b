"""Attributes each process that a handler starts to its run. `bootstrap` installs the hooks.

The operating system cannot tell: runs share a process, an event loop and multiprocessing's fork server.
So, in a worker process only, the standard library's public functions that start a process or hand work to
another thread are wrapped.
"""

import os
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import wraps
from multiprocessing.process import BaseProcess
from typing import Any
from weakref import WeakKeyDictionary
lazy from concurrent.futures import InterpreterPoolExecutor

lazy from django_flowq.db.records import ClaimedJob
lazy from django_flowq.worker.process import offload
lazy from django_flowq.worker.programs import tracking

# Its `run` is the run that the thread is working for now.
thread_state = threading.local()
_run_by_started_thread: WeakKeyDictionary[threading.Thread, ClaimedJob] = WeakKeyDictionary()
# The index of `env` among Popen's positional parameters.
_POPEN_ENV_INDEX = 10
_is_enabled = False


def install_hooks() -> None:
    """Call it before the project loads, so that `from os import system` gets the wrapper."""
    hooks: list[tuple[Any, str, Callable[..., Any]]] = [
        (subprocess.Popen, "__init__", _start_popen),
        (BaseProcess, "start", _start_multiprocessing_process),
        (threading.Thread, "start", _start_thread),
        (ThreadPoolExecutor, "submit", _submit_call),
    ]
    if sys.platform != "win32":
        hooks += [(os, name, _start_child) for name in ("fork", "forkpty", "posix_spawn", "posix_spawnp")]
        hooks.append((os, "system", _run_shell))
    for owner, name, hook in hooks:
        setattr(owner, name, _wrap_function(getattr(owner, name), hook))


def enable_hooks() -> None:
    """Call it once Django is set up. Until then the wrappers only call through."""
    global _is_enabled
    _is_enabled = True


def _wrap_function(original: Callable[..., Any], hook: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def call_hook(*args: Any, **kwargs: Any) -> Any:
        if _is_enabled and (run := _get_current_run()):
            return hook(run, original, *args, **kwargs)
        return original(*args, **kwargs)

    return call_hook


def _get_current_run() -> ClaimedJob | None:
    run: ClaimedJob | None = (
        offload.current_run.get(None)
        or getattr(thread_state, "run", None)
        or _run_by_started_thread.get(threading.current_thread())
    )
    return None if run is None or run.ended_ns else run


def _get_environment(run: ClaimedJob) -> dict[str, str]:
    return {**os.environ, tracking.RUN_VARIABLE: tracking.get_marker(run)}


def _start_popen(
    run: ClaimedJob, original: Callable[..., None], popen: Any, /, *args: Any, **kwargs: Any
) -> None:
    # An explicit environment is passed on unchanged.
    if len(args) <= _POPEN_ENV_INDEX and kwargs.get("env") is None:
        kwargs["env"] = _get_environment(run)
    try:
        original(popen, *args, **kwargs)
    finally:
        if pid := getattr(popen, "pid", None):
            tracking.record_process(run, pid, needs_reaping=False)


def _start_multiprocessing_process(
    run: ClaimedJob, original: Callable[..., None], process: BaseProcess
) -> None:
    original(process)
    if process.pid:
        tracking.record_process(run, process.pid, needs_reaping=False)


def _start_child(run: ClaimedJob, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    # forkpty returns the pid and a descriptor. In a forked child the pid is 0.
    if pid := result[0] if isinstance(result, tuple) else result:
        tracking.record_process(run, pid, needs_reaping=True)
    return result


def _run_shell(run: ClaimedJob, _: Callable[..., int], /, command: str | bytes) -> int:
    """Does what the C library's system() does, which would reveal no pid and cannot be interrupted."""
    sys.audit("os.system", command)
    return os.waitpid(os.posix_spawn("/bin/sh", ["sh", "-c", command], _get_environment(run)), 0)[1]


def _start_thread(run: ClaimedJob, original: Callable[..., None], thread: threading.Thread) -> None:
    _run_by_started_thread[thread] = run
    original(thread)


def _submit_call(
    run: ClaimedJob,
    original: Callable[..., Future[Any]],
    executor: ThreadPoolExecutor,
    function: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Future[Any]:
    """An executor may be shared, so a call belongs to the run that submits it and not to its thread's."""

    def call_for_run() -> Any:
        thread_state.run = run
        try:
            return function(*args, **kwargs)
        finally:
            thread_state.run = None

    # This subclass has to pickle the function.
    if isinstance(executor, InterpreterPoolExecutor):
        return original(executor, function, *args, **kwargs)
    return original(executor, call_for_run)
