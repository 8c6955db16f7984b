"""A steady load with retention on. The workers' resource use and the tables' size must stop growing."""

import time
from contextlib import suppress

import psutil
from django.db import connection

from django_flowq import DeadLetter
from stress import plan, results, tasks
from stress.producers import JOBS_PER_ORDER, Producers
from stress.workers import WorkerGroup

_ORDERS_PER_SECOND = 2
_SAMPLE_COUNT = 90
# How far the last third's peak may exceed the middle third's, as (factor, absolute margin).
_TOLERANCES = {"memory MB": (1.05, 2), "connections": (1, 3), "file handles": (1, 6), "tables MB": (1.25, 1)}


def run_soak(options, directory):
    samples, order_count = [], 0
    with WorkerGroup(directory) as workers, Producers(options.seed) as producers:
        workers.scale_to(options.workers)
        tasks.tick.schedule("tick", every=plan.TICK_SECONDS)
        started_at, duration = time.monotonic(), options.minutes * 60
        while len(samples) < _SAMPLE_COUNT:
            elapsed = time.monotonic() - started_at
            if order_count < elapsed * _ORDERS_PER_SECOND and producers.backlog < _ORDERS_PER_SECOND:
                producers.request_orders(1)
                order_count += 1
            if elapsed >= duration * (len(samples) + 1) / _SAMPLE_COUNT:
                # As an operator would. Retention keeps a dead letter, and its job, until it is purged.
                DeadLetter.objects.all().purge()
                samples.append(_sample_resources(workers))
            time.sleep(0.05)
        problems = workers.find_problems()
        if (waiting_count := results.count_unfinished()) > 10 * _ORDERS_PER_SECOND * JOBS_PER_ORDER:
            problems.append(f"load: the workers fell behind, with {waiting_count:,} jobs waiting")
    print(f"{connection.display_name}, {options.minutes:g} minutes, {order_count * JOBS_PER_ORDER:,} jobs")
    for name in _TOLERANCES:
        peaks = get_peaks([sample[name] for sample in samples])
        print(f"{name}, the peak of each third: {', '.join(f'{peak:.1f}' for peak in peaks)}")
        if not is_stable(name, peaks):
            problems.append(f"{name}: still growing")
    return problems


def get_peaks(series):
    return [max(series[len(series) * third // 3 : len(series) * (third + 1) // 3]) for third in range(3)]


def is_stable(name, peaks):
    factor, margin = _TOLERANCES[name]
    return peaks[2] <= peaks[1] * factor + margin


def _sample_resources(workers):
    memory = handles = 0
    for worker in workers.serving:
        with suppress(psutil.Error):
            for process in (psutil.Process(worker.process.pid), *worker.get_worker_processes()):
                memory += process.memory_info().rss
                handles += process.num_fds()
    if connection.vendor == "postgresql":
        ((sessions, size),) = results.fetch_all(
            "SELECT (SELECT count(*) FROM pg_stat_activity WHERE backend_type = 'client backend'), "
            "sum(pg_total_relation_size(relid)) FROM pg_stat_user_tables WHERE starts_with(relname, 'flowq_')"
        )
    else:
        # Its connections are among the file handles.
        ((sessions, size),) = results.fetch_all("SELECT 0, sum(pgsize) FROM dbstat WHERE name LIKE '%flowq%'")
    return dict(zip(_TOLERANCES, (memory / 2**20, sessions, handles, int(size) / 2**20), strict=True))
