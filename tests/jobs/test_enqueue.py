import inspect
from datetime import timedelta

import pytest
from asgiref.sync import async_to_sync, iscoroutinefunction
from django.db import IntegrityError, connection, transaction
from django.forms import model_to_dict
from django.utils import timezone
from psycopg import IsolationLevel

import django_flowq
from django_flowq import (
    InvalidOption,
    InvalidPayload,
    InvalidState,
    Job,
    JobNotCompleted,
    WaitTimeout,
    task,
    testing,
)
from django_flowq.db.querysets import InArray
from django_flowq.jobs import enqueue
from tests.jobs.tasks import add, async_add, echo


def test_task_called_directly_behaves_as_its_function():
    assert add(1, 2) == 3
    assert (add.__name__, add.name) == ("add", "tests.jobs.tasks.add")
    assert list(inspect.signature(add).parameters) == ["a", "b"]
    assert iscoroutinefunction(async_add)


def test_enqueue_returns_job_equal_to_stored_row(db):
    job = add.using(priority=3, tenant="acme", metadata={"a": 1}, run_after=60, timeout=None).enqueue(1)
    for returned in (job, add.enqueue(2)):
        assert model_to_dict(returned) == model_to_dict(Job.objects.get(id=returned.id))
    assert (job.status, job.payload, job.id.version) == ("pending", {"a": 1}, 7)


def test_enqueue_in_transaction_takes_effect_only_on_commit(transactional_db, events):
    with pytest.raises(ZeroDivisionError), transaction.atomic():
        add.enqueue(1)
        add.enqueue_many({"a": n} for n in range(50))
        raise ZeroDivisionError
    with transaction.atomic():
        job = add.enqueue(2)
        assert not events
    assert list(Job.objects.all()) == [job]
    assert [(name, details["job"]) for name, details in events] == [("job_enqueued", job)]


def test_enqueue_with_layered_options_prefers_using_then_task_then_defaults(db, configure):
    configure(TASK_DEFAULTS={"max_attempts": 2, "priority": 1, "queue_name": "site"})
    job = (
        task(name="layered", priority=5, queue_name="own")(lambda: None).using(queue_name=" call ").enqueue()
    )
    assert (job.max_attempts, job.priority, job.queue_name, job.timeout) == (2, 5, "call", 3600)


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"queue": "a"}, "queue: unknown option. Did you mean 'queue_name'"),
        ({"priority": "high"}, "priority: expected an integer"),
        ({"priority": 2**31}, "priority: expected a number from"),
        ({"max_attempts": 0}, "max_attempts"),
        ({"timeout": 0}, "timeout: expected a duration above zero"),
        ({"run_after": float("nan")}, "run_after"),
        ({"queue_name": "a\x00"}, "queue_name: expected printable"),
        ({"idempotency_key": "k" * 256}, "at most 255"),
        ({"idempotency_key": ""}, "non-empty"),
        ({"metadata": {"a": object()}}, "metadata: cannot be stored"),
        ({"backoff": 5}, "backoff: expected Backoff"),
    ],
)
def test_using_with_invalid_option_raises_naming_it(options, problem):
    with pytest.raises(InvalidOption, match=problem):
        add.using(**options)


async def handler(card):
    pass


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"atomic": True}, "need a sync handler"),
        ({"sensitive": ["crad"]}, "Did you mean 'card'"),
        ({"sensitive": "card"}, "expected a list"),
        ({"at_most_once": True, "max_attempts": 3}, "one attempt"),
        ({"fail_on": "ValueError"}, "exception classes"),
        ({"name": add.name}, "already called"),
        ({"max_retries": 3}, "unknown option"),
    ],
)
def test_task_with_invalid_option_raises_at_definition(options, problem):
    with pytest.raises(InvalidOption, match=problem):
        task(**options)(handler)


def test_drain_orders_by_priority_then_enqueue_order(db):
    for value, priority in [("c", 0), ("a", 5), ("e", -1), ("b", 5), ("d", 0)]:
        echo.using(priority=priority).enqueue(value)
    assert [job.result for job in testing.drain()] == list("abcde")


def test_enqueue_with_run_after_delays_job_and_clamps_past_time(db):
    echo.using(run_after=timedelta(hours=2)).enqueue("last")
    echo.using(run_after=timezone.now() + timedelta(hours=1)).enqueue("later")
    echo.enqueue("first")
    echo.using(run_after=timezone.now() - timedelta(days=1)).enqueue("second")
    assert [job.result for job in testing.drain(advance=3500)] == ["first", "second"]
    assert [job.result for job in testing.drain(advance=True)] == ["later", "last"]


def test_enqueue_with_idempotency_key_deduplicates_per_tenant_and_task(db):
    first = add.using(idempotency_key="k").enqueue(1)
    testing.drain()
    duplicate = add.using(idempotency_key="k").enqueue(2)
    assert (duplicate, duplicate.is_duplicate, first.is_duplicate, duplicate.result) == (
        first,
        True,
        False,
        2,
    )
    others = [
        add.using(idempotency_key="k", tenant="t").enqueue(1),
        echo.using(idempotency_key="k").enqueue(),
    ]
    assert not any(job.is_duplicate for job in others)
    assert Job.objects.count() == 3


@pytest.mark.parametrize("count", [0, 1, 11, 12, 1_100])
def test_enqueue_many_returns_ids_in_order(db, count):
    texts = [f'tab\t \\N "line"\n{n}' for n in range(count)]
    ids = echo.enqueue_many({"value": text} for text in texts)
    assert list(Job.objects.order_by("id").values_list("id", "payload")) == [
        (job_id, {"value": text}) for job_id, text in zip(ids, texts, strict=True)
    ]


def test_enqueue_many_with_mixed_calls_deduplicates_repeated_keys(db):
    earlier = add.using(idempotency_key="old").enqueue(0)
    keyed = [add.using(idempotency_key=key).prepare(n) for n, key in enumerate(["z", "old", "z", "a"])]
    ids = django_flowq.enqueue_many([*keyed, echo.using(run_after=60).prepare(), *[echo.prepare()] * 20])
    assert (ids[1], ids[2]) == (earlier.id, ids[0])
    assert Job.objects.get(id=ids[0]).payload == {"a": 0}
    assert len(testing.drain()) == 23
    assert [job.id for job in testing.drain(advance=True)] == [ids[4]]


def test_enqueue_many_with_shared_idempotency_key_is_rejected(db):
    with pytest.raises(InvalidOption, match="all but the first"):
        add.using(idempotency_key="payroll").enqueue_many([{"a": 1}, {"a": 2}])
    assert not Job.objects.exists()


def test_save_of_stale_job_requires_update_fields(db):
    job = add.enqueue(1)
    testing.drain()
    job.metadata = {"seen": True}
    with pytest.raises(InvalidState, match="update_fields"):
        job.save()
    job.save(update_fields=["metadata"])
    assert testing.drain() == []
    assert Job.objects.get().metadata == {"seen": True}


def test_save_of_stale_workflow_step_or_schedule_requires_update_fields(db):
    workflow = django_flowq.Flow.chain("one", add.prepare(1)).start()
    for stale in (workflow, workflow.steps.get(), add.schedule("often", every=60, payload={"a": 1})):
        with pytest.raises(InvalidState, match="update_fields"):
            stale.save()


def test_enqueue_many_with_invalid_call_rolls_back_to_savepoint(db, monkeypatch):
    monkeypatch.setattr(enqueue, "_CALLS_PER_CHUNK", 20)
    with pytest.raises(InvalidPayload, match="argument 'a'"):
        add.enqueue_many({"a": n if n < 70 else "bad"} for n in range(100))
    assert not Job.objects.exists()


def test_enqueue_many_with_querying_generator_inserts_all_jobs(db, monkeypatch):
    monkeypatch.setattr(enqueue, "_CALLS_PER_CHUNK", 20)
    ids = add.enqueue_many({"a": Job.objects.count()} for _ in range(60))
    assert len(ids) == Job.objects.count() == 60


def test_async_methods_enqueue_cancel_and_wait(db):
    async def call_async_methods():
        job = await add.aenqueue(1)
        ids = await add.aenqueue_many([{"a": 2}]) + await django_flowq.aenqueue_many([add.prepare(3)])
        assert await job.acancel()
        assert await Job.objects.filter(id__in=ids).acancel() == 2
        return await job.await_(1)

    assert async_to_sync(call_async_methods)().status == "cancelled"


def test_wait_inside_inserting_transaction_raises_immediately(transactional_db):
    with transaction.atomic():
        add.enqueue(1)
        with pytest.raises(InvalidState, match="while this transaction is open"):
            Job.objects.get().wait()
    job = Job.objects.get()
    with pytest.raises(WaitTimeout):
        job.wait(timeout=0.01)
    with pytest.raises(JobNotCompleted, match="is pending"):
        _ = job.return_value


@pytest.mark.postgres
def test_wait_under_snapshot_isolation_raises_immediately(transactional_db, monkeypatch):
    job = add.enqueue(1)
    monkeypatch.setitem(
        connection.settings_dict["OPTIONS"], "isolation_level", IsolationLevel.REPEATABLE_READ
    )
    with transaction.atomic(), pytest.raises(InvalidState, match="while this transaction is open"):
        job.wait(0)


@pytest.mark.parametrize(
    "change",
    [{"status": "running"}, {"status": "completed"}, {"status": "odd"}, {"stage": None}, {"max_attempts": 0}],
)
def test_update_to_invalid_state_violates_constraint(db, change):
    add.enqueue(1)
    with pytest.raises(IntegrityError), transaction.atomic():
        Job.objects.update(**change)


@pytest.mark.sqlite
def test_filter_with_in_array_uses_primary_key(db):
    assert "SEARCH flowq_job" in Job.objects.filter(InArray("id", [add.enqueue(1).id])).explain()


def test_enqueue_many_with_many_keyed_calls_preserves_order(db):
    ids = django_flowq.enqueue_many(add.using(idempotency_key=str(-n)).prepare(n) for n in range(1_100))
    assert list(Job.objects.order_by("run_after", "id").values_list("id", flat=True)) == ids
