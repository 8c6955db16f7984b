"""Shared by the scenarios: an empty database, real workers, medians and the report."""

import json
import os
import statistics
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from django.apps import apps
from django.db import connection
from django.db.models import Max

from django_flowq.db import clock
from django_flowq.db.queries import claim
from django_flowq.events import wakeups
from django_flowq.limits import admission
from django_flowq.models import Job, Pause
from django_flowq.models.job import ExecutorType, Stage
from tests.support.processes import Program

SCENARIOS = {}


def scenario(function):
    """Register `function(bench)` under its name."""
    SCENARIOS[function.__name__] = function
    return function


def measure_seconds(action):
    started_at = time.perf_counter()
    action()
    return time.perf_counter() - started_at


def execute_sql(statement, params=None):
    with connection.cursor() as cursor:
        cursor.execute(statement, params)
        return cursor.fetchall() if cursor.description else None


def wait_until(condition, timeout=300, interval=0.2):
    """Poll rarely, because polling takes CPU time from the processes under measurement."""
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"Still false after {timeout} s: {condition}")
        time.sleep(interval)


class Bench:
    def __init__(self, scale, runs):
        self.scale, self.runs = scale, runs
        self.url = os.environ["FLOWQ_BENCH_DATABASE_URL"]
        self.rows = []

    def scale_count(self, count):
        return max(1, round(count * self.scale))

    def measure_median(self, measure):
        return self.measure_medians(measure)[0]

    def measure_medians(self, *measures, repeats=1):
        """Alternate `measures`, `repeats` times in each run, so that machine noise affects them equally."""
        rounds = [[measure() for measure in measures] for _ in range(self.runs * repeats)]
        return [statistics.median(samples) for samples in zip(*rounds, strict=True)]

    def report(self, label, value, unit, *, baseline=None, at_least=None, at_most=None):
        """Print a result. With `baseline`, a (name, value) pair, the target applies to the ratio."""
        compared = value / baseline[1] if baseline else value
        line = f"{label}: {_format_number(value)} {unit}"
        if baseline:
            line += f"; {baseline[0]}: {_format_number(baseline[1])}; ratio {compared:.2f}"
        met = None
        if at_least is not None or at_most is not None:
            met = compared >= at_least if at_most is None else compared <= at_most
            line += (
                f" (target {'>=' if at_most is None else '<='} {at_least if at_most is None else at_most}: "
            )
            line += "met)" if met else "MISSED)"
        print(f"  {line}", flush=True)
        self.rows.append({"label": label, "value": value, "unit": unit, "baseline": baseline, "met": met})

    def reset(self):
        """Empty all of flowq's tables."""
        tables = [model._meta.db_table for model in apps.get_app_config("django_flowq").get_models()]
        if connection.vendor == "postgresql":
            execute_sql(f"TRUNCATE {', '.join(tables)} CASCADE")
        else:
            for table in tables:
                execute_sql(f"DELETE FROM {table}")

    @contextmanager
    def run_program(self, *args, ready=None, url=None, **settings):
        """Run `python ARGS` until the block ends. `settings` override benchmarks.settings in it."""
        env = os.environ | {
            "FLOWQ_BENCH_SETTINGS": json.dumps(settings),
            "FLOWQ_BENCH_DATABASE_URL": url or self.url,
        }
        with tempfile.TemporaryDirectory() as directory:
            program = Program(
                args, Path(directory, "log"), env | {"PYTHONUNBUFFERED": "1", "PYTHONDONTWRITEBYTECODE": ""}
            )
            try:
                yield program.wait_for_output(ready) if ready else program
            except BaseException:
                print(program.output[-4000:])
                raise
            finally:
                program.kill()

    def worker(self, *flags, **settings):
        """Run `manage.py runworker` until the block ends, and yield it once it is ready."""
        return self.run_program(
            "-m", "django", "runworker", "--skip-checks", *flags, ready="worker ready", **settings
        )

    def drain(self, *flags, queues=("default",), is_done=None, **settings):
        """Run what is enqueued, and return the seconds from their release to the last job's end.

        The queues are paused until every process is up. `is_done` replaces the test for an empty queue.
        """
        Pause.objects.bulk_create(Pause(queue_name=name, created_at=clock.now()) for name in queues)
        with self.worker(*flags, **settings):
            executor_types = [ExecutorType.THREAD, ExecutorType.ASYNC]
            partitions = claim.get_ready_partitions(executor_types) | admission.get_limited_partitions(
                executor_types
            )
            started_at = clock.now()
            Pause.objects.filter(queue_name__in=queues, tenant=None).delete()
            wakeups.notify_now(partitions)
            wait_until(is_done or (lambda: _is_idle(queues) and _is_idle(queues)))
        return (Job.objects.aggregate(last=Max("finished_at"))["last"] - started_at).total_seconds()

    def drain_rate(self, enqueue, *flags, **options):
        """Return jobs per second for the jobs whose ids `enqueue()` returns, from empty tables."""
        self.reset()
        count = len(enqueue())
        return count / self.drain(*flags, **options)


def _is_idle(queues):
    if Job.objects.filter(status="running").exists():
        return False
    if any(
        partition.queue_name in queues
        for partition in claim.get_ready_partitions([ExecutorType.THREAD, ExecutorType.ASYNC])
    ):
        return False
    return not Job.objects.filter(stage=Stage.LIMITED, queue_name__in=queues).exists()


def _format_number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
