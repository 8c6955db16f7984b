"""Builds rows for, visits and posts to every admin page, for the tests that cover all pages."""

from django.contrib import admin
from django.contrib.admin.models import LogEntry
from django.core.management import call_command
from django.db import connections
from django.test import Client

from django_flowq import Flow, Ref
from django_flowq.db import database
from django_flowq.models import ApiKey, DeadLetter, Job, Overview, Schedule, Workflow
from django_flowq.testing import drain
from tests.admin.console import Console, get_admin_url
from tests.admin.tasks import charge, flaky, refuse
from tests.app.models import Person

SECRET = "s3cr3t-card"
MARKUP = '<script>alert("x")</script>\'%s{0}'
MODELS = (Job, DeadLetter, Workflow, Schedule, ApiKey)


class OwnAliasRouter:
    def db_for_write(self, model, **hints):
        return "jobs" if model._meta.app_label == "django_flowq" else "default"

    db_for_read = db_for_write

    def allow_migrate(self, alias, app_label, **hints):
        return (alias == "jobs") == (app_label == "django_flowq")


def create_rows_and_urls():
    """Create rows that contain markup and secrets, and return the URL of every page."""
    markup_options = {"queue_name": MARKUP, "tenant": MARKUP, "metadata": {MARKUP: MARKUP}}
    charge.enqueue(SECRET, -1)
    charge.enqueue(SECRET, 1)
    refuse.using(**markup_options).enqueue(MARKUP)
    flaky.enqueue()
    flow = Flow(MARKUP, context={"card": SECRET, MARKUP: 1})
    flow.step("<b>pay</b>", charge.prepare(Ref("card"), 1))
    flow.step("again", charge.prepare(SECRET, -1), after=["<b>pay</b>"])
    flow.start()
    drain()
    schedule = charge.schedule(MARKUP, every=60, payload={"card": SECRET, "cents": 1}, **markup_options)
    schedule.run_now()
    ApiKey.issue(MARKUP, tenant=MARKUP)
    rows = [row for model in MODELS for row in model.objects.all()]
    return [
        get_admin_url(Overview, queue=MARKUP),
        *(get_admin_url(model) for model in MODELS),
        get_admin_url(Job, tenant=MARKUP, queue_name=MARKUP, q=MARKUP),
        *(get_admin_url(type(row), "change", row.pk) for row in rows),
        *(get_admin_url(DeadLetter, "replay", dead_letter.pk) for dead_letter in DeadLetter.objects.all()),
        get_admin_url(DeadLetter, "analysis"),
        get_admin_url(Schedule, "add"),
        get_admin_url(Schedule, "edit", schedule.pk),
        get_admin_url(Schedule, "history", schedule.pk),
        get_admin_url(ApiKey, "add"),
    ]


def post_all_operations(console):
    """Post every operation of every model as a row button, for a selection, and for all matching rows."""
    for model in MODELS:
        row_ids = list(database.get_queryset(model).values_list("pk", flat=True))
        form_data = {"confirmed": "yes", "priority": 3, "newest": max(row_ids)}
        for operation in admin.site.get_model_admin(model).operations:
            yield console.post(get_admin_url(model, "do", max(row_ids), operation.name), **form_data)
            for across in (0, 1):
                yield console.post(
                    get_admin_url(model),
                    action=operation.name,
                    _selected_action=row_ids,
                    select_across=across,
                    **form_data,
                )


def visit_all_pages():
    for alias in connections:
        call_command("migrate", database=alias, run_syncdb=True, verbosity=0)
    client = Client()
    client.force_login(Person.objects.create_superuser("admin"))
    console = Console(client)
    pages = [*map(console.get, create_rows_and_urls()), *post_all_operations(console)]
    assert {page.status for page in pages} == {200}
    assert LogEntry.objects.count() > 20
