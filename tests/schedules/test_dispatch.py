from datetime import timedelta

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from django_flowq import DeadLetter, Job, Schedule, testing
from django_flowq.schedules import dispatch, recurrence
from django_flowq.validators import to_utc
from tests.app.models import Entry
from tests.schedules.support import dispatch_schedules, format_utc, get_occurrences, get_writes
from tests.schedules.tasks import report, tick


@pytest.fixture(autouse=True)
def _set_start_time(set_clock):
    set_clock("2030-01-01 00:00:10")


def get_run_times():
    return [timestamp[:19] for timestamp in Entry.objects.order_by("id").values_list("data", flat=True)]


@pytest.mark.parametrize(
    ("start", "nights", "noons"),
    [
        ("2030-03-30", ["03-30T01:30", "03-31T01:00", "04-01T00:30"], ["11", "10", "10"]),
        ("2030-10-26", ["10-26T00:30", "10-27T00:30", "10-28T01:30"], ["10", "11", "11"]),
    ],
)
def test_daily_schedule_follows_clock_change(set_clock, start, nights, noons):
    set_clock(start)
    tick.schedule("night", cron="30 2 * * *", timezone="Europe/Berlin")
    tick.schedule("noon", cron="0 12 * * *", timezone="Europe/Berlin")
    testing.drain(schedules=True, advance=timedelta(days=3))
    assert [timestamp[5:16] for timestamp in get_run_times()[::2]] == nights
    assert [timestamp[11:13] for timestamp in get_run_times()[1::2]] == noons


def test_hourly_schedule_runs_25_times_on_long_day(set_clock):
    # The project's own zone, whose repeated hour is ambiguous without USE_TZ.
    set_clock("2030-11-03 04:59")
    tick.schedule("hourly", cron="@hourly")
    testing.drain(schedules=True, advance=timedelta(hours=25))
    assert get_run_times() == [f"2030-11-{3 + hour // 24:02}T{hour % 24:02}:00:00" for hour in range(5, 30)]


def test_interval_does_not_drift(set_clock):
    tick.schedule("often", every=60)
    for late in ("00:01:25", "00:02:40", "00:03:11"):
        set_clock(f"2030-01-01 {late}")
        dispatch_schedules()
    assert get_occurrences() == ["2030-01-01 00:01:10", "2030-01-01 00:02:10", "2030-01-01 00:03:10"]


@pytest.mark.parametrize(
    ("catch_up", "runs"), [("one", 1), ("none", 0), (" All ", recurrence.MAX_CATCH_UP_RUNS)]
)
def test_catch_up_after_long_outage_follows_policy(set_clock, catch_up, runs):
    schedule = tick.schedule("minutely", cron="* * * * *", catch_up=catch_up)
    set_clock("2030-01-15 00:00:40")
    dispatch_schedules()
    schedule.refresh_from_db()
    assert len(get_occurrences()) == len(set(get_occurrences())) == runs
    assert get_occurrences()[-1:] == ["2030-01-15 00:00:00"][:runs]
    assert (format_utc(schedule.next_run_at), bool(schedule.last_enqueued_at)) == (
        "2030-01-15 00:01:00",
        bool(runs),
    )


def test_catch_up_none_runs_within_grace_period(set_clock):
    tick.schedule("hourly", cron="@hourly", catch_up="none")
    set_clock("2030-01-01 03:00:08")
    dispatch_schedules()
    assert get_occurrences() == ["2030-01-01 03:00:00"]


def test_skip_if_running_skips_while_job_is_unfinished(set_clock):
    tick.schedule("minutely", cron="* * * * *", skip_if_running=True)
    for minute in (1, 2, 3):
        set_clock(f"2030-01-01 00:0{minute}:01")
        dispatch_schedules()
        if minute == 2:
            testing.drain()
    assert get_occurrences() == ["2030-01-01 00:01:00", "2030-01-01 00:03:00"]


def test_jitter_delays_job_but_not_occurrence(set_clock):
    for number in range(20):
        tick.schedule(f"spread {number}", cron="@hourly", jitter=600, start_by=30)
    set_clock("2030-01-01 01:00:01")
    dispatch_schedules()
    delays = [
        (to_utc(job.run_after) - to_utc(job.scheduled_for)).total_seconds() for job in Job.objects.all()
    ]
    assert 0 <= min(delays) < max(delays) - 100 < 530
    testing.drain(advance=True)
    assert get_run_times() == ["2030-01-01T01:00:00"] * 20


def test_dispatch_batch_uses_constant_statement_count(set_clock, django_assert_max_num_queries):
    for number in range(60):
        report.schedule(str(number), every=60 + number, payload={"account": number})
    set_clock("2030-01-01 00:02:15")
    with django_assert_max_num_queries(14):
        dispatch_schedules()
    assert sorted(job.payload["account"] for job in Job.objects.all()) == list(range(60))
    assert all(
        to_utc(job.schedule.next_run_at) - to_utc(job.scheduled_for) == timedelta(seconds=job.schedule.every)
        for job in Job.objects.select_related("schedule")
    )


@pytest.mark.parametrize(
    ("invalid_fields", "cause"),
    [
        ({"timezone": "Gone/Away"}, "Gone/Away"),
        ({"cron": "nonsense"}, "five fields"),
        ({"options": {"priority": "high"}}, "priority"),
    ],
)
def test_invalid_schedule_stores_error_and_blocks_no_other(invalid_fields, cause, caplog):
    broken = tick.schedule("broken", cron="* * * * *")
    tick.schedule("sound", cron="* * * * *")
    Schedule.objects.filter(id=broken.id).update(**invalid_fields)
    assert len(testing.drain(schedules=True, advance=180)) == 3
    broken.refresh_from_db()
    assert cause in broken.error
    assert broken.description
    assert len([record for record in caplog.records if "cannot fire" in record.message]) == 1

    repaired = tick.schedule("broken", cron="* * * * *")
    assert (repaired.error, repaired.retry_at) == ("", None)


def test_failed_insert_blocks_no_other_schedule(set_clock):
    for number in range(5):
        report.schedule(str(number), cron="@hourly", payload={"account": number})
    with connection.cursor() as cursor:
        cursor.execute("CREATE UNIQUE INDEX refusing ON flowq_job (payload)")
    report.using(run_after=3600).enqueue(account=3)
    set_clock("2030-01-01 01:00:01")
    dispatch_schedules()
    assert sorted(Job.objects.exclude(schedule=None).values_list("schedule__name", flat=True)) == list("0124")
    assert "IntegrityError" in Schedule.objects.get(name="3").error


def test_outdated_payload_is_dead_lettered():
    report.schedule("acme", every=60, payload={"account": 7})
    Schedule.objects.update(payload={"customer": 7})
    testing.drain(schedules=True, advance=61)
    assert "'customer'" in DeadLetter.objects.get().job.error


def test_worker_without_task_leaves_occurrence_to_another(set_clock, isolated_registry):
    tick.schedule("new", cron="@hourly", catch_up="none")
    del isolated_registry[tick.name]
    Schedule.objects.update(traits=None)
    set_clock("2030-01-01 01:00:01")
    dispatch_schedules()
    with CaptureQueriesContext(connection) as queries:
        dispatch_schedules()
    assert (get_occurrences(), get_writes(queries), Schedule.objects.get().error) == ([], [], "")

    isolated_registry[tick.name] = tick
    dispatch_schedules()
    assert get_occurrences() == ["2030-01-01 01:00:00"]
    assert Schedule.objects.get().retry_at is None


def test_missing_task_is_logged_once_and_caught_up(set_clock, isolated_registry, caplog):
    tick.schedule("new", cron="@daily", timezone="UTC")
    del isolated_registry[tick.name]
    for minute in range(4):
        set_clock(f"2030-01-02 00:0{minute}:01")
        dispatch_schedules()
    assert f"no task named {tick.name!r}" in Schedule.objects.get().error
    assert caplog.text.count("cannot fire") == 1

    isolated_registry[tick.name] = tick
    testing.drain(schedules=True, advance=dispatch.RETRY_INTERVAL)
    assert (get_run_times(), Schedule.objects.get().error) == (["2030-01-02T00:00:00"], "")
