"""The supervisor's handle on one worker process: its commands, job timeouts and liveness checks."""

import math
import multiprocessing
import subprocess
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from queue import SimpleQueue
from typing import Any

from django_flowq import conf
from django_flowq.db.partitions import Partition
from django_flowq.db.records import ClaimedJob, Failure, LeaseOwner
from django_flowq.exceptions import ClaimLost, Interrupted, JobTimedOut, WorkerStopping
from django_flowq.jobs import failures, leases
from django_flowq.worker import launcher, os_utils, shared_state
from django_flowq.worker.ipc import Command, ProcessStatus
from django_flowq.worker.options import Options
from django_flowq.worker.process import bootstrap
from django_flowq.worker.programs import guardian

_RECORD_TIMEOUT_SECONDS = 0.3
_EXIT_TIMEOUT_SECONDS = 5.0
_EXIT_STATUS_TIMEOUT_SECONDS = 0.05
_MAX_TICK_SECONDS = 0.5
# A process that is only starved of CPU updates its heartbeat within this time.
_MIN_HEARTBEAT_TIMEOUT_SECONDS = 2.0


@dataclass(frozen=True)
class _Interruption:
    """An INTERRUPT command whose run has not ended yet."""

    kind: type[Interrupted]
    # Distinguishes this run from a later run of the same job.
    deadline: int
    sent_at: float


class ProcessHandle:
    def __init__(self, options: Options, on_started: Callable[[], None]) -> None:
        memory = shared_state.allocate_memory(options.concurrency + options.async_concurrency)
        self.options = options
        self._pipe, process_pipe = multiprocessing.Pipe()
        try:
            # The guardian where there is one, else the worker process itself.
            self.process = launcher.start_process(process_pipe, memory.descriptor)
        finally:
            process_pipe.close()
            self.shared_array = shared_state.map_shared_array(memory)
        # The worker process's, once it has reported it. `on_started` is then called.
        self.pid: int | None = None
        self._on_started = on_started
        self.lease_owner = LeaseOwner(
            leases.generate_owner_id(), os_utils.format_process_name(self.process.pid)
        )
        self.is_stuck = False
        self._reserved_slots = (0, 0)
        self.has_lease = self.lost_lease = self.is_closed = False
        self.is_ready = self.is_working = self.is_draining = False
        # The deadline of each running job, by short job id.
        self.running_deadlines: dict[int, int] = {}
        self.busy_at = self._checked_at = time.monotonic()
        self._interruptions: dict[int, _Interruption] = {}
        self._lost_short_ids: set[int] = set()
        self._kill_at = math.inf
        self._was_killed = self._was_killed_as_stuck = self._was_lost = False
        self._last_active_at = self._silent_seconds = 0.0
        self._last_heartbeat = 0
        self._is_pipe_closed = self._is_done = False
        self._commands: SimpleQueue[object] = SimpleQueue()
        self._commands.put(bootstrap.get_inherited_state())
        self._commands.put((memory, self.lease_owner.id, options))
        threading.Thread(target=self._send_commands, name="flowq-commands", daemon=True).start()

    def get_waitables(self) -> list[Any]:
        """Return the objects that become readable when the process sends a message or exits."""
        return [] if self._is_pipe_closed else [self._pipe]

    def is_alive(self) -> bool:
        return self.process.poll() is None

    def count_busy_slots(self) -> tuple[int, int]:
        """Return the number of thread slots and of async slots that are running a job."""
        return shared_state.count_busy_slots(self.shared_array, self.options.concurrency)

    def reserve_slots(self, thread_count: int, async_count: int) -> None:
        if (thread_count, async_count) != self._reserved_slots:
            self._reserved_slots = (thread_count, async_count)
            self._queue_command(Command.RESERVE, thread_count, async_count)

    def drain(self) -> None:
        """Make the process stop claiming, and exit when its running jobs are recorded."""
        if not self.is_working:
            self.kill()
        elif not self.is_draining:
            self._queue_command(Command.DRAIN)
        self.is_draining = True

    def abort(self, cleanup_time: float) -> None:
        """Interrupt every job, and kill the process if it has not exited after `cleanup_time` seconds."""
        self.drain()
        if self._kill_at == math.inf:
            self._queue_command(Command.INTERRUPT, None, WorkerStopping)
        self._kill_at = min(self._kill_at, time.monotonic() + cleanup_time)

    def interrupt(self, short_ids: Iterable[int], kind: type[Interrupted]) -> None:
        if new_ids := set(short_ids).difference(self._interruptions):
            self._queue_command(Command.INTERRUPT, new_ids, kind)
            for short_id in new_ids.intersection(self.running_deadlines):
                self._interruptions[short_id] = _Interruption(
                    kind, self.running_deadlines[short_id], time.monotonic()
                )

    def wake(self, partition: Partition) -> None:
        if self.is_working and not self.is_draining:
            self._queue_command(Command.WAKE, partition)

    def kill(self) -> None:
        self._was_killed = True
        if not self.is_alive():
            return
        if guardian.IS_SUPPORTED:
            guardian.request_kill(self.process.pid)
        else:
            # Suspended first, so that it starts no more programs and records no killed program's result.
            os_utils.suspend_process(self.process.pid)
            os_utils.kill_descendants(self.process.pid)
            self.process.kill()

    def close(self) -> None:
        """Read the last messages and close the pipe. Call it after the process has exited."""
        self.is_closed = True
        self._read_messages()
        self._queue_command()

    def monitor(self) -> None:
        """Read a live process's messages, interrupt its timed-out jobs, and kill it if necessary."""
        self._read_messages()
        now, now_ns = time.monotonic(), time.monotonic_ns()
        if self.is_ready and self.has_lease and not (self.is_working or self.is_draining):
            self._queue_command(Command.START)
            self.is_working = True
        self.running_deadlines = shared_state.get_running_deadlines(self.shared_array)
        if self.running_deadlines:
            self.busy_at = now
        self._interruptions = {
            short_id: pending
            for short_id, pending in self._interruptions.items()
            if self.running_deadlines.get(short_id) == pending.deadline
        }
        self.interrupt(self._lost_short_ids, ClaimLost)
        self._lost_short_ids.clear()
        self.interrupt(
            (short_id for short_id, deadline in self.running_deadlines.items() if deadline <= now_ns),
            JobTimedOut,
        )
        self._was_lost |= self.lost_lease or self._check_frozen(now)
        self._was_killed_as_stuck |= self._check_stuck(now)
        if self._was_lost or self._was_killed_as_stuck or now >= self._kill_at:
            self.kill()

    def assign_crash_failures(self, runs: list[ClaimedJob]) -> None:
        """After the process has exited, set the failure of each of `runs` that it started."""
        if self._is_done:
            return
        started_ids = shared_state.get_running_deadlines(self.shared_array)
        has_crashed = self._was_lost or not self._was_killed
        # If no job is known to have started, or the process is isolated, assume that all had.
        assume_all_started = self.options.is_isolated or (has_crashed and not started_ids)
        limited_task_names = {
            run.task_name for run in runs if run.gate and shared_state.get_short_job_id(run.id) in started_ids
        }
        crash_failure = replace(
            leases.LOST, message=f"The worker process died with exit code {self.process.returncode}."
        )
        # A job that is killed because of another job is isolated for its next run.
        shutdown_failure = replace(
            failures.build_failure(WorkerStopping(), None), isolate=self._was_killed_as_stuck
        )
        logged_runs = shared_state.find_possibly_started(self.shared_array, runs)
        for run in runs:
            short_id = shared_state.get_short_job_id(run.id)
            if run.is_at_most_once and not self.options.is_isolated:
                may_have_started = run in logged_runs
            else:
                may_have_started = (
                    assume_all_started or short_id in started_ids or run.task_name in limited_task_names
                )
            if short_id in started_ids and (pending := self._interruptions.get(short_id)):
                run.failure = _build_kill_failure(pending.kind)
            elif may_have_started:
                run.failure = crash_failure if has_crashed else shutdown_failure

    def _check_stuck(self, now: float) -> bool:
        """Drain the process if a handler ignores its interruption. Return whether to kill it now.

        The other jobs in the process are first given time to finish.
        """
        overdue = [
            pending
            for pending in self._interruptions.values()
            if now - pending.sent_at > conf.get_settings().cleanup_time
        ]
        if (
            not overdue
            or len(overdue) < len(self.running_deadlines)
            or self.shared_array[shared_state.DEFERRED_OUTCOMES]
        ):
            self._last_active_at = now
        if not overdue:
            return False
        self.is_stuck = True
        self.drain()
        first_sent_at = min(pending.sent_at for pending in overdue)
        # With no heartbeat since the command, a handler holds the GIL, so no other job can finish.
        holds_gil = (
            self.shared_array[shared_state.HEARTBEAT_AT] / 1e9
            < first_sent_at
            < now - _MIN_HEARTBEAT_TIMEOUT_SECONDS
        )
        is_grace_expired = now - first_sent_at > conf.get_settings().cleanup_time + self.options.grace
        return holds_gil or is_grace_expired or now - self._last_active_at > _RECORD_TIMEOUT_SECONDS

    def _check_frozen(self, now: float) -> bool:
        """Return whether heartbeats have stopped for a whole lease, with no handler that may hold the GIL."""
        heartbeat, tick = (
            self.shared_array[shared_state.HEARTBEAT_AT],
            min(now - self._checked_at, _MAX_TICK_SECONDS),
        )
        is_silent = (
            self.is_working
            and heartbeat == self._last_heartbeat
            and (not self.running_deadlines or os_utils.is_suspended(self.pid or self.process.pid))
        )
        self._silent_seconds = self._silent_seconds + tick if is_silent else 0.0
        self._last_heartbeat, self._checked_at = heartbeat, now
        return self._silent_seconds > max(conf.get_settings().lease, _MIN_HEARTBEAT_TIMEOUT_SECONDS)

    def _read_messages(self) -> None:
        try:
            while not self._is_pipe_closed and self._pipe.poll():
                message = self._pipe.recv()
                if isinstance(message, set):
                    self._lost_short_ids |= message
                    continue
                if isinstance(message, int):
                    self.lease_owner = replace(self.lease_owner, name=os_utils.format_process_name(message))
                    self.pid = message
                    self._on_started()
                    continue
                self.is_ready = True
                self.is_draining |= message is not ProcessStatus.READY
                if message is ProcessStatus.DONE:
                    self._is_done = True
                    self._kill_at = min(self._kill_at, time.monotonic() + _EXIT_TIMEOUT_SECONDS)
        except EOFError, OSError:
            self._is_pipe_closed = True
            # The pipe closes just before the exit status is available.
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(_EXIT_STATUS_TIMEOUT_SECONDS)

    def _queue_command(self, *command: object) -> None:
        self._commands.put(command)

    def _send_commands(self) -> None:
        """Runs on its own thread, because a send blocks if the process does not read its pipe."""
        while command := self._commands.get():
            with suppress(OSError):
                self._pipe.send(command)
        self._pipe.close()


def _build_kill_failure(kind: type[Interrupted]) -> Failure:
    failure = failures.build_failure(kind(), None)
    return replace(failure, message=f"{failure.message} Its process was killed to pending it.", isolate=True)
