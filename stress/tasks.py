import asyncio
import os
import time
from pathlib import Path

from django.conf import settings

from django_flowq import Backoff, Concurrency, PermanentError, RateLimit, batch_task, remote_task, task
from stress import event_log, plan
from stress.models import Effect

# A handler that loses its connection uses an attempt, and the faults make that frequent.
RETRY_OPTIONS = {"max_attempts": 100, "backoff": Backoff.fixed(0.2)}

remote = remote_task("stress.remote", queue_name="remote", **RETRY_OPTIONS)


@task(**RETRY_OPTIONS)
def plain(key: str):
    event_log.write_event("ran", key)


@task(queue_name="async", **RETRY_OPTIONS)
async def async_plain(key: str):
    await asyncio.sleep(0.001)
    event_log.write_event("ran", key)


@task(atomic=True, **RETRY_OPTIONS)
def atomic(key: str, name: str = "done"):
    Effect.objects.create(key=key, name=name)
    event_log.write_event("ran", key)


@task(atomic=True, takes_context=True, **RETRY_OPTIONS)
def flaky(context, key: str):
    atomic(key)
    if context.attempt == 1:
        raise ConnectionError("The first attempt fails after its write.")


@task(atomic=True, **RETRY_OPTIONS)
def ship(key: str):
    atomic(key, "ship")
    if plan.is_failing_saga(key):
        raise PermanentError("Out of stock.")


@batch_task(size=plan.BATCH_SIZE, wait=0.1, **RETRY_OPTIONS)
def batch(keys: list[str]):
    event_log.write_event("batch", len(keys))
    for key in keys:
        event_log.write_event("ran", key)


@task(concurrency=Concurrency(plan.CONCURRENCY_LIMIT), **RETRY_OPTIONS)
def limited(key: str):
    return _run_timed(key, 0.01)


@task(rate_limit=RateLimit(plan.STARTS_PER_SECOND, per=1), **RETRY_OPTIONS)
def rated(key: str):
    return _run_timed(key, 0)


@task(takes_context=True, **RETRY_OPTIONS)
def tick(context):
    event_log.write_event("tick", context.scheduled_for.timestamp(), context.job_id)


# On SQLite an atomic handler that waits would keep every other process from writing.
@task(atomic=not settings.IS_SQLITE, priority=10, **RETRY_OPTIONS)
def target(key: str, path: str):
    """Run until released, so that every fault affects a running job."""
    with open(path, "a") as starts:
        starts.write(f"{os.getpid()} {time.time()}\n")
    while not Path(f"{path}.released").exists():
        time.sleep(0.02)
    if settings.IS_SQLITE:
        plain(key)
    else:
        atomic(key)


@task(queue_name="locked", **RETRY_OPTIONS)
def wait_for_file(key: str, path: str):
    while not Path(path).exists():
        time.sleep(0.02)
    plain(key)


@task(queue_name="probe", **RETRY_OPTIONS)
def probe(key: str):
    Effect.objects.filter(id=0).exists()
    time.sleep(0.02)
    plain(key)


@task(**RETRY_OPTIONS)
def echo(key: str, size: int, text: str):
    if len(text) != size:
        raise PermanentError(f"text has {len(text)} characters, expected {size}.")
    plain(key)
    return text


def prepare_echo(key, size):
    return echo.prepare(key, size, "x" * size)


def _run_timed(key, seconds):
    """Return the start time, by which the checker distinguishes the recorded run from a stale one."""
    started_at = time.time()
    time.sleep(seconds)
    event_log.write_event("ran", key)
    event_log.write_event("interval", key, started_at, time.time())
    return started_at
