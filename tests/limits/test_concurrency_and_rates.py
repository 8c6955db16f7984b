import json
import time

import pytest
from django.db import connection
from hypothesis import given
from hypothesis import strategies as st

from django_flowq import (
    Backoff,
    Concurrency,
    InvalidOption,
    InvalidPayload,
    Job,
    RateLimit,
    batch_task,
    pause_queue,
    remote_task,
    resume_queue,
    task,
    testing,
)
from django_flowq.db import query_cache
from django_flowq.db.partitions import Partition
from django_flowq.db.queries import limits
from django_flowq.db.queries.claim import ClaimScope
from django_flowq.jobs import claim
from django_flowq.limits import rate_limits
from django_flowq.models import RateWindow
from django_flowq.models.job import ExecutorType, Stage
from django_flowq.tasks import registry
from tests.app.models import Person


def get_arguments(runs, name):
    return [json.loads(run.payload)[name] for run in runs]


def test_concurrency_limit_spans_workers_and_crash_frees_slots(create_worker):
    @task(concurrency=Concurrency(2, key="key"))
    def job(key: str) -> None: ...

    job.enqueue_many({"key": key} for key in "aaaaabb")
    first, second = create_worker(), create_worker()
    assert sorted(get_arguments(first.claim(), "key")) == list("aabb")
    assert second.claim() == []
    held = Job.objects.filter(status="pending")
    assert [(row.runs, row.waiting_reason) for row in held] == [
        (0, "Its concurrency limit of 2 is in use.")
    ] * 3
    first.crash()
    assert sorted(get_arguments(second.claim(), "key")) == list("aabb")


def test_named_limit_is_shared_across_tasks_queues_and_key_types(worker):
    @task(concurrency=Concurrency(1, key="person", name="account"), queue_name="z")
    def first(person: Person) -> None: ...

    @task(concurrency=Concurrency(1, key=lambda order: order["owner"], name="account"), queue_name="a")
    def second(order: dict, note: str = "") -> None: ...

    person = Person.objects.create()
    ahead, behind = first.enqueue(person), second.enqueue({"owner": str(person.pk)})
    runs = worker.claim()
    assert [run.id for run in runs] == [ahead.id]
    assert str(ahead.id) in behind.waiting_reason
    worker.run(runs)
    assert [run.id for run in worker.claim()] == [behind.id]


@pytest.mark.parametrize(("ordered", "expected"), [(True, [0, 0, 1, 2]), (False, [0, 1, 2, 0])])
def test_retry_blocks_later_jobs_only_if_ordered(db, ordered, expected):
    ran = []

    @task(concurrency=Concurrency(1, ordered=ordered), backoff=Backoff.fixed(60))
    def job(n: int) -> None:
        ran.append(n)
        if len(ran) == 1:
            raise ConnectionError

    job.enqueue_many({"n": n} for n in range(3))
    testing.drain(advance=True)
    assert ran == expected


def test_claim_rotates_keys_within_priority(db):
    ran = []

    @task(concurrency=Concurrency(5, key="key"))
    def job(key: str) -> None:
        ran.append(key)

    job.enqueue_many({"key": key} for key in "aaaabbc")
    job.using(priority=1).enqueue("p")
    testing.drain()
    assert "".join(ran) == "pabcabaa"


def test_claim_reaches_keys_beyond_first_page(worker):
    @task(concurrency=Concurrency(1, key="key"))
    def job(key: int) -> None: ...

    job.enqueue_many({"key": n % 150} for n in range(300))
    keys = []
    while runs := worker.claim(40):
        keys += get_arguments(runs, "key")
    assert sorted(keys) == list(range(150))


def test_remote_claim_obeys_limit_and_tenant(worker):
    job = remote_task("tests.limits.test_remote", concurrency=2)
    for tenant in "abbb":
        job.using(tenant=tenant).enqueue()
    assert [run.tenant for run in worker.claim(runner=ExecutorType.REMOTE, lease_seconds=30, tenant="b")] == [
        "b",
        "b",
    ]
    assert worker.claim(runner=ExecutorType.REMOTE, lease_seconds=30) == []
    assert Job.objects.exclude(lease_expires_at=None).count() == 2


def test_isolated_partition_is_active_only_with_eligible_job(worker):
    @task(concurrency=1, at_most_once=True)
    def job() -> None: ...

    job.enqueue_many([{}, {}])
    assert len(worker.claim(runner=ExecutorType.ISOLATED)) == 1
    assert claim.get_active_partitions([ExecutorType.ISOLATED]) == set()


def test_scheduled_job_has_limit_key_of_its_task(db):
    @task(concurrency=Concurrency(1, key="account"))
    def limited(account: int) -> None: ...

    limited.schedule("acme", every=60, payload={"account": 7})
    (job,) = testing.drain(schedules=True, advance=61)
    assert job.gate == limited.enqueue(7).gate is not None


def test_rate_limit_counts_per_key_and_window_expires(worker, advance_clock):
    @task(rate_limit=RateLimit(2, per=600, key="key"))
    def job(key: str) -> None: ...

    job.enqueue_many({"key": key} for key in "aaaaab")
    runs = worker.claim()
    assert sorted(get_arguments(runs, "key")) == list("aab")
    worker.run(runs)
    advance_clock(550)
    assert worker.claim() == []
    assert "2 per 600 s is used up" in Job.objects.filter(status="pending").first().waiting_reason
    advance_clock(60)
    assert get_arguments(worker.claim(), "key") == list("aa")


def test_release_removes_start_from_rate_window(transactional_db, worker):
    @task(rate_limit=RateLimit(2, per=3600))
    def job() -> None: ...

    job.enqueue_many([{}] * 5)
    worker.release(worker.claim()[1:])
    assert len(worker.claim()) == 1


def test_rate_limit_with_slow_claim_counts_start_no_earlier(transactional_db, worker, monkeypatch):
    @task(rate_limit=RateLimit(1, per=1))
    def job() -> None: ...

    def claim_slowly(*args, claim_listed_jobs=limits.claim_listed_jobs):
        runs = claim_listed_jobs(*args)
        time.sleep(0.05)
        return runs

    monkeypatch.setattr(limits, "claim_listed_jobs", claim_slowly)
    job.enqueue()
    (run,) = worker.claim()
    started_at, run.started_ns = time.time(), time.monotonic_ns()
    worker.run([run])
    assert RateWindow.objects.get().expires >= started_at + 0.98


def test_drain_advances_to_each_rate_window(db):
    @task(rate_limit=RateLimit(2, per=600))
    def job() -> None: ...

    job.enqueue_many([{}] * 5)
    assert len(testing.drain(advance=True)) == 5
    starts = sorted(Job.objects.values_list("started_at", flat=True))
    assert all(
        599.9 < (later - earlier).total_seconds() < 650
        for earlier, later in zip(starts, starts[2:], strict=False)
    )


def test_claim_throttles_blocked_keys_and_timer_releases_them(worker, advance_clock):
    @task(rate_limit=RateLimit(1, per=3600, key="key"))
    def job(key: int) -> None: ...

    job.enqueue_many({"key": n % 200} for n in range(400))
    worker.run(worker.claim(1000))
    fresh = job.enqueue(999)
    assert [run.id for _ in range(10) for run in worker.claim(8)] == [fresh.id]
    assert Job.objects.filter(stage=Stage.THROTTLED).count() > 100
    advance_clock(3602)
    assert sorted(get_arguments(worker.claim(1000), "key")) == list(range(200))


@pytest.mark.once
@given(st.integers(1, 6), st.lists(st.floats(0, 4), max_size=60))
def test_window_never_exceeds_limit(limit, gaps):
    now, stored, starts = 1.8e9, None, []
    for gap in gaps:
        now += gap
        window = rate_limits.Window(10, stored, now)
        if window.used < limit:
            window.add(now)
            starts.append(now)
        else:
            assert now < window.get_available_time(limit) <= starts[-limit] + 10.11
        stored = window.to_row("")[1]
    assert all(earlier + 10 <= later for earlier, later in zip(starts, starts[limit:], strict=False))


@pytest.mark.parametrize("limits", [{}, {"concurrency": 9}])
def test_pause_queue_and_tenant_hold_jobs_until_resumed(worker, limits):
    @task(**limits)
    def job() -> None: ...

    tenant_job, other_job = job.using(tenant=7).enqueue(), job.enqueue()
    assert [pause_queue(" default "), pause_queue("default"), pause_queue("default", 7)] == [
        True,
        False,
        True,
    ]
    assert worker.claim() == []
    assert other_job.waiting_reason == "The queue 'default' is paused."
    assert [resume_queue("default"), resume_queue("default")] == [True, False]
    late = job.using(tenant=7).enqueue()
    assert [run.id for run in worker.claim()] == [other_job.id]
    worker.run_maintenance()
    assert Job.objects.filter(stage=Stage.PAUSED).count() == 2
    assert late.waiting_reason == "The queue 'default' is paused for this tenant."
    resume_queue("default", "7")
    assert [run.id for run in worker.claim()] == [tenant_job.id, late.id]


def test_invalid_limit_or_key_raises_naming_option(db):
    def job(account_id: int) -> None: ...

    with pytest.raises(InvalidOption, match="Did you mean 'account_id'"):
        task(concurrency=Concurrency(1, key="account"))(job)
    with pytest.raises(InvalidOption, match=r"RateLimit\.per"):
        RateLimit(1, per=0)
    with pytest.raises(InvalidOption, match=r"expected RateLimit\("):
        task(rate_limit="5/s")(job)
    task(rate_limit=RateLimit(1, per=1, name="shared"))(job)
    with pytest.raises(InvalidOption, match="same `per`"):
        task(name="another", rate_limit=RateLimit(1, per=2, name="shared"))(job)
    assert "another" not in registry.tasks
    with pytest.raises(InvalidPayload, match="key of its concurrency failed: ZeroDivisionError"):
        task(concurrency=Concurrency(1, key=lambda account_id: 1 / account_id))(job).enqueue(0)


@pytest.mark.sqlite
def test_limited_claim_reads_jobs_only_through_indexes(worker):
    @task(concurrency=Concurrency(1, key="key"))
    def ordered(key: int) -> None: ...

    @batch_task(size=2, concurrency=2, rate_limit=RateLimit(9))
    def together(items: list[int]) -> None: ...

    ordered.enqueue(1)
    together.enqueue_many([{"item": 1}] * 2)
    steps = []

    def explain(execute, sql, params, many, context):
        if "flowq_job" in sql and not sql.startswith("EXPLAIN"):
            with connection.cursor() as cursor:
                cursor.execute(f"EXPLAIN QUERY PLAN {sql}", params)
                steps.extend(row[3] for row in cursor.fetchall())
        return execute(sql, params, many, context)

    with connection.execute_wrapper(explain):
        assert (
            len(
                claim.claim_jobs(Partition(ExecutorType.THREAD, "default", True), ClaimScope(worker.owner), 5)
            )
            == 2
        )
    reads = {step for step in steps if {"flowq_job", "job"} & set(step.split())}
    assert reads
    assert [step for step in reads if not step.startswith("SEARCH")] == []
    assert all(any(name in step for name in ("job_held", "job_slot", "(id=?)")) for step in reads), reads


@pytest.mark.sqlite
def test_listed_claim_finds_jobs_by_primary_key(db):
    sql = query_cache.compile_queryset(limits._select_listed_jobs, ExecutorType.THREAD)
    with connection.cursor() as cursor:
        cursor.execute(
            f"EXPLAIN QUERY PLAN {sql}", {"ids": "[]", "queue_name": "default", "holder": 1, "max_rank": 0}
        )
        (step,) = [step for *_, step in cursor.fetchall() if "flowq_job" in step]
    assert "(id=?)" in step
