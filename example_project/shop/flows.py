"""Two workflows: a report that extracts, transforms and loads, and an order that can roll back."""

from django.core.mail import send_mail
from django.db.models import F, Sum

from django_flowq import Flow, PermanentError, Ref, task
from shop.models import Customer, Order


@task
def extract_countries() -> list[str]:
    return sorted(set(Order.objects.values_list("country", flat=True)))


@task
def sum_country_sales(item: str) -> dict:
    shipped = Order.objects.filter(country=item, is_shipped=True)
    return {"country": item, "cents": shipped.aggregate(total=Sum("cents", default=0))["total"]}


@task
def load_report(totals: list[dict]) -> str:
    text = "\n".join(f"{row['country']}: {row['cents']} cents" for row in totals)
    send_mail("Sales by country", text, "shop@example.com", ["owner@example.com"])
    return text


def build_sales_report() -> Flow:
    flow = Flow("sales report")
    flow.step("extract", extract_countries)
    flow.step("transform", sum_country_sales, after=["extract"], fan_out=Ref("extract"))
    flow.step("load", load_report.prepare(Ref("transform.results")), after=["transform"])
    return flow


@task(cron="0 6 * * mon")
def start_weekly_report() -> None:
    build_sales_report().start()


@task(atomic=True)
def adjust_balance(customer: Customer, cents: int) -> None:
    Customer.objects.filter(pk=customer.pk).update(balance_cents=F("balance_cents") + cents)


@task(atomic=True)
def ship(order: Order) -> None:
    if order.country == "AQ":
        raise PermanentError("No carrier delivers to Antarctica.")
    order.is_shipped = True
    order.save()


def build_order_saga(order: Order) -> Flow:
    charge, refund = (adjust_balance.prepare(order.customer, cents) for cents in (-order.cents, order.cents))
    flow = Flow("order", timeout=3600)
    flow.step("charge", charge, rollback=refund)
    flow.step("ship", ship.prepare(order), after=["charge"])
    return flow
