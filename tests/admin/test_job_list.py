from datetime import timedelta

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from django_flowq.admin import JobAdmin, filters
from django_flowq.db import clock
from django_flowq.models import Job
from django_flowq.testing import drain
from tests.admin.tasks import flaky, note, refuse


@pytest.fixture
def small_windows(monkeypatch):
    for name, size in (("window", 6), ("costly_window", 4), ("list_per_page", 3)):
        monkeypatch.setattr(JobAdmin, name, size)


def create_completed_jobs(count, **options):
    ids = note.using(**options).enqueue_many({"number": n} for n in range(count))
    Job.objects.filter(id__in=ids).update(status="completed", stage=None, finished_at=clock.now())
    return ids


def test_filter_and_search_return_matching_jobs(console):
    failed, retrying = refuse.enqueue("the Warehouse is shut"), flaky.enqueue()
    done = note.using(tenant="acme", idempotency_key="order-7").enqueue("a b", 42)
    drain()
    due, later = note.using(queue_name="mail").enqueue("42"), note.using(run_after=60).enqueue()
    for query, expected in [
        ({}, [later, due, done, retrying, failed]),
        ({"status": " Pending "}, [later, due]),
        ({"status": "retrying"}, [retrying]),
        ({"status": "completed"}, [done]),
        ({"status": "running"}, []),
        ({"waiting": "delayed"}, [later, retrying]),
        ({"waiting": "due", "queue_name": "mail"}, [due]),
        ({"tenant": "acme"}, [done]),
        ({"tenant": "", "task_name": "console.refuse"}, [failed]),
        ({"q": f" {str(done.id).upper()} "}, [done]),
        ({"q": "order-7"}, [done]),
        ({"q": "warehouse"}, [failed]),
        ({"q": "number = 42"}, [done]),
        ({"q": "label=42"}, [due]),
        ({"q": "label=a b"}, [done]),
        ({"q": "contains=1"}, []),
        ({"q": f"number={10**30}"}, []),
    ]:
        assert console.open_list(Job, **query).row_ids == [job.id for job in expected], query


def test_filter_by_created_before_returns_older_jobs(console):
    job = note.enqueue()
    soon = timezone.localtime(clock.now() + timedelta(minutes=2))
    assert console.open_list(Job, created_before=f"{soon:%Y-%m-%d %H:%M%z}").row_ids == [job.id]
    assert console.open_list(Job, created_before="2020-01-31").row_ids == []


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ({"status": "faild"}, "Did you mean 'failed'?"),
        ({"created_before": "whenever"}, "Enter a valid date/time"),
        ({"tenant": "a\x00b"}, "control character"),
        ({"schedule": "x"}, "The filter by schedule was dropped"),
    ],
)
def test_filter_with_invalid_value_shows_error(console, query, message):
    assert message in console.open_list(Job, **query).text


def test_paginate_lists_every_job_once(console, small_windows):
    ids = create_completed_jobs(8)
    page, seen = console.open_list(Job), []
    assert "At least 6 jobs" in page.text
    while "Older ›" in page.text:  # noqa: RUF001
        seen += page.row_ids
        page = page.click_link("Older &rsaquo;")
    assert seen + page.row_ids == ids[::-1]
    assert page.click_link("Newest").row_ids == ids[:-4:-1]


def test_unindexed_filter_reports_window_and_links_to_next_one(console, small_windows):
    old = create_completed_jobs(1, queue_name="rare")
    create_completed_jobs(5)
    at_window_boundary = create_completed_jobs(1, queue_name="rare")
    create_completed_jobs(5)
    page = console.open_list(Job, queue_name="rare")
    assert page.row_ids == at_window_boundary
    assert "looked through 6 jobs" in page.text
    page = page.click_link("Look further back")
    assert page.row_ids == old
    assert "looked through" not in page.text
    assert "looked through 4 jobs" in console.open_list(Job, q="nothing").text


def test_indexed_filter_returns_rows_beyond_window(console, small_windows, monkeypatch):
    failed = refuse.using(idempotency_key="k").enqueue("no")
    drain()
    waiting = [note.using(tenant="acme").enqueue().id, note.using(run_after=60).enqueue().id]
    create_completed_jobs(10)
    assert (
        console.open_list(Job, status="failed").row_ids
        == console.open_list(Job, q="k").row_ids
        == [failed.id]
    )
    assert console.open_list(Job, tenant="acme").row_ids == waiting[:1]
    assert console.open_list(Job, status="pending").row_ids == waiting[::-1]
    monkeypatch.setattr(filters, "MAX_LISTED_IDS", 1)
    assert console.open_list(Job, status="pending").click_link("Look further back").row_ids == waiting[::-1]


def test_changelist_queries_are_bounded(console, small_windows):
    create_completed_jobs(10)
    for query in ({}, {"q": "note"}, {"queue_name": "default", "_facets": "1", "all": "", "o": "2"}):
        with CaptureQueriesContext(connection) as queries:
            console.open_list(Job, **query)
        job_queries = [captured["sql"] for captured in queries if 'FROM "flowq_job"' in captured["sql"]]
        assert job_queries
        for sql in job_queries:
            assert any(bound in sql for bound in ("LIMIT", '"id" >=', '"id" IN (')), sql
            assert "DISTINCT" not in sql
