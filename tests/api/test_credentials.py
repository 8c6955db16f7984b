"""Logins, keys and watch tokens."""

from base64 import b64encode

import pytest
from django.test import Client
from rest_framework.authentication import BaseAuthentication

from django_flowq.events import watch
from django_flowq.models import ApiKey, Job
from tests.api import tasks
from tests.api.support import V1, Api, build_auth_header, create_user
from tests.app.models import Entry, Person

ECHO = {"task_name": "api.echo"}


def test_request_without_tenant_function_requires_staff(db, client):
    Api().enqueue("api.echo")
    client.force_login(create_user("customer", "*"))
    assert client.get(V1 + "jobs").status_code == 403
    client.force_login(create_user("clerk", "view_job", is_staff=True))
    assert len(client.get(V1 + "jobs").json()["jobs"]) == 1
    assert client.get(V1 + "whoami").json() == {
        "tenant": "*", "all_tenants": True, "access": "read_only", "name": "clerk",
    }  # fmt: skip


def test_write_with_session_requires_csrf_token(db):
    client = Client(enforce_csrf_checks=True)
    client.force_login(create_user("clerk", "*", is_staff=True))
    assert "CSRF" in client.post(V1 + "jobs", ECHO, "application/json").json()["error"]
    client.cookies["csrftoken"] = secret = "a" * 32
    assert (
        client.post(V1 + "jobs", ECHO, "application/json", headers={"X-CSRFToken": secret}).status_code == 201
    )


def test_request_other_tenant_requires_all_tenants_caller(api):
    assert api.post("jobs", ECHO | {"tenant_id": "other"}, 403).startswith("tenant_id:")
    assert api.get("jobs", 403, tenant_id="other").startswith("tenant_id:")
    operator = Api(None)
    job_id = operator.enqueue("api.echo", tenant_id="acme")
    operator.enqueue("api.echo")
    assert [job["id"] for job in api.get("jobs")["jobs"]] == [job_id]
    assert operator.get("jobs", tenant_id="acme")["jobs"] == api.get("jobs")["jobs"]


class NameAsToken(BaseAuthentication):
    def authenticate(self, request):
        user = Person.objects.filter(username=request.headers.get("Authorization", "")[7:]).first()
        return user and (user, None)


def test_request_with_project_authentication_class_succeeds(db, client, settings):
    settings.REST_FRAMEWORK = {"DEFAULT_AUTHENTICATION_CLASSES": [f"{__name__}.NameAsToken"]}
    create_user("clerk", "view_job", is_staff=True)
    assert client.get(V1 + "jobs", headers=build_auth_header("clerk")).status_code == 200
    assert client.get(V1 + "cron", headers=build_auth_header("clerk")).status_code == 403
    assert client.get(V1 + "jobs", headers=build_auth_header("stranger")).status_code == 401


def build_basic_auth(name):
    return {"Authorization": "Basic " + b64encode(f"{name}:right".encode()).decode()}


def test_basic_auth_is_accepted_only_if_configured(db, client, settings):
    create_user("clerk", "view_job", is_staff=True, password="right")
    assert client.get(V1 + "jobs", headers=build_basic_auth("clerk")).status_code == 401
    basic = "rest_framework.authentication.BasicAuthentication"
    settings.REST_FRAMEWORK = {"DEFAULT_AUTHENTICATION_CLASSES": [basic]}
    assert client.get(V1 + "jobs", headers=build_basic_auth("clerk")).status_code == 200


class NameInCookie(BaseAuthentication):
    """With no CSRF check of its own, as JWT cookies often are."""

    def authenticate(self, request):
        user = Person.objects.filter(username=request.COOKIES.get("name")).first()
        return user and (user, None)


@pytest.mark.parametrize("ambient_headers", [{"Cookie": "name=clerk"}, build_basic_auth("clerk")])
def test_cross_site_write_with_ambient_credentials_is_rejected(db, client, settings, ambient_headers):
    ours = [f"{__name__}.{name}" for name in ("NameInCookie", "NameAsToken")]
    basic = "rest_framework.authentication.BasicAuthentication"
    settings.REST_FRAMEWORK = {"DEFAULT_AUTHENTICATION_CLASSES": [*ours, basic]}
    create_user("clerk", "*", is_staff=True, password="right")

    def post(origin, headers):
        body = '{"task_name": "api.echo"}'
        return client.post(V1 + "jobs", body, "text/plain", headers={"Origin": origin, **headers})

    refused = post("http://elsewhere.test", ambient_headers)
    assert (refused.status_code, Job.objects.count()) == (403, 0)
    assert "CSRF_TRUSTED_ORIGINS" in refused.json()["error"]
    assert post("http://testserver", ambient_headers).status_code == 201
    assert post("http://elsewhere.test", build_auth_header("clerk")).status_code == 201


def get_tenant_from_profile(user):
    return Entry.objects.get(label=user.username).label


def test_request_with_missing_tenant_row_is_forbidden(db, client, configure):
    configure(TENANT_FOR_USER=f"{__name__}.get_tenant_from_profile")
    client.force_login(create_user("newcomer", "*"))
    response = client.get(V1 + "jobs")
    assert (response.status_code, response.json()["error"]) == (403, "This user belongs to no tenant.")


def test_create_key_stores_hash_and_requires_scope(db):
    key, token = ApiKey.issue("ci", tenant="acme", access="Read-Only")
    assert token not in str(list(ApiKey.objects.values())) and key.access == "read_only"
    assert (key.revoke(), key.revoke()) == (True, False)
    for scope in ({}, {"tenant": ""}, {"tenant": "acme", "all_tenants": True}):
        with pytest.raises(ValueError, match="tenant"):
            ApiKey.issue("ci", **scope)


def test_watch_token_altered_or_expired_is_rejected(db, monkeypatch):
    job = tasks.echo.enqueue()
    plain, with_result = job.watch_token(expires_in=60), job.watch_token(result=True, expires_in=60)
    assert watch.read_token(plain)[:3] == ("job", job.id, False)
    assert watch.read_token(f"{with_result.split('.')[0]}.{plain.split('.')[1]}") is None
    later = watch.read_token(plain).expires
    monkeypatch.setattr(watch, "_get_current_time", lambda: later)
    assert watch.read_token(plain) is None
