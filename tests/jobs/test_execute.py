import asyncio
import logging
from decimal import Decimal

import pytest
from django.db import transaction

from django_flowq import Job, PermanentError, signals, task, testing
from django_flowq.jobs import middleware
from tests.app.models import Entry
from tests.jobs.tasks import add, async_add, echo, explode


def test_context_in_handler_describes_run(db, caplog):
    @task(takes_context=True)
    def read_context(context):
        context.progress(1, 2, "half")
        context.log.warning("hello")
        if context.attempt == 1:
            raise RuntimeError
        return [
            str(context.job_id),
            context.tenant,
            context.metadata,
            context.cancelled,
            context.stopping,
            dict(context.results),
        ]

    job = read_context.using(tenant="acme", metadata={"a": 1}).enqueue()
    (job,) = testing.drain(advance=True)
    assert job.result == [str(job.id), "acme", {"a": 1}, False, False, {}]
    assert job.progress == {"done": 1, "total": 2, "message": "half"}
    assert [record.job_id for record in caplog.records if record.message == "hello"] == [str(job.id)] * 2


@pytest.mark.parametrize("atomic", [False, True])
def test_checkpoint_with_failing_function_rolls_back_only_if_atomic(db, atomic):
    def write_then_fail():
        Entry.objects.create()
        raise PermanentError

    task(name="halves", takes_context=True)(
        lambda context: context.checkpoint("a", write_then_fail, atomic=atomic)
    ).enqueue()
    assert not testing.run_next().checkpoints.exists()
    assert Entry.objects.exists() != atomic


@pytest.mark.parametrize("database", ["db", "transactional_db"])
def test_checkpoint_inside_transaction_is_rejected_before_calling_function(request, database):
    request.getfixturevalue(database)
    charges = []

    @task(takes_context=True)
    def pay(context):
        with transaction.atomic(durable=True):
            context.checkpoint("reserve", int, atomic=True)
            context.checkpoint("charge", lambda: charges.append(1))
            raise ConnectionError

    pay.enqueue()
    (job,) = testing.drain(advance=True)
    assert charges == []
    assert "'charge' is inside a transaction" in job.dead_letter.message


@pytest.mark.parametrize("is_checkpoint", [False, True])
def test_store_unencodable_result_in_transaction_reports_rollback(db, is_checkpoint):
    @task(takes_context=True, atomic=not is_checkpoint)
    def book(context):
        def write():
            return Entry.objects.create(), object()

        return context.checkpoint("a", write, atomic=True) if is_checkpoint else write()

    book.enqueue()
    message = testing.run_next().dead_letter.message
    assert not Entry.objects.exists()
    assert "rolled back" in message and "work was done" not in message


def test_acheckpoint_on_retry_restores_result_type(db):
    calls = []

    async def quote() -> Decimal:
        calls.append(1)
        return Decimal("1.50")

    @task(takes_context=True)
    async def buy(context):
        assert await context.acheckpoint("quote", quote) == Decimal("1.50")
        if context.attempt == 1:
            raise RuntimeError

    buy.enqueue()
    assert [(job.status, job.runs) for job in testing.drain(advance=True)] == [("completed", 2)]
    assert calls == [1]


def test_execute_atomic_task_commits_writes_only_with_completion(db):
    @task(atomic=True, takes_context=True)
    def transfer(context):
        Entry.objects.create(label=f"attempt {context.attempt}")
        if context.attempt == 1:
            raise RuntimeError
        transaction.on_commit(lambda: Entry.objects.create(label="after commit"))

    transfer.enqueue()
    (job,) = testing.drain(advance=True)
    assert [attempt.outcome for attempt in job.attempts.all()] == ["failed", "completed"]
    assert [entry.label for entry in Entry.objects.order_by("id")] == ["attempt 2", "after commit"]


def test_execute_atomic_task_with_failing_on_commit_callback_completes(transactional_db, caplog):
    @task(atomic=True)
    def transfer():
        Entry.objects.create()
        transaction.on_commit(lambda: 1 / 0)

    transfer.enqueue()
    assert [job.status for job in testing.drain(advance=True)] == ["completed"]
    assert Entry.objects.count() == 1
    assert "ZeroDivisionError" in caplog.text


def test_checkpoint_in_atomic_task_is_rejected(db):
    task(name="both", atomic=True, takes_context=True)(lambda context: context.checkpoint("a", int)).enqueue()
    assert "has atomic=True" in testing.run_next().dead_letter.message


def test_cancel_of_mixed_jobs_ends_only_unfinished_ones(db, events):
    completed_job = add.enqueue(1)
    explode.enqueue()
    testing.drain()
    remaining_job, job = add.enqueue(2), add.using(run_after=60).enqueue(7)
    assert Job.objects.filter(task_name=add.name, payload__a=7, status="pending").cancel("Not needed.") == 1
    assert Job.objects.exclude(id=remaining_job.id).cancel() == 1
    assert (completed_job.cancel(), completed_job.status) == (False, "completed")
    assert (job.wait(0).status, job.error) == ("cancelled", "Not needed.")
    assert testing.drain(advance=True) == [remaining_job]


def test_cancel_of_running_job_prevents_retry(db):
    @task(takes_context=True)
    def cancel_then_fail(context):
        assert Job.objects.get(id=context.job_id).cancel()
        raise RuntimeError

    cancel_then_fail.enqueue()
    assert [(job.status, job.runs) for job in testing.drain(advance=True)] == [("cancelled", 1)]


def test_execute_with_failing_receiver_completes_job(db, events, caplog):
    def raise_error(**_):
        raise RuntimeError

    for signal in (signals.job_started, signals.job_completed):
        signal.connect(raise_error)
    add.enqueue(1)
    with caplog.at_level(logging.ERROR):
        assert testing.run_next().status == "completed"
    assert [(name, details["job"].status) for name, details in events] == [
        ("job_started", "running"),
        ("job_completed", "completed"),
    ]
    for signal in (signals.job_started, signals.job_completed):
        signal.disconnect(raise_error)


middleware_calls = []


class OuterMiddleware:
    def enqueue(self, calls, call_next):
        if any(call.arguments.get("value") == "forbidden" for call in calls):
            raise PermissionError
        return call_next([call.with_metadata(user="u1").using(priority=9) for call in calls])

    def run(self, context, call_next):
        middleware_calls.append(f"outer {context.metadata['user']}")
        return call_next(context)


class InnerMiddleware:
    def run(self, context, call_next):
        middleware_calls.append("inner")
        if context.tenant == "closed":
            raise PermanentError("The account is closed.")
        return call_next(context) * 10


def test_middleware_on_enqueue_and_run_is_called_outermost_first(db, configure):
    configure(MIDDLEWARE=[f"{__name__}.OuterMiddleware", f"{__name__}.InnerMiddleware"])
    assert add.enqueue(1).priority == 9
    async_add.enqueue_many([{"a": 2}])
    add.using(tenant="closed").enqueue(3)
    with pytest.raises(PermissionError):
        echo.enqueue("forbidden")
    assert [job.result or job.status for job in testing.drain()] == [20, 30, "failed"]
    assert middleware_calls == ["outer u1", "inner"] * 3


class FalsyError(Exception):
    def __len__(self):
        return 0


def test_acall_layers_with_falsy_error_raises_it():
    async def handler(context):
        raise FalsyError

    layers = (lambda context, call_next: call_next(context),)
    with pytest.raises(FalsyError):
        asyncio.run(middleware.acall_layers(layers, None, handler))
