"""Pages and stream buffers are bounded in bytes. The limit is lowered, so that the rows stay small."""

import json
import threading
from unittest import mock

import pytest
from django.test import Client

from django_flowq import Flow, Job
from django_flowq.api.callers import Caller
from django_flowq.api.schemas import jobs
from django_flowq.api.streams import feeds
from django_flowq.db import sizes
from django_flowq.integrations import channel_layer
from django_flowq.testing import drain
from tests.api import tasks

TEXT = "x" * 10_000


@pytest.fixture(autouse=True)
def _limit_pages_to_two_rows(monkeypatch):
    monkeypatch.setattr(sizes, "MAX_BYTES", 15_000)


def create_job(api):
    return api.enqueue("api.echo", payload={"text": TEXT})


def create_schedule(api):
    name = f"schedule {api.get('cron', include_total=True)['total']}"
    body = {"name": name, "cron_expr": "0 0 * * *", "task_name": "api.echo", "payload": {"text": TEXT}}
    return api.post("cron", body, 201)["cron_id"]


def create_workflow(api):
    return api.start({"name": "only", "task_name": "api.echo", "payload": {"text": TEXT}})


@pytest.mark.parametrize("by_cursor", [True, False])
@pytest.mark.parametrize(
    ("path", "field", "create"),
    [
        ("jobs", "jobs", create_job),
        ("cron", "crons", create_schedule),
        ("workflows", "workflows", create_workflow),
    ],
)
def test_list_with_large_rows_reaches_all_in_small_pages(api, path, field, create, by_cursor):
    expected_ids = [create(api) for _ in range(5)][::-1]
    pages = [api.get(path)]
    while (last := pages[-1])["has_more"]:
        position = (
            {"cursor": last["next_cursor"]} if by_cursor else {"offset": last["offset"] + last["limit"]}
        )
        pages.append(api.get(path, **position))
    assert [len(page[field]) for page in pages] == [2, 2, 1]
    assert [row["id"] for page in pages for row in page[field]] == expected_ids


def test_list_child_workflows_with_large_parent_context_counts_it(api):
    parent = Flow("parent", context={"text": TEXT})
    for index in range(3):
        parent.step(f"child_{index}", Flow.chain("child", tasks.add.prepare(1)))
    parent.start(tenant="acme")
    drain()
    assert len(api.get("workflows")["workflows"]) == 2


def test_list_attempts_with_large_tracebacks_reaches_all_in_small_pages(api):
    job_id = api.enqueue("api.flaky")
    drain(advance=True)
    Job.objects.get().attempts.update(traceback=TEXT)
    pages = [api.get(f"jobs/{job_id}/attempts"), api.get(f"jobs/{job_id}/attempts", before=2)]
    numbers = [([attempt["number"] for attempt in page["attempts"]], page["has_more"]) for page in pages]
    assert numbers == [([2, 3], True), ([1], False)]


def test_stream_large_jobs_to_slow_readers_bounds_reads_and_backlogs(api):
    subscriptions = [feeds.JOBS.create_subscription(Caller(None), create_job(api)) for _ in range(5)]
    with mock.patch.object(jobs, "serialize_jobs", wraps=jobs.serialize_jobs) as serialize_jobs:
        drain()
        feeds.JOBS.update(subscriptions)
    # With its result, one job reaches the limit.
    assert [len(call.args[0]) for call in serialize_jobs.call_args_list] == [1] * 5
    for subscription in subscriptions:
        states = [json.loads(frame) for frame in subscription.iterate_frames()]
        assert [state["status"] for state in states] == ["running", "completed"]
        assert states[-1]["payload"] == states[-1]["result"] == {"text": TEXT}


@pytest.mark.once
def test_publish_large_events_to_stalled_layer_bounds_backlog(caplog):
    sender, resumed = channel_layer._Sender(), threading.Event()
    with mock.patch.object(sender, "_send") as send:
        sender.submit(["group"], {})
        send.side_effect = lambda *_: resumed.wait(30)
        for _ in range(5):
            sender.submit(["group"], {"text": TEXT})
        resumed.set()
        sender._executor.shutdown()
    assert (send.call_count, caplog.text.count("an event was dropped")) == (3, 3)


def test_read_workflow_with_context_over_limit_omits_context(api):
    flow = Flow("large", context={"text": TEXT}).wait_for("message")
    workflow = flow.start(tenant="acme")
    shown = api.get(f"workflows/{workflow.id}")
    assert (shown["context"], shown["context_omitted"]) == ({"text": TEXT}, False)
    workflow.send("message", TEXT)
    for shown in (api.get(f"workflows/{workflow.id}"), *api.get("workflows")["workflows"]):
        assert (shown["status"], shown["context"], shown["context_omitted"]) == ("completed", {}, True)
    response = Client().get(
        f"/flowq/api/v1/workflows/{workflow.id}/events", {"token": workflow.watch_token(result=True)}
    )
    assert b'"result":null,"result_omitted":true' in b"".join(response.streaming_content)


def test_lease_step_with_context_over_limit_omits_context(api, remote_worker):
    api.start({"name": "resize", "task_name": "api.resize"}, context={"text": TEXT * 2})
    (lease,) = remote_worker.lease()
    assert lease["job"]["payload"] == {"_context_omitted": True}
