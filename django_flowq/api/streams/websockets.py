"""Sends a subscription over a WebSocket. `django_flowq.routing` mounts the consumer."""

import asyncio
import io
import logging
from contextlib import aclosing, suppress
from importlib import import_module
from typing import Any

from asgiref.sync import ThreadSensitiveContext, sync_to_async
from channels.exceptions import StopConsumer
from channels.generic.websocket import AsyncWebsocketConsumer
from django.apps import apps
from django.conf import settings
from django.contrib import auth
from django.contrib.sessions.backends import signed_cookies
from django.core.handlers.asgi import ASGIRequest
from django.http import HttpRequest
from django.utils.functional import SimpleLazyObject

from django_flowq.api import authentication, errors, viewsets
from django_flowq.api.errors import ApiError
from django_flowq.api.streams import connections, hub
from django_flowq.api.streams.feeds import Feed
from django_flowq.api.streams.subscription import Subscription

logger = logging.getLogger("django_flowq")

# An ApiError closes the socket with this code plus its HTTP status.
_ERROR_CLOSE_CODE_BASE = 4000
_MAX_CLOSE_REASON_BYTES = 123
_DATABASE_SESSION_ENGINES = (
    "django.contrib.sessions.backends.db",
    "django.contrib.sessions.backends.cached_db",
)


class StatusConsumer(AsyncWebsocketConsumer):
    """Sends {"event": "status", "data": ...} until the subject is final. It reads nothing."""

    # No channel layer is needed, so none is joined even where the project has one.
    channel_layer_alias = "django_flowq.none"

    def __init__(self, feed: Feed) -> None:
        super().__init__()
        self._feed = feed
        self._send_task: asyncio.Task[None] | None = None

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            if self._send_task:
                self._send_task.cancel()
                await asyncio.wait([self._send_task])

    async def dispatch(self, message: Any) -> None:
        """Dispatch directly. Channels' version first waits for the sync thread that all consumers share."""
        if message["type"] == "websocket.connect":
            self._send_task = asyncio.create_task(self._serve())
        elif message["type"] == "websocket.disconnect":
            raise StopConsumer

    async def _serve(self) -> None:
        # ASGI servers raise OSError at a send to a client that has just left.
        with suppress(OSError):
            result = await self._try_subscribe(self.scope.get("user"))
            # Accept even to report an error: a failed handshake carries no reason to the client.
            await self.accept()
            while isinstance(result, Subscription):
                await self._send_frames(result)
                if result.latest.is_final:
                    await self.close(1000)
                    return
                # The subscription expired, so authenticate again. The user that a middleware set at the
                # handshake cannot be revalidated, and is not reused.
                result = await self._try_subscribe(None)
            reason = str(result).encode(errors="replace")[:_MAX_CLOSE_REASON_BYTES].decode(errors="ignore")
            await self.close(_ERROR_CLOSE_CODE_BASE + result.status, reason)

    async def _send_frames(self, subscription: Subscription) -> None:
        with hub.register_subscription(subscription):
            async with aclosing(subscription.aiterate_frames()) as frames:
                async for frame in frames:
                    if frame is not None:
                        await self.send(f'{{"event":"status","data":{frame.decode()}}}')

    async def _try_subscribe(self, middleware_user: Any) -> Subscription | ApiError:
        try:
            # Use a dedicated thread, so that waiting for a connection slot blocks no other consumer.
            async with ThreadSensitiveContext():
                return await sync_to_async(connections.call_and_release_connection)(
                    self._subscribe, middleware_user
                )
        except Exception as error:
            if api_error := errors.convert_client_error(error):
                return api_error
            logger.exception("The WebSocket at %r failed.", self.scope["path"])
            return errors.convert_server_error(error)

    def _subscribe(self, middleware_user: Any) -> Subscription:
        request, feed = viewsets.build_drf_request(_build_request(self.scope, middleware_user)), self._feed
        caller = authentication.authenticate(request, feed.requirement, feed.kind, is_socket=True)
        return feed.subscribe(caller, self.scope["url_route"]["kwargs"]["id"])


def _build_request(scope: Any, middleware_user: Any) -> HttpRequest:
    """Convert the handshake to a GET request, so that it passes the same checks as an HTTP request."""
    scheme = "https" if scope.get("scheme") == "wss" else "http"
    request = ASGIRequest({**scope, "method": "GET", "scheme": scheme}, io.BytesIO())
    if apps.is_installed("django.contrib.auth"):
        request.user = SimpleLazyObject(lambda: _get_session_user(request) or middleware_user)  # type: ignore[assignment]
    return request


def _get_session_user(request: HttpRequest) -> Any:
    """Return the session cookie's user or None. The session is reloaded, so a logout takes effect."""
    cookie, engine = request.COOKIES.get(settings.SESSION_COOKIE_NAME), settings.SESSION_ENGINE
    if not cookie or (
        engine in _DATABASE_SESSION_ENGINES and not apps.is_installed("django.contrib.sessions")
    ):
        return None
    # Use an unsaved copy: Django may rotate the session key, and a WebSocket cannot set a cookie.
    request.session = signed_cookies.SessionStore()
    request.session.update(dict(import_module(engine).SessionStore(cookie).items()))
    user = auth.get_user(request)
    return user if user.is_authenticated else None
