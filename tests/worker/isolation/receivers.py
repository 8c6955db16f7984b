"""Apps for workers: a connection set-up with a receiver that changes state, and the Sentry tasks."""

from importlib import import_module

from django.apps import AppConfig
from django.db.backends.signals import connection_created

from django_flowq import signals
lazy from tests.app.models import Entry
lazy from tests.worker.isolation import tasks


def set_up_connection(connection, **_):
    with connection.cursor() as cursor:
        cursor.execute("PRAGMA cache_size = 77" if connection.vendor == "sqlite" else "SET app.region = '77'")


def record_and_change_state(job, **_):
    if job.tenant == "receiver":
        Entry.objects.create(label="receiver", data=tasks.read_state())
        tasks.change_state()


class ReceiversConfig(AppConfig):
    name = "tests.worker.isolation"

    def ready(self):
        connection_created.connect(set_up_connection)
        signals.job_completed.connect(record_and_change_state)


class SentryConfig(AppConfig):
    name = "tests.worker.isolation"

    def ready(self):
        import_module("tests.worker.isolation.sentry_tasks")
