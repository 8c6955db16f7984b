import time

from django_flowq import task


@task(takes_context=True)
def measure_lateness(context) -> float:
    return time.time() - context.scheduled_for.timestamp()
