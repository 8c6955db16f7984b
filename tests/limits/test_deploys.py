"""Jobs that are waiting while the code or the settings change."""

import pytest

from django_flowq import TENANT, Attempt, Concurrency, DeadLetter, Job, QueueFull, RateLimit, batch_task, task
from django_flowq.db import database
from django_flowq.limits import key_scanner
from django_flowq.models.job import Stage
from django_flowq.tasks import registry
from django_flowq.testing import drain
from tests.limits.tasks import bounded

NAME = "tests.limits.test_deploys.work"


def deploy(decorator, handler, **options):
    registry.tasks.pop(NAME, None)
    return decorator(name=NAME, **options)(handler)


def handle_item(item: int) -> None: ...


def handle_batch(items: list[int]) -> None: ...


def test_throttled_jobs_are_released_after_rate_limit_is_removed(worker, advance_clock, monkeypatch):
    monkeypatch.setattr(key_scanner, "_MIN_KEY_BATCH_SIZE", 1)
    deploy(task, handle_item, rate_limit=RateLimit(1, per=30 * 86_400, key="item")).enqueue_many(
        [{"item": 1}] * 3
    )
    worker.run(worker.claim())
    assert worker.claim(1) == []
    deploy(task, handle_item)
    throttled = Job.objects.filter(stage=Stage.THROTTLED)
    assert ["rate limit" in job.waiting_reason for job in throttled] == [True, True]
    advance_clock(15 * 60 + 1)
    assert len(worker.claim()) == 2


def test_added_limit_applies_to_queued_and_counts_running_jobs(worker):
    deploy(task, handle_item).enqueue_many({"item": n} for n in range(8))
    assert len(worker.claim(1)) == 1
    deploy(task, handle_item, concurrency=3)
    assert len(worker.claim(2) + worker.claim()) == 2
    assert Job.objects.filter(stage=Stage.LIMITED).count() == 5


def test_added_default_limit_applies_to_delayed_jobs(db, configure):
    deploy(task, handle_item).using(run_after=60, tenant="a").enqueue_many({"item": n} for n in range(3))
    configure(TASK_DEFAULTS={"rate_limit": RateLimit(2, per=3_600, key=TENANT)})
    assert len(drain(advance=120)) == 2


def test_changed_key_function_applies_to_jobs_that_the_old_key_blocks(worker):
    old_task = deploy(task, handle_item, concurrency=Concurrency(1, key=lambda item: item % 1))
    job_ids = old_task.enqueue_many({"item": n} for n in range(9))
    assert len(worker.claim()) == 1
    deploy(task, handle_item, concurrency=Concurrency(1, key=lambda item: item % 3))
    assert sorted(run.id for run in worker.claim()) == job_ids[1:3]


def test_job_from_producer_with_old_code_does_not_start_under_its_old_key(worker):
    old_task = deploy(task, handle_item, concurrency=Concurrency(1, key="item"))
    deploy(task, handle_item, concurrency=Concurrency(1, key=TENANT)).enqueue_many([{"item": 0}] * 2)
    assert len(worker.claim()) == 1
    old_task.enqueue_many({"item": n} for n in range(1, 30))
    assert worker.claim() + worker.claim() == []
    assert Job.objects.values("gate").distinct().count() == 1


def test_job_without_signature_keeps_its_key_and_starts_in_the_first_claim(worker):
    job = deploy(task, handle_item, concurrency=Concurrency(2, key="item")).enqueue(1)
    Job.objects.update(traits=None)
    assert [run.gate for run in worker.claim()] == [job.gate]


def test_items_of_former_batch_task_each_take_a_slot(worker):
    deploy(batch_task, handle_batch, size=5, concurrency=2).enqueue_many({"item": n} for n in range(9))
    deploy(task, handle_item, concurrency=2)
    assert sum(len(worker.claim()) for _ in range(5)) == 2


@pytest.mark.parametrize("first_worker", ["old", "new"])
def test_ordered_key_with_a_worker_that_lacks_the_task_runs_in_order(
    worker, advance_clock, monkeypatch, first_worker
):
    started_items = []

    def record_item(item: int) -> None:
        started_items.append(item)

    monkeypatch.setattr(key_scanner, "_cursors", {})
    new_task = deploy(task, record_item, concurrency=1)
    new_task.enqueue_many({"item": item} for item in range(40))
    if first_worker == "new":
        worker.run(worker.claim())
    for _ in range(60):
        with monkeypatch.context() as old_code:
            old_code.delitem(registry.tasks, NAME)
            worker.run(worker.claim(8))
        advance_clock(1)
        worker.run(worker.claim(8))

    assert started_items == list(range(40))
    assert 0 < Attempt.objects.filter(outcome="handler_missing").count() < 10


def test_ordered_key_with_no_worker_that_has_the_task_is_dead_lettered_in_order(
    worker, advance_clock, monkeypatch
):
    monkeypatch.setattr(key_scanner, "_cursors", {})
    job_ids = deploy(task, handle_item, concurrency=1).enqueue_many([{"item": 1}] * 2)
    del registry.tasks[NAME]
    for _ in range(4):
        worker.run(worker.claim())
        advance_clock(3_601)
    letters = DeadLetter.objects.filter(reason="handler_not_found").order_by("id")
    assert [letter.job_id for letter in letters] == job_ids


def test_new_capacity_applies_while_first_recount_is_locked(db, configure, monkeypatch):
    bounded.enqueue_many({"n": n} for n in range(3))
    configure(QUEUES={"bounded": {"capacity": 3}})
    monkeypatch.setattr(database.get_backend(), "try_acquire_lock", lambda name: False)
    with pytest.raises(QueueFull):
        bounded.enqueue(3)
