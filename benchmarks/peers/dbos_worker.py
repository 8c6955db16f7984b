"""DBOS: run COUNT workflows of STEPS steps on THREADS threads, and print the steps a second."""

import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psycopg
from dbos import DBOS

URL = os.environ["FLOWQ_BENCH_DATABASE_URL"]


@DBOS.step()
def increment(item):
    return item + 1


@DBOS.workflow()
def chain(number, step_count=5):
    for _ in range(step_count):
        number = increment(number)
    return number


def main(count, threads, step_count=5):
    with psycopg.connect(URL, autocommit=True) as connection:
        connection.execute("DROP SCHEMA IF EXISTS dbos CASCADE")
    DBOS(config={"name": "bench", "system_database_url": URL, "log_level": "ERROR"})
    DBOS.launch()
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(chain, range(threads)))
        started_at = time.perf_counter()
        # Called directly, its fastest way: no queue stands between the caller and the first step.
        results = list(pool.map(chain, range(count), [step_count] * count))
        elapsed = time.perf_counter() - started_at
    assert results == list(range(step_count, count + step_count))
    print("rate", step_count * count / elapsed)
    DBOS.destroy()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
