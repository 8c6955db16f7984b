"""Many tenants on one queue: a newcomer's wait, the shares of slot time, and the cost of choosing."""

import time
from functools import partial

from django.db.models import Max, Sum

import django_flowq
from benchmarks.harness import scenario, wait_until
from benchmarks.tasks import noop, sleep_for
from django_flowq.db import clock
from django_flowq.models import Job, LifetimeCounter


@scenario
def tenant_behind_a_backlog(bench):
    def measure_wait(busy_tenant, new_tenant):
        bench.reset()
        sleep_for.using(tenant=busy_tenant).enqueue_many([{"seconds": 0.01}] * 20_000)
        with bench.worker():
            time.sleep(1)
            enqueued_at = clock.now()
            jobs = Job.objects.filter(
                id__in=sleep_for.using(tenant=new_tenant).enqueue_many([{"seconds": 0.01}] * 5)
            )
            wait_until(lambda: not jobs.filter(finished_at=None).exists())
        return (jobs.aggregate(last=Max("finished_at"))["last"] - enqueued_at).total_seconds()

    for label, tenants in (("another tenant", ("a", "b")), ("no tenant", ("", "b"))):
        seconds = bench.measure_median(partial(measure_wait, *tenants))
        bench.report(f"Five jobs behind 20,000 of {label}", seconds, "s", at_most=0.5)


@scenario
def tenant_shares(bench):
    weights, durations = {"a": 1, "b": 1, "c": 2}, {"a": 0.01, "b": 0.5, "c": 0.5}

    def measure_largest_error():
        bench.reset()
        for tenant, seconds in durations.items():
            django_flowq.set_tenant_weight(tenant, weights[tenant])
            sleep_for.using(tenant=tenant).enqueue_many([{"seconds": seconds}] * round(200 / seconds))
        with bench.worker("--processes", 2):
            time.sleep(max(8, 20 * bench.scale))
        counters = LifetimeCounter.objects.filter(metric="run_seconds", tenant__in=weights)
        used = dict(counters.values_list("tenant").annotate(Sum("value")))
        seconds_per_weight = sum(used.values()) / sum(weights.values())
        return 100 * max(
            abs(used[tenant] / weight / seconds_per_weight - 1) for tenant, weight in weights.items()
        )

    error = bench.measure_median(measure_largest_error)
    bench.report("Largest error of a share, 10 ms and 500 ms jobs", error, "%", at_most=10)


@scenario
def drain_with_tenants(bench):
    job_count = max(100_000, bench.scale_count(200_000))

    def enqueue_jobs(tenant_count):
        tasks = [noop.using(tenant=f"tenant-{number}") for number in range(tenant_count)] or [noop]
        return django_flowq.enqueue_many(tasks[n % len(tasks)].prepare(n) for n in range(job_count))

    plain_rate, *rates = bench.measure_medians(
        *(partial(bench.drain_rate, partial(enqueue_jobs, count)) for count in (0, 1_000, 100_000))
    )
    for label, rate, target in zip(("1,000", "100,000"), rates, (0.8, 0.5), strict=True):
        bench.report(
            f"Drain over {label} tenants", rate, "jobs/s", baseline=("None", plain_rate), at_least=target
        )
