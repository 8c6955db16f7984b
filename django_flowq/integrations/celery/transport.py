"""kombu's transport for `flowq://`. It publishes tasks and answers control commands, and consumes nothing."""

from collections import defaultdict, deque
from queue import Empty
from typing import Any

from kombu import Producer, serialization
from kombu.transport import virtual

from django_flowq.exceptions import InvalidOption
from django_flowq.integrations.celery import SCHEME, control, get_app, publish
from django_flowq.integrations.celery.messages import RawMessage

# By reply queue. A command and its replies use different channels of one process.
_replies: defaultdict[str, deque[RawMessage]] = defaultdict(deque)
_REPLY_SUFFIX = ".pidbox"


class Channel(virtual.Channel):  # type: ignore[misc]
    body_encoding = None

    def basic_publish(self, message: RawMessage, exchange: str, routing_key: str, **_: Any) -> None:
        message["properties"]["delivery_info"].update(exchange=exchange, routing_key=routing_key)
        app = get_app()
        if not exchange:
            self._put(routing_key, message)
        elif exchange == app.control.mailbox.exchange.name:
            self._run_command(message)
        # As on any broker, an event is dropped when no monitor consumes it.
        elif exchange != app.conf.event_exchange:
            for queue_name in self._route_message(exchange, routing_key):
                self._put(queue_name, message)

    def basic_consume(self, queue: str, *args: Any, **kwargs: Any) -> None:
        if not queue.endswith(_REPLY_SUFFIX):
            raise InvalidOption(
                "broker_url", f"flowq:// has no consumer for the queue {queue!r}. Run manage.py runworker."
            )
        super().basic_consume(queue, *args, **kwargs)

    def _route_message(self, exchange: str, routing_key: str) -> list[str]:
        # With another broker, the workers declare the bindings of the app's queues.
        for queue in get_app().amqp.queues.values():
            queue(self).declare()
        if self.typeof(exchange).type == "fanout":
            raise InvalidOption("exchange", f"{exchange!r} is a broadcast, and a job runs on one worker.")
        if not (queue_names := self._lookup(exchange, routing_key)):
            raise InvalidOption("routing_key", f"no queue of exchange {exchange!r} matches {routing_key!r}.")
        return sorted(queue_names)

    def _run_command(self, message: RawMessage) -> None:
        content_type = message["content-type"]
        command = serialization.loads(
            message["body"], content_type, message["content-encoding"], accept=[content_type]
        )
        replies = control.run_command(command["method"], command["arguments"], command["destination"])
        if reply_to := command.get("reply_to"):
            for reply in replies:
                Producer(self).publish(
                    reply,
                    routing_key=f"{reply_to['routing_key']}.{reply_to['exchange']}",
                    headers={"ticket": command["ticket"]},
                    serializer=get_app().conf.task_serializer,
                    delivery_tag=command["ticket"],
                )

    def _put(self, queue: str, message: RawMessage, **_: Any) -> None:
        if queue.endswith(_REPLY_SUFFIX):
            _replies[queue].append(message)
        else:
            publish.publish_message(queue, message)

    def _get(self, queue: str, timeout: float | None = None) -> RawMessage:
        if not _replies.get(queue):
            raise Empty
        return _replies[queue].popleft()

    def _purge(self, queue: str) -> int:
        if queue.endswith(_REPLY_SUFFIX):
            return len(_replies.pop(queue, ()))
        return control.purge_queue(queue)

    def queue_declare(self, queue: str, passive: bool = False, **kwargs: Any) -> Any:
        """A passive declaration asks for the queue's length. Any other costs no query."""
        declared = super().queue_declare(queue, passive, **kwargs)
        return declared._replace(message_count=control.count_messages(queue)) if passive else declared


class Transport(virtual.Transport):  # type: ignore[misc]
    Channel = Channel
    driver_type = driver_name = SCHEME

    def drain_events(self, connection: Any, timeout: float | None = None) -> None:
        """A command's replies all exist once it is published, so this never waits."""
        super().drain_events(connection, timeout=0)

    def __init__(self, client: Any, **kwargs: Any) -> None:
        super().__init__(client, **kwargs)
        self.polling_interval = None
