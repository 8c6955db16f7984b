"""The WebSocket routes, for a project's Channels `URLRouter`."""

from typing import Any

from django.urls import path

from django_flowq.api.streams import feeds
from django_flowq.api.streams.websockets import StatusConsumer

_consumer: Any = StatusConsumer.as_asgi

websocket_urlpatterns = [
    path("flowq/ws/jobs/<str:id>", _consumer(feed=feeds.JOBS)),
    path("flowq/ws/workflows/<str:id>", _consumer(feed=feeds.WORKFLOWS)),
    path("flowq/ws/queues/<path:id>", _consumer(feed=feeds.QUEUES)),
]
