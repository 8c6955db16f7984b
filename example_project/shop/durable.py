"""Two durable functions: an onboarding sequence, and a refund that waits for an approval."""

from datetime import timedelta
from functools import partial

from django.core.mail import send_mail

from django_flowq import Context, WaitTimeout, task
from shop.flows import adjust_balance
from shop.models import Customer, Order

REMINDER_COUNT = 2
WELCOME_CREDIT_CENTS = 500


def send_notice(subject: str, body: str, address: str) -> None:
    send_mail(subject, body, "shop@example.com", [address])


@task(takes_context=True)
def onboard(context: Context, customer: Customer) -> bool:
    """Remind the customer every three days to activate the account, and credit it when they do."""
    for number in range(REMINDER_COUNT + 1):
        if number:
            remind = partial(send_notice, "Activate your account", "A credit is waiting.", customer.email)
            context.checkpoint(f"reminder {number}", remind)
        try:
            context.wait_for_message(f"wait {number}", topic="activated", timeout=timedelta(days=3))
        except WaitTimeout:
            continue
        context.run_child("credit", adjust_balance.prepare(customer, WELCOME_CREDIT_CENTS))
        return True
    return False


@task(takes_context=True)
def refund_order(context: Context, order: Order) -> str:
    """Refund the order if the owner sends `true` within a week, from the job's admin page or `flowq send`."""
    request = f"python manage.py flowq send {context.job_id} approval true"
    context.checkpoint("ask", partial(send_notice, f"Refund {order}?", request, "owner@example.com"))
    try:
        is_approved = context.wait_for_message("approval", timeout=timedelta(days=7))
    except WaitTimeout:
        return "expired"
    if is_approved is not True:
        return "rejected"
    context.run_child("refund", adjust_balance.prepare(order.customer, order.cents))
    return "refunded"
