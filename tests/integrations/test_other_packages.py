"""flowq beside other installed packages."""

from pathlib import Path

import pytest
from django.conf import settings

import django_flowq
from django_flowq import DeadLetter, task, testing

CACHALOT_SCRIPT = """
import django
django.setup()
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django_flowq import Job, Worker
from tests.app.models import Entry
from tests.jobs.tasks import add

def count_repeated_queries(rows):
    list(rows.all())
    with CaptureQueriesContext(connection) as queries:
        list(rows.all())
    return len(queries)

assert count_repeated_queries(Entry.objects) == 0, "the project's own queries are not cached"
assert count_repeated_queries(Entry.objects.filter(label__in=Job.objects.values("task_name"))) == 1
for model in django.apps.apps.get_app_config("django_flowq").get_models():
    assert count_repeated_queries(model.objects) == 1, model

job = add.enqueue(1)
assert Job.objects.get().status == "pending"
with Worker(concurrency=1):
    assert job.wait(timeout=60).status == Job.objects.get().status == "completed"
"""


@pytest.mark.long
def test_read_with_cachalot_and_shared_cache_queries_database(start_program, tmp_path):
    apps = settings.INSTALLED_APPS
    cache = {
        "BACKEND": "django.core.cache.backends.filebased.FileBasedCache",
        "LOCATION": str(tmp_path / "cache"),
    }
    # The two database runs cover the two orders.
    is_first = "sqlite" in settings.DATABASES["default"]["ENGINE"]
    program = start_program(
        "-c",
        CACHALOT_SCRIPT,
        INSTALLED_APPS=["cachalot", *apps] if is_first else [*apps, "cachalot"],
        CACHES={"default": cache},
    )
    assert program.wait(90) == 0, program.output


SIBLING_PATH = f"{Path(django_flowq.__file__).parent}_extras/tasks.py"
sibling = {"__name__": "django_flowq_extras.tasks"}
exec(compile("def export_report(): raise ValueError('no rows')", SIBLING_PATH, "exec"), sibling)
export_report = task(max_attempts=1)(sibling["export_report"])


@pytest.mark.once
def test_failure_in_sibling_package_keeps_its_frames(db):
    job = export_report.enqueue()
    testing.drain()
    assert SIBLING_PATH in job.attempts.get().traceback
    assert DeadLetter.objects.get().location == "django_flowq_extras.tasks.export_report"
