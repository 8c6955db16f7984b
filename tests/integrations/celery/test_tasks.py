"""Celery's tasks, run by `testing.drain`."""

import asyncio
import math
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from unittest import mock

import pytest
from celery import signals
from celery.exceptions import NotRegistered, Reject, TaskRevokedError, TimeoutError
from django.db import transaction
from kombu import Exchange, Queue
from kombu.exceptions import ContentDisallowed

from django_flowq import InvalidOption, InvalidState
from django_flowq.models import DeadLetter, Job
from django_flowq.models.celery import CeleryResult
from django_flowq.tasks import registry
from django_flowq.testing import drain
from tests.integrations.celery.project import tasks

pytestmark = pytest.mark.django_db


def test_delay_stores_job_with_readable_arguments_and_celery_defaults():
    result = tasks.add.delay(1, y=2)
    job = Job.objects.get()
    assert (job.task_name, job.queue_name, job.timeout, job.max_attempts) == ("add", "celery", None, 1)
    assert (job.payload["id"], job.payload["args"], job.payload["kwargs"]) == (result.id, [1], {"y": 2})
    assert result.state == "PENDING"
    assert [job.result for job in drain()] == [3]
    assert result.get() == 3


def test_delay_in_rolled_back_transaction_stores_nothing():
    with transaction.atomic():
        tasks.add.delay(1, 2)
        transaction.set_rollback(True)
    assert not Job.objects.exists()


def test_get_in_publishing_transaction_raises_instead_of_blocking():
    with pytest.raises(InvalidState, match="while this transaction is open"):
        tasks.add.delay(1, 2).get()


@pytest.mark.django_db(transaction=True)
def test_delay_in_event_loop_stores_job():
    async def publish():
        return tasks.add.delay(1, 2).state

    assert asyncio.run(publish()) == "PENDING"
    with pytest.raises(TimeoutError):
        tasks.add.AsyncResult(Job.objects.get().payload["id"]).get(timeout=0.01)


@pytest.mark.parametrize(
    "value", [datetime(2030, 1, 1, tzinfo=UTC), Decimal("1.10"), 2**70, math.inf, "a\x00b", "\ud800", b"\xff"]
)
def test_delay_with_special_value_preserves_it(value):
    result = tasks.echo.delay(value)
    drain(raise_errors=True)
    assert result.get() == value


def test_run_with_pickle_not_accepted_creates_dead_letter():
    result = tasks.echo.apply_async([{1}], serializer="pickle")
    drain()
    assert "ContentDisallowed" in DeadLetter.objects.get().job.error
    with pytest.raises(ContentDisallowed):
        result.get()


def test_run_with_pickle_accepted_and_compressed_succeeds(app):
    app.conf.update(accept_content=["pickle"], result_serializer="pickle")
    result = tasks.echo.apply_async([{1}], serializer="pickle", compression="zlib")
    assert drain()[0].payload["args"] == "[{1}]"
    assert result.get() == {1}


def test_replay_with_corrected_arguments_resumes_chain():
    result = (tasks.divide.s(1, 0) | tasks.add.s(1)).delay()
    drain()
    assert isinstance(result.get(propagate=False), ZeroDivisionError)
    letter = DeadLetter.objects.get()
    letter.replay(payload=letter.job.payload | {"args": [4, 2]})
    drain()
    assert tasks.add.AsyncResult(result.id).get() == 3


def test_retry_with_new_arguments_reuses_job():
    result = tasks.count_down.delay(2)
    (job,) = drain()
    assert (job.status, job.payload["args"], job.error) == ("retrying", [1], "ValueError: 2 left")
    assert result.state == "RETRY"
    (job,) = drain(advance=True)
    assert (job.status, job.attempts.count(), result.get()) == ("completed", 3, 2)


def test_autoretry_exhausted_creates_dead_letter_whose_replay_has_all_retries():
    result = tasks.autoretry.delay()
    drain(advance=True)
    assert isinstance(result.result, KeyError)
    replayed = DeadLetter.objects.get(job__failures=3).replay()
    drain(advance=True)
    assert DeadLetter.objects.get(job=replayed).job.failures == 3


def test_retry_without_throw_stops_at_max_retries():
    tasks.retry_silently.delay()
    drain(limit=10)
    assert tasks.calls == [0, 1, 2]


def test_send_task_with_unknown_name_fails_with_not_registered(app):
    result = app.send_task("unknown")
    drain(advance=True)
    assert isinstance(result.result, NotRegistered)


def test_ignore_keeps_custom_state():
    result = tasks.ignore.delay()
    assert drain()[0].status == "completed"
    assert (result.state, result.info) == ("CUSTOM", {"step": 1})


def test_reject_redelivers_only_with_requeue():
    requeued, dropped = tasks.reject.delay(True), tasks.reject.delay(False)
    drain()
    assert requeued.get() == "redelivered"
    assert isinstance(dropped.result, Reject)
    assert DeadLetter.objects.count() == 1


def test_base_class_hooks_run_in_order_and_see_result():
    result = tasks.with_hooks.delay()
    drain(raise_errors=True)
    assert result.get() == result.id
    assert tasks.calls == ["before_start", "call", "SUCCESS", "after_return"]


def test_task_signals_are_sent_in_order():
    names = ["before_task_publish", "after_task_publish", "task_received", "task_prerun", "task_success"]
    received = []

    def record_signal(signal, **_):
        received.append(signal.name)

    for name in names:
        getattr(signals, name).connect(record_signal)
    tasks.add.delay(1, 2)
    drain()
    assert received == names


def test_apply_async_options_become_job_options(app):
    app.conf.task_routes = {"add": {"queue": "math"}}
    app.send_task("add", [1, 2], priority=5, countdown=60, time_limit=9, tenant="acme")
    job = Job.objects.get()
    assert (job.queue_name, job.priority, job.timeout, job.tenant) == ("math", 5, 9, "acme")
    assert job.run_after - job.created_at > timedelta(seconds=50)


def test_priority_with_redis_transport_options_is_reversed(app):
    app.conf.broker_transport_options = {"queue_order_strategy": "priority"}
    tasks.add.apply_async([1, 2], priority=5)
    assert Job.objects.get().priority == -5


def test_topic_exchange_routes_by_pattern_and_rejects_unroutable_key(app):
    app.conf.task_queues = [Queue("feeds", Exchange("topics", "topic"), "feed.#")]
    options = {"exchange": "topics", "exchange_type": "topic"}
    app.conf.task_default_queue = "feeds"
    tasks.add.apply_async([1, 2], routing_key="feed.import", **options)
    assert Job.objects.get().queue_name == "feeds"
    with pytest.raises(InvalidOption, match="routing_key"):
        tasks.add.apply_async([1, 2], routing_key="video.encode", **options)


def test_expired_message_is_revoked():
    result = tasks.add.apply_async([1, 2], expires=datetime.now(UTC) - timedelta(seconds=1))
    assert drain()[0].status == "cancelled"
    assert result.state == "REVOKED"


def test_revoke_cancels_waiting_job_and_unpublished_step():
    waiting = tasks.add.apply_async([1, 2], countdown=86_400)
    unpublished = (tasks.add.s(1, 2) | tasks.total.si([1])).delay()
    waiting.revoke()
    unpublished.revoke()
    assert Job.objects.filter(status="cancelled").count() == 1
    with pytest.raises(TaskRevokedError):
        waiting.get()
    drain()
    assert (unpublished.state, tasks.calls) == ("REVOKED", [])


def test_cancel_through_flowq_revokes_result():
    result = tasks.add.delay(1, 2)
    Job.objects.get().cancel()
    drain()
    assert result.state == "REVOKED"


def test_purge_cancels_waiting_jobs(app):
    tasks.add.delay(1, 2)
    assert (app.control.purge(), app.control.purge(), drain()) == (1, 0, [])


def test_unsupported_control_command_raises(app):
    with pytest.raises(InvalidOption, match="pool_grow"):
        app.control.pool_grow()


def test_rate_limit_delays_second_job():
    tasks.throttled.delay()
    tasks.throttled.delay()
    assert len(drain()) == 1
    assert len(drain(advance=31)) == 1


def test_flowq_options_read_celery_arguments():
    tasks.sync_account.delay("acme")
    duplicate = tasks.sync_account.delay(account="acme", page=1)
    tasks.sync_account.delay("acme", 2)
    tasks.sync_account.delay("globex")
    first, second, other = Job.objects.order_by("id")
    assert [job.tenant for job in (first, second, other)] == ["acme", "acme", "globex"]
    assert first.gate == second.gate != other.gate
    assert duplicate.state == "REVOKED"


def test_enqueue_through_flowq_runs_celery_task(app):
    app.tasks["add"].delay(0, 0)
    job = registry.get_task("add").enqueue(args=[1, 2])
    drain(raise_errors=True)
    assert app.AsyncResult(str(job.id)).get() == 3


def test_eager_mode_and_patched_delay_store_nothing(app):
    with mock.patch.object(tasks.add, "delay") as delay:
        tasks.add.delay(1, 2)
    delay.assert_called_once_with(1, 2)
    app.conf.task_always_eager = True
    assert (tasks.add.s(1, 2) | tasks.add.s(3)).delay().get() == 6
    assert not Job.objects.exists()


def test_cleanup_deletes_only_expired_results(app):
    app.backend.mark_as_done("fresh", 1)
    app.backend.mark_as_done("expired", 1)
    CeleryResult.objects.filter(key__endswith="expired").update(expires_at=1)
    assert app.AsyncResult("expired").state == "PENDING"
    app.backend.cleanup()
    assert CeleryResult.objects.get().key.endswith("fresh")
