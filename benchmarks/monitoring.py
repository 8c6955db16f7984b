"""Statistics, `status`, a metrics scrape and failure analysis on large tables, and the counters' cost."""

import io
import time
from datetime import timedelta
from functools import partial

from django.core.management import call_command
from django.db import connection

from benchmarks.harness import execute_sql, measure_seconds, scenario
from benchmarks.tasks import noop
from django_flowq.db import clock, database
from django_flowq.db.records import ClaimedJob
from django_flowq.events import counters
from django_flowq.integrations import prometheus
from django_flowq.models import DeadLetter
from django_flowq.monitoring import stats


def _insert(table, start, count, columns):
    """Insert rows by SQL, in which `n` counts from `start`."""
    numbers = (
        f"WITH RECURSIVE numbers(n) AS (SELECT {start} UNION ALL "
        f"SELECT n + 1 FROM numbers WHERE n < {start + count - 1})"
    )
    names, values = ", ".join(columns), ", ".join(columns.values())
    execute_sql(
        f"{numbers} INSERT INTO {table} ({names}) SELECT {values} FROM numbers",
        {"then": database.adapt_value(clock.now() - timedelta(hours=1), database.get_connection())},
    )


def _build_job_id_sql():
    if connection.vendor == "postgresql":
        return "lpad(to_hex(n), 32, '0')::uuid"
    return "printf('%%032x', n)"


def _build_shared_columns():
    return {
        "queue_name": "'queue' || (n %% 5)",
        "task_name": "'task' || (n %% 20)",
        "tenant": "'t' || (n %% 7)",
    }


def _insert_jobs(start, count, **columns):
    defaults = {
        "id": _build_job_id_sql(),
        "payload": "'{}'",
        "created_at": "%(then)s",
        "run_after": "%(then)s",
    }
    _insert("flowq_job", start, count, defaults | _build_shared_columns() | columns)


def _insert_dead_letters(count):
    _insert_jobs(0, count, status="'failed'", finished_at="%(then)s")
    columns = {
        "job_id": _build_job_id_sql(),
        "created_at": "%(then)s",
        "reason": "'max_attempts_exceeded'",
        "error_type": "'ConnectionError'",
        "message": "'The payment service did not answer for order ' || n",
        "location": "'shop.payments.charge'",
        "pattern": "n %% 50",
    }
    _insert("flowq_dead_letter", 0, count, _build_shared_columns() | columns)


def _report_milliseconds(bench, label, action, at_most):
    bench.report(label, 1000 * bench.measure_median(partial(measure_seconds, action)), "ms", at_most=at_most)


def _report_statistics(bench, total, waiting, at_most):
    bench.reset()
    letter_count = bench.scale_count(100_000)
    _insert_dead_letters(letter_count)
    if finished := max(0, total - waiting - letter_count):
        _insert_jobs(letter_count, finished, status="'completed'", finished_at="%(then)s")
    _insert_jobs(letter_count + finished, waiting, stage="1")
    if connection.vendor == "postgresql":
        execute_sql("ANALYZE flowq_job, flowq_dead_letter")
    size = f"{letter_count + finished + waiting:,} jobs, {waiting:,} due"
    _report_milliseconds(bench, f"Backlogs, {size}", stats.get_backlogs, at_most)
    _report_milliseconds(bench, f"One tenant's backlogs, {size}", partial(stats.get_backlogs, "t1"), at_most)
    _report_milliseconds(bench, f"Stats, {size}", stats.get_stats, at_most)
    _report_milliseconds(bench, f"Metrics scrape, {size}", prometheus.render, 300)
    _report_milliseconds(
        bench, f"Status, {size}", partial(call_command, "flowq", "status", stdout=io.StringIO()), 300
    )
    error = max(
        abs(backlog.due / (waiting / 5) - 1) for backlog in stats.get_backlogs() if backlog.unfinished
    )
    bench.report(f"Worst error of a queue's depth, {size}", 100 * error, "%")


@scenario
def statistics_at_a_million_jobs(bench):
    _report_statistics(bench, bench.scale_count(1_000_000), bench.scale_count(1_000_000), 50)


@scenario
def dead_letter_summary(bench):
    bench.reset()
    _insert_dead_letters(count := bench.scale_count(100_000))
    _report_milliseconds(bench, f"Summary of {count:,} dead letters", DeadLetter.objects.all().summary, 300)


@scenario
def cost_of_counters(bench):
    """A drain's noise exceeds this cost, so time the counting alone and compare it with the drain."""
    count, batch = bench.scale_count(100_000), 200
    rate = bench.measure_median(
        partial(bench.drain_rate, lambda: noop.enqueue_many({"n": n} for n in range(count)))
    )
    defaults = dict.fromkeys(ClaimedJob.__struct_fields__) | {
        "tenant": "",
        "queue_name": "default",
        "due_at": 0.0,
    }
    runs = [
        ClaimedJob(
            **defaults
            | {"claimed_at": n * 37 % 101 / 50, "started_ns": 1, "ended_ns": 1_000 + n * 7919 % 5_000}
        )
        for n in range(batch)
    ]

    def count_one_second():
        started_at = time.perf_counter()
        for _ in range(round(rate / batch)):
            counters.count_runs("completed", runs)
        counters.flush_counters()
        return time.perf_counter() - started_at

    counters.is_buffering = True
    try:
        share = bench.measure_median(count_one_second)
    finally:
        counters.is_buffering = False
    bench.report(f"Counters' share of a drain at {rate:,.0f} jobs/s", 100 * share, "%", at_most=5)
