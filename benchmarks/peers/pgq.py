"""PgQueuer on asyncpg and uvloop. Run as a program, this is one of its worker processes."""

import asyncio
import signal
import sys
import time
from contextlib import ExitStack, contextmanager
from urllib.parse import urlsplit

import asyncpg
import uvloop
from pgqueuer import Queries, QueueManager

BATCH_SIZES = (250, 500, 1000)
# Untimed enqueues on either side, because the first ones into an empty table replan and allocate pages.
WARM_UP_COUNT = 20
_BULK_SIZE = 10_000
# It is dropped on each run, so its name must not collide with another database's.
_OWN_DATABASE = "flowq_bench_pgqueuer"


def run_with_connection(url, action, truncate=False):
    """Return the result of `await action(queries, connection)`."""

    async def run():
        connection = await asyncpg.connect(url)
        queries = Queries.from_asyncpg_connection(connection)
        if not await queries.schema_is_installed():
            await queries.install()
        if truncate:
            await connection.execute("TRUNCATE pgqueuer, pgqueuer_log, pgqueuer_statistics")
        try:
            return await action(queries, connection)
        finally:
            await connection.close()

    return uvloop.run(run())


def measure_bulk_rate(url, count):
    async def enqueue(queries, _):
        started_at = time.perf_counter()
        for start in range(0, count, _BULK_SIZE):
            numbers = range(start, min(count, start + _BULK_SIZE))
            await queries.enqueue(
                ["noop"] * len(numbers), [b'{"n":%d}' % n for n in numbers], [0] * len(numbers)
            )
        return count / (time.perf_counter() - started_at)

    return run_with_connection(url, enqueue, truncate=True)


def measure_single_rate(url, count):
    async def enqueue(queries, _):
        for _ in range(WARM_UP_COUNT):
            await queries.enqueue("noop", b"{}")
        started_at = time.perf_counter()
        for n in range(count):
            await queries.enqueue("noop", b'{"n":%d}' % n)
        return count / (time.perf_counter() - started_at)

    return run_with_connection(url, enqueue, truncate=True)


def drain_rate(bench, count, processes=1, batch_size=500):
    measure_bulk_rate(bench.url, count)

    async def wait(_, connection):
        # Its claim is several times slower without fresh statistics.
        await connection.execute("ANALYZE pgqueuer")
        started_at = await connection.fetchval("SELECT now()")
        for worker in workers:
            worker.send_signal(signal.SIGUSR1)
        while await connection.fetchval("SELECT id FROM pgqueuer ORDER BY id DESC LIMIT 1"):
            await asyncio.sleep(0.2)
        return (
            count
            / (
                await connection.fetchval("SELECT max(created) FROM pgqueuer_log") - started_at
            ).total_seconds()
        )

    with ExitStack() as stack:
        workers = [stack.enter_context(_run_worker(bench, batch_size)) for _ in range(processes)]
        return run_with_connection(bench.url, wait)


def find_best_batch_size(bench, count, processes):
    return max(BATCH_SIZES, key=lambda size: drain_rate(bench, count, processes, size))


@contextmanager
def open_pickup_timer(bench, interval):
    """Yield `measure(count)`, which returns the seconds from each enqueue to its handler's start.

    It has a database of its own, because a NOTIFY wakes every listener in one, whatever their channel.
    """

    # Not at the top, because the worker processes have no Django.
    from benchmarks.harness import execute_sql, wait_until

    async def measure(count):
        line_count = len(worker.output.splitlines())
        for _ in range(count):
            await queries.enqueue("clock_in", repr(time.monotonic()).encode())
            await asyncio.sleep(interval)
        wait_until(lambda: len(worker.output.splitlines()) == line_count + count)
        return [float(line) for line in worker.output.splitlines()[line_count:]]

    execute_sql(f"DROP DATABASE IF EXISTS {_OWN_DATABASE}")
    execute_sql(f"CREATE DATABASE {_OWN_DATABASE}")
    url = urlsplit(bench.url)._replace(path=f"/{_OWN_DATABASE}").geturl()
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        connection = runner.run(asyncpg.connect(url))
        queries = Queries.from_asyncpg_connection(connection)
        runner.run(queries.install())
        with _run_worker(bench, 10, url) as worker:
            worker.send_signal(signal.SIGUSR1)
            yield lambda count: runner.run(measure(count))
        runner.run(connection.close())


def _run_worker(bench, batch_size, url=None):
    return bench.run_program("-m", __name__, url or bench.url, batch_size, ready="ready")


async def _serve_jobs(url, batch_size):
    manager = QueueManager(Queries.from_asyncpg_connection(await asyncpg.connect(url)))

    @manager.entrypoint("noop")
    async def noop(job):
        pass

    @manager.entrypoint("clock_in")
    async def clock_in(job):
        print(time.monotonic() - float(job.payload))

    released = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, released.set)
    print("ready")
    await released.wait()
    await manager.run(batch_size=batch_size)


if __name__ == "__main__":
    uvloop.run(_serve_jobs(sys.argv[1], int(sys.argv[2])))
