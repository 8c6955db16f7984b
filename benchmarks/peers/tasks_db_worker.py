"""django-tasks-db: enqueue COUNT jobs of TASK, drain them, and print the rate."""

import sys

import django
from django.conf import settings
from django.core.management import call_command
from django.db import transaction
from django.db.models import Count, Max, Min
from django.tasks import task

settings.INSTALLED_APPS = ["django_flowq", "benchmarks", "django_tasks_db"]
settings.TASKS = {"default": {"BACKEND": "django_tasks_db.DatabaseBackend"}}
django.setup()

from django_tasks_db.models import DBTaskResult  # noqa: E402

from benchmarks.harness import execute_sql  # noqa: E402
from benchmarks.tasks import read_and_write  # noqa: E402


@task
def noop(key):
    pass


@task
def deposit(key):
    read_and_write(key)


def main(name, count):
    call_command("migrate", DBTaskResult._meta.app_label, verbosity=0, skip_checks=True)
    DBTaskResult.objects.all().delete()
    with transaction.atomic():
        for n in range(count):
            globals()[name].enqueue(n + 1)
    execute_sql(f"ANALYZE {DBTaskResult._meta.db_table}")
    call_command("db_worker", "--batch", "--no-startup-delay", verbosity=0, skip_checks=True)
    run = DBTaskResult.objects.filter(status="SUCCESSFUL").aggregate(
        first=Min("started_at"), last=Max("finished_at"), done=Count("id")
    )
    print("rate", run["done"] / (run["last"] - run["first"]).total_seconds())


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
