"""The thread of a worker process that claims jobs for its executors, and releases those that do not start."""

import math
import time
from collections import deque
from collections.abc import Callable
from functools import partial

from django_flowq import conf
from django_flowq.db import database, notifications, querysets
from django_flowq.db.partitions import Partition
from django_flowq.db.queries.claim import ClaimScope, get_running_jobs
from django_flowq.db.records import ClaimedJob, LeaseOwner, expand_batches
from django_flowq.events import wakeups
from django_flowq.jobs import claim
from django_flowq.jobs.deferrals import RunDeferrals
from django_flowq.jobs.partition_scheduler import PartitionScheduler
from django_flowq.logs import logger
from django_flowq.models import Job
from django_flowq.worker import shared_state
from django_flowq.worker.connection_guard import ConnectionGuard
from django_flowq.worker.ipc import WakeupSocket
from django_flowq.worker.options import Options
from django_flowq.worker.process.executor import Executor

_AUDIT_RETRY_INTERVAL_SECONDS = 0.5
_RELEASE_POLL_INTERVAL_SECONDS = 0.05


class Claimer:
    """`in_flight_runs` holds the runs that are claimed and not yet recorded. The recorder shares it."""

    def __init__(
        self,
        lease_owner: LeaseOwner,
        options: Options,
        executors: list[Executor],
        in_flight_runs: set[ClaimedJob],
        shared_array: memoryview[int],
    ) -> None:
        settings = conf.get_settings()
        self.guard = ConnectionGuard(settings.lease)
        self.wakeup_socket = WakeupSocket()
        self._claimed_count = 0
        # The short job ids of runs whose claims are lost, which the process sends to its supervisor.
        self.lost_short_ids: deque[set[int]] = deque()
        self.on_claims_lost: Callable[[], None] = lambda: None
        self._lost_runs: set[ClaimedJob] = set()
        self._scope = ClaimScope(lease_owner)
        self._options = options
        self._executors = executors
        self._in_flight_runs = in_flight_runs
        self._shared_array = shared_array
        self._schedulers = {
            executor.executor_type: PartitionScheduler(self._scope, prepared_limit=executor.slot_count)
            for executor in executors
        }
        self._listener = database.get_backend().create_listener(notifications.WAKE_CHANNEL, settings.lease)
        self._local_wakeups: deque[wakeups.Topic] = deque()
        self._poll_interval = options.get_poll_interval(settings.poll_interval)
        self._search_at = 0.0
        self._searched_at = 0
        self._audit_at = time.monotonic() + settings.lease
        self._deferrals = RunDeferrals()
        self._is_stopping = False

    def stop(self) -> None:
        self._is_stopping = True
        self.wakeup_socket.wake()

    def wake(self, topic: wakeups.Topic) -> None:
        """Report that `topic` has work. Any thread may call it."""
        self._local_wakeups.append(topic)
        self.wakeup_socket.wake()

    def run(self) -> None:
        """Claim until `stop` or `max_jobs`, then release the runs that have not started."""
        wakeups.local_listeners.append(self.wake)
        while not self._is_stopping and self._get_remaining_quota():
            self._receive_wakeups()
            with self.guard:
                self._run_iteration()
            if self.guard.error:
                # The claim may have committed despite the error.
                self._audit_at = self._search_at = 0.0
            timeout = (
                self.guard.retry_delay if self.guard.error else self._get_next_wake_time() - time.monotonic()
            )
            self.wakeup_socket.wait(timeout, self._listener.fileno())
        wakeups.local_listeners.remove(self.wake)
        self._listener.close()
        # After `stop`, unstarted runs are released immediately. After `max_jobs`, they may still start.
        while self._in_flight_runs and (
            self._is_stopping or any(executor.get_release_time() < math.inf for executor in self._executors)
        ):
            with self.guard:
                self._release_unstarted_runs(math.inf if self._is_stopping else time.monotonic())
            if self._is_stopping and not self.guard.error:
                return
            self.wakeup_socket.wait(self.guard.retry_delay or _RELEASE_POLL_INTERVAL_SECONDS)

    def monitor_claims(self) -> None:
        """Detect lost claims while the process drains. Call it after `run`, on the same thread."""
        while self._in_flight_runs:
            with self.guard:
                self._check_running_claims()
            time.sleep(self.guard.retry_delay or self._poll_interval)

    def _run_iteration(self) -> None:
        now = time.monotonic()
        self._release_unstarted_runs(now)
        if now >= self._audit_at:
            self._reconcile_claims()
        if now >= self._search_at:
            self._search_partitions()
            # After the search, which may find the job of a claim that was lost just before.
            self._check_running_claims()
        if self._lost_runs and all(
            run.ended_ns for run in self._in_flight_runs.intersection(self._lost_runs)
        ):
            # The replacement process has a new lease owner, so the ownership check rejects these outcomes.
            self.stop()
        for executor in self._executors:
            self._claim_jobs(executor)
        if not self._in_flight_runs and all(scheduler.is_idle for scheduler in self._schedulers.values()):
            self._shared_array[shared_state.BUSY_UNTIL] = min(
                self._shared_array[shared_state.BUSY_UNTIL], time.monotonic_ns()
            )
            self._shared_array[shared_state.EMPTY_SEARCH_AT] = self._searched_at

    def _claim_jobs(self, executor: Executor) -> None:
        """Make one claim, if `executor` has capacity and a partition is due, and submit its jobs."""
        limit = min(self._get_capacity(executor), self._get_remaining_quota())
        if not limit or not (runs := self._schedulers[executor.executor_type].claim_next(limit)):
            return
        self._shared_array[shared_state.BUSY_UNTIL] = shared_state.NEVER
        self._in_flight_runs.update(runs)
        self._claimed_count += len(runs)
        if has_duplicate := self._is_any_running(runs):
            # The earlier claim was lost without an error here. The audit detects that after the release.
            self._audit_at = 0.0
        # `stop` may have been called while the statement ran.
        if self._is_stopping or has_duplicate:
            rejected_runs = runs
        else:
            rejected_runs = self._select_executor(runs[0], executor).submit(runs)
        if not executor.has_backlog:
            # Releases the GIL, so that a free slot starts its job before the rest of this iteration.
            time.sleep(0)
        self._release_runs(rejected_runs)

    def _is_any_running(self, runs: list[ClaimedJob]) -> bool:
        short_ids = shared_state.get_running_deadlines(self._shared_array)
        return bool(short_ids) and not short_ids.keys().isdisjoint(
            [shared_state.get_short_job_id(run.id) for run in runs]
        )

    def _get_capacity(self, executor: Executor) -> int:
        if self._lost_runs:
            return 0
        # An isolated process holds one job until it is recorded, so that a crash is attributable to it.
        return int(not self._in_flight_runs) if self._options.is_isolated else executor.get_capacity()

    def _select_executor(self, run: ClaimedJob, claiming_executor: Executor) -> Executor:
        """Select by the handler in an isolated process, where sync and async jobs share a partition."""
        if not self._options.is_isolated:
            return claiming_executor
        thread_executor, async_executor = self._executors
        return async_executor if run.definition and run.definition.is_async else thread_executor

    def _get_remaining_quota(self) -> int:
        """Return how many more jobs `max_jobs` allows this process to claim."""
        return (
            shared_state.NEVER
            if self._options.max_jobs is None
            else self._options.max_jobs - self._claimed_count
        )

    def _release_unstarted_runs(self, now: float) -> None:
        for executor in self._executors:
            if executor.get_release_time() <= now:
                self._release_runs(executor.withdraw_unstarted_runs())

    def _release_runs(self, runs: list[ClaimedJob]) -> None:
        # Removed first, so that the audit finds them if the statement fails.
        self._in_flight_runs.difference_update(runs)
        self._claimed_count -= len(runs)
        claim.release_claims(self._scope.owner, runs)

    def _reconcile_claims(self) -> None:
        """Release the jobs that the database assigns to this lease owner and that are not in flight."""
        self._check_claims(list(self._in_flight_runs))
        known_ids = {run.id for run in expand_batches(list(self._in_flight_runs))}
        unknown_jobs = (
            database.get_queryset(Job)
            .filter(holder=self._scope.owner.id)
            .exclude(querysets.InArray("id", known_ids))
        )
        release = partial(claim.release_claims, self._scope.owner)
        deferred = self._deferrals.apply_to_runs(release, get_running_jobs(unknown_jobs))
        self._audit_at = time.monotonic() + (
            _AUDIT_RETRY_INTERVAL_SECONDS if deferred else conf.get_settings().lease
        )

    def _check_running_claims(self) -> None:
        """Runs at every poll, because behind a connection pooler a failover may raise no error here."""
        self._check_claims([run for run in list(self._in_flight_runs) if run.started_ns and not run.ended_ns])

    def _check_claims(self, runs: list[ClaimedJob]) -> None:
        unreported_runs = [run for run in runs if run not in self._lost_runs]
        if lost_runs := claim.find_lost_runs(self._scope.owner, unreported_runs):
            logger.warning(
                "The database no longer has the claims of %d jobs, including %s. Stopping their handlers.",
                len(lost_runs),
                lost_runs[0].id,
            )
            self._lost_runs.update(lost_runs)
            self.lost_short_ids.append({shared_state.get_short_job_id(run.id) for run in lost_runs})
            self.on_claims_lost()

    def _search_partitions(self) -> None:
        """Wake every partition that has ready jobs, in case its notification was missed."""
        started_at, started_at_ns = time.monotonic(), time.monotonic_ns()
        for partition in claim.get_active_partitions(list(self._schedulers)):
            self._wake_partition(partition, 0.0)
        for scheduler in self._schedulers.values():
            scheduler.evict_idle_partitions(started_at)
        ended_at = time.monotonic()
        self._search_at, self._searched_at = (
            ended_at + max(self._poll_interval, 10 * (ended_at - started_at)),
            started_at_ns,
        )

    def _receive_wakeups(self) -> None:
        connect_count = self._listener.connect_count
        for topic, window in filter(None, map(wakeups.parse_message, self._listener.read_messages())):
            self._wake_partition(topic, time.monotonic() + window)
        if self._listener.connect_count != connect_count:
            self._search_at = 0.0
        while self._local_wakeups:
            self._wake_partition(self._local_wakeups.popleft(), 0.0)

    def _wake_partition(self, topic: wakeups.Topic, window_ends_at: float) -> None:
        if (
            isinstance(topic, Partition)
            and topic.runner in self._schedulers
            and self._options.serves_queue(topic.queue_name)
        ):
            self._schedulers[topic.runner].wake(topic, window_ends_at)

    def _get_next_wake_time(self) -> float:
        claim_times = [
            self._schedulers[executor.executor_type].get_next_due_time()
            for executor in self._executors
            if self._get_capacity(executor)
        ]
        release_times = [executor.get_release_time() for executor in self._executors]
        return min(
            self._search_at, self._audit_at, self._listener.get_read_deadline(), *claim_times, *release_times
        )
