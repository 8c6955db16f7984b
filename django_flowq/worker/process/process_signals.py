"""A worker process's POSIX signal handlers. They are reset in a forked child, and restored after a job."""

import os
import signal
import sys
import threading
from collections.abc import Callable
from typing import Any

from django_flowq.worker import launcher

_handlers: dict[int, Callable[..., None]] = {}
_fork_state = threading.local()


def install_handlers(on_stop_signal: Callable[..., None]) -> None:
    """Call it before any thread starts: threads inherit the mask, and pass it on to handlers' programs."""
    _handlers.update(dict.fromkeys(launcher.STOP_SIGNALS, on_stop_signal))
    if sys.platform != "win32":
        # Ignored by default and unused by applications. With a handler, it makes a system call return.
        _handlers[signal.SIGURG] = _ignore_signal
        os.register_at_fork(
            before=_block_signals, after_in_parent=_restore_mask, after_in_child=_restore_defaults
        )
    restore_handlers()
    launcher.unblock_stop_signals()


def restore_handlers() -> None:
    """On the main thread: reinstall the worker's handlers, and cancel an alarm that a job left pending."""
    if sys.platform != "win32":
        signal.alarm(0)
    for signal_number, handler in _handlers.items():
        if signal.getsignal(signal_number) is not handler:
            signal.signal(signal_number, handler)


def interrupt_system_call(thread_id: int) -> None:
    """Make a thread that is blocked in a system call raise its pending asynchronous exception."""
    if sys.platform != "win32":
        signal.pthread_kill(thread_id, signal.SIGURG)


def _ignore_signal(*_: Any) -> None:
    pass


def _block_signals() -> None:
    """A signal that is sent straight after the fork must wait for the child's default handlers."""
    _fork_state.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _handlers)


def _restore_mask() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _fork_state.mask)


def _restore_defaults() -> None:
    for signal_number, handler in _handlers.items():
        if signal.getsignal(signal_number) is handler:
            signal.signal(
                signal_number,
                signal.default_int_handler if signal_number == signal.SIGINT else signal.SIG_DFL,
            )
    _restore_mask()
