"""Publishes job and workflow signals to the channel layer in FLOWQ["CHANNEL_LAYER"].

`apps.py` subscribes it.
"""

import asyncio
import hashlib
import logging
import os
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any
from uuid import UUID

import msgspec
from django.core.exceptions import ImproperlyConfigured
from django.core.signals import setting_changed

from django_flowq import conf, signals
from django_flowq.api.schemas import jobs, workflows
from django_flowq.db import sizes

logger = logging.getLogger("django_flowq")

_EVENTS = (
    signals.job_enqueued,
    signals.job_started,
    signals.job_progressed,
    signals.job_completed,
    signals.job_retrying,
    signals.job_failed,
    signals.job_cancelled,
    signals.job_dropped,
    signals.workflow_finished,
)
# The minimum size charged for an event, which also bounds the number of queued events.
_MIN_EVENT_BYTES = sizes.MAX_BYTES // 10_000
_SEND_TIMEOUT_SECONDS = 2.0
_ERROR_BACKOFF_SECONDS = 5.0


def job_group(job_id: UUID | str) -> str:
    """Return the name of the group that receives one job's events."""
    return f"flowq.job.{UUID(str(job_id))}"


def workflow_group(workflow_id: UUID | str) -> str:
    """Return the name of the group that receives the events of one workflow and of its steps' jobs."""
    return f"flowq.workflow.{UUID(str(workflow_id))}"


def queue_group(queue_name: str) -> str:
    """Return the name of the group that receives the events of a queue's jobs, for all tenants."""
    if re.fullmatch(r"[\w.-]{1,80}", queue_name, re.ASCII):
        return f"flowq.queue.{queue_name}"
    # Channels takes only short ASCII names.
    return f"flowq.queue-digest.{hashlib.sha256(queue_name.encode()).hexdigest()}"


def subscribe(setting: str = "FLOWQ", **_: Any) -> None:
    """Connect the receivers only while CHANNEL_LAYER is set, because any receiver slows jobs down."""
    if setting != "FLOWQ":
        return
    setting_changed.connect(subscribe)
    try:
        is_enabled = conf.get_settings().channel_layer is not None
    except ImproperlyConfigured:  # A system check reports it.
        is_enabled = False
    for event in _EVENTS:
        (event.connect if is_enabled else event.disconnect)(_publish)


def _publish(signal: signals.Event, job: Any = None, workflow: Any = None, **_: Any) -> None:
    data: Any
    if job is None:
        data, groups = workflows.serialize_events([workflow])[0], [workflow_group(workflow.id)]
    else:
        (data,) = jobs.serialize_jobs([job])
        groups = [job_group(job.id), queue_group(job.queue_name)]
        groups += [workflow_group(data.workflow_id)] if data.workflow_id else []
    _sender.submit(groups, {"type": "flowq.event", "event": signal.name, "data": msgspec.to_builtins(data)})


class _Sender:
    """Sends events in order on a dedicated thread, so that a slow or unreachable layer blocks no job."""

    def __init__(self) -> None:
        # Python lets an executor finish its work before the process exits.
        self._executor = ThreadPoolExecutor(1, "flowq-channel-layer")
        self._lock = threading.Lock()
        self._unsent_bytes = 0
        self._runner = asyncio.Runner()
        self._backoff_until = 0.0
        self._is_first_event = True

    def submit(self, groups: list[str], message: dict[str, Any]) -> None:
        byte_count = max(len(msgspec.json.encode(message)), _MIN_EVENT_BYTES)
        if (unsent_bytes := self._unsent_bytes) >= sizes.MAX_BYTES:
            logger.warning("The channel layer is %d bytes behind, so an event was dropped.", unsent_bytes)
            return
        self._add_unsent_bytes(byte_count)
        future = self._executor.submit(self._send, conf.get_settings().channel_layer, groups, message)
        future.add_done_callback(lambda _: self._add_unsent_bytes(-byte_count))
        if self._is_first_event:
            # Wait for the first send: a script may exit next, and an exiting process cannot resolve the host.
            self._is_first_event = False
            wait([future], _SEND_TIMEOUT_SECONDS)

    def _send(self, alias: Any, groups: list[str], message: dict[str, Any]) -> None:
        from channels.layers import get_channel_layer

        try:
            if time.monotonic() >= self._backoff_until:
                layer: Any = get_channel_layer(alias)
                for group in groups:
                    self._runner.run(
                        asyncio.wait_for(layer.group_send(group, message), _SEND_TIMEOUT_SECONDS)
                    )
        except (OverflowError, TypeError) as error:
            logger.warning("The channel layer cannot carry an event for %s: %r", groups[0], error)
        except Exception as error:
            self._backoff_until = time.monotonic() + _ERROR_BACKOFF_SECONDS
            logger.warning("The channel layer %r failed, so events are dropped for now: %r", alias, error)

    def _add_unsent_bytes(self, byte_count: int) -> None:
        with self._lock:
            self._unsent_bytes += byte_count


def _start_sender() -> None:
    global _sender
    _sender = _Sender()


_sender = _Sender()
# A forked process, such as a preloading server's, has none of its parent's threads.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_sender)
