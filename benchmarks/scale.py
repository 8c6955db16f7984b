"""The drain with large tables, many queues or a held snapshot, and a worker's cost over time."""

import time
from functools import partial

import psutil
import psycopg

import django_flowq
from benchmarks.drain import build_enqueuer
from benchmarks.harness import execute_sql, scenario, wait_until
from benchmarks.tasks import noop
from django_flowq import Job


def insert_finished_jobs(count):
    """Insert old completed jobs, each with its Attempt. Their ids sort before any new one."""
    key, numbers = "lpad(to_hex(n), 32, '0')::uuid", f"FROM generate_series(1, {count:d}) n"
    execute_sql(
        "INSERT INTO flowq_job (id, task_name, queue_name, payload, status, runs, started_at, finished_at) "
        f"SELECT {key}, '{noop.name}', 'default', json_build_object('n', n), 'completed', 1, now(), now() "
        + numbers
    )
    execute_sql(
        "INSERT INTO flowq_attempt (job_id, number, started_at, finished_at, worker, outcome) "
        f"SELECT {key}, 1, now(), now(), 'seed', 'completed' {numbers}"
    )


def vacuum_tables():
    """Vacuum, analyse and checkpoint, as would have happened to tables that grew over days."""
    execute_sql("VACUUM ANALYZE")
    execute_sql("CHECKPOINT")


@scenario
def large_tables(bench):
    count = bench.scale_count(100_000)

    def measure_rate():
        return len(build_enqueuer(noop, count)()) / bench.drain()

    empty = ("empty tables", bench.measure_median(partial(bench.drain_rate, build_enqueuer(noop, count))))
    for label, fill in (
        ("5 million finished jobs", partial(insert_finished_jobs, bench.scale_count(5_000_000))),
        ("1 million future jobs", build_enqueuer(noop.using(run_after=86_400), bench.scale_count(1_000_000))),
    ):
        bench.reset()
        fill()
        vacuum_tables()
        bench.report(
            f"Drain beside {label}",
            bench.measure_median(measure_rate),
            "jobs/s",
            baseline=empty,
            at_least=0.8,
        )


@scenario
def many_queues_and_priorities(bench):
    count, queues = bench.scale_count(100_000), [f"queue-{n}" for n in range(100)]

    def build_round_robin_enqueuer(tasks):
        return lambda: django_flowq.enqueue_many(tasks[n % len(tasks)].prepare(n) for n in range(count))

    one, by_queue, by_priority = bench.measure_medians(
        partial(bench.drain_rate, build_enqueuer(noop, count)),
        partial(
            bench.drain_rate,
            build_round_robin_enqueuer([noop.using(queue_name=name) for name in queues]),
            queues=queues,
        ),
        partial(bench.drain_rate, build_round_robin_enqueuer([noop.using(priority=n) for n in range(200)])),
        repeats=2,
    )
    bench.report("Drain of 100 queues", by_queue, "jobs/s", baseline=("one", one), at_least=0.8)
    bench.report("Drain of 200 priorities", by_priority, "jobs/s", baseline=("one", one), at_least=0.8)


@scenario
def held_snapshot(bench):
    fill = build_enqueuer(noop, bench.scale_count(500_000))

    def measure_with_snapshot():
        with psycopg.connect(bench.url) as reader:
            reader.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
            reader.execute("SELECT 1")
            return bench.drain_rate(fill)

    baseline_rate, rate = bench.measure_medians(partial(bench.drain_rate, fill), measure_with_snapshot)
    bench.report(
        "Drain under a held snapshot", rate, "jobs/s", baseline=("none", baseline_rate), at_least=0.7
    )


@scenario
def idle_worker(bench):
    with bench.worker() as worker:
        time.sleep(2)
        supervisor = psutil.Process(worker.process.pid)
        processes = [supervisor, *supervisor.children(recursive=True)]

        def get_cpu_seconds():
            return sum(sum(process.cpu_times()[:2]) for process in processes)

        before, duration = get_cpu_seconds(), bench.scale_count(20)
        time.sleep(duration)
        bench.report(
            "An idle worker", 100 * (get_cpu_seconds() - before) / duration, "% of a core", at_most=1
        )


@scenario
def worker_memory(bench):
    ids = build_enqueuer(noop, bench.scale_count(1_000_000))()

    def get_rss_megabytes_after(job_id):
        wait_until(Job.objects.filter(id=job_id, status="completed").exists)
        return worker.get_worker_processes()[0].memory_info().rss / 2**20

    with bench.worker() as worker:
        early, late = get_rss_megabytes_after(ids[len(ids) // 10]), get_rss_megabytes_after(ids[-1])
    bench.report(
        f"Memory after {len(ids):,} jobs", late, "MB", baseline=("after a tenth", early), at_most=1.1
    )
