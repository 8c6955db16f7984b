import time
from datetime import datetime
from decimal import Decimal

from django_flowq import Backoff, Breaker, PermanentError, task
from tests.app.models import Entry


@task(name="ops.note")
def note(text: str = "", times: int = 1) -> str:
    """Write the text down."""
    return text * times


@task(name="ops.anote")
async def anote(text: str = "") -> str:
    return text


@task(name="ops.bill", queue_name="billing")
def bill(entry: Entry, amount: Decimal, at: datetime | None = None) -> None: ...


@task(name="ops.decline")
def decline(message: str = "no") -> None:
    raise PermanentError(message)


@task(name="ops.flake", max_attempts=2, backoff=Backoff.fixed(60))
def flake(message: str = "try again") -> None:
    raise ConnectionError(message)


@task(name="ops.charge", sensitive=["card"], max_attempts=1)
def charge(card: str, cents: int) -> None:
    try:
        raise KeyError(card)
    except KeyError as error:
        raise ValueError(f"card {card} was refused") from error


@task(name="ops.tokenize", sensitive=["card"], takes_context=True)
def tokenize(context, card: str) -> dict:
    context.progress(1, 2, f"Sending {card}")
    return {"cards": [card]}


@task(name="ops.relay")
def relay() -> None:
    note.enqueue("relayed")


@task(name="ops.linger")
def linger(until_label: str) -> None:
    while not Entry.objects.filter(label=until_label).exists():
        time.sleep(0.01)


@task(name="ops.atraced")
async def atraced() -> None:
    from opentelemetry import trace

    trace.get_tracer("handler").start_span("inside").end()


@task(name="ops.call_out", breaker=Breaker("ops.supplier", failure_threshold=1, reset_timeout=600))
def call_out() -> None:
    raise ConnectionError("down")
