"""`erase_tenant`, `JobQuerySet.erase` and their commands, checked against a dump of the database."""

import os
import subprocess

import pytest
from django.apps import apps
from django.db import connection, transaction

from django_flowq import (
    DeadLetter,
    Flow,
    InvalidOption,
    InvalidState,
    Job,
    WaitTimeout,
    Workflow,
    erase_tenant,
    pause_queue,
    tenant_scope,
    testing,
)
from django_flowq.db.records import LeaseOwner
from django_flowq.erasure import tables
from django_flowq.events import counters
from django_flowq.jobs import leases
from django_flowq.models import ApiKey, LifetimeCounter, TenantWeight
from django_flowq.models.job import get_dependent_models
from tests.app.models import Receipt
from tests.support.postgres import find_binaries
from tests.tenants import tasks

pytestmark = pytest.mark.django_db

TENANT, SECRET = "acme-corp", "jane-doe-1984"

# Each is deleted by name in `erasure.tables`, with its workflow or its Celery task.
DELETED_BY_NAME = {
    *("Job", "Workflow", "Step", "DeferredOutcome"),
    *("CeleryResult", "CeleryChord", "CeleryChordPart", "CeleryRevocation"),
}
# None of these holds a tenant's name or a job's data: only queue names, digests, ids and numbers.
WITHOUT_JOB_DATA = {
    *("BreakerState", "RateWindow", "DepthChange", "MinuteCounter", "WorkerProcess", "ErasedTenant"),
    *("StoppedKey", "DigestSecret"),
}


def dump_database():
    if connection.vendor == "sqlite":
        return "\n".join(connection.connection.iterdump())
    settings = connection.settings_dict
    variables = {"PGHOST": "HOST", "PGPORT": "PORT", "PGUSER": "USER", "PGPASSWORD": "PASSWORD"}
    return subprocess.check_output(
        [find_binaries() / "pg_dump", "--data-only", "--table=flowq_*", settings["NAME"]],
        env=os.environ | {name: str(settings[key]) for name, key in variables.items() if settings[key]},
        text=True,
    )


def build_flow(value):
    child = Flow("child").step("inner", tasks.echo.prepare(value))
    return (
        Flow("flow", context={"value": value}, on_failed=tasks.report_failure)
        .step("first", tasks.echo.prepare(value), rollback=tasks.echo.prepare(value))
        .step("child", child, after="first")
        .step("last", tasks.echo.using(run_after=3600).prepare(value), after="child")
    )


def add_work(value):
    """Store `value` in every kind of row, and return the jobs from which the others can be reached."""
    jobs = [
        tasks.echo.using(idempotency_key=value, metadata={"value": value}).enqueue(value),
        tasks.echo.using(run_after=3600).enqueue(value),
        failed := tasks.fail_after_checkpoint.enqueue(value),
        parent := tasks.wait_for_children.enqueue(value),
    ]
    running, cancelled = build_flow(value).start(), build_flow(value).start()
    parent.send_message("topic", value)
    testing.drain()
    cancelled.cancel(value)
    failed.dead_letter.replay()
    testing.drain()
    return [*jobs, *(workflow.steps.get(name="first").job for workflow in (running, cancelled))]


def add_tenant(tenant, value):
    with tenant_scope(tenant):
        add_work(value)
        tasks.echo.schedule("hourly", every=3600, payload={"value": value})
    pause_queue("other", tenant=tenant)
    ApiKey.issue(value, tenant=tenant)
    TenantWeight.objects.create(tenant=tenant, weight=2)


def test_erasure_covers_every_model():
    """A new model must have a `tenant` column, be deleted with its job, or be listed above."""
    covered = {*tables.get_tenant_models(), *get_dependent_models()}
    models = {model for model in apps.get_app_config("django_flowq").get_models() if not model._meta.proxy}
    assert {model.__name__ for model in models - covered} - DELETED_BY_NAME - WITHOUT_JOB_DATA == set()


def test_erase_tenant_leaves_no_trace_in_dump_and_keeps_other_tenants(transactional_db):
    add_tenant("globex", "other-value")
    other_ids = set(Job.objects.values_list("id", flat=True))
    add_tenant(TENANT, SECRET)
    erased_ids = set(Job.objects.values_list("id", flat=True)) - other_ids
    before = dump_database()
    assert TENANT in before and SECRET in before

    assert erase_tenant(TENANT) == len(erased_ids)

    after = dump_database()
    traces = [TENANT, SECRET, *(job_id.hex for job_id in erased_ids), *map(str, erased_ids)]
    assert [trace for trace in traces if trace in after] == []
    assert [after.count(text) for text in ("globex", "other-value")] == [
        before.count(text) for text in ("globex", "other-value")
    ]
    assert set(Job.objects.values_list("id", flat=True)) == other_ids


def test_erase_jobs_removes_workflows_replays_callbacks_and_children(transactional_db):
    other, jobs = tasks.echo.enqueue(), add_work(SECRET)
    related_count = Job.objects.count() - 1
    assert Job.objects.filter(id__in=[job.id for job in jobs]).erase() == related_count
    assert SECRET not in dump_database()
    assert (list(Job.objects.all()), Workflow.objects.count(), DeadLetter.objects.count()) == ([other], 0, 0)


def test_erase_tenant_with_running_job_stops_it_before_deleting(embed_worker, barrier):
    with tenant_scope(TENANT):
        tasks.write_until_stopped.enqueue(SECRET, barrier)
        Flow("flow").step("first", tasks.write_until_stopped.prepare(SECRET, barrier)).start()
    worker = embed_worker(concurrency=2)
    barrier.wait_for_arrivals(2)
    assert erase_tenant(TENANT) >= 2
    # The worker writes its buffered counters as it stops.
    worker.request_stop()
    assert worker.join(30)
    dump = dump_database()
    assert TENANT not in dump and SECRET not in dump


def test_erase_with_live_lease_times_out_and_with_removed_lease_deletes(transactional_db):
    leases.open_lease(LeaseOwner(1, "test"), queues=(), concurrency=1, async_concurrency=1)
    tasks.echo.enqueue()
    Job.objects.update(status="running", stage=None, holder=1)
    with pytest.raises(InvalidState, match="outside the transaction"), transaction.atomic():
        Job.objects.erase()
    with pytest.raises(WaitTimeout, match="1 cancelled job"):
        Job.objects.erase(timeout=0)
    Job.objects.update(holder=2)
    assert Job.objects.erase() == 1


def test_flush_after_erasure_drops_buffered_counters_of_tenant(transactional_db, monkeypatch):
    monkeypatch.setattr(counters, "is_buffering", True)
    counters.increment("completed", [(TENANT, "default"), ("globex", "default")])
    erase_tenant(TENANT)
    counters.flush_counters()
    assert dict(LifetimeCounter.objects.values_list("tenant", "value")) == {" all": 2, "globex": 1}


@pytest.mark.parametrize("is_encrypted", [False, True])
def test_erase_tenant_with_step_in_running_workflow_of_another_raises(configure, is_encrypted):
    configure(ENCRYPTION_KEYS=["A" * 43 + "="], TASK_DEFAULTS={"encrypted": is_encrypted})
    flow = Flow("shared").step("first", tasks.echo.prepare())
    workflow = flow.step("second", tasks.echo.using(tenant=TENANT).prepare(SECRET), after="first").start()
    with pytest.raises(InvalidState, match="still running"):
        erase_tenant(TENANT)
    workflow.cancel()
    erase_tenant(TENANT)
    assert not Workflow.objects.exists()


def test_erase_with_foreign_key_sets_null_unless_protected():
    receipt = Receipt.objects.create(job=tasks.echo.enqueue(), guarded_job=tasks.echo.enqueue())
    with pytest.raises(InvalidState, match=r"app\.Receipt\.guarded_job"):
        Job.objects.erase()
    assert Job.objects.filter(id=receipt.job_id).erase() == 1
    assert Receipt.objects.get().job_id is None


def test_erase_tenant_when_empty_or_own_raises():
    with pytest.raises(InvalidOption, match="empty"):
        erase_tenant("")
    tasks.erase_own_tenant.using(tenant=TENANT).enqueue()
    with pytest.raises(InvalidState, match="cancel itself"):
        testing.drain(raise_errors=True)


def test_erase_commands_need_confirmation_and_report_count(run_command):
    first, *_ = [tasks.echo.using(tenant=tenant).enqueue() for tenant in ("", "", TENANT)]
    assert "--yes" in run_command("erase-tenant", TENANT).err
    assert "either ids" in run_command("erase", "--yes").err
    assert "no job 7" in run_command("erase", first.id, 7, "--yes").err
    for arguments in (("erase-tenant", TENANT), ("erase", first.id), ("erase", "--task", tasks.echo.name)):
        assert run_command(*arguments, "--yes", "--json").data == {"erased": 1}
