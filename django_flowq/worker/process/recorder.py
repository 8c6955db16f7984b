"""The thread of a worker process that writes outcomes in batches, as well as progress and counters."""

import time
from collections.abc import Callable
from queue import Empty, SimpleQueue

from django.db import DataError, Error
from msgspec.structs import replace

from django_flowq import conf
from django_flowq.db import database, sessions, sizes
from django_flowq.db.records import ClaimedJob, LeaseOwner, expand_batches, get_input_size, get_output_size
from django_flowq.events import counters
from django_flowq.exceptions import PermanentError
from django_flowq.jobs import batches, failures, finalize, progress
from django_flowq.jobs.deferrals import MIN_RETRY_DELAY, RunDeferrals
from django_flowq.limits import breakers
from django_flowq.logs import logger
from django_flowq.worker.connection_guard import ConnectionGuard
from django_flowq.worker.process.executor import Executor
from django_flowq.worker.stalls import StallDetector, summarize_cause

_MAX_BATCH_SIZE = 1_000
_MIN_BATCH_SIZE = 200
_BATCH_DELAY_SECONDS = 0.01
_PROGRESS_INTERVAL_SECONDS = 0.2
_COUNTER_INTERVAL_SECONDS = 1.0
# The process claims no more jobs while this many outcomes are rejected, or this many bytes deferred.
_MAX_REJECTED_OUTCOMES = 1_000
_MAX_DEFERRED_BYTES = 4 * sizes.MAX_BYTES
_DEFERRAL_LOG_DELAY_SECONDS = 5.0
_DEFERRAL_LOG_INTERVAL_SECONDS = 60.0


class Recorder:
    """Removes each run from `in_flight_runs` once it is recorded. A failed write is deferred and retried."""

    def __init__(self, lease_owner: LeaseOwner, in_flight_runs: set[ClaimedJob]) -> None:
        self.guard = ConnectionGuard(conf.get_settings().lease)
        self.stall_detector = StallDetector()
        self._lease_owner = lease_owner
        self._in_flight_runs = in_flight_runs
        self._ended_runs: SimpleQueue[ClaimedJob | None] = SimpleQueue()
        self.submit_run: Callable[[ClaimedJob], None] = self._ended_runs.put
        self._runs_with_progress: set[ClaimedJob] = set()
        self._deferred_runs: list[ClaimedJob] = []
        self._deferrals = RunDeferrals(_is_specific_to_rows)
        # The last error, other than a lock conflict, since nothing was deferred.
        self._write_error: BaseException | None = None
        self._is_full = False
        self._save_progress_at = self._flush_counters_at = self._retry_at = self._log_at = 0.0
        self._is_stopping = False

    @property
    def deferred_count(self) -> int:
        return len(self._deferred_runs)

    def report_progress(self, run: ClaimedJob) -> None:
        if run not in self._runs_with_progress:
            self._runs_with_progress.add(run)
            self._ended_runs.put(None)

    def stop(self) -> None:
        """Make `run` return once no run is in flight."""
        self._is_stopping = True
        self._ended_runs.put(None)

    def run(
        self,
        executors: list[Executor],
        on_ended: Callable[[list[ClaimedJob]], None],
        on_recorded: Callable[[], None],
    ) -> None:
        """Record runs until stopped. Call `on_ended` before each write, and `on_recorded` after it."""
        counters.is_buffering = True
        database.get_backend().enable_prepared_statements()
        with self.guard:
            # Connect before the handlers, which could use all of the database's remaining connections.
            database.get_connection().ensure_connection()
        while self._in_flight_runs or not self._is_stopping:
            if self._is_full:
                time.sleep(max(0.0, self._retry_at - time.monotonic()))
            elif runs := self._collect_batch(executors):
                on_ended(runs)
                self._record_batch(runs)
                on_recorded()
            now = time.monotonic()
            if self._deferred_runs and now >= self._retry_at:
                self._retry_deferred()
                on_recorded()
            if self._runs_with_progress and now >= self._save_progress_at:
                self._save_progress()
            if now >= self._flush_counters_at:
                self._flush_counters()
        self._flush_counters()
        while self.guard.had_conflict:
            time.sleep(self.guard.retry_delay)
            self._flush_counters()

    def _collect_batch(self, executors: list[Executor]) -> list[ClaimedJob]:
        """Return the next ended runs, or [] if a periodic write becomes due first."""
        deadline = (
            min(self._flush_counters_at, self._save_progress_at)
            if self._runs_with_progress
            else self._flush_counters_at
        )
        deadline = min(deadline, self._retry_at) if self._deferred_runs else deadline
        try:
            first_run = self._ended_runs.get(timeout=max(0.0, deadline - time.monotonic()))
        except Empty:
            return []
        if self._ended_runs.qsize() < _MIN_BATCH_SIZE and any(executor.has_backlog for executor in executors):
            # The slots already have their next jobs, so this delays no handler and saves many writes.
            time.sleep(_BATCH_DELAY_SECONDS)
        other_runs = [
            self._ended_runs.get() for _ in range(min(self._ended_runs.qsize(), _MAX_BATCH_SIZE - 1))
        ]
        return [run for run in (first_run, *other_runs) if run is not None]

    def _record_batch(self, runs: list[ClaimedJob]) -> None:
        if unrecorded := _get_unrecorded(runs):
            with self.guard:
                self._finalize_runs(unrecorded)
            if self.guard.error:
                if not self._deferred_runs:
                    self._log_at = time.monotonic() + _DEFERRAL_LOG_DELAY_SECONDS
                self._deferred_runs += runs
                self._retry_at = 0.0
                return
        self._in_flight_runs.difference_update(runs)

    def _retry_deferred(self) -> None:
        started_at = time.monotonic()
        with self.guard:
            self._deferrals.apply_to_runs(self._write_outcomes, _get_unrecorded(self._deferred_runs))
        self._in_flight_runs.difference_update(run for run in self._deferred_runs if run.is_recorded)
        self._deferred_runs = [run for run in self._deferred_runs if not run.is_recorded]
        now = time.monotonic()
        # At least half of this thread's time is left for new outcomes.
        self._retry_at = now + max(MIN_RETRY_DELAY, self.guard.retry_delay, now - started_at)
        if not self._deferred_runs:
            self._write_error, self._is_full = None, False
            self.stall_detector.record_success()
            return
        size = get_input_size(self._deferred_runs) + sum(
            map(get_output_size, expand_batches(self._deferred_runs))
        )
        is_over_count = self._write_error is not None and len(self._deferred_runs) >= _MAX_REJECTED_OUTCOMES
        self._is_full = bool(self.guard.error) or is_over_count or size >= _MAX_DEFERRED_BYTES
        cause = self.guard.error or self._write_error or "another transaction holds a lock that they need"
        if self._is_full:
            self.stall_detector.record_failure(cause)
        elif self._write_error is None:
            self.stall_detector.record_success()
        if self.guard.error:
            self._write_error = None
        if now >= self._log_at:
            self._log_at = now + _DEFERRAL_LOG_INTERVAL_SECONDS
            logger.warning(
                "The outcomes of %d jobs, including %s, are not recorded yet: %s",
                len(self._deferred_runs),
                self._deferred_runs[0].id,
                summarize_cause(cause),
            )

    def _write_outcomes(self, runs: list[ClaimedJob]) -> None:
        try:
            self._finalize_runs(runs)
        except Exception as error:
            if not _is_invalid_outcome(error) or len(batches.group_by_call(runs)) > 1:
                raise
            self._record_as_failed(runs, error)
        for run in runs:
            run.is_recorded = True

    def _record_as_failed(self, runs: list[ClaimedJob], error: Exception) -> None:
        """Record a failure instead. If that is rejected too, the original was not the cause, and is kept."""
        outcome_error = PermanentError(f"The handler ran, but its outcome could not be recorded: {error!r}")
        failure = failures.build_failure(outcome_error, None)
        self._finalize_runs([replace(run, result=None, progress=None, failure=failure) for run in runs])
        breakers.mark_recorded(runs)

    def _finalize_runs(self, runs: list[ClaimedJob]) -> None:
        self.stall_detector.record_start()
        try:
            finalize.finalize_jobs(self._lease_owner, runs)
        except Exception as error:
            if database.get_backend().has_global_write_lock or not sessions.is_contention_error(error):
                self._write_error = error
                self.stall_detector.record_failure(error)
            elif not self._is_full:
                # The lock defers only these runs.
                self.stall_detector.record_success()
            raise
        self.stall_detector.record_success()

    def _save_progress(self) -> None:
        runs = list(self._runs_with_progress)
        self._runs_with_progress.difference_update(runs)
        with self.guard:
            # The job's row must not change under a transaction that keeps its snapshot and will complete it.
            atomic_runs = {run for run in runs if run.definition and run.definition.atomic}
            skipped = (
                atomic_runs
                if atomic_runs and sessions.uses_snapshot_isolation(database.get_connection())
                else ()
            )
            progress.save_progress(
                self._lease_owner, [run for run in runs if not run.ended_ns and run not in skipped]
            )
        self._save_progress_at = time.monotonic() + _PROGRESS_INTERVAL_SECONDS

    def _flush_counters(self) -> None:
        with self.guard:
            counters.flush_counters()
        self._flush_counters_at = time.monotonic() + _COUNTER_INTERVAL_SECONDS


def _get_unrecorded(runs: list[ClaimedJob]) -> list[ClaimedJob]:
    return [run for run in expand_batches(runs) if not run.is_recorded]


def _is_specific_to_rows(error: Exception) -> bool:
    """Whether other outcomes might be recorded in spite of `error`."""
    if database.get_backend().has_global_write_lock and sessions.is_contention_error(error):
        return False
    return not (isinstance(error, Error) and sessions.needs_new_connection(database.get_connection(), error))


def _is_invalid_outcome(error: Exception) -> bool:
    """Whether `error` is about the values written, and not about privileges, resources or the schema."""
    return isinstance(error, DataError) or not isinstance(error, Error | OSError | MemoryError)
