from datetime import UTC, datetime, timedelta

import pytest

from django_flowq.admin import charts
from django_flowq.db import clock
from django_flowq.db.records import LeaseOwner
from django_flowq.jobs import leases
from django_flowq.models import Job, Overview
from django_flowq.templatetags.flowq_admin import format_duration
from django_flowq.testing import drain
from tests.admin.console import get_admin_url, get_log_entries
from tests.admin.tasks import call_partner, note


def test_overview_when_empty_shows_instructions(console):
    page = console.get("/admin/").click_link("Overview")
    assert "No worker is running" in page.text
    assert "once a job has been enqueued" in page.text


def test_overview_shows_queues_charts_workers_breakers_and_schedules(console):
    note.enqueue_many([{}] * 4)
    call_partner.enqueue()
    drain()
    *due, running = note.using(queue_name="mail").enqueue_many([{}] * 3)
    note.using(queue_name="mail", run_after=600).enqueue()
    Job.objects.filter(id=due[0]).update(run_after=clock.now() - timedelta(hours=2))
    leases.open_lease(LeaseOwner(7, "web-1:42"), queues=["other"], concurrency=1, async_concurrency=1)
    Job.objects.filter(id=running).update(status="running", stage=None, holder=7, started_at=clock.now())
    note.schedule("nightly", cron="0 2 * * *")
    page = console.open_list(Overview)
    for message in ("2due now", "2 hlongest wait", "1running", "1delayed", "1dead letter", "1worker process"):
        assert message in page.text
    for message in (
        "4 completed",
        "1 failed permanently",
        "console-partner",
        "nightlyAt 02:00",
        "mail no worker",
    ):
        assert message in page.text
    assert page.click_link("console.note").row_ids == [running]
    assert "4 completed" in page.click_link("24 hours").text
    assert "4 completed" not in console.open_list(Overview, queue="mail").text


def test_pause_and_resume_buttons_toggle_queue(console):
    job = note.enqueue()
    page = console.open_list(Overview).click_button("Pause")
    assert drain() == []
    assert "paused" in console.open_detail(job).response.context["notice"]
    assert page.click_link("1").row_ids == [job.id]
    page.click_button("Resume")
    assert drain() == [job]
    assert [message for _, message in get_log_entries()] == [
        "Paused the queue default.",
        "Resumed the queue default.",
    ]


def test_overview_with_tenant_pause_shows_and_resumes_it(console):
    job = note.using(tenant="acme").enqueue()
    page = console.post(get_admin_url(Overview, "pause", tenant="acme"), queue_name="default")
    assert "paused for acme" in page.text
    assert drain() == []
    page.click_button("Resume for them")
    assert drain() == [job]


def test_overview_shows_only_permitted_sections(staff):
    note.schedule("nightly", cron="0 2 * * *")
    assert staff("view_schedule").open_list(Overview).status == 403
    assert "nightly" not in staff("view_job").open_list(Overview).text
    assert "nightly" in staff("view_job", "view_schedule").open_list(Overview).text


@pytest.mark.once
def test_build_chart_scales_bars_and_keeps_small_ones_visible():
    starts = [datetime(2030, 1, 1, 12, minute, tzinfo=UTC) for minute in range(3)]
    series = [charts.Series("a", "failure", [1000, 1, 0]), charts.Series("b", "warning", [500, 0, 0])]
    chart = charts.build_chart("Title", starts, series)
    assert chart.y_labels == ["2,000", "1,000", "0"]
    assert [bar.segments for bar in chart.bars] == [
        [("failure", 50, 50), ("warning", 25, 25)],
        [("failure", 98.5, 1.5)],
        [],
    ]


@pytest.mark.once
def test_format_duration_uses_at_most_two_units():
    formatted = [
        format_duration(seconds) for seconds in (0, 0.0002, 0.25, 0.9999, 2.54, 59.7, 200, 3605, 90_000)
    ]
    assert formatted == ["0 s", "1 ms", "250 ms", "1 s", "2.5 s", "1 min", "3 min 20 s", "1 h", "1 d 1 h"]
