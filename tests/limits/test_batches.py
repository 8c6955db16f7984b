from dataclasses import dataclass
from decimal import Decimal

import pytest

from django_flowq import (
    DeadLetter,
    InvalidPayload,
    Job,
    JobCancelled,
    PermanentError,
    Retry,
    batch_task,
    testing,
)
from django_flowq.db.records import expand_batches
from django_flowq.jobs import cancel, execute, finalize
from tests.app.models import Entry, Person


@dataclass
class Event:
    amount: Decimal


def get_statuses():
    return list(Job.objects.order_by("id").values_list("status", flat=True))


def test_full_batches_run_immediately_and_remainder_after_wait(db, advance_clock):
    sizes = []

    @batch_task(size=3, wait=60)
    def record(events: list[Event]) -> list[Decimal | Exception]:
        sizes.append(len(events))
        return [event.amount * 2 for event in events]

    jobs = [record.enqueue(Event(Decimal(n))) for n in range(7)]
    with pytest.raises(InvalidPayload, match="item"):
        record.enqueue("no event")
    testing.drain()
    assert sizes == [3, 3]
    assert "1 of 3 items" in jobs[6].waiting_reason
    advance_clock(61)
    testing.drain()
    assert [job.return_value for job in Job.objects.order_by("id")] == [Decimal(2 * n) for n in range(7)]


@pytest.mark.parametrize("atomic", [False, True])
def test_item_outcomes_fail_or_retry_only_their_items(db, atomic):
    @batch_task(size=4, atomic=atomic)
    def greet(people: list[Person]):
        Entry.objects.create(label=str(len(people)))
        return {0: PermanentError("no"), 2: Retry(after=60)}

    people = [Person.objects.create(username=str(n)) for n in range(4)]
    greet.enqueue_many({"item": person} for person in people)
    people[1].delete()
    testing.drain()
    assert get_statuses() == ["failed", "failed", "completed", "retrying"]
    assert Entry.objects.get().label == "3"


@pytest.mark.parametrize(
    ("error", "attempts"), [(ValueError, 10), (PermanentError, 10), (ConnectionError, 2)]
)
def test_batch_with_one_failing_item_dead_letters_only_that_item(db, error, attempts):
    @batch_task(size=20, wait=0, max_attempts=attempts)
    async def record(numbers: list[int]) -> None:
        if 13 in numbers:
            raise error

    record.enqueue_many({"item": n} for n in range(20))
    testing.drain(advance=True)
    assert [letter.job.payload for letter in DeadLetter.objects.all()] == [{"item": 13}]
    assert get_statuses().count("completed") == 19


def test_batch_counts_as_one_call_and_has_one_tenant(worker):
    @batch_task(size=3, wait=0, concurrency=2)
    def record(numbers: list[int]) -> None: ...

    for tenant in "aabbbb":
        record.using(tenant=tenant).enqueue(1)
    calls = [[job.tenant for job in expand_batches([run])] for _ in range(3) for run in worker.claim(1)]
    assert calls == [["a", "a"], ["b", "b", "b"]]


def test_batch_of_one_item_takes_a_slot(worker):
    @batch_task(size=1, concurrency=3)
    def record(numbers: list[int]) -> None: ...

    record.enqueue_many({"item": n} for n in range(9))
    assert sum(len(worker.claim()) for _ in range(5)) == 3


@pytest.mark.parametrize("position", [0, 2])
def test_cancel_item_interrupts_batch_without_using_attempts(worker, position):
    @batch_task(size=3)
    def record(numbers: list[int]) -> None: ...

    jobs = [record.enqueue(n) for n in range(6)]
    (run,), (_other_batch,) = worker.claim(), worker.claim()
    assert jobs[position].cancel("Not this one.")
    stopped = cancel.get_jobs_to_cancel([worker.owner.id])
    assert sorted(stopped) == [(worker.owner.id, job.id) for job in jobs[:3]]
    run.interruption = JobCancelled
    execute.set_failure(run, JobCancelled())
    finalize.finalize_jobs(worker.owner, expand_batches([run]))
    assert get_statuses()[:3] == ["cancelled" if n == position else "pending" for n in range(3)]
    assert set(Job.objects.values_list("failures", flat=True)) == {0}
    assert Job.objects.get(status="cancelled").error == "Not this one."


@pytest.mark.parametrize(
    ("error", "expected"), [(None, ["completed"] * 2), (ConnectionError, ["retrying", "cancelled"])]
)
def test_cancel_after_batch_finishes_only_prevents_retry(worker, error, expected):
    @batch_task(size=2)
    def record(numbers: list[int]) -> None:
        if error:
            raise error

    _, second = record.enqueue(1), record.enqueue(2)
    runs = worker.claim()
    assert second.cancel()
    worker.run(runs)
    assert get_statuses() == expected


def test_batch_with_wrong_outcome_count_fails_without_retry(db):
    @batch_task(size=2)
    def record(numbers: list[int]):
        return ["just one"]

    record.enqueue_many({"item": n} for n in range(2))
    assert [(job.runs, "outcome for each" in job.error) for job in testing.drain()] == [(1, True)] * 2
