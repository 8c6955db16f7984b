import asyncio

from django.db import connection

from django_flowq import Concurrency, batch_task, get_current_tenant, task
from tests.tenants.schemas.shop.models import Order


@task
def read_label(order: Order):
    return order.label


@task
def read_connection_tenant():
    return [type(connection.tenant).__name__, connection.schema_name]


@task(atomic=True)
def create_order():
    Order.objects.create(label="created")
    return str(read_label.enqueue(Order.objects.earliest("id")).id)


@task
async def aread_labels(order: Order):
    await asyncio.sleep(0)
    from_orm = (await Order.objects.aearliest("id")).label
    from_thread = await asyncio.to_thread(lambda: Order.objects.earliest("id").label)
    return [
        order.label,
        from_orm,
        from_thread,
        get_current_tenant(),
        (await read_label.aenqueue(order)).tenant,
    ]


@batch_task(wait=0)
def read_batch_labels(orders: list[Order]):
    return [order.label for order in orders]


@batch_task(wait=0)
async def aread_batch_labels(orders: list[Order]):
    return [order.label for order in orders]


@task(concurrency=Concurrency(1, key=lambda order: order.label))
def read_keyed_label(order: Order):
    return order.label
