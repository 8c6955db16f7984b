"""A project as `startproject` makes it, on SQLite with no OPTIONS."""

import os
import subprocess
import sys

import pytest

from tests.support.processes import ROOT

TASKS = """
from django_flowq import task

@task
def do_nothing(): ...
"""
REQUESTS = """
import time
from django.contrib.auth.models import Group
from django.db import connection, transaction
from django_flowq import Job, Worker
from shop.tasks import do_nothing

with Worker():
    do_nothing.enqueue().wait(60)
    for index in range(20):
        do_nothing.enqueue_many({} for _ in range(100))
        with transaction.atomic():
            Group.objects.count()
            time.sleep(0.02)  # The request's own work, during which the worker tries to write.
            Group.objects.create(name=index)
    Job.objects.latest("id").wait(60)
assert connection.cursor().execute("PRAGMA journal_mode").fetchone() == ("delete",)
"""


@pytest.mark.once
def test_request_beside_busy_worker_succeeds_without_settings_or_warnings(tmp_path):
    env = {name: value for name, value in os.environ.items() if name != "DJANGO_SETTINGS_MODULE"}

    def run_python(*arguments):
        command, options = (
            [sys.executable, *arguments],
            {"cwd": tmp_path, "env": env | {"PYTHONPATH": str(ROOT)}},
        )
        result = subprocess.run(command, **options, capture_output=True, text=True, timeout=100)
        assert result.returncode == 0, result.stderr
        return result.stderr

    run_python("-m", "django", "startproject", "shop", ".")
    (tmp_path / "shop/tasks.py").write_text(TASKS)
    with (tmp_path / "shop/settings.py").open("a") as settings:
        settings.write('INSTALLED_APPS += ["django_flowq", "shop"]\n')
    assert run_python("manage.py", "migrate") == ""
    assert "locked" not in run_python("manage.py", "shell", "--no-imports", "-c", REQUESTS)
