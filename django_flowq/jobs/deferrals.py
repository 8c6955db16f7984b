"""Applies a write to many rows, and defers only those that another transaction has locked.

The recorder, lease recovery and maintenance tasks use it, so that one locked row cannot block the others.
"""

import time
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple
from uuid import UUID

from django_flowq.db import database, locks
from django_flowq.db.records import ClaimedJob
from django_flowq.jobs import batches

MIN_RETRY_DELAY = 0.05
_MAX_RETRY_DELAY_SECONDS = 2.0
_LOCK_TIMEOUT_SECONDS = 0.01
# Seconds after which `apply` leaves the remaining keys to its next call.
_TIME_BUDGET_SECONDS = 0.2


class _Retry(NamedTuple):
    due_at: float
    delay: float


class Deferrals[K]:
    """The keys whose write raised an error that `should_defer` accepts, each with an exponential backoff."""

    def __init__(self, should_defer: Callable[[Exception], bool] = locks.is_lock_timeout) -> None:
        self._should_defer = should_defer
        self._retries: dict[K, _Retry] = {}

    def get_keys_in_backoff(self) -> set[K]:
        now = time.monotonic()
        return {key for key, retry in self._retries.copy().items() if retry.due_at > now}

    def apply(self, write: Callable[[list[K]], Collection[K] | None], keys: Iterable[K]) -> set[K]:
        """Call `write` for the `keys` that are not in backoff. Returns the keys that remain to be written.

        `write` must be atomic or idempotent, and may return keys that it skipped because they were locked.
        A list for which it raises is bisected until the failing keys are isolated.
        """
        started_at, keys = time.monotonic(), list(keys)
        # A key that is long overdue is no longer passed in: another process has written it.
        retries = self._retries = {
            key: retry
            for key, retry in self._retries.copy().items()
            if retry.due_at + _MAX_RETRY_DELAY_SECONDS > started_at
        }
        due_times = {key: retry.due_at for key in keys if (retry := retries.get(key))}
        due_keys = sorted(
            (key for key, due_at in due_times.items() if due_at <= started_at), key=due_times.__getitem__
        )
        # New keys are tried first and separately, so that they never share a timeout with deferred keys.
        stack = [group for group in (due_keys, [key for key in keys if key not in due_times]) if group]
        remaining = set(keys)
        while stack:
            if (skipped := self._try_write(write, group := stack.pop())) is None and len(group) > 1:
                stack += group[len(group) // 2 :], group[: len(group) // 2]
                continue
            self._defer(deferred := group if skipped is None else skipped)
            for key in set(group).difference(deferred):
                remaining.remove(key)
                retries.pop(key, None)
            if deferred and time.monotonic() - started_at > _TIME_BUDGET_SECONDS:
                break
        return remaining

    def _try_write(
        self, write: Callable[[list[K]], Collection[K] | None], keys: list[K]
    ) -> Collection[K] | None:
        """Returns the keys that `write` skipped, or None if it raised."""
        try:
            with database.lock_timeout.set(_LOCK_TIMEOUT_SECONDS):
                return write(keys) or ()
        except Exception as error:
            if not self._should_defer(error):
                raise
            return None

    def _defer(self, keys: Iterable[K]) -> None:
        now = time.monotonic()
        for key in keys:
            previous = self._retries.get(key)
            delay = min(2 * previous.delay, _MAX_RETRY_DELAY_SECONDS) if previous else MIN_RETRY_DELAY
            self._retries[key] = _Retry(now + delay, delay)


class RunDeferrals(Deferrals[UUID]):
    def apply_to_runs(
        self, write: Callable[[list[ClaimedJob]], object], runs: list[ClaimedJob]
    ) -> list[ClaimedJob]:
        """`apply` for a write to the jobs of `runs`. The items of one batch are never separated."""
        # Runs that take the same locks are adjacent, so that bisection separates them early.
        ordered = sorted(runs, key=lambda run: (run.failure is not None, run.task_name))
        calls = {min(run.id for run in call): call for call in batches.group_by_call(ordered)}

        def write_unlocked(keys: list[UUID]) -> set[UUID]:
            locked_ids = locks.find_locked_jobs([run.id for key in keys for run in calls[key]])
            skipped = {key for key in keys if any(run.id in locked_ids for run in calls[key])}
            if unlocked := [run for key in keys if key not in skipped for run in calls[key]]:
                write(unlocked)
            return skipped

        return [run for key in self.apply(write_unlocked, calls) for run in calls[key]]
