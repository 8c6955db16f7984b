"""The test helpers with durable functions."""

import asyncio
from datetime import timedelta
from itertools import count

import freezegun
import pytest
from django.utils import timezone

from django_flowq import task, testing
from tests.jobs.tasks import add


@task(takes_context=True)
def wait_for_input(context):
    return context.wait_for_message("input")


@task(takes_context=True)
def delegate(context, key: str | None = None):
    return context.run_child("child", wait_for_input.using(idempotency_key=key).prepare())


def test_drain_with_schedules_and_waiting_parent_skips_its_polls(flowq):
    job = delegate.enqueue()
    flowq.drain(schedules=True, advance=timedelta(hours=6), limit=20)
    job.refresh_from_db()
    assert job.is_suspended


def test_drain_with_existing_job_as_child_resumes_the_parent(flowq):
    child = wait_for_input.using(idempotency_key="shared").enqueue()
    parent = delegate.enqueue("shared")
    flowq.drain()
    child.send_message("input", 7)
    assert [(job, job.return_value) for job in flowq.drain()] == [(child, 7), (parent, 7)]


def test_drain_with_endless_sleeps_names_the_step(flowq):
    @task(takes_context=True)
    def sleep_forever(context):
        for number in count():
            context.sleep_for(f"sleep {number}", 60)

    sleep_forever.enqueue()
    with pytest.raises(AssertionError, match=r"sleep_forever snoozes or suspends .* the step 'sleep 3'"):
        flowq.drain(advance=True, max_depth=3)


def test_run_eagerly_with_children_and_message_finishes_the_job(db):
    @task(takes_context=True)
    async def add_to_input(context):
        total, number = await asyncio.gather(
            context.arun_child("sum", add.prepare(1)), context.await_for_message("input")
        )
        return total + number

    with testing.run_eagerly(raise_errors=True):
        job = add_to_input.enqueue()
        assert job.is_suspended
        job.send_message("input", 5)
    assert job.wait(0).return_value == 7


def test_drain_with_freezegun_ends_a_sleep_in_the_past(flowq):
    @task(takes_context=True)
    def measure_sleep(context):
        started_at = context.checkpoint("start", timezone.now)
        context.sleep_until("sleep", started_at + timedelta(days=1))
        return timezone.now() - started_at

    with freezegun.freeze_time("2001-01-01") as frozen:
        job = measure_sleep.enqueue()
        flowq.drain(raise_errors=True)
        frozen.tick(timedelta(days=1))
        flowq.drain(raise_errors=True)
        assert job.wait(0).return_value == timedelta(days=1)
