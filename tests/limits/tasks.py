import os
import signal
import time
from contextlib import suppress
from itertools import count

from django_flowq import (
    Backoff,
    Breaker,
    Concurrency,
    Debounce,
    QueueFull,
    RateLimit,
    Unique,
    batch_task,
    task,
)


def log_event(path, *words):
    """Append one line to a file that all processes share."""
    with open(path, "a") as file:
        file.write(" ".join(map(str, (time.time(), os.getpid(), *words))) + "\n")


def log_work(path, kind, key, n, seconds):
    log_event(path, kind, "start", key, n)
    time.sleep(seconds)
    log_event(path, kind, "end", key, n)


@task(concurrency=Concurrency(2, key="key"))
def two_per_key(path: str, key: int, n: int) -> None:
    log_work(path, "two", key, n, 0.04)


@task(concurrency=Concurrency(1, key="key"))
def in_order(path: str, key: int, n: int) -> None:
    log_work(path, "ordered", key, n, 0.03)


@task(rate_limit=RateLimit(10, per=0.5), takes_context=True)
def rate_limited(context, path: str) -> None:
    # The time at which the executor started the job. On a loaded machine this line may run much later.
    log_event(path, "rated", "start", 0, context._run.started_ns)


@batch_task(size=10, wait=0.1, concurrency=1)
def batched(items: list[tuple[str, int]]) -> None:
    log_work(items[0][0], "batch", 0, len(items), 0.03)


@task(
    breaker=Breaker("real", failure_threshold=3, reset_timeout=0.4), backoff=Backoff.fixed(0), max_attempts=99
)
def needs_service(path: str, n: int) -> None:
    log_event(path, "call", "start", 0, n)
    with suppress(FileNotFoundError):
        os.remove(f"{path}.crash")
        os.kill(os.getpid(), signal.SIGKILL)
    if not os.path.exists(f"{path}.up"):
        raise ConnectionError("down")


@task(queue_name="bounded")
def bounded(n: int) -> None:
    pass


@task(unique=Unique(key="key"))
def one_per_key(key: int, n: int = 0) -> None:
    pass


@task(unique=Unique(key="path"))
def unique_work(path: str, n: int) -> None:
    log_work(path, "unique", 0, n, 0.03)


@task(debounce=Debounce(0.01, key="path", max_wait=0.05))
def debounced_work(path: str, n: int) -> None:
    log_work(path, "debounced", 0, n, 0.03)


def produce(path):
    """Enqueue jobs until the process is killed."""
    os.environ["PGAPPNAME"] = "producer"
    for n in count():
        with suppress(QueueFull):
            bounded.enqueue_many([{"n": n}] * (1 + n % 3))
        bounded.using(queue_name="dropping").enqueue(n)
        unique_work.enqueue(path, n)
        debounced_work.enqueue(path, n)
        log_event(path, "produced", "end", os.getpid(), n)
        time.sleep(0.02)


@task(rate_limit=RateLimit(1, per=3600))
def hourly() -> None:
    pass


@batch_task(size=10, wait=3600)
def slow_batch(items: list[int]) -> None:
    pass
