"""Raises an exception in another thread, only while that thread executes the work to be interrupted.

The thread executors use it for runs, and `offload` for the sync calls of async handlers.
"""

import ctypes
import threading
from typing import Any, Protocol

from django_flowq.db import sessions
from django_flowq.exceptions import Interrupted
from django_flowq.worker.process import process_signals

# Shared by all slots, so that work is either marked before it starts or interrupted, never both.
_lock = threading.Lock()


class Work(Protocol):
    """A unit of interruptible work: a run, or one offloaded call."""

    interruption: type[Interrupted] | None
    is_committing: bool


class Slot:
    """Tracks the work that one thread is executing. Work is interrupted at most once."""

    def __init__(self) -> None:
        self.work: Work | None = None
        self.thread_id = 0
        self.connections: list[Any] = []

    def enter(self, work: Work) -> None:
        """Begin `work` on this slot's thread, or raise its interruption if it already has one."""
        with _lock:
            if work.interruption:
                raise work.interruption
            self.work = work

    def leave(self, work: Work) -> None:
        """After this, no interruption meant for `work` can reach the thread."""
        with _lock:
            self.work = None
        if work.interruption:
            raise_in_thread(self.thread_id, None)


def begin_commit(work: Work) -> None:
    """Block interruptions of `work`, after which it could not tell whether it had committed."""
    with _lock:
        work.is_committing = True


def interrupt(work: Work, kind: type[Interrupted], slots: list[Slot]) -> None:
    """Raise `kind` in the slot that executes `work` and cancel its query, or prevent it from starting."""
    with _lock:
        if work.interruption:
            return
        work.interruption = kind
        if work.is_committing or not (slot := next((slot for slot in slots if slot.work is work), None)):
            return
        # The thread closes these before any other work, so cancelling cannot hit another's query.
        job_connections = slot.connections.copy()
        raise_in_thread(slot.thread_id, kind)
    for connection in job_connections:
        sessions.cancel_query(connection)
    with _lock:
        # While the slot has the work, its thread exists.
        if slot.work is work:
            process_signals.interrupt_system_call(slot.thread_id)


def raise_in_thread(thread_id: int, kind: type[BaseException] | None) -> None:
    """Raise `kind` at the thread's next bytecode instruction. None clears an exception that is pending."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread_id), kind and ctypes.py_object(kind))
