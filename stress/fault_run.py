"""The fault run: time the restarts, inject faults under load, wait for the backlog, and check."""

import math
import random
import time
from collections import Counter

from django.db import connection

from stress import checker, plan, results, tasks
from stress.faults import Faults
from stress.producers import CONNECTION_ERRORS, JOBS_PER_ORDER, Producers, reconnect
from stress.workers import WorkerGroup
from tests.support.waiting import wait_until

_MAX_RESTART_SECONDS = {"kill_process": 2, "kill_host": plan.LEASE + 5}
_MAX_BACKLOG = 30_000
_MAX_FAULT_INTERVAL_SECONDS = 1.0


def run_faults(options, directory, server):
    started_at, random_generator = time.monotonic(), random.Random(options.seed)
    with WorkerGroup(directory) as workers, Producers(options.seed) as producers:
        faults = Faults(directory, workers, producers, server, random_generator, options.timeout)
        problems = _time_restarts(options, workers, faults)
        workers.scale_to(options.workers)
        schedule = tasks.tick.schedule("tick", every=plan.TICK_SECONDS, catch_up="all")
        names = _choose_faults(options, random_generator)
        order_count = math.ceil(options.jobs / JOBS_PER_ORDER)
        for index, name in enumerate(names):
            _wait_for_backlog(_MAX_BACKLOG, producers, options.timeout)
            producers.request_orders(
                order_count * (index + 1) // len(names) - order_count * index // len(names)
            )
            time.sleep(random_generator.uniform(0, _MAX_FAULT_INTERVAL_SECONDS))
            faults.inject(name)
            if (index + 1) % 20 == 0:
                print(f"{index + 1} faults after {time.monotonic() - started_at:.0f} s", flush=True)
        producers.request_orders(0 if names else order_count)
        faults.wait_for_resumed_workers()
        wait_until(lambda: _try_query(schedule.pause), options.timeout)
        _wait_for_backlog(0, producers, options.timeout)
        problems += workers.find_problems()
    run_results = results.collect_results()
    print(f"{connection.display_name}, seed {options.seed}, {time.monotonic() - started_at:.0f} s")
    print(f"faults: {_format_counts(Counter(names))}")
    print(
        f"jobs: {len(run_results.jobs):,} ({_format_counts(Counter(job.status for job in run_results.jobs))})"
    )
    print(f"runs: {_format_counts(run_results.outcomes)}")
    print(f"workflows: {_format_counts(Counter(status for _, status in run_results.workflows))}")
    print(f"orders: {len(run_results.committed):,} committed, {len(run_results.rolled_back):,} rolled back")
    print(f"atomic effects: {len(run_results.effects):,}; occurrences: {len(run_results.ticks):,}")
    for name in sorted({name for name, _ in run_results.probes}):
        latencies = [latency for fault_name, latency in run_results.probes if fault_name == name]
        print(f"slowest of {len(latencies)} probe orders during {name}: {max(latencies):.1f} s")
    if server:
        refusal_count = (server.directory / "log").read_text(errors="replace").count("too many connections")
        print(f"connections refused at the limit: {refusal_count:,}")
    print(f"errors that workers logged and survived: {_format_counts(Counter(workers.get_logged_errors()))}")
    return problems + checker.find_violations(run_results)


def _time_restarts(options, workers, faults):
    """Return the bounds that restarts exceeded. kill_process uses one worker, so it times a replacement."""
    problems = []
    for name, worker_count in (("kill_process", 1), ("kill_host", 2)) if options.restarts else ():
        workers.scale_to(worker_count)
        durations = []
        for _ in range(options.restarts):
            target, injected_at = faults.inject(name)
            durations.append(
                wait_until(lambda target=target: target.starts[1:], options.timeout)[0][1] - injected_at
            )
        bound, times = _MAX_RESTART_SECONDS[name], ", ".join(f"{duration:.2f}" for duration in durations)
        print(f"restart after {name}: {times} s (bound {bound} s; the lease is {plan.LEASE} s)", flush=True)
        if max(durations) > bound:
            problems.append(f"restart: {max(durations):.2f} s after {name}, against a bound of {bound} s")
    return problems


def _choose_faults(options, random_generator):
    """Return one fault of each kind, so that a short run has them all, and the rest by weight."""
    kinds = {
        name: fault.weight
        for name, fault in plan.FAULTS.items()
        if options.only in (None, name) and (fault.supports_sqlite or options.database != "sqlite")
    }
    weighted_names = random_generator.choices(list(kinds), list(kinds.values()), k=options.faults)
    names = [*kinds, *weighted_names][: options.faults]
    random_generator.shuffle(names)
    return names


def _wait_for_backlog(max_job_count, producers, timeout):
    """Return early after `timeout` seconds without progress. The checker then reports the stuck jobs."""
    previous, changed_at = None, time.monotonic()
    while time.monotonic() - changed_at < timeout:
        current = (producers.backlog, _try_query(results.count_unfinished))
        if current[1] and current[0] * JOBS_PER_ORDER + current[1][0] <= max_job_count:
            return
        if current[1] and current != previous:
            previous, changed_at = current, time.monotonic()
        time.sleep(0.25)


def _try_query(action):
    """Return `[action()]`, or an empty list if the database is unavailable."""
    try:
        return [action()]
    except CONNECTION_ERRORS:
        reconnect()
        return []


def _format_counts(counts):
    return ", ".join(f"{count:,} {name}" for name, count in counts.most_common()) or "none"
