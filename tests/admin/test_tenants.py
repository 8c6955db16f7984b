"""With TENANT_FOR_USER, the admin is scoped as the API is, and a key is limited by its creator."""

import pytest
from django.test import Client

from django_flowq import Flow, api_keys, pause_queue
from django_flowq.api.viewsets import FlowqViewSet
from django_flowq.models import ApiKey, DeadLetter, Job, Overview, Pause, Schedule, Workflow
from django_flowq.testing import drain
from tests.admin.all_pages import MODELS, post_all_operations
from tests.admin.console import Console, get_admin_url
from tests.admin.tasks import call_partner, each_item, refuse
from tests.api.support import create_user

READ_PERMISSIONS = ("view_job", "view_workflow", "view_schedule", "view_deadletter")


@pytest.fixture
def log_in(db, configure):
    configure(TENANT_FOR_USER="tests.api.support.tenant_for_user")

    def build_console(tenant, *permissions, **fields):
        client = Client()
        client.force_login(create_user("staff", *permissions, last_name=tenant, is_staff=True, **fields))
        return Console(client)

    return build_console


def create_rows(tenant):
    failing = refuse.using(tenant=tenant, queue_name=f"{tenant}-queue")
    failing.using(idempotency_key="shared").enqueue(f"{tenant} error")
    flow = Flow(f"{tenant}-flow")
    flow.step("first", failing.prepare(f"{tenant} error"))
    flow.start(tenant=tenant)
    drain()
    failing.using(run_after=600).enqueue("later")
    each_item.schedule(f"{tenant}-schedule", every=60, tenant=tenant, payload={"item": 1})
    ApiKey.issue(f"{tenant}-key", tenant=tenant)
    pause_queue(f"{tenant}-paused", tenant)


def read_foreign_rows():
    return [list(model.objects.exclude(tenant="acme").order_by("pk").values()) for model in MODELS]


@pytest.mark.long
def test_read_pages_as_tenant_user_shows_only_own_rows(log_in):
    create_rows("acme")
    create_rows("rival")
    ApiKey.issue("rival-operator", all_tenants=True)
    call_partner.using(tenant="rival").enqueue()
    drain()
    console = log_in("acme", "*")
    pages = [console.get(get_admin_url(Overview)), console.get(get_admin_url(DeadLetter, "analysis"))]
    assert (pages[0].response.context["dead_letters"], pages[1].response.context["summary"].total) == (2, 2)
    assert "acme-queue" in pages[0].text
    assert not any(word in pages[0].text for word in ("Throughput", "Workers", "breaker"))
    for model in MODELS:
        pages.append(console.open_list(model))
        assert set(pages[-1].row_ids) == set(model.objects.filter(tenant="acme").values_list("pk", flat=True))
        assert (
            console.open_list(model, tenant="rival").row_ids
            == console.open_list(model, q="rival").row_ids
            == []
        )
        for row in model.objects.exclude(tenant="acme"):
            pages += [console.open_detail(row), console.get(get_admin_url(model, "history", row.pk))]
            assert console.open_list(model, q=str(row.pk)).row_ids == [] or isinstance(row.pk, int)
    assert len(console.open_list(Job, q="shared").row_ids) == 1
    pages.append(
        console.get(get_admin_url(DeadLetter, "replay", DeadLetter.objects.filter(tenant="rival")[0].pk))
    )
    pages.append(console.get(get_admin_url(Schedule, "edit", Schedule.objects.get(tenant="rival").pk)))
    assert [page.url for page in pages if "rival" in page.html or page.status != 200] == []


@pytest.mark.long
def test_run_actions_as_tenant_user_changes_only_own_rows(log_in):
    create_rows("acme")
    create_rows("rival")
    before = read_foreign_rows()
    assert {page.status for page in post_all_operations(log_in("acme", "*"))} == {200}
    assert read_foreign_rows() == before
    assert ApiKey.objects.get(tenant="acme").revoked_at


def test_submit_forms_as_tenant_user_uses_own_tenant(log_in):
    console = log_in("acme", "*")
    fields = {"task_name": each_item.name, "payload": '{"item": 1}', "every": 60, "catch_up": "one"}
    console.post(get_admin_url(Schedule, "add"), name="nightly", tenant="rival", **fields)
    console.post(get_admin_url(ApiKey, "add"), name="shop", tenant="", all_tenants="on", access="read_write")
    pause_queue("emails")
    console.post(get_admin_url(Overview, "pause"), queue_name="default")
    console.post(get_admin_url(Overview, "resume"), queue_name="emails")
    assert console.post(get_admin_url(Overview, "pause", tenant="rival"), queue_name="default").status == 403
    assert Schedule.objects.get().tenant == ApiKey.objects.get().tenant == "acme"
    assert set(Pause.objects.values_list("queue_name", "tenant")) == {("default", "acme"), ("emails", None)}


def test_open_admin_as_user_without_tenant_is_forbidden(log_in):
    console = log_in("", "*")
    page_urls = [
        *map(get_admin_url, (Overview, *MODELS)),
        get_admin_url(ApiKey, "add"),
        get_admin_url(Schedule, "add"),
    ]
    assert {console.get(page_url).status for page_url in page_urls} == {403}
    assert get_admin_url(Workflow) not in console.get("/admin/").html


@pytest.mark.parametrize(
    ("permissions", "is_superuser", "expected"),
    [
        ((), False, set()),
        (READ_PERMISSIONS, False, {"read_only"}),
        (api_keys.PERMISSIONS_BY_ACCESS["read_write"], False, {"read_only", "read_write"}),
        ((), True, {"read_only", "read_write", "worker"}),
    ],
)
def test_create_key_beyond_own_permissions_is_refused(log_in, permissions, is_superuser, expected):
    console = log_in("*", "add_apikey", *permissions, is_superuser=is_superuser)
    for access in ApiKey.Access.values:
        page = console.post(get_admin_url(ApiKey, "add"), name="shop", all_tenants="on", access=access)
        assert access in expected or page.response.context["form"].errors["access"]
    assert set(ApiKey.objects.values_list("access", flat=True)) == expected


def test_list_key_permissions_for_read_write_covers_every_route():
    get_admin_url(Job)  # Imports the URLconf, and so every viewset.
    requirements = {
        route.requirement for viewset in FlowqViewSet.__subclasses__() for route in viewset.get_routes()
    }
    assert set(api_keys.PERMISSIONS_BY_ACCESS["read_write"]) == {
        requirement for requirement in requirements if isinstance(requirement, str)
    }
