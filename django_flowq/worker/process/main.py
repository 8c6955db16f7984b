"""Assembles a worker process from a claimer, two executors and a recorder. `bootstrap` runs it."""

import gc
import os
import threading
import time
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from django_flowq import logs
from django_flowq.db import leases, sessions
from django_flowq.db.records import ClaimedJob, LeaseOwner
from django_flowq.exceptions import Interrupted
from django_flowq.jobs.context import Runtime
from django_flowq.models.job import ExecutorType
from django_flowq.models.worker_process import Stall
from django_flowq.worker import connection_cleanup, os_utils, shared_state
from django_flowq.worker.connection_limit import HandlerConnections, share_refusals
from django_flowq.worker.ipc import Command, ProcessStatus, WakeupSocket
from django_flowq.worker.options import Options
from django_flowq.worker.process import interrupts, process_signals
from django_flowq.worker.process.async_executor import AsyncExecutor
from django_flowq.worker.process.claimer import Claimer
from django_flowq.worker.process.executor import Executor
from django_flowq.worker.process.main_thread import MainThreadExecutor
from django_flowq.worker.process.recorder import Recorder
from django_flowq.worker.process.thread_executor import ThreadExecutor
from django_flowq.worker.programs import forks, guardian, spawn_hooks, tracking
from django_flowq.worker.signal_dispatcher import get_dispatcher
from django_flowq.worker.stalls import StallReporter

_HEARTBEAT_INTERVAL_SECONDS = 0.5


class Process:
    """One worker process. Its control thread handles the supervisor's commands and publishes a heartbeat."""

    def __init__(
        self,
        pipe: Connection[Any, Any],
        memory: shared_state.MemoryHandle,
        lease_owner_id: int,
        options: Options,
    ) -> None:
        lease_owner = LeaseOwner(lease_owner_id, os_utils.format_process_name(os.getpid()))
        self._wakeup_socket = WakeupSocket()
        self._is_signalled = False
        process_signals.install_handlers(self._on_signal)
        forks.watch_forks()
        spawn_hooks.enable_hooks()
        sessions.reset_connections()
        leases.tag_sessions(lease_owner.id)
        connection_cleanup.enable_isolation()
        logs.configure_console_logging(successes=options.verbose)
        self._pipe = pipe
        self._options = options
        self._shared_array = get_dispatcher().shared_array = shared_state.map_shared_array(memory)
        self._connections = HandlerConnections(self._shared_array)
        connection_cleanup.connection_hooks.append(self._connections.attach)
        in_flight_runs: set[ClaimedJob] = set()
        self._recorder = Recorder(lease_owner, in_flight_runs)
        self._runtime = Runtime(
            lease_owner, self._recorder.report_progress, begin_commit=interrupts.begin_commit
        )
        executor_args = (
            self._shared_array,
            self._runtime,
            partial(tracking.report_after_programs, self._recorder.submit_run),
        )
        thread_slots = range(options.concurrency)
        async_slots = range(len(thread_slots), len(thread_slots) + options.async_concurrency)
        sync_executor_class = MainThreadExecutor if options.concurrency == 1 else ThreadExecutor
        self._executors: list[Executor] = [
            sync_executor_class(
                ExecutorType.ISOLATED if options.is_isolated else ExecutorType.THREAD,
                thread_slots,
                *executor_args,
            ),
            AsyncExecutor(
                ExecutorType.ISOLATED if options.is_isolated else ExecutorType.ASYNC,
                async_slots,
                *executor_args,
            ),
        ]
        self._claimer = Claimer(lease_owner, options, self._executors, in_flight_runs, self._shared_array)
        self._claimer.on_claims_lost = self._wakeup_socket.wake
        stall_checks = {
            Stall.CONNECTING: self._connections.describe_stall,
            Stall.CLAIMING: self._claimer.guard.stall_detector.describe_stall,
            Stall.RECORDING: self._recorder.stall_detector.describe_stall,
        }
        self._stall_reporter = StallReporter(self._shared_array, stall_checks)

    def run(self) -> None:
        # Objects created at start-up are never freed, so the garbage collector need not traverse them.
        gc.freeze()
        if isinstance(sync_executor := self._executors[0], MainThreadExecutor):
            sync_executor.serve_during(self._serve_supervisor)
        else:
            self._serve_supervisor()

    def _serve_supervisor(self) -> None:
        """Wait for START, run until drained, then flush outcomes and signals and report DONE."""
        self._pipe.send(ProcessStatus.READY)
        while (command := self._receive_command())[0] is Command.RESERVE:
            self._reserve_slots(*command[1:])
        if command[0] is Command.START:
            claimer_finished = self._start_thread(
                "claimer", self._claimer.run, afterwards=self._claimer.monitor_claims
            )
            recorder_finished = self._start_thread(
                "recorder", lambda: self._recorder.run(self._executors, self._on_ended, self._on_recorded)
            )
            self._handle_commands_until(claimer_finished)
            self._runtime.stopping = True
            deadline = time.monotonic() + self._options.grace
            self._pipe.send(ProcessStatus.DRAINING)
            self._recorder.stop()
            self._handle_commands_until(recorder_finished)
            self._handle_commands_until(
                self._start_thread("flusher", lambda: get_dispatcher().close(lambda: deadline))
            )
        guardian.report_clean_exit()
        self._pipe.send(ProcessStatus.DONE)

    def _start_thread(
        self, name: str, target: Callable[[], None], afterwards: Callable[[], None] | None = None
    ) -> threading.Event:
        """Return an event that is set when `target` returns. The thread then calls `afterwards`."""
        finished = threading.Event()

        def run() -> None:
            target()
            finished.set()
            self._wakeup_socket.wake()
            if afterwards:
                afterwards()

        os_utils.start_critical_thread(name, run)
        return finished

    def _handle_commands_until(self, finished: threading.Event) -> None:
        while not finished.is_set():
            self._wakeup_socket.wait(_HEARTBEAT_INTERVAL_SECONDS, self._pipe)
            if self._is_signalled:
                self._drain()
            while self._claimer.lost_short_ids:
                # The supervisor sends the interruption, so that it can kill a handler that ignores it.
                self._pipe.send(self._claimer.lost_short_ids.popleft())
            while self._pipe.poll():
                command, *arguments = self._receive_command()
                if command is Command.INTERRUPT:
                    self._interrupt_runs(*arguments)
                elif command is Command.WAKE:
                    self._claimer.wake(*arguments)
                elif command is Command.RESERVE:
                    self._reserve_slots(*arguments)
                else:
                    self._drain()
            self._shared_array[shared_state.HEARTBEAT_AT] = time.monotonic_ns()
            self._check_progress()

    def _check_progress(self) -> None:
        for guard in (self._claimer.guard, self._recorder.guard):
            guard.disconnect_if_stalled()
            share_refusals([self._shared_array], guard.refused_at)
        self._connections.expire_connections()
        self._stall_reporter.report_stalls()

    def _receive_command(self) -> tuple[Any, ...]:
        try:
            command: tuple[Any, ...] = self._pipe.recv()
        except EOFError, OSError:
            # The supervisor has exited, so nothing renews this process's lease.
            os._exit(1)
        return command

    def _on_signal(self, *_: object) -> None:
        self._is_signalled = True
        self._wakeup_socket.wake()

    def _drain(self) -> None:
        self._claimer.stop()
        self._runtime.stopping = True

    def _reserve_slots(self, *slot_counts: int) -> None:
        for executor, slot_count in zip(self._executors, slot_counts, strict=True):
            executor.reserved_slot_count = slot_count
        self._claimer.wakeup_socket.wake()

    def _interrupt_runs(self, short_ids: set[int] | None, kind: type[Interrupted]) -> None:
        """Raise `kind` in the runs with these short job ids, or in every run if `short_ids` is None."""
        for executor in self._executors:
            for run in executor.get_in_flight_runs():
                if run.interruption is None and (
                    short_ids is None or shared_state.get_short_job_id(run.id) in short_ids
                ):
                    tracking.begin_stop(run)
                    executor.interrupt(run, kind)

    def _on_ended(self, runs: list[ClaimedJob]) -> None:
        if self._options.max_memory and os_utils.get_peak_megabytes() > self._options.max_memory:
            self._drain()
        for executor in self._executors:
            executor.remove_ended_runs(runs)
        self._claimer.wakeup_socket.wake()

    def _on_recorded(self) -> None:
        self._shared_array[shared_state.DEFERRED_OUTCOMES] = self._recorder.deferred_count
        if self._options.is_isolated:
            self._claimer.wakeup_socket.wake()
