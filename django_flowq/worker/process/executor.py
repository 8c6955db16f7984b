"""The base of a worker process's executors: the queue of claimed runs, their slots, and the prefetch."""

import math
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from time import monotonic, monotonic_ns

from django_flowq.db import sizes
from django_flowq.db.records import ClaimedJob, expand_batches, get_input_size, get_output_size
from django_flowq.exceptions import Interrupted
from django_flowq.jobs.context import Runtime
from django_flowq.limits.rate_limits import MAX_START_DELAY_SECONDS
from django_flowq.worker import shared_state

# Prefetch covers the jobs that the slots are expected to start within this time.
_PREFETCH_WINDOW_NS = 50_000_000
_MAX_PREFETCH_COUNT = 3_000
_MAX_CLAIM_SIZE = 1_000


class Executor(ABC):
    """Runs handlers in `slots`. The claimer submits runs, and each is passed to the recorder as it ends.

    A subclass takes runs from `_waiting`, and calls each handler between `_begin_run` and `_end_run`.
    """

    def __init__(
        self,
        executor_type: int,
        slots: range,
        shared_array: memoryview[int],
        runtime: Runtime,
        send_to_recorder: Callable[[ClaimedJob], None],
    ) -> None:
        self.executor_type = executor_type
        self.slot_count = len(slots)
        # Slots left idle while the process that this one replaces still runs jobs.
        self.reserved_slot_count = 0
        self._shared_array = shared_array
        self._runtime = runtime
        self._send_to_recorder = send_to_recorder
        self._waiting: SimpleQueue[ClaimedJob] = SimpleQueue()
        # The time and the last run of each claim that may have unstarted runs.
        self._claim_times: deque[tuple[float, ClaimedJob]] = deque()
        # The claimer adds runs and the recorder removes them, each in one atomic set operation.
        self._in_flight_runs: set[ClaimedJob] = set()
        # Guards the next three attributes, which handler threads, the claimer and the recorder all change.
        self._buffer_lock = threading.Lock()
        # The bytes of the inputs in `_in_flight_runs`, and of the outcomes that await the recorder.
        self._input_size = self._output_size = 0
        # Runs that were removed from `_waiting`, and that the claimer has yet to release.
        self._withdrawn_runs: list[ClaimedJob] = []
        self._prefetch_count = 0
        self._mean_duration_ns = 0.0
        self._start_slots(slots)

    @abstractmethod
    def _start_slots(self, slots: range) -> None:
        """Start the threads that serve `slots`, which are slot indexes in the shared array."""

    @abstractmethod
    def interrupt(self, run: ClaimedJob, kind: type[Interrupted]) -> None:
        """Raise `kind` in the handler of `run`, or fail the run with it if it has not started."""

    @property
    def has_backlog(self) -> bool:
        """Whether every slot has a job waiting for it."""
        return self._waiting.qsize() >= self.slot_count

    def get_in_flight_runs(self) -> list[ClaimedJob]:
        return list(self._in_flight_runs)

    def get_capacity(self) -> int:
        """Return how many jobs to claim now: 0 until a slot is free or a third of the prefetch is used."""
        run_count = len(self._in_flight_runs)
        if self.reserved_slot_count:
            # No prefetch, because the idle slots would start those jobs.
            return min(max(0, self.slot_count - self.reserved_slot_count - run_count), _MAX_CLAIM_SIZE)
        prefetch_count = (
            self._prefetch_count if max(self._input_size, self._output_size) < sizes.MAX_BYTES else 0
        )
        capacity = self.slot_count + prefetch_count - run_count
        if run_count < self.slot_count or capacity >= max(1, prefetch_count // 3):
            return min(capacity, _MAX_CLAIM_SIZE)
        return 0

    def submit(self, runs: list[ClaimedJob]) -> list[ClaimedJob]:
        """Queue `runs` for the slots. Return those that must not be prefetched, for the caller to release."""
        rejected_runs: list[ClaimedJob] = []
        if any(run.losses for run in runs):
            # These jobs were lost before. If this process died too, an unstarted one would count a loss.
            self._prefetch_count, free_count = 0, max(0, self.slot_count - len(self._in_flight_runs))
            runs, rejected_runs = runs[:free_count], runs[free_count:]
        if runs:
            with self._buffer_lock:
                self._input_size += get_input_size(runs)
            self._in_flight_runs.update(runs)
            self._claim_times.append((monotonic(), runs[-1]))
            for run in runs:
                self._waiting.put(run)
        return rejected_runs

    def _begin_run(self, run: ClaimedJob, offset: int) -> None:
        """Publish `run` and its deadline to the supervisor, in the slot at `offset` of the shared array."""
        run.started_ns = started = monotonic_ns()
        if run.traits and run.is_at_most_once:
            shared_state.log_start(self._shared_array, run)
        # The deadline is written first, because the supervisor reads it as soon as it finds the id.
        self._shared_array[offset + 1] = (
            started + int(run.timeout * 1e9) if run.timeout else shared_state.NEVER
        )
        self._shared_array[offset] = run.id.int & shared_state.SHORT_ID_MASK

    def _end_run(self, run: ClaimedJob, offset: int) -> None:
        """Pass `run` to the recorder and clear its slot. At MAX_BYTES of outcomes, withdraw the prefetch."""
        run.ended_ns = monotonic_ns()
        if run.result or run.failure or run.batch_members:
            run.buffered_size = sum(map(get_output_size, expand_batches([run])))
            with self._buffer_lock:
                self._output_size += run.buffered_size
                if self._output_size >= sizes.MAX_BYTES:
                    self._withdraw_waiting_runs()
        self._send_to_recorder(run)
        self._shared_array[offset] = 0

    def _withdraw_waiting_runs(self) -> None:
        with suppress(Empty):
            while True:
                self._withdrawn_runs.append(self._waiting.get_nowait())

    def remove_ended_runs(self, runs: list[ClaimedJob]) -> None:
        """Free the capacity of those of `runs` that ran here, and adapt the prefetch to their durations."""
        if not (own_runs := list(self._in_flight_runs.intersection(runs))):
            return
        self._in_flight_runs.difference_update(own_runs)
        input_size, output_size = get_input_size(own_runs), sum([run.buffered_size for run in own_runs])
        with self._buffer_lock:
            self._input_size -= input_size
            self._output_size -= output_size
        mean_ns = sum([run.ended_ns - run.started_ns for run in own_runs]) / len(own_runs)  # type: ignore[operator, misc]
        # The estimate rises immediately, and falls gradually.
        self._mean_duration_ns = max(mean_ns, (mean_ns + self._mean_duration_ns) / 2, 1)
        prefetch_count = min(
            round(self.slot_count * _PREFETCH_WINDOW_NS / self._mean_duration_ns),
            sizes.MAX_BYTES * len(own_runs) // max(input_size, output_size, 1),
            self._prefetch_count + 4 * len(own_runs),
            _MAX_PREFETCH_COUNT,
        )
        self._prefetch_count = 0 if own_runs[0].losses else prefetch_count

    def get_release_time(self) -> float:
        """Return when unstarted runs must be released to other workers, or infinity if there are none."""
        if self._withdrawn_runs:
            return 0.0
        claims = self._claim_times
        while claims and claims[0][1].started_ns:
            claims.popleft()
        return claims[0][0] + MAX_START_DELAY_SECONDS if claims else math.inf

    def withdraw_unstarted_runs(self) -> list[ClaimedJob]:
        """Remove and return every run that has not started."""
        self._prefetch_count = 0
        self._claim_times.clear()
        with self._buffer_lock:
            self._withdraw_waiting_runs()
            unstarted_runs, self._withdrawn_runs = self._withdrawn_runs, []
            self._input_size -= get_input_size(unstarted_runs)
        self._in_flight_runs.difference_update(unstarted_runs)
        return unstarted_runs
