"""A durable function with every kind of step, and the jobs that it starts."""

from contextlib import suppress
from functools import partial
from itertools import count

from django_flowq import Job, WaitTimeout, task
from stress import plan
from stress.tasks import RETRY_OPTIONS, atomic


@task(takes_context=True, **RETRY_OPTIONS)
def run_steps(context, key: str):
    def start_sender():
        atomic(key, "first")
        send_messages.using(run_after=0.5).enqueue(key, str(context.job_id))

    context.checkpoint("first", start_sender, atomic=True)
    context.sleep_for("sleep", 0.05)
    messages, wait_numbers = [], count()
    while len(messages) < plan.DURABLE_SIZE:
        # A short timeout, so that messages race with it as well as with the suspension.
        with suppress(WaitTimeout):
            messages.append(
                context.wait_for_message(f"wait {next(wait_numbers)}", topic="number", timeout=0.5)
            )
    results = context.run_children("children", (negate.prepare(key, number) for number in messages))
    context.checkpoint("last", partial(atomic, key, "last"), atomic=True)
    return [*messages, *results]


@task(name="stress.part.send_messages", atomic=True, **RETRY_OPTIONS)
def send_messages(key: str, job_id: str):
    atomic(key, "sent")
    job = Job.objects.get(id=job_id)
    for number in range(1, plan.DURABLE_SIZE + 1):
        job.send_message("number", number)


@task(name="stress.part.negate", atomic=True, **RETRY_OPTIONS)
def negate(key: str, number: int):
    atomic(key, "child")
    return -number
