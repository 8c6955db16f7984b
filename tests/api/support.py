import json
from contextlib import contextmanager

import httpx
from asgiref.sync import async_to_sync
from channels.routing import URLRouter
from channels.testing import WebsocketCommunicator
from django.contrib.auth.models import Permission
from django.test import Client
from websockets.sync.client import connect

from django_flowq import routing
from django_flowq.models import ApiKey
from django_flowq.tenancy import ALL_TENANTS
from tests.app.models import Person

V1 = "/flowq/api/v1/"


def create_token(tenant="acme", access="read_write"):
    return ApiKey.issue("test", tenant=tenant, all_tenants=tenant is None, access=access)[1]


def build_auth_header(token):
    return {"Authorization": f"Bearer {token}"}


def create_user(name, *permissions, **fields):
    user = Person.objects.create_user(name, **fields)
    ours = Permission.objects.filter(content_type__app_label="django_flowq")
    user.user_permissions.set(ours if permissions == ("*",) else ours.filter(codename__in=permissions))
    return user


def get_session_cookie(user):
    client = Client()
    client.force_login(user)
    return {"Cookie": f"sessionid={client.cookies['sessionid'].value}"}


def tenant_for_user(user):
    return ALL_TENANTS if user.last_name == "*" else user.last_name or None


class Api:
    """Django's test client with an API key. Each call asserts the status and returns the JSON."""

    def __init__(self, tenant="acme", access="read_write"):
        self.token = create_token(tenant, access)
        self.client = Client(headers=build_auth_header(self.token))

    def get(self, path, status=200, /, **query):
        return _check_response(self.client.get(V1 + path, query), status)

    def post(self, path, body=None, status=200, **headers):
        data = body if isinstance(body, bytes) else json.dumps(body or {})
        return _check_response(self.client.post(V1 + path, data, "application/json", headers=headers), status)

    def enqueue(self, task_name, **fields):
        return self.post("jobs", {"task_name": task_name, **fields}, 201)["job_id"]

    def start(self, *steps, **fields):
        return self.post("workflows", {"name": "flow", "steps": steps, **fields}, 201)["workflow_id"]

    def lease(self, queue="images", **fields):
        return self.post(f"queues/{queue}/lease", fields)["jobs"]

    def report(self, lease, action, status=204, **fields):
        return self.post(
            f"jobs/{lease['job']['id']}/{action}", {"lease_token": lease["lease_token"], **fields}, status
        )


def _check_response(response, status):
    assert response.status_code == status, response.content
    if status >= 400:
        assert set(response.json()) == {"error", "timestamp"}
        return response.json()["error"]
    return response.json() if response.content else None


def parse_event_data(lines):
    """Return the data of each event in a stream's lines."""
    return (json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: "))


class Server:
    """A client of a real server process."""

    def __init__(self, address):
        self.address = address
        self.mount = f"http://{address}/flowq"
        self.http = httpx.Client(base_url=f"{self.mount}/api/v1/", timeout=30, trust_env=False)

    @contextmanager
    def events(self, path, key=None, **query):
        with self.http.stream(
            "GET", path, params=query, headers=build_auth_header(key) if key else {}
        ) as response:
            assert (response.status_code, response.headers["Content-Type"]) == (200, "text/event-stream")
            yield parse_event_data(response.iter_lines())

    def socket(self, path, **headers):
        url = f"ws://{self.address}/flowq/ws/{path}"
        return connect(url, additional_headers=headers, proxy=None, open_timeout=30)


async def read_socket_messages(path, headers, count, **scope):
    """Return the first `count` messages of an in-process WebSocket. An error appears as its HTTP status."""
    raw = [
        (name.lower().encode(), value.encode()) for name, value in {"Host": "site.test", **headers}.items()
    ]
    socket = WebsocketCommunicator(URLRouter(routing.websocket_urlpatterns), path, raw)
    socket.scope.update(scope)
    connected, code = await socket.connect(30)
    # Otherwise the close code is lost: servers answer any refused handshake with a bare 403.
    assert connected, code
    sent = [await socket.receive_output(30) for _ in range(count)]
    await socket.disconnect(timeout=30)
    return [json.loads(message["text"]) if "text" in message else message["code"] - 4000 for message in sent]


def read_first_message(path, headers, **scope):
    return async_to_sync(read_socket_messages)(path, headers, 1, **scope)[0]
