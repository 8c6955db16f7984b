from uuid import uuid4

import freezegun

from django_flowq import task
from django_flowq.testing import drain
from tests.api.support import Api


@task(takes_context=True)
def collect(context):
    return [context.wait_for_message(f"wait {index}", topic="vote") for index in range(2)]


def test_send_message_with_repeated_key_delivers_once(api):
    path = f"jobs/{collect.using(tenant='acme').enqueue().id}/send"
    drain()
    first = {"topic": "vote", "message": {"approved": True}}
    assert api.post(path, first | {"idempotency_key": "first"}) == {"delivered": True}
    assert api.post(path, first, **{"Idempotency-Key": "first"}) == {"delivered": False}
    Api(tenant="other").post(path, first, 404)
    assert "topic" in api.post(path, {"topic": " "}, 400)
    assert api.post(path, {"topic": "vote"}) == {"delivered": True}
    assert [job.return_value for job in drain()] == [[{"approved": True}, None]]
    assert "is completed" in api.post(path, first, 409)


def test_get_job_with_freezegun_returns_the_frozen_time(api):
    with freezegun.freeze_time("2001-01-01"):
        job = collect.using(tenant="acme").enqueue()
        assert api.get(f"jobs/{job.id}")["created_at"] == "2001-01-01T00:00:00Z"
        api.get(f"jobs/{uuid4()}", 404)
