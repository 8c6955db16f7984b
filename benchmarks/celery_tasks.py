"""The same unedited Celery tasks on flowq and on Redis, with two worker processes and stored results."""

import os
import statistics
from contextlib import contextmanager
from functools import partial
from unittest import mock

from benchmarks import peers
from benchmarks.harness import scenario
from tests.support.redis_server import run_redis

PROJECT = "benchmarks.celery_project"
PROCESS_COUNT = 2


@contextmanager
def use_flowq(bench):
    bench.reset()
    with mock.patch.dict(os.environ, CELERY_URL="flowq://"):
        yield partial(bench.worker, "--processes", PROCESS_COUNT)


@contextmanager
def use_redis(bench):
    command = ["-m", "celery", "--app", PROJECT, "worker", "--concurrency", PROCESS_COUNT, "--without-mingle"]
    with run_redis() as port, mock.patch.dict(os.environ, CELERY_URL=f"redis://127.0.0.1:{port}"):
        yield partial(bench.run_program, *command, ready="[queues]")


def measure_all(bench, use_broker):
    measure, backlog = partial(peers.read_program_rate, bench, PROJECT), bench.scale_count(10_000)
    with use_broker(bench) as run_worker:
        delay = measure("delay", backlog)
        with run_worker():
            return delay, measure("drain", backlog), measure("chord", 1_000), measure("round_trip", 100)


@scenario
def celery_tasks_beside_redis(bench):
    samples = [(measure_all(bench, use_flowq), measure_all(bench, use_redis)) for _ in range(bench.runs)]
    rows = [
        ("delay()", "ms", {}),
        ("Drain", "tasks/s", {"at_least": 3}),
        ("Chord of 1,000", "s", {"at_most": 0.5}),
        ("delay().get()", "ms", {"at_most": 1}),
    ]
    for index, (label, unit, target) in enumerate(rows):
        ours, theirs = (statistics.median(sample[side][index] for sample in samples) for side in (0, 1))
        bench.report(label, ours, unit, baseline=("Celery on Redis", theirs), **target)
