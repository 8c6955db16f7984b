import io
import json

import pytest

from django_flowq.models import Job, Pause, Schedule, Workflow
from tests.api.support import V1, Api

ECHO = {"task_name": "api.echo"}
STEP = {"name": "a", **ECHO}


def build_nested_json(depth):
    return b'{"task_name": "api.echo", "payload": {"x": %b}}' % (b"[" * depth + b"]" * depth)


def build_workflow_body(*steps):
    return {"name": "w", "steps": steps}


def build_nested_workflow(depth):
    return build_workflow_body({"name": "c", "workflow": build_nested_workflow(depth - 1)} if depth else STEP)


BODIES = [
    ("jobs", b'{"task_name": ', "body: expected JSON"),
    ("jobs", b"task_name=api.echo", "body: expected JSON"),
    ("jobs", b'{"task_name": "\xff"}', "UTF-8"),
    ("jobs", b"[]", "body: expected `object`"),
    ("jobs", b"", "task_name: this field is required"),
    ("jobs", build_nested_json(200), "nested"),
    ("jobs", build_nested_json(200_000), "nested"),
    ("jobs", b'{"task_name": "api.echo", "payload": {"x": NaN}}', "body: expected JSON"),
    ("jobs", b'{"task_name": "api.echo", "payload": {"x": 1e999}}', "out of range"),
    ("jobs", b'{"task_name": "api.echo", "payload": {"x": "\\ud800"}}', "body: expected JSON"),
    ("jobs", ECHO | {"payload": {"x": "a\0b"}}, "argument 'x': it contains a NUL"),
    ("jobs", {"task_name": "api\0"}, "task_name:"),
    ("jobs", ECHO | {"payload": [1]}, "payload: expected `object"),
    (
        "jobs",
        ECHO | {"config": {"max_retry": 1}},
        "config.max_retry: unknown field. Did you mean 'max_retries'?",
    ),
    ("jobs", ECHO | {"config": {"max_retries": -1}}, "config.max_retries:"),
    ("jobs", ECHO | {"config": {"priority": 2**40}}, "config.priority:"),
    ("jobs", ECHO | {"config": {"retry_backoff": "quick"}}, "config.retry_backoff:"),
    ("jobs", ECHO | {"config": {"queue": " "}}, "queue:"),
    ("jobs", ECHO | {"run_at": "2030-01-01T09:00"}, "run_at: '2030-01-01T09:00' has no time zone"),
    ("jobs", ECHO | {"run_at": "01/02/2030"}, "run_at: expected a time like"),
    ("jobs", ECHO | {"run_at": "0001-01-01T00:00+23:00"}, "run_at:"),
    ("jobs", {"task_name": "api.add", "payload": {"a": "one"}}, "argument 'a'"),
    ("jobs", {"task_name": "api.add"}, "argument 'a' is missing"),
    ("jobs/batch", {"jobs": []}, "jobs:"),
    ("jobs/batch", {"jobs": [ECHO] * 1001}, "jobs: expected `array` of length <= 1000"),
    ("jobs/batch", {"jobs": [ECHO, ECHO, {"task_name": "api.add"}]}, "jobs[2]: payload:"),
    ("jobs/batch", {"jobs": [ECHO, {"task": "x"}]}, "jobs[1].task: unknown field. Did you mean 'task_name'?"),
    ("jobs/cancel", {"status": "completed"}, "status:"),
    ("jobs/cancel", {"queue_name": "q"}, "queue_name: unknown field"),
    ("workflows", build_workflow_body(STEP, STEP), "'a'"),
    ("workflows", build_workflow_body(STEP | {"depends_on": ["a"]}), "depends_on: the steps form a cycle"),
    ("workflows", build_workflow_body(STEP | {"depends_on": ["nobody"]}), "nobody"),
    ("workflows", build_workflow_body({"name": "a"}), "steps[0]: task_name: give exactly one"),
    ("workflows", build_workflow_body(STEP | {"when": {"path": "x", "op": "like"}}), "when.op:"),
    ("workflows", build_workflow_body(STEP | {"when": {"path": 5}}), "path"),
    ("workflows", build_workflow_body(STEP | {"on_failure": "shrug"}), "on_failure"),
    ("workflows", build_workflow_body(STEP) | {"context": {"x": "\0"}}, "context"),
    ("workflows", build_nested_workflow(30), "nested more than 8"),
    ("cron", ECHO | {"name": "n", "cron_expr": "61 * * * *"}, "cron_expr:"),
    ("cron", ECHO | {"name": "n"}, "cron_expr:"),
    ("cron", ECHO | {"name": "n", "cron_expr": "@daily", "timezone": "Mars/Base"}, "timezone:"),
]
QUERIES = [
    ("limit=0", "limit:"),
    ("limit=101", "limit:"),
    ("limit=ten", "limit:"),
    ("limit=1&limit=2", "limit: give it once"),
    ("offset=-1", "offset:"),
    ("cursor=%00", "cursor:"),
    ("cursor=am9iIGRlc2MgeA", "cursor:"),
    ("order_by=id;--", "order_by:"),
    ("created_after=yesterday", "created_after:"),
    ("tenant_id=%00", "tenant_id:"),
    ("staus=failed", "staus: unknown field. Did you mean 'status'?"),
]


@pytest.mark.parametrize(
    ("path", "body", "cause"), BODIES, ids=[f"{path}-{cause}" for path, _, cause in BODIES]
)
def test_post_invalid_body_gets_400_with_cause_and_stores_nothing(api, path, body, cause):
    assert cause in api.post(path, body, 400)
    assert not any(model.objects.exists() for model in (Job, Workflow, Schedule))


@pytest.mark.parametrize("path", ["jobs", "workflows", "cron", "dlq"])
def test_get_with_invalid_query_or_id_is_rejected(api, path):
    for query, cause in QUERIES:
        assert cause in api.get(f"{path}?{query}", 400)
    for bad_id in ("missing", "%00", "-1", "9" * 30, "0" * 32):
        assert api.get(f"{path}/{bad_id}", 404).startswith("id: there is no")


def test_body_size_limit_ignores_django_setting(api, settings, configure):
    settings.DATA_UPLOAD_MAX_MEMORY_SIZE = 100
    configure(MAX_PAYLOAD_BYTES=1_000)
    assert "MAX_PAYLOAD_BYTES" in api.post("jobs", ECHO | {"payload": {"x": "x" * 1_000}}, 413)
    assert api.post("jobs", b" " * 2_000_000, 413).startswith("body:")
    assert not Job.objects.exists()
    api.enqueue("api.echo", payload={"x": "x" * 900})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_parse_body_accepts_curl_and_powershell_encodings(api, encoding):
    text = json.dumps({"task_name": " api.echo ", "payload": {"city": "Zürich"}}, ensure_ascii=False)
    response = api.client.post(V1 + "jobs", text.encode(encoding), "application/x-www-form-urlencoded")
    assert (response.status_code, Job.objects.get().payload) == (201, {"city": "Zürich"})


def test_parse_body_coerces_option_numbers_but_not_payloads(api):
    api.enqueue("api.echo", payload={"n": "5", "x": 5.0}, config={"priority": 5.0, "max_retries": "2"})
    job = Job.objects.get()
    assert (job.priority, job.max_attempts, json.dumps(job.payload)) == (5, 3, '{"n": "5", "x": 5.0}')
    assert api.post("jobs", ECHO | {"config": {"priority": 5.5}}, 400).startswith("config.priority:")


def test_request_unknown_route_or_method_gets_json_error(api):
    assert "trailing slash" in api.get("jobs/", 404)
    assert "POST" in api.get("jobs/batch", 405)


def test_write_with_misplaced_filter_is_rejected(db):
    operator = Api(None)
    operator.enqueue("api.echo")
    assert operator.post("jobs/cancel?queue=other", status=400).startswith("queue:")
    assert operator.post("queues/default/pause", {"tenant_id": "acme"}, 400).startswith("tenant_id:")
    assert operator.post("dlq/1/replay", {"queue": "a"}, 400).startswith("queue:")
    assert (Job.objects.get().status, Pause.objects.count()) == ("pending", 0)
    operator.post("queues/default/resume", b"null")


def test_write_with_lost_body_is_rejected(api):
    api.enqueue("api.echo")
    body = b'{"queue": "other"}'

    def cancel(**environ):
        return api.client.generic("POST", V1 + "jobs/cancel", **environ)

    # Under WSGI, Django reads nothing of a body that has no Content-Length.
    assert cancel(HTTP_TRANSFER_ENCODING="chunked").status_code == 411
    dechunked = {"wsgi.input": io.BytesIO(body), "wsgi.input_terminated": True}
    assert cancel(HTTP_TRANSFER_ENCODING="chunked", **dechunked).json() == {"cancelled": 0}
    assert cancel(CONTENT_LENGTH=str(len(body)), **{"wsgi.input": io.BytesIO()}).status_code == 400
    assert Job.objects.get().status == "pending"


@pytest.mark.parametrize(
    ("payload", "expected"),
    [
        (b'{"amount": 12345678901234567.89}', "more digits than a float keeps"),
        (b'{"quantity": 1, "quantity": 100}', "the key 'quantity' is given twice"),
    ],
)
def test_enqueue_with_lossy_json_is_refused(api, payload, expected):
    assert expected in api.post("jobs", b'{"task_name": "api.echo", "payload": %s}' % payload, 400)
    assert not Job.objects.exists()
