"""Faults that must not delay unrelated jobs, and the probe jobs that measure whether they do."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from django.db import connection, transaction

from django_flowq import Flow, Job, Workflow
from stress import event_log, plan, results, tasks
from tests.support.waiting import wait_until

_MIN_DURATION_SECONDS = plan.LEASE + 1
_PROBE_INTERVAL_SECONDS = 0.5
# Enough to use every handler thread, each of which then needs a connection.
_PROBES_PER_ORDER = 30
_WORKFLOW_COUNT = 4
_LARGE_PAYLOAD_COUNT = 12
_MAX_PAYLOAD_BYTES = 4_000_000
# A worker's own threads use 6, and its handlers up to 9.
_CONNECTIONS_PER_WORKER = 9


class LivenessFaults:
    def __init__(self, workers, producers, random_generator, timeout):
        self._workers, self._producers = workers, producers
        self._random_generator, self._timeout = random_generator, timeout

    def inject_fault(self, name, barrier_path):
        """Keep the fault `name` in effect while probe jobs run. `barrier_path` must not exist."""
        with getattr(self, f"_{name}")(barrier_path), ThreadPoolExecutor(1) as thread:
            thread.submit(self._run_probes, name).result()

    @contextmanager
    def _hold_transaction(self, barrier_path):
        """A transaction locks workflows, running jobs and delayed jobs. Then those end or become due."""

        def build_order(number):
            def prepare_job(kind, index, **options):
                return tasks.wait_for_file.using(**options).prepare(
                    plan.build_key(number, kind, index), str(barrier_path)
                )

            return {
                "approval": [
                    Flow(plan.build_key(number, "approval", index))
                    .step("work", prepare_job("approval", index))
                    .wait_for("approved")
                    for index in range(_WORKFLOW_COUNT)
                ],
                "locked": [prepare_job("locked", index, run_after=2 * (index % 2)) for index in range(4)],
            }

        number = self._place_order(build_order)
        keys = [plan.build_key(number, "approval", index) for index in range(_WORKFLOW_COUNT)]
        jobs = Job.objects.filter(queue_name="locked", finished_at=None)
        wait_until(lambda: jobs.filter(status="running").count() >= _WORKFLOW_COUNT + 2, self._timeout)
        with transaction.atomic():
            for workflow in Workflow.objects.filter(name__in=keys).order_by("id"):
                workflow.send("approved")
            with transaction.atomic():
                plain_jobs = jobs.filter(step=None)
                list(plain_jobs.select_for_update())
                plain_jobs.filter(status="running")[:1].cancel()
                barrier_path.touch()
                yield
                # The cancellation holds its locks for the whole fault, and never takes effect.
                transaction.set_rollback(True)

    @contextmanager
    def _limit_connections(self, _):
        limit = _CONNECTIONS_PER_WORKER * len(self._workers.serving)
        self._place_order(lambda _: {})
        with connection.cursor() as cursor:
            cursor.execute(f"ALTER ROLE {plan.WORKER_ROLE} CONNECTION LIMIT {limit:d}")
            # The limit applies only to new connections.
            cursor.execute(
                "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = %s",
                [plan.WORKER_ROLE],
            )
            try:
                yield
            finally:
                cursor.execute(f"ALTER ROLE {plan.WORKER_ROLE} CONNECTION LIMIT -1")

    @contextmanager
    def _send_large_payloads(self, _):
        sizes = [self._random_generator.randint(1, _MAX_PAYLOAD_BYTES) for _ in range(_LARGE_PAYLOAD_COUNT)]
        self._place_order(
            lambda number: {
                "sized": [
                    tasks.prepare_echo(plan.build_key(number, "sized", index), size)
                    for index, size in enumerate(sizes)
                ]
            }
        )
        yield

    def _place_order(self, build_order):
        """Return the order's number. Retry on a new connection if an earlier fault closed this one."""
        return wait_until(lambda: self._producers.place_order(build_order), self._timeout)

    def _run_probes(self, fault_name):
        """Log how long each order of probes took until all its completions were visible."""
        started_at, next_order_at = time.monotonic(), 0.0
        enqueued_at = {}
        try:
            while (is_ordering := time.monotonic() - started_at < _MIN_DURATION_SECONDS) or enqueued_at:
                if is_ordering and time.monotonic() >= next_order_at:
                    enqueued_at[self._place_order(_build_probe_order)] = time.monotonic()
                    next_order_at = time.monotonic() + _PROBE_INTERVAL_SECONDS
                time.sleep(0.1)
                unfinished = results.find_unfinished_orders("probe")
                for number, timestamp in list(enqueued_at.items()):
                    latency = time.monotonic() - timestamp
                    if number not in unfinished or latency > plan.MAX_PROBE_LATENCY:
                        event_log.write_event("probe", fault_name, latency)
                        del enqueued_at[number]
        finally:
            connection.close()


def _build_probe_order(number):
    """Every second probe has a delay, so it also depends on promotion."""
    return {
        "probe": [
            tasks.probe.using(run_after=0.1 * (index % 2)).prepare(plan.build_key(number, "probe", index))
            for index in range(_PROBES_PER_ORDER)
        ]
    }
