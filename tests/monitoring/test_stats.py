from datetime import timedelta

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from django_flowq import Flow, enqueue_many
from django_flowq.db import clock
from django_flowq.db.queries import depth
from django_flowq.jobs import retention
from django_flowq.models import DeadLetter, Job, Pause
from django_flowq.monitoring import stats
from django_flowq.testing import drain
from tests.monitoring.tasks import anote, decline, flake, note

pytestmark = pytest.mark.django_db


def get_backlog(name="default", tenant=None):
    return {row.queue_name: row for row in stats.get_backlogs(tenant)}[name]


def advance_clock(**duration):
    clock.advance_to(clock.now() + timedelta(**duration))


def enqueue_jobs(count, **options):
    return note.using(**options).enqueue_many({} for _ in range(count))


def create_pause(queue_name, tenant=None):
    Pause.objects.create(queue_name=queue_name, tenant=tenant, created_at=clock.now())


def test_backlog_counts_each_state_across_executors():
    enqueue_jobs(2)
    anote.enqueue()
    enqueue_jobs(4, run_after=3600)
    (running,) = enqueue_jobs(1)
    Job.objects.filter(id=running).update(status="running", stage=None, holder=1)
    advance_clock(seconds=90)
    found = get_backlog()
    assert (found.due, found.scheduled, found.held, found.running, found.estimated) == (3, 4, 0, 1, ())
    assert 90 <= found.oldest_due_seconds < 120


def test_backlog_counts_unpromoted_job_as_due():
    enqueue_jobs(2, run_after=60)
    assert get_backlog().oldest_due_seconds is None
    advance_clock(seconds=100)
    assert (get_backlog().due, get_backlog().scheduled) == (2, 0)
    assert 40 <= get_backlog().oldest_due_seconds < 70


def test_backlog_counts_paused_jobs_as_held():
    enqueue_jobs(2, tenant="acme")
    enqueue_jobs(3, tenant="bolt")
    enqueue_jobs(1)
    create_pause("default", "acme")
    everyone = get_backlog()
    assert (everyone.due, everyone.held, everyone.paused, everyone.paused_tenants) == (4, 2, False, ("acme",))
    assert get_backlog(tenant="acme").paused
    assert (get_backlog(tenant="bolt").paused, get_backlog(tenant="bolt").paused_tenants) == (False, ())
    create_pause("default")
    assert (get_backlog().due, get_backlog().held, get_backlog().oldest_due_seconds) == (0, 6, None)


def test_backlog_of_tenant_excludes_other_queues_and_jobs(configure):
    configure(QUEUES={"configured": {"capacity": 5}})
    enqueue_jobs(2, tenant="acme", queue_name="shared")
    enqueue_jobs(3, tenant="bolt", queue_name="shared")
    enqueue_jobs(1, tenant="bolt", queue_name="secret")
    enqueue_jobs(4, queue_name="shared")
    create_pause("secret")
    assert [(row.queue_name, row.due) for row in stats.get_backlogs("acme")] == [("shared", 2)]
    assert [(row.queue_name, row.due) for row in stats.get_backlogs("")] == [("shared", 4)]
    assert [row.queue_name for row in stats.get_backlogs()] == ["configured", "secret", "shared"]


def test_large_queue_is_estimated_and_small_one_stays_exact(low_exact_count_limit):
    enqueue_many(note.using(queue_name=name).prepare() for _ in range(1500) for name in ("odd", "even"))
    enqueue_jobs(100, queue_name="small")
    for name in ("odd", "even"):
        assert get_backlog(name).estimated == ("due",)
        assert get_backlog(name).due == pytest.approx(1500, rel=0.15)
    assert (get_backlog("small").due, get_backlog("small").estimated) == (100, ())


def test_backlog_at_bound_is_exact(low_exact_count_limit):
    enqueue_jobs(150)
    enqueue_jobs(150, run_after=60)
    assert (get_backlog().due, get_backlog().scheduled, get_backlog().estimated) == (150, 150, ())
    enqueue_jobs(1, run_after=60)
    assert (get_backlog().scheduled, get_backlog().estimated) == (151, ("scheduled",))


def test_oldest_job_is_found_behind_higher_priority_backlog(low_exact_count_limit, monkeypatch):
    monkeypatch.setattr(depth.DepthQuery, "group_sample", lambda self: [])
    enqueue_jobs(1, priority=-5)
    advance_clock(hours=1)
    enqueue_jobs(400, priority=3)
    enqueue_jobs(1, priority=-9)
    assert get_backlog().oldest_due_seconds >= 3600
    assert get_backlog().due >= 150


def test_small_tenant_count_is_exact_behind_large_tenant(low_exact_count_limit):
    enqueue_jobs(1000, tenant="large")
    enqueue_jobs(3, tenant="small")
    assert (get_backlog(tenant="small").due, get_backlog(tenant="small").estimated) == (3, ())
    assert (get_backlog(tenant="large").due, get_backlog(tenant="large").estimated) == (1000, ("due",))


def test_query_count_is_independent_of_queue_count():
    def count_statements():
        with CaptureQueriesContext(connection) as queries:
            stats.get_backlogs()
        return len(queries)

    enqueue_jobs(1)
    few = count_statements()
    enqueue_many(note.using(queue_name=f"100% 'q' {index}").prepare() for index in range(40))
    assert count_statements() == few
    assert get_backlog("100% 'q' 7").due == 1


def test_lifetime_counters_and_empty_queues_survive_retention(django_capture_on_commit_callbacks):
    enqueue_jobs(3, tenant="acme", queue_name="mail")
    decline.using(tenant="acme").enqueue()
    flake.enqueue()
    with django_capture_on_commit_callbacks(execute=True):
        note.using(run_after=86_400).enqueue().cancel()
    drain()
    enqueue_jobs(2)
    DeadLetter.objects.all().purge()
    advance_clock(seconds=1)
    assert sum(retention.prune_finished(0)) >= 5
    assert get_backlog("mail").unfinished == 0
    everyone, acme = stats.get_stats(), stats.get_stats("acme")
    assert (everyone.jobs_created, everyone.jobs_completed) == (8, 3)
    assert (everyone.jobs_retried, everyone.jobs_cancelled) == (1, 1)
    assert (acme.jobs_created, acme.jobs_completed, acme.jobs_dead_lettered, acme.jobs_retried) == (
        4,
        3,
        1,
        0,
    )


def test_time_series_has_no_gaps_and_sums_periods():
    clock.advance_to(clock.now().replace(minute=0, second=1) + timedelta(hours=1))
    enqueue_jobs(2)
    drain()
    advance_clock(minutes=2)
    enqueue_jobs(1, queue_name="other")
    decline.enqueue()
    advance_clock(seconds=10)
    drain()
    points = stats.get_time_series(4)
    assert [(row.completed, row.failed) for row in points] == [(0, 0), (2, 0), (0, 0), (1, 1)]
    assert points[0].mean_wait_seconds is None
    assert 10 <= points[-1].mean_wait_seconds < 30
    assert [row.completed for row in stats.get_time_series(2, minutes_per_point=5)] == [0, 3]
    assert [row.completed for row in stats.get_time_series(3, queue_name="other")] == [0, 0, 1]


def test_retried_workflow_counts_as_created_once(django_capture_on_commit_callbacks):
    Flow.chain("good", note.prepare()).start()
    bad = Flow.chain("bad", decline.prepare()).start()
    drain()
    with django_capture_on_commit_callbacks(execute=True):
        bad.retry()
    found = stats.get_stats()
    assert (found.workflows_created, found.workflows_completed, found.workflows_failed) == (2, 1, 1)
    assert (stats.count_running_workflows(), stats.count_running_workflows("acme")) == (1, 0)
