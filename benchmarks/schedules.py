"""Schedules, and the django.tasks backend."""

import statistics
from datetime import timedelta
from functools import partial

from django.db import transaction
from django.test import override_settings

from benchmarks.harness import execute_sql, measure_seconds, scenario, wait_until
from benchmarks.schedules_tasks import measure_lateness
from benchmarks.tasks import noop
from django_flowq import maintenance
from django_flowq.db import clock
from django_flowq.events import wakeups
from django_flowq.models import Job, Schedule
from django_flowq.schedules import declared
lazy from benchmarks import django_api

TASKS = {"default": {"BACKEND": "django_flowq.TaskBackend"}}


def insert_schedules(count, rule, next_run_at):
    """Insert `count` schedules directly, since saving is not measured. `rule(n)` gives the nth's timing."""
    Schedule.objects.bulk_create(
        (
            Schedule(name=str(n), task_name=noop.name, payload={"n": n}, next_run_at=next_run_at, **rule(n))
            for n in range(count)
        ),
        batch_size=1_000,
    )


def build_uniform_rule(n):
    return {"cron": "0 2 * * *", "timezone": "Europe/Berlin"}


def build_varied_rule(n):
    zone = ("UTC", "Europe/Berlin", "America/Chicago", "Asia/Tokyo")[n % 4]
    return {"cron": f"{n % 60} {n // 60 % 24} * * {n % 7}", "timezone": zone, "skip_if_running": True}


@scenario
def schedules_idle_tick(bench):
    count, tomorrow = bench.scale_count(100_000), clock.now() + timedelta(days=1)

    def measure_costs(action):
        """Alternate the two tables on each call, because a round trip's time drifts by more than 1.25x."""
        samples = {"few, public": [], "public": []}
        for _ in range(300 * bench.runs):
            for schemas, durations in samples.items():
                execute_sql(f"SET search_path = {schemas}")
                durations.append(1e6 * measure_seconds(action))
        return map(statistics.median, samples.values())

    execute_sql("CREATE SCHEMA few; CREATE TABLE few.flowq_schedule (LIKE flowq_schedule INCLUDING ALL)")
    try:
        for schema, size in (("few", 10), ("public", count)):
            execute_sql(f"SET search_path = {schema}")
            insert_schedules(size, build_varied_rule, tomorrow)
            execute_sql("ANALYZE flowq_schedule")
        for label, action in (
            ("Idle tick", maintenance.get_due_tasks),
            ("Comparing with the code", declared.sync_schedules),
        ):
            small_table_cost, large_table_cost = measure_costs(action)
            bench.report(
                f"{label}, {count:,} schedules",
                large_table_cost,
                "µs",
                baseline=("10 schedules", small_table_cost),
                at_most=1.25,
            )
    finally:
        execute_sql("RESET search_path; DROP SCHEMA few CASCADE")


@scenario
def schedules_due_at_once(bench):
    count = bench.scale_count(10_000)

    def measure_enqueue_time(rule):
        """Time from the due time until the last job is visible. The worker runs the jobs meanwhile."""
        bench.reset()
        insert_schedules(count, rule, clock.now() + timedelta(days=1))
        with bench.worker():
            due = clock.now() + timedelta(seconds=1.5)
            Schedule.objects.update(next_run_at=due)
            wakeups.notify_now(["chores"])
            waiting = Schedule.objects.filter(paused=False, retry_at=None, next_run_at__lte=due)
            wait_until(lambda: not waiting.exists(), interval=0.02)
            duration = (clock.now() - due).total_seconds()
        if (job_count := Job.objects.count()) != count:
            raise AssertionError(f"{count:,} schedules made {job_count:,} jobs.")
        return duration

    times = bench.measure_medians(
        partial(measure_enqueue_time, build_uniform_rule), partial(measure_enqueue_time, build_varied_rule)
    )
    for kind, duration in zip(("one rule", "varied rules, no overlap"), times, strict=True):
        bench.report(f"Enqueue {count:,} due schedules, {kind}", duration, "s", at_most=2)


@scenario
def schedules_punctuality(bench):
    count = max(10, bench.scale_count(60))
    bench.reset()
    with bench.worker():
        measure_lateness.schedule("punctual", every=0.37)
        done = Job.objects.filter(status="completed").order_by("id")
        wait_until(lambda: done.count() >= count + 3)
    # On SQLite a worker learns of a new schedule at its next poll, so the first runs are left out.
    delays = [1000 * job.result for job in done[3:]]
    bench.report("Due time to handler's start, median", statistics.median(delays), "ms", at_most=100)
    bench.report(f"The same, worst of {len(delays)}", max(delays), "ms", at_most=100)


@scenario
@override_settings(TASKS=TASKS)
def django_tasks_backend(bench):
    def enqueue_rate(task, count):
        bench.reset()
        return count / measure_seconds(lambda: [task.enqueue(n) for n in range(count)])

    def drain_rate(task, count):
        fill_queue = transaction.atomic(lambda: [task.enqueue(n) for n in range(count)])
        return bench.drain_rate(fill_queue, TASKS=TASKS)

    for label, rate, count in (("Enqueue", enqueue_rate, 3_000), ("Drain", drain_rate, 10_000)):
        backend_rate, native_rate = bench.measure_medians(
            *(partial(rate, task, bench.scale_count(count)) for task in (django_api.noop, noop))
        )
        bench.report(
            f"{label} through django.tasks",
            backend_rate,
            "jobs/s",
            baseline=("flowq's own @task", native_rate),
        )
