from django_flowq import Backoff, Breaker, PermanentError, task
from tests.app.models import Entry


@task(name="console.note")
def note(label: str = "", number: int = 0) -> dict:
    Entry.objects.create(label=label)
    return {"noted": label}


@task(name="console.charge", sensitive=["card"], queue_name="payments")
def charge(card: str, cents: int) -> dict:
    if cents < 0:
        raise PermanentError(f"card {card} cannot be charged {cents} cents")
    Entry.objects.create(label="charged", data={"card": card, "cents": cents})
    return {"card": card}


@task(name="console.refuse")
def refuse(message: str) -> None:
    raise PermanentError(message)


@task(name="console.flaky", max_attempts=3, backoff=Backoff.fixed(600), takes_context=True)
def flaky(context) -> None:
    context.progress(3, 8, "Reading the ledger")
    raise ConnectionError("the ledger is unreachable")


@task(name="console.each_item", expose=True)
def each_item(item: int) -> int:
    return item


@task(name="console.call_partner", max_attempts=1, breaker=Breaker("console-partner", failure_threshold=1))
def call_partner() -> None:
    raise ConnectionError("the partner is down")
