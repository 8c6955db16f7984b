"""A pytest plugin that replaces Celery's embedded worker with `manage.py runworker`."""

import os
from contextlib import contextmanager
from pathlib import Path

import django
from celery.contrib.testing import worker
from django.core.management import call_command

from tests.support.processes import Program


@contextmanager
def start_worker(app, **_):
    app.finalize()
    # One process, like the embedded worker: several tests occupy it to delay another task.
    arguments = ["-m", "django", "runworker", "--skip-checks", "--processes", 1]
    environment = os.environ | {"IS_FLOWQ_WORKER": "1", "PYTHONUNBUFFERED": "1"}
    program = Program(arguments, Path.cwd().parent / "worker.log", environment)
    try:
        yield program.wait_for_output("worker ready")
    finally:
        program.kill()


def pytest_configure():
    django.setup()
    call_command("migrate", verbosity=0, skip_checks=True)
    worker.start_worker = start_worker
