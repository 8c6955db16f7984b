"""A Celery app on flowq. Each standard order publishes a chain, a chord and tasks without `acks_late`."""

import time

from celery import Celery, chain, chord

from stress import event_log, plan

app = Celery("stress", broker="flowq://", backend="flowq://")
# The pool that the other tasks of the run need.
app.conf.update(worker_pool="threads", worker_concurrency=8, worker_hijack_root_logger=False)


@app.task(name="stress.celery.increment", acks_late=True)
def increment(number):
    time.sleep(0.01)
    return number + 1


@app.task(name="stress.celery.total", acks_late=True)
def total(numbers):
    return sum(numbers)


@app.task(name="stress.celery.charge", bind=True)
def charge(self):
    event_log.write_event("charged", self.request.id)
    time.sleep(0.01)


def publish_canvases(order):
    event_log.write_event("canvases", order)
    steps = [increment.s().set(task_id=f"c{order}/chain/{index}") for index in range(plan.CANVAS_SIZE)]
    chain(steps).delay(0)
    parts = [increment.s(index).set(task_id=f"c{order}/part/{index}") for index in range(plan.CANVAS_SIZE)]
    chord(parts, total.s().set(task_id=f"c{order}/body/0")).delay()
    for index in range(plan.CANVAS_SIZE):
        charge.apply_async(task_id=f"c{order}/charge/{index}")
