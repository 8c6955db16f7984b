"""Runs each kind of work in two tenants' schemas on a real worker. test_django_tenants.py starts it."""

import django

django.setup()

from django.core.management import call_command  # noqa: E402
from django.db import connection  # noqa: E402
from django_tenants.utils import schema_context  # noqa: E402

from django_flowq import Flow, Job, Worker, erase_tenant, tenancy, testing  # noqa: E402
from django_flowq.jobs import retention  # noqa: E402
from tests.support.waiting import wait_until  # noqa: E402
from tests.tenants.schemas.customers.models import Customer  # noqa: E402
from tests.tenants.schemas.shop import tasks  # noqa: E402
from tests.tenants.schemas.shop.models import Order  # noqa: E402

TENANTS = ("acme", "globex")


def create_schemas():
    with connection.schema_editor() as editor:
        editor.create_model(Customer)
    for tenant in TENANTS:
        Customer.objects.create(schema_name=tenant)
        connection.cursor().execute(f"CREATE SCHEMA {tenant}")
        with schema_context(tenant):
            with connection.schema_editor() as editor:
                editor.create_model(Order)
            # The same primary key in each schema.
            Order.objects.create(label=tenant)


def add_work():
    order = Order.objects.get()
    flow = Flow("flow").step("first", tasks.read_label.prepare(order))
    # The worker computes this step's limit key from a field of the order.
    flow.step("second", tasks.read_keyed_label.prepare(order), after="first")
    return {
        "sync": tasks.read_label.enqueue(order),
        "connection": tasks.read_connection_tenant.enqueue(),
        "async": tasks.aread_labels.enqueue(order),
        "atomic": tasks.create_order.enqueue(),
        "batch": tasks.read_batch_labels.enqueue(order),
        "async_batch": tasks.aread_batch_labels.enqueue(order),
        "workflow": flow.start(),
        "schedule": tasks.read_keyed_label.schedule("often", every=0.2, payload={"order": order}),
    }


def check_work(tenant, work):
    assert {row.tenant for row in work.values()} == {tenant}
    schedule, workflow = work.pop("schedule"), work.pop("workflow")
    results = {name: job.wait(60).return_value for name, job in work.items()}
    assert Job.objects.get(id=results.pop("atomic")).wait(60).return_value == tenant
    assert results == {
        "sync": tenant,
        "connection": ["Customer", tenant],
        "async": [tenant] * 5,
        "batch": tenant,
        "async_batch": tenant,
    }
    assert workflow.wait(60).context == {"first": tenant, "second": tenant}
    assert wait_until(schedule.jobs.first).wait(60).return_value == tenant
    schedule.pause()
    with schema_context(tenant):
        assert Order.objects.count() == 2
        assert tenancy.get_user_tenant(object()) == tenant


def check_worker():
    work_by_tenant = {}
    for tenant in TENANTS:
        with schema_context(tenant):
            work_by_tenant[tenant] = add_work()
    public, unknown = (tasks.read_connection_tenant.using(tenant=name).enqueue() for name in (None, "gone"))
    worker = Worker(concurrency=2).start()
    try:
        for tenant, work in work_by_tenant.items():
            check_work(tenant, work)
        assert public.wait(60).return_value == ["FakeTenant", "public"]
        assert "no tenant has the schema_name 'gone'" in unknown.wait(60).error
    finally:
        worker.request_stop()
        worker.join(60)


def check_drain_retention_and_erasure():
    with schema_context("acme"):
        public, other = (tasks.read_connection_tenant.using(tenant=name).enqueue() for name in ("", "globex"))
        testing.drain()
        assert connection.schema_name == "acme"
    assert [job.wait(0).result[1] for job in (public, other)] == ["public", "globex"]
    with schema_context("globex"):
        Order.objects.update(job=other)
    sum(retention.prune_finished(0))
    assert list(Job.objects.filter(status="completed")) == [other]
    erase_tenant("globex")
    assert not Job.objects.filter(tenant="globex").exists()


if __name__ == "__main__":
    call_command("check", tags=["flowq"])
    create_schemas()
    check_worker()
    check_drain_retention_and_erasure()
