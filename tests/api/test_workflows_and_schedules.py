from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from django_flowq import task
from django_flowq.models import Job
from django_flowq.testing import drain


def get_step_states(api, workflow_id):
    return {step["name"]: step for step in api.get(f"workflows/{workflow_id}/steps")["steps"]}


def test_read_rolled_back_step_reports_cancelled_with_detail(api):
    refund = {"task_name": "api.echo", "refs": {"refunded": "charge.id"}}
    workflow_id = api.start(
        {"name": "charge", "task_name": "api.echo", "payload": {"id": 7}, "rollback": refund},
        {"name": "ship", "task_name": "api.refuse", "depends_on": ["charge"]},
    )
    drain()
    charge = get_step_states(api, workflow_id)["charge"]
    assert (charge["status"], charge["rolled_back"]) == ("cancelled", True)
    assert Job.objects.latest("id").result == {"refunded": 7}
    assert api.get(f"workflows/{workflow_id}")["status"] == "failed"


def test_rollback_fan_out_per_item_undoes_each_item(api):
    undo = {"task_name": "api.echo", "payload": {"undo": True}, "per_item": True}
    api.start(
        {"name": "book", "task_name": "api.echo", "fan_out": {"path": "seats"}, "rollback": undo},
        {"name": "pay", "task_name": "api.refuse", "depends_on": ["book"]},
        context={"seats": [1, 2]},
    )
    assert sorted(job.payload["item"] for job in drain() if "undo" in job.payload) == [1, 2]


@task(name="rollbacks.release", expose=True)
def release(item: int | None = None) -> int | None:
    return item


@pytest.mark.parametrize(("options", "expected"), [({}, {1, 2}), ({"per_item": False}, {None})])
def test_rollback_with_item_parameter_defaults_to_per_item(api, options, expected):
    rollback = {"task_name": "rollbacks.release", **options}
    api.start(
        {"name": "book", "task_name": "api.echo", "fan_out": {"path": "seats"}, "rollback": rollback},
        {"name": "pay", "task_name": "api.refuse", "depends_on": ["book"]},
        context={"seats": [1, 2]},
    )
    assert {job.result for job in drain() if job.task_name == "rollbacks.release"} == expected


def test_send_to_wait_step_delivers_once(api):
    workflow_id = api.start({"name": "approval", "wait": {"timeout_secs": 600}})
    assert get_step_states(api, workflow_id)["approval"]["detail"] == "waiting"
    api.post(f"workflows/{workflow_id}/retry", status=409)
    assert "approval" in api.post(f"workflows/{workflow_id}/send", {"name": "aproval"}, 400)
    for message, delivered in (("yes", True), ("no", False)):
        response = api.post(
            f"workflows/{workflow_id}/send", {"name": "approval", "message": {"said": message}}
        )
        assert response == {"delivered": delivered}
    workflow = api.get(f"workflows/{workflow_id}")
    assert (workflow["status"], workflow["context"]) == ("completed", {"approval": {"said": "yes"}})


def test_read_workflow_steps_round_trip(api):
    child = {"name": "inner", "steps": [{"name": "w", "wait": {}}]}
    first = api.start(
        {"name": "a", "task_name": "api.echo", "queue": "q", "config": {"max_retries": 1}},
        {"name": "b", "workflow": child, "payload": {"x": 1}, "depends_on": ["a"], "when": {"path": "a.ok"}},
        {"name": "c", "task_name": "api.echo", "depends_on": ["a"], "fan_out": {"path": "a.all"}},
    )
    steps = api.get(f"workflows/{first}")["steps"]
    assert (steps[0]["queue"], steps[0]["config"]["max_retries"]) == ("q", 1)
    assert api.get(f"workflows/{api.start(*steps)}")["steps"] == steps


def test_create_workflow_with_idempotency_key_deduplicates(api):
    body = {"name": "w", "steps": [{"name": "a", "task_name": "api.echo"}]}
    first, second = (api.post("workflows", body, 201, **{"Idempotency-Key": "k"}) for _ in range(2))
    assert (first, Job.objects.count()) == (second, 1)


def test_create_schedule_defaults_to_utc(api):
    for name, fields in (("UTC", {}), ("Asia/Tokyo", {"timezone": "Asia/Tokyo"})):
        body = {"name": name, "task_name": "api.echo", "cron_expr": "0 9 * * *", **fields}
        schedule = api.get(f"cron/{api.post('cron', body, 201)['cron_id']}")
        assert datetime.fromisoformat(schedule["next_run_at"]).astimezone(ZoneInfo(name)).hour == 9
        assert "already" in api.post("cron", body, 409)


def test_schedule_fires_with_its_tenant_and_options(api):
    body = {"name": "n", "task_name": "api.add", "every_secs": 60, "payload": {"a": 4}, "queue": "q"}
    api.post("cron", body | {"config": {"priority": 3}}, 201)
    (job,) = drain(schedules=True, advance=60)
    assert (job.tenant, job.queue_name, job.priority, job.result) == ("acme", "q", 3, 4)
