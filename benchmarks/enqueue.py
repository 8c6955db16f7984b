"""Enqueue rates, and the latency from enqueue to start."""

import asyncio
import signal
import statistics
import time
import tracemalloc
from contextlib import ExitStack
from functools import partial

from benchmarks.drain import build_enqueuer
from benchmarks.harness import measure_seconds, scenario, wait_until
from benchmarks.peers import pgq
from benchmarks.tasks import clock_in, noop


def measure_rate(bench, count, action, warm_up_count=pgq.WARM_UP_COUNT):
    bench.reset()
    for _ in range(warm_up_count):
        noop.enqueue()
    return count / measure_seconds(action)


@scenario
def enqueue_beside_pgqueuer(bench):
    bulk_count, single_count = bench.scale_count(100_000), bench.scale_count(1_000)

    def enqueue_singly():
        for n in range(single_count):
            noop.enqueue(n)

    async def aenqueue_singly():
        for n in range(single_count):
            await noop.aenqueue(n)

    bulk, peer_bulk = bench.measure_medians(
        partial(measure_rate, bench, bulk_count, build_enqueuer(noop, bulk_count), warm_up_count=0),
        partial(pgq.measure_bulk_rate, bench.url, bulk_count),
    )
    single, peer_single, from_async = bench.measure_medians(
        partial(measure_rate, bench, single_count, enqueue_singly),
        partial(pgq.measure_single_rate, bench.url, single_count),
        partial(measure_rate, bench, single_count, lambda: asyncio.run(aenqueue_singly())),
        repeats=10,
    )
    bench.report("enqueue_many", bulk, "jobs/s", baseline=("PgQueuer", peer_bulk), at_least=2)
    bench.report("enqueue", single, "jobs/s", baseline=("PgQueuer", peer_single), at_least=1.2)
    bench.report("aenqueue", from_async, "jobs/s", baseline=("PgQueuer", peer_single))


@scenario
def sixteen_producers(bench):
    def measure_total_rate(signal_number):
        word_count = len(producers[0].output.split())
        for producer in producers:
            producer.send_signal(signal_number)
        time.sleep(2)
        wait_until(lambda: all(len(producer.output.split()) > word_count for producer in producers))
        return sum(float(producer.output.split()[-1]) for producer in producers)

    with ExitStack() as stack:
        # It listens, as workers do, but leaves both cores to the producers.
        stack.enter_context(bench.worker("--queues", "another"))
        producers = [
            stack.enter_context(bench.run_program("-m", "benchmarks.producer", 2)) for _ in range(16)
        ]
        for producer in producers:
            producer.wait_for_output("ready")
        with_wakeups, without_wakeups = bench.measure_medians(
            partial(measure_total_rate, signal.SIGUSR1),
            partial(measure_total_rate, signal.SIGUSR2),
            repeats=3,
        )
    bench.report(
        "16 producers", with_wakeups, "jobs/s", baseline=("without wake-ups", without_wakeups), at_least=0.9
    )


@scenario
def pickup(bench):
    interval, jobs, peer_delays = 0.02, [], []
    bench.reset()
    with bench.worker(), pgq.open_pickup_timer(bench, interval) as measure_peer_delays:
        time.sleep(0.5)
        # Alternate often, because an idle machine's wake-up latency drifts within seconds.
        for _ in range(bench.scale_count(20) * bench.runs):
            for _ in range(10):
                jobs.append(clock_in.enqueue(time.monotonic()))
                time.sleep(interval)
            peer_delays += measure_peer_delays(10)
        delays = [job.wait(30).result for job in jobs]
    median, peer_median = statistics.median(delays), statistics.median(peer_delays)
    bench.report(
        "Enqueue to start, median", median * 1e3, "ms", baseline=("PgQueuer", peer_median * 1e3), at_most=0.7
    )
    bench.report(
        "Enqueue to start, 99th percentile", statistics.quantiles(delays, n=100)[98] * 1e3, "ms", at_most=10
    )


@scenario
def enqueue_a_million(bench):
    tracemalloc.start()
    ids = build_enqueuer(noop, bench.scale_count(1_000_000))()
    retained, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    bench.report(
        f"enqueue_many of {len(ids):,}: peak memory beyond the returned ids", (peak - retained) / 2**20, "MB"
    )
