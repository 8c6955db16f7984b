from datetime import timedelta

import pytest

from django_flowq import maintenance
from django_flowq.db import clock
from django_flowq.db.queries.claim import ClaimScope
from django_flowq.db.records import LeaseOwner, expand_batches
from django_flowq.jobs import claim, execute, finalize, leases
from django_flowq.jobs.context import Runtime
from django_flowq.models.job import ExecutorType
from django_flowq.tasks import registry


class ManualWorker:
    """A worker that the test drives one step at a time."""

    def __init__(self):
        self.owner = LeaseOwner(leases.generate_owner_id(), "manual")
        leases.open_lease(self.owner, queues=[], concurrency=1, async_concurrency=1)

    def claim(self, limit=100, runner=ExecutorType.THREAD, **scope):
        self.run_maintenance()
        partitions = sorted(claim.get_active_partitions([runner]))
        return [
            run
            for partition in partitions
            for run in claim.claim_jobs(partition, ClaimScope(self.owner, **scope), limit)
        ]

    def run(self, runs):
        for run in runs:
            execute.execute_job(run, Runtime(self.owner, lambda run: None))
        finalize.finalize_jobs(self.owner, [run for run in expand_batches(runs) if not run.is_recorded])

    def release(self, runs):
        claim.release_claims(self.owner, runs)

    def crash(self):
        assert leases.release_lease(self.owner)

    def run_maintenance(self):
        while True:
            now, due, _ = maintenance.get_due_tasks(maintenance.JOB_TASKS)
            if not sum(maintenance_task.run(now) for maintenance_task in due):
                return


@pytest.fixture
def create_worker(db):
    return ManualWorker


@pytest.fixture
def worker(create_worker):
    return create_worker()


@pytest.fixture
def advance_clock():
    """Return a function that advances flowq's clock by a number of seconds."""
    with clock.restore_offset():
        yield lambda seconds: clock.advance_to(clock.now() + timedelta(seconds=seconds))


@pytest.fixture(autouse=True)
def _unregister_local_tasks():
    yield
    for name in [name for name in registry.tasks if name.startswith("tests.limits.test_")]:
        del registry.tasks[name]
