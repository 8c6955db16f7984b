"""`tenant_scope`, and the tenant that a handler's enqueues inherit."""

import pytest
from asgiref.sync import async_to_sync
from django.core import checks

from django_flowq import Flow, InvalidOption, Job, enqueue_many, get_current_tenant, tenant_scope, testing
from tests.tenants import tasks

pytestmark = pytest.mark.django_db


def build_flow():
    return Flow("flow").step("first", tasks.get_tenant.prepare())


def test_scope_gives_tenant_to_jobs_workflows_and_schedules():
    with tenant_scope("acme"):
        tasks.get_tenant.enqueue()
        async_to_sync(tasks.get_tenant.aenqueue)()
        tasks.get_tenant.enqueue_many([{}, {}])
        rows = [build_flow().start(), *Flow.start_many([build_flow()])]
        rows.append(tasks.get_tenant.schedule("hourly", every=3600))
    assert [row.tenant for row in (*rows, *Job.objects.all())] == ["acme"] * 9
    assert tasks.get_tenant.enqueue().tenant == ""


@pytest.mark.parametrize(("tenant", "expected"), [("globex", "globex"), ("", ""), (None, "acme")])
def test_scope_with_explicit_tenant_is_overridden(tenant, expected):
    task = tasks.get_tenant.using(tenant=tenant)
    with tenant_scope("acme"):
        rows = [task.enqueue(), task.schedule("hourly", every=3600), build_flow().start(tenant=tenant)]
    assert {row.tenant for row in (*rows, *Job.objects.all())} == {expected}


def test_scope_when_nested_uses_innermost_tenant():
    with tenant_scope(7):
        with tenant_scope(None):
            assert tasks.get_tenant.enqueue().tenant == ""
        assert get_current_tenant() == "7"


def test_scope_with_invalid_tenant_raises():
    with pytest.raises(InvalidOption, match="tenant"), tenant_scope(object()):
        pass


def test_enqueue_many_keeps_tenant_that_each_call_was_prepared_under():
    calls = []
    for tenant in ("acme", "globex", None):
        with tenant_scope(tenant):
            calls.append(tasks.get_tenant.prepare())
    with tenant_scope("initech"):
        job_ids = enqueue_many(calls)
    assert [Job.objects.get(id=job_id).tenant for job_id in job_ids] == ["acme", "globex", "initech"]


@pytest.mark.parametrize("tenant", ["acme", ""])
def test_handler_enqueue_inherits_tenant_of_job_and_not_of_caller(tenant):
    for task in (tasks.enqueue_child, tasks.enqueue_child_atomically, tasks.aenqueue_child):
        task.using(tenant=tenant).enqueue()
    tasks.enqueue_children.using(tenant=tenant).enqueue(1)
    with tenant_scope("globex"):
        testing.drain()
    children = Job.objects.filter(task_name=tasks.get_tenant.name)
    assert [(job.tenant, job.result) for job in children] == [(tenant, tenant)] * 4


def test_handler_scope_overrides_tenant_of_job():
    job = tasks.start_in_scope.using(tenant="acme").enqueue("globex")
    testing.drain()
    assert job.wait(0).result == "globex"


def test_check_without_django_tenants_installed_reports_error(configure):
    configure(DJANGO_TENANTS=True)
    assert any("INSTALLED_APPS" in error.msg for error in checks.run_checks(tags=["flowq"]))
