"""Procrastinate: enqueue COUNT jobs of TASK, drain them, and print the rate."""

import os
import sys

import django
import procrastinate
import uvloop
from django.db import connection

URL = os.environ["FLOWQ_BENCH_DATABASE_URL"]


def main(name, count, concurrency):
    django.setup()
    from benchmarks.harness import execute_sql
    from benchmarks.tasks import read_and_write

    app = procrastinate.App(connector=procrastinate.PsycopgConnector(conninfo=URL, max_size=concurrency + 2))

    async def noop(key):
        pass

    task = app.task(name=name)(noop if name == "noop" else read_and_write)

    async def fill():
        async with app.open_async():
            if not is_installed:
                await app.schema_manager.apply_schema_async()
            await task.batch_defer_async(*({"key": n + 1} for n in range(count)))

    async def drain():
        async with app.open_async():
            await app.run_worker_async(wait=False, concurrency=concurrency, listen_notify=False)

    if is_installed := "procrastinate_jobs" in connection.introspection.table_names():
        execute_sql("TRUNCATE procrastinate_jobs CASCADE")
    uvloop.run(fill())
    execute_sql("ANALYZE procrastinate_jobs")
    uvloop.run(drain())
    ((duration, done_count),) = execute_sql(
        "SELECT max(at) - min(at), count(*) FILTER (WHERE type = 'succeeded') "
        "FROM procrastinate_events WHERE type <> 'deferred'"
    )
    print("rate", done_count / duration.total_seconds())


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
