"""How claims divide slot time among tenants, and order a queue's plain and limited jobs by priority."""

import heapq
import itertools
from collections import Counter
from datetime import timedelta
from types import SimpleNamespace

import pytest
from asgiref.sync import async_to_sync
from django.db import connection
from django.db.models import F
from django.test.utils import CaptureQueriesContext

from django_flowq import Attempt, Concurrency, InvalidOption, Job, pause_queue, remote_task, task, testing
from django_flowq.db import sizes
from django_flowq.jobs import claim, fairness, finalize, remote_leases
from django_flowq.jobs.fairness import aset_tenant_weight, set_tenant_weight
from django_flowq.jobs.partition_scheduler import PartitionScheduler
from django_flowq.models import TenantWeight
from tests.worker import tasks
from tests.worker.support import PARTITION, create_claim_scope, wait_for_all_jobs

run_remotely = remote_task("tests.fairness.run_remotely")
run_limited_remotely = remote_task("tests.fairness.run_limited_remotely", concurrency=Concurrency(100))


@task
def run_plain(text: str = "") -> None: ...


@task(concurrency=100)
def run_limited() -> None: ...


@task(concurrency=2)
def run_two_at_once() -> None: ...


@task(concurrency=Concurrency(1, key="key"))
def run_ordered(key: str) -> None: ...


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """The clock of `fairness`, which only a test advances. Remote leases start without history."""
    clock = SimpleNamespace(now=1.0)
    clock.monotonic, clock.monotonic_ns = lambda: clock.now, lambda: int(clock.now * 1e9)
    monkeypatch.setattr(fairness, "time", clock)
    monkeypatch.setattr(fairness, "_idle_claimers", [])
    return clock


def enqueue_jobs(handler, tenant, count, **options):
    return handler.using(tenant=tenant, **options).enqueue_many([{}] * count)


def get_tenants(jobs):
    return "".join(job.tenant or "-" for job in jobs)


class SimulatedProcess:
    """Claims from the database as a worker process does, and runs the jobs on the test's clock."""

    def __init__(self, slot_count=1):
        self.scope = create_claim_scope()
        self.scheduler = PartitionScheduler(self.scope)
        self.free_slot_count = slot_count

    def claim_jobs(self, limit):
        for limited in (False, True):
            self.scheduler.wake(PARTITION._replace(limited=limited))
        return self.scheduler.claim_round(limit)


def simulate_runs(clock, processes, duration_by_tenant, seconds):
    """Keep the processes' slots full for `seconds`. Return each tenant's fraction of the slot time."""
    ends_at, running, sequence, slot_seconds = clock.now + seconds, [], itertools.count(), Counter()
    while True:
        for process in processes if clock.now < ends_at else ():
            for run in process.claim_jobs(process.free_slot_count):
                process.free_slot_count -= 1
                run.started_ns, duration = clock.monotonic_ns(), duration_by_tenant[run.tenant]
                slot_seconds[run.tenant] += min(duration, ends_at - clock.now)
                heapq.heappush(running, (clock.now + duration, next(sequence), process, run))
        if not running:
            return {tenant: used / slot_seconds.total() for tenant, used in slot_seconds.items()}
        clock.now, _, process, run = heapq.heappop(running)
        run.ended_ns = clock.monotonic_ns()
        process.free_slot_count += 1
        finalize.finalize_jobs(process.scope.owner, [run])


@pytest.mark.parametrize(
    ("short_handler", "long_handler"),
    [(run_plain, run_plain), (run_plain, run_limited), (run_two_at_once, run_two_at_once)],
    ids=["plain", "mixed", "limited"],
)
def test_claims_of_two_processes_with_unequal_durations_divide_slot_time_by_weight(
    db, clock, short_handler, long_handler
):
    enqueue_jobs(long_handler, "long", 60)
    enqueue_jobs(short_handler, "short", 120)
    set_tenant_weight("long", 3)
    processes = [SimulatedProcess(2), SimulatedProcess(1)]

    shares = simulate_runs(clock, processes, {"short": 0.1, "long": 0.5}, seconds=7)

    assert shares == pytest.approx({"long": 0.75, "short": 0.25}, abs=0.04)


@pytest.mark.parametrize("handler", [run_plain, run_limited], ids=["plain", "limited"])
@pytest.mark.parametrize(("busy_tenant", "new_tenant"), [("a", "b"), ("", "b"), ("a", "")])
def test_claim_behind_a_backlog_takes_the_new_tenant_at_once(db, clock, handler, busy_tenant, new_tenant):
    busy_ids = enqueue_jobs(handler, busy_tenant, 100)
    process = SimulatedProcess()
    first_runs = process.claim_jobs(4)
    new_ids = enqueue_jobs(handler, new_tenant, 5)
    clock.now += 0.1

    runs = process.claim_jobs(10)

    assert [run.id for run in runs if run.tenant == new_tenant] == new_ids
    assert [run.id for run in first_runs + runs if run.tenant == busy_tenant] == busy_ids[:9]


@pytest.mark.parametrize("handler", [run_plain, run_two_at_once], ids=["plain", "limited"])
def test_tenant_after_idling_has_no_credit(db, clock, handler):
    enqueue_jobs(handler, "a", 40)
    process, durations = SimulatedProcess(3), {"a": 1, "b": 1}
    assert simulate_runs(clock, [process], durations, seconds=5) == {"a": 1}
    enqueue_jobs(handler, "b", 40)

    assert simulate_runs(clock, [process], durations, seconds=8)["a"] == pytest.approx(0.5, abs=0.1)


def test_running_job_is_charged_before_it_ends(db, clock):
    enqueue_jobs(run_plain, "slow", 5)
    enqueue_jobs(run_plain, "fast", 50)

    shares = simulate_runs(clock, [SimulatedProcess(2)], {"slow": 100, "fast": 1}, seconds=10)

    assert shares == pytest.approx({"slow": 0.5, "fast": 0.5})


def test_released_runs_are_refunded(db):
    process = SimulatedProcess()
    for tenant in "ab":
        enqueue_jobs(run_plain, tenant, 10)
    claim.release_claims(process.scope.owner, [run for run in process.claim_jobs(8) if run.tenant == "b"])

    assert get_tenants(process.claim_jobs(4)) == "bbbb"


def test_set_tenant_weight_with_a_backlog_applies_to_the_next_claim(db, clock):
    for tenant in "ab":
        enqueue_jobs(run_plain, tenant, 30)
    set_tenant_weight("b", 0.001)
    process, durations = SimulatedProcess(), {"a": 1, "b": 1}
    assert simulate_runs(clock, [process], durations, seconds=10)["b"] == pytest.approx(0.1)

    async_to_sync(aset_tenant_weight)("b", 4)

    assert simulate_runs(clock, [process], durations, seconds=20)["b"] == pytest.approx(0.8, abs=0.051)


def test_set_tenant_weight_to_the_default_deletes_the_row(db):
    set_tenant_weight(7, 2)
    set_tenant_weight(None, 0.5)
    assert dict(TenantWeight.objects.values_list("tenant", "weight")) == {"7": 2, "": 0.5}
    set_tenant_weight("7", 1)
    assert TenantWeight.objects.get().tenant == ""


@pytest.mark.once
@pytest.mark.parametrize("weight", [0, -1, 1001, float("nan"), True, "2", None])
def test_set_tenant_weight_with_an_invalid_weight_raises(weight):
    with pytest.raises(InvalidOption, match=r"weight: expected a number from 0\.001 to 1,000"):
        set_tenant_weight("a", weight)


def test_claims_with_more_tenants_than_a_page_serve_each_before_any_twice(db, monkeypatch):
    monkeypatch.setattr(fairness, "_TENANT_PAGE_SIZE", 4)
    names = [f'it\'s "{number}" 100% é' for number in range(10)]
    ids_by_tenant = {name: enqueue_jobs(run_plain, name, 3) for name in names}
    process, other_process = SimulatedProcess(), SimulatedProcess()

    runs = [run for _ in range(5) for run in process.claim_jobs(2)]
    assert {run.tenant for run in runs} == set(names)
    runs += other_process.claim_jobs(12) + process.claim_jobs(100)

    assert {name: [run.id for run in runs if run.tenant == name] for name in names} == ids_by_tenant


def test_claim_with_tenants_keeps_priorities_and_pauses(db):
    enqueue_jobs(run_plain, "a", 2)
    enqueue_jobs(run_plain, "b", 2)
    enqueue_jobs(run_plain, "c", 2, priority=1)
    enqueue_jobs(run_plain, "p", 2, priority=2)
    enqueue_jobs(run_plain, "p", 2)
    pause_queue("default", tenant="p")

    assert get_tenants(SimulatedProcess().claim_jobs(20)) == "ccabab"


def test_claim_with_tenants_stops_at_the_byte_limit(db, monkeypatch):
    monkeypatch.setattr(sizes, "MAX_BYTES", 1500)
    for tenant in "ab":
        run_plain.using(tenant=tenant).enqueue_many([{"text": "x" * 1000}] * 2)
    process = SimulatedProcess()

    assert [get_tenants(process.claim_jobs(4)) for _ in range(3)] == ["aa", "bb", ""]


def test_claim_with_a_blocked_tenant_serves_the_others(db):
    run_ordered.using(tenant="a").enqueue_many([{"key": "shared"}] * 3)
    run_ordered.using(tenant="b").enqueue_many([{"key": "shared"}, {"key": "own"}])

    runs = SimulatedProcess().claim_jobs(5)

    assert get_tenants(runs) == "ab" and "own" in runs[1].payload


def test_claims_without_tenants_run_one_statement_each(db):
    enqueue_jobs(run_plain, "", 10)
    scheduler = PartitionScheduler(create_claim_scope())
    scheduler.wake(PARTITION)
    scheduler.claim_next(1)

    with CaptureQueriesContext(connection) as scheduled_queries:
        assert scheduler.claim_next(1)
    with CaptureQueriesContext(connection) as direct_queries:
        assert claim.claim_jobs(PARTITION, create_claim_scope(), 1)

    assert sum("flowq_job" in query["sql"] for query in direct_queries) == len(scheduled_queries)


@pytest.mark.parametrize("tenant", ["", "a"])
def test_claim_with_plain_and_limited_jobs_follows_priority(db, tenant):
    priorities = [100, 100, 70, 50, 50, 20, 0, 0]
    handlers = [
        run_limited,
        run_limited,
        run_plain,
        run_limited,
        run_limited,
        run_plain,
        run_limited,
        run_limited,
    ]
    for handler, priority in reversed(list(zip(handlers, priorities, strict=True))):
        enqueue_jobs(handler, tenant, 1, priority=priority)

    assert [run.priority for run in SimulatedProcess().claim_jobs(8)] == priorities


def test_claim_with_a_blocked_higher_priority_takes_plain_jobs(db):
    enqueue_jobs(run_two_at_once, "", 4, priority=100)
    enqueue_jobs(run_plain, "", 2)

    assert [run.priority for run in SimulatedProcess().claim_jobs(8)] == [100, 100, 0, 0]


def test_drain_runs_limited_jobs_of_a_higher_priority_first(db):
    enqueue_jobs(run_plain, "", 4)
    enqueue_jobs(run_limited, "", 4, priority=100)

    assert [job.priority for job in testing.drain()] == [100] * 4 + [0] * 4


def test_drain_with_tenants_alternates_by_weight(db):
    enqueue_jobs(run_plain, "b", 6)
    enqueue_jobs(run_plain, "", 2)
    enqueue_jobs(run_limited, "a", 2)
    set_tenant_weight("b", 2)

    assert get_tenants(testing.drain()) == "b-abb-abbb"


def test_remote_leases_divide_slot_time_among_tenants(db):
    for tenant in "ab":
        enqueue_jobs(run_remotely, tenant, 12)
    jobs = []
    for _ in range(10):
        ((job, token),) = remote_leases.lease_jobs("default", worker="test")
        remote_leases.complete_job(job.id, token, worker="test")
        duration = timedelta(seconds={"a": 33, "b": 10}[job.tenant])
        Attempt.objects.filter(job=job).update(started_at=F("finished_at") - duration)
        jobs.append(job)

    assert get_tenants(jobs) == "abbbbabbba"


def test_remote_lease_with_plain_and_limited_jobs_follows_priority(db):
    enqueue_jobs(run_remotely, "", 2)
    enqueue_jobs(run_limited_remotely, "", 2, priority=100)
    enqueue_jobs(run_limited_remotely, "", 2, priority=-1)

    leases = remote_leases.lease_jobs("default", worker="test", limit=5)

    assert [lease.job.priority for lease in leases] == [100, 100, 0, 0, -1]


def test_worker_with_a_backlog_starts_another_tenant_early(embed_worker):
    enqueue_jobs(tasks.noop, "a", 500)
    enqueue_jobs(tasks.noop, "b", 5)

    embed_worker()
    wait_for_all_jobs()

    last_start = Job.objects.filter(tenant="b").latest("started_at").started_at
    assert Job.objects.filter(tenant="a", started_at__gt=last_start).count() > 100
