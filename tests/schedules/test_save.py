from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from asgiref.sync import async_to_sync
from django.db import connection

from django_flowq import Backoff, InvalidOption, InvalidState, Job, Schedule, testing
from django_flowq.models.job import ExecutorType
from django_flowq.schedules import save
from tests.app.models import Person
from tests.schedules.support import dispatch_schedules, format_utc, get_occurrences
from tests.schedules.tasks import greet, report, tick

pytestmark = pytest.mark.django_db


def test_save_defaults_to_project_time_zone(set_clock):
    set_clock("2030-01-04 16:00")
    schedule = tick.schedule(" weekdays ", cron="0 9 * * mon-fri")
    assert (schedule.name, schedule.timezone) == ("weekdays", "America/Chicago")
    assert [format_utc(run) for run in schedule.next_runs(2)] == [
        "2030-01-07 15:00:00",
        "2030-01-08 15:00:00",
    ]


def test_save_again_updates_and_keeps_pause_and_next_run(set_clock):
    set_clock("2030-01-01 00:00")
    first = report.schedule("acme", every=3600, payload={"account": 7}, priority=9)
    first.pause()
    set_clock("2030-01-01 00:30")
    report.schedule("acme", every=timedelta(hours=1), payload={"account": 8})
    stored = Schedule.objects.get()
    assert (stored.id, stored.paused, stored.payload, stored.options) == (first.id, True, {"account": 8}, {})
    assert format_utc(stored.next_run_at) == "2030-01-01 01:00:00"
    assert not report.schedule("acme", every=3600, payload={"account": 8}, paused=False).paused


def test_save_new_expression_catches_up_only_its_own_occurrences(set_clock):
    set_clock("2030-01-01 00:00")
    for name in ("rarer", "earlier"):
        tick.schedule(name, cron="0 2 * * *", timezone="UTC")
    set_clock("2030-01-01 04:00")
    tick.schedule("rarer", cron="@yearly", timezone="UTC")
    tick.schedule("earlier", cron="0 1,3 * * *", timezone="UTC")
    dispatch_schedules()
    assert get_occurrences() == ["2030-01-01 03:00:00"]


@pytest.mark.parametrize(
    ("rule", "field"),
    [
        ({"cron": None}, "cron"),
        ({"every": 5}, "cron"),
        ({"cron": "0 0 31 4 *"}, "cron"),
        ({"cron": None, "every": 0}, "every"),
        ({"cron": None, "every": float("nan")}, "every"),
        ({"timezone": "Mars/Olympus"}, "timezone"),
        ({"timezone": "../../etc/hostname"}, "timezone"),
        ({"payload": {}}, "payload"),
        ({"payload": {"account": "seven"}}, "payload"),
        ({"payload": {"account": 7, "acount": 7}}, "payload"),
        ({"payload": [7]}, "payload"),
        ({"catch_up": "some"}, "catch_up"),
        ({"catch_up": "all", "skip_if_running": True}, "catch_up"),
        ({"jitter": -1}, "jitter"),
        ({"priority": "high"}, "priority"),
        ({"idempotency_key": "once"}, "idempotency_key"),
        ({"time_zone": "UTC"}, "time_zone"),
    ],
)
@pytest.mark.parametrize("task", [report, report.name])
def test_save_invalid_rule_raises_naming_field(task, rule, field, django_assert_num_queries):
    with django_assert_num_queries(0), pytest.raises(InvalidOption) as raised:
        save.save_schedule("acme", task, **{"cron": "@daily", "payload": {"account": 7}, **rule})
    assert raised.value.option == field


def test_save_with_city_name_suggests_time_zone():
    with pytest.raises(InvalidOption, match="Did you mean 'Europe/Berlin'"):
        tick.schedule("any", cron="@daily", timezone="berlin")


def test_save_with_task_name_imports_nothing():
    with pytest.raises(InvalidOption, match=r"^task_name: There is no task"):
        save.save_schedule("any", "os.getpid", cron="@daily")


def test_save_create_only_requires_unique_name_in_tenant():
    save.save_schedule("daily", tick.name, cron="@daily", tenant="a", create_only=True)
    save.save_schedule("daily", tick.name, cron="@daily", tenant="b", create_only=True)
    with pytest.raises(InvalidState, match="already a schedule named 'daily'"):
        save.save_schedule("daily", tick.name, cron="@hourly", tenant="a", create_only=True)
    assert list(Schedule.objects.values_list("cron", flat=True)) == ["@daily", "@daily"]


def test_concurrent_saves_create_one_schedule(transactional_db):
    def save(_):
        try:
            return tick.schedule("shared", cron="@daily").id
        finally:
            connection.close()

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(save, range(8))) == {Schedule.objects.get().id}


def test_scheduled_job_has_payload_and_options():
    schedule = report.using(tenant="acme", max_attempts=2).schedule(
        "acme",
        every=60,
        payload={"account": 7, "token": "hunter2"},
        backoff=Backoff.fixed(5),
        timeout=None,
        metadata={"plan": "gold"},
    )
    assert "queue_name" not in schedule.options
    assert "hunter2" not in str(schedule.visible_payload)
    (job,) = testing.drain(schedules=True, advance=61)
    assert (job.return_value, job.schedule, job.tenant, job.metadata) == (
        7,
        schedule,
        "acme",
        {"plan": "gold"},
    )
    assert (job.queue_name, job.priority, job.max_attempts, job.timeout) == ("reports", 3, 2, None)
    assert job.backoff == Backoff.fixed(5)


def test_save_accepts_typed_or_stored_payload():
    ada = Person.objects.create(username="ada")
    at = datetime(2030, 1, 1, tzinfo=ZoneInfo("Asia/Tokyo"))
    typed = greet.schedule("typed", every=60, payload={"person": ada, "at": at})
    greet.schedule("stored", every=60, payload=typed.payload)
    assert [job.return_value for job in testing.drain(schedules=True, advance=61)] == ["ada Asia/Tokyo"] * 2


def test_save_accepts_remote_task_named_by_pattern(configure, set_clock):
    configure(REMOTE_TASKS=["images.*"])
    set_clock("2030-01-01 00:00")
    save.save_schedule("sweep", "images.sweep", every=60, payload={"size": 3})
    set_clock("2030-01-01 00:01:01")
    dispatch_schedules()
    assert Job.objects.values_list("runner", "payload").get() == (ExecutorType.REMOTE, {"size": 3})


def test_resume_skips_occurrences_missed_while_paused(set_clock):
    set_clock("2030-01-01 00:10")
    schedule = tick.schedule("hourly", cron="@hourly")
    schedule.pause()
    set_clock("2030-01-01 05:10")
    dispatch_schedules()
    assert schedule.next_runs() == []
    schedule.resume()
    dispatch_schedules()
    assert (get_occurrences(), format_utc(schedule.next_run_at)) == ([], "2030-01-01 06:00:00")


def test_resume_unpaused_schedule_loses_no_occurrence(set_clock):
    set_clock("2030-01-01 00:10")
    schedule = tick.schedule("hourly", cron="@hourly")
    set_clock("2030-01-01 01:10")
    schedule.resume()
    dispatch_schedules()
    assert get_occurrences() == ["2030-01-01 01:00:00"]


def test_run_now_while_paused_keeps_next_run():
    schedule = tick.schedule("yearly", cron="@yearly", paused=True)
    upcoming = format_utc(schedule.next_run_at)
    job = schedule.run_now()
    assert [(drained.id, drained.status) for drained in testing.drain()] == [(job.id, "completed")]
    assert (format_utc(schedule.next_run_at), schedule.last_enqueued_at) == (upcoming, job.scheduled_for)


def test_run_now_with_skip_if_running_rejects_overlap():
    schedule = tick.schedule("yearly", cron="@yearly", skip_if_running=True)
    schedule.run_now()
    with pytest.raises(InvalidState, match="unfinished"):
        schedule.run_now()
    testing.drain()
    schedule.run_now()
    assert schedule.jobs.count() == 2


def test_delete_keeps_jobs():
    schedule = tick.schedule("often", every=60)
    job = schedule.run_now()
    schedule.delete()
    assert [(drained.id, drained.schedule) for drained in testing.drain(schedules=True, advance=600)] == [
        (job.id, None)
    ]
    with pytest.raises(InvalidState, match="has been deleted"):
        schedule.run_now()


def test_async_methods_control_schedule():
    async def use():
        schedule = await tick.aschedule("any", cron="@daily")
        await schedule.apause()
        was_paused = schedule.paused
        await schedule.aresume()
        job = await schedule.arun_now()
        await schedule.adelete()
        return was_paused, schedule.paused, job.task_name

    assert async_to_sync(use)() == (True, False, tick.name)
    assert not Schedule.objects.exists()
