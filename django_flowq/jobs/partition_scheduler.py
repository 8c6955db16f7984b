"""Decides which partition to claim from next, and at which cursor.

Every claim goes through a `PartitionScheduler`: those of a worker process's claimer, of a remote lease and of
`testing.drain`. Queues take turns. Within a queue, priority decides, also between its unlimited and its
limited partition, and then `fairness` does if jobs have tenants. The remaining order is the claim query's.
"""

import heapq
import math
import time
from collections import OrderedDict, deque
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from django_flowq.db import sizes
from django_flowq.db.partitions import Partition
from django_flowq.db.queries.claim import MIN_PRIORITY, ClaimScope, Cursor, get_head_sort_key
from django_flowq.db.records import ClaimedJob, get_input_size
from django_flowq.events.wakeups import MIN_WINDOW_SECONDS
from django_flowq.jobs import claim
from django_flowq.jobs.fairness import FairClaimer

_EXPECTED_SECONDS_PER_JOB = 20e-6
_SLOW_HEAD_SCAN_SECONDS = 0.004
_MAX_CURSOR_SECONDS = 1.0
_MAX_IDLE_SECONDS = 60.0


@dataclass(slots=True)
class PartitionState:
    """A scheduler's state for one partition. Times are `time.monotonic()`.

    While a transaction holds an old snapshot, dead index entries accumulate at the head of the partition.
    If scanning them is slow, claims resume after `cursor`. They return to the head, for higher priorities
    and late commits, only often enough to spend a tenth of their time there.
    """

    partition: Partition
    due_at: float = 0.0
    # Until then, producers may enqueue without a further notification, so the partition is polled.
    window_ends_at: float = 0.0
    cursor: Cursor | None = None
    cursor_expires_at: float = 0.0
    prepared_claim: claim.PreparedClaim | None = None
    # The last claim took every job of this unlimited partition, so the next need not choose among tenants.
    was_emptied: bool = False

    def get_cursor(self, now: float) -> Cursor | None:
        """Return the position after which a claim at `now` resumes, or None to start at the head."""
        return self.cursor if now < self.cursor_expires_at else None


class PartitionScheduler:
    """Claims for `scope` from the partitions that were woken, round-robin, so that none starves another.

    A claim's cost is independent of the number of partitions. With a `prepared_limit`, a claim of up to that
    many jobs is built in advance for each partition that is found empty. A short-lived scheduler is given a
    `fair_claimer` that outlives it. It is not thread-safe.
    """

    def __init__(
        self, scope: ClaimScope, prepared_limit: int = 0, fair_claimer: FairClaimer | None = None
    ) -> None:
        self._scope = scope
        self._fair_claimer = fair_claimer or FairClaimer()
        self._prepared_limit = prepared_limit
        self._states: dict[Partition, PartitionState] = {}
        # An OrderedDict, because a dict finds its first key by scanning past every deleted one.
        self._due: OrderedDict[Partition, PartitionState] = OrderedDict()
        self._delayed: dict[Partition, PartitionState] = {}
        # A heap of (due_at, partition). An entry is obsolete unless it matches `_delayed`.
        self._timers: list[tuple[float, Partition]] = []

    @property
    def is_idle(self) -> bool:
        """Whether no partition is due or delayed."""
        return not (self._due or self._delayed)

    def wake(self, partition: Partition, window_ends_at: float = 0.0) -> None:
        """Make `partition` due. It joins the end of the rotation, unless it is in the rotation already."""
        state = self._states.get(partition) or PartitionState(partition)
        self._due[partition] = self._states[partition] = state
        self._delayed.pop(partition, None)
        state.due_at, state.window_ends_at = 0.0, max(state.window_ends_at, window_ends_at)

    def wake_in_random_order(self, partitions: Collection[Partition]) -> None:
        """Start the rotation at a random partition, which is fair across schedulers that claim only once."""
        rotation = deque(sorted(partitions))
        # Lease owner ids are random, and this leaves the project's `random` state unchanged.
        rotation.rotate(self._scope.owner.id % max(1, len(rotation)))
        for partition in rotation:
            self.wake(partition)

    def wake_in_claim_order(self, partitions: Collection[Partition]) -> None:
        """Start the rotation in a deterministic order, at the cost of a query for each partition.

        The highest priority comes first. At equal priority, unlimited partitions are in the claim order of
        their first jobs, and limited ones follow by name.
        """
        if len(partitions) > 1:
            heads = [(key, partition) for partition in partitions if (key := _get_rotation_key(partition))]
            partitions = [partition for _, partition in sorted(heads)]
        for partition in partitions:
            self.wake(partition)

    def claim_next(self, limit: int) -> list[ClaimedJob]:
        """Claim up to `limit` jobs from the next due queue. If that is empty, others may still be due."""
        if not (state := self.get_next_due(time.monotonic())):
            return []
        sibling = self._due.get(state.partition._replace(limited=not state.partition.limited))
        states = [state, sibling] if sibling else [state]
        priorities = self._find_top_priorities(states) if sibling else {}
        if not (states := [state for state in states if state.partition in self._due]):
            return []
        if len(priorities) > 1:
            states = [state for state in states if priorities[state.partition] == max(priorities.values())]
        if runs := self._claim_by_tenant(states, priorities, limit):
            for state in states:
                state.cursor, state.was_emptied = None, False
                self._due.move_to_end(state.partition)
        else:
            min_priority = min(priorities.values()) if len(priorities) > 1 else MIN_PRIORITY
            runs = self._claim_in_order(states[0], min_priority, limit)
        # A partition that was passed over for its lower priority has had its turn too.
        for partition in priorities.keys() - {state.partition for state in states}:
            self._due.move_to_end(partition)
        return runs

    def _find_top_priorities(self, states: list[PartitionState]) -> dict[Partition, int]:
        """Return the top priorities of a queue's partitions. An empty one ends its turn and the search."""
        priorities = {}
        # The limited partition is first, because it is the one that is usually empty.
        for state in sorted(states, key=lambda state: not state.partition.limited):
            started_at = time.monotonic()
            if (priority := claim.get_top_priority(state.partition, self._scope.tenant)) is None:
                self.record_claim(state, [], 1, started_at, started_at)
                break
            priorities[state.partition] = priority
        return priorities

    def _claim_by_tenant(
        self, states: list[PartitionState], priorities: dict[Partition, int], limit: int
    ) -> list[ClaimedJob]:
        """Claim from `states`, which have the same top priority, if tenants may be competing for them."""
        partitions = [state.partition for state in states]
        if (
            self._scope.tenant is not None
            or all(state.was_emptied for state in states)
            or not any(map(self._fair_claimer.has_tenant_jobs, partitions))
        ):
            return []
        priority = (
            priorities[partitions[0]]
            if partitions[0] in priorities
            else claim.get_top_priority(partitions[0])
        )
        return (
            []
            if priority is None
            else self._fair_claimer.claim_jobs(partitions, priority, self._scope, limit)
        )

    def _claim_in_order(self, state: PartitionState, min_priority: int, limit: int) -> list[ClaimedJob]:
        """Claim the partition's first jobs in claim order, down to `min_priority`, and end its turn."""
        started_at = time.monotonic()
        cursor, is_restricted = state.get_cursor(started_at), min_priority > MIN_PRIORITY
        prepared_claim, state.prepared_claim = state.prepared_claim, None
        if prepared_claim and prepared_claim.limit <= limit and not (cursor or is_restricted):
            runs, requested_count = prepared_claim.claim(), prepared_claim.limit
        else:
            scope = replace(self._scope, min_priority=min_priority) if is_restricted else self._scope
            runs, requested_count = claim.claim_jobs(state.partition, scope, limit, cursor), limit
        ended_at = time.monotonic()
        if is_restricted:
            # Jobs of a lower priority may remain, so the partition is requeued or, without runs, delayed.
            requested_count = max(1, len(runs))
            state.window_ends_at = max(state.window_ends_at, ended_at + MIN_WINDOW_SECONDS)
        self.record_claim(state, runs, requested_count, started_at, ended_at)
        if not runs and self._prepared_limit:
            # Built now, because after a sleep the CPU's caches are cold and it takes several times as long.
            state.prepared_claim = claim.prepare_claim(
                state.partition, self._scope, min(limit, self._prepared_limit)
            )
        return runs

    def claim_round(self, limit: int) -> list[ClaimedJob]:
        """Claim until no partition is due, stopping at `limit` jobs or at MAX_BYTES of input."""
        runs: list[ClaimedJob] = []
        while self._due and len(runs) < limit and get_input_size(runs) < sizes.MAX_BYTES:
            runs += self.claim_next(limit - len(runs))
        return runs

    def get_next_due(self, now: float) -> PartitionState | None:
        """Return the state of the partition whose turn it is at `now`, or None if no partition is due."""
        while self._get_next_timer() <= now:
            self.wake(heapq.heappop(self._timers)[1])
        return next(iter(self._due.values()), None)

    def get_next_due_time(self) -> float:
        """Return when a partition is next due: 0 if one is due now, and infinity if none is scheduled."""
        return 0.0 if self._due else self._get_next_timer()

    def record_claim(
        self,
        state: PartitionState,
        runs: list[ClaimedJob],
        requested_count: int,
        started_at: float,
        ended_at: float,
    ) -> None:
        """End the partition's turn. It is requeued if it may have more jobs, and else delayed or dropped."""
        partition = state.partition
        is_from_head = state.get_cursor(started_at) is None
        if is_from_head:
            scan_seconds = ended_at - started_at - len(runs) * _EXPECTED_SECONDS_PER_JOB
            is_slow = scan_seconds > _SLOW_HEAD_SCAN_SECONDS and not partition.limited
            state.cursor_expires_at = ended_at + (
                min(10 * scan_seconds, _MAX_CURSOR_SECONDS) if is_slow else 0
            )
        if runs:
            state.cursor = Cursor(runs[-1].priority, runs[-1].due_at, runs[-1].id)
        del self._due[partition]
        is_full = len(runs) == requested_count or get_input_size(runs) >= sizes.MAX_BYTES
        state.was_emptied = not (is_full or partition.limited)
        if is_full or (runs and partition.limited):
            self._due[partition] = state
        elif started_at < state.window_ends_at:
            self._delay_partition(state, min(ended_at + MIN_WINDOW_SECONDS, state.window_ends_at))
        elif not is_from_head:
            self._delay_partition(state, state.cursor_expires_at)

    def evict_idle_partitions(self, now: float) -> None:
        """Drop the state of partitions without a recent claim. It is linear in the number of partitions."""
        recent = {
            partition: state
            for partition, state in self._states.items()
            if now - state.cursor_expires_at < _MAX_IDLE_SECONDS
        }
        self._states = recent | self._delayed | dict(self._due)
        self._fair_claimer.evict_idle_state(now)

    def _delay_partition(self, state: PartitionState, due_at: float) -> None:
        state.due_at = due_at
        self._delayed[state.partition] = state
        heapq.heappush(self._timers, (due_at, state.partition))

    def _get_next_timer(self) -> float:
        while self._timers:
            due_at, partition = self._timers[0]
            if (state := self._delayed.get(partition)) and state.due_at == due_at:
                return due_at
            heapq.heappop(self._timers)
        return math.inf


def _get_rotation_key(partition: Partition) -> tuple[Any, ...] | None:
    """Return the sort key of `partition` for `wake_in_claim_order`, or None if it has no job to claim."""
    if partition.limited:
        priority = claim.get_top_priority(partition)
        return None if priority is None else (-priority, True)
    key = get_head_sort_key(partition)
    return key and (key[0], False, *key[1:])
