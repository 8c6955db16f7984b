"""The supervisor's thread for lease recovery, maintenance tasks, schedules and retention."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from uuid import UUID

from django_flowq import conf, maintenance
from django_flowq.db import database, notifications
from django_flowq.db.partitions import Partition
from django_flowq.events import wakeups
from django_flowq.jobs import cancel, claim, leases, retention
from django_flowq.models.job import ExecutorType
from django_flowq.schedules import declared
from django_flowq.tasks import extensions
from django_flowq.worker import shared_state
from django_flowq.worker.connection_guard import ConnectionGuard
from django_flowq.worker.ipc import WakeupSocket
from django_flowq.worker.options import Options
from django_flowq.worker.supervisor.heartbeat import Heartbeat
from django_flowq.worker.supervisor.process_handle import ProcessHandle

_SYNC_INTERVAL_SECONDS = 60.0
_MAX_RECOVERY_INTERVAL_SECONDS = 2.0
_MAX_PRUNE_INTERVAL_SECONDS = 300.0
_MIN_ROUND_INTERVAL_SECONDS = 0.01
# A locked row that is due hides the due time of the rows behind it, so this bounds their delay.
_MAX_RETRY_DELAY_SECONDS = 0.1


class MaintenanceThread:
    def __init__(
        self,
        options: Options,
        get_handles: Callable[[], list[ProcessHandle]],
        heartbeat: Heartbeat,
        on_change: Callable[[], None],
    ) -> None:
        settings = conf.get_settings()
        self.guard = ConnectionGuard(settings.lease)
        self.wakeup_socket = WakeupSocket()
        # The supervisor appends to `dead_handles`, and reads the attributes after it.
        self.dead_handles: deque[ProcessHandle] = deque()
        self.cancellations: deque[tuple[int, UUID]] = deque()
        self.has_isolated_jobs = False
        self.busy_until = self.empty_search_at = 0
        self._options = options
        self._get_handles = get_handles
        self._heartbeat = heartbeat
        self._on_change = on_change
        self._listener = database.get_backend().create_listener(
            notifications.MAINTENANCE_CHANNEL, settings.lease
        )
        self._poll_interval = options.get_poll_interval(settings.poll_interval)
        self._round_at = self._sync_at = self._recover_at = self._prune_at = self._window_ends_at = 0.0
        self._retry_delay = _MIN_ROUND_INTERVAL_SECONDS
        self._prune_iterator: Iterator[int] | None = None
        self._awaits_recovery = self._is_stopping = False

    def stop(self) -> None:
        self._is_stopping = True
        self.wakeup_socket.wake()

    def run(self) -> None:
        wakeups.local_listeners.append(self._handle_local_wakeup)
        while not self._is_stopping:
            connect_count = self._listener.connect_count
            for topic, window in filter(None, map(wakeups.parse_message, self._listener.read_messages())):
                self._handle_wakeup(topic, window)
            if self._listener.connect_count != connect_count:
                self._schedule_round(0)
            if self.dead_handles or time.monotonic() >= self._round_at:
                self._run_round()
            wake_at = min(self._round_at, self._listener.get_read_deadline())
            self.wakeup_socket.wait(wake_at - time.monotonic(), self._listener.fileno())
        wakeups.local_listeners.remove(self._handle_local_wakeup)
        self._listener.close()
        self.wakeup_socket.close()

    def _handle_wakeup(self, topic: wakeups.Topic, window: float) -> None:
        if wakeups.is_maintenance_topic(topic):
            now = time.monotonic()
            self._window_ends_at = max(self._window_ends_at, now + window)
            self._schedule_round(_MIN_ROUND_INTERVAL_SECONDS)

    def _handle_local_wakeup(self, topic: wakeups.Topic) -> None:
        if isinstance(topic, Partition) and not database.get_backend().has_notifications:
            for handle in self._get_handles():
                handle.wake(topic)
        self._handle_wakeup(topic, 0.0)
        self.wakeup_socket.wake()

    def _schedule_round(self, seconds: float) -> None:
        """Run the next round after `seconds` at the latest."""
        self._round_at = min(self._round_at, time.monotonic() + seconds)

    def _run_round(self) -> None:
        """Run every operation once. An operation returns True if it found work, which prolongs a burst."""
        started_at, started_at_ns = time.monotonic(), time.monotonic_ns()
        self._round_at = started_at + self._poll_interval
        if started_at < self._window_ends_at:
            self._schedule_round(max(self._window_ends_at - started_at, _MIN_ROUND_INTERVAL_SECONDS))
        had_work = False
        # Each is guarded separately, so that one that keeps failing does not block the others.
        for operation in (
            self._release_dead_processes,
            self._recover_expired_leases,
            self._sync_schedules,
            self._run_due_tasks,
            *(extension.maintain for extension in extensions.installed),
            self._find_isolated_jobs,
            self._prune_window,
        ):
            with self.guard:
                had_work |= bool(operation())
            had_work |= self.guard.had_conflict
            if self.guard.is_down:
                self.busy_until = time.monotonic_ns()
                self._round_at = time.monotonic() + self.guard.retry_delay
                return
        if had_work or self.dead_handles or self._awaits_recovery or self.busy_until == shared_state.NEVER:
            self.busy_until = time.monotonic_ns()
        else:
            self.empty_search_at = started_at_ns

    def _release_dead_processes(self) -> bool:
        if not (dead_handles := list(self.dead_handles)):
            return False
        self._schedule_round(0.05)
        # Until the round ends, or a burst could exit between this and the search for what it released.
        self.busy_until = shared_state.NEVER
        for handle in dead_handles:
            if leases.release_lease(handle.lease_owner, handle.assign_crash_failures):
                self.dead_handles.remove(handle)
        self._on_change()
        return True

    def _recover_expired_leases(self) -> bool:
        if time.monotonic() < self._recover_at:
            self._schedule_round(self._recover_at - time.monotonic())
            return False
        self._recover_at = time.monotonic() + min(
            conf.get_settings().lease / 4, _MAX_RECOVERY_INTERVAL_SECONDS
        )
        own_ids = {handle.lease_owner.id for handle in (*self._get_handles(), *list(self.dead_handles))}
        expired_owners = [
            lease_owner for lease_owner in leases.get_expired_owners() if lease_owner.id not in own_ids
        ]
        if expired_owners and self._heartbeat.can_recover_leases:
            results = [leases.recover_lease(lease_owner) for lease_owner in expired_owners]
            self._awaits_recovery = not all(results)
        else:
            self._awaits_recovery = bool(expired_owners)
        if self._awaits_recovery:
            self._recover_at = time.monotonic() + 0.2
        self._schedule_round(self._recover_at - time.monotonic())
        return bool(expired_owners)

    def _sync_schedules(self) -> None:
        if time.monotonic() >= self._sync_at:
            self._sync_at = time.monotonic() + self._poll_interval
            if declared.sync_schedules():
                self._sync_at = time.monotonic() + _SYNC_INTERVAL_SECONDS

    def _run_due_tasks(self) -> bool:
        now, due_tasks, next_due_at = maintenance.get_due_tasks()
        if next_due_at:
            self._schedule_round((next_due_at - now).total_seconds())
        if maintenance.CANCEL_REQUESTS in due_tasks:
            self.cancellations += cancel.get_jobs_to_cancel(
                [handle.lease_owner.id for handle in self._get_handles()]
            )
            self._on_change()
        processed_count, had_conflict = 0, False
        for task in due_tasks:
            with self.guard:
                processed_count += task.run(now)
            had_conflict |= self.guard.had_conflict
            if self.guard.is_down:
                break
        if processed_count or not due_tasks:
            self._retry_delay = _MIN_ROUND_INTERVAL_SECONDS
        else:
            # A task is due, but another worker holds its rows or it cannot proceed yet.
            self._retry_delay = min(2 * self._retry_delay, _MAX_RETRY_DELAY_SECONDS)
        if due_tasks:
            self._schedule_round(0 if processed_count else self._retry_delay)
        return bool(processed_count) or had_conflict or self.guard.is_down

    def _find_isolated_jobs(self) -> None:
        self.has_isolated_jobs = any(
            self._options.serves_queue(partition.queue_name)
            for partition in claim.get_active_partitions([ExecutorType.ISOLATED])
        )
        if self.has_isolated_jobs:
            self._schedule_round(0.25)
            self._on_change()

    def _prune_window(self) -> bool:
        """Prune one window in each round, so that a long prune delays no other operation."""
        if self._prune_iterator is None:
            if time.monotonic() < self._prune_at:
                return False
            self._prune_iterator = retention.prune_finished()
        retention_seconds = conf.get_settings().retention
        interval = (
            _MAX_PRUNE_INTERVAL_SECONDS
            if retention_seconds is None
            else min(max(1.0, retention_seconds / 4), _MAX_PRUNE_INTERVAL_SECONDS)
        )
        self._prune_at = time.monotonic() + interval
        if next(self._prune_iterator, None) is None:
            self._prune_iterator = None
        else:
            self._schedule_round(0)
        return False
