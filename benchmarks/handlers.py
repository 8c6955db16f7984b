"""Handlers that do some work."""

import random
from functools import partial

from django.db import transaction

import django_flowq
from benchmarks import peers
from benchmarks.harness import measure_seconds, scenario
from benchmarks.models import Account
from benchmarks.tasks import atomic_deposit, deposit, read_and_write, sleep_for
from django_flowq import Attempt
from django_flowq.worker.options import Options


def create_accounts(count):
    Account.objects.all().delete()
    return Account.objects.bulk_create(Account(id=n + 1) for n in range(count))


@scenario
def orm_handlers(bench):
    count = bench.scale_count(4_000)
    create_accounts(count)

    def measure_bare_loop(handler):
        return count / measure_seconds(lambda: [handler(n + 1) for n in range(count)])

    def measure_worker(task, *flags):
        return bench.drain_rate(lambda: task.enqueue_many({"key": n + 1} for n in range(count)), *flags)

    plain, bare_plain, atomic, bare_atomic, atomic_three_threads, *peer_rates = bench.measure_medians(
        partial(measure_worker, deposit),
        partial(measure_bare_loop, read_and_write),
        partial(measure_worker, atomic_deposit),
        partial(measure_bare_loop, transaction.atomic(read_and_write)),
        partial(measure_worker, atomic_deposit, "--concurrency", 3),
        partial(peers.measure_procrastinate, bench, "deposit", count // 4),
        partial(peers.measure_tasks_db, bench, "deposit", count // 4),
        repeats=2,
    )
    best_peer = max(
        zip(("Procrastinate", "django-tasks-db"), peer_rates, strict=True), key=lambda peer: peer[1]
    )
    report = partial(bench.report, unit="jobs/s")
    report("One read and one write", plain, baseline=("a bare loop", bare_plain), at_least=0.8)
    report("One read and one write", plain, baseline=best_peer, at_least=2)
    report("The same, atomic", atomic, baseline=("a bare loop", bare_atomic), at_least=0.8)
    report("The same, atomic", atomic, baseline=best_peer, at_least=2)
    report("The same, atomic, on three threads", atomic_three_threads, baseline=best_peer)


@scenario
def busy_slots(bench):
    def measure_utilisation(durations):
        """Return the slots' utilisation from the first start to the last, while jobs were still waiting."""
        bench.reset()
        django_flowq.enqueue_many(sleep_for.prepare(duration) for duration in durations)
        bench.drain()
        runs = list(Attempt.objects.values_list("started_at", "finished_at"))
        first, last = min(runs)[0], max(runs)[0]
        busy = sum((min(ended_at, last) - started_at).total_seconds() for started_at, ended_at in runs)
        return 100 * busy / (last - first).total_seconds() / Options().concurrency

    mixed = [5.0] * bench.scale_count(20) + [0.001] * bench.scale_count(1_000)
    random.Random(1).shuffle(mixed)
    bench.report(
        "Slots busy, 50 ms jobs",
        bench.measure_median(partial(measure_utilisation, [0.05] * bench.scale_count(600))),
        "%",
        at_least=95,
    )
    bench.report(
        "Slots busy, 1 ms and 5 s jobs",
        bench.measure_median(partial(measure_utilisation, mixed)),
        "%",
        at_least=95,
    )
