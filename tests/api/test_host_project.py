"""The API is independent of a project's DRF settings and middleware."""

import subprocess
import sys

import pytest
from asgiref.sync import async_to_sync
from django.core.cache import cache
from django.test import AsyncClient, Client
from rest_framework.negotiation import BaseContentNegotiation

from django_flowq.checks import check_api_settings
from tests.api import tasks
from tests.api.support import V1, Api, create_user
from tests.support.processes import ROOT, build_environment

pytestmark = pytest.mark.once

PROJECT = """
import sys, django
django.setup()
import django_flowq.admin, django_flowq.integrations.channel_layer
assert not {"rest_framework", "channels"} & set(sys.modules)

from django.core.management import call_command
from django.test import Client
from drf_spectacular.generators import SchemaGenerator
from django_flowq.models import ApiKey

call_command("migrate", run_syncdb=True, verbosity=0)
assert Client().get("/flowq/api/v1/jobs").status_code == 401
_, token = ApiKey.issue("k", tenant="t")
client = Client(headers={"Authorization": "Bearer " + token, "Accept": "text/html"})
for _ in range(3):
    assert client.get("/flowq/api/v1/jobs").json()["jobs"] == []
assert client.get("/flowq/api/v1/jobs?format=api").json()["error"].startswith("format: unknown")
assert client.get("/flowq/docs").status_code == 200
assert SchemaGenerator().get_schema(public=True)["paths"] == {}
"""


@pytest.mark.long
def test_project_drf_defaults_are_ignored_and_jobs_need_no_drf(settings):
    defaults = {
        "DEFAULT_PERMISSION_CLASSES": ["rest_framework.permissions.AllowAny"],
        "DEFAULT_RENDERER_CLASSES": ["rest_framework.renderers.AdminRenderer"],
        "DEFAULT_PAGINATION_CLASS": "rest_framework.pagination.PageNumberPagination",
        "DEFAULT_VERSIONING_CLASS": "rest_framework.versioning.NamespaceVersioning",
        "ALLOWED_VERSIONS": ["v9"],
        "DEFAULT_THROTTLE_CLASSES": ["rest_framework.throttling.AnonRateThrottle"],
        "DEFAULT_THROTTLE_RATES": {"anon": "1/day"},
        "DEFAULT_PARSER_CLASSES": ["rest_framework.parsers.FormParser"],
        "DEFAULT_FILTER_BACKENDS": ["rest_framework.filters.SearchFilter"],
        "EXCEPTION_HANDLER": "sys.exit",
        "UNAUTHENTICATED_USER": None,
        "DEFAULT_SCHEMA_CLASS": "drf_spectacular.openapi.AutoSchema",
    }
    env = build_environment(
        REST_FRAMEWORK=defaults,
        MIDDLEWARE=[*settings.MIDDLEWARE, "django.contrib.auth.middleware.LoginRequiredMiddleware"],
        DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}},
    )
    done = subprocess.run([sys.executable, "-c", PROJECT], env=env, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


class RejectingNegotiation(BaseContentNegotiation):
    def select_parser(self, request, parsers):
        return None


def test_csrf_check_ignores_project_negotiation(db, settings):
    settings.REST_FRAMEWORK = {"DEFAULT_CONTENT_NEGOTIATION_CLASS": f"{__name__}.TakesNothing"}
    client = Client(enforce_csrf_checks=True, headers={"X-CSRFToken": "a" * 32})
    client.cookies["csrftoken"] = "a" * 32
    client.force_login(create_user("clerk", "*", is_staff=True))
    assert client.post(V1 + "jobs", {"task_name": "api.echo"}, "application/json").status_code == 201


def test_site_wide_cache_never_shares_responses(db, settings, request):
    request.addfinalizer(cache.clear)
    settings.MIDDLEWARE = [
        "django.middleware.cache.UpdateCacheMiddleware",
        "django.middleware.cache.FetchFromCacheMiddleware",
    ]
    api = Api()
    api.enqueue("api.echo")
    response = api.client.get(V1 + "jobs")
    assert (len(response.json()["jobs"]), Api("other").get("jobs")["jobs"]) == (1, [])
    assert "private" in response["Cache-Control"]


def test_head_and_options_have_no_effect_and_do_not_block(api):
    job = tasks.echo.using(tenant="acme").enqueue()
    assert api.client.head(V1 + "jobs").status_code == 200
    assert api.client.head(f"{V1}jobs/{job.id}/cancel").status_code == 405
    options = Client().options(V1 + "jobs")
    assert (options.status_code, set(options["Allow"].split(", "))) == (405, {"GET", "HEAD", "POST"})

    stream = api.client.head(f"{V1}jobs/{job.id}/events")
    assert (stream["Content-Type"], stream.streaming) == ("text/event-stream", False)


def test_gzip_middleware_does_not_buffer_events(db, settings):
    settings.MIDDLEWARE = ["django.middleware.gzip.GZipMiddleware"]
    job = tasks.echo.using(tenant="acme").enqueue()
    job.cancel()
    response = Api().client.get(f"{V1}jobs/{job.id}/events", headers={"Accept-Encoding": "gzip"})
    assert next(response.streaming_content).startswith(b"event: status")


def test_openapi_behind_prefix_proxy_names_mount_path(settings):
    settings.FORCE_SCRIPT_NAME = "/shop"
    response = async_to_sync(AsyncClient().get)("/flowq/openapi.json")
    assert response.json()["servers"] == [{"url": "/shop/flowq"}]


@pytest.mark.parametrize("setting", [{"TENANT_FOR_USER": "no.such"}, {"CHANNEL_LAYER": "default"}])
def test_check_with_invalid_setting_reports_error(configure, setting):
    assert check_api_settings() == []
    configure(**setting)
    assert next(iter(setting)) in check_api_settings()[0].msg


def test_check_with_in_memory_channel_layer_reports_error(configure, settings):
    settings.CHANNEL_LAYERS = {"default": {"BACKEND": "channels.layers.InMemoryChannelLayer"}}
    assert check_api_settings() == []
    configure(CHANNEL_LAYER="default")
    assert "channels_redis" in check_api_settings()[0].msg
