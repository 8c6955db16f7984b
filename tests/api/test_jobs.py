import json
from datetime import UTC, datetime, timedelta

import pytest
from django.db import OperationalError
from django.shortcuts import get_object_or_404
from django.test import Client
from rest_framework.exceptions import ValidationError

from django_flowq import Backoff
from django_flowq.jobs import enqueue
from django_flowq.models import DeadLetter, Job
from django_flowq.tasks import registry
from django_flowq.tasks.factory import define_remote_task
from django_flowq.testing import drain
from tests.api import tasks
from tests.api.support import V1, Api, build_auth_header
from tests.app.models import Entry


def test_create_job_runs_and_returns_result_as_object(api):
    job_id = api.enqueue("api.add", payload={"a": 2, "b": 3})
    assert api.get(f"jobs/{job_id}")["status"] == "pending"
    drain()
    job = api.get(f"jobs/{job_id}")
    assert (job["status"], job["result"], job["tenant_id"]) == ("completed", {"value": 5}, "acme")
    assert abs(datetime.fromisoformat(job["completed_at"]) - datetime.now(UTC)) < timedelta(minutes=1)


def test_create_job_with_config_round_trips_options(api):
    config = {"priority": -3, "max_retries": 0, "retry_backoff": " Linear", "retry_delay_secs": 2}
    config |= {"retry_max_delay_secs": 9, "jitter_factor": 0.5}
    job_id = api.enqueue(
        "api.echo", config=config | {"queue": "q", "timeout": 7}, run_at="2100-01-01T02:00+02:00"
    )
    job = Job.objects.get()
    assert (job.max_attempts, job.timeout, job.queue_name) == (1, 7, "q")
    assert job.backoff == Backoff.linear(2, cap=9, jitter=0.5)
    shown = api.get(f"jobs/{job_id}")
    assert shown["config"] == config | {"retry_backoff": "linear", "timeout_secs": 7}
    assert shown["scheduled_at"] == "2100-01-01T00:00:00Z"


def test_read_job_rounds_seconds_up(api):
    job = tasks.echo.using(tenant="acme", timeout=0.2, backoff=Backoff.fixed(1.5)).enqueue()
    config = api.get(f"jobs/{job.id}")["config"]
    assert (config["timeout_secs"], config["retry_delay_secs"]) == (1, 2)


def test_idempotency_key_is_scoped_to_tenant(api):
    def create(client):
        return client.post("jobs", {"task_name": "api.echo"}, 201, **{"Idempotency-Key": "once"})["job_id"]

    assert create(api) == create(api) != create(Api("other"))


def test_create_batch_preserves_order_and_options(api):
    jobs = [{"task_name": "api.add", "payload": {"a": n}, "config": {"priority": n // 20}} for n in range(50)]
    answer = api.post("jobs/batch", {"jobs": jobs}, 201)
    stored = {str(job.id): (job.payload["a"], job.priority) for job in Job.objects.all()}
    assert [stored[job_id] for job_id in answer["job_ids"]] == [(n, n // 20) for n in range(50)]
    assert answer["count"] == 50


def test_read_job_redacts_sensitive_arguments(api):
    job_id = api.enqueue("api.pay", payload={"card": "4242424242", "cents": 5})
    api.post(
        "cron",
        {"name": "n", "task_name": "api.pay", "cron_expr": "@daily", "payload": {"card": "4242424242"}},
        201,
    )
    api.start({"name": "s", "task_name": "api.pay", "payload": {"card": "4242424242"}})
    for path in (f"jobs/{job_id}", "jobs", "cron", "workflows"):
        text = json.dumps(api.get(path))
        assert "********" in text and "4242424242" not in text


@pytest.mark.parametrize("order", ["created_at DESC", "CREATED_AT  asc"])
def test_paginate_by_cursor_during_inserts_lists_each_job_once(api, order):
    job_ids = [str(job_id) for job_id in tasks.echo.using(tenant="acme").enqueue_many({} for _ in range(7))]
    page = api.get("jobs", limit=3, order_by=order, include_total="True")
    assert page["total"] == 7
    late = api.enqueue("api.echo")
    seen = [job["id"] for job in page["jobs"]]
    while page["has_more"]:
        page = api.get("jobs", limit=3, cursor=page["next_cursor"], offset=99)
        seen += [job["id"] for job in page["jobs"]]
    assert seen == (job_ids[::-1] if "DESC" in order else [*job_ids, late])
    assert (page["total"], page["next_cursor"]) == (None, None)


def test_list_jobs_applies_filters(api):
    done = api.enqueue("api.add", payload={"a": 1})
    drain()
    later = api.enqueue("api.echo", run_at="2100-01-01T00:00:00Z", config={"queue": "q"})

    def list_job_ids(**query):
        return [job["id"] for job in api.get("jobs", **query)["jobs"]]

    assert (
        list_job_ids(status=" PENDING")
        == list_job_ids(queue="q")
        == list_job_ids(task_name="api.echo")
        == [later]
    )
    assert list_job_ids(status="completed") == list_job_ids(offset=1) == [done]
    boundary = api.get(f"jobs/{later}")["created_at"]
    assert (
        list_job_ids(created_after=boundary)
        == list_job_ids(created_after=boundary.replace("Z", " 0000"))
        == [later]
    )
    assert list_job_ids(created_before=boundary) == [done]


def test_cancel_jobs_selects_oldest_of_own_tenant(api):
    ours = [api.enqueue("api.echo") for _ in range(3)]
    theirs = Api("other").enqueue("api.echo")
    assert api.post("jobs/cancel", {"limit": 2}) == {"cancelled": 2}
    assert {str(job.id) for job in Job.objects.filter(status="pending")} == {ours[2], theirs}
    assert [api.post("jobs/cancel", b"")["cancelled"] for _ in range(2)] == [1, 0]


def test_read_attempts_matches_retry_count(api):
    job_id = api.enqueue("api.flaky", config={"max_retries": 1})
    drain(advance=True)
    job = api.get(f"jobs/{job_id}")
    assert (job["status"], job["retry_count"], job["delivery_count"]) == ("failed", 1, 2)
    attempts = api.get(f"jobs/{job_id}/attempts")["attempts"]
    assert [attempt["error"] for attempt in attempts] == [f"ConnectionError: attempt {n}" for n in (1, 2)]


def test_dead_letter_routes_summarize_replay_once_and_purge(api):
    for n in range(3):
        api.enqueue("api.refuse", payload={"why": f"order {n}"})
    Api("other").enqueue("api.refuse")
    drain()
    summary = api.get("dlq/summary")
    assert (summary["total"], summary["patterns"][0]["count"]) == (3, 3)
    assert summary["hourly"][0]["start"].endswith("Z")
    newest = api.get("dlq")["dead_letters"][0]
    fresh = api.post(f"dlq/{newest['id']}/replay", status=201)["job_id"]
    assert api.get(f"jobs/{fresh}")["payload"] == {"why": "order 2"}
    assert "already" in api.post(f"dlq/{newest['id']}/replay", status=409)
    assert api.post("dlq/replay", {"limit": 1, "pattern": newest["pattern"]})["replayed"] == 1
    assert [
        dead_letter["error_message"] for dead_letter in api.get("dlq", replayed="false")["dead_letters"]
    ] == ["PermanentError: order 1"]
    assert api.post("dlq/purge", {"replayed": True}) == {"purged": 2}
    assert api.post("dlq/purge", status=400).startswith("all:")
    assert api.post("dlq/purge", {"all": True}) == {"purged": 1}
    assert DeadLetter.objects.get().tenant == "other"


def test_pause_as_tenant_affects_only_its_jobs(api):
    ours, theirs = api.enqueue("api.echo"), Api("other").enqueue("api.echo")
    state = api.post("queues/default/pause")
    assert (state["paused"], state["pending"]) == (True, 1)
    assert [str(job.id) for job in drain()] == [theirs]
    assert api.post("queues/default/resume")["paused"] is False
    assert [str(job.id) for job in drain()] == [ours]


def test_create_job_in_full_queue_gets_429(api, configure):
    configure(QUEUES={"default": {"capacity": 1}})
    api.enqueue("api.echo")
    response = api.client.post(V1 + "jobs", {"task_name": "api.echo"}, "application/json")
    assert (response.status_code, response["Retry-After"], Job.objects.count()) == (429, "1", 1)


def test_create_batch_over_capacity_gets_413(api, configure):
    configure(QUEUES={"default": {"capacity": 1}})
    assert "fewer at a time" in api.post("jobs/batch", {"jobs": [{"task_name": "api.echo"}] * 2}, 413)
    assert not Job.objects.exists()


TASK_REQUESTS = {
    "job": lambda call: ("jobs", call),
    "batch": lambda call: ("jobs/batch", {"jobs": [{"task_name": "api.echo"}, call]}),
    "schedule": lambda call: ("cron", {"name": "n", "cron_expr": "0 * * * *", **call}),
    "step": lambda call: ("workflows", {"name": "w", "steps": [{"name": "s", **call}]}),
    "rollback": lambda call: (
        "workflows",
        {"name": "w", "steps": [{"name": "s", "task_name": "api.echo", "rollback": call}]},
    ),
    "child": lambda call: (
        "workflows",
        {"name": "w", "steps": [{"name": "c", "workflow": {"name": "x", "steps": [{"name": "s", **call}]}}]},
    ),
}


@pytest.mark.parametrize("request_kind", TASK_REQUESTS)
def test_expose_applies_to_every_route_that_names_task(api, request_kind):
    ours, theirs = (Entry.objects.create(label=label).pk for label in ("acme", "other"))

    def attempt(status, task_name, **payload):
        return api.post(*TASK_REQUESTS[request_kind]({"task_name": task_name, "payload": payload}), status)

    assert "expose=True" in attempt(403, "api.hidden")
    assert "must be a function" in attempt(403, "api.carelessly_exposed", entry=ours)
    assert attempt(403, "api.relabel", entry=theirs) == attempt(403, "api.relabel", entry=10**6)
    assert "api.hidden" not in attempt(400, "api.hiden")
    assert "no task" in attempt(400, "os.system")
    assert not Job.objects.exists()
    attempt(201, "api.relabel", entry=ours)


@pytest.mark.parametrize(
    "later", [{"refs": {"entry": "keys.0"}}, {"fan_out": {"path": "keys", "item_key": "entry"}}]
)
def test_expose_function_rejects_arguments_from_context(api, later):
    step = {"name": "s", "task_name": "api.relabel", **later}
    assert "all be in the payload" in api.post(
        "workflows", {"name": "w", "steps": [step], "context": {"keys": [1]}}, 403
    )


def test_list_tasks_returns_only_exposed(api):
    listed = {name for name in api.get("tasks")["tasks"] if name.startswith("api.")}
    assert listed == {
        f"api.{name}" for name in ("echo", "add", "refuse", "flaky", "pay", "relabel", "resize")
    }


@pytest.mark.parametrize(("error", "status"), [(OperationalError("secret"), 503), (KeyError("secret"), 500)])
def test_server_error_is_logged_and_uses_error_format(api, monkeypatch, caplog, error, status):
    def raise_error(call):
        raise error

    monkeypatch.setattr(enqueue, "enqueue", raise_error)
    api.client = Client(raise_request_exception=False, headers=build_auth_header(api.token))
    assert "secret" not in api.post("jobs", {"task_name": "api.echo"}, status)
    assert caplog.records[0].exc_info[1] is error


def test_read_job_redacts_secret_in_progress_and_older_errors(api, remote_worker):
    job = tasks.transcode.using(tenant="acme").enqueue(secret="s3cret")
    (lease,) = remote_worker.lease()
    remote_worker.report(lease, "heartbeat", 200, progress={"done": 1, "message": "Trying s3cret"})
    remote_worker.report(lease, "fail", error="no", retryable=False)
    # As they were stored before the argument was marked.
    Job.objects.update(error="bad s3cret")
    job.attempts.update(error="bad s3cret", traceback="at s3cret")
    stream = Client().get(f"{V1}jobs/{job.id}/events", {"token": job.watch_token()})
    texts = [json.dumps(api.get(path)) for path in ("jobs", f"jobs/{job.id}/attempts")]
    for text in (*texts, b"".join(stream.streaming_content).decode()):
        assert "********" in text and "s3cret" not in text


async def allow_own_rows(caller, arguments):
    return arguments["label"] == caller.tenant


def allow_existing_rows(caller, arguments):
    return get_object_or_404(Entry, label=arguments["label"])


@pytest.mark.parametrize("expose", [allow_own_rows, allow_existing_rows])
def test_expose_function_may_be_async_or_raise_404(api, monkeypatch, expose):
    Entry.objects.create(label="acme")
    monkeypatch.setitem(registry.tasks, "api.guarded", define_remote_task("api.guarded", {"expose": expose}))
    api.post("jobs", {"task_name": "api.guarded", "payload": {"label": "other"}}, 403)
    api.enqueue("api.guarded", payload={"label": "acme"})


def test_expose_function_raising_serializer_error_is_reported(api, monkeypatch):
    def expose(caller, arguments):
        raise ValidationError({"cents": ["Too many.", "Odd."], "card": {"number": "Wrong."}})

    monkeypatch.setitem(registry.tasks, "api.guarded", define_remote_task("api.guarded", {"expose": expose}))
    assert api.post("jobs", {"task_name": "api.guarded"}, 400) == "cents: Too many. Odd. card: number: Wrong."
