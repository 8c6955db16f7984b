"""Helpers for the tests of the worker."""

import time

from django.db import connection

from django_flowq import Job
from django_flowq.db import database
from django_flowq.db.partitions import Partition
from django_flowq.db.queries.claim import ClaimScope
from django_flowq.db.records import LeaseOwner
from django_flowq.jobs import leases
from django_flowq.models.job import ExecutorType
from django_flowq.worker.process.executor import Executor
from tests.support.waiting import wait_until

PARTITION = Partition(ExecutorType.THREAD, "default")


class IdleExecutor(Executor):
    """An executor that queues runs and never starts them."""

    def _start_slots(self, slots):
        pass

    def interrupt(self, run, kind):
        pass


def create_claim_scope():
    owner = LeaseOwner(leases.generate_owner_id(), "test")
    leases.open_lease(owner, concurrency=1, async_concurrency=1)
    return ClaimScope(owner)


def get_outcomes(job):
    return list(job.attempts.values_list("outcome", flat=True))


def wait_for_all_jobs(timeout=60):
    wait_until(lambda: not Job.objects.filter(finished_at=None).exists(), timeout, interval=0.05)


def assert_stays_true(seconds, condition):
    """Assert that `condition()` is true at every poll for `seconds`."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        assert condition()
        time.sleep(0.05)


def build_databases(**changes):
    """Return a DATABASES setting for the test's database, with `changes` applied to it."""
    return {"default": {**connection.settings_dict, **changes}}


def terminate_other_sessions():
    database.fetch_all(
        "SELECT pg_terminate_backend(pid, 10000) FROM pg_stat_activity "
        "WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()"
    )


def get_sleeping_queries():
    return database.fetch_all(
        "SELECT pid FROM pg_stat_activity WHERE datname = current_database() "
        "AND state = 'active' AND query ~ '^(/[*].*[*]/ )?SELECT pg_sleep'"
    )
