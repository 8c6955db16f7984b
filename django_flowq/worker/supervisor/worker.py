"""`Worker`, the supervisor: it starts, monitors and replaces processes, and never blocks on the database.

`manage.py runworker` and users' programs create it.
"""

import atexit
import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Self, Unpack

from django.db import connections

from django_flowq import conf, signals
from django_flowq.db import database
from django_flowq.exceptions import FlowqError, InvalidState, JobCancelled
from django_flowq.worker import shared_state
from django_flowq.worker.connection_limit import share_refusals
from django_flowq.worker.ipc import WakeupSocket
from django_flowq.worker.options import Options, WorkerOptions
from django_flowq.worker.signal_dispatcher import get_dispatcher
from django_flowq.worker.supervisor import preflight
from django_flowq.worker.supervisor.heartbeat import Heartbeat
from django_flowq.worker.supervisor.maintenance_thread import MaintenanceThread
from django_flowq.worker.supervisor.process_handle import ProcessHandle

logger = logging.getLogger("django_flowq")

_TICK_SECONDS = 0.1
_IDLE_TICK_SECONDS = 0.5
_MAX_FAILED_STARTS = 3
_MIN_ISOLATED_PROCESS_LIMIT = 4
_ISOLATED_IDLE_TIMEOUT_SECONDS = 60.0
_FORCED_CLEANUP_SECONDS = 0.5
_RELEASE_TIMEOUT_SECONDS = 5.0


class Worker:
    """The worker of `manage.py runworker`, run from Python. It takes that command's flags as options."""

    def __init__(self, **options: Unpack[WorkerOptions]) -> None:
        self.options = Options.from_mapping(options)
        self._handles: list[ProcessHandle] = []
        self._thread: threading.Thread | None = None
        self._resources = ExitStack()
        self._started = threading.Event()
        self._error: BaseException | None = None
        self._abort_at: float | None = None
        self._cleanup_time = conf.get_settings().cleanup_time
        self._failed_start_count = 0
        self._spawn_at = self._ticked_at = 0.0
        self._wakeup_socket = WakeupSocket()
        self._heartbeat = Heartbeat(
            lambda: [handle for handle in self._handles if handle.pid], self._wakeup_socket.wake
        )
        self._maintenance = MaintenanceThread(
            self.options, lambda: self._handles, self._heartbeat, self._wakeup_socket.wake
        )

    @property
    def has_started(self) -> bool:
        """Whether `start` got as far as starting the supervisor."""
        return self._thread is not None

    @property
    def is_stopping(self) -> bool:
        """Whether it has been asked to stop, or has finished its burst."""
        return self._abort_at is not None

    @property
    def is_alive(self) -> bool:
        """Whether the supervisor's loop is still running. A database outage does not change it."""
        return (
            bool(self._thread and self._thread.is_alive())
            and time.monotonic() - self._ticked_at < conf.get_settings().lease
        )

    @property
    def is_ready(self) -> bool:
        """Whether it is taking jobs, and every process can claim, run and record them."""
        return (
            self._heartbeat.is_healthy
            and any(handle.is_working and not handle.is_draining for handle in self._handles)
            and not any(handle.shared_array[shared_state.STALL] for handle in self._handles)
        )

    def get_child_pids(self) -> set[int]:
        """Return the pids of the processes whose exit status the supervisor collects."""
        return {handle.process.pid for handle in self._handles}

    def start(self) -> Self:
        """Start in the background, and return once the processes are ready."""
        if self._thread:
            raise InvalidState("start() was already called on this Worker. Create a new one.")
        with ExitStack() as resources:
            resources.enter_context(database.get_backend().share_test_databases())
            preflight.check_environment(self.options)
            self._resources = resources.pop_all()
        self._ticked_at = time.monotonic()
        self._thread = self._create_thread("supervisor", self._supervise)
        self._thread.start()
        atexit.register(self.stop)
        # A signal that arrives just as this thread goes to sleep is handled only once it wakes.
        while not self._started.wait(0.5):
            pass
        if self._error:
            self.join()
        return self

    def request_stop(self) -> None:
        """Begin to stop, without waiting. A second request releases running jobs immediately."""
        if self._abort_at is None:
            self._abort_at = time.monotonic() + self.options.grace
        else:
            self._abort_at, self._cleanup_time = 0.0, _FORCED_CLEANUP_SECONDS
        self._wakeup_socket.wake()

    def stop(self) -> None:
        """Finish running jobs within the grace period, release the rest, and wait for the worker to end."""
        if self._abort_at is None:
            self.request_stop()
        self.join()

    def join(self, timeout: float | None = None) -> bool:
        """Wait for the worker to end, as a burst does by itself. Returns whether it has."""
        if self._thread:
            self._thread.join(timeout)
            if self._thread.is_alive():
                return False
        atexit.unregister(self.stop)
        self._resources.close()
        if error := self._error:
            self._error = None
            raise error
        return True

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _supervise(self) -> None:
        threads = [
            self._create_thread("heartbeat", self._heartbeat.run),
            self._create_thread("maintenance", self._maintenance.run),
        ]
        for thread in threads:
            thread.start()
        while self._handles or self._abort_at is None:
            self._tick()
            waitables = (waitable for handle in self._handles for waitable in handle.get_waitables())
            self._wakeup_socket.wait(self._get_tick_interval(), *waitables)
        # If the database is unavailable, time out: the leases expire, and another worker recovers the jobs.
        deadline = time.monotonic() + _RELEASE_TIMEOUT_SECONDS
        while self._maintenance.dead_handles and time.monotonic() < deadline:
            self._wakeup_socket.wait(_TICK_SECONDS)
        self._heartbeat.stop()
        self._maintenance.stop()
        for thread in threads:
            thread.join(max(0.5, deadline - time.monotonic()))
        self._wakeup_socket.close()
        get_dispatcher().close(lambda: self._abort_at or 0.0)
        signals.worker_stopped.emit(Worker, worker=self)

    def _get_tick_interval(self) -> float:
        """Return a longer interval when no job has a deadline, since wake-ups are most of the idle cost."""
        if (
            self.is_stopping
            or self.options.burst
            or any(handle.running_deadlines for handle in self._handles)
        ):
            return _TICK_SECONDS
        return min(_IDLE_TICK_SECONDS, conf.get_settings().lease / 10)

    def _tick(self) -> None:
        self._ticked_at = now = time.monotonic()
        for handle in self._handles:
            if handle.is_alive():
                handle.monitor()
            # Checked again, because `monitor` may have detected its exit.
            if not handle.is_alive():
                self._reap_process(handle)
        self._forward_cancellations()
        for guard in (self._heartbeat.guard, self._maintenance.guard):
            guard.disconnect_if_stalled()
            share_refusals([handle.shared_array for handle in self._handles], guard.refused_at)
        if self._abort_at is None and self.options.burst and self._is_burst_complete():
            self.request_stop()
        if self._abort_at is not None:
            for handle in self._handles:
                handle.drain() if now < self._abort_at else handle.abort(self._cleanup_time)
        elif now >= self._spawn_at:
            self._spawn_missing_processes(now)
        self._reserve_slots()
        if not self._started.is_set() and self._handles and all(handle.is_ready for handle in self._handles):
            if signals.worker_started.has_receivers:
                get_dispatcher().submit_delivery(
                    partial(signals.worker_started.emit, Worker, worker=self), {}
                )
            self._started.set()

    def _spawn_missing_processes(self, now: float) -> None:
        """Start replacements for dead and draining processes, and scale the isolated processes to demand."""
        active_handles = [handle for handle in self._handles if not handle.is_draining]
        isolated_handles = [handle for handle in active_handles if handle.options.is_isolated]
        stuck_count = sum(handle.is_stuck and not handle.options.is_isolated for handle in self._handles)
        # A stuck process keeps its memory and connections, so each is replaced early only once.
        process_limit = min(self.options.processes, 2 * self.options.processes - stuck_count)
        for _ in range(process_limit - len(active_handles) + len(isolated_handles)):
            self._spawn_process(self.options)
        isolated_limit = min(
            self.options.processes * self.options.concurrency,
            max(self.options.processes, _MIN_ISOLATED_PROCESS_LIMIT),
        )
        if self._maintenance.has_isolated_jobs:
            isolated_count = sum(handle.options.is_isolated for handle in self._handles)
            if isolated_count < isolated_limit and all(
                handle.running_deadlines for handle in isolated_handles
            ):
                self._spawn_process(
                    replace(self.options, is_isolated=True, concurrency=1, async_concurrency=1)
                )
        else:
            for handle in isolated_handles:
                if now - handle.busy_at > _ISOLATED_IDLE_TIMEOUT_SECONDS:
                    handle.drain()

    def _reserve_slots(self) -> None:
        """Count the jobs of draining processes against the slots of their replacements, newest first."""
        regular_handles = [handle for handle in self._handles if not handle.options.is_isolated]
        busy_slots = [handle.count_busy_slots() for handle in regular_handles if handle.is_draining]
        thread_count, async_count = map(sum, zip((0, 0), *busy_slots, strict=True))
        for handle in reversed(regular_handles):
            if not handle.is_draining:
                reserved_threads = min(thread_count, self.options.concurrency)
                reserved_async = min(async_count, self.options.async_concurrency)
                handle.reserve_slots(reserved_threads, reserved_async)
                thread_count, async_count = thread_count - reserved_threads, async_count - reserved_async

    def _spawn_process(self, options: Options) -> None:
        # The list is replaced and not mutated, because other threads iterate over it.
        self._handles = [*self._handles, ProcessHandle(options, self._heartbeat.wake)]

    def _reap_process(self, handle: ProcessHandle) -> None:
        handle.close()
        self._maintenance.dead_handles.append(handle)
        self._handles = [other for other in self._handles if other is not handle]
        self._maintenance.wakeup_socket.wake()
        if handle.process.returncode and not handle.is_draining:
            logger.warning(
                "Worker process %s ended with exit code %s",
                handle.lease_owner.name,
                handle.process.returncode,
            )
        self._failed_start_count = (
            0 if handle.is_ready or handle.is_draining else self._failed_start_count + 1
        )
        self._spawn_at = time.monotonic() + min(self._failed_start_count, 10) / 2
        if self._failed_start_count >= _MAX_FAILED_STARTS and not self._started.is_set():
            raise FlowqError("The worker's processes fail as they start. Their error is printed above.")

    def _forward_cancellations(self) -> None:
        short_ids = defaultdict(list)
        while self._maintenance.cancellations:
            lease_owner_id, job_id = self._maintenance.cancellations.popleft()
            short_ids[lease_owner_id].append(shared_state.get_short_job_id(job_id))
        for handle in self._handles:
            handle.interrupt(short_ids[handle.lease_owner.id], JobCancelled)

    def _is_burst_complete(self) -> bool:
        """Whether every process and the maintenance thread have found no work since any last had some."""
        maintenance, active_handles = (
            self._maintenance,
            [handle for handle in self._handles if not handle.is_draining],
        )
        isolated_count = sum(handle.options.is_isolated for handle in active_handles)
        if (
            maintenance.dead_handles
            or len(self._handles) != len(active_handles)
            or len(active_handles) - isolated_count < self.options.processes
        ):
            return False
        busy_until = max(
            maintenance.busy_until,
            get_dispatcher().busy_until,
            *(
                handle.shared_array[index]
                for handle in active_handles
                for index in (shared_state.BUSY_UNTIL, shared_state.SIGNALS_BUSY_UNTIL)
            ),
        )
        empty_search_at = min(
            maintenance.empty_search_at,
            *(handle.shared_array[shared_state.EMPTY_SEARCH_AT] for handle in active_handles),
        )
        return empty_search_at > busy_until and (bool(isolated_count) or not maintenance.has_isolated_jobs)

    def _create_thread(self, name: str, target: Callable[[], None]) -> threading.Thread:
        def run() -> None:
            try:
                target()
            except BaseException as error:
                # The supervisor needs all of its threads. Stop, so that the process manager restarts it.
                self._error, self._abort_at = error, 0.0
                for handle in self._handles:
                    handle.kill()
                self._heartbeat.stop()
                self._maintenance.stop()
            finally:
                connections.close_all()
                self._started.set()

        return threading.Thread(target=run, name=f"flowq-{name}", daemon=True)
