import resource
import time
from functools import partial

from benchmarks.workflow_tasks import increment
from django_flowq import task


@task(takes_context=True)
def run_steps(context, number, step_count):
    for index in range(step_count):
        number = context.checkpoint(f"step {index}", partial(increment.func, number))
    return number


@task(takes_context=True)
def measure_message_latency(context):
    """Return the seconds from the send to the start of the resumed run, and to the step's return."""
    started_at = time.time()
    sent_at = context.wait_for_message("time")
    return started_at - sent_at, time.time() - sent_at


@task(takes_context=True)
def sum_children(context, child_count):
    """Return the sum of the children's results, and the worker's peak memory in megabytes."""
    values = context.run_children("children", (increment.prepare(number) for number in range(child_count)))
    return sum(values), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


@task(takes_context=True)
def sleep_one_day(context):
    context.sleep_for("sleep", 86_400)
