"""Edits django-celery-beat's rows, and prints the arguments that are published after each edit.

It is a program of its own, because that package's models cannot be added to a running test process.
"""

import json
from datetime import timedelta

import django
from django.core.management import call_command
from django.db import connection
from django.utils import timezone

django.setup()

from django_celery_beat.models import ClockedSchedule, IntervalSchedule, PeriodicTask  # noqa: E402

from django_flowq.tasks import extensions  # noqa: E402
from django_flowq.testing import drain  # noqa: E402

published = []


def run_round():
    for extension in extensions.load_extensions():
        extension.maintain()
    published.append([job.payload["args"] for job in drain(raise_errors=True)])


def edit_row(row, **changes):
    vars(row).update(changes)
    row.save()
    run_round()


# A database of its own, so that the package's tables do not outlive this program.
connection.settings_dict["NAME"] = ":memory:"
call_command("migrate", verbosity=0, skip_checks=True)
overdue = timezone.now() - timedelta(hours=2)
hourly = IntervalSchedule.objects.create(every=1, period="hours")
row = PeriodicTask(name="hourly", task="add", args="[1, 2]", interval=hourly)
edit_row(row, last_run_at=overdue)
run_round()
edit_row(row, last_run_at=overdue, args="[3, 4]")
edit_row(row, last_run_at=overdue, enabled=False)
clocked = ClockedSchedule.objects.create(clocked_time=overdue)
edit_row(PeriodicTask(name="once", task="add", args="[5, 6]", clocked=clocked, one_off=True))
run_round()
print(json.dumps(published))
