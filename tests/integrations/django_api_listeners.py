"""A task whose module records Django's signals, in whichever process runs it."""

import time

from django.dispatch import receiver
from django.tasks import task
from django.tasks.signals import task_finished

from tests.app.models import Entry


@task
def linger():
    Entry.objects.create(label="lingering")
    while True:
        time.sleep(0.01)


@receiver(task_finished)
def record(task_result, **_):
    Entry.objects.create(label=task_result.id, data=task_result.status)
