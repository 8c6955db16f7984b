"""The tasks that the tests of the worker enqueue."""

import asyncio
import ctypes
import os
import subprocess
import sys
import time
from contextlib import suppress
from unittest.mock import patch
from uuid import uuid4

from asgiref.sync import sync_to_async
from django.db import connection, connections, transaction
from django.utils import timezone, translation

from django_flowq import Backoff, Concurrency, RateLimit, batch_task, task
from tests.app.models import Entry, Receipt
from tests.support.file_barrier import FileBarrier

NO_BACKOFF = Backoff.fixed(0)
_ENDLESS_QUERY = {
    "postgresql": "SELECT pg_sleep(3600)",
    "sqlite": "WITH RECURSIVE seq(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM seq) SELECT max(n) FROM seq",
}
_retained_objects = []


@task
def noop():
    pass


@task
def get_pid():
    return os.getpid()


@task
async def async_get_pid():
    return os.getpid()


@task
def write(label: str):
    Entry.objects.create(label=label)


@task
async def async_write(label: str):
    await Entry.objects.acreate(label=label)


@task
def wait_at_barrier(barrier: str):
    try:
        FileBarrier(barrier).arrive_and_wait()
    except BaseException as error:
        FileBarrier(barrier).write_message(type(error).__name__)
        raise
    return os.getpid()


@task
async def async_wait_at(barrier: str):
    try:
        await FileBarrier(barrier).aarrive_and_wait()
    except BaseException as error:
        await asyncio.sleep(0.01)
        FileBarrier(barrier).write_message(type(error).__name__)
        raise


@task
async def wait_in_thread(barrier: str):
    await asyncio.to_thread(wait_at_barrier, barrier)


@task(atomic=True, takes_context=True)
def atomic_write(context, label: str, barrier: str | None = None, fail_first: bool = False):
    Entry.objects.create(label=label)
    if barrier:
        context.progress(1, 2)
        FileBarrier(barrier).arrive_and_wait()
    if fail_first and context.attempt == 1:
        raise RuntimeError("after the write")


@task(atomic=True, max_attempts=1)
def atomic_write_with_mode(mode: str):
    Entry.objects.create(label="written")
    transaction.on_commit(lambda: Entry.objects.create(label="after the commit"))
    if mode == "dangling":
        Receipt.objects.create(job_id=uuid4())
    elif mode == "rollback":
        transaction.set_rollback(True)


@task(atomic=True)
def atomic_charge(entry_id: int, barrier: str):
    entry = Entry.objects.select_for_update().get(id=entry_id)
    entry.data += 1
    entry.save()
    FileBarrier(barrier).arrive_and_wait()


@task(at_most_once=True)
def wait_at_barrier_once(barrier: str):
    FileBarrier(barrier).arrive_and_wait()


@task(at_most_once=True)
async def async_once_wait_at(barrier: str):
    await async_wait_at(barrier)


@task(at_most_once=True)
def run_once(crash: bool = False):
    if crash:
        os._exit(3)


@task(takes_context=True)
def report_progress(context, barrier: str):
    context.progress(1, 4, "a quarter")
    FileBarrier(barrier).arrive_and_wait()
    context.progress(4, 4)


@task(takes_context=True)
def wait_until_stopping(context, barrier: str):
    FileBarrier(barrier).arrive()
    while not context.stopping:
        time.sleep(0.02)
    FileBarrier(barrier).write_message("stopping")
    FileBarrier(barrier).arrive_and_wait()


@task(takes_context=True, backoff=NO_BACKOFF)
def fail_first(context):
    if context.attempt == 1:
        raise ConnectionError("not yet")


@task
def hold_gil(barrier: str, seconds: int):
    FileBarrier(barrier).arrive()
    ctypes.PyDLL(None).sleep(seconds)


@task
def block(barrier: str):
    """Only killing the process stops this."""
    FileBarrier(barrier).arrive()
    while True:
        with suppress(BaseException):
            time.sleep(3600)


@task
async def block_loop(barrier: str):
    block(barrier)


@task
def run_program(barrier: str):
    program = subprocess.Popen(["sleep", "3600"])
    FileBarrier(barrier).write_message(program.pid)
    block(barrier)


@task
def terminate_program():
    program = subprocess.Popen(["sleep", "3600"])
    program.terminate()
    try:
        return program.wait(10)
    finally:
        program.kill()


@task
def spin():
    while True:
        pass


@task
def query_forever():
    with connection.cursor() as cursor:
        cursor.execute(_ENDLESS_QUERY[connection.vendor])


@task
async def async_query_forever():
    await sync_to_async(query_forever)()


@task
def segfault():
    ctypes.string_at(0)


@task(max_attempts=1)
def call_exit():
    sys.exit(2)


@task(max_attempts=1)
async def async_call_exit():
    sys.exit(2)


@task
def allocate_memory(megabytes: int):
    _retained_objects.append(b"x" * (megabytes << 20))
    return os.getpid()


@task
def run_long_queries():
    with connection.cursor() as cursor:
        for _ in range(3):
            cursor.execute(f"SELECT 1 /* {'x' * 2000} */")


@task(max_attempts=1)
def corrupt_state(mode: str):
    translation.activate("de")
    timezone.activate("Asia/Tokyo")
    if mode == "atomic":
        _retained_objects.append(block := transaction.atomic())
        block.__enter__()
    elif mode == "autocommit":
        transaction.set_autocommit(False)
    elif mode == "begin":
        connection.cursor().execute("BEGIN")
    if mode != "locale":
        Entry.objects.create(label="never committed")


@task(max_attempts=1)
async def async_corrupt_state(mode: str):
    await sync_to_async(corrupt_state)(mode)


@task
def disconnect():
    connection.close()


@task(max_attempts=1)
def fail_to_connect():
    """The connection opens, and is lost while Django sets it up."""
    default_connection = connections["default"]

    def close_and_raise():
        default_connection.connection.close()
        raise ConnectionError

    with patch.object(default_connection, "init_connection_state", close_and_raise):
        default_connection.ensure_connection()


@task
async def async_disconnect():
    await sync_to_async(disconnect)()


@task(max_attempts=1)
async def async_fail_to_connect():
    await sync_to_async(fail_to_connect)()


@task
def capture_statements():
    """Return the SQL that an execute wrapper sees, and that the server receives from Django and psycopg."""
    statements = []

    def record_statement(execute, sql, *rest):
        statements.append(sql)
        return execute(sql, *rest)

    with connection.execute_wrapper(record_statement), connection.cursor() as cursor:
        cursor.execute("SELECT current_query()")
        statements += cursor.fetchone()
        with cursor.copy(connection.Database.sql.SQL("COPY (SELECT current_query()) TO STDOUT")) as copy:
            statements += [text for (text,) in copy.rows()]
    return statements


@task
def get_thread_state():
    Entry.objects.create(label="committed")
    return [translation.get_language(), timezone.get_current_timezone_name(), transaction.get_autocommit()]


@task
async def async_get_thread_state():
    return await sync_to_async(get_thread_state)()


@task(concurrency=Concurrency(1), rate_limit=RateLimit(100, per=1))
def run_limited():
    pass


@batch_task(size=10, wait=0.05)
def run_batch(items: list[int]):
    pass
