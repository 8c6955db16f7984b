import shlex
import sys
from datetime import timedelta

import pytest
from django.contrib.sessions.models import Session
from django.core import checks
from django.core.management import call_command
from django.utils import timezone
from django_crontab.management.commands.crontab import Command as CrontabCommand

from django_flowq import Job, Schedule, testing
from django_flowq.db import clock
from django_flowq.schedules import declared
from tests.app.models import Entry
from tests.schedules.support import dispatch_schedules
from tests.schedules.tasks import report, tick

NOTE = "tests.integrations.cron_targets.note"
ALL_ENTRY_FORMS = [
    ("*/5 * * * *", NOTE),
    ("1 * * * *", NOTE, ">> /dev/null"),
    ("2 * * * *", NOTE, ["a", 1]),
    ("3 * * * *", NOTE, ("b",), {"deep": {"list": [1]}}),
    ["4 * * * *", NOTE, [], {"c": None}, "2>&1"],
    ("6 * * * *", NOTE, "> /dev/null", {"d": 1}),
    ("@hourly", NOTE),
    ("@hourly", NOTE),
]


@pytest.fixture(autouse=True)
def fake_crontab(settings, tmp_path):
    """Replace the crontab program with a fake, and return the file that holds its table."""
    table, program, manage = tmp_path / "table", tmp_path / "crontab", tmp_path / "manage.py"
    table.touch()
    program.write_text(f'#!/bin/sh\nif [ "$1" = -l ]; then cat "{table}"; else cp "$1" "{table}"; fi\n')
    program.chmod(0o755)
    manage.write_text(
        "from django.core.management import execute_from_command_line\n"
        "if __name__ == '__main__':\n    execute_from_command_line()\n"
    )
    settings.CRONTAB_EXECUTABLE, settings.CRONTAB_DJANGO_MANAGE_PATH = str(program), str(manage)
    return table


@pytest.fixture
def cronjobs(settings, configure):
    def use(*entries):
        settings.CRONJOBS = list(entries)
        configure(RUN_CRONJOBS=True)

    return use


def read_commands(table):
    return [
        shlex.split(line[line.index(sys.executable) :], comments=True)
        for line in table.read_text().splitlines()
    ]


def get_notes():
    found = sorted(map(str, Entry.objects.values_list("data", flat=True)))
    Entry.objects.all().delete()
    return found


def run_checks():
    return [(message.id, message.msg) for message in checks.run_checks(tags=["flowq"])]


def test_run_each_entry_form_matches_django_crontab(db, cronjobs, fake_crontab):
    cronjobs(*ALL_ENTRY_FORMS)
    call_command(CrontabCommand(), "add", verbosity=0)
    for command in read_commands(fake_crontab):
        call_command(CrontabCommand(), *command[3:5])
    theirs = get_notes()

    declared.sync_schedules()
    for schedule in Schedule.objects.all():
        schedule.run_now()
    assert {job.status for job in testing.drain()} == {"completed"}
    assert get_notes() == theirs
    assert len(theirs) == len(ALL_ENTRY_FORMS)


def test_cronjobs_without_setting_are_not_scheduled(db, settings):
    settings.CRONJOBS = [("* * * * *", NOTE, ">> log")]
    assert (testing.drain(schedules=True, advance=120), run_checks()) == ([], [])


def test_command_entry_runs_on_time_with_history(cronjobs, set_clock):
    Session.objects.create(session_key="old", expire_date=timezone.now() - timedelta(days=1))
    cronjobs(("0 4 * * *", "django.core.management.call_command", ["clearsessions"], {"verbosity": 0}))
    set_clock("2030-01-01 00:00")
    (job,) = testing.drain(schedules=True, advance=timedelta(days=1))
    assert job.task_name.startswith("cron:clearsessions:")
    assert (job.attempts.get().outcome, Session.objects.count()) == ("completed", 0)
    assert job.schedule.description == "At 04:00 every day (America/Chicago)"


@pytest.mark.parametrize(("status", "ending"), [(0, "completed"), (3, "failed")])
def test_exit_status_sets_outcome_without_retry(cronjobs, set_clock, status, ending):
    cronjobs(("@hourly", "tests.integrations.cron_targets.leave", [status]))
    set_clock("2030-01-01 00:30")
    (job,) = testing.drain(schedules=True, advance=3000)
    assert (job.status, job.runs, job.timeout) == (ending, 1, None)


@pytest.mark.parametrize(("locked", "jobs"), [(True, 1), (False, 2)])
def test_lock_jobs_setting_prevents_overlap(cronjobs, settings, set_clock, locked, jobs):
    settings.CRONTAB_LOCK_JOBS = locked
    cronjobs(("* * * * *", NOTE))
    for minute in range(3):
        set_clock(f"2030-01-01 00:0{minute}:01")
        declared.sync_schedules()
        dispatch_schedules()
    assert Job.objects.count() == jobs


def test_pause_survives_change_of_time(db, cronjobs):
    cronjobs(("@daily", NOTE, ["a"]))
    declared.sync_schedules()
    Schedule.objects.get().pause()
    cronjobs(("@hourly", NOTE, ["b"]), ("@weekly", NOTE, ["a"]))
    declared.sync_schedules()
    assert dict(Schedule.objects.values_list("cron", "paused")) == {"@weekly": True, "@hourly": False}


@pytest.mark.once
@pytest.mark.parametrize(
    ("entry", "code", "words"),
    [
        (("@reboot", NOTE), "W021", "@reboot"),
        (("@daily", NOTE, ">> /var/log/note"), "W022", ">> /var/log/note"),
        (("@daily", NOTE, [], {}, "| logger"), "W022", "| logger"),
        (("@daily", "tests.nowhere.note"), "E021", "tests.nowhere"),
        (("@daily", "django.core.management.call_command", ["nope"]), "E021", "'nope'"),
        (("@daily",), "E021", "CRONJOBS[1]"),
        (("@daily", NOTE, {"a": 1}), "E021", "a list and then a dict"),
        (("@daily", NOTE, [object()]), "E021", "JSON"),
        (("0 24 * * *", NOTE, [1]), "E020", "hour"),
    ],
)
def test_check_reports_unsupported_entries(cronjobs, entry, code, words):
    cronjobs(("@daily", "os.getpid"), entry)
    ((found, message),) = run_checks()
    assert (found, words in message) == (f"flowq.{code}", True)


@pytest.mark.once
def test_check_warns_of_shell_settings_and_double_scheduling(cronjobs, settings):
    settings.INSTALLED_APPS = [*settings.INSTALLED_APPS, "django_crontab"]
    settings.CRONTAB_COMMAND_PREFIX = "STAGE=production"
    cronjobs(("@daily", NOTE))
    assert sorted(code for code, _ in run_checks()) == ["flowq.W022", "flowq.W023"]
    cronjobs(("* * * * *", "django_flowq.integrations.crontab.run_due", ">> log"))
    assert (run_checks(), declared.get_declaring_tasks()) == ([], [])


def test_run_due_from_cron_runs_due_jobs(settings, start_program, fake_crontab):
    settings.CRONJOBS = [("* * * * *", "django_flowq.integrations.crontab.run_due", [], {"concurrency": 2})]
    call_command(CrontabCommand(), "add", verbosity=0)
    ((_, *command),) = read_commands(fake_crontab)
    schedule = tick.schedule("daily", every=86_400)
    Schedule.objects.update(next_run_at=clock.now())
    report.enqueue(7)

    minute = start_program(
        *command,
        CRONJOBS=settings.CRONJOBS,
        CRONTAB_EXECUTABLE=settings.CRONTAB_EXECUTABLE,
        CRONTAB_DJANGO_MANAGE_PATH=settings.CRONTAB_DJANGO_MANAGE_PATH,
        INSTALLED_APPS=[*settings.INSTALLED_APPS, "django_crontab"],
    )
    # Cron mails whatever a job prints.
    assert (minute.wait(), minute.output) == (0, "")
    assert [job.status for job in Job.objects.all()] == ["completed"] * 2
    assert schedule.jobs.count() == 1
