from unittest import mock

import pytest
from asgiref.sync import async_to_sync
from django.db import IntegrityError, connections, transaction
from django.db.utils import ConnectionHandler
from django.test import TestCase

from django_flowq import Concurrency, Snooze, task, testing
from django_flowq.testing import FakeContext
from tests.app.models import Entry
from tests.jobs.tasks import add, async_add, explode, write


class DrainInTestCaseTests(TestCase):
    def test_drain_in_test_transaction_uses_mocks(self):
        write.enqueue("a")
        async_add.enqueue(1)
        with mock.patch("tests.jobs.tasks.Entry") as entry:
            jobs = testing.drain()
        entry.objects.create.assert_called_once_with(label="a")
        assert [job.return_value for job in jobs] == [None, 2]

    def test_run_next_after_orm_error_keeps_the_transaction_usable(self):
        Entry.objects.create(id=1)
        task(name="collides")(lambda: Entry.objects.create(id=1)).enqueue()
        assert "IntegrityError" in testing.run_next().error
        assert Entry.objects.count() == 1

    def test_run_next_after_raw_sql_error_keeps_the_transaction_usable(self):
        @task
        def run_invalid_sql():
            with connections["default"].cursor() as cursor:
                cursor.execute("SELECT nothing_at_all")

        run_invalid_sql.enqueue()
        assert "nothing_at_all" in testing.run_next().error


def test_run_next_with_on_commit_callbacks_runs_each_once(flowq, django_capture_on_commit_callbacks):
    calls = []

    @task
    def register_callbacks():
        transaction.on_commit(lambda: 1 / 0, robust=True)
        transaction.on_commit(lambda: calls.append("ran"))

    register_callbacks.enqueue()
    with django_capture_on_commit_callbacks(execute=True):
        assert flowq.run_next().status == "completed"
        assert calls == ["ran"]
    assert calls == ["ran"]


@pytest.fixture
def second_database(flowq, monkeypatch):
    """An alias inside a transaction, as each of a TestCase's databases is."""
    config = {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}
    other = connections["other"] = ConnectionHandler({"default": {}, "other": config})["other"]
    monkeypatch.setitem(connections.settings, "other", other.settings_dict)
    other.connect()
    with transaction.atomic(using="other"):
        yield other
    del connections["other"]
    other.connection.close()


def test_drain_with_second_database_runs_callbacks_and_rolls_back_errors(flowq, second_database):
    calls = []

    @task
    def use_other_database(fails: bool):
        transaction.on_commit(lambda: calls.append(fails), using="other")
        if fails:
            with transaction.atomic(using="other", savepoint=False):
                raise IntegrityError

    use_other_database.enqueue_many([{"fails": True}, {"fails": False}])
    assert [job.status for job in flowq.drain()] == ["retrying", "completed"]
    assert (calls, second_database.needs_rollback) == ([False], False)


def test_fixture_with_enqueued_job_asserts_and_drains_by_queue(flowq):
    job = add.using(queue_name="sums").enqueue(1, b=2)
    assert flowq.assert_enqueued(add, a=1) == job
    flowq.assert_enqueued(add, a=2, times=0)
    with pytest.raises(AssertionError, match=r"found 0. Its jobs have: \[{'a': 1, 'b': 2}\]"):
        flowq.assert_enqueued(add, a=2)
    with pytest.raises(AssertionError, match="Expected 2 jobs"):
        flowq.assert_enqueued(add, times=2)
    assert flowq.drain(["other"]) == []
    assert flowq.drain(["sums"]) == [job]


def test_drain_with_raise_errors_raises_the_handler_exception(flowq):
    explode.enqueue("seen")
    with pytest.raises(RuntimeError, match="seen"):
        flowq.drain(raise_errors=True)


def test_drain_with_endless_snooze_fails_at_the_limit(flowq):
    @task
    def snooze_forever():
        raise Snooze(5)

    snooze_forever.enqueue()
    with pytest.raises(AssertionError, match="still due"):
        flowq.drain(advance=True, limit=10)


def test_fake_context_without_database_records_progress_and_checkpoints():
    context = FakeContext(attempt=3, checkpoints={"old": 1}, cancelled=True)
    context.progress(1, 4)
    assert context.checkpoint("old", lambda: 1 / 0, atomic=True) == 1
    assert async_to_sync(context.acheckpoint)("new", lambda: 2) == 2
    assert (context.attempt, context.cancelled, context.checkpoints) == (3, True, {"old": 1, "new": 2})
    assert context.reported == [{"done": 1, "total": 4, "message": ""}]


def test_drain_with_several_partitions_runs_jobs_in_claim_order(flowq):
    limited_task = task(name="limited_noop", concurrency=Concurrency(1))(lambda: None)
    limited = limited_task.enqueue()
    first, second = add.using(queue_name="z").enqueue(1), async_add.using(queue_name="a").enqueue(1)
    third = add.using(queue_name="z").enqueue(1)
    urgent = [async_add.using(queue_name="z", priority=5).enqueue(1) for _ in range(2)]

    assert flowq.drain() == [*urgent, first, second, third, limited]


def test_assert_no_failures_with_failed_and_retrying_jobs_lists_their_errors(flowq):
    add.enqueue(1)
    flowq.drain()
    flowq.assert_no_failures()
    jobs = [explode.using(max_attempts=1).enqueue("first"), explode.enqueue("second")]
    flowq.drain()
    assert (flowq.get_failed_jobs(), flowq.get_failed_jobs(add)) == (jobs, [])
    with pytest.raises(
        AssertionError, match=r"(?s)found 2.*\(failed\).*first.*\(retrying\).*second.*Traceback"
    ):
        flowq.assert_no_failures()
