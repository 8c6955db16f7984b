"""Sleeps, messages and suspension."""

import asyncio
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from functools import partial

import pytest
from asgiref.sync import async_to_sync, sync_to_async
from django.db import connection, transaction
from django.test.utils import CaptureQueriesContext

from django_flowq import ChildFailed, InvalidOption, InvalidPayload, InvalidState, Job, Retry, Suspended, task
from django_flowq.db import sizes
from django_flowq.db.records import LeaseOwner
from django_flowq.durable import history
from django_flowq.jobs import leases
from django_flowq.models import WorkerProcess
from django_flowq.testing import FakeContext, drain
from tests.durable import tasks
from tests.durable.tasks import DAY, get_labels, record

pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("isolated_registry")]


def run_handler(handler, *args, advance=False, **options):
    job = task(takes_context=True, **options)(handler).enqueue(*args)
    drain(advance=advance)
    job.refresh_from_db()
    return job


def test_sleep_before_due_time_stays_pending_and_uses_no_attempt():
    tasks.sleep_once.enqueue()
    (job,) = drain(advance=DAY / 2)
    assert (job.status, job.failures, job.is_suspended, get_labels()) == ("pending", 0, True, ["before"])
    assert job.waiting_reason.startswith("It sleeps in the step 'sleep' until ")
    (job,) = drain(advance=DAY * 0.6)
    assert (job.return_value, get_labels()) == ("after", ["before", "after"])
    assert [attempt.outcome for attempt in job.attempts.all()] == ["suspended", "completed"]


def test_sleep_until_past_time_does_not_suspend():
    def handler(context):
        context.sleep_until("past", datetime(2000, 1, 1, tzinfo=UTC))

    job = run_handler(handler)
    assert (job.status, job.runs) == ("completed", 1)


def test_suspend_after_failed_attempt_is_pending():
    def handler(context):
        if context.attempt == 1:
            raise Retry(after=0)
        context.wait_for_message("input")

    job = run_handler(handler)
    assert (job.status, job.failures) == ("pending", 1)


def test_run_now_ends_delays_and_sleeps_but_not_message_waits():
    sleeping, waiting = tasks.sleep_once.enqueue(), tasks.receive.enqueue(timeout=60)
    delayed = tasks.double.using(run_after=DAY).enqueue(1)
    drain()
    assert waiting.run_now() is False
    assert Job.objects.all().run_now() == 2
    assert {job.id: job.status for job in drain()} == {sleeping.id: "completed", delayed.id: "completed"}


def test_wait_for_message_takes_early_and_late_messages_once_in_order():
    job = tasks.receive.enqueue(3)
    job.send_message("input", Decimal("1.50"))
    job.send_message("other", "ignored")
    job.send_message("input")
    (job,) = drain()
    assert "for a message with the topic 'input'" in job.waiting_reason
    job.send_message("other", "ignored")
    assert drain() == []
    job.send_message("input", (3, 4))
    (job,) = drain()
    assert job.return_value == [Decimal("1.50"), None, (3, 4)]


def test_wait_for_message_after_timeout_leaves_message_for_next_wait():
    job = tasks.receive.enqueue(2, timeout=60)
    drain(advance=90)
    job.send_message("input", "late")
    assert drain()[0].return_value == ["timeout", "late"]


def test_send_message_with_used_key_is_ignored_even_after_completion():
    job = tasks.receive.enqueue(2, timeout=1)
    assert [job.send_message("input", value, idempotency_key="key") for value in "ab"] == [True, False]
    assert drain(advance=True)[0].return_value == ["a", "timeout"]
    assert job.send_message("input", "c", idempotency_key="key") is False
    with pytest.raises(InvalidState, match="is completed"):
        job.send_message("input", "d")


def test_send_message_in_rolled_back_transaction_is_not_delivered():
    job = tasks.receive.enqueue()
    drain()
    with transaction.atomic():
        job.send_message("input", 1)
        transaction.set_rollback(True)
    assert drain() == []


def test_send_message_with_invalid_arguments_raises():
    job = tasks.receive.enqueue()
    with pytest.raises(InvalidPayload, match="cannot be stored"):
        job.send_message("input", object())
    with pytest.raises(InvalidOption, match="topic"):
        job.send_message("")


@pytest.mark.parametrize("caught", [Exception, BaseException])
def test_suspend_when_handler_catches_it_still_suspends(caught):
    def handler(context):
        try:
            context.sleep_for("sleep", DAY)
        except caught:
            return object()
        finally:
            context.checkpoint("release", partial(record, "release")) if caught is Exception else None

    assert run_handler(handler).is_suspended
    assert get_labels() == []


def sleep_in_transaction(context):
    with transaction.atomic():
        context.sleep_for("sleep", 0)


def sleep_in_checkpoint(context):
    context.checkpoint("outer", partial(context.sleep_for, "sleep", 0))


def sleep_twice(context):
    for _ in range(2):
        context.sleep_for("sleep", 0)


@pytest.mark.parametrize(
    ("handler", "options", "message"),
    [
        (sleep_in_transaction, {}, "inside a transaction"),
        (sleep_in_checkpoint, {}, "inside a checkpoint's function"),
        (sleep_twice, {}, "used twice"),
        (sleep_twice, {"atomic": True}, "atomic task"),
    ],
)
def test_step_misuse_fails_permanently(handler, options, message):
    job = run_handler(handler, **options)
    assert (job.status, job.runs) == ("failed", 1)
    assert message in job.error


@pytest.mark.parametrize("uses_task_group", [False, True])
def test_async_steps_run_concurrently_and_each_effect_happens_once(uses_task_group):
    async def record_slowly():
        await asyncio.sleep(0.02)
        return await sync_to_async(record)("slow")

    async def handler(context):
        steps = [
            context.await_for_message("input"),
            context.asleep_for("sleep", 60),
            context.arun_child("child", tasks.double.prepare(2)),
            context.acheckpoint("slow", record_slowly),
        ]
        if not uses_task_group:
            return await asyncio.gather(*steps)
        async with asyncio.TaskGroup() as group:
            futures = [group.create_task(step) for step in steps]
        return [future.result() for future in futures]

    job = run_handler(handler)
    assert (job.is_suspended, sorted(get_labels())) == (True, ["double 2", "slow"])
    async_to_sync(job.asend_message)("input", "value")
    assert drain(advance=True)[0].return_value == ["value", None, 4, "slow"]
    assert len(get_labels()) == 2


def test_restart_keeps_job_and_untaken_messages_and_empties_history():
    def handler(context, total):
        if (number := context.wait_for_message("input")) is not None:
            context.restart(total + number)
        return total

    job = run_handler(handler, 0)
    for number in (1, 2, 3, None):
        job.send_message("input", number)
    (job,) = drain()
    assert (job.return_value, job.payload, job.checkpoints.count()) == (6, {"total": 6}, 1)


def test_step_past_limit_fails_and_names_restart(monkeypatch):
    monkeypatch.setattr(history, "MAX_STEPS", 3)
    tasks.receive.enqueue(4, timeout=0)
    (job,) = drain()
    assert job.status == "failed"
    assert "'wait 3' exceeds the limit of 3 steps" in job.error
    assert "context.restart" in job.error


@pytest.mark.parametrize(("max_bytes", "query_count"), [(sizes.MAX_BYTES, 1), (45, 4)])
def test_resume_loads_history_in_one_query_up_to_byte_limit(monkeypatch, max_bytes, query_count):
    def handler(context):
        values = [context.checkpoint(f"step {index}", partial(str, 10**7 + index)) for index in range(7)]
        context.sleep_for("wait", 60)
        return values

    monkeypatch.setattr(sizes, "MAX_BYTES", max_bytes)
    run_handler(handler).run_now()
    with CaptureQueriesContext(connection) as queries:
        (job,) = drain()
    assert job.return_value == [str(10**7 + index) for index in range(7)]
    assert sum("FROM flowq_checkpoint" in query["sql"] for query in queries) == query_count


def test_resume_while_old_release_serves_queue_is_postponed():
    job = tasks.receive.enqueue()
    drain()
    leases.open_lease(LeaseOwner(1, "old"), concurrency=1, async_concurrency=1)
    WorkerProcess.objects.update(supports_durable=None)
    job.send_message("input", 1)
    assert drain() == []
    job.refresh_from_db()
    assert "0.1.2 worker" in job.waiting_reason
    WorkerProcess.objects.all().delete()
    assert drain(advance=True)[0].return_value == [1]


def test_fake_context_runs_durable_steps_from_given_values():
    context = FakeContext(messages={"input": ["a"]})
    assert tasks.receive(context, 2, timeout=1) == ["a", "timeout"]
    failure = ChildFailed("double", 1, None, "failed", "")
    assert tasks.double_all(FakeContext(children={"double": [2, failure]}), [1, 2], True) == [2, "failed"]
    tasks.sleep_once(context := FakeContext(), 5)
    assert context.steps == {"sleep": timedelta(seconds=5)}
    with pytest.raises(Suspended):
        tasks.receive(FakeContext())
