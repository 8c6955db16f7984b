import re

from django.contrib.sessions.models import Session

from django_flowq.models import ApiKey
from tests.admin.console import get_admin_url, get_log_entries


def test_create_key_shows_token_once_and_never_stores_it(console):
    page = console.get(get_admin_url(ApiKey, "add")).submit(name="shop", tenant=" acme ", access="read_only")
    token = re.search(r'id="flowq-token"[^>]*>([^<]+)', page.html)[1]
    key = ApiKey.objects.get()
    assert (key.tenant, key.access, token.startswith(key.hint)) == ("acme", "read_only", True)
    assert "no-store" in page.response["Cache-Control"]
    sessions = [session.get_decoded() for session in Session.objects.all()]
    pages = console.open_list(ApiKey).html + console.open_detail(key).html
    later = f"{pages} {get_log_entries()} {sessions} {console.client.cookies}"
    assert key.hint in later
    assert token not in later
    assert key.digest not in later


def test_create_key_without_exactly_one_scope_is_rejected(console):
    for scope in ({}, {"tenant": "acme", "all_tenants": "on"}):
        page = console.post(get_admin_url(ApiKey, "add"), name="shop", access="read_write", **scope)
        assert page.response.context["form"].errors
    assert not ApiKey.objects.exists()


def test_revoke_key_sets_revoked_at_and_removes_button(console):
    key, _ = ApiKey.issue("shop", all_tenants=True)
    page = console.open_detail(key).click_button("Revoke").submit()
    assert ApiKey.objects.get().revoked_at
    assert page.buttons == []
