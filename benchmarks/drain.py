"""Draining jobs that do nothing, which leaves only the queue's own cost."""

import tempfile
from functools import partial

from benchmarks import peers
from benchmarks.harness import scenario
from benchmarks.peers import pgq
from benchmarks.tasks import async_noop, ephemeral_noop, noop


def build_enqueuer(task, count):
    """Return a function that enqueues `count` jobs of `task`."""
    return lambda: task.enqueue_many({"n": n} for n in range(count))


@scenario
def drain_beside_pgqueuer(bench):
    count = bench.scale_count(100_000)
    for processes in (1, 2):
        batch_size = pgq.find_best_batch_size(bench, count // 2, processes)
        peer_rate, *flowq_rates = bench.measure_medians(
            partial(pgq.drain_rate, bench, count, processes, batch_size),
            *(
                partial(bench.drain_rate, build_enqueuer(task, count), "--processes", processes)
                for task in (noop, async_noop)
            ),
        )
        for kind, rate in zip(("sync", "async"), flowq_rates, strict=True):
            bench.report(
                f"Drain, {kind}, {processes} process(es)",
                rate,
                "jobs/s",
                baseline=("PgQueuer", peer_rate),
                at_least=2,
            )


@scenario
def drain_beside_other_queues(bench):
    peer_count = bench.scale_count(1_500)
    flowq_rate, *peer_rates = bench.measure_medians(
        partial(bench.drain_rate, build_enqueuer(noop, bench.scale_count(100_000))),
        partial(peers.measure_procrastinate, bench, "noop", peer_count),
        partial(peers.measure_tasks_db, bench, "noop", peer_count),
        partial(peers.measure_celery, bench, 2 * peer_count),
    )
    for name, rate, target in zip(
        ("Procrastinate", "django-tasks-db", "Celery on Redis"), peer_rates, (40, 40, None), strict=True
    ):
        bench.report("Drain, no flags", flowq_rate, "jobs/s", baseline=(name, rate), at_least=target)


@scenario
def drain_with_tenant_and_without_retention(bench):
    count = bench.scale_count(100_000)
    plain_rate, tenant_rate, ephemeral_rate = bench.measure_medians(
        partial(bench.drain_rate, build_enqueuer(noop, count)),
        partial(bench.drain_rate, build_enqueuer(noop.using(tenant="acme"), count)),
        # The last job is stored, because its row records when the drain ended.
        partial(bench.drain_rate, lambda: [*build_enqueuer(ephemeral_noop, count)(), noop.enqueue()]),
    )
    bench.report("Drain, one tenant", tenant_rate, "jobs/s", baseline=("plain", plain_rate))
    bench.report("Drain, retention=0", ephemeral_rate, "jobs/s", baseline=("plain", plain_rate), at_least=1)


@scenario
def drain_on_sqlite(bench):
    def measure_on_new_file(measure):
        with tempfile.TemporaryDirectory() as directory:
            return measure(url=f"sqlite:///{directory}/bench.sqlite3")

    flowq_rate, peer_rate = bench.measure_medians(
        partial(
            measure_on_new_file,
            partial(peers.read_program_rate, bench, "benchmarks.sqlite_drain", bench.scale_count(50_000)),
        ),
        partial(
            measure_on_new_file, partial(peers.measure_tasks_db, bench, "noop", bench.scale_count(1_000))
        ),
    )
    bench.report(
        "Drain on SQLite", flowq_rate, "jobs/s", baseline=("django-tasks-db", peer_rate), at_least=10
    )
