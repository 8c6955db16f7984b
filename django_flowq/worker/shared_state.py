"""An array of 64-bit integers that a worker process shares with its supervisor.

From it the supervisor reads the running jobs and their deadlines, with no system call per job, even while a
handler holds the GIL or after the process has died. It has a header, whose indexes are the constants below,
and two elements for each slot. Times are `time.monotonic_ns()`.
"""

import mmap
import os
import sys
import tempfile
from contextlib import suppress
from itertools import count
from typing import TYPE_CHECKING, NamedTuple
from uuid import UUID, uuid4

if TYPE_CHECKING:
    from django_flowq.db.records import ClaimedJob

NEVER = 2**63 - 1
SHORT_ID_MASK = 2**62 - 1

# Updated by the process twice a second.
HEARTBEAT_AT = 0
# For a burst: when the process last had work, and when it began the last search that found none.
BUSY_UNTIL = 1
EMPTY_SEARCH_AT = 2
# What the process cannot do, as a `Stall`, or 0.
STALL = 3
# When the connection limit last refused a handler, and one of the worker's own threads, in any process.
HANDLER_REFUSED_AT = 4
WORKER_REFUSED_AT = 5
# How many outcomes the recorder has yet to retry.
DEFERRED_OUTCOMES = 6
# For a burst: when the process last had signals to deliver.
SIGNALS_BUSY_UNTIL = 7
# The start log is a ring of recently started at-most-once runs. Each entry is a token and the claim's time.
# The latest claim time, in milliseconds, of an entry that has been overwritten.
_EVICTED_CLAIM_AT = 8
_START_LOG_OFFSET = 9
_START_LOG_ENTRIES = 4_096
_HEADER_LENGTH = _START_LOG_OFFSET + 2 * _START_LOG_ENTRIES

_start_counter = count()


def get_short_job_id(job_id: UUID) -> int:
    """Return the random bits of `job_id`, which fit one element of the array."""
    return job_id.int & SHORT_ID_MASK


class MemoryHandle(NamedTuple):
    """Identifies the shared memory to both processes: a file descriptor, or on Windows a tag name."""

    byte_count: int
    descriptor: int | None = None
    tag_name: str | None = None


def allocate_memory(slot_count: int) -> MemoryHandle:
    byte_count = 8 * (_HEADER_LENGTH + 2 * slot_count)
    if sys.platform == "win32":
        return MemoryHandle(byte_count, tag_name=f"flowq-{uuid4()}")
    descriptor = _create_anonymous_file()
    os.write(descriptor, bytes(byte_count))
    return MemoryHandle(byte_count, descriptor)


def _create_anonymous_file() -> int:
    if hasattr(os, "memfd_create"):
        # It needs no writable file system, but a sandbox may forbid it.
        with suppress(OSError):
            return os.memfd_create("flowq-shared-state")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def map_shared_array(memory: MemoryHandle) -> memoryview[int]:
    """Map `memory` as an array, and close this process's descriptor of it."""
    if sys.platform == "win32":
        return memoryview(mmap.mmap(-1, memory.byte_count, memory.tag_name)).cast("q")
    assert memory.descriptor is not None
    with open(memory.descriptor, "r+b") as file:
        return memoryview(mmap.mmap(file.fileno(), memory.byte_count, trackfd=False)).cast("q")


def get_slot_offset(slot: int) -> int:
    """Return the index of the slot's short job id, which is 0 while it is free. Its deadline follows."""
    return _HEADER_LENGTH + 2 * slot


def get_running_deadlines(shared_array: memoryview[int]) -> dict[int, int]:
    """Return the deadline of each running job, by short job id."""
    short_ids = shared_array[_HEADER_LENGTH::2].tolist()
    if not any(short_ids):
        return {}
    deadlines = shared_array[_HEADER_LENGTH + 1 :: 2].tolist()
    # A slot whose job changed during the read is skipped until the next call.
    return {
        short_id: deadline
        for short_id, deadline, reread_id in zip(
            short_ids, deadlines, shared_array[_HEADER_LENGTH::2].tolist(), strict=True
        )
        if short_id and short_id == reread_id
    }


def log_start(shared_array: memoryview[int], run: ClaimedJob) -> None:
    """Record that `run` started. Its slot no longer shows that while it awaits the recorder."""
    index = _START_LOG_OFFSET + 2 * (next(_start_counter) % _START_LOG_ENTRIES)
    shared_array[_EVICTED_CLAIM_AT] = max(shared_array[_EVICTED_CLAIM_AT], shared_array[index + 1])
    shared_array[index], shared_array[index + 1] = _get_start_token(run), int(run.claimed_at * 1000)


def find_possibly_started(shared_array: memoryview[int], runs: list[ClaimedJob]) -> set[ClaimedJob]:
    """Return those of `runs` that are in the start log, or were claimed early enough to have left it."""
    tokens = set(shared_array[_START_LOG_OFFSET:_HEADER_LENGTH:2])
    evicted_at = shared_array[_EVICTED_CLAIM_AT]
    return {
        run for run in runs if _get_start_token(run) in tokens or int(run.claimed_at * 1000) <= evicted_at
    }


def _get_start_token(run: ClaimedJob) -> int:
    return get_short_job_id(run.id) ^ run.runs


def count_busy_slots(shared_array: memoryview[int], thread_count: int) -> tuple[int, int]:
    """Return how many of the first `thread_count` slots are busy, and how many of the async slots."""
    is_busy = list(map(bool, shared_array[_HEADER_LENGTH::2]))
    return sum(is_busy[:thread_count]), sum(is_busy[thread_count:])
