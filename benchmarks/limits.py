"""Flow control: the throughput of limited jobs, and the cost of blocked jobs and capacities to others."""

import statistics
from datetime import timedelta
from functools import partial

from django.test import override_settings

from benchmarks import limits_tasks
from benchmarks.harness import measure_seconds, scenario
from benchmarks.scale import vacuum_tables
from benchmarks.tasks import noop
from django_flowq import pause_queue
from django_flowq.db import clock
from django_flowq.limits import timers
from django_flowq.models import BreakerState, Job


@scenario
def limits_per_key(bench):
    count = bench.scale_count(30_000)
    for task in (limits_tasks.in_order, limits_tasks.four_per_key, limits_tasks.rated_per_key):
        calls = [{"key": n % 1_000} for n in range(count)]
        rate = bench.measure_median(partial(bench.drain_rate, partial(task.enqueue_many, calls)))
        bench.report(f"Drain over 1,000 keys, {task.func.__name__}", rate, "jobs/s", at_least=5_000)


def _block_by_rate_limit(calls):
    limits_tasks.once_a_day.enqueue_many(calls)


def _block_by_breaker(calls):
    now = clock.now()
    BreakerState.objects.create(name="down", failures=5, opened_at=now, retry_at=now + timedelta(days=1))
    limits_tasks.behind_a_breaker.enqueue_many(calls)


def _block_by_pause(calls):
    noop.using(tenant="paused").enqueue_many(calls)
    pause_queue("default", "paused")
    while timers.process_due_timers(clock.now()):
        pass


def _measure_plain_rate(bench):
    ids = noop.enqueue_many({"n": n} for n in range(bench.scale_count(100_000)))
    last = Job.objects.filter(id=ids[-1], status="completed")
    return len(ids) / bench.drain(
        is_done=lambda: last.exists() and not Job.objects.filter(status="running").exists()
    )


def _report_with_blocked_jobs(bench, label, block_jobs):
    def measure_rates(count):
        bench.reset()
        if count:
            block_jobs({"n": n} for n in range(count))
        vacuum_tables()
        return [_measure_plain_rate(bench) for _ in range(bench.runs)]

    # Blocking a million jobs is too slow to alternate, so the baseline runs both before and after.
    before, blocked, after = map(measure_rates, (0, bench.scale_count(1_000_000), 0))
    rate, baseline_rate = statistics.median(blocked), statistics.median(before + after)
    bench.report(
        f"Drain beside jobs blocked by {label}",
        rate,
        "jobs/s",
        baseline=("none blocked", baseline_rate),
        at_least=0.8,
    )


@scenario
def limits_beside_a_rate_limit(bench):
    _report_with_blocked_jobs(bench, "a rate limit", _block_by_rate_limit)


@scenario
def limits_beside_a_breaker(bench):
    _report_with_blocked_jobs(bench, "a breaker", _block_by_breaker)


@scenario
def limits_beside_a_pause(bench):
    _report_with_blocked_jobs(bench, "a tenant's pause", _block_by_pause)


@scenario
def limits_enqueue_with_a_capacity(bench):
    count = 500

    def measure_cost(depth, on_full, free_capacity):
        bench.reset()
        with override_settings(
            FLOWQ={"QUEUES": {"default": {"capacity": depth + free_capacity, "on_full": on_full}}}
        ):
            noop.enqueue_many({"n": n} for n in range(depth))
            return bench.measure_median(
                lambda: 1e6 * measure_seconds(lambda: [noop.enqueue(n) for n in range(count)]) / count
            )

    for on_full, free_capacity in (("error", count * bench.runs), ("drop_oldest", 0)):
        shallow, deep = (
            measure_cost(depth, on_full, free_capacity) for depth in (1_000, bench.scale_count(1_000_000))
        )
        bench.report(
            f"Enqueue into a deep queue, {on_full}", deep, "µs", baseline=("at 1,000", shallow), at_most=2
        )
