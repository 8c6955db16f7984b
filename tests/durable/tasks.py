"""Durable functions for the tests. `record` writes an Entry, so that a repeated effect is visible."""

from datetime import timedelta
from functools import partial

from django_flowq import ChildFailed, Concurrency, Context, Flow, PermanentError, WaitTimeout, task
from tests.app.models import Entry

DAY = timedelta(days=1)


def record(label):
    Entry.objects.create(label=label)
    return label


def get_labels():
    return list(Entry.objects.order_by("id").values_list("label", flat=True))


@task
def double(number):
    record(f"double {number}")
    if Entry.objects.filter(label=f"fail {number}").exists():
        raise PermanentError(f"number={number} is rejected")
    return 2 * number


@task(takes_context=True)
def sleep_once(context: Context, seconds=86_400):
    context.checkpoint("before", partial(record, "before"))
    context.sleep_for("sleep", seconds)
    return context.checkpoint("after", partial(record, "after"))


@task(takes_context=True)
def receive(context: Context, count=1, timeout=None):
    values = []
    for index in range(count):
        try:
            values.append(context.wait_for_message(f"wait {index}", topic="input", timeout=timeout))
        except WaitTimeout:
            values.append("timeout")
    return values


@task(takes_context=True)
def double_all(context: Context, numbers, return_exceptions=False):
    calls = (double.prepare(number) for number in numbers)
    values = context.run_children("double", calls, return_exceptions=return_exceptions)
    return [value.status if isinstance(value, ChildFailed) else value for value in values]


@task(takes_context=True)
def descend(context: Context, depth):
    if depth:
        return [context.run_child("child", descend.prepare(depth - 1))]
    return context.wait_for_message("input")


@task(takes_context=True)
def run_flow(context: Context, number):
    return context.run_child("flow", Flow("child").step("double", double.prepare(number)))


@task(takes_context=True, concurrency=Concurrency(1, ordered=True))
def descend_in_order(context: Context, depth):
    return context.run_child("child", descend_in_order.prepare(depth - 1)) + 1 if depth else 0
