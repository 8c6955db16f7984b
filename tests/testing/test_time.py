import unittest
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from functools import partial

import freezegun
import pytest
import time_machine
from django.db import connection
from django.test import TestCase
from django.utils import timezone
from django.utils.timezone import now as imported_now

from django_flowq import Flow, RateLimit, Snooze, Unique, task, testing
from django_flowq.db import clock
from django_flowq.models import ids
from tests.jobs.tasks import add, explode

DAY = timedelta(days=1)


@task
def remind(remaining: int) -> datetime:
    if remaining:
        remind.using(run_after=3 * DAY).enqueue(remaining - 1)
    return timezone.now()


@pytest.fixture(autouse=True)
def _restore_id_generator(monkeypatch):
    """Ids never descend, so after a test in the future those of later tests would stay there."""
    monkeypatch.setattr(ids, "_last_tick", ids._last_tick)


@pytest.fixture(
    params=[partial(time_machine.travel, tick=False), time_machine.travel, freezegun.freeze_time],
    ids=["time_machine_frozen", "time_machine_ticking", "freezegun"],
)
def travel(request):
    return request.param


def test_drain_with_daily_advances_reaches_the_third_and_sixth_day(flowq):
    remind.enqueue(5)
    assert [len(flowq.drain(advance=DAY)) for _ in range(7)] == [1, 0, 1, 0, 0, 1, 0]
    assert clock.offset == 7 * DAY


def test_drain_with_advance_moves_every_reference_to_timezone_now(flowq):
    remind.using(run_after=DAY).enqueue(0)
    (job,) = flowq.drain(advance=2 * DAY)
    assert job.run_after <= job.return_value <= clock.now() - DAY
    assert clock.now() <= imported_now() <= timezone.now() <= clock.now()


def test_drain_without_use_tz_keeps_timezone_now_naive(flowq, settings):
    settings.USE_TZ = False
    expected = datetime.fromtimestamp(datetime.now().timestamp() + DAY.total_seconds())
    flowq.drain(advance=DAY)
    assert expected <= timezone.now() < expected + DAY


@pytest.mark.parametrize("repetition", range(2))
def test_drain_under_pytest_starts_each_test_at_the_real_time(db, repetition):
    assert timezone.now() <= datetime.now(UTC)
    testing.drain(advance=DAY)
    assert clock.offset == DAY


def test_drain_under_unittest_restores_the_clock_after_each_test_and_class(db):
    offsets = []

    class Tests(TestCase):
        @classmethod
        def setUpTestData(cls):
            testing.drain(advance=DAY)

        def test_first(self):
            testing.drain(advance=DAY)
            testing.drain(advance=DAY)
            offsets.append(clock.offset)

        def test_second(self):
            offsets.append(clock.offset)

    result = unittest.defaultTestLoader.loadTestsFromTestCase(Tests).run(unittest.TestResult())
    assert result.wasSuccessful(), result.errors
    assert (offsets, clock.offset) == ([3 * DAY, DAY], timedelta())
    assert timezone.now() <= datetime.now(UTC)


@pytest.mark.parametrize("year", [2001, 2090])
def test_drain_with_time_library_runs_jobs_when_they_are_due(flowq, travel, year):
    start = datetime(year, 1, 1, tzinfo=UTC)
    with travel(start) as traveller:
        remind.enqueue(3)
        assert [job.created_at.year for job in flowq.drain()] == [year]
        traveller.move_to(start + 2 * DAY)
        assert flowq.drain() == []
        traveller.move_to(start + 4 * DAY)
        (job,) = flowq.drain()
        assert job.return_value.date() == job.finished_at.date() == date(year, 1, 5)
        assert [len(flowq.drain(advance=DAY)) for _ in range(7)] == [0, 0, 1, 0, 0, 1, 0]
        assert timezone.now().date() == date(year, 1, 12)


def test_drain_with_time_library_runs_retries_limits_and_workflows(flowq, travel):
    limited = task(name="limited_in_the_past", rate_limit=RateLimit(1, per=3600))(lambda: None)
    with travel(datetime(2001, 1, 1, tzinfo=UTC)):
        limited.enqueue_many([{}, {}])
        explode.using(max_attempts=2).enqueue("retried")
        workflow = Flow("past").step("sum", add.prepare(1)).start()
        jobs = flowq.drain(advance=True)
        workflow.refresh_from_db()
    assert sorted(job.status for job in jobs) == ["completed"] * 3 + ["failed"]
    assert {row.finished_at.year for row in [*jobs, workflow]} == {2001}


def test_enqueue_with_time_library_round_trips_dates(flowq, travel):
    @task
    def echo(when: datetime, day: date, untyped) -> tuple[datetime, date, list[date]]:
        return when, day, untyped[1:]

    real = datetime.now(UTC)

    def check_round_trip(when):
        echo.enqueue(when, when.date(), [when, when.date()])
        assert flowq.run_next().return_value == (when, when.date(), [when.date()])

    with travel(datetime(2001, 1, 1, tzinfo=UTC)):
        check_round_trip(timezone.now())
        check_round_trip(real)
    check_round_trip(real)


@pytest.mark.postgres
def test_now_without_simulation_follows_the_database(db, monkeypatch):
    monkeypatch.setattr(clock, "get_local_time", lambda: datetime(2001, 1, 1, tzinfo=UTC))
    with connection.cursor() as cursor:
        (server_time,) = cursor.execute("SELECT statement_timestamp()").fetchone()
    assert server_time <= add.enqueue(1).created_at <= clock.now()


def test_drain_with_endless_snooze_names_the_job(flowq):
    @task(name="poll")
    def poll():
        raise Snooze(5)

    job = poll.enqueue()
    with pytest.raises(AssertionError, match=f"job {job.id} of poll snoozes .* max_depth=5"):
        flowq.drain(advance=True, max_depth=5)


def test_drain_with_endless_enqueue_names_the_task(flowq):
    remind.enqueue(-1)
    with pytest.raises(AssertionError, match=r"jobs enqueue \S+remind in a loop.* max_depth=5"):
        flowq.drain(advance=True, max_depth=5)


def test_drain_with_finite_work_ignores_max_depth(flowq):
    for days in range(4):
        remind.using(run_after=days * DAY).enqueue(1)
    explode.using(max_attempts=5).enqueue("retried")
    flow = Flow("chain").step("step0", add.prepare(1))
    for index in range(1, 4):
        flow.step(f"step{index}", add.prepare(1), after=f"step{index - 1}")
    flow.start()
    assert len(flowq.drain(advance=True, max_depth=2)) == 13


def test_drain_with_time_library_fires_schedules(flowq, travel):
    with travel(datetime(2001, 1, 1, 12, tzinfo=UTC)):
        add.schedule("daily", cron="0 0 * * *", timezone="UTC", payload={"a": 1})
        jobs = flowq.drain(schedules=True, advance=2 * DAY)
    assert [job.scheduled_for.day for job in jobs if job.task_name == add.name] == [2, 3]


@dataclass
class Booking:
    day: date
    created_at: datetime


def test_enqueue_with_time_library_round_trips_records_and_keys(flowq, travel):
    @task(unique=Unique())
    def book(booking: Booking, prices: dict[date, int]) -> Booking:
        assert prices == {booking.day: 1}
        return booking

    with travel(datetime(2001, 1, 1, tzinfo=UTC)):
        booking = Booking(date.today(), timezone.now())
        assert book.enqueue(booking, {booking.day: 1}) == book.enqueue(booking, {booking.day: 1})
        assert flowq.drain(raise_errors=True)[0].return_value == booking
