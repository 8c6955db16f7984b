"""Work that has no target: large payloads, failures, bulk operations and a distant database."""

import random
import statistics
from datetime import timedelta
from functools import partial
from urllib.parse import urlsplit

from django.db.models import Max
from django.utils import timezone

from benchmarks.drain import build_enqueuer
from benchmarks.handlers import create_accounts
from benchmarks.harness import measure_seconds, scenario, wait_until
from benchmarks.scale import insert_finished_jobs
from benchmarks.tasks import accept_account, accept_rows, always_fails, noop
from django_flowq import DeadLetter, Job
from django_flowq.jobs import retention
from tests.support.processes import find_free_port


def report_enqueue_and_drain(bench, label, task, arguments):
    enqueues, drains = [], []
    for _ in range(bench.runs):
        bench.reset()
        enqueues.append(len(arguments) / measure_seconds(partial(task.enqueue_many, arguments)))
        drains.append(len(arguments) / bench.drain())
    for verb, rates in (("enqueue_many", enqueues), ("Drain", drains)):
        bench.report(f"{verb}, {label}", statistics.median(rates), "jobs/s")


@scenario
def payloads(bench):
    random_generator = random.Random(1)
    for label, row_count, count in (("1 KB", 16, 30_000), ("100 KB", 1_600, 600), ("1 MB", 16_000, 60)):
        rows = [
            {
                "id": n,
                "sku": random_generator.randbytes(8).hex(),
                "price": random_generator.randrange(10**6),
                "ok": True,
            }
            for n in range(row_count)
        ]
        report_enqueue_and_drain(
            bench, f"{label} payloads", accept_rows, [{"rows": rows}] * bench.scale_count(count)
        )
    accounts = create_accounts(bench.scale_count(8_000))
    report_enqueue_and_drain(
        bench, "a model argument", accept_account, [{"account": account} for account in accounts]
    )


@scenario
def repeated_failures(bench):
    count = bench.scale_count(4_000)

    def measure_run_rate():
        return 3 * bench.drain_rate(
            build_enqueuer(always_fails, count), is_done=lambda: DeadLetter.objects.count() == count
        )

    bench.report("Jobs that fail three times, each logged", bench.measure_median(measure_run_rate), "runs/s")


@scenario
def due_simultaneously(bench):
    count = bench.scale_count(100_000)

    def measure_rate():
        bench.reset()
        with bench.worker():
            due = timezone.now() + timedelta(seconds=1 + count / 40_000)
            last = build_enqueuer(noop.using(run_after=due), count)()[-1]
            wait_until(Job.objects.filter(id=last, status="completed").exists)
            wait_until(lambda: not Job.objects.filter(finished_at=None).exists())
        return count / (Job.objects.aggregate(last=Max("finished_at"))["last"] - due).total_seconds()

    bench.report(f"{count:,} jobs due at one instant", bench.measure_median(measure_rate), "jobs/s")


@scenario
def cancel_and_prune(bench):
    count = bench.scale_count(100_000)

    def measure_rate(fill, action):
        bench.reset()
        fill()
        return count / measure_seconds(action)

    cancel, prune = bench.measure_medians(
        partial(measure_rate, build_enqueuer(noop, count), Job.objects.cancel),
        partial(
            measure_rate,
            partial(insert_finished_jobs, count),
            lambda: sum(retention.prune_finished(older_than=0)),
        ),
    )
    bench.report("Bulk cancel", cancel, "jobs/s")
    bench.report("Pruning", prune, "jobs/s")


@scenario
def high_latency_database(bench):
    address, port = urlsplit(bench.url), find_free_port()
    url = bench.url.replace(f"{address.hostname}:{address.port}", f"127.0.0.1:{port}")
    with bench.run_program(
        "-m", "benchmarks.latency_proxy", port, address.hostname, address.port, 0.005, ready="ready"
    ):
        rate = bench.measure_median(
            partial(bench.drain_rate, build_enqueuer(noop, bench.scale_count(100_000)), url=url)
        )
    bench.report("Drain with 5 ms to the database and back", rate, "jobs/s")
