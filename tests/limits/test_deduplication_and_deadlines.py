from unittest import mock

import pytest
from django.db import transaction

from django_flowq import (
    Concurrency,
    DeadLetter,
    Debounce,
    Flow,
    InvalidState,
    Job,
    PermanentError,
    RateLimit,
    Unique,
    enqueue_many,
    task,
    testing,
)
from django_flowq.events import wait
from django_flowq.limits import key_scanner
from django_flowq.models.job import Stage
from tests.limits.tasks import one_per_key


def test_unique_keeps_one_unfinished_job_per_key_and_tenant(worker):
    first = one_per_key.enqueue(1, n=1)
    runs = worker.claim()
    repeat = one_per_key.enqueue(1, n=2)
    assert (repeat.id, repeat.is_duplicate, repeat.payload["n"]) == (first.id, True, 1)
    a, b, c = one_per_key.enqueue_many({"key": key} for key in (2, 1, 2))
    assert (a, b) == (c, first.id)
    assert not one_per_key.using(tenant="other").enqueue(1).is_duplicate
    worker.run(runs)
    assert not one_per_key.enqueue(1).is_duplicate


def test_replay_and_step_ignore_unique_key(db):
    @task(unique=Unique())
    def job(n: int = 1) -> None:
        raise PermanentError

    job.enqueue()
    testing.drain()
    existing = job.enqueue()
    assert job.enqueue(1).id == existing.id
    DeadLetter.objects.all().replay()
    flow = Flow("f")
    flow.step("only", job.prepare())
    flow.start()
    assert Job.objects.filter(status="pending").count() == 3


@pytest.fixture
def reindex():
    @task(debounce=Debounce(1000, key="doc", max_wait=2500))
    def reindex(doc: int, version: int) -> int:
        return version

    return reindex


def test_debounce_runs_last_payload_within_max_wait(db, reindex, advance_clock):
    ids = set(reindex.enqueue_many({"doc": 1, "version": n} for n in range(3)))
    assert Job.objects.get().payload["version"] == 2
    for version in (3, 4, 5):
        advance_clock(800)
        assert testing.drain() == []
        ids.add(reindex.enqueue(1, version).id)
    assert "debounced" in Job.objects.get().waiting_reason
    advance_clock(150)
    assert [(job.id, job.result) for job in testing.drain()] == [(*ids, 5)]


def test_debounce_during_run_adds_one_run_despite_crash(create_worker, reindex, advance_clock):
    crashing_worker, worker = create_worker(), create_worker()
    reindex.enqueue(1, 1)
    advance_clock(1100)
    assert len(crashing_worker.claim()) == 1
    assert [reindex.enqueue(1, version).is_duplicate for version in (2, 3)] == [False, True]
    advance_clock(1100)
    assert worker.claim() == []
    crashing_worker.crash()
    assert [job.result for job in testing.drain()] == [1, 3]


def test_debounce_keeps_last_payload_regardless_of_insert_order(db, reindex):
    enqueue_many(reindex.using(idempotency_key=key).prepare(1, n) for n, key in enumerate("cba"))
    assert Job.objects.get().payload["version"] == 2


def test_debounce_applies_limit_key_of_last_payload(worker):
    @task(debounce=Debounce(0, key="doc"), concurrency=Concurrency(1, key="account"))
    def index(doc: int, account: str) -> None: ...

    for doc, account in ((1, "a"), (2, "b"), (2, "a")):
        index.enqueue(doc, account)
    assert len(worker.claim()) == 1


def test_debounce_with_new_limit_key_releases_throttled_job(worker, monkeypatch):
    @task(debounce=Debounce(0, key="doc"), rate_limit=RateLimit(1, per=60, key="account"))
    def index(doc: int, account: str) -> None: ...

    monkeypatch.setattr(key_scanner, "_MIN_KEY_BATCH_SIZE", 1)
    index.enqueue(1, "a")
    worker.run(worker.claim())
    job = index.enqueue(2, "a")
    assert (worker.claim(1), Job.objects.get(id=job.id).stage) == ([], Stage.THROTTLED)
    index.enqueue(2, "b")
    assert [run.id for run in worker.claim()] == [job.id]


@task(name="limits.urgent", start_by=8000)
def urgent() -> None: ...


def test_start_by_escalates_priority_and_then_dead_letters(worker, advance_clock):
    job, history = urgent.using(priority=1).enqueue(), []
    for seconds in (3800, 300, 2000, 1000, 1000):
        advance_clock(seconds)
        worker.run_maintenance()
        job.refresh_from_db()
        history.append((job.priority, job.status))
    assert history == [*((priority, "pending") for priority in (1, 11, 101, 1001)), (1001, "failed")]
    assert DeadLetter.objects.get().reason == "deadline_missed"


def test_claim_before_maintenance_starts_no_late_job(worker, advance_clock):
    @task(start_by=500, if_late="run")
    def lenient() -> None: ...

    urgent.enqueue()
    lenient_job = lenient.enqueue()
    advance_clock(10_000)
    worker.run_maintenance = lambda: None
    assert [run.id for run in worker.claim() + worker.claim()] == [lenient_job.id]
    assert DeadLetter.objects.get().job.task_name == urgent.name


def test_start_by_counts_from_due_time_and_skips_retries(db):
    @task(start_by=500, takes_context=True)
    def flaky(context) -> None:
        if context.attempt == 1:
            raise ConnectionError

    flaky.using(run_after=3600).enqueue()
    assert [(job.status, job.runs) for job in testing.drain(advance=True)] == [("completed", 2)]


def test_enqueue_unique_while_existing_job_is_cancelled_creates_job_after_it(transactional_db, worker):
    first = one_per_key.enqueue(1, n=1)
    runs = worker.claim()
    first.cancel()
    # The worker finishes the run while the enqueue waits for it.
    with mock.patch.object(wait.time, "sleep", lambda seconds: worker.run(runs)):
        second = one_per_key.enqueue(1, n=2)
    assert (second.is_duplicate, second.status, second.payload["n"]) == (False, "pending", 2)
    assert Job.objects.get(id=first.id).is_finished


def test_enqueue_unique_in_transaction_that_cancels_existing_job_raises(transactional_db, worker):
    first = one_per_key.enqueue(1, n=1)
    worker.claim()
    with pytest.raises(InvalidState, match=r"being cancelled.*transaction is open"), transaction.atomic():
        first.cancel()
        one_per_key.enqueue(1, n=2)
