"""WebSocket authentication and error reporting."""

import asyncio
import sys
import threading
from importlib import import_module

import pytest
from asgiref.sync import async_to_sync, sync_to_async
from django.apps import apps
from django.contrib.sessions.models import Session
from django.test import Client
from websockets.exceptions import ConnectionClosed

from django_flowq.api.streams import feeds, subscription
from tests.api.support import (
    build_auth_header,
    create_token,
    create_user,
    get_session_cookie,
    read_first_message,
    read_socket_messages,
)

pytestmark = [pytest.mark.once, pytest.mark.django_db(transaction=True)]

QUEUE = "flowq/ws/queues/q"


@pytest.fixture
def staff_user():
    return create_user("clerk", "view_job", is_staff=True)


def test_socket_error_sends_status_and_reason(server):
    with server.socket(f"jobs/{'é' * 200}", **build_auth_header(create_token())) as websocket:
        with pytest.raises(ConnectionClosed) as closed:
            websocket.recv(30)
        assert closed.value.rcvd.code == 4404 and closed.value.rcvd.reason.startswith("id: there is no job")


def test_open_socket_with_cookie_requires_trusted_origin(staff_user, settings):
    settings.CSRF_TRUSTED_ORIGINS = ["https://*.partner.test"]
    cookie = get_session_cookie(staff_user)
    for origin in ("http://site.test", "https://app.partner.test"):
        assert read_first_message(QUEUE, cookie | {"Origin": origin})["event"] == "status"
    for origin in ("http://evil.test", "null", "http://site.test:81", "http://app.partner.test", "http://["):
        assert read_first_message(QUEUE, cookie | {"Origin": origin}) == 403
    assert read_first_message(QUEUE, cookie | {"Origin": "http://site.test"}, scheme="wss") == 403
    # The answer does not tell another site whether its visitor is logged in here.
    assert read_first_message(QUEUE, {"Origin": "http://evil.test"}) == 403
    assert (
        read_first_message(QUEUE, build_auth_header(create_token()) | {"Origin": "http://evil.test"})["event"]
        == "status"
    )


def test_open_socket_with_invalid_cookie_uses_middleware_user(staff_user):
    cookie = {"Cookie": f"sessionid={Client().session.session_key}"}
    assert read_first_message(QUEUE, cookie, user=staff_user)["event"] == "status"


def test_socket_expiry_revalidates_session_but_not_middleware_user(staff_user, monkeypatch):
    monkeypatch.setattr(subscription, "LOGIN_LIFETIME_SECONDS", 0)
    answers = async_to_sync(read_socket_messages)
    first, second = answers(QUEUE, get_session_cookie(staff_user), 2, user=staff_user)
    assert first == second and first["event"] == "status"
    assert answers(QUEUE, {}, 2, user=staff_user) == [first, 401]


def test_open_socket_during_secret_key_rotation_keeps_session(staff_user, settings):
    cookie = get_session_cookie(staff_user)
    session = Session.objects.get()
    settings.SECRET_KEY, settings.SECRET_KEY_FALLBACKS = "the next one", [settings.SECRET_KEY]
    assert read_first_message(QUEUE, cookie)["event"] == "status"
    assert Session.objects.get() == session


def test_open_socket_supports_third_party_session_engine(staff_user, settings, monkeypatch):
    cookie = get_session_cookie(staff_user)
    monkeypatch.setitem(sys.modules, "other_sessions.db", import_module(settings.SESSION_ENGINE))
    settings.SESSION_ENGINE = "other_sessions.db"
    monkeypatch.setattr(apps, "is_installed", lambda name: name != "django.contrib.sessions")
    assert read_first_message(QUEUE, cookie)["event"] == "status"


def test_open_socket_does_not_wait_for_shared_consumer_thread():
    headers, is_answered = build_auth_header(create_token()), threading.Event()

    async def connect_beside_slow_consumer():
        slow = asyncio.create_task(sync_to_async(is_answered.wait)())
        try:
            return await read_socket_messages(QUEUE, headers, 1)
        finally:
            is_answered.set()
            await slow

    assert asyncio.run(connect_beside_slow_consumer())[0]["event"] == "status"


def test_socket_server_error_is_logged_and_closes_it(monkeypatch, caplog):
    error = KeyError("secret")

    def raise_error(caller, raw_id):
        raise error

    monkeypatch.setattr(feeds.QUEUES, "create_subscription", raise_error)
    assert read_first_message(QUEUE, build_auth_header(create_token())) == 500
    assert caplog.records[0].exc_info[1] is error
