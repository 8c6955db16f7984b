"""Enforces Celery's soft time limit for `execute`. The hard limit is the job's `timeout`."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from celery.exceptions import SoftTimeLimitExceeded

from django_flowq.worker.process import interrupts


@contextmanager
def enforce_soft_limit(request: Any, seconds: float) -> Iterator[None]:
    """Raise SoftTimeLimitExceeded in this thread if the block is still running after `seconds`.

    On the main thread it uses SIGUSR1, as Celery does, which also ends a blocking system call.
    """
    thread_id, lock, is_running = threading.get_ident(), threading.Lock(), True
    uses_signal = sys.platform != "win32" and threading.current_thread() is threading.main_thread()

    def raise_error(*_: object) -> None:
        if is_running:
            raise SoftTimeLimitExceeded

    def interrupt_thread() -> None:
        request.on_timeout(soft=True, timeout=seconds)
        with lock:
            if is_running and uses_signal:
                signal.pthread_kill(thread_id, signal.SIGUSR1)
            elif is_running:
                interrupts.raise_in_thread(thread_id, SoftTimeLimitExceeded)

    if uses_signal:
        # It stays installed, because the default action for a late signal would end the process.
        signal.signal(signal.SIGUSR1, raise_error)
    timer = threading.Timer(seconds, interrupt_thread)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        with lock:
            is_running = False
        timer.cancel()
