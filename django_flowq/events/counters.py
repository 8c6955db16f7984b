"""The counters behind charts, statistics and metrics. `jobs.transitions` and `workflows` increment them.

Amounts are added after the change commits. A worker process buffers them for up to a second, so one that is
killed loses that second's counts.
"""

import threading
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable
from datetime import timedelta
from operator import attrgetter

from django_flowq.db import clock, database
from django_flowq.db.queries import counters
from django_flowq.db.records import ClaimedJob
from django_flowq.models import LifetimeCounter, MinuteCounter
from django_flowq.models.erased_tenant import ErasedTenant
from django_flowq.tasks.key_digest import compute_digest

BUCKETS = (0.001, 0.005, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0, 30.0, 120.0, 600.0, 3600.0, float("inf"))
"""Upper bounds in seconds. The metric "wait_bucket_3" counts waits above BUCKETS[2], up to BUCKETS[3]."""

MINUTE_METRICS = ("completed", "retrying", "failed", "cancelled", "timed_runs", "wait_seconds", "run_seconds")

is_buffering = False
"""Set by a worker process, which then calls `flush_counters` itself."""

# Far longer than a worker buffers an amount.
_TOMBSTONE_LIFETIME = timedelta(minutes=1)
_TOMBSTONE_LOCK = "erased tenants"

_HISTOGRAM_METRICS = {
    name: (f"{name}_seconds", [f"{name}_bucket_{index}" for index in range(len(BUCKETS))])
    for name in ("wait", "run")
}

_lock = threading.Lock()
_buffer: defaultdict[tuple[str, str, str], float] = defaultdict(float)
_get_scope = attrgetter("tenant", "queue_name")


def increment(metric: str, scopes: Iterable[tuple[str, str]]) -> None:
    """Add one to `metric` for each (tenant, queue). A metric without a queue uses ""."""
    _add_on_commit({(*scope, str(metric)): count for scope, count in Counter(scopes).items()})


def count_runs(metric: str, runs: Iterable[ClaimedJob]) -> None:
    """Add runs to `metric`, and their waits and durations to the histograms."""
    amounts: dict[tuple[str, str, str], float] = {}
    runs_by_scope: defaultdict[tuple[str, str], list[ClaimedJob]] = defaultdict(list)
    for run in runs:
        runs_by_scope[_get_scope(run)].append(run)
    for (tenant, queue_name), scope_runs in runs_by_scope.items():
        amounts[tenant, queue_name, str(metric)] = len(scope_runs)
        timed_runs = [run for run in scope_runs if run.ended_ns and run.started_ns]
        amounts[tenant, queue_name, "timed_runs"] = len(timed_runs)
        waits = sorted([run.claimed_at - run.due_at for run in timed_runs])
        durations = sorted([(run.ended_ns - run.started_ns) / 1e9 for run in timed_runs])  # type: ignore[operator]
        for name, seconds in (("wait", waits), ("run", durations)):
            sum_metric, bucket_metrics = _HISTOGRAM_METRICS[name]
            amounts[tenant, queue_name, sum_metric] = max(0.0, sum(seconds))
            start = 0
            while start < len(seconds):
                index = bisect_left(BUCKETS, seconds[start])
                end = bisect_right(seconds, BUCKETS[index])
                amounts[tenant, queue_name, bucket_metrics[index]], start = end - start, end
    _add_on_commit(amounts)


def _add_on_commit(amounts: dict[tuple[str, str, str], float]) -> None:
    def add_amounts() -> None:
        _add_to_buffer(amounts)
        if not is_buffering:
            flush_counters()

    if amounts:
        database.after_commit(add_amounts)


def _add_to_buffer(amounts: dict[tuple[str, str, str], float]) -> None:
    with _lock:
        for key, amount in amounts.items():
            _buffer[key] += amount


def flush_counters() -> None:
    """Write the buffered amounts. If that raises, they stay in the buffer for the next call."""
    with _lock:
        amounts = {key: amount for key, amount in _buffer.items() if amount}
        _buffer.clear()
    if not amounts:
        return
    try:
        _write_amounts(amounts)
    except Exception:
        _add_to_buffer(amounts)
        raise


def discard_buffered_amounts(tenant: str) -> None:
    """Keep every process from writing what it has buffered for `tenant`. Call it inside a transaction."""
    database.get_backend().acquire_locks([_TOMBSTONE_LOCK])
    database.get_queryset(ErasedTenant).update_or_create(
        digest=compute_digest(tenant), defaults={"expires_at": clock.now() + _TOMBSTONE_LIFETIME}
    )


def _lock_erased_tenants(tenants: set[str]) -> set[str]:
    """Return those of `tenants` that were just erased. No erasure can end before this transaction does."""
    if not tenants:
        return set()
    database.get_backend().acquire_locks([_TOMBSTONE_LOCK])
    tombstones = database.get_queryset(ErasedTenant).filter(expires_at__gt=clock.now())
    digests = set(tombstones.values_list("digest", flat=True))
    return {tenant for tenant in tenants if digests and compute_digest(tenant) in digests}


def _write_amounts(amounts: dict[tuple[str, str, str], float]) -> None:
    minute = database.adapt_value(clock.now().replace(second=0, microsecond=0))
    sums: defaultdict[tuple[str, str], float] = defaultdict(float)
    for (_, queue_name, metric), amount in amounts.items():
        sums[queue_name, metric] += amount
    minute_rows = [
        (minute, queue_name, *(sums.get((queue_name, metric), 0) for metric in MINUTE_METRICS))
        for queue_name in {queue_name for queue_name, metric in sums if metric in MINUTE_METRICS}
    ]
    with database.atomic():
        erased = _lock_erased_tenants({key[0] for key in amounts} - {""})
        lifetime_rows = [(*key, amount) for key, amount in amounts.items() if key[0] not in erased]
        lifetime_rows += [(LifetimeCounter.ALL_TENANTS, *key, amount) for key, amount in sums.items()]
        counters.increment_counters(LifetimeCounter, ["value"], lifetime_rows)
        counters.increment_counters(MinuteCounter, MINUTE_METRICS, minute_rows)
