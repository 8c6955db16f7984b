"""Types survive checkpoints, replays, schedules, keys and deploys."""

import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from decimal import Decimal
from pathlib import Path
from typing import Any

import pytest
from asgiref.sync import async_to_sync
from django.db import connection, transaction
from django.utils import timezone

from django_flowq import Debounce, InvalidPayload, Job, PermanentError, Unique, batch_task, task, testing
from django_flowq.db.queries import insert as insert_queries
from django_flowq.db.queries.insert import insert_batches
from django_flowq.db.queries.limits import DEBOUNCE_PREFIX, UNIQUE_PREFIX
from django_flowq.jobs import enqueue
from django_flowq.schedules import save
from django_flowq.tasks import key_digest
from django_flowq.testing import FakeContext
from tests.app.models import Entry, Person
from tests.tasks.test_arguments import Line
from tests.values.test_codec import Box, Invoice, Level, Point

pytestmark = pytest.mark.django_db


def test_checkpoint_without_annotation_keeps_type_on_retry_and_replay():
    seen = []

    @task(takes_context=True, max_attempts=2)
    def charge(context, fee):
        amount = context.checkpoint("amount", lambda: Decimal("19.90")) * 2
        seen.append((amount + fee, context.checkpoint("at", timezone.now)))
        raise ConnectionError

    charge.enqueue(Decimal(1))
    testing.drain(advance=True)[-1].dead_letter.replay()
    testing.run_next()
    assert seen == [(Decimal("40.80"), seen[0][1])] * 3
    assert type(seen[0][1]) is datetime


def test_checkpoint_name_used_twice_in_run_fails_before_calling_function():
    sent = []

    @task(takes_context=True)
    def notify(context):
        for recipient in ("a", "b"):
            context.checkpoint("send", lambda recipient=recipient: sent.append(recipient))

    notify.enqueue()
    assert "'send' is used twice" in testing.run_next().dead_letter.message
    assert sent == ["a"]


def test_acheckpoint_name_in_progress_is_refused():
    context = FakeContext()
    with pytest.raises(PermanentError, match="used twice"):
        async_to_sync(context.acheckpoint)("send", lambda: context.acheckpoint(" send", list))


def test_checkpoint_name_after_error_or_rollback_is_usable_again():
    @task(takes_context=True)
    def book(context):
        with pytest.raises(ZeroDivisionError):
            context.checkpoint("row", lambda: 1 / 0)
        with transaction.atomic():
            context.checkpoint("row", Entry.objects.create, atomic=True)
            transaction.set_rollback(True)
        return context.checkpoint("row", Entry.objects.create, atomic=True)

    book.enqueue()
    assert testing.run_next().return_value == Entry.objects.get()


def test_replay_with_corrected_payload_keeps_types_and_protects_instances():
    seen = []

    @task
    def pay(entry, amount):
        seen.append((entry, amount))
        raise PermanentError

    entry, other = Entry.objects.create(), Entry.objects.create()
    pay.enqueue(entry, Decimal(100))
    letter = testing.run_next().dead_letter
    with pytest.raises(InvalidPayload, match="argument 'entry'"):
        letter.replay({"entry": other.pk, "amount": "10"})
    letter.replay({"entry": entry.pk, "amount": "10"})
    testing.run_next()
    assert seen[1] == (entry, Decimal(10))


def test_schedule_payload_keeps_types_after_edit_as_json():
    echo = task(name="echo_amount")(lambda amount: amount)
    echo.schedule("fees", every=60, payload={"amount": Decimal(1)})
    save.save_schedule("fees", "echo_amount", every=60, payload={"amount": "2"})
    assert testing.drain(schedules=True, advance=61)[0].return_value == Decimal(2)


def test_debounce_replacement_takes_types_of_last_call():
    echo = task(name="echo_last", debounce=Debounce(5, key=lambda: "all"))(lambda value: value)
    for values in ([Decimal(1), "2"], ["1", Decimal(2)]):
        for value in values:
            echo.enqueue(value)
        (job,) = testing.drain(advance=True)
        assert repr(job.return_value) == repr(values[-1])


def test_batch_items_and_outcomes_keep_their_types():
    @batch_task(size=2)
    def double(items):
        return [item * 2 for item in items]

    double.enqueue_many([{"item": Decimal("1.5")}, {"item": "1.5"}])
    testing.drain(advance=True)
    assert [job.return_value for job in Job.objects.order_by("id")] == [Decimal(3), "1.51.5"]


@pytest.mark.parametrize(
    "limit", [{"unique": Unique()}, {"debounce": Debounce(5)}], ids=["unique", "debounce"]
)
def test_key_of_different_values_differs(limit):
    index = task(name="index", **limit)(lambda target: None)
    targets = [
        *(Entry.objects.create(id=1), Person.objects.create(id=1), 1, "1", True, "True", Level.LOW, None),
        *([], {}, (), set(), [1], (1,), {1}, {"str": 1}, ["1"], b"a", "YQ==", Path("a"), "a"),
        *(Box(1), Box("1"), {"content": 1}, Point(Decimal(1), 2), (1, 2), Invoice(grandTotal=1)),
    ]
    job_ids = index.enqueue_many({"target": each} for each in targets)
    assert len(set(job_ids)) == len(targets)
    assert index.enqueue_many({"target": each} for each in targets) == job_ids


@pytest.mark.parametrize(
    ("limit", "prefix"), [({"unique": Unique()}, UNIQUE_PREFIX), ({"debounce": Debounce(5)}, DEBOUNCE_PREFIX)]
)
def test_key_of_job_stored_without_types_holds_for_its_value_only(limit, prefix):
    @task(name="index_target", **limit)
    def index(target: Entry | Person): ...

    entry, person = Entry.objects.create(id=1), Person.objects.create(id=1)
    stored = index.enqueue(entry)
    Job.objects.update(
        payload_types=None,
        unique_key=prefix + key_digest.compute_digest("index_target", "", [("target", "1")]),
    )
    assert index.enqueue(entry) == stored
    assert not index.enqueue(person).is_duplicate


def define_version(func):
    func.__qualname__ = "ship"
    return task(name="ship", max_attempts=1)(func)


def test_worker_meeting_new_optional_argument_waits_for_new_worker():
    new = define_version(lambda order, express=False: express)
    new.enqueue(1, express=True)
    define_version(lambda order: None)
    job = testing.run_next()
    assert (job.status, job.failures, job.attempts.get().outcome) == ("pending", 0, "handler_missing")
    assert "no argument 'express'" in job.error
    define_version(new.func)
    assert testing.drain(advance=True)[0].return_value is True


def test_worker_lacking_described_class_waits_and_then_dead_letters(monkeypatch):
    @task
    def price(line: Any): ...

    price.enqueue(Line(Decimal(1)))
    monkeypatch.delattr("tests.tasks.test_arguments.Line")
    assert testing.run_next().status == "pending"
    letter = testing.drain(advance=True)[-1].dead_letter
    assert (letter.reason, "test_arguments:Line" in letter.message) == ("handler_not_found", True)


def test_handler_enqueueing_unknown_argument_fails():
    target = task(name="target")(lambda: None)
    task(name="caller")(lambda: target.enqueue(typo=1)).enqueue()
    assert testing.run_next().dead_letter.reason == "non_retryable"


@pytest.mark.postgres
@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize("keyed_calls_per_chunk", [1000, 20], ids=["one chunk", "several chunks"])
def test_enqueue_many_of_same_keys_in_opposite_orders_both_succeed(monkeypatch, keyed_calls_per_chunk):
    monkeypatch.setattr(enqueue, "_CALLS_PER_CHUNK", 10)
    monkeypatch.setattr(enqueue, "_KEYED_CALLS_PER_CHUNK", keyed_calls_per_chunk)
    sync = task(name="sync", unique=Unique())(lambda number: None)
    insert, barrier = insert_batches, threading.Barrier(2)

    def insert_and_overlap(*args):
        """Let the other producer insert too, unless it is correctly blocked."""
        outcome = insert(*args)
        try:
            barrier.wait(0.5)
        except threading.BrokenBarrierError:
            barrier.abort()
        return outcome

    def produce(numbers):
        try:
            return sync.enqueue_many({"number": number} for number in numbers)
        finally:
            connection.close()

    monkeypatch.setattr(insert_queries, "insert_batches", insert_and_overlap)
    with ThreadPoolExecutor() as pool:
        ascending, descending = pool.map(produce, [range(40), range(39, -1, -1)])
    assert ascending == descending[::-1]
    assert Job.objects.count() == 40
