from unittest import mock

from django_flowq import Flow, Ref
from django_flowq.db import sizes
from django_flowq.db.partitions import Partition
from django_flowq.db.queries.claim import ClaimScope
from django_flowq.db.records import LeaseOwner
from django_flowq.jobs import execute, finalize, leases
from django_flowq.jobs.claim import claim_jobs
from django_flowq.jobs.context import Runtime
from django_flowq.models import WorkerProcess
from django_flowq.models.job import ExecutorType
from django_flowq.testing import drain
from tests.workflows.tasks import echo, record

OWNER = LeaseOwner(1, "manual")
DEFAULT_MAX_BYTES = sizes.MAX_BYTES


def run(flow, **options):
    workflow = flow.start(**options)
    drain()
    return workflow.wait(0)


def set_buffer_size(monkeypatch, size):
    monkeypatch.setattr(sizes, "MAX_BYTES", size)
    monkeypatch.setattr("django_flowq.workflows.unit_of_work._ALWAYS_PREFETCHED_BYTES", 0)


def get_statuses(workflow):
    return dict(workflow.steps.values_list("name", "status"))


def claim(limit=1000):
    """Claim jobs, which stay running until they are passed to `finish`."""
    if not WorkerProcess.objects.filter(id=OWNER.id).exists():
        leases.open_lease(OWNER, queues=(), concurrency=1, async_concurrency=1)
    # `set_buffer_size` must not shrink the batch.
    with mock.patch.object(sizes, "MAX_BYTES", DEFAULT_MAX_BYTES):
        return claim_jobs(Partition(ExecutorType.THREAD.value, "default", False), ClaimScope(OWNER), limit)


def finish(runs, on_record=lambda: None):
    for run in runs:
        execute.execute_job(run, Runtime(OWNER, lambda run: None))
    on_record()
    assert not finalize.finalize_jobs(OWNER, runs)


def finish_due_jobs(**options):
    """Run every due job, and finalize them in one batch as a busy worker does."""
    finish(claim(), **options)


def build_diamond(on_failure="halt", **options):
    flow = Flow("diamond", **options).step("a", record.prepare("a", 1))
    flow.step("b", record.prepare("b", 2), after="a", on_failure=on_failure)
    flow.step("c", record.prepare("c", 3), after="a")
    return flow.step("d", record.prepare("d", 4), after=["b", "c"])


def build_waiting_flow(**options):
    flow = Flow("waits").step("a", echo).wait_for("go", after="a", **options)
    return flow.step("b", echo.prepare(Ref("go.by")), after="go")
