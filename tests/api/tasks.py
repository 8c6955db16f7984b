from django_flowq import Backoff, PermanentError, remote_task, task
from tests.app.models import Entry


@task(name="api.echo", expose=True)
def echo(**payload):
    return payload


@task(name="api.add", expose=True)
def add(a: int, b: int = 0) -> int:
    return a + b


@task(name="api.refuse", expose=True)
def refuse(why: str = "no") -> None:
    raise PermanentError(why)


@task(name="api.flaky", expose=True, max_attempts=3, backoff=Backoff.fixed(0), takes_context=True)
def flaky(context) -> str:
    if context.attempt < 3:
        raise ConnectionError(f"attempt {context.attempt}")
    return "third time"


@task(name="api.pay", expose=True, sensitive=["card"])
def pay(card: str, cents: int = 0) -> None:
    pass


@task(name="api.hidden")
def hidden() -> None:
    pass


@task(name="api.carelessly_exposed", expose=True)
def carelessly_exposed(entry: Entry) -> None:
    pass


@task(name="api.relabel", expose=lambda caller, arguments: arguments["entry"].label == caller.tenant)
def relabel(entry: Entry) -> str:
    return entry.label


resize = remote_task("api.resize", queue_name="images", expose=True, backoff=Backoff.fixed(0), max_attempts=2)
transcode = remote_task("api.transcode", queue_name="images", sensitive=["secret"])
