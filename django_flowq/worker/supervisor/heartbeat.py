"""The supervisor's thread that renews its processes' leases. It has no other work that could delay that."""

import threading
import time
from collections.abc import Callable

from django.db import OperationalError

from django_flowq import conf
from django_flowq.db import database, sessions
from django_flowq.db.leases import remove_lease
from django_flowq.jobs import leases
from django_flowq.models import WorkerProcess
from django_flowq.worker import shared_state
from django_flowq.worker.connection_guard import ConnectionGuard
from django_flowq.worker.supervisor.process_handle import ProcessHandle

_RENEWALS_PER_LEASE = 6
# Long enough for a live worker, which retries every second, to renew.
_INITIAL_RECOVERY_DELAY_SECONDS = 3.0


class Heartbeat:
    def __init__(self, get_handles: Callable[[], list[ProcessHandle]], on_change: Callable[[], None]) -> None:
        self._lease_seconds = conf.get_settings().lease
        self.guard = ConnectionGuard(self._lease_seconds / 3, sends_signals=True)
        self._get_handles = get_handles
        self._on_change = on_change
        self._wakeup_event = threading.Event()
        self._is_stopping = False
        self._renewed_at: float | None = None
        self._recovery_allowed_at = float("inf")
        self._stored_stalls: dict[int, int] = {}

    @property
    def is_healthy(self) -> bool:
        """Whether the last renewal succeeded, within half a lease."""
        return (
            self._renewed_at is not None
            and time.monotonic() - self._renewed_at < self._lease_seconds / 2
            and not self.guard.error
        )

    @property
    def can_recover_leases(self) -> bool:
        """False for one lease after an outage, which may have prevented other workers' renewals too."""
        return self.is_healthy and time.monotonic() >= self._recovery_allowed_at

    def wake(self) -> None:
        self._wakeup_event.set()

    def stop(self) -> None:
        self._is_stopping = True
        self.wake()

    def run(self) -> None:
        while not self._is_stopping:
            had_failed = self.guard.error is not None
            with self.guard:
                self._renew_leases()
                now = time.monotonic()
                if self._renewed_at is None and not had_failed:
                    self._recovery_allowed_at = now + min(
                        self._lease_seconds, _INITIAL_RECOVERY_DELAY_SECONDS
                    )
                elif self._renewed_at is None or now - self._renewed_at > self._lease_seconds / 2:
                    # A shorter gap cannot have expired a lease, and must not postpone recovery repeatedly.
                    self._recovery_allowed_at = now + self._lease_seconds
                self._renewed_at = now
                self._store_stalls()
            self._wakeup_event.wait(
                min(self.guard.retry_delay or self._lease_seconds, self._lease_seconds / _RENEWALS_PER_LEASE)
            )
            self._wakeup_event.clear()

    def _store_stalls(self) -> None:
        """Write the stalls that have changed, for `flowq doctor` to read."""
        stalls = {
            handle.lease_owner.id: handle.shared_array[shared_state.STALL]
            for handle in self._get_handles()
            if handle.has_lease
        }
        try:
            for lease_owner_id, stall in stalls.items():
                if stall != self._stored_stalls.get(lease_owner_id, 0):
                    database.get_queryset(WorkerProcess).filter(id=lease_owner_id).update(stall=stall or None)
        except OperationalError as error:
            # SQLite's write lock does not delay a renewal, so it must not fail this heartbeat either.
            if not sessions.is_contention_error(error):
                raise
        else:
            self._stored_stalls = stalls

    def _renew_leases(self) -> None:
        handles = self._get_handles()
        lost_owner_ids = leases.renew_leases(
            [handle.lease_owner.id for handle in handles if handle.has_lease]
        )
        for handle in handles:
            if handle.lease_owner.id in lost_owner_ids:
                handle.lost_lease = True
            elif not handle.has_lease:
                options = handle.options
                leases.open_lease(
                    handle.lease_owner,
                    queues=options.queues,
                    exclude_queues=options.exclude_queues,
                    concurrency=options.concurrency,
                    async_concurrency=options.async_concurrency,
                )
                handle.has_lease = True
                if handle.is_closed:
                    # It died meanwhile, and maintenance may already have tried to release this lease.
                    remove_lease(handle.lease_owner.id)
            else:
                continue
            self._on_change()
