"""Sends a subscription as server-sent events, for the job and workflow views."""

from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing

from asgiref.sync import sync_to_async
from django.core.handlers.asgi import ASGIRequest
from django.http import HttpRequest, HttpResponse, HttpResponseBase, StreamingHttpResponse

from django_flowq.api.streams import connections, hub
from django_flowq.api.streams.subscription import Subscription

MEDIA_TYPE = "text/event-stream"
# The last two disable buffering in nginx and GZipMiddleware.
_HEADERS = {
    "Cache-Control": "private, no-store, no-transform",
    "X-Accel-Buffering": "no",
    "Content-Encoding": "identity",
}


def build_response(request: HttpRequest, subscription: Subscription) -> HttpResponseBase:
    if request.method == "HEAD":
        return HttpResponse(b"", MEDIA_TYPE, headers=_HEADERS)
    # Django buffers a sync iterator completely under ASGI, and an async one under WSGI.
    events = (
        _aiterate_events(subscription) if isinstance(request, ASGIRequest) else _iterate_events(subscription)
    )
    return StreamingHttpResponse(events, MEDIA_TYPE, headers=_HEADERS)


def _iterate_events(subscription: Subscription) -> Iterator[bytes]:
    # The project's middleware may have opened a connection after the view returned.
    connections.release_connections()
    with hub.register_subscription(subscription):
        yield from map(_encode_event, subscription.iterate_frames())


async def _aiterate_events(subscription: Subscription) -> AsyncIterator[bytes]:
    await sync_to_async(connections.release_connections)()
    with hub.register_subscription(subscription):
        async with aclosing(subscription.aiterate_frames()) as frames:
            async for frame in frames:
                yield _encode_event(frame)


def _encode_event(frame: bytes | None) -> bytes:
    return b": keep-alive\n\n" if frame is None else b"event: status\ndata: %b\n\n" % frame
