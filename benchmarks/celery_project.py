"""One Celery project, whose broker and result backend are both $CELERY_URL. Run it to print one measurement.

python -m benchmarks.celery_project MEASUREMENT COUNT
"""

import os
import statistics
import sys
import time

import django
from celery import Celery, chord

app = Celery("benchmarks", broker=os.environ["CELERY_URL"], backend=os.environ["CELERY_URL"])


@app.task(name="add")
def add(x, y):
    return x + y


@app.task(name="total")
def total(numbers):
    return sum(numbers)


@app.task(name="get_time")
def get_time():
    return time.time()


def measure_delay(count):
    """Publish the backlog of the drain, while no worker runs."""
    get_time.apply_async(task_id="first")
    started_at = time.perf_counter()
    for number in range(count):
        add.delay(number, 1)
    elapsed = time.perf_counter() - started_at
    get_time.apply_async(task_id="last")
    return 1000 * elapsed / count


def measure_drain(count):
    last, first = (app.AsyncResult(task_id).get(interval=1) for task_id in ("last", "first"))
    return count / (last - first)


def measure_chord(count):
    durations = []
    for _ in range(3):
        started_at = time.perf_counter()
        assert chord([add.s(1, 1) for _ in range(count)], total.s()).delay().get() == 2 * count
        durations.append(time.perf_counter() - started_at)
    return statistics.median(durations)


def measure_round_trip(count):
    durations = []
    for number in range(count):
        # Isolated calls, as in requests. Back to back, flowq coalesces its wake-ups.
        time.sleep(0.015)
        started_at = time.perf_counter()
        assert add.delay(number, 1).get() == number + 1
        durations.append(time.perf_counter() - started_at)
    return 1000 * statistics.median(durations)


if __name__ == "__main__":
    django.setup()
    print("rate", globals()[f"measure_{sys.argv[1]}"](int(sys.argv[2])))
