import pytest

from django_flowq.jobs import remote_leases
from django_flowq.models import DeadLetter, Job
from django_flowq.testing import drain
from tests.api import tasks
from tests.api.support import Api


def get_outcomes(job_id):
    return [attempt.outcome for attempt in Job.objects.get(id=job_id).attempts.all()]


def test_lease_returns_only_remote_jobs_of_own_tenant(api, remote_worker):
    local = api.enqueue("api.echo", config={"queue": "images"})
    low, high = (api.enqueue("api.resize", config={"priority": n}) for n in (0, 1))
    Api("other").enqueue("api.resize")
    assert [lease["job"]["id"] for lease in remote_worker.lease(max_jobs=9)] == [high, low]
    assert [str(job.id) for job in drain()] == [local]
    assert [lease["job"]["tenant_id"] for lease in Api(None, "worker").lease(max_jobs=9)] == ["other"]


def test_remote_tasks_pattern_declares_tasks(api, remote_worker, configure):
    configure(REMOTE_TASKS=["video.*"])
    api.enqueue("video.cut")
    api.post("jobs", {"task_name": "vidoe.cut"}, 400)
    assert remote_worker.lease("default")[0]["job"]["task_name"] == "video.cut"


def test_lease_includes_sensitive_arguments(remote_worker):
    tasks.transcode.using(tenant="acme").enqueue(secret="s3cret")
    assert remote_worker.lease()[0]["job"]["payload"] == {"secret": "s3cret"}


def test_complete_job_twice_is_idempotent(api, remote_worker):
    job_id = api.enqueue("api.resize")
    (lease,) = remote_worker.lease()
    progress = {"done": 1, "total": 4, "message": "quarter"}
    assert remote_worker.report(lease, "heartbeat", 200, progress=progress) == {"status": "running"}
    assert api.get(f"jobs/{job_id}")["progress"] == progress
    assert remote_worker.report(lease, "complete", 400, result={"x": "\0"}).startswith("result:")
    remote_worker.report(lease, "complete", result={"n": 1})
    remote_worker.report(lease, "complete", result={"n": 2})
    remote_worker.report(lease, "fail", 409, error="late")
    assert remote_worker.report(lease, "heartbeat", 200) == {"status": "completed"}
    assert (Job.objects.get().result, get_outcomes(job_id)) == ({"n": 1}, ["completed"])


def test_report_with_other_jobs_token_is_rejected(api, remote_worker):
    api.post("jobs/batch", {"jobs": [{"task_name": "api.resize"}] * 2}, 201)
    one, other = remote_worker.lease(max_jobs=2)
    for token in (other["lease_token"], one["lease_token"].partition(".")[0], "é\0"):
        remote_worker.report(one | {"lease_token": token}, "complete", 409)
    assert Job.objects.filter(status="running").count() == 2


def test_fail_job_without_python_worker_retries_then_dead_letters(api, remote_worker, advance_clock):
    job_id = api.enqueue("api.resize")
    remote_worker.report(remote_worker.lease()[0], "fail", error="busy", retry_after_secs=60)
    assert remote_worker.lease() == []
    advance_clock(61)
    (lease,) = remote_worker.lease()
    assert (lease["job"]["retry_count"], lease["job"]["delivery_count"]) == (1, 2)
    remote_worker.report(lease, "fail", error="bad\0", traceback="at resize.js:3")
    dead_letter = DeadLetter.objects.get(job_id=job_id)
    assert (dead_letter.reason, dead_letter.message) == ("max_attempts_exceeded", "bad\ufffd")
    assert dead_letter.job.attempts.last().traceback == "at resize.js:3"


def test_fail_job_not_retryable_skips_retries(api, remote_worker):
    api.enqueue("api.resize")
    remote_worker.report(remote_worker.lease()[0], "fail", error="not an image", retryable=False)
    assert DeadLetter.objects.get().reason == "non_retryable"


def test_expire_lease_uses_no_attempt_and_fences_worker(api, remote_worker, advance_clock):
    job_id = api.enqueue("api.resize", config={"max_retries": 0})
    (first,) = remote_worker.lease(lease_secs=1000)
    advance_clock(800)
    remote_worker.report(first, "heartbeat", 200, extend_secs=1000)
    advance_clock(800)
    assert remote_worker.lease() == []
    advance_clock(300)
    (second,) = remote_worker.lease()
    for what, fields in (("heartbeat", {}), ("complete", {}), ("fail", {"error": "x"})):
        remote_worker.report(first, what, 409, **fields)
    remote_worker.report(second, "complete")
    remote_worker.report(first, "complete", 409)
    assert get_outcomes(job_id) == ["lost", "completed"]


def test_expire_lease_repeatedly_dead_letters_job(advance_clock):
    tasks.resize.enqueue()
    while remote_leases.lease_jobs("images", worker="w", seconds=1):
        advance_clock(2)
        drain()
    assert DeadLetter.objects.get().reason == "worker_crashed"


@pytest.mark.parametrize("noticed_by", ["heartbeat", "chore"])
def test_heartbeat_cannot_extend_past_timeout(api, remote_worker, advance_clock, noticed_by):
    job_id = api.enqueue("api.resize", config={"timeout": 10, "max_retries": 0})
    (lease,) = remote_worker.lease(lease_secs=3600)
    advance_clock(11)
    if noticed_by == "chore":
        drain()
    assert remote_worker.report(lease, "heartbeat", 200) == {"status": "failed"}
    assert get_outcomes(job_id) == ["timed_out"]


def test_cancel_leased_job_ends_it_immediately(api, remote_worker):
    job_id = api.enqueue("api.resize")
    (lease,) = remote_worker.lease()
    api.post(f"jobs/{job_id}/cancel", status=204)
    assert remote_worker.report(lease, "heartbeat", 200) == {"status": "cancelled"}
    remote_worker.report(lease, "complete", 409)


def test_cancel_workflow_waits_for_remote_step_heartbeat(api, remote_worker):
    workflow_id = api.start({"name": "s", "task_name": "api.resize"})
    (lease,) = remote_worker.lease()
    api.post(f"workflows/{workflow_id}/cancel", status=204)
    assert api.get(f"workflows/{workflow_id}")["status"] == "running"
    assert remote_worker.report(lease, "heartbeat", 200) == {"status": "cancelled"}
    assert api.get(f"workflows/{workflow_id}")["status"] == "cancelled"


def test_lease_step_includes_context_and_index(api, remote_worker):
    workflow_id = api.start(
        {"name": "list", "task_name": "api.echo", "payload": {"files": ["a", "b"]}},
        {
            "name": "each",
            "task_name": "api.resize",
            "depends_on": ["list"],
            "fan_out": {"path": "list.files"},
        },
        context={"size": 3},
    )
    drain()
    leases = remote_worker.lease(max_jobs=9)
    context = {"size": 3, "list": {"files": ["a", "b"]}}
    assert [lease["job"]["payload"] for lease in leases] == [
        {"item": item, "_index": index, "_context": context} for index, item in enumerate("ab")
    ]
    assert leases[1]["job"]["metadata"] == {"fan_out_index": 1, "fan_out_total": 2}
    assert not any("_context" in job.payload for job in Job.objects.all())
    for lease in reversed(leases):
        remote_worker.report(lease, "complete", result={"was": lease["job"]["payload"]["item"]})
    assert api.get(f"workflows/{workflow_id}")["context"]["each"] == {"results": [{"was": "a"}, {"was": "b"}]}
