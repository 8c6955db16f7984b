import random
from contextlib import suppress

import pytest
from django.db import transaction
from django.db.models import Sum

from django_flowq import Backoff, Flow, Job, QueueFull, enqueue_many, task, testing
from django_flowq.db.queries import depth_counter
from django_flowq.jobs.backpressure import BatchExceedsCapacity
from django_flowq.models import DepthChange
from tests.limits.support import run_in_thread
from tests.limits.tasks import bounded, one_per_key


@pytest.fixture
def set_capacity(configure):
    return lambda capacity, **rest: configure(QUEUES={"bounded": {"capacity": capacity, **rest}})


def enqueue_numbers(*numbers):
    return bounded.enqueue_many({"n": n} for n in numbers)


def get_numbers(status):
    return [job.payload["n"] for job in Job.objects.filter(status=status).order_by("id")]


def test_enqueue_over_capacity_raises_atomically_until_claim(worker, set_capacity):
    set_capacity(3)
    enqueue_numbers(0, 1)
    with pytest.raises(QueueFull, match="capacity of 3"):
        enqueue_numbers(2, 3)
    bounded.using(run_after=60).enqueue(4)
    with pytest.raises(QueueFull):
        bounded.enqueue(5)
    worker.claim(1)
    bounded.enqueue(6)
    assert get_numbers("pending") == [1, 4, 6]


@pytest.mark.parametrize("policy", ["error", "block"])
def test_enqueue_batch_larger_than_capacity_fails_permanently(db, set_capacity, policy):
    @task
    def produce() -> None:
        enqueue_numbers(7, 8, 9)

    set_capacity(2, on_full=policy)
    with pytest.raises(BatchExceedsCapacity, match="fewer at a time"):
        produce()
    produce.enqueue()
    assert [(job.status, job.runs) for job in testing.drain()] == [("failed", 1)]


def test_enqueue_duplicate_in_full_queue_returns_existing_job(db, set_capacity):
    set_capacity(1)
    keyed = one_per_key.using(queue_name="bounded")
    assert keyed.enqueue(1).id == keyed.enqueue(1).id


@pytest.mark.parametrize(
    ("policy", "kept", "dropped"), [("drop_oldest", [3, 4], [0, 1, 2]), ("drop_newest", [0, 1], [2, 3, 4])]
)
def test_drop_policy_cancels_jobs_and_emits_signal(
    transactional_db, set_capacity, events, policy, kept, dropped
):
    set_capacity(2, on_full=policy)
    enqueue_numbers(0)
    enqueue_numbers(1, 2, 3)
    last = bounded.enqueue(4)
    assert (get_numbers("pending"), get_numbers("cancelled")) == (kept, dropped)
    assert last.status == ("pending" if 4 in kept else "cancelled")
    dropped_jobs = [details["job"] for name, details in events if name == "job_dropped"]
    assert [(job.payload["n"], policy in job.error) for job in dropped_jobs] == [(n, True) for n in dropped]


def test_drop_oldest_drops_only_jobs_of_same_tenant(db, set_capacity):
    def calls(**numbers_by_tenant):
        return [bounded.using(tenant=name).prepare(n) for name, own in numbers_by_tenant.items() for n in own]

    set_capacity(4, on_full="drop_oldest")
    enqueue_numbers(0)
    enqueue_many(calls(quiet=[1], noisy=[2, 3, 4, 5]))
    assert get_numbers("pending") == [0, 1, 4, 5]
    enqueue_many(calls(noisy=[6], quiet=[7], new=[8]))
    assert get_numbers("pending") == [0, 5, 6, 7]


def test_full_queue_never_rejects_or_drops_retries_and_steps(worker, set_capacity):
    @task(queue_name="bounded")
    def flaky(n: int) -> None:
        raise ConnectionError

    set_capacity(1, on_full="drop_oldest")
    flaky.enqueue(0)
    worker.run(worker.claim())
    Flow.chain("steps", bounded.prepare(1)).start()
    bounded.enqueue(2)
    assert (get_numbers("retrying"), get_numbers("pending"), get_numbers("cancelled")) == ([0], [1], [2])


def test_block_policy_waits_for_capacity_or_times_out(transactional_db, worker, set_capacity):
    set_capacity(2, on_full="block", block_timeout=0.05)
    enqueue_numbers(0, 1)
    with pytest.raises(QueueFull, match="stayed so for"):
        bounded.enqueue(9)
    set_capacity(2, on_full="block", block_timeout=30)
    blocked = run_in_thread(lambda: enqueue_numbers(2, 3))
    with pytest.raises(TimeoutError):
        blocked.result(0.1)
    worker.claim(2)
    blocked.result(30)
    assert get_numbers("pending") == [2, 3]


def test_depth_counter_follows_every_transition_without_recount(worker, set_capacity, monkeypatch):
    @task(queue_name="bounded", concurrency=3, backoff=Backoff.fixed(0), max_attempts=2)
    def flaky(n: int) -> None:
        raise ConnectionError

    monkeypatch.setattr(
        depth_counter, "_recount_jobs", lambda name, counter_value, is_counter_valid: counter_value
    )
    set_capacity(8, on_full="drop_oldest")
    steps = [
        lambda: enqueue_numbers(1, 2, 3),
        lambda: flaky.enqueue(1),
        lambda: worker.run(worker.claim(1)),
        lambda: worker.release(worker.claim(2)),
        lambda: Job.objects.filter(payload__n=2).cancel(),
    ]
    for step in random.Random(5).choices(steps, k=60):
        step()
        summed = DepthChange.objects.aggregate(total=Sum("change"))["total"] or 0
        assert summed == Job.objects.exclude(stage=None).count()


def test_capacity_counts_jobs_enqueued_before_setting(db, set_capacity):
    enqueue_numbers(0, 1)
    set_capacity(2)
    with pytest.raises(QueueFull):
        bounded.enqueue(2)


def test_capacity_is_exact_for_concurrent_producers(transactional_db, set_capacity):
    def produce():
        for n in range(25):
            with suppress(QueueFull):
                bounded.enqueue(n)
        return one_per_key.enqueue(1).id

    set_capacity(70)
    assert len({future.result(60) for future in [run_in_thread(produce) for _ in range(5)]}) == 1
    assert Job.objects.filter(queue_name="bounded").count() == 70


@pytest.mark.postgres
def test_enqueue_in_open_transaction_blocks_no_other_producer(transactional_db, set_capacity):
    set_capacity(5)
    with transaction.atomic():
        bounded.enqueue(0)
        run_in_thread(lambda: bounded.enqueue(1)).result(10)
    assert get_numbers("pending") == [0, 1]
