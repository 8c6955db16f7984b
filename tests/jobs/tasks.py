import asyncio

from django_flowq import Backoff, PermanentError, task
from tests.app.models import Entry


@task
def echo(value=None):
    return value


@task
def add(a: int, b: int = 1) -> int:
    return a + b


@task
async def async_add(a: int, b: int = 1) -> int:
    await asyncio.sleep(0)
    return a + b


@task
def write(label: str) -> None:
    Entry.objects.create(label=label)


@task(max_attempts=3, backoff=Backoff.fixed(60))
def explode(message: str = "boom"):
    raise RuntimeError(message)


@task
def refuse(message: str = "no"):
    raise PermanentError(message)


@task
def notify_operator(letter):
    Entry.objects.create(label="dead letter", data=[letter.task_name, letter.reason])


@task(on_dead_letter=notify_operator)
def refuse_loudly():
    raise PermanentError("no")


@task(takes_context=True, max_attempts=2)
def pay(context, label: str) -> str:
    """Charges once, then fails for as long as an Entry says that the mail is down."""
    receipt = context.checkpoint("charge", lambda: Entry.objects.create(label=label).label, atomic=True)
    if Entry.objects.filter(label="mail is down").exists():
        raise ConnectionError("mail is down")
    return receipt
