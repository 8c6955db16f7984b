"""Circuit breakers: closed, open until `retry_at`, then half-open until a probe job finishes.

The claim reads their capacities, the executor counts failures locally, and finalization records outcomes.
`tripped` and `reset` are public.
"""

import math
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping
from datetime import datetime, timedelta
from functools import cache
from typing import Any, NamedTuple, cast
from uuid import UUID

from django_flowq import validators
from django_flowq.db import clock, database, querysets
from django_flowq.db.queries import limits
from django_flowq.db.records import ClaimedJob
from django_flowq.limits import keys, overrides, timers
from django_flowq.models import BreakerState, Job
from django_flowq.models.attempt import Category, Outcome
from django_flowq.models.job import JobStatus
from django_flowq.tasks.key_digest import DIGEST_LENGTH
from django_flowq.tasks.limits import Breaker
from django_flowq.tasks.task_limits import BoundLimit

_BAD_INPUT_CATEGORIES = (Category.VALIDATION, Category.FATAL)
# The delay before a claim rereads a breaker's row that another transaction had locked.
_LOCKED_RETRY_DELAY_SECONDS = 0.1
_MAX_LOCAL_COUNTS = 50_000
# Leaves room in `BreakerState.name` for a separator and a digest.
_MAX_PREFIX_LENGTH = 254 - DIGEST_LENGTH


class BreakerStatus(NamedTuple):
    """A breaker that is not closed. `state` is "open" or "half_open".

    For a breaker with a key, `name` ends with "#" and the key's digest.
    """

    name: str
    state: str
    failures: int
    opened_at: datetime
    retry_at: datetime


def tripped() -> list[BreakerStatus]:
    """Return the breakers that are not closed, ordered by name."""
    now, states = clock.now(), database.get_queryset(BreakerState).exclude(opened_at=None).order_by("name")
    return [
        BreakerStatus(
            name, "open" if validators.to_utc(retry_at) > now else "half_open", failures, opened_at, retry_at
        )
        for name, failures, opened_at, retry_at in states.values_list(
            "name", "failures", "opened_at", "retry_at"
        )
    ]


def reset(name: str, key: Any = None) -> bool:
    """Close the breaker `name`, for `key` or for all its keys. Return False if it was already closed."""
    states = database.get_queryset(BreakerState).exclude(opened_at=None)
    if key is None:
        prefix = _get_key_prefix(validators.validate_name("name", name))
        # Compared in Python, because LIKE ignores case on SQLite.
        names = [
            name,
            *(other for other in states.values_list("name", flat=True) if other.startswith(prefix)),
        ]
    else:
        named = overrides.find_named_limit(name, "breaker")
        names = [get_state_name(named.bound, keys.digest_given_key(named.definitions[0], named.bound, key))]
    with database.atomic():
        states = states.filter(querysets.InArray("name", names))
        if was_open := bool(states.update(failures=0, opened_at=None, retry_at=None, probes=[])):
            timers.wake_limited_partitions()
    return was_open


def get_state_name(bound: BoundLimit, digest: str) -> str:
    """Return the name of the BreakerState of one key of the breaker `bound`."""
    return _get_key_prefix(bound.name) + digest if bound.is_keyed else bound.name


def _get_key_prefix(name: str) -> str:
    return f"{name[:_MAX_PREFIX_LENGTH]}#"


class _LocalFailureCount:
    """A per-process failure count, which stops jobs that were prefetched before the breaker opened."""

    def __init__(self) -> None:
        self.consecutive_failures = 0
        self.version = 0


_local_counts: defaultdict[str, _LocalFailureCount] = defaultdict(_LocalFailureCount)
# The failed runs that the local counts include and the database does not yet.
_unrecorded_runs: set[ClaimedJob] = set()


class Capacity(NamedTuple):
    """The number of jobs that a breaker admits in one claim."""

    remaining: int
    available_at: float = math.inf
    # While half-open. Its `probes` are those that still run.
    half_open_state: BreakerState | None = None


def load_capacities(breakers: Mapping[str, Breaker], now: float, lock: bool) -> dict[str, Capacity]:
    """Return the capacity of each of `breakers`, by the name of its state."""
    if len(_local_counts) > _MAX_LOCAL_COUNTS:
        _local_counts.clear()
    # Read before the rows: a local count is replaced only by a row that includes all its failures.
    versions = {name: _local_counts[name].version for name in breakers}
    for run in _unrecorded_runs.copy():
        versions.update((name, -1) for name, _ in run.breakers)
    rows = limits.load_breaker_failures(breakers)
    failures = {name: failure_count for name, failure_count, is_tripped in rows if not is_tripped}
    states: dict[str, BreakerState] = {}
    if tripped_names := {name for name, _, is_tripped in rows if is_tripped}:
        selected = database.get_queryset(BreakerState).filter(querysets.InArray("name", tripped_names))
        states = {
            state.name: state
            for state in (selected.select_for_update(skip_locked=True) if lock else selected)
        }
    capacities = {}
    for name, breaker in breakers.items():
        local_count, state = _local_counts[name], states.get(name)
        if state is None and name in tripped_names:
            capacities[name] = Capacity(0, now + _LOCKED_RETRY_DELAY_SECONDS)
        elif state is None or state.retry_at is None:
            if versions[name] == local_count.version:
                local_count.consecutive_failures = min(failures.get(name, 0), breaker.failure_threshold - 1)
            # If the local count is at the threshold, the failure that opens the breaker is not recorded yet.
            is_closed = local_count.consecutive_failures < breaker.failure_threshold
            capacities[name] = Capacity(sys.maxsize if is_closed else 0)
        elif (retry_at := validators.to_utc(state.retry_at).timestamp()) > now:
            local_count.consecutive_failures = breaker.failure_threshold
            capacities[name] = Capacity(0, retry_at)
        else:
            # Only running jobs count as probes, so a lost or released probe frees its slot automatically.
            probes = database.get_queryset(Job).filter(
                querysets.InArray("id", map(UUID, state.probes)), status=JobStatus.RUNNING
            )
            state.probes = (
                [job_id.hex for job_id in probes.values_list("id", flat=True)] if state.probes else []
            )
            capacities[name] = Capacity(
                max(0, breaker.half_open_max - len(state.probes)), half_open_state=state
            )
    return capacities


def save_probes(states: Iterable[BreakerState]) -> None:
    for state in states:
        database.get_queryset(BreakerState).filter(name=state.name).update(probes=state.probes)


def is_locally_open(job: ClaimedJob) -> bool:
    """Return whether the claimed `job` should be released without running."""
    return not job.is_probe and any(
        _local_counts[name].consecutive_failures >= breaker.failure_threshold
        for name, breaker in job.breakers
    )


def count_locally(call: list[ClaimedJob]) -> None:
    """Count the outcome of one handler call in this process, before it is recorded."""
    if (succeeded := _is_success(call)) is None:
        return
    leader = call[0]
    if not (succeeded or leader.is_recorded):
        _unrecorded_runs.add(leader)
    for name, breaker in leader.breakers:
        local_count = _local_counts[name]
        local_count.version += 1
        if not succeeded:
            local_count.consecutive_failures += 1
        elif leader.is_probe or local_count.consecutive_failures < breaker.failure_threshold:
            local_count.consecutive_failures = 0


def mark_recorded(jobs: Iterable[ClaimedJob]) -> None:
    """Mark the outcomes of `jobs` as recorded in the database."""
    if _unrecorded_runs:
        _unrecorded_runs.difference_update(jobs)


def record_outcomes(calls: list[list[ClaimedJob]]) -> None:
    """Apply the outcomes of `calls`, each a list of its jobs. Call it in the finalizing transaction."""
    by_name: defaultdict[str, list[tuple[BoundLimit, str, list[ClaimedJob], bool]]] = defaultdict(list)
    for call in sorted(calls, key=lambda call: call[0].ended_ns or 0):
        definition = keys.get_job_definition(call[0])
        for bound in definition.limits.bound if definition else ():
            if bound.option == "breaker" and (succeeded := _is_success(call)) is not None:
                digest = keys.get_digest(bound, call[0].gate or "") or bound.keyless_digest
                by_name[get_state_name(bound, digest)].append((bound, digest, call, succeeded))
    if not by_name:
        return
    failed_names = {name for name, outcomes in by_name.items() if not all(outcome[3] for outcome in outcomes)}
    rows = limits.load_breaker_failures(by_name)
    for name in sorted(failed_names | {name for name, failure_count, _ in rows if failure_count}):
        states = database.get_queryset(BreakerState).filter(name=name)
        if name in failed_names:
            states.bulk_create([BreakerState(name=name)], ignore_conflicts=True)
        state, now = states.select_for_update().get(), clock.now()
        load_limits = cache(overrides.load_effective_limits)
        for bound, digest, call, succeeded in by_name[name]:
            _apply_outcome(state, cast(Breaker, load_limits(bound, (digest,))[digest]), call, succeeded, now)
        state.save(using=database.get_alias())
        if state.opened_at:
            _local_counts[name].consecutive_failures = sys.maxsize


def _apply_outcome(
    state: BreakerState, breaker: Breaker, call: list[ClaimedJob], succeeded: bool, now: datetime
) -> None:
    if state.opened_at and not any(job.id.hex in state.probes for job in call):
        # The call started before the breaker opened, so it is no evidence of recovery.
        return
    state.probes = []
    if succeeded:
        state.failures, state.opened_at, state.retry_at = 0, None, None
        return
    state.failures += 1
    if state.opened_at or state.failures >= breaker.failure_threshold:
        state.opened_at = state.opened_at or now
        state.retry_at = now + timedelta(
            seconds=validators.validate_seconds("reset_timeout", breaker.reset_timeout)
        )


def _is_success(call: list[ClaimedJob]) -> bool | None:
    """Return None if the outcome is unrelated to the service: bad input, snooze, cancellation or crash."""
    if not all(failures := [job.failure for job in call]):
        return True
    is_service_failure = any(
        failure
        and failure.outcome in (Outcome.FAILED, Outcome.TIMED_OUT)
        and failure.category not in _BAD_INPUT_CATEGORIES
        for failure in failures
    )
    return False if is_service_failure else None
