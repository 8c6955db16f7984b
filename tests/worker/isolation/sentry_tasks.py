"""Tasks that quote their sensitive argument wherever Sentry looks."""

import logging

import sentry_sdk
from asgiref.sync import sync_to_async

from django_flowq import task
from tests.app.models import Entry

logger = logging.getLogger(__name__)


@task(sensitive=["card"], max_attempts=1)
def charge(card: str, customer: str):
    reversed_card = card[::-1]
    sentry_sdk.set_user({"id": customer})
    sentry_sdk.set_tag(customer, "yes")
    with sentry_sdk.start_span(name=f"charge {card}", attributes={"card": card}):
        Entry.objects.filter(label__in=[card, reversed_card]).exists()
    logger.warning("Charging %s", card)
    sentry_sdk.logger.info("Charging {card}", card=card)
    sentry_sdk.capture_message(f"Charging {card}")
    sentry_sdk.flush()
    raise ValueError(f"card {card} was refused")


@task(sensitive=["card"], max_attempts=1)
async def acharge(card: str, customer: str):
    await sync_to_async(charge)(card, customer)


@task(max_attempts=1)
def decline(reason: str):
    Entry.objects.filter(label=reason).exists()
    raise ValueError(reason)


def enqueue_in_request(card):
    with sentry_sdk.isolation_scope():
        try:
            charge.enqueue(card, "ann")
            acharge.enqueue_many([{"card": card, "customer": "bob"}] * 2)
            raise RuntimeError("in the view")
        except RuntimeError:
            sentry_sdk.capture_exception()
    with sentry_sdk.isolation_scope():
        try:
            charge.enqueue(card, unknown=1)
        except Exception:
            sentry_sdk.capture_exception()
