"""The thread pools behind an async handler's `sync_to_async`, ORM calls and `asyncio.to_thread`.

Cancelling a coroutine does not stop the thread that it was awaiting. These executors, which `AsyncExecutor`
installs, record the job of each call, so that the call can be interrupted and the job waits until it stops.
"""

import asyncio
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

from django_flowq.db import session_reuse
from django_flowq.db.records import ClaimedJob
from django_flowq.exceptions import Interrupted, PermanentError
from django_flowq.worker import connection_cleanup
from django_flowq.worker.process import interrupts

# Enough that jobs with session state, which hold a connection each, seldom have to open one.
_MAX_IDLE_SESSIONS = 8

current_run: ContextVar[ClaimedJob] = ContextVar("current_run")
jobs_by_run: dict[ClaimedJob, OffloadedJob] = {}
"""The running async jobs that have submitted a call to a thread."""

# Guards `jobs_by_run` and the state of the ThreadSensitiveExecutor.
_lock = threading.RLock()


class OffloadedCall:
    """One call that an async handler has submitted to a thread."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self.interruption: type[Interrupted] | None = None
        self.is_committing = False
        self._function = function
        self._slot = interrupts.Slot()

    def interrupt(self, kind: type[Interrupted]) -> None:
        interrupts.interrupt(self, kind, [self._slot])

    def run(self, keep_state: bool = False) -> Any:
        """Call the function. With `keep_state`, the thread keeps session state for the job's next call."""
        slot = self._slot
        slot.thread_id, slot.connections = threading.get_ident(), connection_cleanup.get_job_connections()
        try:
            try:
                slot.enter(self)
                result = connection_cleanup.create_context().run(self._function)
            finally:
                slot.leave(self)
        finally:
            # Repeated, because the interruption may have been raised inside the first call.
            slot.leave(self)
            was_interrupted = self.interruption is not None
            # Other jobs' calls may come next and wait for its locks, so no transaction can span calls.
            if keep_state:
                had_transaction = connection_cleanup.release_connections(was_interrupted, keep_stateful=True)
            else:
                had_transaction = connection_cleanup.clean_up_connections(slot.connections, was_interrupted)
        if had_transaction:
            raise PermanentError(connection_cleanup.OPEN_TRANSACTION_MESSAGE)
        return result


class OffloadedJob:
    """One async job's unfinished calls, and the thread for those that are thread-sensitive."""

    def __init__(self) -> None:
        self.calls: set[OffloadedCall] = set()
        self.thread: ThreadPoolExecutor | None = None
        self.has_session_state = False
        self.is_finished = False
        self.on_idle: Callable[[], object] | None = None

    def track_call(self, call: OffloadedCall, future: Future[Any]) -> None:
        self.calls.add(call)
        future.add_done_callback(partial(self._untrack_call, call))

    def _untrack_call(self, call: OffloadedCall, _: Future[Any]) -> None:
        with _lock:
            self.calls.discard(call)
            if self.is_finished and self.on_idle and not self.calls:
                self.on_idle()


def get_calls(run: ClaimedJob) -> list[OffloadedCall]:
    """Return the unfinished calls of `run`."""
    return list(job.calls) if (job := jobs_by_run.get(run)) else []


async def finish_job(run: ClaimedJob) -> None:
    """Wait until an interrupted job's calls have stopped, and the job's session locks are released."""
    job = jobs_by_run[run]
    while run.interruption and job.calls:
        with suppress(asyncio.CancelledError):
            await asyncio.sleep(0.01)
    with _lock:
        job.is_finished = True
        # A task that the handler left running may still have a call on the job's thread.
        cleanup = job.on_idle() if job.on_idle and not job.calls else None
    while job.has_session_state and isinstance(cleanup, Future) and not cleanup.done():
        with suppress(asyncio.CancelledError):
            await asyncio.wait([asyncio.wrap_future(cleanup)])
    del jobs_by_run[run]


def _get_current_job() -> OffloadedJob | None:
    """Return None outside a job, and in a task that has outlived its job."""
    run = current_run.get(None)
    if run is None or run.ended_ns:
        return None
    if run not in jobs_by_run:
        jobs_by_run[run] = OffloadedJob()
    return None if jobs_by_run[run].is_finished else jobs_by_run[run]


class OffloadExecutor(ThreadPoolExecutor):
    """Runs each call on any of its threads, with no connection state from an earlier call."""

    def submit[**P, T](self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        call = OffloadedCall(partial(fn, *args, **kwargs))
        future = super().submit(call.run)
        with _lock:
            if job := _get_current_job():
                job.track_call(call, future)
        return future


class ThreadSensitiveExecutor(OffloadExecutor):
    """Runs a job's thread-sensitive calls on a thread dedicated to that job, as ASGI does for a request.

    Calls run one at a time, so that one database connection serves all jobs. A job that creates session
    state keeps its connection until it ends, and its calls no longer wait for others or delay them.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(1, "flowq-detached")
        self._loop = loop
        self._idle_sessions = session_reuse.IdleSessions(_MAX_IDLE_SESSIONS)
        self._idle_threads: list[ThreadPoolExecutor] = []
        self._pending: deque[tuple[OffloadedJob, OffloadedCall, Future[Any]]] = deque()
        # The call that is using the shared connection.
        self._active_call: OffloadedCall | None = None
        self._thread_state = threading.local()

    def submit[**P, T](self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        with _lock:
            if not (job := _get_current_job()):
                return super().submit(fn, *args, **kwargs)
            call, future = OffloadedCall(partial(fn, *args, **kwargs)), Future[T]()
            job.track_call(call, future)
            if job.has_session_state:
                self._start_call(job, call, future)
            else:
                self._pending.append((job, call, future))
                self._start_pending_calls()
        return future

    def _start_pending_calls(self, finished_call: OffloadedCall | None = None) -> None:
        with _lock:
            if self._active_call is finished_call:
                self._active_call = None
            while self._pending and not self._active_call:
                job, call, future = self._pending.popleft()
                if self._start_call(job, call, future) and not job.has_session_state:
                    self._active_call = call

    def _start_call(self, job: OffloadedJob, call: OffloadedCall, future: Future[Any]) -> bool:
        """Submit `call` to the thread of `job`. Return False if `future` was cancelled."""
        if future.cancelled():
            return False
        if not job.thread:
            job.thread = self._idle_threads.pop() if self._idle_threads else self._create_thread()
            job.on_idle = partial(job.thread.submit, self._release_thread, job.thread)
        job.thread.submit(self._run_call, job, call, future)
        return True

    def _create_thread(self) -> ThreadPoolExecutor:
        initializer = partial(
            connection_cleanup.share_sessions, self._idle_sessions, self._record_session_state
        )
        return ThreadPoolExecutor(1, "flowq-orm", initializer)

    def _run_call(self, job: OffloadedJob, call: OffloadedCall, future: Future[Any]) -> None:
        self._thread_state.job, self._thread_state.call = job, call
        try:
            if future.set_running_or_notify_cancel():
                future.set_result(call.run(keep_state=True))
        except BaseException as error:
            future.set_exception(error)
        finally:
            self._thread_state.call = None
            self._start_pending_calls(call)

    def _record_session_state(self) -> None:
        # Django's pool resets a connection that a job has closed on a thread of its own.
        if not getattr(self._thread_state, "call", None):
            return
        self._thread_state.job.has_session_state = True
        # Through the loop, because an interruption can be raised in this thread while it holds `_lock`.
        self._loop.call_soon_threadsafe(self._start_pending_calls, self._thread_state.call)

    def _release_thread(self, thread: ThreadPoolExecutor) -> None:
        connection_cleanup.clean_up_connections(connection_cleanup.get_job_connections())
        self._idle_threads.append(thread)
