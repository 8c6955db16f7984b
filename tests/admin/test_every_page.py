"""Invariants that hold on every admin page."""

import re

import pytest
from django.apps import apps
from django.contrib import admin
from django.contrib.admin.models import LogEntry
from django.db import connection
from django.urls import path

from django_flowq.admin import register
from django_flowq.models import ApiKey, DeadLetter, Job, Overview, Schedule, Workflow
from django_flowq.testing import drain
from tests.admin.all_pages import MODELS, SECRET, create_rows_and_urls, post_all_operations
from tests.admin.console import Console, get_admin_url
from tests.admin.tasks import charge

own_site = admin.AdminSite(name="own")
register(own_site)
urlpatterns = [path("own/", own_site.urls)]


class ReplicaRouter:
    """Reads of our tables go to a database that does not exist, so that any such read raises."""

    def db_for_read(self, model, **hints):
        return "replica" if model._meta.app_label == "django_flowq" else None

    def db_for_write(self, model, **hints):
        return "default"


@pytest.fixture
def page_urls(db):
    return create_rows_and_urls()


def dump_tables():
    models = [*apps.get_app_config("django_flowq").get_models(), LogEntry]
    return {model: list(model._base_manager.values()) for model in models}


def test_render_pages_hides_secrets_escapes_markup_and_has_no_inline_code(console, page_urls):
    for page_url in page_urls:
        page = console.get(page_url)
        assert page.status == 200, page_url
        assert SECRET not in page.html, page_url
        for tag, attributes in page.tags:
            assert tag not in ("style", "b"), page_url
            assert not any(name == "style" or name.startswith("on") for name in attributes), page_url
            assert tag != "script" or attributes["src"].startswith(("/static/", "/admin/")), page_url


@pytest.mark.parametrize("secret", ['say "s3cr3t"\n', "s3cr3t" * 20_000], ids=["escaped", "cut"])
def test_render_result_containing_secret_redacts_it(console, secret):
    job = charge.enqueue(secret, 1)
    drain()
    page = console.open_detail(job)
    assert 'Result{ "card": "********" }' in page.text
    assert "s3cr3t" not in page.html


def test_search_for_secret_matches_nothing(console, page_urls):
    for model in MODELS:
        for term in (SECRET, SECRET[:5], f"card={SECRET}", f'card="{SECRET}"', "card__startswith=s3"):
            assert console.open_list(model, q=term).row_ids == []
    assert len(console.open_list(Job, q="cents=-1").row_ids) == 2
    lookups = {
        Job: "payload__card__startswith",
        DeadLetter: "job__payload__card__startswith",
        Workflow: "initial_context__icontains",
        Schedule: "payload__icontains",
        ApiKey: "digest__gt",
    }
    for model, lookup in lookups.items():
        assert console.open_list(model, **{lookup: "s3"}).status == 400
    assert console.get(get_admin_url(DeadLetter, "analysis", job__payload__card=SECRET)).status == 400


def test_search_argument_marked_sensitive_on_task_or_job_matches_nothing(console):
    charge.enqueue(SECRET, 1)
    Job.objects.update(task_name="removed.since")
    charge.enqueue(SECRET, 1)
    Job.objects.filter(task_name=charge.name).update(traits=None)
    assert console.open_list(Job, q=f"card={SECRET}").row_ids == []
    assert len(console.open_list(Job, q="cents=1").row_ids) == 2


@pytest.mark.long
def test_view_only_staff_get_no_actions_and_change_nothing(staff, page_urls):
    viewer = staff(*(f"view_{model._meta.model_name}" for model in MODELS))
    before = dump_tables()
    for page_url in page_urls:
        page = viewer.get(page_url)
        assert page.status == (403 if re.search("/(add|edit|replay)/", page_url) else 200), page_url
        assert not page.buttons and 'name="action"' not in page.html, page_url
    for page in post_all_operations(viewer):
        assert page.status == (403 if "/do/" in page.url else 200)
    newest = DeadLetter.objects.latest("id").pk
    for page_url in (
        get_admin_url(Overview, "pause"),
        get_admin_url(Overview, "resume"),
        get_admin_url(DeadLetter, "analysis"),
    ):
        assert viewer.post(page_url, queue_name="default", newest=newest).status == 403
    assert dump_tables() == before


def test_open_pages_without_permissions_is_forbidden(staff, page_urls):
    outsider = staff()
    assert {outsider.get(page_url).status for page_url in page_urls} == {403}


def test_post_to_default_model_forms_as_superuser_is_rejected(console, page_urls):
    before = dump_tables()
    for model in MODELS:
        key = model.objects.first().pk
        assert console.post(get_admin_url(model, "change", key), status="completed").status == 405
        if model is not Schedule:
            assert console.post(get_admin_url(model, "delete", key), post="yes").status == 403
    assert {console.post(get_admin_url(model, "add")).status for model in (Job, DeadLetter, Workflow)} == {
        403
    }
    assert dump_tables() == before


@pytest.mark.long
def test_open_pages_uses_no_replica_and_no_request_transaction(console, page_urls, settings, monkeypatch):
    settings.DATABASE_ROUTERS = [ReplicaRouter()]
    monkeypatch.setitem(connection.settings_dict, "ATOMIC_REQUESTS", True)
    depths = set()

    def record_depth(execute, sql, *rest):
        if "flowq_" in sql:
            depths.add(len(connection.atomic_blocks))
        return execute(sql, *rest)

    with connection.execute_wrapper(record_depth):
        assert {console.get(page_url).status for page_url in page_urls} == {200}
    assert depths == {len(connection.atomic_blocks)}
    assert {page.status for page in post_all_operations(console)} == {200}
    assert LogEntry.objects.count() > 20


@pytest.mark.once
def test_render_custom_site_with_german_locale_and_naive_times_succeeds(admin_client, page_urls, settings):
    settings.ROOT_URLCONF, settings.USE_TZ = __name__, False
    settings.LANGUAGE_CODE, settings.USE_THOUSAND_SEPARATOR = "de", True
    for page_url in page_urls:
        page = Console(admin_client).get(page_url.replace("/admin/", "/own/"))
        assert page.status == 200, page_url
        assert '"/admin/' not in page.html
        sizes = [
            attributes.get(name, "")
            for tag, attributes in page.tags
            if tag == "rect"
            for name in ("y", "height")
        ]
        assert "," not in "".join(sizes)


@pytest.mark.once
def test_open_pages_with_separate_database_alias_succeeds(start_program):
    database = {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}
    program = start_program(
        "-c",
        "import django; django.setup(); from tests.admin import all_pages; all_pages.visit_all_pages()",
        DATABASES={"default": database, "jobs": database},
        DATABASE_ROUTERS=["tests.admin.all_pages.OwnAliasRouter"],
    )
    assert program.wait() == 0, program.output


@pytest.mark.parametrize(
    ("model", "action", "parameters"),
    [
        (Job, "cancel", ("q", "before", "step", "schedule", "tenant", "created_before")),
        (DeadLetter, "purge", ("before", "pattern")),
    ],
)
def test_request_with_invalid_input_causes_no_server_error(admin_client, model, action, parameters):
    for invalid_value in ("a=\0", "9" * 30, "0001-01-01"):
        responses = [admin_client.get(get_admin_url(model, **{name: invalid_value})) for name in parameters]
        responses += [
            admin_client.get(get_admin_url(model, page, invalid_value)) for page in ("change", "history")
        ]
        assert all(response.status_code in (200, 302) for response in responses)
        selection = {"action": action, "index": 0, "_selected_action": invalid_value}
        assert admin_client.post(get_admin_url(model), selection).status_code == 400
