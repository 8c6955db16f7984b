from datetime import datetime

from django_flowq import task
from django_flowq.validators import to_utc
from tests.app.models import Entry, Person


@task(takes_context=True)
def tick(context, label: str = "tick") -> None:
    Entry.objects.create(label=label, data=to_utc(context.scheduled_for).isoformat())


@task(queue_name="reports", priority=3, sensitive=["token"])
def report(account: int, token: str = "") -> int:
    return account


@task
def greet(person: Person, at: datetime | None = None) -> str:
    return f"{person.username} {at and at.tzinfo}"
