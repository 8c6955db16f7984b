"""A corrected payload makes a job's checkpoints stale, so every interface requires a choice."""

import json

import pytest
from django.core.management import CommandError, call_command

from django_flowq import Flow, PermanentError, task, testing
from django_flowq.exceptions import InvalidOption
from django_flowq.models import DeadLetter, Job
from tests.admin.console import Console, get_admin_url
from tests.api.support import V1, Api
from tests.api.tasks import hidden

CORRECTION = {"quantity": 10}


@task(name="replay.bill", takes_context=True, expose=True, sensitive=["card"])
def bill(context, quantity: int, card: str = "") -> int:
    billed = context.checkpoint("count", lambda: quantity)
    if quantity > 50:
        raise PermanentError("quantity is over 50")
    return billed


def replay_in_python(letter, client, **options):
    try:
        letter.replay(CORRECTION, **options)
    except InvalidOption as error:
        return str(error)


def replay_in_api(letter, client, **options):
    body = {"payload": CORRECTION, **options}
    return Api(None).client.post(f"{V1}dlq/{letter.id}/replay", body, "application/json").json().get("error")


def replay_in_admin(letter, client, **options):
    form_page = Console(client).get(get_admin_url(DeadLetter, "replay", letter.id))
    assert 'name="checkpoints"' in form_page.html
    return form_page.submit(payload=json.dumps(CORRECTION), **options).text


def replay_in_command(letter, client, **options):
    flags = [f"--{name}={value}" for name, value in options.items()]
    try:
        call_command("flowq", "dlq", "replay", str(letter.id), "--payload", json.dumps(CORRECTION), *flags)
    except CommandError as error:
        return str(error)


@pytest.fixture
def letter(db):
    bill.enqueue(100, "4242 4242")
    return testing.run_next().dead_letter


@pytest.mark.parametrize("replay", [replay_in_python, replay_in_api, replay_in_admin, replay_in_command])
@pytest.mark.parametrize(("checkpoints", "expected"), [("keep", 100), ("discard", 10)])
def test_replay_with_corrected_payload_requires_checkpoint_choice(
    letter, admin_client, replay, checkpoints, expected
):
    assert "has 1 computed from the old payload" in replay(letter, admin_client)
    assert Job.objects.count() == 1
    replay(letter, admin_client, checkpoints=checkpoints)
    assert testing.run_next().result == expected


def test_replay_over_http_with_masked_argument_keeps_stored_value(letter):
    body = {"payload": {"quantity": 10, "card": "********"}, "checkpoints": "keep"}
    job_id = Api(None).post(f"dlq/{letter.id}/replay", body, 201)["job_id"]
    assert Job.objects.get(id=job_id).payload == {"quantity": 10, "card": "4242 4242"}


def test_replay_over_http_with_payload_for_unexposed_task_is_refused(letter):
    DeadLetter.objects.update(task_name=hidden.name)
    assert "lacks expose" in Api(None).post(f"dlq/{letter.id}/replay", {"payload": {}}, 403)


def test_replay_of_step_with_discard_is_refused(db):
    flow = Flow("billing")
    flow.step("bill", bill.prepare(100))
    flow.start()
    with pytest.raises(InvalidOption, match="workflow retry"):
        testing.run_next().dead_letter.replay(checkpoints="discard")


def test_replay_corrected_repeatedly_hides_original_secret(db):
    bill.using(metadata={"card": "4242 4242"}).enqueue(100, "4242 4242")
    for index in range(25):
        job = testing.run_next().dead_letter.replay(
            {"quantity": 99, "card": f"card {index}"}, checkpoints="keep"
        )
    assert len(job.get_traits().get("corrects")) == 21
    assert Api(None).get(f"jobs/{job.id}")["metadata"] == {"card": "********"}
