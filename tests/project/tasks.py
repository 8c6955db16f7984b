"""The tasks that the rows in stored/ name. Their names and signatures are part of that data.

The upgrade test also imports this module on 0.1.2, so it may use only that release's public API.
"""

from datetime import datetime
from decimal import Decimal
from functools import partial

from django_flowq import (
    Breaker,
    Concurrency,
    Debounce,
    PermanentError,
    RateLimit,
    Snooze,
    Unique,
    batch_task,
    remote_task,
    task,
)
from tests.app.models import Entry


def record(label: str) -> str:
    return Entry.objects.create(label=label).label


note = task(name="stored.note")(record)
remote = remote_task("stored.remote")


@task(name="stored.typed", sensitive=["card"])
def typed(at: datetime, amount: Decimal, card: str) -> str:
    return f"{at:%H:%M} {at.tzinfo} {amount!r} {card[-4:]}"


@task(name="stored.on_loop")
async def async_echo(label: str) -> str:
    return label


@task(name="stored.alone", at_most_once=True)
def isolated(label: str) -> str:
    return record(label)


@task(name="stored.atomic", atomic=True)
def atomic(label: str) -> str:
    return record(label)


@task(name="stored.resumes", takes_context=True)
def resumes(context, label: str) -> list[str]:
    first = context.checkpoint("first", partial(record, f"{label} 1"))
    context.progress(1, 2, "half")
    if context.attempt == 1:
        raise ConnectionError("The line dropped.")
    return [first, record(f"{label} 2")]


@task(name="stored.snoozes")
def snoozes(label: str) -> str:
    if Entry.objects.filter(label="upgraded").exists():
        return record(label)
    raise Snooze(600)


@task(name="stored.refuses")
def refuses() -> None:
    raise PermanentError("Refused.")


@task(name="stored.in_order", concurrency=Concurrency(1, key="account"))
def in_order(account: int, label: str) -> str:
    return record(label)


@task(name="stored.rated", rate_limit=RateLimit(1, per=600, key="account"))
def rated(account: int, label: str) -> str:
    return record(label)


@task(name="stored.guarded", takes_context=True, breaker=Breaker("stored", 1, reset_timeout=600))
def guarded(context) -> int:
    if context.attempt == 1:
        raise ConnectionError("The service is down.")
    return context.attempt


@task(name="stored.unique", unique=Unique())
def unique(label: str) -> str:
    return record(label)


@task(name="stored.debounced", debounce=Debounce(600, key="document"))
def debounced(document: int, label: str) -> str:
    return record(label)


@batch_task(name="stored.batched", size=10, wait=600)
def batched(items: list[int]) -> list[int]:
    return [item * len(items) for item in items]


@task(name="stored.each")
def record_item(item: str) -> str:
    return record(item)
