"""Durable functions with real worker processes and separate connections."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from django.db import connection, transaction

from django_flowq import Job, task
from django_flowq.testing import drain, run_next
from tests.durable import tasks
from tests.support.waiting import wait_for_status, wait_until

pytestmark = pytest.mark.django_db(transaction=True)


def call_in_thread(function):
    def call_and_disconnect():
        try:
            return function()
        finally:
            connection.close()

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(call_and_disconnect).result(timeout=30)


@pytest.mark.long
def test_one_slot_worker_runs_nested_children_and_racing_messages(start_worker):
    worker = start_worker("--concurrency", 1)
    root, parent, receiver = tasks.descend.enqueue(3), tasks.run_flow.enqueue(2), tasks.receive.enqueue(20)
    sleeper = tasks.sleep_once.enqueue(0.05)
    for number in range(20):
        receiver.send_message("input", number)
    wait_until(Job.objects.filter(task_name=tasks.descend.name, payload__depth=0).first).send_message(
        "input", 1
    )
    results = [wait_for_status(job, "completed").return_value for job in (root, parent, receiver, sleeper)]
    assert results == [[[[1]]], {"double": 4}, list(range(20)), "after"]
    assert "Traceback" not in worker.output


@pytest.mark.postgres
def test_timeout_during_open_send_transaction_waits_for_the_message():
    job = tasks.receive.enqueue(timeout=0)
    with transaction.atomic():
        job.send_message("input", "committed late")
        # The sender blocks neither the claim, the step's write nor the outcome.
        assert call_in_thread(run_next).is_suspended
    assert drain()[0].return_value == ["committed late"]


def test_message_between_check_and_suspension_resumes_job(isolated_registry):
    @task(takes_context=True)
    def receive_racing(context):
        try:
            return context.wait_for_message("input")
        except BaseException:
            call_in_thread(lambda: job.send_message("input", "racing"))
            raise

    job = receive_racing.enqueue()
    assert drain()[0].return_value == "racing"
