import asyncio
from contextvars import ContextVar

from asgiref.sync import sync_to_async
from django.core.cache import cache
from django.db import connection, transaction
from django.utils import timezone, translation

from django_flowq import batch_task, task
from tests.app.models import Entry
from tests.support.file_barrier import FileBarrier

_variable = ContextVar("variable", default=None)
_background_tasks = []

_STATEMENTS = {
    "postgresql": [
        "SET app.tenant = 'acme'",
        "SET app.region = 'changed'",
        "SET search_path = public, other",
        "SET TIME ZONE 'Asia/Tokyo'",
        "SELECT pg_advisory_lock(7)",
        "CREATE TEMP TABLE leftover (id int)",
        "DECLARE leftover CURSOR WITH HOLD FOR SELECT 1",
        "PREPARE leftover AS SELECT 1",
        "SET ROLE NONE",
    ],
    "sqlite": ["PRAGMA recursive_triggers = ON", "PRAGMA cache_size = 5", "CREATE TEMP TABLE leftover (id)"],
}
_QUERIES = {
    "postgresql": {
        "tenant": "SELECT coalesce(current_setting('app.tenant', true), '')",
        "setup": "SELECT current_setting('app.region')",
        "search_path": "SHOW search_path",
        "session_time_zone": "SHOW TimeZone",
        "role": "SELECT current_user",
        "locks": "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()",
        "tables": "SELECT count(*) FROM pg_class WHERE relnamespace = pg_my_temp_schema()",
        "cursors": "SELECT count(*) FROM pg_cursors WHERE name = 'leftover'",
        "statements": "SELECT count(*) FROM pg_prepared_statements WHERE name = 'leftover'",
        "channels": "SELECT count(*) FROM pg_listening_channels()",
    },
    "sqlite": {
        "triggers": "SELECT * FROM pragma_recursive_triggers",
        "setup": "SELECT * FROM pragma_cache_size",
        "tables": "SELECT count(*) FROM sqlite_temp_master",
    },
}


def fetch_value(sql):
    with connection.cursor() as cursor:
        cursor.execute(sql)
        return cursor.fetchone()[0] if cursor.description else None


@task(max_attempts=1)
def read_state():
    return {name: fetch_value(sql) for name, sql in _QUERIES[connection.vendor].items()} | {
        "attribute": getattr(connection, "tenant_name", None),
        "execute_wrappers": len(connection.execute_wrappers),
        "variable": _variable.get(),
        "language": translation.get_language(),
        "time_zone": timezone.get_current_timezone_name(),
    }


@task(max_attempts=1)
def change_attributes():
    connection.tenant_name = "acme"
    connection.execute_wrappers.append(lambda execute, *arguments: execute(*arguments))
    _variable.set("acme")
    translation.activate("de")
    timezone.activate("Asia/Tokyo")


@task(max_attempts=1)
def change_state(close: bool = False):
    change_attributes()
    for sql in _STATEMENTS[connection.vendor]:
        # The login role may not be able to complete the job.
        if not (connection.in_atomic_block and "ROLE" in sql):
            fetch_value(sql)
    if close:
        connection.close()


@task(atomic=True, max_attempts=1)
def change_state_atomically():
    change_state()


@batch_task(size=1, wait=0.01)
def change_state_in_batch(items: list[int]):
    change_state()


@task(max_attempts=1)
async def aread_state():
    return await sync_to_async(read_state)()


@task(max_attempts=1)
async def achange_state(barrier: str):
    await sync_to_async(change_state)()
    before = await aread_state()
    await FileBarrier(barrier).aarrive_and_wait()
    return [before, await aread_state()]


@task(max_attempts=1)
async def achange_state_after_return(barrier: str):
    async def change_later():
        await FileBarrier(barrier).aarrive_and_wait()
        await sync_to_async(change_state)()
        FileBarrier(barrier).write_message("changed")

    _background_tasks.append(asyncio.create_task(change_later()))


@task(max_attempts=1)
async def aread_state_after(barrier: str):
    await FileBarrier(barrier).aarrive_and_wait()
    return await aread_state()


@task(max_attempts=1)
def run_statements(statements: list[str]):
    return [fetch_value(sql) for sql in statements][-1]


@task(atomic=True, max_attempts=1)
def run_statements_atomically(statements: list[str]):
    transaction.on_commit(lambda: Entry.objects.create(label="committed"))
    return run_statements(statements)


@task(max_attempts=1)
async def arun_statements(statements: list[str], barrier: str | None = None):
    for sql in statements:
        value = await sync_to_async(fetch_value)(sql)
        if barrier:
            await FileBarrier(barrier).aarrive_and_wait()
    return value


@task(max_attempts=1)
async def aiterate_entries(barrier: str):
    labels = []
    async for entry in Entry.objects.order_by("label").aiterator(chunk_size=1):
        labels.append(entry.label)
        await FileBarrier(barrier).aarrive_and_wait()
    return labels


@task(max_attempts=1)
def set_schema(name: str):
    connection.set_schema(name)


@task(max_attempts=1)
def get_label(entry: Entry):
    return entry.label


@task(max_attempts=1)
async def aget_label_in_schema(name: str, barrier: str):
    await sync_to_async(set_schema)(name)
    await Entry.objects.aget()
    await FileBarrier(barrier).aarrive_and_wait()
    return [(await Entry.objects.aget()).label, await sync_to_async(fetch_value)("SELECT pg_backend_pid()")]


@task
async def aset_cache_key(number: int):
    await cache.aset(f"key-{number}", number)
