"""`@task(retention=...)`."""

import pytest

from django_flowq import Flow, InvalidOption, InvalidState, Job, signals, task, testing
from django_flowq.db import clock
from django_flowq.jobs import cancel, enqueue, retention
from django_flowq.models import Attempt, CancelRequest, Checkpoint, DeadLetter, LifetimeCounter
from django_flowq.models.ids import new_id
from tests.app.models import Receipt
from tests.support.waiting import wait_until
from tests.tenants import tasks

pytestmark = pytest.mark.django_db


def enqueue_each_kind():
    tasks.ephemeral.enqueue(1)
    tasks.ephemeral_atomic.enqueue()
    tasks.ephemeral_async.enqueue()
    tasks.ephemeral_batch.enqueue(1)
    tasks.ephemeral_unique.enqueue()
    tasks.ephemeral_checkpoint.enqueue(False)


def prune_after(seconds):
    testing.drain(advance=seconds)
    sum(retention.prune_finished())
    return set(Job.objects.values_list("task_name", flat=True))


def test_success_with_zero_retention_leaves_no_row_and_is_counted():
    enqueue_each_kind()
    tasks.ephemeral_checkpoint.enqueue(True)
    tasks.ephemeral.schedule("hourly", every=3600).run_now()
    testing.drain(advance=True)
    assert [model.objects.count() for model in (Job, Attempt, Checkpoint)] == [0, 0, 0]
    assert LifetimeCounter.objects.get(tenant="", metric="completed").value == 8


def test_success_with_zero_retention_on_worker_leaves_no_row(embed_worker):
    enqueue_each_kind()
    tasks.ephemeral.enqueue_many([{}] * 200)
    recorded = tasks.echo.enqueue()
    embed_worker(concurrency=2)
    wait_until(lambda: list(Job.objects.filter(status="completed")) == list(Job.objects.all()) == [recorded])
    assert (Attempt.objects.count(), Checkpoint.objects.count()) == (1, 0)


def test_success_with_zero_retention_sends_signal_with_result():
    results = []

    def record_result(job, **_):
        results.append(job.result)

    signals.job_completed.connect(record_result)
    try:
        tasks.ephemeral.enqueue(7)
        testing.drain()
    finally:
        signals.job_completed.disconnect(record_result)
    assert (results, Job.objects.count()) == ([7], 0)


def test_failure_with_zero_retention_is_kept_and_its_replay_is_recorded():
    tasks.ephemeral.enqueue("fail")
    testing.drain(advance=True)
    replay = DeadLetter.objects.get().replay({"value": 1})
    testing.drain()
    assert (replay.wait(0).result, Job.objects.count()) == (1, 2)


def test_success_with_zero_retention_and_foreign_key_is_kept():
    Receipt.objects.create(job=tasks.ephemeral.enqueue())
    assert [job.status for job in testing.drain()] == ["completed"]


def test_step_and_child_with_zero_retention_keep_their_results():
    workflow = Flow("flow").step("first", tasks.ephemeral.prepare(1)).start()
    parent = tasks.call_child.enqueue(2)
    testing.drain()
    assert (workflow.wait(0).context, workflow.steps.get().job.wait(0).result) == ({"first": 1}, 1)
    assert parent.wait(0).result == 2


def test_zero_retention_rejects_idempotency_key_wait_and_watch_token():
    with pytest.raises(InvalidOption, match=r"idempotency_key.*retention=0"):
        tasks.ephemeral.using(idempotency_key="once")
    job = tasks.ephemeral.enqueue()
    for call in (job.wait, job.watch_token):
        with pytest.raises(InvalidState, match="retention=0"):
            call()


def test_cancel_after_deletion_returns_false():
    job = tasks.ephemeral.enqueue()
    assert (testing.run_next().status, job.cancel()) == ("completed", False)


def test_enqueue_when_job_is_deleted_before_it_is_read_returns_job(monkeypatch):
    get_job = enqueue._Enqueuer.get_job
    monkeypatch.setattr(enqueue._Enqueuer, "get_job", lambda *args: testing.run_next() and get_job(*args))
    assert tasks.ephemeral_unique.enqueue().task_name == tasks.ephemeral_unique.name


def test_cancel_request_of_deleted_job_is_removed():
    CancelRequest.objects.create(job=Job(id=new_id()), reason="", created_at=clock.now())
    cancel.process_requests(clock.now())
    assert not CancelRequest.objects.exists()


@pytest.mark.parametrize("setting", [3600, None])
def test_prune_applies_retention_of_each_task(configure, setting):
    configure(RETENTION=setting)
    names = [each.enqueue().task_name for each in (tasks.kept_forever, tasks.echo, tasks.kept_for_minute)]
    assert prune_after(1) == set(names)
    assert prune_after(60) == set(names[:2])
    assert prune_after(3600) == set(names[: 1 if setting else 2])


def test_task_with_negative_retention_raises():
    with pytest.raises(InvalidOption, match="retention"):
        task(retention=-1)(lambda: None)
