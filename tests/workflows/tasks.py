import os
import time
from datetime import datetime
from decimal import Decimal

from django_flowq import Backoff, Concurrency, Debounce, PermanentError, RateLimit, Unique, batch_task, task
from tests.app.models import Entry


def get_recorded_labels(prefix=""):
    """Return the labels that handlers recorded, in order."""
    entries = Entry.objects.filter(label__startswith=prefix).exclude(label__startswith="broken:")
    return list(entries.order_by("id").values_list("label", flat=True))


def inject_failures(*labels):
    for label in labels:
        Entry.objects.create(label=f"broken:{label}")


def clear_failures():
    Entry.objects.filter(label__startswith="broken:").delete()


def _record(label, value):
    if Entry.objects.filter(label=f"broken:{label}").exists():
        raise PermanentError(f"{label} is broken")
    Entry.objects.create(label=label, data={"value": value})
    return value


@task
def record(label: str, value=None):
    return _record(label, value)


@task
def record_item(item, label: str = "item", value=None):
    _record(f"{label} {item}", value)
    return item * 2


@task
def release(item: str | None = None) -> None:
    _record(f"release {item}", None)


@task
def echo(value=None):
    return value


@task
def double(item: int) -> int:
    return item * 2


@task
def typed(amount: Decimal, at: datetime, entry: Entry) -> str:
    return f"{amount!r} {at.tzinfo} {entry.label}"


@task(sensitive=["card"])
def pay(card: str, cents: int) -> None:
    pass


@task(takes_context=True)
def read_context(context, key=None):
    return dict(context.results) if key is None else context.results[key]


@task(takes_context=True)
async def read_context_async(context, key):
    return context.results[key]


@task(takes_context=True)
def read_job_context(context):
    return {"tenant": context.tenant, "metadata": context.metadata}


@task(takes_context=True, max_attempts=3, backoff=Backoff.fixed(60))
def flaky(context, label: str):
    if context.attempt < 3:
        raise ConnectionError
    return _record(label, context.attempt)


@task(takes_context=True)
def run_two_checkpoints(context):
    context.checkpoint("first", lambda: _record("first part", None))
    _record("second part", None)


@task
def record_completion(workflow):
    Entry.objects.create(label=f"{workflow.name} ended {workflow.status}")


@task
def record_alert(workflow):
    Entry.objects.create(label=f"alert for {workflow.name}, {workflow.status}")


@task(atomic=True)
def record_atomically(label: str):
    Entry.objects.create(label=label)
    return label


@task
def wait_for_release(label: str):
    """Runs until an entry releases it."""
    Entry.objects.create(label=f"holding {label}")
    while not Entry.objects.filter(label=f"release {label}").exists():
        time.sleep(0.02)
    Entry.objects.create(label=label)


@task(at_most_once=True)
def crash():
    os._exit(1)


@task(timeout=0.3, max_attempts=1)
def exceed_timeout():
    while True:
        time.sleep(0.01)


@task(concurrency=Concurrency(1, key="item"), rate_limit=RateLimit(100, per=60))
def limited(item: int) -> int:
    return item


@task(concurrency=Concurrency(1, key=lambda item: 1 // item))
def failing_key(item: int) -> int:
    return item


@task(unique=Unique())
def unique(item: int) -> int:
    return item


@task(debounce=Debounce(10, key="item"))
def debounced(item: int) -> int:
    return item


@batch_task(size=10, wait=0)
def batched(items: list[int]) -> list[int]:
    return items
