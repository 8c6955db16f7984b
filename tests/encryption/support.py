"""Stores a secret in every column that can be encrypted, and reads the database's raw contents."""

import base64
import os
import subprocess
from decimal import Decimal
from pathlib import Path

from django.db import connection

from django_flowq import Flow, Ref, testing
from django_flowq.jobs import remote_leases
from django_flowq.models import DeadLetter, Schedule
from tests.encryption import encrypted as tasks
from tests.support.postgres import find_binaries

OLD_KEY, NEW_KEY = (base64.b64encode(bytes([byte]) * 32).decode() for byte in (1, 2))


def store_everywhere(secret):
    typed, metadata = {secret: Decimal(1), "other": 1}, {"note": secret}
    for task in (tasks.echo, tasks.async_echo, tasks.atomic_echo):
        task.using(metadata=metadata).enqueue(typed)
    # Enough rows for COPY.
    tasks.echo.enqueue_many([{"value": secret}] * 12)
    tasks.batch_echo.enqueue(secret)
    tasks.unique_echo.enqueue(secret)
    tasks.debounced_echo.enqueue(secret, "first")
    tasks.debounced_echo.using(metadata=metadata).enqueue(secret, secret)
    tasks.echo.enqueue(secret).cancel(secret)
    failed_job = tasks.fail_after_checkpoint.using(metadata=metadata).enqueue(secret)
    schedule = tasks.echo.schedule("hourly", every=3600, payload={"value": typed}, metadata=metadata)
    schedule.run_now()
    durable_job = tasks.collect.enqueue(typed)
    for topic in ("reply", "never taken"):
        durable_job.send_message(topic, typed)
    workflow = _start_workflow(secret, typed)
    _run_remote_jobs(secret)
    testing.drain(advance=10)
    workflow.send("approval", typed)
    DeadLetter.objects.get(job=failed_job).replay({"value": f"corrected {secret}"}, checkpoints="keep")
    testing.drain(advance=10)
    # A running step's job keeps its cancel request.
    Flow("remote").step("echo", tasks.remote_echo.prepare(value=secret)).start()
    remote_leases.lease_jobs("remote", worker="node")[0].job.cancel(secret)
    schedule = Schedule.objects.get()
    schedule.error = secret
    schedule.save(update_fields=["error"])
    return workflow


def _start_workflow(secret, typed):
    """Only one task is encrypted. The others receive its result."""
    child = Flow("child", context={"inner": typed})
    child.step("copy", tasks.plain_echo.prepare(Ref("inner")))
    flow = Flow(
        "parent",
        context={"typed": typed, "items": [secret]},
        metadata={"note": secret},
        on_failed=tasks.quote_workflow.using(metadata={"note": secret}),
    )
    flow.step("first", tasks.echo.prepare(typed), rollback=tasks.plain_fail.prepare(secret))
    flow.step("copy", tasks.plain_echo.prepare(Ref("first")), after="first")
    flow.step("child", child, after="copy")
    flow.wait_for("approval", after="child")
    flow.step("fail", tasks.plain_fail.prepare(secret), after="approval")
    return flow.start(idempotency_key="once")


def _run_remote_jobs(secret):
    tasks.remote_echo.enqueue_many([{"value": secret}] * 3)
    completed, failed, running = remote_leases.lease_jobs("remote", worker="node", limit=3, seconds=600)
    assert completed.job.payload == {"value": secret}
    remote_leases.complete_job(completed.job.id, completed.token, secret, worker="node")
    remote_leases.fail_job(
        failed.job.id, failed.token, secret, worker="node", retryable=False, traceback=secret
    )
    running.job.cancel(secret)


def dump_database():
    """Return the output of pg_dump, or the SQLite file with its write-ahead log."""
    config = connection.settings_dict
    if connection.vendor == "sqlite":
        paths = (Path(f"{config['NAME']}{suffix}") for suffix in ("", "-wal"))
        return b"".join(path.read_bytes() for path in paths if path.exists())
    variables = {"PGHOST": "HOST", "PGPORT": "PORT", "PGUSER": "USER", "PGPASSWORD": "PASSWORD"}
    environment = os.environ | {name: str(config[key]) for name, key in variables.items() if config[key]}
    command = [find_binaries() / "pg_dump", "--data-only", config["NAME"]]
    return subprocess.run(command, env=environment, capture_output=True, check=True).stdout


def read_stored_texts(model, column):
    with connection.cursor() as cursor:
        cursor.execute(f"SELECT {column} FROM {model._meta.db_table} WHERE {column} <> ''")
        return [text for (text,) in cursor.fetchall()]
