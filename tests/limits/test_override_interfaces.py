"""Overrides of named limits from the admin and from `flowq limits`."""

import json
from io import StringIO

import pytest
from django.core.management import CommandError, call_command
from django.urls import reverse

from django_flowq import TENANT, RateLimit, override_limit, task, tenancy
from django_flowq.models import LimitOverride
from django_flowq.testing import drain

ADD_PAGE = "admin:django_flowq_limitoverride_add"


@pytest.fixture
def work(db):
    @task(name=f"{__name__}.work", rate_limit=RateLimit(1, per=3_600, key=TENANT, name="plan"))
    def work() -> None: ...

    work.using(tenant="acme").enqueue_many([{}] * 5)


def run_command(*arguments):
    call_command("flowq", "limits", *arguments, stdout=(output := StringIO()))
    return output.getvalue()


def test_command_sets_lists_and_resets_an_override(work):
    assert "rate_limit plan for acme to limit=3" in run_command(
        "set", "plan", "--key", "acme", "--limit", "3"
    )
    assert len(drain()) == 3
    assert "limit=1 per=3600" in run_command("list")
    assert json.loads(run_command("list", "--json"))["overrides"] == [
        {"name": "plan", "kind": "rate_limit", "key": "acme", "numbers": {"limit": 3}}
    ]
    assert "Removed" in run_command("reset", "plan", "--key", "acme")
    with pytest.raises(CommandError, match="takes one or more of: limit, per"):
        run_command("set", "plan", "--half-open-max", "3")
    assert not LimitOverride.objects.exists()


def test_admin_sets_shows_and_removes_an_override(work, admin_client):
    values = {"name": "rate_limit:plan", "key": "acme"}
    assert "limit" in admin_client.post(reverse(ADD_PAGE), values | {"limit": 0}).context["form"].errors
    assert "limit=4" in admin_client.post(reverse(ADD_PAGE), values | {"limit": 4}, follow=True).text
    assert len(drain()) == 4
    override_id = LimitOverride.objects.get().id
    detail_page = admin_client.get(reverse("admin:django_flowq_limitoverride_change", args=[override_id]))
    assert "limit=4" in detail_page.text
    url = reverse("admin:django_flowq_limitoverride_do", args=[override_id, "remove"])
    admin_client.post(url, {"confirmed": "yes"})
    assert not LimitOverride.objects.exists()


def test_admin_user_of_one_tenant_cannot_change_overrides(work, admin_client, monkeypatch):
    override = override_limit("plan", key="acme", limit=2)
    monkeypatch.setattr(tenancy, "get_user_tenant", lambda user: "acme")
    assert admin_client.post(reverse(ADD_PAGE), {"name": "rate_limit:plan", "limit": 9}).status_code == 403
    url = reverse("admin:django_flowq_limitoverride_do", args=[override.id, "remove"])
    assert admin_client.post(url, {"confirmed": "yes"}).status_code == 403
