"""`beat_schedule`, and the system checks."""

import re
from datetime import UTC, datetime, timedelta
from itertools import islice

import pytest
from celery.schedules import crontab, schedule
from django.core import checks

from django_flowq.models import Job, Schedule
from django_flowq.schedules import cron
from django_flowq.testing import drain

pytestmark = [pytest.mark.django_db, pytest.mark.once]


def get_errors():
    return [f"{error.id} {error.msg}" for error in checks.run_checks(tags=["flowq"]) if "E03" in error.id]


def test_interval_entry_publishes_with_its_options(app):
    app.conf.beat_schedule = {
        "sum": {"task": "add", "schedule": 60, "args": [1, 2], "options": {"queue": "q"}}
    }
    drain(schedules=True, advance=timedelta(seconds=150), raise_errors=True)
    assert list(Job.objects.filter(task_name="add").values_list("queue_name", "result")) == [("q", 3)] * 2


def test_crontab_entry_requires_both_days_to_match(app):
    app.conf.timezone = "Europe/Berlin"
    app.conf.beat_schedule = {"omen": {"task": "add", "schedule": crontab(0, 9, "fri", 13)}}
    drain(schedules=True)
    row = Schedule.objects.get(name__endswith="omen", is_declared=True)
    occurrences = cron.iterate_occurrences(row.cron, row.timezone, datetime(2030, 1, 1, tzinfo=UTC))
    assert [f"{time:%F %H}" for time in islice(occurrences, 2)] == ["2030-09-13 07", "2030-12-13 08"]
    assert cron.describe_cron(row.cron).endswith("but only on Friday")


def test_check_with_default_settings_reports_nothing():
    assert get_errors() == []


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("beat_schedule", {"odd": {"task": "add", "schedule": schedule(60, relative=True)}}, "E033.*'odd'"),
        ("beat_schedule", {"fast": {"task": "add", "schedule": 0.001}}, "E033.*'fast'"),
        ("worker_pool", "gevent", "E031.*worker_pool"),
        ("task_protocol", 1, "E031.*task_protocol"),
        ("beat_scheduler", "redbeat.RedBeatScheduler", "E031.*beat_scheduler"),
        ("task_annotations", {"add": {"flowq": {"tenant": "z"}}}, "E032.*'add'.*no argument 'z'"),
        ("task_annotations", {"add": {"flowq": {"uniq": 1}}}, "E032.*Did you mean 'unique'"),
    ],
)
def test_check_with_unsupported_option_names_it(app, name, value, expected):
    app.conf[name] = value
    (error,) = get_errors()
    assert re.search(expected, error)
