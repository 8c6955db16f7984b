"""Threads that simulate two web servers, which enqueue, and a remote worker."""

import random
import threading
import time
from contextlib import suppress
from itertools import count
from queue import Empty, Queue

from django.db import InterfaceError, OperationalError, connection, transaction

from django_flowq import Flow, enqueue_many
from django_flowq.jobs import remote_leases
from stress import celery_tasks, durable_tasks, event_log, plan, tasks
from stress.models import Order

CONNECTION_ERRORS = (OperationalError, InterfaceError)
JOBS_PER_ORDER = sum(plan.ORDER.values())
_ABANDONED_SHARE = 0.03
_TASKS = {
    "plain": tasks.plain,
    "async": tasks.async_plain,
    "batch": tasks.batch,
    "atomic": tasks.atomic,
    "limited": tasks.limited,
    "flaky": tasks.flaky,
    "rated": tasks.rated,
    "durable": durable_tasks.run_steps,
}


class _Rollback(Exception):
    pass


class Producers:
    def __init__(self, seed):
        self._order_counter = count(1)
        self._requests = Queue()
        self._stopping = False
        self._errors = []
        actions = (self._produce_order, self._produce_order, self._run_remote_jobs)
        self._threads = [
            threading.Thread(target=self._run_until_stopped, args=[work], daemon=True) for work in actions
        ]
        self._random_generator = random.Random(seed)

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._stopping = True
        for thread in self._threads:
            thread.join(10)

    @property
    def backlog(self):
        """The number of orders requested and not yet committed."""
        if self._errors:
            raise self._errors[0]
        return self._requests.unfinished_tasks

    def request_orders(self, order_count):
        for _ in range(order_count):
            self._requests.put(None)

    def place_order(self, build_order, roll_back=False):
        """Enqueue the calls that `build_order(number)` returns. Return the order's number if it committed."""
        number = next(self._order_counter)
        work = build_order(number)
        event_log.write_event("offered", number, *(f"{kind}={len(calls)}" for kind, calls in work.items()))
        flows = work.pop("saga", []) + work.pop("approval", [])
        try:
            with transaction.atomic():
                Order.objects.create(id=number)
                enqueue_many(call for calls in work.values() for call in calls)
                for flow in flows:
                    flow.start()
                if build_order is _build_standard_order:
                    celery_tasks.publish_canvases(number)
                if roll_back:
                    raise _Rollback
        except _Rollback:
            event_log.write_event("rolled_back", number)
            return None
        except CONNECTION_ERRORS:
            reconnect()
            return None
        event_log.write_event("accepted", number)
        return number

    def _run_until_stopped(self, work):
        try:
            while not self._stopping:
                try:
                    work()
                except CONNECTION_ERRORS:
                    reconnect()
        except Exception as error:
            self._errors.append(error)
        finally:
            connection.close()

    def _produce_order(self):
        with suppress(Empty):
            self._requests.get(timeout=0.2)
            while not (
                self._stopping
                or self.place_order(
                    _build_standard_order, self._random_generator.random() < plan.ROLLED_BACK_SHARE
                )
            ):
                pass
            self._requests.task_done()

    def _run_remote_jobs(self):
        leases = remote_leases.lease_jobs("remote", worker="stress", limit=10, seconds=plan.LEASE)
        for job, token in leases:
            if self._random_generator.random() > _ABANDONED_SHARE:
                event_log.write_event("ran", job.payload["key"])
                with suppress(remote_leases.StaleLease):
                    remote_leases.complete_job(job.id, token, worker="stress")
        time.sleep(0 if leases else 0.2)


def reconnect():
    connection.close()
    time.sleep(0.1)


def _build_standard_order(number):
    return {
        kind: [_build_call(kind, plan.build_key(number, kind, index)) for index in range(job_count)]
        for kind, job_count in plan.ORDER.items()
    }


def _build_call(kind, key):
    if kind == "remote":
        return tasks.remote.prepare(key=key)
    if kind == "sized":
        return tasks.prepare_echo(key, int(10 ** random.Random(key).uniform(0, 5)))
    if kind != "saga":
        return _TASKS[kind].prepare(key)
    prepare_effect = tasks.atomic.prepare
    flow = Flow(key).step("reserve", prepare_effect(key, "reserve"), rollback=prepare_effect(key, "release"))
    flow.step(
        "charge", prepare_effect(key, "charge"), after="reserve", rollback=prepare_effect(key, "refund")
    )
    return flow.step("ship", tasks.ship.prepare(key), after="charge")
