"""Celery's tasks on real workers. Each test checks several things, because workers start slowly."""

import json
from importlib.util import find_spec

import pytest
from celery import chord
from celery.exceptions import TaskRevokedError, TimeLimitExceeded, WorkerLostError
from django.db import transaction

from django_flowq import InvalidOption, Worker
from django_flowq.models import DeadLetter, Job
from tests.integrations.celery.conftest import URLS
from tests.integrations.celery.project import tasks
from tests.support.processes import get_headless_apps
from tests.support.waiting import wait_until

TIMEOUT = 60


@pytest.mark.once
def test_worker_options_follow_pool_settings(app):
    app.conf.update(worker_concurrency=3, worker_max_tasks_per_child=7)
    options = Worker().options
    assert (options.processes, options.concurrency, options.max_jobs) == (3, 1, 7)
    with pytest.raises(InvalidOption, match="--processes"):
        Worker(concurrency=8)
    assert Worker(concurrency=8, queues=["default"]).options.concurrency == 8
    app.conf.worker_pool = "threads"
    assert (Worker().options.processes, Worker().options.concurrency) == (1, 3)


@pytest.mark.once
def test_project_without_celery_imports_none_of_it(start_program):
    script = (
        "import django, sys; django.setup(); import django_flowq; django_flowq.Worker(); "
        "print({'celery', 'kombu', 'django_flowq.integrations.celery'}.intersection(sys.modules))"
    )
    program = start_program("-c", script, **get_headless_apps())
    assert (program.wait(), program.output.strip()) == (0, "set()")


@pytest.mark.postgres
def test_worker_runs_canvas_and_enforces_limits_and_answers_commands(app, start_celery_worker):
    start_celery_worker()
    assert chord([tasks.add.s(n, n) for n in range(20)], tasks.total.s()).delay().get(TIMEOUT) == 380
    is_main_thread, _, calls = tasks.describe_process.delay().get(TIMEOUT)
    assert is_main_thread and calls[0] == "worker_process_init"
    # Unless a notification wakes it, this outlasts the test's own timeout.
    assert tasks.sleep.delay(0.3).get(interval=3600) is None

    assert tasks.sleep.apply_async([TIMEOUT], soft_time_limit=0.2).get(TIMEOUT) == "soft limit"
    with pytest.raises(TimeLimitExceeded):
        tasks.sleep.apply_async([TIMEOUT], time_limit=0.2).get(TIMEOUT)

    result = tasks.sleep.delay(TIMEOUT)
    wait_until(lambda: result.state == "SLEEPING")
    inspect = app.control.inspect()
    ((node, reply),) = inspect.ping().items()
    assert reply == {"ok": "pong"}
    assert [request["id"] for request in inspect.active()[node]] == [result.id]
    assert "add" in inspect.registered()[node]
    result.revoke(terminate=True)
    with pytest.raises(TaskRevokedError):
        result.get(TIMEOUT)


@pytest.mark.long
@pytest.mark.postgres
def test_crash_reruns_only_unstarted_and_late_acknowledged_tasks(start_celery_worker, tmp_path):
    path, texts = str(tmp_path / "lines"), [*map(str, range(100)), "crash", *map(str, range(100, 200))]
    with transaction.atomic():
        results = {text: tasks.write_line.delay(path, text) for text in texts}
    start_celery_worker()
    with pytest.raises(WorkerLostError):
        results["crash"].get(TIMEOUT)
    wait_until(lambda: not Job.objects.filter(finished_at=None).exists(), TIMEOUT)
    assert sorted((tmp_path / "lines").read_text().split()) == sorted(texts)
    assert {letter.reason for letter in DeadLetter.objects.all()} == {"worker_crashed"}
    assert (tasks.crash_once.s(str(tmp_path / "marker")) | tasks.add.s(1)).delay().get(TIMEOUT) == 2


@pytest.mark.once
def test_third_party_packages_run_unedited(app, start_celery_worker, start_program, tmp_path):
    mail_backend = "django.core.mail.backends.filebased.EmailBackend"
    overrides = {
        "EMAIL_BACKEND": "djcelery_email.backends.CeleryEmailBackend",
        "CELERY_EMAIL_BACKEND": mail_backend,
        "EMAIL_FILE_PATH": str(tmp_path / "mail"),
        "CELERY_SENTRY_PATH": str(tmp_path / "sentry"),
    }
    apps = ["tests.integrations.celery.project", "djcelery_email", "django_structlog"]
    start_celery_worker(apps=apps[1:], **overrides)
    script = "from django.core.mail import send_mail; send_mail('Receipt', 'Paid', 'a@x.test', ['b@x.test'])"
    installed_apps = get_headless_apps()["INSTALLED_APPS"] + apps
    sender = start_program(
        "-m", "django", "shell", "-c", script, INSTALLED_APPS=installed_apps, **URLS, **overrides
    )
    assert sender.wait() == 0
    wait_until(
        lambda: Job.objects.filter(task_name="djcelery_email_send_multiple", status="completed").exists()
    )
    assert "Subject: Receipt" in next((tmp_path / "mail").iterdir()).read_text()

    result = tasks.get_log_context.delay()
    assert result.get(TIMEOUT)["task_id"] == result.id

    tasks.divide.delay(1, 0).get(TIMEOUT, propagate=False)
    assert (tmp_path / "sentry").read_text().splitlines() == ["divide True"]


@pytest.mark.once
@pytest.mark.skipif(not find_spec("django_celery_beat"), reason="django-celery-beat is not installed")
def test_django_celery_beat_rows_run_and_follow_edits(start_program):
    apps = [*get_headless_apps()["INSTALLED_APPS"], "tests.integrations.celery.project", "django_celery_beat"]
    script = start_program("-m", "tests.integrations.celery.periodic_rows", INSTALLED_APPS=apps, **URLS)
    assert script.wait() == 0
    assert json.loads(script.output.splitlines()[-1]) == [[[1, 2]], [], [[3, 4]], [], [[5, 6]], []]
