"""The published `queueflow` client, unchanged, against a real server."""

import inspect
import threading
from datetime import UTC, datetime, timedelta

import pytest
from queueflow import api as generated
from queueflow import models
from queueflow.exceptions import ApiException
from queueflow.facade import NonRetryableError, QueueFlow, wf

from django_flowq.testing import drain
from tests.api.support import create_token, parse_event_data
from tests.support.waiting import wait_until


@pytest.mark.long
def test_published_client_supports_every_call(server, monkeypatch):
    uncalled = set()
    for owner in [QueueFlow, *(item for name, item in vars(generated).items() if name.endswith("Api"))]:
        for name, function in inspect.getmembers(owner, inspect.isfunction):
            if not name.startswith("_") and not name.endswith(("_with_http_info", "_preload_content")):
                uncalled.add((owner, name))
                monkeypatch.setattr(
                    owner, name, record_calls(function, lambda key=(owner, name): uncalled.discard(key))
                )
    assert len(uncalled) > 45
    qf = QueueFlow(server.mount, create_token(), worker_token=create_token(access="worker"))
    for use in (use_jobs, use_dead_letters, use_schedules, use_worker_routes, use_workflows, use_system):
        use(qf)
    assert uncalled == set()


def record_calls(function, note):
    def call_and_record(*args, **kwargs):
        note()
        return function(*args, **kwargs)

    return call_and_record


def get_error_status(call, *args):
    with pytest.raises(ApiException) as caught:
        call(*args)
    assert models.ErrorBody.from_json(caught.value.body).error
    return caught.value.status


def use_jobs(qf):
    options = {
        "priority": 2,
        "max_retries": 3,
        "timeout": 30,
        "retry_backoff": "fixed",
        "retry_delay_secs": 1,
    }
    job = qf.create_job("api.echo", {"hello": "world"}, idempotency_key="k", jitter_factor=0.1, **options)
    assert (job.status, job.config.max_retries, job.config.timeout_secs) == ("pending", 3, 30)
    assert qf.create_job("api.echo", idempotency_key="k").id == job.id
    drain()
    assert qf.wait_for_job(job.id).result == {"hello": "world"}
    (event,) = parse_event_data(qf.jobs.stream_job_events(job.id).splitlines())
    assert models.Job.from_dict(event).status == "completed"

    tomorrow = datetime.now(UTC) + timedelta(days=1)
    later = qf.create_job("api.echo", run_at=tomorrow)
    assert later.scheduled_at == tomorrow
    qf.jobs.cancel_job(later.id)
    assert qf.jobs.get_job(later.id).status == "cancelled"

    request = models.CreateJobRequest(task_name="api.echo", config=models.JobConfigRequest(queue="a/b c"))
    batch = qf.jobs.create_batch_jobs(models.CreateBatchJobsRequest(jobs=[request] * 3))
    query = {"queue": "a/b c", "created_after": job.created_at, "created_before": tomorrow, "limit": 2}
    page = qf.jobs.list_jobs(include_total=True, status="pending", order_by="created_at ASC", **query)
    rest = qf.jobs.list_jobs(cursor=page.next_cursor, **query)
    assert ([item.id for item in page.jobs + rest.jobs], page.total) == (batch.job_ids, 3)
    paused = qf.pause_queue("a/b c")
    assert (paused.paused, paused.pending, paused.running) == (True, 3, 0)
    assert [item.queue for item in qf.queues() if item.paused] == ["a/b c"]
    assert not qf.resume_queue("a/b c").paused
    assert qf.cancel_jobs(queue="a/b c", status="pending", created_before=tomorrow) == 3
    assert (get_error_status(qf.wait_for_job, "missing"), get_error_status(qf.create_job, "api.hidden")) == (
        404,
        403,
    )


def use_dead_letters(qf):
    failed = [qf.create_job("api.refuse").id for _ in range(2)]
    drain()
    newest, oldest = qf.dlq.list_dead_letters(replayed=False, task_name="api.refuse").dead_letters
    assert [oldest.job_id, newest.job_id] == failed
    fresh = qf.replay_dead_letter(newest.id)
    assert qf.dlq.get_dead_letter(newest.id).replay_job_id == fresh.id
    assert get_error_status(qf.replay_dead_letter, newest.id) == 409
    assert [item.dead_letter_id for item in qf.replay_dead_letters(queue="default")] == [oldest.id]
    assert qf.cancel_jobs() == 2


def use_schedules(qf):
    arguments = ("nightly", "0 2 * * *", "api.echo", {"n": 1}, "reports")
    cron_id = qf.create_cron(*arguments)
    assert get_error_status(qf.create_cron, *arguments) == 409
    qf.cron.pause_cron(cron_id)
    assert not qf.cron.get_cron(cron_id).enabled
    qf.cron.resume_cron(cron_id)
    (schedule,) = qf.cron.list_crons().crons
    assert (schedule.enabled, schedule.next_run_at.hour, schedule.queue_name) == (True, 2, "reports")
    qf.cron.delete_cron(cron_id)
    assert get_error_status(qf.cron.get_cron, cron_id) == 404


def use_worker_routes(qf):
    job = qf.create_job("remote.work", queue="by-hand", retry_delay_secs=0)

    def lease():
        return qf.worker.lease_jobs("by-hand", models.LeaseJobsRequest(wait_secs=5)).jobs[0].lease_token

    first = lease()
    beat = models.HeartbeatRequest(lease_token=first, extend_secs=60)
    assert qf.worker.heartbeat_job(job.id, beat).status == "running"
    qf.worker.fail_job(job.id, models.FailJobRequest(lease_token=first, error="busy"))
    assert qf.jobs.get_job(job.id).status == "retrying"
    qf.worker.complete_job(job.id, models.CompleteJobRequest(lease_token=lease(), result={"ok": True}))
    assert get_error_status(qf.worker.heartbeat_job, job.id, beat) == 409
    assert qf.jobs.get_job(job.id).retry_count == 1


def use_workflows(qf):
    mended, stop = threading.Event(), threading.Event()

    def fragile(job):
        if not mended.is_set():
            raise NonRetryableError("not yet")
        return {"saw": job.payload["_context"]["double"]}

    handlers = {
        "remote.list": lambda job: {"numbers": [1, 2, 3]},
        "remote.double": lambda job: {"n": 2 * job.payload["n"], "at": job.payload["_index"]},
        "remote.fragile": fragile,
    }
    flow = (
        wf("etl")
        .step("list", "remote.list", config=models.JobConfig(max_retries=1))
        .step("never", "remote.list", after=["list"], when={"not": {"path": "list.numbers", "op": "exists"}})
        .step("double", "remote.double", after=["list"], fan_out={"path": "list.numbers", "item_key": "n"})
        .sub_workflow("child", wf("inner").step("only", "remote.list"), after=["double"], payload={"x": 1})
        .step("last", "remote.fragile", after=["never", "child"], on_failure="halt", on_success="continue")
        .context(source="web")
        .metadata(app="shop")
        .timeout_secs(600)
    )
    options = {"stop": stop, "concurrency": 2, "poll_wait_secs": 1}
    worker = threading.Thread(target=qf.run_worker, args=("default", handlers), kwargs=options)
    worker.start()
    try:
        workflow = qf.create_workflow(flow)
        assert qf.wait_for_workflow(workflow.id, interval=0.05).status == "failed"
        mended.set()
        assert qf.retry_workflow(workflow.id).retry_count == 1
        done = qf.wait_for_workflow(workflow.id, interval=0.05)
    finally:
        stop.set()
        worker.join()
    doubled = {"results": [{"n": 2 * (at + 1), "at": at} for at in range(3)]}
    assert (done.status, done.context["last"], done.metadata) == (
        "completed",
        {"saw": doubled},
        {"app": "shop"},
    )
    steps = {step.name: step for step in qf.workflow_steps(workflow.id)}
    assert (steps["never"].status, steps["never"].error) == ("skipped", "condition not met")
    assert steps["double"].fan_out.completed == 3
    assert qf.jobs.get_job(steps["list"].job_id).workflow_step_id == "list"
    child = qf.workflows.get_workflow(steps["child"].child_workflow_id)
    assert (child.parent_workflow_id, child.parent_step_name, child.context["x"]) == (workflow.id, "child", 1)
    assert get_error_status(qf.retry_workflow, workflow.id) == 409
    assert qf.workflows.get_workflow_diagram(workflow.id).diagram.startswith("graph TD")
    # The client's plain call cannot read this stream, whatever the server: it takes the text for a model.
    raw = qf.workflows.stream_workflow_events_without_preload_content(workflow.id).read().decode()
    assert [models.WorkflowEvent.from_dict(item).status for item in parse_event_data(raw.splitlines())] == [
        "completed"
    ]
    with pytest.raises(ValueError, match="WorkflowEvent"):
        qf.workflows.stream_workflow_events(workflow.id)

    abandoned = qf.create_workflow(wf("abandoned").step("only", "remote.list"))
    qf.workflows.cancel_workflow(abandoned.id)
    assert [item.id for item in qf.workflows.list_workflows(status="cancelled").workflows] == [abandoned.id]


def use_system(qf):
    assert (qf.whoami().tenant, qf.whoami().access) == ("acme", "read_write")
    assert "api.echo" in qf.system.list_tasks().tasks
    # Jobs that only the server has seen end: it writes its counts with no worker beside it.
    wait_until(lambda: qf.system.get_stats().jobs_completed >= 8)
    assert (qf.health_api.get_health().status, qf.health_api.get_ready().status) == ("healthy", "ready")
