"""Durable functions: steps beside DBOS, message latency, many children and many sleeping jobs."""

import statistics
import time
from functools import partial

from benchmarks import peers
from benchmarks.durable_tasks import measure_message_latency, run_steps, sleep_one_day, sum_children
from benchmarks.harness import execute_sql, scenario, wait_until
from benchmarks.scale import vacuum_tables
from benchmarks.workflow_tasks import increment
from benchmarks.workflows import measure_completion
from django_flowq import Job
from django_flowq.models import Checkpoint, Suspension
from django_flowq.testing import drain


def measure_step_rate(bench, function_count, step_count):
    calls = [{"number": number, "step_count": step_count} for number in range(function_count)]
    seconds = measure_completion(bench, partial(run_steps.enqueue_many, calls), Job)
    assert Checkpoint.objects.count() == function_count * step_count
    return function_count * step_count / seconds


@scenario
def durable_steps_beside_dbos(bench):
    for label, function_count, step_count, thread_counts, ratio in (
        ("Five-step functions", bench.scale_count(2_000), 5, (2, 8), 3),
        ("One function of 1,000 steps", 1, 1_000, (1,), 1),
    ):
        read_dbos_rate = partial(
            peers.read_program_rate, bench, "benchmarks.peers.dbos_worker", function_count
        )
        rate, *peer_rates = bench.measure_medians(
            partial(measure_step_rate, bench, function_count, step_count),
            *(partial(read_dbos_rate, threads, step_count) for threads in thread_counts),
        )
        bench.report(label, rate, "steps/s", baseline=("DBOS", max(peer_rates)), at_least=ratio)


@scenario
def durable_message_latency(bench):
    with bench.worker():
        jobs = [measure_message_latency.enqueue() for _ in range(40)]
        wait_until(lambda: Suspension.objects.count() == len(jobs))
        for job in jobs:
            job.send_message("time", time.time())
            time.sleep(0.04)
        samples = [job.wait(30).return_value for job in jobs]
    start_ms, return_ms = (1000 * statistics.median(column) for column in zip(*samples, strict=True))
    bench.report("From send_message() to the function's start", start_ms, "ms")
    bench.report("From send_message() to the step's return", return_ms, "ms", at_most=10)


@scenario
def durable_children(bench):
    rates = []
    for child_count in (bench.scale_count(10_000), bench.scale_count(100_000)):
        bench.reset()
        with bench.worker():
            job = sum_children.enqueue(child_count).wait(600)
        total, peak_megabytes = job.return_value
        assert total == child_count * (child_count + 1) // 2
        rates.append(child_count / (job.finished_at - job.created_at).total_seconds())
        bench.report(f"Worker's peak memory with {child_count:,} children", peak_megabytes, "MB")
    bench.report("Children", rates[1], "a second", baseline=("a tenth as many", rates[0]), at_least=0.8)


def insert_sleeping_jobs(job_count):
    """Suspend one job, and copy its rows."""
    sleep_one_day.enqueue()
    (job,) = drain()
    execute_sql(
        "CREATE TEMPORARY TABLE copies AS SELECT gen_random_uuid() AS new_id FROM generate_series(2, %s)",
        [job_count],
    )
    for model, key in ((Job, "id"), (Checkpoint, "job_id"), (Suspension, "job_id")):
        table = model._meta.db_table
        columns = ", ".join(field.column for field in model._meta.concrete_fields if field.column != key)
        execute_sql(
            f"INSERT INTO {table} ({key}, {columns}) SELECT new_id, {columns} "
            f"FROM {table}, copies WHERE {key} = %s",
            [job.id],
        )
    execute_sql("DROP TABLE copies")
    vacuum_tables()


@scenario
def drain_beside_sleeping_jobs(bench):
    job_count, sleeping_count = 50_000, bench.scale_count(1_000_000)

    def measure_drain_rate():
        increment.enqueue_many({"item": number} for number in range(job_count))
        return job_count / bench.drain()

    baseline_rate = bench.measure_median(measure_drain_rate)
    bench.reset()
    insert_sleeping_jobs(sleeping_count)
    rate = bench.measure_median(measure_drain_rate)
    label = f"Drain beside {sleeping_count:,} sleeping jobs"
    bench.report(label, rate, "jobs/s", baseline=("without them", baseline_rate), at_least=0.9)
