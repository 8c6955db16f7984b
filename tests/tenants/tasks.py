from django_flowq import Flow, Unique, batch_task, erase_tenant, get_current_tenant, task, tenant_scope
from tests.support.file_barrier import FileBarrier


@task
def get_tenant(_=None):
    return get_current_tenant()


@task
def enqueue_child():
    return str(get_tenant.enqueue().id)


@task(atomic=True)
def enqueue_child_atomically():
    return str(get_tenant.enqueue().id)


@task
async def aenqueue_child():
    return str((await get_tenant.aenqueue()).id)


@batch_task(wait=0)
def enqueue_children(items: list[int]):
    return [str(get_tenant.enqueue().id) for _ in items]


@task
def start_in_scope(tenant):
    with tenant_scope(tenant):
        return Flow("inner").step("first", get_tenant.prepare()).start().tenant


@task
def echo(value=None):
    return value


@task
def report_failure(subject):
    return str(subject)


@task(takes_context=True, max_attempts=1, on_dead_letter=report_failure)
def fail_after_checkpoint(context, value):
    context.checkpoint("saved", lambda: value)
    context.progress(1, 2, value)
    raise ValueError(value)


@task(takes_context=True)
def write_until_stopped(context, value, barrier):
    try:
        context.checkpoint("saved", lambda: value)
        FileBarrier(barrier).arrive_and_wait()
    finally:
        context.progress(1, 2, value)
        echo.enqueue(value)


@task
def erase_own_tenant():
    erase_tenant(get_current_tenant())


@task(retention=0, max_attempts=2)
def ephemeral(value=None):
    if value == "fail":
        raise ValueError(value)
    return value


@task(retention=0, atomic=True)
def ephemeral_atomic():
    pass


@task(retention=0)
async def ephemeral_async():
    pass


@batch_task(retention=0, wait=0)
def ephemeral_batch(items: list[int]):
    pass


@task(retention=0, unique=Unique())
def ephemeral_unique():
    pass


@task(retention=0, takes_context=True)
def ephemeral_checkpoint(context, is_retried):
    context.checkpoint("saved", lambda: 1)
    if is_retried and context.attempt == 1:
        raise ValueError


@task(retention=60)
def kept_for_minute():
    pass


@task(retention=None)
def kept_forever():
    pass


@task(takes_context=True)
def call_child(context, value):
    return context.run_child("child", ephemeral.prepare(value))


@task(takes_context=True)
def wait_for_children(context, value):
    flow = Flow("child").step("first", echo.using(run_after=3600).prepare(value))
    return context.run_children(
        "children", [echo.prepare(value), echo.using(run_after=3600).prepare(value), flow]
    )
