import time

from django.core.mail import send_mail

from django_flowq import Backoff, Context, remote_task, task
from shop import durable, flows, imports  # noqa: F401  So that their tasks are listed when a worker starts.
from shop.models import Customer


@task(queue_name="emails", timeout=30)
def send_welcome(customer: Customer) -> dict:
    send_mail("Welcome", "Glad to have you.", "shop@example.com", [customer.email])
    return {"to": customer.email}


@task(queue_name="emails")
def send_statement(customer: Customer) -> None:
    send_mail("Your balance", f"{customer.balance_cents} cents", "shop@example.com", [customer.email])


# These can be enqueued over HTTP.


@task(name="echo", expose=True)
def echo(**payload) -> dict:
    return {**payload, "echoed": True}


@task(name="log", expose=True, takes_context=True)
def log(context: Context, message: str = "") -> None:
    context.log.info("%r", message)


@task(name="sleep", expose=True, takes_context=True)
def sleep(context: Context, seconds: int = 5) -> None:
    for second in range(seconds):
        time.sleep(1)
        context.progress(second + 1, seconds)


@task(name="fail", expose=True, max_attempts=3, backoff=Backoff.fixed(1))
def fail(message: str = "This task always fails.") -> None:
    raise RuntimeError(message)


# remote_worker.mjs runs this one.
shout = remote_task("shout", queue_name="node", expose=True)
