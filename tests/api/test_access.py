"""Requests every route and WebSocket with every kind of credential."""

import json
from contextlib import contextmanager

import pytest
from django.db import transaction
from django.test import Client

from django_flowq import Flow, routing, urls
from django_flowq.jobs import remote_leases
from django_flowq.models import ApiKey, DeadLetter, Job
from django_flowq.testing import drain
from tests.api import tasks
from tests.api.support import (
    build_auth_header,
    create_token,
    create_user,
    get_session_cookie,
    read_first_message,
)

OPEN, WORKER, READER, KEY = "open", "worker", "reader", "key"
ECHO = {"task_name": "api.echo"}
# Each route's requirement, repeated here as an independent check of the routes' declarations.
ROUTES = {
    "POST api/v1/jobs": ("add_job", ECHO),
    "POST api/v1/jobs/batch": ("add_job", {"jobs": [ECHO]}),
    "GET api/v1/jobs": ("view_job",),
    "POST api/v1/jobs/cancel": ("change_job",),
    "GET api/v1/jobs/<str:id>": ("view_job",),
    "POST api/v1/jobs/<str:id>/cancel": ("change_job",),
    "POST api/v1/jobs/<str:id>/send": ("change_job", {"topic": "approval"}),
    "GET api/v1/jobs/<str:id>/attempts": ("view_job",),
    "GET api/v1/jobs/<str:id>/events": ("view_job",),
    "POST api/v1/queues/<path:queue>/lease": (WORKER,),
    "POST api/v1/jobs/<str:id>/heartbeat": (WORKER, {"lease_token": "LEASE"}),
    "POST api/v1/jobs/<str:id>/complete": (WORKER, {"lease_token": "LEASE"}),
    "POST api/v1/jobs/<str:id>/fail": (WORKER, {"lease_token": "LEASE", "error": "x"}),
    "POST api/v1/workflows": ("add_workflow", {"name": "w", "steps": [{"name": "s", **ECHO}]}),
    "GET api/v1/workflows": ("view_workflow",),
    "GET api/v1/workflows/<str:id>": ("view_workflow",),
    "GET api/v1/workflows/<str:id>/steps": ("view_workflow",),
    "GET api/v1/workflows/<str:id>/diagram": ("view_workflow",),
    "GET api/v1/workflows/<str:id>/events": ("view_workflow",),
    "POST api/v1/workflows/<str:id>/cancel": ("change_workflow",),
    "POST api/v1/workflows/<str:id>/retry": ("change_workflow",),
    "POST api/v1/workflows/<str:id>/send": ("change_workflow", {"name": "wait"}),
    "POST api/v1/cron": ("add_schedule", {"name": "new", "cron_expr": "@daily", **ECHO}),
    "GET api/v1/cron": ("view_schedule",),
    "GET api/v1/cron/<str:id>": ("view_schedule",),
    "DELETE api/v1/cron/<str:id>": ("delete_schedule",),
    "POST api/v1/cron/<str:id>/pause": ("change_schedule",),
    "POST api/v1/cron/<str:id>/resume": ("change_schedule",),
    "GET api/v1/dlq": ("view_deadletter",),
    "GET api/v1/dlq/summary": ("view_deadletter",),
    "POST api/v1/dlq/replay": ("replay_deadletter",),
    "POST api/v1/dlq/purge": ("purge_deadletter", {"all": True}),
    "GET api/v1/dlq/<str:id>": ("view_deadletter",),
    "POST api/v1/dlq/<str:id>/replay": ("replay_deadletter",),
    "GET api/v1/tasks": ("view_job",),
    "GET api/v1/stats": ("view_job",),
    "GET api/v1/queues": ("view_job",),
    "POST api/v1/queues/<path:queue>/pause": ("pause_queue",),
    "POST api/v1/queues/<path:queue>/resume": ("pause_queue",),
    "GET api/v1/whoami": (READER,),
    "GET metrics": (KEY,),
    "GET health": (OPEN,),
    "GET ready": (OPEN,),
    "GET openapi.json": (OPEN,),
    "GET docs": (OPEN,),
    "GET docs/<str:name>": (OPEN,),
}
SOCKETS = {
    "flowq/ws/jobs/<str:id>": "view_job",
    "flowq/ws/workflows/<str:id>": "view_workflow",
    "flowq/ws/queues/<path:id>": "view_job",
}


class TenantFixture:
    """One tenant's rows, all identifiable by its queue's name, and every kind of credential."""

    def __init__(self):
        ours = {"tenant": "acme", "queue_name": "acme-queue"}
        tasks.refuse.using(**ours).enqueue()
        drain()
        tasks.resize.using(**ours).enqueue_many([{}, {}])
        ((job, self.lease_token),) = remote_leases.lease_jobs("acme-queue", worker="w")
        workflow = Flow("acme-queue").wait_for("wait").start(tenant="acme")
        schedule = tasks.echo.schedule("acme-queue", cron="@daily", tenant="acme")
        self.ids = {"jobs": job.id, "workflows": workflow.id, "cron": schedule.id, "queues": "acme-queue"}
        self.ids["dlq"] = DeadLetter.objects.get().id
        revoked, revoked_token = ApiKey.issue("old", all_tenants=True)
        revoked.revoke()
        self.headers = {
            "nobody": {},
            "unknown key": build_auth_header("flowq_0"),
            "revoked key": build_auth_header(revoked_token),
        }
        self.headers["any other token"] = build_auth_header("dev")
        for tenant in ("acme", "other", None):
            for access in ApiKey.Access.values:
                self.headers[f"{access} key of {tenant}"] = build_auth_header(create_token(tenant, access))
        for tenant in ("acme", "other", "*", ""):
            self.headers[f"user of {tenant}"] = get_session_cookie(
                create_user(f"of-{tenant}", "*", last_name=tenant)
            )
        self.pairs = {}
        self.tokens = {"jobs": job.watch_token(), "workflows": workflow.watch_token()}
        self.tokens["elsewhere"] = tasks.echo.using(tenant="acme").enqueue().watch_token()

    def build_user_credentials(self, permission):
        if permission not in self.pairs:
            others = {requirement for requirement, *_ in ROUTES.values()} - {permission}
            self.pairs[permission] = {
                "permitted user": get_session_cookie(
                    create_user(f"with-{permission}", permission, last_name="acme")
                ),
                "unpermitted user": get_session_cookie(
                    create_user(f"without-{permission}", *others, last_name="acme")
                ),
            }
        self.headers |= self.pairs[permission]

    def iterate_cases(self, pattern, requirement):
        """Yield (credential, path, headers, the expected error status or None)."""
        group = pattern.split("/")[2] if pattern.count("/") > 1 else None
        path = pattern.replace("<str:name>", "start.js")
        for placeholder in ("<str:id>", "<path:id>", "<path:queue>"):
            path = path.replace(placeholder, str(self.ids.get(group)))
        for credential, headers in self.headers.items():
            yield (
                credential,
                path,
                headers,
                expected_error(credential, requirement, has_row_id="<str:id>" in pattern),
            )
        is_stream = pattern.endswith("events") or "/ws/" in pattern
        for subject, token in self.tokens.items():
            expected = (
                None if requirement == OPEN or (is_stream and subject == group) else 404 if is_stream else 401
            )
            yield f"token for {subject}", f"{path}?token={token}", {}, expected


def expected_error(credential, requirement, has_row_id):
    if requirement == OPEN:
        return None
    if credential in ("nobody", "unknown key", "revoked key", "any other token"):
        return 401
    is_permission = requirement not in (WORKER, READER, KEY)
    if (
        (requirement == WORKER) != credential.startswith("worker")
        or (credential.startswith("read_only") and is_permission and not requirement.startswith("view_"))
        or (requirement == KEY and "user" in credential)
        or (credential == "unpermitted user" and is_permission)
        or credential == "user of "
    ):
        return 403
    return 404 if has_row_id and credential.endswith("other") else None


@pytest.fixture
def configure_user_tenants(configure):
    configure(TENANT_FOR_USER="tests.api.support.tenant_for_user")


def test_route_tables_list_every_route_and_socket():
    served = {
        f"{method.upper()} {pattern.pattern}"
        for pattern in urls.urlpatterns
        for method in getattr(pattern.callback, "actions", ["get"])
        if method != "head" and pattern.name != "no_route"
    }
    assert served == set(ROUTES)
    assert {str(pattern.pattern) for pattern in routing.websocket_urlpatterns} == set(SOCKETS)


@contextmanager
def roll_back_after():
    with transaction.atomic():
        yield
        transaction.set_rollback(True)


def assert_no_acme_data(pattern, response):
    """The response may contain the queue's name only if the path does."""
    assert "<path" in pattern or b"acme" not in response.content
    unfinished = Job.objects.filter(tenant="acme", finished_at=None)
    assert sorted(unfinished.values_list("status", flat=True)) == ["pending", "pending", "running"]
    assert DeadLetter.objects.filter(replayed_at=None).exists()


# Row visibility depends on the database. Rejection of a credential does not.
@pytest.mark.long
@pytest.mark.parametrize(
    "is_rejected_early", [False, pytest.param(True, marks=pytest.mark.once)], ids=["let in", "turned away"]
)
def test_request_route_with_each_credential_enforces_access(db, configure_user_tenants, is_rejected_early):
    tenant_fixture, client, wrong = TenantFixture(), Client(), []
    for line, (requirement, *body) in ROUTES.items():
        method, pattern = line.split()
        data = json.dumps(body[0]).replace("LEASE", tenant_fixture.lease_token) if body else ""
        tenant_fixture.build_user_credentials(requirement)
        for credential, path, headers, expected in tenant_fixture.iterate_cases(pattern, requirement):
            if (expected in (401, 403)) != is_rejected_early:
                continue
            with roll_back_after():
                response = client.generic(method, f"/flowq/{path}", data, "application/json", headers=headers)
                if credential.endswith("other"):
                    assert_no_acme_data(pattern, response)
            # Retrying a running workflow fails for its state, after authorization succeeded.
            got_in = response.status_code < 300 or (path.endswith("retry") and response.status_code == 409)
            if response.status_code != expected if expected else not got_in:
                wrong.append((line, credential, response.status_code))
    assert wrong == []


def test_open_socket_with_each_credential_enforces_access(transactional_db, configure_user_tenants):
    tenant_fixture = TenantFixture()
    for pattern, requirement in SOCKETS.items():
        tenant_fixture.build_user_credentials(requirement)
        for credential, path, headers, expected in tenant_fixture.iterate_cases(pattern, requirement):
            answer = read_first_message(path, headers)
            assert answer == expected if expected else answer["event"] == "status", (pattern, credential)
            if "queues" in pattern and not expected:
                assert answer["data"]["running"] == (0 if credential.endswith("other") else 1)
