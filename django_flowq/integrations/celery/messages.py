"""Converts a kombu message to a job's payload and back, for `publish`, `execute` and `control`.

A payload has the keys `id`, `args`, `kwargs` and `message`. If the body is portable JSON, `args` and `kwargs`
are the arguments themselves, so a replay can correct them. Otherwise they are Celery's text for display, and
`message["encoded"]` holds the whole message.
"""

from base64 import b64decode, b64encode
from typing import Any

import kombu.utils.json
from kombu import Message
from kombu.serialization import prepare_accept_content

from django_flowq import json_codec
from django_flowq.exceptions import InvalidPayload, PayloadTooLarge
from django_flowq.jobs import failures
from django_flowq.tasks.task import Call, Task

# The key in `message` of the number of the job's failures that its `retries` header includes.
FAILURE_COUNT = "failure_count"
_JSON = "application/json"
_MAX_DISPLAY_LENGTH = 1024

type Payload = dict[str, Any]
# What kombu's `prepare_message` returns.
type RawMessage = dict[str, Any]


def build_call(task: Task[Any, Any], raw: RawMessage) -> Call:
    """Return the call of `task` that carries `raw`. Raises PayloadTooLarge."""
    envelope = {"headers": raw["headers"], "properties": raw["properties"]}
    task_id = str(raw["headers"]["id"])
    if raw["content-type"] == _JSON and "compression" not in raw["headers"]:
        try:
            args, kwargs, canvas = json_codec.decode(raw["body"])
            message = json_codec.decode(kombu.utils.json.dumps(envelope)) | {"canvas": canvas}
            return task.prepare_json({"id": task_id, "args": args, "kwargs": kwargs, "message": message})
        except PayloadTooLarge:
            raise
        except (InvalidPayload, *json_codec.ERRORS):
            # Python's JSON allows NaN, NUL and lone surrogates, which a payload cannot hold.
            pass
    body = raw["body"].encode() if isinstance(raw["body"], str) else raw["body"]
    envelope |= {
        "body": b64encode(body).decode(),
        "content_type": raw["content-type"],
        "content_encoding": raw["content-encoding"],
    }
    args, kwargs = (
        failures.sanitize_text(str(raw["headers"].get(name)), _MAX_DISPLAY_LENGTH)
        for name in ("argsrepr", "kwargsrepr")
    )
    message = {"encoded": kombu.utils.json.dumps(envelope)}
    return task.prepare_json({"id": task_id, "args": args, "kwargs": kwargs, "message": message})


def load_message(app: Any, payload: Payload) -> Any:
    """Return the kombu message. Its body is deserialized on first use, if `accept_content` allows it."""
    stored = payload.get("message") or {}
    if "encoded" in stored:
        envelope = kombu.utils.json.loads(stored["encoded"])
        envelope["body"] = b64decode(envelope["body"])
    else:
        envelope = kombu.utils.json.loads(
            json_codec.encode({name: stored.get(name, {}) for name in ("headers", "properties")})
        )
        body = [payload.get("args") or [], payload.get("kwargs") or {}, stored.get("canvas") or {}]
        envelope |= {"body": json_codec.encode(body), "content_type": _JSON, "content_encoding": "utf-8"}
    return Message(
        **envelope,
        delivery_info=envelope["properties"].get("delivery_info"),
        accept=prepare_accept_content(app.conf.accept_content),
    )
